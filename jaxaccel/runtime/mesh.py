"""`DeviceGroup`: the devices of a mesh, which all run one program, each on its own part of the arrays."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

AXIS = "devices"

WHOLE = jax.P()
"""An array that every device holds."""

DIVIDED = jax.P(AXIS)
"""One array of the same shape on each device. Outside a program, they are joined along their first axis."""


def check_mesh(mesh: object) -> None:
    """Raises unless it is a mesh with devices."""
    if isinstance(mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh is an AbstractMesh, which has no devices to load a model on; use jax.make_mesh")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if mesh.empty:
        raise ValueError("mesh has no devices")


class DeviceGroup:
    """The devices of a mesh along one axis, whatever the shape and the types of its own.

    Attributes:
      mesh: with the one axis `AXIS`.
      local: this process's devices, by their place on that axis.
    """

    def __init__(self, mesh: Mesh) -> None:
        devices = mesh.devices.ravel()
        self.mesh = Mesh(devices, (AXIS,), axis_types=(AxisType.Auto,))
        self.local = {place: device for place, device in enumerate(devices) if device in mesh.local_devices}
        if not self.local:
            raise ValueError(f"mesh has no device of this process, which is number {jax.process_index()}")

    def divided(self, parts: Sequence[np.ndarray]) -> jax.Array:
        """Returns a `DIVIDED` array, from a part for each of the `local` devices."""
        rows, *rest = parts[0].shape
        arrays = [jax.device_put(part, device) for part, device in zip(parts, self.local.values(), strict=True)]
        sharding = NamedSharding(self.mesh, DIVIDED)
        return jax.make_array_from_single_device_arrays((self.mesh.size * rows, *rest), sharding, arrays)

    def on_each(
        self, fn: Callable[..., Any], in_specs: Mapping[int, Any], out_specs: Any, static: Collection[int]
    ) -> Callable[..., Any]:
        """Returns a function that runs `fn` on each device.

        Args:
          fn: takes and returns one device's arrays.
          in_specs: by position, for the arguments that are not `WHOLE`.
          out_specs: as for `jax.shard_map`.
          static: the positions of arguments that are no arrays.
        """

        @functools.wraps(fn)
        def run(*args: Any) -> Any:
            traced = {place: arg for place, arg in enumerate(args) if place not in static}

            def body(own: dict[int, Any]) -> Any:
                return fn(*(own.get(place, arg) for place, arg in enumerate(args)))

            specs = {place: in_specs.get(place, WHOLE) for place in traced}
            # To JAX's check, what was gathered still varies between devices.
            return jax.shard_map(body, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs, check_vma=False)(traced)

        return run


def replicated(x: np.ndarray, mesh: Mesh) -> jax.Array:
    """Returns `x` on every device of a mesh. Each process gives its own, and none is sent to another."""
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, WHOLE), lambda _: x)


def from_first_device(x: jax.Array) -> jax.Array:
    """Returns the first device's `x`, inside a function that runs on each."""
    return jax.lax.all_gather(x, AXIS)[0]
