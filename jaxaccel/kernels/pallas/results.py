"""The type of a kernel's result."""

from typing import Any

import jax


def varying_as(x: jax.Array, shape: tuple[int, ...], dtype: Any = "float32") -> jax.ShapeDtypeStruct:
    """Inside `shard_map`, Pallas must be told over which axes a result varies."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(x).manual_axis_type)
