"""Packing a function's parameter tree, and marking it with the settings that a later `accelerate` must keep."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxaccel.formats import shards, trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.pipeline.backoff import Choice
from jaxaccel.pipeline.fitting import Calibrated
from jaxaccel.pipeline.graph import Graph, Parameter
from jaxaccel.pipeline.packing import checked_floats, pack
from jaxaccel.pipeline.planning import growth
from jaxaccel.pipeline.report import WeightReport


class TreePacker:
    """Packs each array once for each format that is asked for, even if it appears at several paths.

    It is the `fitting.WeightSource` of a function.

    Args:
      graph: the graph of the function.
      given: its parameters, by path.
      settings: the settings that the packed tree is to carry. Their `kept` is filled in here.
    """

    def __init__(self, graph: Graph, given: Mapping[str, Any], settings: TreeSettings) -> None:
        self.parameters = {parameter.path: parameter for parameter in graph.parameters}
        self.given = given
        self._settings = settings
        self._packed: dict[Any, tuple[Any, WeightReport]] = {}
        self._first_paths: dict[Any, str] = {}
        self._stacks: dict[str, Any] = {}

    def floats(self, path: str, format: str) -> Any:
        """Returns the floats of a parameter as the function sees them."""
        parameter = self.parameters[path]
        floats = self._stacks[path] if path in self._stacks else checked_floats(parameter, self.given[path])
        if parameter.split and parameter.split.stack_axes:  # A NumPy stack would be copied again for each layer.
            self._stacks[path] = floats
        return floats

    def stored(self, path: str, format: str | None) -> tuple[Any, int]:
        """Returns a parameter as it is stored in this format, and its bytes."""
        value, report = self._pack(path, Choice(format))
        return value, report.bytes_after

    def canonical_path(self, path: str, format: str | None) -> str:
        """Returns the first path that was seen to share this packed weight."""
        return self._first_paths.setdefault(self._key(path, Choice(format)), path)

    def adopt(self, calibrated: Calibrated) -> None:
        """Uses these calibrated weights from now on, in place of packing them."""
        for (path, format), (value, report) in calibrated.items():
            placed = shards.placed(value, shards.sharding_of(self.given[path]))
            self._packed[self._key(path, Choice(format))] = placed, report

    def value(self, path: str, choice: Choice) -> Any:
        """Returns one weight, with no settings of its tree added."""
        value = self._pack(path, choice)[0]
        if is_packed(value) and value.activations != choice.activations:
            return dataclasses.replace(value, activations=choice.activations)
        return value

    def values(self, choices: Mapping[str, Choice]) -> dict[str, Any]:
        """Returns every parameter by path, with the tree's settings attached.

        The weights that changed carry the settings. Unchanged ones do only if there is no other carrier.
        """
        values = {path: self.value(path, choices[path]) for path in self.parameters}
        carriers = {path for path, value in values.items() if value is not self.given[path] or _has_settings(value)}
        kept = [path for path in values if path not in carriers and _would_change(self.parameters[path])]
        settings = dataclasses.replace(self._settings, kept=tuple(kept))
        tied: dict[Any, Any] = {}  # Tied weights must stay one object.
        for path in carriers or [path for path in kept if is_packed(values[path])] or kept:
            marked = _with_settings(values[path], self.parameters[path], settings)
            values[path] = tied.setdefault((self._key(path, choices[path]), choices[path]), marked)
        return values

    def reports(self, choices: Mapping[str, Choice], notes: Mapping[str, str]) -> tuple[WeightReport, ...]:
        """Returns a report for each parameter. The bytes of a tied packed weight count at its first path only."""
        reports = []
        first: dict[Any, str] = {}
        for path in self.parameters:
            report = self._pack(path, choices[path])[1]
            canonical = first.setdefault(self._key(path, choices[path]), path)
            if canonical == path or choices[path].format is None:
                reports.append(dataclasses.replace(report, path=path, note=notes[path] or report.note))
            else:
                shared = dataclasses.replace(
                    report, path=path, bytes_before=0, bytes_after=0, note=f"it is {canonical}"
                )
                reports.append(shared)
        return tuple(reports)

    def _key(self, path: str, choice: Choice) -> Any:
        """Returns a key that is equal for two paths if packing them has the same result."""
        parameter = self.parameters[path]
        return (
            id(self.given[path]),
            choice.format,
            parameter.split,
            parameter.rounded,
            parameter.default_format,
            parameter.taps,
        )

    def _pack(self, path: str, choice: Choice) -> tuple[Any, WeightReport]:
        if (key := self._key(path, choice)) not in self._packed:
            self._packed[key] = pack(self.parameters[path], self.given[path], choice.format)
        return self._packed[key]


def _would_change(parameter: Parameter) -> bool:
    """Whether the defaults might change this weight, if it were not settled."""
    return parameter.split is not None and (parameter.packed is not None or growth(parameter, "auto") < 0)


def _has_settings(leaf: Any) -> bool:
    return trees.is_stored(leaf) and leaf.settings is not None


def _with_settings(value: Any, parameter: Parameter, settings: TreeSettings) -> Any:
    if not trees.is_stored(value):
        return FloatWeight(value, jnp.dtype(parameter.dtype), settings)
    return value if value.settings == settings else dataclasses.replace(value, settings=settings)


def saved_settings(arrays: Mapping[str, Any]) -> TreeSettings:
    """Returns the batch settings on which all the weights that carry any agree."""
    found = {dataclasses.replace(leaf.settings, kept=()) for leaf in arrays.values() if _has_settings(leaf)}
    return found.pop() if len(found) == 1 else TreeSettings()


def settled_paths(arrays: Mapping[str, Any]) -> set[str]:
    """Returns the paths that an earlier `accelerate` chose for, even if its tree was since nested or cut down."""
    carriers: dict[TreeSettings, list[str]] = {}
    for path, leaf in arrays.items():
        if _has_settings(leaf):
            carriers.setdefault(leaf.settings, []).append(path)
    found = set(itertools.chain(*carriers.values()))
    for settings, paths in carriers.items():
        roots = {head for path in paths for head, _ in _prefixes_and_suffixes(path)}
        kept = set(settings.kept)
        for path in arrays:
            if any(head in roots and tail in kept for head, tail in _prefixes_and_suffixes(path)):
                found.add(path)
        found.update(arrays.keys() & {tail for path in kept for _, tail in _prefixes_and_suffixes(path)})
    return found


def _prefixes_and_suffixes(path: str) -> list[tuple[str, str]]:
    """Returns each way to cut a path before one of its keys."""
    keys = path.split("/")
    return [("/".join(keys[:count]), "/".join(keys[count:])) for count in range(len(keys))]
