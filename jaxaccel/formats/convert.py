"""Float weights to packed ones and back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxaccel.formats import layout
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.formats.fit import HEADROOM, fit
from jaxaccel.formats.spec import FORMATS, PANEL, panel_count


def quantize(
    w: ArrayLike, format: str, *, axes: int | Sequence[int] | None = None, stack_axes: int | None = None
) -> QuantizedArray:
    """Packs a weight, with scales fitted to minimize its squared error.

    Args:
      w: floats of any shape. By default the last two axes are `[in, out]`, as in Flax, and any before them are a
        stack of layers.
      format: `"ternary"`, `"int4"`, `"q4_k"` or `"int8"`.
      axes: the axes of `w` that `matmul` will contract. Give `axes=1` for an `[out, in]` weight or an embedding
        table.
      stack_axes: how many leading axes are a stack of layers. It defaults to 0 when `axes` is given.

    Raises:
      ValueError: if `w` holds NaN or Inf. Under `jit`, where values cannot raise, the layer becomes NaN instead.

    >>> qw = quantize(jnp.ones((256, 128)), "int4")
    >>> qw.shape, qw.nbytes
    ((256, 128), 18436)
    """
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"quantize: unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    if isinstance(w, QuantizedArray):
        raise TypeError(f"quantize: the weight is packed already ({w}); dequantize it first to change its format")
    w = jnp.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize: the weight must hold floats, not {w.dtype}")
    packed, finite = _quantize(w, format, *_layer_axes(w.shape, axes, stack_axes))
    if not isinstance(finite, jax.core.Tracer) and not finite:
        raise ValueError(f"quantize: the weight {w.dtype}{list(w.shape)} holds non-finite values (NaN or Inf)")
    return packed


def dequantize(qw: QuantizedArray) -> jax.Array:
    """The values of a packed weight, as float32 of shape `qw.shape`."""
    require_packed("dequantize", "the weight", qw)
    return _dequantize(qw)


def is_ternary(w: ArrayLike, *, axes: Sequence[int]) -> bool:
    """Whether each column holds only `-s`, 0 and `s`, so that `"ternary"` stores it without loss."""
    return bool(_is_ternary(w, tuple(axes)))


@functools.partial(jax.jit, static_argnums=1)
def _is_ternary(w: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    size = jnp.abs(w)
    return jnp.all(jnp.where(size == 0, jnp.inf, size).min(axes, initial=jnp.inf) >= size.max(axes, initial=0))


def _layer_axes(
    shape: tuple[int, ...], axes: int | Sequence[int] | None, stack_axes: int | None
) -> tuple[tuple[int, ...], int]:
    """The contracted axes, counted within one layer, and the number of stack axes."""
    ndim = len(shape)
    if stack_axes is None:
        stack_axes = max(ndim - 2, 0) if axes is None else 0
    if not 0 <= stack_axes <= ndim:
        raise ValueError(f"quantize: stack_axes={stack_axes} does not fit a weight of shape {list(shape)}")
    if axes is None:
        return (0,) if ndim > stack_axes else (), stack_axes
    given = np.atleast_1d(axes).tolist()
    within = sorted({axis % ndim - stack_axes for axis in given if -ndim <= axis < ndim})
    if len(within) != len(given) or min(within, default=0) < 0:
        raise ValueError(
            f"quantize: axes={axes} must be distinct axes of the shape {list(shape)}, after its {stack_axes} stack axes"
        )
    return tuple(within), stack_axes


def _column_reader(w: jax.Array, axes: tuple[int, ...], stack_axes: int) -> Callable[[Any, Any], jax.Array]:
    """A function from (layer, panel) to that panel's `[inputs, 128]` floats, with zeros past the last column."""
    contracted = [stack_axes + axis for axis in axes]
    free = [axis for axis in range(stack_axes, w.ndim) if axis not in contracted]
    layers, inputs, outputs = (math.prod(w.shape[a] for a in group) for group in (range(stack_axes), contracted, free))
    # Both usual orders, [in, out] and [out, in], are read in place, so that a large weight is never copied whole.
    columns_first = bool(free) and free + contracted == sorted(free + contracted)
    if columns_first:
        view = w.reshape(layers, outputs, inputs)
    else:
        view = w.transpose(*range(stack_axes), *contracted, *free).reshape(layers, inputs, outputs)
    width = min(PANEL, outputs)

    def read(layer: jax.Array, panel: jax.Array) -> jax.Array:
        start, zero = jnp.minimum(panel * PANEL, outputs - width), jnp.zeros_like(panel)
        if columns_first:
            block = lax.dynamic_slice(view, (layer, start, zero), (1, width, inputs))[0].T
        else:
            block = lax.dynamic_slice(view, (layer, zero, start), (1, inputs, width))[0]
        if outputs % PANEL:
            padded = jnp.pad(block, ((0, 0), (0, 2 * PANEL - width)))
            block = lax.dynamic_slice_in_dim(padded, panel * PANEL - start, PANEL, axis=1)
        return block.astype(jnp.float32)

    return read


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(w: jax.Array, format: str, axes: tuple[int, ...], stack_axes: int) -> tuple[QuantizedArray, jax.Array]:
    spec = FORMATS[format]
    stack, layer_shape = w.shape[:stack_axes], w.shape[stack_axes:]
    inputs = math.prod(layer_shape[axis] for axis in axes)
    panels = panel_count(math.prod(size for axis, size in enumerate(layer_shape) if axis not in axes))
    code_shape = (*stack, panels, spec.code_rows(inputs), PANEL)
    scale_shape = (*stack, panels, spec.scale_rows(inputs), PANEL)
    if w.size == 0:
        empty = jnp.zeros(code_shape, jnp.int32), jnp.zeros(scale_shape, jnp.uint16), jnp.zeros(stack, jnp.int32)
        return QuantizedArray(*empty, format, layer_shape, axes, w.dtype), jnp.array(True)

    read = _column_reader(w, axes, stack_axes)
    positions = tuple(jnp.indices((math.prod(stack), panels), jnp.int32).reshape(2, -1))

    def peak_bits(position: tuple[jax.Array, jax.Array]) -> jax.Array:
        # As integers, magnitudes keep their order and NaN is the largest.
        return jnp.max(lax.bitcast_convert_type(read(*position), jnp.int32) & 0x7FFFFFFF)

    peak_exponent = (lax.map(peak_bits, positions).reshape(-1, panels).max(axis=1) >> 23) - 127
    finite = peak_exponent < 128
    exponent = jnp.maximum(peak_exponent + 1 - HEADROOM, -126)

    def pack_panel(position: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        block = read(*position) * layout.power_of_two(-exponent[position[0]])
        codes, scales = fit(spec, jnp.pad(block, ((0, spec.padded_inputs(inputs) - inputs), (0, 0))))
        # All ones is a NaN in each way of storing scales.
        return layout.pack_codes(codes, spec.bits), jnp.where(finite[position[0]], scales, np.uint16(0xFFFF))

    codes, scales = lax.map(pack_panel, positions)
    leaves = codes.reshape(code_shape), scales.reshape(scale_shape), exponent.reshape(stack)
    return QuantizedArray(*leaves, format, layer_shape, axes, w.dtype), finite.all()


@jax.jit
def _dequantize(qw: QuantizedArray) -> jax.Array:
    if qw.stack_shape:
        return jax.vmap(_dequantize)(qw)
    values = jax.vmap(functools.partial(layout.unpack, qw.spec), out_axes=1)(qw.codes, qw.scales)
    matrix = lax.collapse(values, 1, 3)[: math.prod(qw.in_shape), : math.prod(qw.out_shape)]
    order = np.argsort(qw.axes + qw.out_axes).tolist()
    return (matrix * layout.power_of_two(qw.exponent)).reshape(qw.in_shape + qw.out_shape).transpose(order)
