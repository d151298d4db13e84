"""From the states of a text's tokens to one vector, as sentence-transformers does it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxaccel.models.checks import check, check_flags, check_sizes, is_tuple_of


def _weighted_sum(states: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(weights > 0, states * weights, 0).sum(axis=1)


def _weighted_mean(states: jax.Array, weights: jax.Array) -> jax.Array:
    return _weighted_sum(states, weights) / jnp.maximum(weights.sum(axis=1), 1)


MODES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "cls": lambda states, ranks: states[:, 0],
    "max": lambda states, ranks: jnp.where(ranks > 0, states, -jnp.inf).max(axis=1),
    "mean": lambda states, ranks: _weighted_mean(states, jnp.sign(ranks)),
    "mean_sqrt_len_tokens": lambda states, ranks: _weighted_sum(states, jnp.sign(ranks)) / jnp.sqrt(ranks.max(axis=1)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, ranks: _weighted_sum(states, ranks == ranks.max(axis=1, keepdims=True)),
}
"""Each takes `[batch, count, width]` states, and `[batch, count, 1]` ranks: each token's place, or 0 for padding."""


@dataclasses.dataclass(frozen=True)
class SentenceEmbedding:
    """What sentence-transformers does around an encoder.

    Attributes:
      modes: names in `MODES`, whose vectors are concatenated.
      normalized: whether the result has a length of 1.
      features: how many features are kept after that.
      max_tokens: the longest text that the model is meant for.
      prompt: is put before each text.
      lowercase: whether texts are put in lower case.
    """

    modes: tuple[str, ...]
    normalized: bool
    features: int
    max_tokens: int
    prompt: str = ""
    lowercase: bool = False

    def __post_init__(self) -> None:
        is_known = is_tuple_of(self.modes, str) and self.modes and set(self.modes) <= MODES.keys()
        check(self, "modes", is_known, f"some of {', '.join(MODES)}")
        check(self, "prompt", isinstance(self.prompt, str), "text")
        check_sizes(self, "features", "max_tokens")
        check_flags(self)

    def pool(self, states: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns `[batch, features]`, from `[batch, count, width]` states of which `[batch]` are no padding."""
        places = jnp.arange(1, states.shape[1] + 1, dtype=jnp.float32)[None, :, None]
        ranks = jnp.where(places <= lengths[:, None, None], places, 0)
        vectors = jnp.concatenate([MODES[mode](states, ranks) for mode in self.modes], axis=1)
        if self.normalized:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : self.features]
