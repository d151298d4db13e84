"""Cutting a decoder's parameters on the host, and giving each device of a mesh its shard."""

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
    """Places a decoder's parameters for a `shard_map`. A packed weight has the static shape of one device's shard."""

    def __init__(self, division: Division, group: DeviceGroup) -> None:
        self._division = division
        self._group = group
        self._arena = Arena()

    def place(self, path: str, value: Any) -> Any:
        """Returns a parameter on the devices. It is an array, or a tuple of pieces with some of its outputs each."""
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
        """Shards one piece. Each row of `outputs` lists the outputs of one local device, with -1 for padding."""
        if not is_packed(piece):
            return self._joined([_take_rows(np.asarray(piece), rows) for rows in outputs])
        shards = [take_outputs(piece, rows) for rows in outputs]
        return dataclasses.replace(
            shards[0],
            codes=self._joined([shard.codes for shard in shards]),
            scales=self._joined([shard.scales for shard in shards]),
            exponent=replicated(np.array(piece.exponent), self._group.mesh),
        )

    def _joined(self, shards: list[Any]) -> jax.Array:
        """Returns one array on the mesh, from the shard of each local device."""
        on_cpu = self._group.mesh.devices[0].platform == "cpu"
        return self._group.divided([self._arena.copy(shard) for shard in shards] if on_cpu else shards)


def _take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns these rows of `values`, with zeros for a negative index."""
    shard = values[rows]
    shard[rows < 0] = 0
    return shard
