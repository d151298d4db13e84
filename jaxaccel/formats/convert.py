"""Converting float weights to packed ones and back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxaccel.display.terminal import printable
from jaxaccel.formats import blocks, hadamard, layout, panels, shards
from jaxaccel.formats.array import QuantizedArray, Split, require_packed
from jaxaccel.formats.spec import FITTED, FittedFormat


def quantize(
    w: ArrayLike | jax.ShapeDtypeStruct,
    format: FittedFormat,
    *,
    axes: int | Sequence[int] | None = None,
    stack_axes: int | Sequence[int] | None = None,
) -> QuantizedArray:
    """Packs a weight, with scales fitted to minimize its squared error.

    Args:
      w: floats of any shape. By default the last two axes are `[in, out]`, as in Flax, and any before them are a
        stack of layers. If it is sharded, each device packs and keeps its own part. A `ShapeDtypeStruct` gives a
        weight that has one for each leaf.
      format: the name of a format, such as `"ternary"`, `"int4"` or `"int8"`.
      axes: the axes of `w` that `matmul` will contract. Give `axes=1` for an `[out, in]` weight or an embedding
        table.
      stack_axes: the axes of `w` along which it is a stack of layers. There are none by default if `axes` is given.

    Returns:
      The packed weight, whose `shape` is that of `w`.

    Raises:
      TypeError: if `w` does not hold floats, or is packed already.
      ValueError: for an unknown format, for axes that repeat or that `w` lacks, or if `w` holds NaN or Inf. Under
        `jit`, where values cannot raise, a layer with NaN or Inf becomes NaN.

    Examples:
      >>> qw = quantize(jnp.ones((256, 128)), "int4")
      >>> qw.shape, qw.nbytes
      ((256, 128), 18436)
    """
    if not isinstance(format, str) or format not in FITTED:
        raise ValueError(f"quantize: unknown format {format!r}; the formats are {', '.join(FITTED)}")
    if isinstance(w, QuantizedArray):
        raise TypeError(f"quantize: the weight is packed already ({w}); dequantize it first to change its format")
    floats: Any = w if isinstance(w, jax.ShapeDtypeStruct) else jnp.asarray(w)
    if not jnp.issubdtype(floats.dtype, jnp.floating):
        raise TypeError(f"quantize: the weight must hold floats, not {floats.dtype}")
    split = _checked_split(floats.shape, axes, stack_axes)
    packed, _ = quantize_as(floats, format, split, "quantize: the weight")
    return packed


def quantize_as(w: Any, format: str, split: Split, name: str) -> tuple[QuantizedArray, Any]:
    """Returns `w` packed as if it had the shape of `split`, and the relative error of that packing.

    If `w` has only a shape, so has the result, and its error is NaN. `name` names the weight in errors.
    """
    sharding = shards.sharding_of(w)
    sharded_split = shards.split_for_sharding(split, w.shape, sharding)
    if sharded_split is None:
        raise ValueError(
            f"{printable(name)} {list(w.shape)} is packed as {list(split.shape)}, which its shards cut across"
        )
    if isinstance(w, jax.ShapeDtypeStruct):
        return shards.placed(sharded_split.abstract(format, w.dtype, w.shape), sharding), np.float32(np.nan)
    if sharding or sharded_split.shard_axes:
        packed, error = panels.quantize_by_shard(lax.stop_gradient(w), format, sharded_split, sharding)
    elif _is_small(w):
        packed, error = _quantize_small(w, format, split)
    else:
        packed, error = panels.quantize(lax.stop_gradient(w), format, split)
    if not isinstance(error, jax.core.Tracer) and np.isnan(error):
        raise ValueError(f"{printable(name)} {w.dtype}{list(w.shape)} holds non-finite values (NaN or Inf)")
    return packed, error


def dequantize(qw: QuantizedArray) -> jax.Array:
    """Expands a packed weight to floats.

    Args:
      qw: the packed weight.

    Returns:
      Its values, as float32 of shape `qw.shape`, and sharded as the original weight was.

    Raises:
      TypeError: if `qw` is no `QuantizedArray`.
      ValueError: if its leaves were cut along any but their stack axes.

    Examples:
      >>> dequantize(quantize(jnp.array([[2.0], [-2.0]]), "ternary")).ravel()
      Array([ 2., -2.], dtype=float32)
    """
    require_packed("dequantize", "the weight", qw)
    leaf_sharding = shards.sharding_of(qw.exponent)
    axes = [[span] for span in shards.spans(qw.shape)]
    return _dequantize(qw, leaf_sharding and shards.float_sharding(qw.split, axes, leaf_sharding))


def is_ternary(w: jax.Array, split: Split) -> bool:
    """Returns whether each column holds only `-s`, 0 and `s`, so that `"ternary"` stores it without loss."""
    if shards.sharding_of(w):
        return bool(panels.is_ternary_by_shard(w, split.joined))
    split = split.joined
    if not _is_small(jnp.asarray(w)):
        return w.size == 0 or bool(panels.is_ternary(w, split))
    matrices = blocks.as_matrices(np.asarray(w), split)
    # Most weights fail in their first column.
    magnitudes = (np.abs(sample) for sample in (matrices[:1, :, :1], matrices))
    return all(((x == 0) | (x == x.max(axis=1, keepdims=True))).all() for x in magnitudes)


def _is_small(w: jax.Array) -> bool:
    """Returns whether a weight has few values, and they are concrete and on one CPU device."""
    if isinstance(w, jax.core.Tracer) or not 0 < w.size <= blocks.MAX_VALUES:
        return False
    return [device.platform for device in w.devices()] == ["cpu"] and jax.typeof(w).sharding.mesh.empty


def _quantize_small(w: jax.Array, format: str, split: Split) -> tuple[Any, Any]:
    with jax.ensure_compile_time_eval():
        packed, error = blocks.quantize_in_blocks(np.asarray(w), format, split)
        return jax.device_put(packed, w.sharding if w.committed else None), np.float32(error)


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
    default_axes = [axis for axis in range(ndim) if axis not in stack][:1]
    contracted = checked("axes", default_axes if axes is None else axes)
    if set(stack) & set(contracted):
        raise ValueError(f"quantize: axes={axes} and stack_axes={stack_axes} overlap")
    return Split(shape, contracted, stack)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(qw: QuantizedArray, sharding: jax.NamedSharding | None) -> jax.Array:
    split = qw.split
    _, inputs, outputs = split.matrices

    def expand_layer(codes: jax.Array, scales: jax.Array, exponent: jax.Array) -> jax.Array:
        values = jax.vmap(functools.partial(layout.unpack, qw.spec), out_axes=1)(codes, scales)
        matrix = lax.collapse(values, 1, 3)[:inputs, :outputs] * layout.power_of_two(exponent)
        return hadamard.unrotate(matrix, axis=0) if qw.rotated else matrix

    def expand(*leaves: jax.Array) -> jax.Array:
        by_layer: Any = expand_layer
        for _ in split.stack_axes:
            by_layer = jax.vmap(by_layer)
        values = split.from_matrices(by_layer(*leaves)).reshape(qw.shape)
        return shards.constrained(values, sharding, sharding.spec) if sharding else values

    run = shards.without_explicit_axes(expand, sharding) if sharding else expand
    values: jax.Array = run(qw.codes, qw.scales, qw.exponent)
    return values
