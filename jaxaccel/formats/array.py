"""`QuantizedArray`: a packed weight as a pytree."""

import dataclasses
import math
from typing import Any, NoReturn

import jax
import numpy as np

from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.spec import FORMATS, PANEL, Format, Scales, panel_count, stored_columns


class NotAnArray(TypeError, AttributeError):
    """A packed weight was used as an array. It is an `AttributeError` too, so that `hasattr` returns False."""


@dataclasses.dataclass(frozen=True)
class Split:
    """The role of each axis of a weight, which makes it a stack of `[inputs, outputs]` matrices.

    Attributes:
      shape: the shape of the weight.
      in_axes: the axes that a product contracts.
      stack_axes: the axes that number the matrices, such as those of layers or experts.
      shard_axes: those of the stack axes that number the shards of the axis after them.
    """

    shape: tuple[int, ...]
    in_axes: tuple[int, ...]
    stack_axes: tuple[int, ...] = ()
    shard_axes: tuple[int, ...] = ()

    @property
    def out_axes(self) -> tuple[int, ...]:
        """The axes that are neither contracted nor stack axes."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.in_axes + self.stack_axes)

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation that puts the stack axes first, then the inputs, and then the outputs."""
        return self.stack_axes + self.in_axes + self.out_axes

    @property
    def row_shard_axes(self) -> tuple[int, ...]:
        """The shard axes that cut a contracted axis."""
        contracted = self.joined.in_axes
        return tuple(axis for axis in self.shard_axes if self._joined_axis(axis) in contracted)

    @property
    def joined(self) -> "Split":
        """The split of the same weight on one device, with each shard axis merged into the axis that it cuts."""
        if not self.shard_axes:
            return self
        shape = [1] * (len(self.shape) - len(self.shard_axes))
        for axis, size in enumerate(self.shape):
            shape[self._joined_axis(axis)] *= size
        in_axes = tuple(self._joined_axis(axis) for axis in self.in_axes)
        stack_axes = tuple(self._joined_axis(axis) for axis in self.stack_axes if axis not in self.shard_axes)
        return Split(tuple(shape), in_axes, stack_axes)

    def _joined_axis(self, axis: int) -> int:
        return axis - sum(shard < axis for shard in self.shard_axes)

    def keeps_groups(self, spec: Format) -> bool:
        """Returns whether no shard ends within a run of inputs that share a scale, other than a whole column."""
        runs = (math.prod(self.shape[axis] for axis in self.in_axes if axis > cut) for cut in self.row_shard_axes)
        return spec.scales is Scales.COLUMN or all(spec.padded_inputs(run) == run for run in runs)

    def sizes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the size of each of these axes."""
        return tuple(self.shape[axis] for axis in axes)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """The sizes `(layers, inputs, outputs)` of the weight as a stack of matrices."""
        layers, inputs, outputs = (math.prod(self.sizes(a)) for a in (self.stack_axes, self.in_axes, self.out_axes))
        return layers, inputs, outputs

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        """Returns `[layers, inputs, outputs]` in the shape of the weight."""
        return matrices.reshape(self.sizes(self.order)).transpose(np.argsort(self.order).tolist())

    def abstract(self, format: str, dtype: Any, shape: tuple[int, ...] | None = None) -> "QuantizedArray":
        """Returns the packed weight, with a `ShapeDtypeStruct` for each leaf.

        Args:
          format: the name of the format.
          dtype: the dtype of the float weight.
          shape: the shape of the float weight, if it is reshaped to that of this split for packing.
        """
        _, inputs, outputs = self.matrices
        stack_shape = self.sizes(self.stack_axes)
        spec = FORMATS[format]
        panels = (*stack_shape, panel_count(outputs))
        leaves: tuple[Any, Any, Any] = (
            jax.ShapeDtypeStruct((*panels, spec.code_rows(inputs), stored_columns(outputs)), np.int32),
            jax.ShapeDtypeStruct((*panels, spec.scale_rows(inputs), stored_columns(outputs)), np.uint16),
            jax.ShapeDtypeStruct(stack_shape, np.int32),
        )
        layer_axes = tuple(sorted(self.in_axes + self.out_axes))
        offsets = tuple(axis - index for index, axis in enumerate(self.stack_axes))
        axes = tuple(map(layer_axes.index, self.in_axes))
        return QuantizedArray(
            *leaves,
            format,
            self.sizes(layer_axes),
            axes,
            np.dtype(dtype),
            stack_offsets=offsets if any(offsets) else (),
            outer_shape=None if shape == self.joined.shape else shape,
            shard_axes=tuple(self.stack_axes.index(axis) - len(stack_shape) for axis in self.shard_axes),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """A packed weight, or a stack of them. Make one with `quantize`.

    Every leaf is an integer array, so optimizers, gradient filters and casts of a tree's floats leave it alone.
    Stack axes lead each leaf and are not part of the static data, so `scan` and `vmap` can slice them.

    Attributes:
      codes: `int32[*stack, panels, words, 128]`. With up to 96 outputs, the last axis may have just those.
      scales: `uint16[*stack, panels, rows, 128]`, or as narrow as `codes`.
      exponent: `int32[*stack]`. A layer's values are multiplied by `2 ** exponent`, which keeps float16 scales
        in range whatever the size of the weights.
      format: the name of the format.
      layer_shape: the shape of one layer of the original weight.
      axes: the axes of `layer_shape` that a matmul contracts, in rising order.
      dtype: the dtype of the original weight.
      stack_offsets: for a weight whose stack axes did not lead it, how many of a layer's axes came before each.
      outer_shape: for a weight that was reshaped before it was packed, the shape that it had.
      activations: `"int8"` or `"float"`, for the products with this weight that name neither.
      settings: for a weight that `accelerate` packed, the settings of that call.
      rotated: whether the codes stand for the weight after a Hadamard transform of its inputs, as calibration may
        choose. Products then transform their activations to match, and `dequantize` and `lookup` undo it.
      shard_axes: for a sharded weight, the stack axes that number its shards, counted from the last. A layer is then
        one shard, so that inside `shard_map` the weight has the shape of a device's own part.
    """

    codes: jax.Array
    scales: jax.Array
    exponent: jax.Array
    format: str = dataclasses.field(metadata={"static": True})
    layer_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})
    stack_offsets: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    outer_shape: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    activations: str = dataclasses.field(default="int8", metadata={"static": True})
    settings: TreeSettings | None = dataclasses.field(default=None, metadata={"static": True})
    rotated: bool = dataclasses.field(default=False, metadata={"static": True})
    shard_axes: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def spec(self) -> Format:
        """The description of the format: its bits, its offset and its kind of scales."""
        return FORMATS[self.format]

    @property
    def rounds_activations(self) -> bool:
        """Whether a product with this weight rounds its input to int8 by default."""
        return self.activations == "int8" and not self.spec.floats

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The sizes of the stack axes, which lead each leaf."""
        return tuple(self.exponent.shape)

    @property
    def split(self) -> Split:
        """The role of each axis: contracted, output or stack."""
        # `scan` and `vmap` take stack axes from the front or add them there, so offsets count from the back.
        depth = len(self.stack_shape)
        offsets = ((0,) * depth + self.stack_offsets)[len(self.stack_offsets) :]
        stack = tuple(offset + index for index, offset in enumerate(offsets))
        layer = [axis for axis in range(depth + len(self.layer_shape)) if axis not in stack]
        sizes = dict(zip((*stack, *layer), self.stack_shape + self.layer_shape, strict=True))
        shape = tuple(sizes[axis] for axis in sorted(sizes))
        in_axes = tuple(layer[axis] for axis in self.axes)
        return Split(shape, in_axes, stack, tuple(stack[axis] for axis in self.shard_axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this one replaces."""
        shape = self.split.joined.shape
        return self.outer_shape if self.outer_shape and math.prod(self.outer_shape) == math.prod(shape) else shape

    @property
    def ndim(self) -> int:
        """The number of axes of `shape`."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values in the original weight."""
        return math.prod(self.shape)

    @property
    def in_shape(self) -> tuple[int, ...]:
        """The sizes of the contracted axes, in which the input of `matmul` ends."""
        unsharded = self.split.joined
        return unsharded.sizes(unsharded.in_axes)

    @property
    def out_axes(self) -> tuple[int, ...]:
        """The axes of `layer_shape` that are not contracted."""
        return tuple(axis for axis in range(len(self.layer_shape)) if axis not in self.axes)

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The sizes of the output axes, in which the result of `matmul` ends."""
        unsharded = self.split.joined
        return unsharded.sizes(unsharded.out_axes)

    @property
    def nbytes(self) -> int:
        """The bytes in memory, padding and scales included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (self.codes, self.scales, self.exponent))

    def __jax_array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotAnArray(
            f"the packed weight {self} is used as an array. Call the function through ja.with_packed_weights(fn), or "
            "name a module's method in accelerate_module(..., methods=); ja.dequantize gives the floats"
        )

    __array__ = __getitem__ = __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __truediv__ = __jax_array__
    T = mT = astype = reshape = swapaxes = transpose = property(__jax_array__)

    def __str__(self) -> str:
        # JAX fills the leaves with placeholders that have no shape, for example in a tree of shardings.
        shape = self.shape if hasattr(self.exponent, "shape") else self.layer_shape
        return f"{self.format}{list(shape)}"

    def __repr__(self) -> str:
        activations = "" if self.activations == "int8" else f", activations={self.activations!r}"
        rotated = ", rotated=True" if self.rotated else ""
        return f"QuantizedArray({self}, axes={self.axes}{activations}{rotated})"


def is_packed(value: object) -> bool:
    """Returns whether `value` is a `QuantizedArray`. As an `is_leaf`, it keeps one whole in `jax.tree` functions."""
    return isinstance(value, QuantizedArray)


def require_packed(caller: str, name: str, value: object) -> None:
    """Raises unless the argument `name` of `caller` is a well-formed `QuantizedArray`."""
    if not isinstance(value, QuantizedArray):
        raise TypeError(f"{caller}: {name} must be a QuantizedArray from quantize(), not {type(value).__name__}")
    check_leaves(caller, value)


def check_leaves(caller: str, qw: QuantizedArray) -> None:
    """Raises `ValueError` unless the leaves have the shapes and dtypes that the static data calls for."""
    has_shard_axes = len(qw.stack_shape) >= -min(qw.shard_axes, default=0)
    if not has_shard_axes or len(qw.split.shape) - 1 in qw.split.shard_axes:
        raise ValueError(
            f"{caller}: a stack of {list(qw.stack_shape)} has no shard_axes {qw.shard_axes}; "
            "the axes that number a weight's shards may be split, but not sliced away"
        )
    abstract = qw.split.abstract(qw.format, qw.dtype)
    is_padded = qw.codes.shape[-1:] == (PANEL,)
    for name in ("codes", "scales", "exponent"):
        leaf = getattr(qw, name)
        expected = getattr(abstract, name)
        if is_padded and name != "exponent":
            expected = expected.update(shape=(*expected.shape[:-1], PANEL))
        if leaf.shape != expected.shape or leaf.dtype != expected.dtype:
            raise ValueError(
                f"{caller}: the {name} of {qw} must be {expected.dtype}{list(expected.shape)}, "
                f"not {leaf.dtype}{list(leaf.shape)}; only its stack axes may be sliced or split"
            )
