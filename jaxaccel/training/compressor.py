"""What every method of compression has to do. Budgets are counted in words of 32 bits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.training.workers import Workers

Shape = tuple[int, ...]
Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Round:
    """One exchange. All of it is the same on every worker.

    Attributes:
      feedback: the share of what is not sent that will be added to the next round's values.
    """

    workers: Workers
    number: jax.Array
    key: jax.Array
    feedback: float

    def gain(self, parts: int) -> float:
        """What undoes the bias of keeping one in so many parts, given that the feedback brings some back later."""
        return parts * (1 - self.feedback) + self.feedback


class Compressor:
    """A method that is fitted to some shapes and a budget."""

    feedback: float
    """The default share of error feedback."""

    saturation = 1.0
    """The words per value past which the method has no use for more."""

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Compressor | None":
        """The most exact form that stays in the budget, or None. If a budget is met, so is every larger one."""
        raise NotImplementedError

    def init(self, key: jax.Array) -> tuple[jax.Array, ...]:
        """State that is the same on every worker, and whose shapes do not depend on their number."""
        return ()

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """An estimate of the workers' mean, what this worker's values lost on the way, and the next state."""
        raise NotImplementedError


def total(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def join(values: Sequence[jax.Array], shape: Shape) -> jax.Array:
    """All the values in one array, with zeros after them."""
    padding = jnp.zeros(math.prod(shape) - sum(x.size for x in values), jnp.float32)
    return jnp.concatenate([*(x.reshape(-1) for x in values), padding]).reshape(shape)


def part(joined: jax.Array, like: Sequence[jax.Array]) -> Arrays:
    pieces = jnp.split(joined.reshape(-1), np.cumsum([x.size for x in like]))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, like, strict=False)]
