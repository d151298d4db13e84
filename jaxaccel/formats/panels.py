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
    """A function from a panel's number in the stack to its `[inputs, 128]` floats, with zeros past the last column."""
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
def is_ternary(w: jax.Array, split: Split) -> jax.Array:
    read, (layers, _, outputs) = _panel_reader(w, split), split.matrices
    count = layers * panel_count(outputs)

    def goes_on(number: jax.Array) -> jax.Array:
        size = jnp.abs(read(number))
        return (number < count) & jnp.all((size == 0) | (size == size.max(axis=0, keepdims=True)))

    return lax.while_loop(goes_on, lambda number: number + 1, jnp.int32(0)) == count


@functools.partial(jax.jit, static_argnums=1)
def is_ternary_by_shard(w: jax.Array, split: Split) -> jax.Array:
    size = jnp.abs(shards.reshape(w, split.shape))
    return jnp.all((size == 0) | (size == size.max(axis=split.in_axes, keepdims=True)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(w: jax.Array, format: str, split: Split) -> tuple[QuantizedArray, jax.Array]:
    like = split.abstract(format, w.dtype, w.shape)
    if w.size == 0:
        return jax.tree.map(jnp.zeros_like, like), jnp.float32(0)
    return _with_error(like, *_pack_panels(w, format, split))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_by_shard(
    w: jax.Array, format: str, split: Split, sharding: jax.NamedSharding | None
) -> tuple[QuantizedArray, jax.Array]:
    """Maps the packer over the axes that are sharded. Devices exchange only maxima and sums, to fit as one would."""
    like = split.abstract(format, w.dtype, w.shape)
    of_leaves = (
        shards.stack_sharding(split, w.shape, sharding) if sharding else jax.typeof(w).sharding.update(spec=jax.P())
    )
    entries = dict(zip(split.stack_axes, of_leaves.spec, strict=False))
    mapped = [axis for axis in split.stack_axes if axis in split.shard_axes or entries.get(axis)]
    kept = [axis for axis in range(len(split.shape)) if axis not in mapped]
    layers = [axis for axis in split.stack_axes if axis in kept]
    own = Split(split.sizes(tuple(kept)), tuple(map(kept.index, split.in_axes)), tuple(map(kept.index, layers)))
    every_shard, row_shards = (tuple(map(str, axes)) for axes in (split.shard_axes, split.row_shard_axes))
    pack: Any = functools.partial(_pack_panels, format=format, split=own, of_layer=every_shard, of_column=row_shards)
    for count, axis in reversed(list(enumerate(mapped))):
        pack = jax.vmap(pack, axis - count, axis_name=str(axis))
    places = [split.stack_axes.index(axis) for axis in mapped]

    def run(w: jax.Array) -> tuple[QuantizedArray, jax.Array]:
        w = shards.constrained(
            w.reshape(split.shape), of_leaves, [entries.get(axis) for axis in range(len(split.shape))]
        )
        results = (jnp.moveaxis(x, range(len(mapped)), places) for x in pack(w))
        return _with_error(like, *(shards.constrained(x, of_leaves, of_leaves.spec) for x in results))

    results = jax.tree.map(lambda _: of_leaves, like), of_leaves.update(spec=jax.P())
    packed, error = shards.without_explicit_axes(run, results)(w)
    return packed, error


def _pack_panels(
    w: jax.Array, format: str, split: Split, of_layer: tuple[str, ...] = (), of_column: tuple[str, ...] = ()
) -> tuple[jax.Array, ...]:
    """Returns codes, scales, exponents, and for each layer the sums of its squared errors and values, or NaN.

    `of_layer` and `of_column` name the mapped axes along which other parts of a layer, and of a column, lie.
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

    peaks = lax.pmax(lax.map(peak_bits, numbers).reshape(layers, panels).max(axis=1), of_layer)
    finite = peaks < 0x7F800000
    exponent = exponent_for(peaks)
    columns = like.codes.shape[-1]

    def pack_panel(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        block = read(number) * layout.power_of_two(-exponent[number // panels])
        block = jnp.pad(block, ((0, spec.padded_inputs(inputs) - inputs), (0, 0)))
        words, scales, squares = pack_block(spec, block, jnp.arange(len(block)) < inputs, len(block), of_column)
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
    share = jnp.exp2(2 * (exponent - exponent.max()).astype(jnp.float32))
    lost, whole = jnp.sum(squares * share[..., None], axis=range(exponent.ndim))
    packed = dataclasses.replace(like, codes=codes, scales=scales, exponent=exponent)
    return packed, jnp.sqrt(lost / jnp.maximum(whole, 1e-30))
