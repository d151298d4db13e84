"""What every method of compression has to do. Budgets are counted in words of 32 bits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.training.sites import Shape, Site, Spec
from jaxaccel.training.workers import Workers

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Round:
    """One exchange. All of it is the same on every worker.

    Attributes:
      workers: has `count`, this worker's `index`, and the collectives `mean(tree)`, `sum(tree)` and `gather(array)`.
      number: counts the exchanges from 0.
      key: a random key for this exchange.
      feedback: the share of what is not sent that will be added to the next round's values.
      specs: for each value, the mesh axes that it is a shard along.
    """

    workers: Workers
    number: jax.Array
    key: jax.Array
    feedback: float
    specs: Sequence[Spec] = ()

    @property
    def site(self) -> Site:
        return Site.of(self.workers)

    def gain(self, parts: int) -> float:
        """What undoes the bias of keeping one in so many parts, given that the feedback brings some back later."""
        return parts * (1 - self.feedback) + self.feedback


class Compressor:
    """A method of compression that is fitted to some shapes and a budget. Pass a subclass of your own as `method=`.

    Error feedback, warm-up, local steps and skipping NaN are done for it. On a mesh with further axes, it runs on each
    device with that device's shards. One that has `init` gets whole arrays, so that its state does not depend on them.

    Attributes:
      saturation: the words per value past which the method has no use for more, so that small arrays go whole.
    """

    saturation: ClassVar[float] = 1.0

    _across_shards: ClassVar[bool] = False
    """Whether it is fitted to the whole shapes, gets the shards, and joins the work of a site's devices itself."""

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Compressor | None":
        """Chooses the most exact form that stays in a budget. If a budget is met, so must be every larger one.

        Args:
          shapes: of the arrays that `mean` will get.
          words: how many words of 32 bits a worker may put into the collectives of one exchange.
          workers: how many there are.

        Returns:
          An instance, or None if the budget is too small.
        """
        raise NotImplementedError(f"{cls.__name__} must define the class method fit")

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Chooses `error_feedback` if the user does not.

        Args:
          ratio: that of `compress_gradients`.

        Returns:
          The share of what is lost that goes into the next round: all of it, unless a subclass says otherwise.
        """
        return 1.0

    def init(self, key: jax.Array) -> tuple[jax.Array, ...]:
        """Makes the state that is the same on every worker. Its shapes must not depend on their number.

        Args:
          key: a random key.

        Returns:
          The first `state` for `mean`.
        """
        return ()

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """Runs one exchange, on one worker.

        Args:
          values: this worker's float32 arrays.
          state: from `init` or the last exchange.
          round: has a random `key` that is the same on all workers, and their collectives in `workers`.

        Returns:
          An estimate of the workers' mean that is the same on all of them, what this worker's values lost on the way,
          and the next state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mean")


def total(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def join(values: Sequence[jax.Array], shape: Shape) -> jax.Array:
    """All the values in one array, with zeros after them."""
    padding = jnp.zeros(math.prod(shape) - sum(x.size for x in values), jnp.float32)
    return jnp.concatenate([*(x.reshape(-1) for x in values), padding]).reshape(shape)


def part(joined: jax.Array, like: Sequence[jax.Array]) -> Arrays:
    pieces = jnp.split(joined.reshape(-1), np.cumsum([x.size for x in like]))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, like, strict=False)]


def slice_scales(x: jax.Array, agree: Callable[[Arrays], Arrays] = list) -> jax.Array:
    """Returns the outer product that has the mean magnitude of `x` in each slice, such as a row or a column.

    Args:
      x: an array. Of a vector, each value is a slice.
      agree: from the magnitudes along each axis to those to use.
    """
    others = [[axis for axis in range(x.ndim) if axis != kept] for kept in range(max(x.ndim, 1))]
    first, *rest = agree([jnp.abs(x).mean(axes, keepdims=True) for axes in others])
    overall = first.mean()
    return functools.reduce(jnp.multiply, [along / jnp.where(overall == 0, 1, overall) for along in rest], first)
