"""Timing a kernel that is quicker than a call from Python."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

QUEUED_PROGRAMS = 12


class RepeatedCalls:
    """One program that calls a function on each set of arguments, one after another.

    Args:
      fn: a function that returns one array.
      copies: the sets of arguments. They must share no array, or XLA would merge the calls.
      compiler_options: as for `jax.jit`.
    """

    def __init__(
        self,
        fn: Callable[..., jax.Array],
        copies: Sequence[Sequence[Any]],
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        once = jax.jit(fn)
        self._count = len(copies)
        self._leaves, tree = jax.tree.flatten(copies)

        def program(*leaves: jax.Array) -> tuple[jax.Array, Any]:
            # To return every result would cost the host more than the calls cost the device.
            results = lax.optimization_barrier([once(*arguments) for arguments in jax.tree.unflatten(tree, leaves)])
            return results[-1], sum(result.ravel()[0] for result in results)

        self._program = jax.jit(program, compiler_options=compiler_options)

    def result(self) -> jax.Array:
        """Runs the program, and returns the result of its last call."""
        return self._program(*self._leaves)[0]

    def seconds(self) -> float:
        """Returns the time of one call. Programs are queued, so that the device does not wait for the host."""
        self.result().block_until_ready()
        start = time.perf_counter()
        for _ in range(QUEUED_PROGRAMS):
            result = self.result()
        result.block_until_ready()
        return (time.perf_counter() - start) / QUEUED_PROGRAMS / self._count
