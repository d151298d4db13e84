"""The type of a kernel's result."""

from typing import Any

import jax


def varying_as(x: jax.Array, shape: tuple[int, ...], dtype: Any = "float32") -> jax.ShapeDtypeStruct:
    """Returns the type of a result that varies over the same manual axes as `x`, which Pallas must be told."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(x).manual_axis_type)
