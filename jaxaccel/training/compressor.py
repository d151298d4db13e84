"""The interface of a compression method, and helpers for writing one. Budgets are counted in words of 32 bits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.training.sites import Shape, Site, Spec
from jaxaccel.training.workers import Workers

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Round:
    """One round of communication. Every field is the same on all workers.

    Attributes:
      workers: has their `count`, this worker's `index`, and the collectives `mean(tree)`, `sum(tree)` and
        `gather(array)`.
      number: counts the rounds from 0.
      key: a random key for this round.
      feedback: the fraction of the compression error that will be added to the next round's values.
      specs: for each value, the mesh axes that it is sharded over.
    """

    workers: Workers
    number: jax.Array
    key: chex.PRNGKey
    feedback: float
    specs: Sequence[Spec] = ()

    @property
    def site(self) -> Site:
        """The devices of this worker, along the mesh's other axes."""
        return Site.of(self.workers)

    def gain(self, parts: int) -> float:
        """Computes the scale for a method that sends only one part of its values in each round.

        Args:
          parts: the number of equal parts.

        Returns:
          The factor that makes the result unbiased, given what error feedback restores.
        """
        return parts * (1 - self.feedback) + self.feedback


class Compressor:
    """A compression method that is fitted to some shapes and a budget. Pass a subclass of your own as `method=`.

    A subclass defines `fit` and `mean`. Error feedback, warm-up, local steps and skipping NaN are done for it. On a
    mesh with further axes, it runs on each device with that device's shards. A subclass that defines `init` gets whole
    arrays instead, so that its state does not depend on the sharding.

    Attributes:
      saturation: the most words per value that the method can use. Any budget beyond that sends small arrays
        uncompressed.
    """

    saturation: ClassVar[float] = 1.0

    _across_shards: ClassVar[bool] = False
    """Whether the method is fitted to the unsharded shapes, and itself combines the work of a site's devices."""

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Compressor | None":
        """Chooses the most accurate settings that fit a budget. If one budget fits, every larger one must too.

        Args:
          shapes: the shapes of the arrays that `mean` will get.
          words: how many words of 32 bits a worker may put into the collectives of one round.
          workers: the number of workers.

        Returns:
          An instance, or None if the budget is too small.

        Raises:
          NotImplementedError: unless a subclass defines it.
        """
        raise NotImplementedError(f"{cls.__name__} must define the class method fit")

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Chooses `error_feedback` if the user does not.

        Args:
          ratio: the `ratio` of `compress_gradients`.

        Returns:
          The fraction of the compression error that is added to the next round. It is 1 unless a subclass changes it.
        """
        return 1.0

    def init(self, key: chex.PRNGKey) -> tuple[jax.Array, ...]:
        """Makes the state that is the same on every worker. Its shapes must not depend on the number of workers.

        Args:
          key: a random key.

        Returns:
          The first `state` for `mean`. By default it is empty.
        """
        return ()

    def mean(self, values: Arrays, state: chex.ArrayTree, round: Round) -> tuple[Arrays, Arrays, chex.ArrayTree]:
        """Runs one round of communication, on one worker.

        Args:
          values: this worker's float32 arrays.
          state: the state from `init`, or from the previous round.
          round: has a random `key` that is the same on all workers, and the collectives `workers.mean(tree)`,
            `workers.sum(tree)` and `workers.gather(array)`.

        Returns:
          A tuple `(means, errors, state)`. `means` estimates the workers' mean of each array, and must be the same on
          all of them. `errors` holds this worker's `values` minus what it sent of them. `state` is the next state.

        Raises:
          NotImplementedError: unless a subclass defines it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mean")


def total_size(shapes: Sequence[Shape]) -> int:
    """Returns the number of values in arrays of these shapes."""
    return sum(map(math.prod, shapes))


def flatten_padded(values: Sequence[jax.Array], shape: Shape) -> jax.Array:
    """Concatenates the flattened arrays into one of this shape, padded with zeros at its end."""
    padding = jnp.zeros(math.prod(shape) - sum(x.size for x in values), jnp.float32)
    return jnp.concatenate([*(x.reshape(-1) for x in values), padding]).reshape(shape)


def unflatten(flat: jax.Array, like: Sequence[jax.Array]) -> Arrays:
    """Undoes `flatten_padded`: returns arrays in the shapes of `like`, without the padding."""
    pieces = jnp.split(flat.reshape(-1), np.cumsum([x.size for x in like]))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, like, strict=False)]


def random_sign_bits(key: chex.PRNGKey, shape: Shape, width: int = 32) -> jax.Array:
    """Returns random booleans of shape `(*shape, width)`, true for minus. Each row takes one word of 32 random bits."""
    words = jax.random.bits(key, (*shape, 1), jnp.uint32)
    shifts = jnp.arange(width, dtype=jnp.uint32).reshape((1,) * len(shape) + (width,))
    return (words >> shifts) & 1 == 1


def slice_scales(x: jax.Array, combine: Callable[[Arrays], Arrays] = list) -> jax.Array:
    """Returns the outer product that has the mean magnitude of `x` in each slice, such as a row or a column.

    Args:
      x: an array. In a vector, each value is a slice.
      combine: maps the mean magnitudes along each axis to those to use, such as their mean over the workers.
    """
    other_axes = [[axis for axis in range(x.ndim) if axis != kept] for kept in range(max(x.ndim, 1))]
    first, *rest = combine([jnp.abs(x).mean(axes, keepdims=True) for axes in other_axes])
    overall = first.mean()
    return functools.reduce(jnp.multiply, [along / jnp.where(overall == 0, 1, overall) for along in rest], first)
