"""Choosing the next token, on the device."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.loops import repeat
from jaxaccel.kernels.checks import check_count


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options of `TextGenerator.__call__`. None is the default of each."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, rule, holds in (
            ("temperature", "0 or more", lambda x: 0 <= x < 1e30),
            ("top_p", "above 0 and at most 1", lambda x: 0 < x <= 1),
            ("min_p", "from 0 to 1", lambda x: 0 <= x <= 1),
            ("repetition_penalty", "above 0", lambda x: 1e-30 < x < 1e30),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and holds(value)):
                raise ValueError(f"{name} must be a number that is {rule}, not {value!r}")
        for name, least in (("top_k", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)

    @property
    def steps(self) -> frozenset[str]:
        """What `choose` has to do. Only this shapes its program."""
        is_random = (self.top_k or self.top_p or self.min_p) if self.temperature is None else self.temperature
        wanted = {
            "draw": is_random,
            "top_k": is_random and self.top_k,
            "top_p": is_random and (self.top_p or 1) < 1,
            "penalty": self.repetition_penalty not in (None, 1),
        }
        return frozenset(name for name, is_wanted in wanted.items() if is_wanted)

    @property
    def numbers(self) -> np.ndarray:
        """The values that `choose` takes."""
        temperature = max(self.temperature or 1, 1e-30)
        top_k = min(self.top_k or math.inf, 1 << 24)
        return np.array(
            [temperature, top_k, self.top_p or 1, self.min_p or 0, self.repetition_penalty or 1], np.float32
        )

    def draws(self, steps: int, rows: int) -> np.ndarray:
        """Returns `[steps, rows]` numbers from 0 to 1. With a seed all rows draw alike, as each would alone."""
        return np.stack([np.random.default_rng(self.seed).random(steps, np.float32) for _ in range(rows)], axis=1)


def choose(
    steps: frozenset[str],
    logits: jax.Array,
    seen: jax.Array | None,
    numbers: jax.Array,
    draws: jax.Array,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns tokens for `[batch, 1, vocabulary]` logits, their log-probabilities, and `seen` with them added.

    `bias` is added first. A row in which it forbids every token gets a log-probability of NaN.
    """
    temperature, top_k, top_p, min_p, penalty = numbers
    scores = logits[:, 0] if bias is None else logits[:, 0] + bias
    ids = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    if seen is not None:
        scores = jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    peak = scores.max(axis=1, keepdims=True)
    chosen = scores == peak
    if "draw" in steps:
        weights = jnp.exp((scores - peak) / temperature)
        if "top_k" in steps:
            weights = _largest(weights, lambda kept: kept.sum(axis=1, keepdims=True) >= top_k)
        if "top_p" in steps:
            mass = top_p * weights.sum(axis=1, keepdims=True)
            weights = _largest(
                weights, lambda kept, w=weights: jnp.where(kept, w, 0).sum(axis=1, keepdims=True) >= mass
            )
        weights = jnp.where(weights >= min_p, weights, 0)  # The likeliest token has a weight of 1.
        sums = jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0)
        chosen = (weights > 0) & (sums >= draws[:, None] * sums.max(axis=1, keepdims=True))
    tokens = jnp.where(chosen, ids, scores.shape[1] - 1).min(axis=1, keepdims=True)
    logprobs = jnp.take_along_axis(logits[:, 0], tokens, axis=1) - jax.nn.logsumexp(logits, axis=2)
    if bias is not None:
        logprobs = jnp.where(peak > -jnp.inf, logprobs, jnp.nan)
    return tokens, logprobs, None if seen is None else seen | (ids == tokens)


def _largest(weights: jax.Array, enough: Callable[..., jax.Array]) -> jax.Array:
    """Zeros all but the fewest largest weights that are enough. Finding the threshold's bits beats sorting."""
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def refine(step: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (jnp.int32(1 << 29) >> step.astype(jnp.int32))
        return jnp.where(enough(bits >= higher), higher, threshold)

    return jnp.where(bits >= repeat(30, refine, jnp.zeros_like(bits[:, :1])), weights, 0)
