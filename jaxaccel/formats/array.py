"""`QuantizedArray`: a packed weight as a pytree."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxaccel.formats.spec import FORMATS, PANEL, Format, panel_count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """A packed weight, or a stack of them. Make one with `quantize`.

    Every leaf is an integer array, so optimizers, gradient filters and casts of a tree's floats leave it alone.
    Stack axes lead each leaf and are not part of the static data, so `scan` and `vmap` can slice them.

    Attributes:
      codes: `int32[*stack, panels, words, 128]`.
      scales: `uint16[*stack, panels, rows, 128]`.
      exponent: `int32[*stack]`. A layer's values are multiplied by `2 ** exponent`, which keeps float16 scales
        in range whatever the size of the weights.
      format: the name of the format.
      layer_shape: the shape of one layer of the original weight.
      axes: the axes of `layer_shape` that a matmul contracts, in rising order.
      dtype: the dtype of the original weight.
    """

    codes: jax.Array
    scales: jax.Array
    exponent: jax.Array
    format: str = dataclasses.field(metadata={"static": True})
    layer_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.exponent.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this one replaces."""
        return self.stack_shape + self.layer_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_shape(self) -> tuple[int, ...]:
        return tuple(self.layer_shape[axis] for axis in self.axes)

    @property
    def out_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.layer_shape)) if axis not in self.axes)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(self.layer_shape[axis] for axis in self.out_axes)

    @property
    def nbytes(self) -> int:
        """Bytes in memory, padding and scales included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (self.codes, self.scales, self.exponent))

    def check(self, caller: str) -> None:
        """Raises unless the leaves have the shapes and dtypes that the static data calls for."""
        inputs = math.prod(self.in_shape)
        panels = (*self.stack_shape, panel_count(math.prod(self.out_shape)))
        for name, dtype, shape in (
            ("codes", "int32", (*panels, self.spec.code_rows(inputs), PANEL)),
            ("scales", "uint16", (*panels, self.spec.scale_rows(inputs), PANEL)),
            ("exponent", "int32", self.stack_shape),
        ):
            leaf = getattr(self, name)
            if leaf.shape != shape or leaf.dtype != dtype:
                raise ValueError(
                    f"{caller}: the {name} of {self} must be {dtype}{list(shape)}, "
                    f"not {leaf.dtype}{list(leaf.shape)}; only its stack axes may be sliced or split"
                )

    def __str__(self) -> str:
        # JAX fills the leaves with placeholders that have no shape, for example in a tree of shardings.
        shape = self.shape if hasattr(self.exponent, "shape") else self.layer_shape
        return f"{self.format}{list(shape)}"

    def __repr__(self) -> str:
        return f"QuantizedArray({self}, axes={self.axes})"


def is_packed(value: object) -> bool:
    """The `is_leaf` that keeps a `QuantizedArray` whole in `jax.tree` functions."""
    return isinstance(value, QuantizedArray)


def require_packed(caller: str, name: str, value: object) -> None:
    if not isinstance(value, QuantizedArray):
        raise TypeError(f"{caller}: {name} must be a QuantizedArray from quantize(), not {type(value).__name__}")
    value.check(caller)
