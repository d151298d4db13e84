"""Products with a stack of packed weights whose stack axes are sharded.

A product names its layer by an index into the whole stack. Where a leading axis of the activations runs along a stack
axis, as one does along the shards of a weight, the two are paired: they are sharded alike, and nothing is sent. Along
any other stack axis, such as one of experts, the device that holds the layer computes, and the results are summed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.kernels.partitioning import Names, Placement


class Pairing(NamedTuple):
    """What is known of the `layer` of a product. It changes no result.

    Attributes:
      axes: for the first axes of `layer`, the stack axis that each runs along, or None.
      has_shards: whether the weight was packed in shards.
    """

    axes: tuple[int | None, ...] = ()
    has_shards: bool = False

    def stack_names(self, depth: int, prefix: str = "stack") -> Names:
        """Returns the names of the stack axes. One that is paired has that of its axis of rows."""
        return tuple(f"row{self.axes.index(axis)}" if axis in self.axes else f"{prefix}{axis}" for axis in range(depth))


def weight_names(stack: Names) -> list[Names]:
    """Returns the names of the axes of codes, scales and exponent."""
    return [(*stack, None, None, None), (*stack, None, None, None), stack]


@dataclasses.dataclass(frozen=True)
class LocalLayers:
    """The layers of a product, as one device sees them.

    Attributes:
      index: the index into the device's shard of the stack. It is out of range where that into the whole stack is.
      is_elsewhere: true where another device holds the layer.
      mesh_axes: the axes of the mesh along which those devices lie.
    """

    index: jax.Array
    is_elsewhere: jax.Array
    mesh_axes: tuple[str, ...]

    @classmethod
    def of(cls, layer: jax.Array, local_shape: Sequence[int], names: Names, placement: Placement) -> "LocalLayers":
        """Translates indices into the whole stack for a device whose shard has this shape and these axis names."""
        spread = [placement.get(name or "", ()) for name in names]
        is_elsewhere = jnp.zeros(layer.shape, bool)
        if not any(spread):
            return cls(layer, is_elsewhere, ())
        shape = [size * math.prod(map(lax.axis_size, axes)) for size, axes in zip(local_shape, spread, strict=True)]
        index = jnp.zeros_like(layer)
        summed: tuple[str, ...] = ()
        for digit, size, name, axes in zip(_digits(layer, shape), local_shape, names, spread, strict=True):
            index = index * size + digit % size
            if axes and not str(name).startswith("row"):
                is_elsewhere |= digit // size != lax.axis_index(axes)
                summed += axes
        exists = (layer >= 0) & (layer < math.prod(shape))
        return cls(jnp.where(exists, index, -1), is_elsewhere & exists, summed)

    def joined(self, y: jax.Array) -> jax.Array:
        """Returns on every device the results of those that hold the layers."""
        if not self.mesh_axes:
            return y
        is_elsewhere = lax.expand_dims(self.is_elsewhere, range(self.is_elsewhere.ndim, y.ndim))
        result: jax.Array = lax.psum(jnp.where(is_elsewhere, 0, y), self.mesh_axes)
        return result


def _digits(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def multiply_local_shard(
    multiply: Callable[..., jax.Array], names: Names, placement: Placement, x: jax.Array, *weight: jax.Array
) -> jax.Array:
    """Returns `multiply(x, codes, scales, exponent, layer)` from one device's shard of each."""
    *leaves, layer = weight
    local = LocalLayers.of(layer, leaves[-1].shape, names, placement)
    if not local.mesh_axes:
        return multiply(x, *leaves, local.index)
    # Among several indices, one of -1 is skipped.
    return local.joined(multiply(x[None], *leaves, jnp.where(local.is_elsewhere, -1, local.index)[None])[0])


def mapped_over_pairs(
    multiply: Callable[..., jax.Array], pairing: Pairing, x: jax.Array, *weight: jax.Array
) -> jax.Array:
    """Returns `multiply(x, codes, scales, exponent, layer)` in a form that XLA can partition by itself.

    `multiply` is plain JAX, and is mapped over each pair of an axis of rows and a stack axis.
    """
    *leaves, layer = weight
    shape = leaves[-1].shape
    others = [axis for axis in range(len(shape)) if axis not in pairing.axes]
    digits = _digits(layer, shape)
    index = sum((digits[axis] * math.prod(shape[other] for other in others if other > axis) for axis in others), 0)
    index = jnp.where((layer >= 0) & (layer < math.prod(shape)), index, np.int32(-1))
    pairs = [(row, axis) for row, axis in enumerate(pairing.axes) if axis is not None]
    for count, (row, axis) in reversed(list(enumerate(pairs))):
        leaf_axis = axis - sum(outer < axis for _, outer in pairs[:count])
        multiply = jax.vmap(multiply, (row - count, leaf_axis, leaf_axis, leaf_axis, row - count), row - count)
    return multiply(x, *leaves, index)
