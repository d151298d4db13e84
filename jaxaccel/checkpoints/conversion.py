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
from jaxaccel.pipeline.planning import needs_no_cast
from jaxaccel.pipeline.report import WeightReport
from jaxaccel.pipeline.settings import CASTS
from jaxaccel.runtime.arena import Arena
from jaxaccel.runtime.offload import OffloadStore

_MAX_READERS = 4
"""Each reading thread holds a tensor twice, and more threads would only wait for the GIL."""


class Placer:
    """Puts parameters where a model runs them from: on the device, or for a layer in the offload store if there is one.

    Attributes:
      platform: where the model will run. That is the device's platform, unless parameters are only staged there.
      keeps_everything: whether every parameter stays on the device.
    """

    def __init__(self, device: Any, offload: OffloadStore | None, platform: str | None = None) -> None:
        self.platform = platform or device.platform
        self.keeps_everything = offload is None
        self._device = device
        self._offload = offload
        self._arena = Arena()

    def place(self, path: str, value: Any) -> Any:
        """Stores a parameter, and returns it on the device or else as a handle for `fetch`."""
        if self._offload and path.startswith("layers/"):
            return self._offload.store(value)
        on_cpu = self._device.platform == "cpu"
        return jax.device_put(jax.tree.map(self._arena.copy, value) if on_cpu else value, self._device)

    def fetch(self, path: str, placed: Any) -> Any:
        """Returns a parameter on the device, from what `place` returned."""
        return self._offload.fetch(placed) if self._offload and path.startswith("layers/") else placed


class Converter:
    """Reads and packs a checkpoint's parameters on demand. It is the `fitting.WeightSource` of a checkpoint.

    A parameter is an array, or a tuple of pieces that each hold some of its outputs.

    Args:
      checkpoint: the source of the parameters.
      graph: the graph of its model.
      device: the device to pack on.
      placer: keeps each result, so that it is packed once. Without one, nothing is kept.
      advance: a progress callback, called with the size of each parameter that is converted.
      calibrated: weights to use in place of packing them.

    Attributes:
      parameters: the graph's parameters, by path.
      reports: a report for each piece, by path and the format that was asked for.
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
        self._casts = float32_casts(graph)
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
            value = self._placer.place(path, value)
            self._placed[path, format] = value
        return value

    def preload(self, formats: Mapping[str, str]) -> None:
        """Reads the matrices that need no packing on several threads, if the checkpoint and the placer allow it."""
        if not (self._checkpoint.is_thread_safe and self._placer and self._placer.keeps_everything):
            return
        paths = [path for path, format in formats.items() if self._keeps_author_format(path, format)]
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_READERS)) as pool:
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
        if self._keeps_author_format(path, format):
            return self.value(path, format)
        with jax.default_device(self.device):
            pieces = self._read(path)
        return (
            self.value(path, format, pieces) if self._stays_as_stored(path, pieces, format) else _joined_floats(pieces)
        )

    def floats(self, path: str, format: str) -> np.ndarray | None:
        """Returns the floats that this format would be fitted to, or None if the parameter stays as it is."""
        pieces = self._read(path)
        return None if self._stays_as_stored(path, pieces, format) else _joined_floats(pieces)

    def stored(self, path: str, format: str | None) -> tuple[Any, int]:
        """Returns the parameter as it is stored in this format, and its bytes."""
        format = format or self._casts.get(path)
        return self.value(path, format), sum(report.bytes_after for report in self.reports[path, format])

    def canonical_path(self, path: str, format: str | None) -> str:
        """Returns `path`, since our models hold a tied weight only once."""
        return path

    def _read(self, path: str) -> list[Any]:
        return self._checkpoint.read(path, self.parameters[path].shape)

    def _keeps_author_format(self, path: str, format: str | None) -> bool:
        """Returns whether it is a matrix whose format the checkpoint's author chose, and nobody has named another."""
        return self._checkpoint.settled and len(self.parameters[path].shape) > 1 and format in (None, "auto")

    def _stays_as_stored(self, path: str, pieces: list[Any], format: str | None) -> bool:
        return self._keeps_author_format(path, format) or (_is_quantized(pieces) and format not in CASTS)

    def _pack(self, path: str, pieces: list[Any], format: str | None) -> list[tuple[Any, WeightReport]]:
        """Returns the value and the report of each piece. A parameter that is converted becomes one piece."""
        parameter = self.parameters[path]
        note = self._notes[path]  # It says why a weight is left in float.
        if not self._stays_as_stored(path, pieces, format):
            if (path, format) in self._calibrated:
                value, report = self._calibrated[path, format]
            else:
                value, report = pack(parameter, _joined_floats(pieces), format or "float32", "" if format else note)
            return [(value, dataclasses.replace(report, bytes_before=sum(piece.nbytes for piece in pieces)))]
        note = self._checkpoint.note(path) or ("" if _is_quantized(pieces) else note)
        if self._platform != "cpu":  # where XLA multiplies plain floats well
            pieces = [dequantize(x).astype(x.spec.floats) if is_packed(x) and x.spec.floats else x for x in pieces]
        return [pack(dataclasses.replace(parameter, shape=piece.shape), piece, None, note) for piece in pieces]


def float32_casts(graph: Graph) -> dict[str, str]:
    """Returns `"float32"` for each path that was asked for in it.

    The graph takes every weight to be float32, so it plans no such cast. A checkpoint's weight may still need one.
    """
    return {path: "float32" for path, reason in reasons(graph).items() if reason == needs_no_cast("float32")}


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
