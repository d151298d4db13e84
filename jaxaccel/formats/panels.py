"""Packing a weight one panel at a time, where it lies, so that it is neither copied whole nor gathered."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats import layout, shards
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.fit import exponent_for, pack_block
from jaxaccel.formats.spec import FORMATS, PANEL, panel_count


def _panel_reader(w: jax.Array, split: Split) -> Callable[[jax.Array], jax.Array]:
    """Returns a function from a panel's index in the stack to its `[inputs, 128]` floats, padded with zeros."""
    layers, inputs, outputs = split.matrices
    w = shards.unsharded(w)
    # Both usual orders, [in, out] and [out, in], are read in place, so that a large weight is never copied whole.
    columns_first = split.stack_axes + split.out_axes + split.in_axes == tuple(range(len(split.shape)))
    if columns_first:
        view = w.reshape(layers, outputs, inputs)
    else:
        view = w.reshape(split.shape).transpose(split.order).reshape(layers, inputs, outputs)
    width = min(PANEL, outputs)

    def read(number: jax.Array) -> jax.Array:
        layer, panel = divmod(number, panel_count(outputs))
        start = jnp.minimum(panel * PANEL, outputs - width)
        zero = jnp.zeros_like(panel)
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
def is_ternary(w: jax.Array, split: Split) -> jax.Array:
    """Returns whether each column holds only `-s`, 0 and `s`. It stops at the first panel that does not."""
    read = _panel_reader(w, split)
    layers, _, outputs = split.matrices
    count = layers * panel_count(outputs)

    def panel_is_ternary(number: jax.Array) -> jax.Array:
        magnitude = jnp.abs(read(number))
        return (number < count) & jnp.all((magnitude == 0) | (magnitude == magnitude.max(axis=0, keepdims=True)))

    return lax.while_loop(panel_is_ternary, lambda number: number + 1, jnp.int32(0)) == count


@functools.partial(jax.jit, static_argnums=1)
def is_ternary_by_shard(w: jax.Array, split: Split) -> jax.Array:
    """Returns what `is_ternary` does for a sharded weight, without gathering it."""
    magnitude = jnp.abs(shards.reshape(w, split.shape))
    return jnp.all((magnitude == 0) | (magnitude == magnitude.max(axis=split.in_axes, keepdims=True)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(w: jax.Array, format: str, split: Split) -> tuple[QuantizedArray, jax.Array]:
    """Returns a weight on one device packed, and the relative error of that packing."""
    like = split.abstract(format, w.dtype, w.shape)
    if w.size == 0:
        return jax.tree.map(jnp.zeros_like, like), jnp.float32(0)
    return _with_error(like, *_pack_panels(w, format, split))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_by_shard(
    w: jax.Array, format: str, split: Split, sharding: jax.NamedSharding | None
) -> tuple[QuantizedArray, jax.Array]:
    """Packs each shard where it lies. Devices exchange only maxima and sums, so the fit is that of one device."""
    like = split.abstract(format, w.dtype, w.shape)
    if sharding:
        leaf_sharding = shards.stack_sharding(split, w.shape, sharding)
    else:
        leaf_sharding = jax.typeof(w).sharding.update(spec=jax.P())
    entries = dict(zip(split.stack_axes, leaf_sharding.spec, strict=False))
    mapped = [axis for axis in split.stack_axes if axis in split.shard_axes or entries.get(axis)]
    kept = [axis for axis in range(len(split.shape)) if axis not in mapped]
    layers = [axis for axis in split.stack_axes if axis in kept]
    local_split = Split(split.sizes(tuple(kept)), tuple(map(kept.index, split.in_axes)), tuple(map(kept.index, layers)))
    pack: Any = functools.partial(
        _pack_panels,
        format=format,
        split=local_split,
        layer_shards=tuple(map(str, split.shard_axes)),
        column_shards=tuple(map(str, split.row_shard_axes)),
    )
    for count, axis in reversed(list(enumerate(mapped))):
        pack = jax.vmap(pack, axis - count, axis_name=str(axis))
    stack_positions = [split.stack_axes.index(axis) for axis in mapped]

    def run(w: jax.Array) -> tuple[QuantizedArray, jax.Array]:
        w = shards.constrained(
            w.reshape(split.shape), leaf_sharding, [entries.get(axis) for axis in range(len(split.shape))]
        )
        results = (jnp.moveaxis(x, range(len(mapped)), stack_positions) for x in pack(w))
        return _with_error(like, *(shards.constrained(x, leaf_sharding, leaf_sharding.spec) for x in results))

    out_shardings = jax.tree.map(lambda _: leaf_sharding, like), leaf_sharding.update(spec=jax.P())
    packed, error = shards.without_explicit_axes(run, out_shardings)(w)
    return packed, error


def _pack_panels(
    w: jax.Array, format: str, split: Split, layer_shards: tuple[str, ...] = (), column_shards: tuple[str, ...] = ()
) -> tuple[jax.Array, ...]:
    """Returns codes, scales, exponents, and for each layer the sums of its squared errors and values, or NaN.

    `layer_shards` and `column_shards` name the mapped axes along which other parts of a layer, and of a column, lie.
    """
    spec = FORMATS[format]
    like = split.abstract(format, w.dtype)
    read = _panel_reader(w, split)
    layers, inputs, outputs = split.matrices
    panels = panel_count(outputs)
    numbers = jnp.arange(layers * panels, dtype=jnp.int32)

    def peak_bits(number: jax.Array) -> jax.Array:
        # As integers, magnitudes keep their order and NaN is the largest.
        return jnp.max(lax.bitcast_convert_type(read(number), jnp.int32) & 0x7FFFFFFF)

    peaks = lax.pmax(lax.map(peak_bits, numbers).reshape(layers, panels).max(axis=1), layer_shards)
    finite = peaks < 0x7F800000
    exponent = exponent_for(peaks)
    columns = like.codes.shape[-1]

    def pack_panel(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        block = read(number) * layout.power_of_two(-exponent[number // panels])
        block = jnp.pad(block, ((0, spec.padded_inputs(inputs) - inputs), (0, 0)))
        words, scales, squares = pack_block(spec, block, jnp.arange(len(block)) < inputs, len(block), column_shards)
        # All ones is a NaN in each way of storing scales.
        scales = jnp.where(finite[number // panels], scales, np.uint16(0xFFFF))
        return words[:, :columns], scales[:, :columns], squares.sum(axis=0)

    codes, scales, squares = lax.map(pack_panel, numbers)
    squares = jnp.where(finite[:, None], squares.reshape(layers, panels, 2).sum(axis=1), jnp.nan)
    stack = like.stack_shape
    return (
        codes.reshape(like.codes.shape),
        scales.reshape(like.scales.shape),
        exponent.reshape(stack),
        squares.reshape(*stack, 2),
    )


def _with_error(
    like: QuantizedArray, codes: jax.Array, scales: jax.Array, exponent: jax.Array, squares: jax.Array
) -> tuple[QuantizedArray, jax.Array]:
    layer_weights = jnp.exp2(2 * (exponent - exponent.max()).astype(jnp.float32))
    squared_error, squared_norm = jnp.sum(squares * layer_weights[..., None], axis=range(exponent.ndim))
    packed = dataclasses.replace(like, codes=codes, scales=scales, exponent=exponent)
    return packed, jnp.sqrt(squared_error / jnp.maximum(squared_norm, 1e-30))
