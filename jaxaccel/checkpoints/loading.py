"""From a model's name to a model with packed weights, through the same stages and packer as any function."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.checkpoints import fitting, outcomes, packed
from jaxaccel.checkpoints.conversion import Converter, Placer, with_activations
from jaxaccel.checkpoints.dividing import Divider
from jaxaccel.checkpoints.folder import has_safetensors, locate
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.huggingface import HuggingFace
from jaxaccel.checkpoints.outcomes import Outcome
from jaxaccel.checkpoints.probe import Probe
from jaxaccel.checkpoints.source import Checkpoint, abstract_model, first_token
from jaxaccel.display.progress import progress_bar
from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.spec import FITTED
from jaxaccel.kernels.cpu import library
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.division import Division
from jaxaccel.models.layers import Kernels
from jaxaccel.pipeline import backoff, stages
from jaxaccel.pipeline.backoff import Choice
from jaxaccel.pipeline.planning import decide
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import Report, WeightReport
from jaxaccel.pipeline.settings import DECODER
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.pipeline.without_kernels import with_floats_if_faster
from jaxaccel.runtime.mesh import AXIS, DeviceGroup
from jaxaccel.runtime.shelf import Shelf

_PROBE_TOLERANCE = 0.8 * backoff.DEFAULT_TOLERANCE
"""It leaves room for the difference between the probe's tokens and a user's."""


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    path = locate(model)
    if not path.is_dir():
        return GGUF(path)
    if (path / packed.INDEX).exists():
        return packed.PackedFolder(path)
    if not has_safetensors(path) and (files := sorted(file.name for file in path.glob("*.gguf"))):
        raise ValueError(f"{model} is a folder; name one GGUF file in it, such as {path / files[0]}")
    if not (path / "config.json").is_file():
        raise ValueError(f"{model} has no config.json")
    return HuggingFace(path)


class Loader:
    """Plans a checkpoint's formats from its shapes, and then packs each parameter as it is read.

    Attributes:
      graph: of the model, after the pipeline.
      settings: those of its inference stage.
      report: once the parameters have been read, each one's format, size and error.
    """

    def __init__(self, checkpoint: Checkpoint, pipeline: stages.Stage, progress: bool) -> None:
        self._checkpoint = checkpoint
        self._progress = progress
        self._model = abstract_model(checkpoint.config)
        graph = trace_graph(lambda model, *inputs: model(*inputs), self._model, jax.ShapeDtypeStruct((1, 2), jnp.int32))
        graph = graph.replace(settings={DECODER: dataclasses.asdict(checkpoint.config)})
        self.graph = pipeline(graph)
        if self.graph.program is not graph.program or self.graph.settings.get(DECODER) != graph.settings[DECODER]:
            raise ValueError(
                f"a stage changed the graph's program or its {DECODER!r} settings, and a text model is built from its "
                "checkpoint; edit the checkpoint's configuration instead"
            )
        self.settings = stages.inference_settings(self.graph)
        self.report = Report((), None)
        self._formats: dict[str, str] = {}

    def model(self, device: Any, implementation: str | None, shelf: Shelf | None = None) -> Any:
        """Returns the model with its parameters on the device. With a shelf, the layers are on that."""
        self._keep_floats_if_faster(device)
        values = dict(self.values(device, Placer(device, shelf)))
        self._model.kernels = _kernels(device.platform, implementation)
        return trees.with_arrays(self._model, values)

    def divided_model(self, group: DeviceGroup, implementation: str | None) -> Decoder:
        """Returns a decoder with a part of each weight on each device. Weights are packed and measured on the host."""
        config = self._checkpoint.config
        assert isinstance(config, DecoderConfig)
        if config.experts:
            raise ValueError("a mesh cannot divide a mixture of experts; give device= instead")
        model = Decoder(config, Division(config, group.mesh.size, AXIS))
        platform = group.mesh.devices[0].platform
        model.kernels = _kernels(platform, implementation)
        host = jax.local_devices(backend="cpu")[0]
        self._keep_floats_if_faster(group.mesh.local_devices[0])
        divider = Divider(model.division, group)
        values = {}
        with jax.set_mesh(None), contextlib.closing(self.values(host, Placer(host, None, platform))) as whole:
            for path, value in whole:
                values[path] = divider.place(path, value)
        return trees.with_arrays(model, values)

    def _keep_floats_if_faster(self, device: Any) -> None:
        is_quantized = self._checkpoint.settled or getattr(self._checkpoint.config, "rounded_inputs", False)
        if not is_quantized:
            self.graph = with_floats_if_faster(self.graph, device)

    def values(self, device: Any, placer: Placer | None = None) -> Generator[tuple[str, Any], None, None]:
        """Yields each parameter's path and value. Without a placer none is kept, so measuring packs them again."""
        fitted = fitting.fit(self._checkpoint, self.graph, device, self._progress)
        for event in fitted.graph.events[len(self.graph.events) :]:
            warn(event.message)
        self.graph = fitted.graph
        self._formats = self._plan()
        unnamed = self._unnamed()
        passes = 2 if unnamed and not placer else 1
        total = passes * sum(math.prod(parameter.shape) for parameter in self.graph.parameters)
        weights: list[WeightReport] = []
        ignored = set()
        with progress_bar(f"Loading {self.settings.weights} weights", total, show=self._progress) as advance:
            converter = Converter(self._checkpoint, self.graph, device, placer, advance, fitted.calibrated)
            converter.place_ahead(self._formats)
            with jax.default_device(device):
                cache = _cache_dtype((placer or device).platform)
                changes, error = self._outcome(converter, unnamed, cache, fitted.ids) if unnamed else ({}, None)
                if fitted.calibrated:
                    error = fitted.error(lambda path: self._value(converter, path, changes))
            for path in converter.parameters:
                format, activations = self._way(path, changes)
                value = with_activations(converter.placed(path, format), activations)
                note = backoff.note(self._first_choice, changes[path]) if path in changes else ""
                reports = converter.reports[path, format]
                weights += [dataclasses.replace(report, note=note or report.note) for report in reports]
                ignored |= {format for report in reports if format in FITTED and report.format != format}
                converter.release(path)
                yield path, value
        self.report = Report(tuple(weights), error, held_out=len(fitted.held_out) if fitted.calibrated else 0)
        if ignored:
            warn(f"weights that are quantized already stay as they are, and are not made {min(ignored)}")

    @property
    def _first_choice(self) -> Choice:
        return Choice("auto", self.settings.activations or "int8")

    def _way(self, path: str, changes: Mapping[str, Choice]) -> tuple[str | None, str | None]:
        """Returns a parameter's format and its activations, which are None where the checkpoint's own hold."""
        if path in changes:
            return changes[path].format, changes[path].activations
        return self._formats.get(path), self.settings.activations

    def _value(self, converter: Converter, path: str, changes: Mapping[str, Choice]) -> Any:
        format, activations = self._way(path, changes)
        return with_activations(converter.value(path, format), activations)

    def _unnamed(self) -> set[str]:
        """Returns the paths whose error must be measured. From version 2 on, a packed folder holds the outcome."""
        if isinstance(self._checkpoint, packed.PackedFolder) and self._checkpoint.version > 1:
            return set()
        # Such layers round their inputs by the model's own definition, and more coarsely than the kernels do.
        rounds = getattr(self._checkpoint.config, "rounded_inputs", False)
        paths = (path for path, format in self._formats.items() if format == "auto")
        return {path for path in paths if not (rounds and path.startswith("layers/"))}

    def _outcome(self, converter: Converter, unnamed: set[str], cache: str, ids: Any) -> Outcome:
        """Returns what `_back_off` does. Without calibration's `ids`, an earlier process may have kept that."""
        settings = self._formats, self.settings.activations, converter.device.platform, cache, _PROBE_TOLERANCE
        key = outcomes.key_of(self._checkpoint.files, settings) if ids is None else None
        if key and (kept := outcomes.read(key)):
            return kept
        outcome = self._back_off(converter, unnamed, cache, ids)
        if key:
            outcomes.write(key, outcome)
        return outcome

    def _back_off(self, converter: Converter, unnamed: set[str], cache: str, ids: Any) -> Outcome:
        """Measures the model with these paths as planned, and changes them until its error is small enough."""
        parameters = dict(converter.parameters)
        choices: dict[str, Choice] = {}
        planned = functools.partial(self._value, converter)

        def exact(path: str) -> Any:
            if path not in unnamed:
                return planned(path, {})
            value = converter.original(path, "auto")
            quantized = [x.format for x in jax.tree.leaves(value, is_packed) if is_packed(x) and x.rounds_activations]
            if quantized:
                parameters[path] = dataclasses.replace(parameters[path], packed=quantized[0])
            if quantized or not self._checkpoint.settled:
                choices[path] = self._first_choice
            return with_activations(value, self.settings.activations or "float")

        probe = Probe(self._model, exact, planned, cache, first_token(self._checkpoint), ids)
        may_keep_floats = self.settings.activations is None
        chosen = backoff.back_off(choices, parameters, probe, _PROBE_TOLERANCE, may_keep_floats=may_keep_floats)
        changes = {path: choice for path, choice in chosen.items() if choice != self._first_choice}
        is_whole = set(self._formats.values()) <= {"auto", "float32"}
        return Outcome(changes, probe.last_error if is_whole else None)

    def _plan(self) -> dict[str, str]:
        """The graph's plan, with the casts to float32 that it leaves out since it takes every weight to be that."""
        narrow = tuple(dataclasses.replace(parameter, dtype="float16") for parameter in self.graph.parameters)
        decisions = decide(self.graph.replace(parameters=narrow), self.settings)
        return {path: "float32" for path, own in decisions.items() if own.format == "float32"} | dict(self.graph.plan)


def _kernels(platform: str, implementation: str | None) -> Kernels:
    is_native = platform == "cpu" and implementation in (None, "cpu") and library.why_unavailable() is None
    return Kernels(implementation, _cache_dtype(platform), is_native)


def _cache_dtype(platform: str) -> str:
    return "bfloat16" if platform == "tpu" else "float16"


def write_packed(model: str | os.PathLike[str], folder: Path, weights: str, **settings: Any) -> Report:
    """Writes a packed folder, and returns its report. `settings` are those of `inference_pipeline`."""
    pipeline = inference_pipeline(weights, **settings)
    checkpoint = open_checkpoint(model)
    loader = Loader(checkpoint, pipeline, progress=True)
    # Closing ends the progress bar, which would else be drawn over an error.
    with contextlib.closing(loader.values(jax.devices("cpu")[0])) as values:
        packed.write(folder, checkpoint, values)
    return loader.report
