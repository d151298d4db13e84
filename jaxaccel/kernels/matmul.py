"""`matmul`: float activations times a packed weight."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jaxaccel.formats import hadamard
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.kernels import checks, matmul_xla
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas.hints import KernelHints, check_hints
from jaxaccel.kernels.pallas.matmul import matmul as pallas_matmul
from jaxaccel.kernels.primitive import Kernel


def matmul(
    x: ArrayLike,
    qw: QuantizedArray,
    *,
    layer: ArrayLike | None = None,
    activations: str | None = None,
    implementation: str | None = None,
    hints: KernelHints | None = None,
) -> jax.Array:
    """`x @ dequantize(qw)`, without expanding the weight.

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
      hints: for the Pallas kernel.

    Returns:
      `[..., out]`, in the dtype of `x`.

    >>> import jaxaccel as ja
    >>> ja.matmul(jnp.ones((1, 64)), ja.quantize(jnp.full((64, 2), 0.5), "ternary"))
    Array([[32., 32.]], dtype=float32)
    """
    require_packed("matmul", "the weight", qw)
    checks.check_implementation("matmul", implementation)
    check_hints("matmul", hints)
    activations = qw.activations if activations is None else activations
    checks.check_activations("matmul", activations)
    x = checks.as_floats("matmul", "x", x)
    lead = x.ndim - len(qw.in_shape)
    if lead < 0 or x.shape[lead:] != qw.in_shape:
        has, expects = ("x".join(map(str, shape)) or "no" for shape in (x.shape[max(lead, 0) :], qw.in_shape))
        raise ValueError(
            f"matmul: x has {has} features but the weight expects {expects} (x: {list(x.shape)}, weight: {qw})"
        )
    if (layer is None) != (not qw.stack_shape):
        need = "a stack, so it needs layer=, scan or vmap" if layer is None else "no stack, so it takes no layer="
        raise ValueError(f"matmul: the weight {qw} is {need}")
    index = checks.as_indices("matmul", "layer", 0 if layer is None else layer, 0, math.prod(qw.stack_shape) - 1)
    if index.shape != x.shape[:lead][: index.ndim]:
        raise ValueError(f"matmul: layer {list(index.shape)} must match the leading axes of x {list(x.shape)}")
    rows = x.reshape(*x.shape[:lead], math.prod(qw.in_shape))
    return flat_matmul(rows, qw, index, activations, implementation, hints).reshape(x.shape[:lead] + qw.out_shape)


def flat_matmul(
    x: jax.Array,
    qw: QuantizedArray,
    layer: jax.Array,
    mode: str,
    implementation: str | None,
    hints: KernelHints | None = None,
) -> jax.Array:
    """`matmul` with the features of x and of the result on one axis. `mode="transposed"` goes from out to in."""
    width = math.prod(qw.in_shape if mode == "transposed" else qw.out_shape)
    operands = x, qw.codes, qw.scales, qw.exponent, layer
    params = {"format": qw.format, "rotated": qw.rotated, "mode": mode, "width": width}
    return kernel(*operands, implementation=implementation, hints=hints, **params)


def _with_rotation(multiply: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns an implementation that also takes `rotated`, and leaves the Hadamard transform to XLA."""

    def run(x: jax.Array, *weight: jax.Array, rotated: bool, mode: str, **params: Any) -> jax.Array:
        if not rotated:
            return multiply(x, *weight, mode=mode, **params)
        # XLA asks for the code of one shard under the caller's mesh, with operands that have none.
        with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
            wide = x.astype(jnp.float32)
            if mode == "transposed":
                return hadamard.unrotate(multiply(wide, *weight, mode=mode, **params)).astype(x.dtype)
            wide = hadamard.rotate(wide)
        return multiply(wide, *weight, mode=mode, **params).astype(x.dtype)

    return run


def _native(x: jax.Array, *weight: jax.Array, format: str, mode: str, width: int) -> jax.Array:
    call = library.call("jaxaccel_matmul", (*x.shape[:-1], width))
    return call(x.astype(jnp.float32), *weight, format=format, mode=mode).astype(x.dtype)


# Operands: x, codes, scales, exponent, layer. The axes of `layer` are the leading axes of x.
kernel = Kernel(
    "packed_matmul",
    xla=_with_rotation(matmul_xla.matmul),
    cpu=_with_rotation(_native),
    pallas=_with_rotation(pallas_matmul),
    row_axes=lambda x, codes, scales, exponent, layer: (x - 1, 0, 0, 0, layer),
)


def _jvp(tangent: jax.Array, x: jax.Array, *weight: jax.Array, mode: str, **params: Any) -> jax.Array:
    if mode == "int8":  # Its tiles need not fit the larger operands of float.
        mode, params = "float", params | {"hints": None}
    return kernel(tangent, *weight, mode=mode, **params)


def _transpose(cotangent: Any, x: Any, *weight: jax.Array, mode: str, width: int, **params: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * 5
    back = "float" if mode == "transposed" else "transposed"
    gradient = kernel(cotangent, *weight, mode=back, width=x.aval.shape[-1], **params)
    if x.aval.sharding.mesh.explicit_axes:
        gradient = jax.sharding.reshard(gradient, x.aval.sharding)
    return [gradient, *[None] * 4]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    (x, *weight, layer), (x_axis, *weight_axes, layer_axis) = operands, axes
    weight_is_mapped = any(axis is not None for axis in weight_axes)
    if not weight_is_mapped and layer_axis is None:
        assert x_axis is not None
        return kernel(jnp.moveaxis(x, x_axis, layer.ndim), *weight, layer, **params), layer.ndim
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    x, layer = batching.bdim_at_front(x, x_axis, size), batching.bdim_at_front(layer, layer_axis, size)
    if weight_is_mapped:
        weight = [batching.bdim_at_front(leaf, axis, size) for leaf, axis in zip(weight, weight_axes, strict=True)]
        depth = math.prod(weight[-1].shape[1:])
        first = np.arange(size, dtype=np.int32).reshape(size, *[1] * (layer.ndim - 1)) * depth
        layer = jnp.where((layer >= 0) & (layer < depth), first + layer, -1)
    return kernel(x, *weight, layer, **params), 0


ad.defjvp(kernel.primitive, _jvp, None, None, None, None)
ad.primitive_transposes[kernel.primitive] = _transpose
batching.primitive_batchers[kernel.primitive] = _batch
