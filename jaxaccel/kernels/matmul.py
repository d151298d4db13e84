"""`matmul`: float activations times a packed weight."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jaxaccel.formats import hadamard, shards
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.formats.spec import Activations
from jaxaccel.kernels import checks, matmul_xla, stacks
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas.hints import KernelHints, check_hints
from jaxaccel.kernels.pallas.matmul import matmul as pallas_matmul
from jaxaccel.kernels.partitioning import Placement, Signature, row_names
from jaxaccel.kernels.primitive import Kernel, KernelFn
from jaxaccel.kernels.stacks import Pairing


def matmul(
    x: ArrayLike,
    qw: QuantizedArray,
    *,
    layer: ArrayLike | None = None,
    activations: Activations | None = None,
    implementation: Implementation | None = None,
    hints: KernelHints | None = None,
) -> jax.Array:
    """Computes `x @ dequantize(qw)`, without expanding the weight.

    It is differentiable with respect to `x`, as if activations were not rounded.

    Args:
      x: `[..., in]`, in float32, bfloat16 or float16. For a weight with several contracted axes, it ends in them.
      qw: the packed weight.
      layer: for a stack of weights, which one to use. The stack is read in place, where slicing it would copy the
        layer. An array picks a layer for each entry of the leading axes of `x`. Several stack axes count as one,
        in row-major order.
      activations: `"int8"` rounds `x` inside, with a scale per 32 values (64 for ternary weights, and a whole row
        for `int8_channel`). A Pallas kernel rounds it and the weight to bfloat16 instead, which loses less.
        `"float"` keeps both, and is slower. None is `qw.activations`, which `quantize` sets to `"int8"`.
      implementation: `"cpu"` for the native kernel, `"pallas"` for that of a GPU or TPU, which a CPU interprets,
        `"xla"` for plain JAX, or None for the best on each platform.
      hints: the schedule of the Pallas kernel.

    Returns:
      `[..., out]`, in the dtype of `x`.

    Raises:
      TypeError: if `qw` is not packed, or `x` has another dtype.
      ValueError: if the shapes do not agree, if `layer` is missing for a stack or given without one, or if a known
        layer is outside the stack.

    Examples:
      >>> import jaxaccel as ja
      >>> ja.matmul(jnp.ones((1, 64)), ja.quantize(jnp.full((64, 2), 0.5), "ternary"))
      Array([[32., 32.]], dtype=float32)
    """
    require_packed("matmul", "the weight", qw)
    checks.check_implementation("matmul", implementation)
    check_hints("matmul", hints)
    mode = qw.activations if activations is None else activations
    checks.check_activations("matmul", mode)
    x = checks.as_floats("matmul", "x", x)
    row_axes = x.ndim - len(qw.in_shape)
    if row_axes < 0 or x.shape[row_axes:] != qw.in_shape:
        has, expects = ("x".join(map(str, shape)) or "no" for shape in (x.shape[max(row_axes, 0) :], qw.in_shape))
        raise ValueError(
            f"matmul: x has {has} features but the weight expects {expects} (x: {list(x.shape)}, weight: {qw})"
        )
    unsharded = qw.split.joined
    if (layer is None) != (not unsharded.stack_axes):
        need = "a stack, so it needs layer=, scan or vmap" if layer is None else "no stack, so it takes no layer="
        raise ValueError(f"matmul: the weight {qw} is {need}")
    index = checks.as_indices("matmul", "layer", 0 if layer is None else layer, 0, unsharded.matrices[0] - 1)
    if index.shape != x.shape[:row_axes][: index.ndim]:
        raise ValueError(f"matmul: layer {list(index.shape)} must match the leading axes of x {list(x.shape)}")
    multiply = functools.partial(flat_matmul, mode=mode, implementation=implementation, hints=hints)
    if qw.shard_axes:
        return _by_shard(multiply, x, qw, index)
    rows = x.reshape(*x.shape[:row_axes], math.prod(qw.in_shape))
    return multiply(rows, qw, index).reshape(x.shape[:row_axes] + qw.out_shape)


def _by_shard(multiply: Callable[..., jax.Array], x: jax.Array, qw: QuantizedArray, layer: jax.Array) -> jax.Array:
    """Returns `matmul` as one product for each shard. Those of rows are summed, and those of columns joined."""
    split = qw.split
    rows = x.shape[: x.ndim - len(qw.in_shape)]
    # An axis is labelled by its number in the split, or by a negative number if it is one of rows.
    row_labels = list(range(-len(rows), 0))
    inputs = tuple(sorted(split.in_axes + split.row_shard_axes))
    x_labels = [*row_labels, *inputs]
    shard_first_labels = [*split.shard_axes, *row_labels, *split.in_axes]
    x_shards = shards.reshape(x.astype(jnp.float32), rows + split.sizes(inputs))
    x_shards = x_shards.transpose([x_labels.index(label) for label in shard_first_labels if label in x_labels])
    lead = split.sizes(split.shard_axes) + rows
    positions = [position for position, label in enumerate(shard_first_labels) if label in x_labels]
    x_shards = shards.reshape(
        lax.broadcast_in_dim(x_shards, lead + split.sizes(split.in_axes), positions), (*lead, split.matrices[1])
    )

    paired = tuple(map(split.stack_axes.index, split.shard_axes))
    layer_numbers = np.moveaxis(
        np.arange(split.matrices[0], dtype=np.int32).reshape(qw.stack_shape), paired, range(len(paired))
    )
    layer_numbers = layer_numbers.reshape(*lead[: len(paired)], -1)
    index = jnp.asarray(layer_numbers).at[..., layer].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    y = multiply(x_shards, qw, index, paired=paired).reshape(lead + split.sizes(split.out_axes))
    y_labels = [label for label in (*split.shard_axes, *row_labels, *split.out_axes) if label not in inputs]
    y = y.sum([split.shard_axes.index(axis) for axis in split.row_shard_axes]).transpose(np.argsort(y_labels).tolist())
    return shards.reshape(y, rows + qw.out_shape).astype(x.dtype)


def flat_matmul(
    x: jax.Array,
    qw: QuantizedArray,
    layer: jax.Array,
    mode: str,
    implementation: str | None,
    hints: KernelHints | None = None,
    paired: tuple[int | None, ...] = (),
) -> jax.Array:
    """Computes `matmul` with the features of x and of the result on one axis, and with each shard as a layer.

    `mode="transposed"` goes from out to in. `paired` is as for `Pairing`.
    """
    _, inputs, outputs = qw.split.matrices
    width = inputs if mode == "transposed" else outputs
    pairing = Pairing(paired, bool(qw.shard_axes))
    operands = x, qw.codes, qw.scales, qw.exponent, layer
    params = {"format": qw.format, "rotated": qw.rotated, "mode": mode, "width": width}
    return kernel(*operands, implementation=implementation, hints=hints, pairing=pairing, **params)


def _with_rotation(multiply: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns an implementation that also takes `rotated`, and leaves the Hadamard transform to XLA."""

    def run(x: jax.Array, *weight: jax.Array, rotated: bool, mode: str, **params: Any) -> jax.Array:
        if not rotated:
            return multiply(x, *weight, mode=mode, **params)
        wide = x.astype(jnp.float32)
        if mode == "transposed":
            return hadamard.unrotate(multiply(wide, *weight, mode=mode, **params)).astype(x.dtype)
        return multiply(hadamard.rotate(wide), *weight, mode=mode, **params).astype(x.dtype)

    return run


def _native(x: jax.Array, *weight: jax.Array, format: str, mode: str, width: int) -> jax.Array:
    call = library.call("jaxaccel_matmul", (*x.shape[:-1], width))
    return call(x.astype(jnp.float32), *weight, format=format, mode=mode).astype(x.dtype)


class _Matmul(Kernel):
    """The packed matmul of x, codes, scales, exponent and layer. The axes of `layer` are the leading axes of x."""

    def signature(self, avals: Sequence[Any], **params: Any) -> Signature:
        x, _, _, exponent, layer = avals
        rows = row_names(x.ndim, x.ndim - 1)
        stack = params["pairing"].stack_names(exponent.ndim)
        return Signature([rows, *stacks.weight_names(stack), rows[: layer.ndim]], [rows], weights=[1])

    def on_one_device(
        self, signature: Signature, fn: KernelFn, placement: Placement, *operands: jax.Array
    ) -> list[Any]:
        return [stacks.multiply_local_shard(fn, signature.operands[3], placement, *operands)]

    def partitionable_reference(self, **params: Any) -> KernelFn | None:
        pairing = params.pop("pairing")
        reference = functools.partial(self._xla, **params)
        return functools.partial(stacks.mapped_over_pairs, reference, pairing) if pairing.has_shards else None


kernel = _Matmul(
    "packed_matmul",
    xla=_with_rotation(matmul_xla.matmul),
    cpu=_with_rotation(_native),
    pallas=_with_rotation(pallas_matmul),
    row_axes=lambda x, codes, scales, exponent, layer: (x - 1, 0, 0, 0, layer),
)


def _jvp(tangent: jax.Array, x: jax.Array, *weight: jax.Array, mode: str, **params: Any) -> jax.Array:
    if mode == "int8":  # Its tiles need not fit the larger operands of float.
        mode = "float"
        params = params | {"hints": None}
    return kernel(tangent, *weight, mode=mode, **params)


def _transpose(cotangent: Any, x: Any, *weight: jax.Array, mode: str, width: int, **params: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * 5
    backward_mode = "float" if mode == "transposed" else "transposed"
    gradient = kernel(cotangent, *weight, mode=backward_mode, width=x.aval.shape[-1], **params)
    if x.aval.sharding.mesh.explicit_axes:
        gradient = jax.sharding.reshard(gradient, x.aval.sharding)
    return [gradient, *[None] * 4]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    x, *weight, layer = operands
    x_axis, *weight_axes, layer_axis = axes
    weight_is_mapped = any(axis is not None for axis in weight_axes)
    if not weight_is_mapped and layer_axis is None:
        assert x_axis is not None
        return kernel(jnp.moveaxis(x, x_axis, layer.ndim), *weight, layer, **params), layer.ndim
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    x = batching.bdim_at_front(x, x_axis, size)
    layer = batching.bdim_at_front(layer, layer_axis, size)
    pairing = params.pop("pairing")
    paired = None, *pairing.axes
    if weight_is_mapped:
        paired = 0, *(None if axis is None else axis + 1 for axis in pairing.axes)
        weight = [batching.bdim_at_front(leaf, axis, size) for leaf, axis in zip(weight, weight_axes, strict=True)]
        depth = math.prod(weight[-1].shape[1:])
        first = np.arange(size, dtype=np.int32).reshape(size, *[1] * (layer.ndim - 1)) * depth
        layer = jnp.where((layer >= 0) & (layer < depth), first + layer, -1)
    return kernel(x, *weight, layer, pairing=pairing._replace(axes=paired), **params), 0


ad.defjvp(kernel.primitive, _jvp, None, None, None, None)
ad.primitive_transposes[kernel.primitive] = _transpose
batching.primitive_batchers[kernel.primitive] = _batch
