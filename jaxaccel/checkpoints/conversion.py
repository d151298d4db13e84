"""Reading a checkpoint's parameters one at a time, and packing each as it was chosen."""

import concurrent.futures
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.convert import dequantize
from jaxaccel.models.layers import output_axis
from jaxaccel.pipeline.fitting import Calibrated
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.packing import pack, reasons
from jaxaccel.pipeline.report import WeightReport
from jaxaccel.pipeline.settings import CASTS
from jaxaccel.runtime.arena import Arena
from jaxaccel.runtime.shelf import Shelf

_MOST_READERS = 4
"""Each holds a tensor twice, and more of them would wait for Python's lock."""


class Placer:
    """Puts parameters where a model runs them from: on the device, or a layer's on the shelf if there is one.

    Attributes:
      platform: where the model will run, which is the device's unless parameters only wait there.
      keeps_everything: whether there is no shelf.
    """

    def __init__(self, device: Any, shelf: Shelf | None, platform: str | None = None) -> None:
        self.platform = platform or device.platform
        self.keeps_everything = shelf is None
        self._device = device
        self._shelf = shelf
        self._arena = Arena()

    def place(self, path: str, value: Any) -> Any:
        if self._shelf and path.startswith("layers/"):
            return self._shelf.store(value)
        on_cpu = self._device.platform == "cpu"
        return jax.device_put(jax.tree.map(self._arena.copy, value) if on_cpu else value, self._device)

    def fetch(self, path: str, placed: Any) -> Any:
        return self._shelf.fetch(placed) if self._shelf and path.startswith("layers/") else placed


class Converter:
    """A parameter is an array, or a tuple of those that make it up along its outputs.

    Args:
      checkpoint: where the parameters come from.
      graph: of its model.
      device: where they are packed.
      placer: keeps each result, so that it is packed once. Without one, nothing is kept.
      advance: is told the size of each parameter that is converted.
      calibrated: weights to take in place of packing them.

    Attributes:
      reports: for each piece, by path and the format that was asked for.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        graph: Graph,
        device: Any,
        placer: Placer | None,
        advance: Callable[[int], None],
        calibrated: Calibrated | None = None,
    ) -> None:
        self.parameters = {parameter.path: parameter for parameter in graph.parameters}
        self.reports: dict[tuple[str, str | None], list[WeightReport]] = {}
        self._checkpoint = checkpoint
        self._notes: Mapping[str, str] = reasons(graph)
        self.device = device
        self._placer = placer
        self._platform = (placer or device).platform
        self._advance = advance
        self._calibrated = calibrated or {}
        self._placed: dict[tuple[str, str | None], Any] = {}

    def placed(self, path: str, format: str | None, pieces: list[Any] | None = None) -> Any:
        """Returns the parameter in this format, as the placer has it. `pieces` saves reading it again."""
        if (path, format) in self._placed:
            return self._placed[path, format]
        with jax.default_device(self.device):
            results = self._pack(path, self._read(path) if pieces is None else pieces, format)
        self.reports[path, format] = [report for _, report in results]
        self._advance(math.prod(self.parameters[path].shape))
        value = results[0][0] if len(results) == 1 else tuple(value for value, _ in results)
        if self._placer:
            value = self._placed[path, format] = self._placer.place(path, value)
        return value

    def place_ahead(self, formats: Mapping[str, str]) -> None:
        """Places the matrices that are only copied on several threads, where the checkpoint and the placer allow it."""
        if not (self._checkpoint.is_thread_safe and self._placer and self._placer.keeps_everything):
            return
        paths = [path for path, format in formats.items() if self._is_settled(path, format)]
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS)) as pool:
            list(pool.map(self.placed, paths, map(formats.get, paths)))

    def release(self, path: str) -> None:
        """Stops keeping the parameter, in every format."""
        self._placed = {key: value for key, value in self._placed.items() if key[0] != path}

    def value(self, path: str, format: str | None, pieces: list[Any] | None = None) -> Any:
        """Returns the parameter in this format, ready to run."""
        placed = self.placed(path, format, pieces)
        return self._placer.fetch(path, placed) if self._placer else placed

    def original(self, path: str, format: str) -> Any:
        """Returns the NumPy floats that this format would be fitted to, or the parameter if it stays as it is."""
        if self._is_settled(path, format):
            return self.value(path, format)
        with jax.default_device(self.device):
            pieces = self._read(path)
        return self.value(path, format, pieces) if self._stays(path, pieces, format) else _joined_floats(pieces)

    def floats(self, path: str, format: str) -> np.ndarray | None:
        """With `stored` and `twin`, this makes it a `fitting.Weights`."""
        pieces = self._read(path)
        return None if self._stays(path, pieces, format) else _joined_floats(pieces)

    def stored(self, path: str, format: str | None) -> tuple[Any, int]:
        return self.value(path, format), sum(report.bytes_after for report in self.reports[path, format])

    def twin(self, path: str, format: str | None) -> str:
        return path

    def _read(self, path: str) -> list[Any]:
        return self._checkpoint.read(path, self.parameters[path].shape)

    def _is_settled(self, path: str, format: str | None) -> bool:
        """Returns whether it is a matrix whose format the checkpoint's author chose, and nobody has named another."""
        return self._checkpoint.settled and len(self.parameters[path].shape) > 1 and format in (None, "auto")

    def _stays(self, path: str, pieces: list[Any], format: str | None) -> bool:
        return self._is_settled(path, format) or (_is_quantized(pieces) and format not in CASTS)

    def _pack(self, path: str, pieces: list[Any], format: str | None) -> list[tuple[Any, WeightReport]]:
        parameter = self.parameters[path]
        note = self._notes[path]  # It says why a weight is left in float.
        if not self._stays(path, pieces, format):
            value, report = self._calibrated.get((path, format)) or pack(
                parameter, _joined_floats(pieces), format or "float32", "" if format else note
            )
            return [(value, dataclasses.replace(report, bytes_before=sum(piece.nbytes for piece in pieces)))]
        note = self._checkpoint.note(path) or ("" if _is_quantized(pieces) else note)
        if self._platform != "cpu":  # where XLA multiplies plain floats well
            pieces = [dequantize(x).astype(x.spec.floats) if is_packed(x) and x.spec.floats else x for x in pieces]
        return [pack(dataclasses.replace(parameter, shape=piece.shape), piece, None, note) for piece in pieces]


def _is_quantized(pieces: list[Any]) -> bool:
    return any(is_packed(piece) and not piece.spec.floats for piece in pieces)


def _joined_floats(pieces: list[Any]) -> np.ndarray:
    floats = [np.asarray(dequantize(piece) if is_packed(piece) else piece) for piece in pieces]
    return floats[0] if len(floats) == 1 else np.concatenate(floats, output_axis(floats[0].ndim))


def with_activations(value: Any, activations: str | None) -> Any:
    """Returns a parameter whose packed pieces have these activations. None keeps their own."""

    def change(piece: Any) -> Any:
        return dataclasses.replace(piece, activations=activations) if is_packed(piece) and activations else piece

    return tuple(map(change, value)) if isinstance(value, tuple) else change(value)
