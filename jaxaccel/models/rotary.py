"""Rotary position embeddings, whose frequencies may depend on the length of the sequence."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.models.checks import check, check_positive, check_sizes, is_tuple_of


@dataclasses.dataclass(frozen=True)
class Rotary:
    """The rotation of queries and keys. The default rotates nothing.

    Attributes:
      frequencies: radians per position for each pair of a head's first features, with any fixed scaling applied.
      attention_factor: multiplies the cosines and sines, as in YaRN and LongRoPE.
      original_length: the longest sequence that uses `frequencies`, or 0 if all do.
      long_frequencies: LongRoPE's, for a longer sequence.
      dynamic_factor: without those, the factor of dynamic NTK scaling for a longer sequence.
    """

    frequencies: tuple[float, ...] = ()
    attention_factor: float = 1.0
    original_length: int = 0
    long_frequencies: tuple[float, ...] = ()
    dynamic_factor: float = 1.0

    def __post_init__(self) -> None:
        for name in ("frequencies", "long_frequencies"):
            values = getattr(self, name)
            check(self, name, is_tuple_of(values, float) and all(map(math.isfinite, values)), "finite numbers")
        count = len(self.frequencies)
        check(self, "long_frequencies", len(self.long_frequencies) in (0, count), f"{count} numbers")
        check_positive(self, "attention_factor", "dynamic_factor")
        check_sizes(self, "original_length", least=0)

    def regime(self, length: int) -> int:
        """Returns a number that is the same for all lengths of a sequence that have the same frequencies."""
        if not 0 < self.original_length < length:
            return 0
        return 1 if self.long_frequencies else length

    @property
    def rereading_length(self) -> int | None:
        """The length at which a growing sequence is read again, since its cached keys are of no more use.

        Dynamic scaling has none: it changes a little with each token, and earlier keys stay as they are.
        """
        return self.original_length + 1 if self.original_length and self.long_frequencies else None

    def tables(self, positions: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns the cosines and sines, `[2, batch, count, 1, pairs]`.

        Args:
          positions: `[batch, count]`.
          lengths: `[batch]`, of the sequences that the positions are part of.
        """
        angles = positions.astype(jnp.float32)[:, :, None, None] * self._frequencies(lengths[:, None, None, None])
        tables = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
        return tables if self.attention_factor == 1 else tables * self.attention_factor

    def _frequencies(self, lengths: jax.Array) -> jax.Array | np.ndarray:
        frequencies = np.array([[[self.frequencies]]], np.float32)
        if not self.original_length:
            return frequencies
        is_long = lengths > self.original_length
        if self.long_frequencies:
            return jnp.where(is_long, np.array([[[self.long_frequencies]]], np.float32), frequencies)
        # The base grows so that the slowest wave is stretched by this much, and the fastest not at all.
        stretch = 1 + self.dynamic_factor * (lengths / self.original_length - 1)
        exponents = np.linspace(0, -1, frequencies.size, dtype=np.float32).reshape(frequencies.shape)
        return jnp.where(is_long, frequencies * stretch**exponents, frequencies)
