"""Carrying out a convolution whose filter is a view of a packed weight."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.convert import dequantize
from jaxaccel.kernels import convolution, fusion
from jaxaccel.kernels.convolution import MAX_ROUNDED_INPUTS, Convolution
from jaxaccel.tracing import jaxprs, packed_ops, uses
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.packed_ops import SwitchedWeight
from jaxaccel.tracing.taps import TappedWeight
from jaxaccel.tracing.views import View, extent


def convolve(eqn: Equation, view: View, use: uses.Filter, x: jax.Array, activations: str | None) -> jax.Array:
    """Returns a convolution's result in float32, with its channels last.

    Args:
      eqn: the convolution. Its own filter may be a transpose of `view`.
      view: a view of a packed weight that serves `use`.
      use: the role of each axis of the view.
      x: the images, in the layout that the equation takes.
      activations: as for `matmul`.
    """
    weight = view.source
    image_axes, filter_axes, result_axes = eqn.params["dimension_numbers"]
    reversed_axes = [
        filter_axis for filter_axis, axis in zip(filter_axes[1:], use.contracted, strict=True) if axis in use.reversed
    ]
    if isinstance(weight, TappedWeight) and eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1:
        return _by_patches(eqn, view, use, x)
    place = _strides_and_layer(view, use)
    steps = dict(zip(filter_axes[1:], place[0], strict=True)) if place else None
    native = Convolution.of(eqn, steps, reversed_axes) if steps else None
    is_sharded = any(any(atom.aval.sharding.spec) for atom in (*eqn.invars, *eqn.outvars))
    if not (native and place) or is_sharded or weight.rotated or isinstance(weight, TappedWeight):
        axes = dict(zip(filter_axes, (use.outputs, *use.contracted), strict=True))
        filter = packed_ops.expand(view, view.shape).transpose([axes[axis] for axis in sorted(axes)])
        (y,) = jaxprs.bind(eqn, [x, lax.rev(filter, reversed_axes).astype(eqn.invars[1].aval.dtype)])
        return lax.transpose(y, (result_axes[0], *result_axes[2:], result_axes[1])).astype(jnp.float32)

    images = convolution.channels_last(x, image_axes)
    may_round = not (native.is_depthwise or weight.spec.floats) and native.inputs <= MAX_ROUNDED_INPUTS

    def run(rounds: bool) -> jax.Array:
        call = dataclasses.replace(native, format=weight.format, rounds=rounds and may_round)
        operands = images, weight.codes, weight.scales, weight.exponent, place[1]
        (y,) = fusion.fused(operands, name="convolution", reference=_reference(call, operands), native=call)
        return y

    if isinstance(weight, SwitchedWeight):
        y = lax.cond(weight.rounds, lambda: run(True), lambda: run(False))
    else:
        y = run((activations or weight.activations) == "int8")
    return y if len(result_axes) == 4 else lax.squeeze(y, (1,))


def _strides_and_layer(view: View, use: uses.Filter) -> tuple[list[int], jax.Array] | None:
    """Returns the row stride of each contracted axis, and the layer, or None if the view is not one whole matrix."""
    aligned = uses.align(view, view.source.split)
    assert aligned is not None
    view, roles = aligned
    rows, columns = (sorted((f for f in roles if roles[f] == role), reverse=True) for role in ("in", "out"))
    if view.summed or set(view.factors(use.contracted)) != set(rows) or list(view.axes[use.outputs]) != columns:
        return None
    steps = []
    for factors in (view.axes[axis] for axis in use.contracted):
        end = rows.index(factors[-1]) + 1 if factors else len(rows)
        if tuple(rows[max(end - len(factors), 0) : end]) != factors:
            return None
        steps.append(extent(rows[end:]))
    return steps, packed_ops.position(roles, "stack", dict(zip(view.picked, view.indices, strict=True)), ())


def _reference(call: Convolution, operands: Sequence[jax.Array]) -> object:
    return _traced_reference(call, *map(jax.typeof, operands))


@functools.lru_cache(256)
def _traced_reference(call: Convolution, *types: object) -> object:
    """Returns the jaxpr that expands the filter and leaves the convolution to XLA."""

    # A backward pass expands the filter again, so that no more than one is ever held in floats.
    @jax.checkpoint
    def reference(x: jax.Array, *weight: jax.Array) -> list[jax.Array]:
        codes, scales, exponent, layer = weight
        assert call.format is not None
        like = Split((call.inputs, call.outputs), (0,)).abstract(call.format, jnp.float32)
        one = (leaf.reshape(-1, *leaf.shape[exponent.ndim :])[layer] for leaf in (codes, scales, exponent))
        matrix: QuantizedArray = jax.tree.unflatten(jax.tree.structure(like), list(one))
        return [call.through_xla(x, dequantize(matrix))]

    with jax.disable_jit():  # Each operator would be a `jit` of its own, which takes far longer to trace.
        return jax.make_jaxpr(reference)(*types)


def _by_patches(eqn: Equation, view: View, use: uses.Filter, x: jax.Array) -> jax.Array:
    """Runs the convolution as a product with a copy of each window (im2col), which is what calibration measures."""
    params = eqn.params
    image_axes = params["dimension_numbers"].lhs_spec
    x = lax.transpose(x, (image_axes[0], *image_axes[2:], image_axes[1])).astype(jnp.float32)
    dilations = zip(params["padding"], params["lhs_dilation"], strict=True)
    x = lax.pad(x, jnp.float32(0), [(0, 0, 0), *((*padding, step - 1) for padding, step in dilations), (0, 0, 0)])
    counts = [eqn.outvars[0].aval.shape[axis] for axis in params["dimension_numbers"].out_spec[2:]]
    spatial = zip(use.contracted[1:], counts, params["window_strides"], params["rhs_dilation"], strict=True)
    # Each step puts the taps of one axis last.
    for place, (axis, count, stride, dilation) in enumerate(spatial, 1):
        starts = range(0, view.shape[axis] * dilation, dilation)[:: -1 if axis in use.reversed else 1]
        x = jnp.stack([lax.slice_in_dim(x, at, at + (count - 1) * stride + 1, stride, place) for at in starts], -1)
    rows = x.reshape(1, math.prod(x.shape[: 1 + len(counts)]), -1)
    axes = uses.Axes((), use.contracted, (use.outputs,))
    return packed_ops.multiply(view, axes, rows, None, "float").reshape(len(x), *counts, -1)
