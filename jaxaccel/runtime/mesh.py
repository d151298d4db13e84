"""`DeviceGroup`: the devices of a mesh, which all run one program, each on its own shard of the arrays."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

AXIS = "devices"

REPLICATED_SPEC = jax.P()
"""The spec of an array that every device holds in full."""

SHARDED_SPEC = jax.P(AXIS)
"""The spec of one shard of the same shape on each device. Outside a program, they are joined along their first axis."""


def check_mesh(mesh: object) -> None:
    """Raises unless `mesh` is a `jax.sharding.Mesh` with devices."""
    if isinstance(mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh is an AbstractMesh, which has no devices to load a model on; use jax.make_mesh")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if mesh.empty:
        raise ValueError("mesh has no devices")


class DeviceGroup:
    """The devices of a mesh along a single axis, whatever the shape and the axis types of that mesh.

    Attributes:
      mesh: the same devices, with the one axis `AXIS`.
      local: this process's devices, by their position on that axis.
    """

    def __init__(self, mesh: Mesh) -> None:
        devices = mesh.devices.ravel()
        self.mesh = Mesh(devices, (AXIS,), axis_types=(AxisType.Auto,))
        self.local = {position: device for position, device in enumerate(devices) if device in mesh.local_devices}
        if not self.local:
            raise ValueError(f"mesh has no device of this process, which is number {jax.process_index()}")

    def divided(self, shards: Sequence[np.ndarray]) -> jax.Array:
        """Returns a `SHARDED_SPEC` array, from a shard for each of the `local` devices."""
        rows, *rest = shards[0].shape
        arrays = [jax.device_put(shard, device) for shard, device in zip(shards, self.local.values(), strict=True)]
        sharding = NamedSharding(self.mesh, SHARDED_SPEC)
        return jax.make_array_from_single_device_arrays((self.mesh.size * rows, *rest), sharding, arrays)

    def shard_map(
        self, fn: Callable[..., Any], in_specs: Mapping[int, Any], out_specs: Any, static: Collection[int]
    ) -> Callable[..., Any]:
        """Returns a function that runs `fn` on each device.

        Args:
          fn: a function that takes and returns one device's shards.
          in_specs: the spec of each argument that is not `REPLICATED_SPEC`, by its position.
          out_specs: the specs of the results, as for `jax.shard_map`.
          static: the positions of the arguments that are not arrays.
        """

        @functools.wraps(fn)
        def run(*args: Any) -> Any:
            traced = {position: arg for position, arg in enumerate(args) if position not in static}

            def body(shards: dict[int, Any]) -> Any:
                return fn(*(shards.get(position, arg) for position, arg in enumerate(args)))

            specs = {position: in_specs.get(position, REPLICATED_SPEC) for position in traced}
            # `check_vma` would take the result of an all-gather to vary between devices.
            return jax.shard_map(body, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs, check_vma=False)(traced)

        return run


def replicated(x: np.ndarray, mesh: Mesh) -> jax.Array:
    """Returns `x` on every device of a mesh. Each process supplies its own copy, and nothing is sent between them."""
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, REPLICATED_SPEC), lambda _: x)


def from_first_device(x: jax.Array) -> jax.Array:
    """Returns the first device's `x` on every device. Call it inside `DeviceGroup.shard_map`."""
    return jax.lax.all_gather(x, AXIS)[0]
