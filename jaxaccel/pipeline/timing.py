"""Timing a function on its example, briefly."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

_MAX_ROUNDS = 9
_BUDGET_SECONDS = 0.1


def speedup(fast: Callable[[], Any], plain: Callable[[], Any]) -> float:
    """Returns the median of `plain`'s time over `fast`'s. Both must be compiled, and they run alternately."""
    ratios: list[float] = []
    # Processes that share a mesh must all make the same calls, whatever their clocks say.
    deadline = time.perf_counter() + (_BUDGET_SECONDS if jax.process_count() == 1 else 0)
    while not ratios or (len(ratios) < _MAX_ROUNDS and time.perf_counter() < deadline):
        ratios.append(_seconds(plain) / _seconds(fast))
    return statistics.median(ratios)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start
