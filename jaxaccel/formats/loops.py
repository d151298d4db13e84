"""A counted loop that is never a `scan`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

State = TypeVar("State")


def repeat(count: int, step: Callable[[jax.Array, State], State], state: State) -> State:
    """Returns `lax.fori_loop(0, count, step, state)`, without its reverse derivative.

    That would be a `scan`, and with `jax_scan3`, jax 0.12.1 drops a jitted scan whose only result is its carry.
    """
    start = jnp.int32(0), state
    _, result = lax.while_loop(lambda carry: carry[0] < count, lambda carry: (carry[0] + 1, step(*carry)), start)
    return result
