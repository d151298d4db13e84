"""GPTQ: rounding a matrix one input at a time, each compensating for the errors before it (Frantar et al., 2022)."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.fit import HEADROOM, as_stored, divide, fit
from jaxaccel.formats.loops import repeat
from jaxaccel.formats.spec import FORMATS, GROUP, PANEL, Format, Scales, panel_count

_CANDIDATE_SCALES = 12
_LARGEST_HALF = float(np.finfo(np.float16).max)
_State = tuple[jax.Array, jax.Array, jax.Array]


class Feedback(NamedTuple):
    """How rounding errors are passed on among the padded inputs.

    Attributes:
      order: the inputs in the order of rounding, in which a group stays together. The other fields are in this order.
      gains: strictly lower triangular. Row `i` says how much of each earlier error is added to input `i`.
      costs: what the squared rounding error of each input adds to the squared error of the product.
    """

    order: jax.Array | np.ndarray
    gains: jax.Array | np.ndarray
    costs: jax.Array | np.ndarray


@functools.partial(jax.jit, static_argnums=2)
def round_with_feedback(w: jax.Array, feedback: Feedback, format: str) -> QuantizedArray:
    """Packs a finite `float32[inputs, outputs]` matrix with GPTQ's error feedback."""
    spec = FORMATS[format]
    inputs, outputs = w.shape
    exponent = jnp.maximum(jnp.frexp(jnp.abs(w).max())[1] - HEADROOM, -126)
    padding = (0, spec.padded_inputs(inputs) - inputs), (0, panel_count(outputs) * PANEL - outputs)
    panels = jnp.pad(w * layout.power_of_two(-exponent), padding).reshape(len(feedback.order), -1, PANEL)
    codes, scales = lax.map(functools.partial(_round_panel, spec, feedback), panels.swapaxes(0, 1))
    like = Split(w.shape, (0,)).abstract(format, w.dtype)
    columns = like.codes.shape[-1]
    return dataclasses.replace(like, codes=codes[..., :columns], scales=scales[..., :columns], exponent=exponent)


def _round_panel(spec: Format, feedback: Feedback, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one panel's stored codes and scales.

    A scale per group is chosen when that group is reached. Any other kind of scale is fitted beforehand.
    """
    groups = len(w) // GROUP
    group_order = jnp.asarray(feedback.order)[::GROUP] // GROUP
    chooses_scales = spec.scales is Scales.GROUP
    scales = jnp.zeros((groups, PANEL), jnp.float32)
    minima = jnp.zeros_like(scales)
    if not chooses_scales:
        stored = fit(spec, w)[1]
        scale, minimum = layout.factors(spec.scales, stored.astype(jnp.int32))
        scale = scale.reshape(-1, PANEL)
        scales += jnp.repeat(scale, groups // len(scale), axis=0)
        minima += 0 if minimum is None else minimum.reshape(-1, PANEL)
    ordered = (w + jnp.repeat(minima, GROUP, axis=0))[feedback.order]

    def round_group(number: jax.Array, state: _State) -> _State:
        errors, steps, scales = state
        group = group_order[number]
        first = number * GROUP
        values = lax.dynamic_slice_in_dim(ordered, first, GROUP)
        gains = lax.dynamic_slice_in_dim(feedback.gains, first, GROUP)
        costs = lax.dynamic_slice_in_dim(feedback.costs, first, GROUP)
        targets = values + jnp.dot(gains, errors, precision="highest")
        candidates = _candidate_scales(spec, targets) if chooses_scales else scales[group][None]
        inner_gains = lax.dynamic_slice_in_dim(gains, first, GROUP, axis=1)
        group_steps, scale = _round_group(spec, values, targets, inner_gains, costs, candidates)
        errors = lax.dynamic_update_slice_in_dim(errors, values - group_steps * scale[None], first, 0)
        steps = lax.dynamic_update_slice_in_dim(steps, group_steps, first, 0)
        return errors, steps, scales.at[group].set(scale)

    _, steps, scales = repeat(groups, round_group, (jnp.zeros_like(w), jnp.zeros_like(w), scales))
    codes = jnp.zeros(w.shape, jnp.int32).at[feedback.order].set(steps.astype(jnp.int32) + spec.offset)
    words = layout.pack_codes(codes, spec.bits)
    return words, layout.pack_group_scales(scales.astype(jnp.float16)) if chooses_scales else stored


def _candidate_scales(spec: Format, targets: jax.Array) -> jax.Array:
    """Returns `[candidates, columns]` scales for one group. Most leave room for what the feedback will add."""
    low = targets.min(axis=0)
    high = targets.max(axis=0)
    peak_codes = np.linspace(spec.offset - 2 * (spec.offset / 8) ** 0.75, spec.offset + 1, _CANDIDATE_SCALES)
    # There is one more negative step than positive ones, so the scale takes the sign that gives it to the peak.
    return jnp.where(high > -low, high, low)[None] / -peak_codes.astype(np.float32)[:, None]


def _round_group(
    spec: Format, w: jax.Array, targets: jax.Array, gains: jax.Array, costs: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Rounds one group with each of `[candidates, columns]` scales.

    Returns:
      For each column's best candidate, its codes minus the format's offset, and its scale as it will be stored.
    """
    inverses = divide(1.0, scales)
    highest = spec.highest_code - spec.offset
    # An error is `w - scale * step`, so the feedback within the group has a part from `w` and a part from the steps.
    wanted = targets + jnp.dot(gains, w, precision="highest")

    def round_input(i: jax.Array, steps: jax.Array) -> jax.Array:
        target = wanted[i][None] * inverses - jnp.tensordot(gains[i], steps, 1, precision="highest")
        return steps.at[i].set(jnp.clip(jnp.round(target), -spec.offset, highest))

    steps = repeat(GROUP, round_input, jnp.zeros((GROUP, *scales.shape), w.dtype))
    if spec.scales is not Scales.GROUP:
        return steps[:, 0], scales[0]
    # With the steps known, each scale is fitted again by least squares.
    effective_steps = steps + jnp.tensordot(gains, steps, 1, precision="highest")
    weights = costs[:, None, None]
    fitted = divide(
        (weights * effective_steps * wanted[:, None]).sum(axis=0),
        (weights * effective_steps * effective_steps).sum(axis=0),
    )
    fitted = as_stored(jnp.clip(fitted, -_LARGEST_HALF, _LARGEST_HALF).astype(jnp.float16))
    best = jnp.argmin(
        (weights * jnp.square(wanted[:, None] - fitted[None] * effective_steps)).sum(axis=0), 0, keepdims=True
    )
    return jnp.take_along_axis(steps, best[None], axis=1)[:, 0], jnp.take_along_axis(fitted, best, axis=0)[0]
