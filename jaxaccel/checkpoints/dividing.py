"""Cutting a decoder's parameters on the host, and giving each device of a mesh its part."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxaccel.formats.array import is_packed
from jaxaccel.formats.parts import take_outputs
from jaxaccel.models.division import Division
from jaxaccel.runtime.arena import Arena
from jaxaccel.runtime.mesh import DeviceGroup, replicated


class Divider:
    """Places parameters for a `shard_map`. A packed weight has the static data of one device's part."""

    def __init__(self, division: Division, group: DeviceGroup) -> None:
        self._division = division
        self._group = group
        self._arena = Arena()

    def place(self, path: str, value: Any) -> Any:
        """Returns a parameter on the devices. It is an array, or a tuple of those with some of the outputs each."""
        projections = self._division.outputs(path.split("/")[-2])
        if not projections:
            return replicated(np.array(value), self._group.mesh)
        placed = []
        first = 0
        for piece in value if isinstance(value, tuple) else (value,):
            end = first + piece.shape[0]
            inside = [outputs for outputs in projections if first <= outputs.max() < end]
            if not any(outputs.max() == end - 1 for outputs in inside):
                raise ValueError(f"{path} changes its format inside a projection, so a mesh cannot divide it")
            outputs = np.concatenate(inside, axis=1)[list(self._group.local)]
            placed.append(self._divided(piece, np.where(outputs < 0, -1, outputs - first)))
            first = end
        return tuple(placed) if isinstance(value, tuple) else placed[0]

    def _divided(self, piece: Any, outputs: np.ndarray) -> Any:
        """`outputs` has a row for each of this process's devices."""
        if not is_packed(piece):
            return self._joined([_take_rows(np.asarray(piece), own) for own in outputs])
        parts = [take_outputs(piece, own) for own in outputs]
        return dataclasses.replace(
            parts[0],
            codes=self._joined([part.codes for part in parts]),
            scales=self._joined([part.scales for part in parts]),
            exponent=replicated(np.array(piece.exponent), self._group.mesh),
        )

    def _joined(self, parts: list[Any]) -> jax.Array:
        on_cpu = self._group.mesh.devices[0].platform == "cpu"
        return self._group.divided([self._arena.copy(part) for part in parts] if on_cpu else parts)


def _take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    part = values[rows]
    part[rows < 0] = 0
    return part
