"""Float weights to packed ones and back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxaccel.display.terminal import printable
from jaxaccel.formats import blocks, hadamard, layout
from jaxaccel.formats.array import QuantizedArray, Split, require_packed
from jaxaccel.formats.fit import exponent_for, pack_block
from jaxaccel.formats.spec import FITTED, PANEL, panel_count


def quantize(
    w: ArrayLike, format: str, *, axes: int | Sequence[int] | None = None, stack_axes: int | Sequence[int] | None = None
) -> QuantizedArray:
    """Packs a weight, with scales fitted to minimize its squared error.

    Args:
      w: floats of any shape. By default the last two axes are `[in, out]`, as in Flax, and any before them are a
        stack of layers.
      format: `"ternary"`, `"int4"`, `"q4_k"`, `"int5"`, `"int6"`, `"int8"` or `"int8_channel"`.
      axes: the axes of `w` that `matmul` will contract. Give `axes=1` for an `[out, in]` weight or an embedding
        table.
      stack_axes: the axes of `w` along which it is a stack of layers. There are none by default if `axes` is given.

    Raises:
      ValueError: if `w` is sharded, or holds NaN or Inf. Under `jit`, where values cannot raise, the layer becomes NaN.

    >>> qw = quantize(jnp.ones((256, 128)), "int4")
    >>> qw.shape, qw.nbytes
    ((256, 128), 18436)
    """
    if not isinstance(format, str) or format not in FITTED:
        raise ValueError(f"quantize: unknown format {format!r}; the formats are {', '.join(FITTED)}")
    if isinstance(w, QuantizedArray):
        raise TypeError(f"quantize: the weight is packed already ({w}); dequantize it first to change its format")
    w = jnp.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize: the weight must hold floats, not {w.dtype}")
    return quantize_as(w, format, _checked_split(w.shape, axes, stack_axes), "quantize: the weight")[0]


def quantize_as(w: jax.Array, format: str, split: Split, name: str) -> tuple[QuantizedArray, jax.Array]:
    """`w` packed as if it had the shape of `split`, and the norm of its error relative to its own."""
    if not isinstance(w, jax.core.Tracer) and not w.sharding.is_fully_replicated:
        # The kernels need the whole weight on each device, so packing would gather it without a word.
        raise ValueError(
            f"{printable(name)} is sharded over {len(w.sharding.device_set)} devices, and a packed weight cannot be; "
            "replicate it with jax.device_put first, or keep it in floats, which may have 16 bits"
        )
    packed, error = (
        _quantize_small(w, format, split) if _is_small(w) else _quantize(lax.stop_gradient(w), format, split)
    )
    if not isinstance(error, jax.core.Tracer) and np.isnan(error):
        raise ValueError(f"{printable(name)} {w.dtype}{list(w.shape)} holds non-finite values (NaN or Inf)")
    return packed, error


def dequantize(qw: QuantizedArray) -> jax.Array:
    """The values of a packed weight, as float32 of shape `qw.shape`."""
    require_packed("dequantize", "the weight", qw)
    return _dequantize(qw)


def is_ternary(w: jax.Array, split: Split) -> bool:
    """Whether each column holds only `-s`, 0 and `s`, so that `"ternary"` stores it without loss."""
    if not _is_small(jnp.asarray(w)):
        return w.size == 0 or bool(_is_ternary(w, split))
    matrices = blocks.as_matrices(np.asarray(w), split)
    # Most weights fail in their first column.
    sizes = (np.abs(some) for some in (matrices[:1, :, :1], matrices))
    return all(((size == 0) | (size == size.max(axis=1, keepdims=True))).all() for size in sizes)


def _is_small(w: jax.Array) -> bool:
    """Whether a weight has few values, and they are at hand on one CPU device."""
    if isinstance(w, jax.core.Tracer) or not 0 < w.size <= blocks.MOST_VALUES:
        return False
    return [device.platform for device in w.devices()] == ["cpu"] and jax.typeof(w).sharding.mesh.empty


def _quantize_small(w: jax.Array, format: str, split: Split) -> tuple[Any, Any]:
    with jax.ensure_compile_time_eval():
        packed, error = blocks.quantize_in_blocks(np.asarray(w), format, split)
        return jax.device_put(packed, w.sharding if w.committed else None), np.float32(error)


def unsharded(x: jax.Array) -> jax.Array:
    """Returns `x` with no sharding in its type. On a mesh with explicit axes, that makes it whole on each device."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else x


def _checked_split(
    shape: tuple[int, ...], axes: int | Sequence[int] | None, stack_axes: int | Sequence[int] | None
) -> Split:
    ndim = len(shape)

    def checked(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
        given = np.atleast_1d(value).tolist()
        found = sorted({axis % ndim for axis in given if isinstance(axis, int) and -ndim <= axis < ndim})
        if len(found) != len(given):
            raise ValueError(f"quantize: {name}={value} must be distinct axes of the shape {list(shape)}")
        return tuple(found)

    if stack_axes is None:
        stack_axes = range(ndim - 2) if axes is None else ()
    stack = checked("stack_axes", stack_axes)
    contracted = checked("axes", [axis for axis in range(ndim) if axis not in stack][:1] if axes is None else axes)
    if set(stack) & set(contracted):
        raise ValueError(f"quantize: axes={axes} and stack_axes={stack_axes} overlap")
    return Split(shape, contracted, stack)


def _panel_reader(w: jax.Array, split: Split) -> Callable[[jax.Array], jax.Array]:
    """A function from a panel's number in the stack to its `[inputs, 128]` floats, with zeros past the last column."""
    layers, inputs, outputs = split.matrices
    w = unsharded(w)
    # Both usual orders, [in, out] and [out, in], are read in place, so that a large weight is never copied whole.
    columns_first = split.stack_axes + split.out_axes + split.in_axes == tuple(range(len(split.shape)))
    if columns_first:
        view = w.reshape(layers, outputs, inputs)
    else:
        view = w.reshape(split.shape).transpose(split.order).reshape(layers, inputs, outputs)
    width = min(PANEL, outputs)

    def read(number: jax.Array) -> jax.Array:
        layer, panel = divmod(number, panel_count(outputs))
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


@functools.partial(jax.jit, static_argnums=1)
def _is_ternary(w: jax.Array, split: Split) -> jax.Array:
    read, (layers, _, outputs) = _panel_reader(w, split), split.matrices
    count = layers * panel_count(outputs)

    def goes_on(number: jax.Array) -> jax.Array:
        size = jnp.abs(read(number))
        return (number < count) & jnp.all((size == 0) | (size == size.max(axis=0, keepdims=True)))

    return lax.while_loop(goes_on, lambda number: number + 1, jnp.int32(0)) == count


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: jax.Array, format: str, split: Split) -> tuple[QuantizedArray, jax.Array]:
    like = split.abstract(format, w.dtype, w.shape)
    if w.size == 0:
        return jax.tree.map(jnp.zeros_like, like), jnp.float32(0)
    read, spec, (layers, inputs, outputs) = _panel_reader(w, split), like.spec, split.matrices
    panels = panel_count(outputs)
    numbers = jnp.arange(layers * panels, dtype=jnp.int32)

    def peak_bits(number: jax.Array) -> jax.Array:
        # As integers, magnitudes keep their order and NaN is the largest.
        return jnp.max(lax.bitcast_convert_type(read(number), jnp.int32) & 0x7FFFFFFF)

    peaks = lax.map(peak_bits, numbers).reshape(layers, panels).max(axis=1)
    finite = peaks < 0x7F800000
    exponent = exponent_for(peaks)
    columns = like.codes.shape[-1]

    def pack_panel(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        block = read(number) * layout.power_of_two(-exponent[number // panels])
        block = jnp.pad(block, ((0, spec.padded_inputs(inputs) - inputs), (0, 0)))
        words, scales, squares = pack_block(spec, block, jnp.arange(len(block)) < inputs, len(block))
        # All ones is a NaN in each way of storing scales.
        scales = jnp.where(finite[number // panels], scales, np.uint16(0xFFFF))
        return words[:, :columns], scales[:, :columns], squares.sum(axis=0)

    codes, scales, squares = lax.map(pack_panel, numbers)
    share = jnp.exp2(2 * (exponent - exponent.max()).astype(jnp.float32))
    lost, whole = jnp.sum(squares.reshape(layers, panels, 2) * share[:, None, None], axis=(0, 1))
    error = jnp.where(finite.all(), jnp.sqrt(lost / jnp.maximum(whole, 1e-30)), jnp.nan)
    packed = dataclasses.replace(like, codes=codes, scales=scales, exponent=exponent)
    return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), packed, like), error


@jax.jit
def _dequantize(qw: QuantizedArray) -> jax.Array:
    split = qw.split
    layers, inputs, outputs = split.matrices
    codes, scales = (leaf.reshape(layers, *leaf.shape[-3:]) for leaf in (qw.codes, qw.scales))
    values = jax.vmap(jax.vmap(functools.partial(layout.unpack, qw.spec), out_axes=1))(codes, scales)
    matrices = lax.collapse(values, 2, 4)[:, :inputs, :outputs] * layout.power_of_two(qw.exponent).reshape(layers, 1, 1)
    if qw.rotated:
        matrices = hadamard.unrotate(matrices, axis=1)
    return split.from_matrices(matrices).reshape(qw.shape)
