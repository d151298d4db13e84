"""For every budget at once, the chain of segments with the least work: a dynamic program over the cuts."""

from collections.abc import Sequence

import numpy as np

from jaxaccel.memory.segment import Segment

Choices = Sequence[Sequence[tuple[int, Segment]]]
"""For each cut but the last, the segments that start there, each with the index of the cut where it ends."""

_MAX_PLANS = 800
"""How many plans are kept for each cut. They are spread evenly over the logarithm of their memory."""


class Frontier:
    """The Pareto frontier of plans in memory and work, from the smallest plan to the one that recomputes least.

    While a segment's backward pass runs, the earlier segments still hold what they keep. So a segment and a plan for
    all that follows it need `max(peak_bytes, kept_bytes + that plan's bytes)`.

    Args:
      choices: the segments. At least one chain of them must reach the last cut.
      with_peaks: whether to count each segment's `peak_bytes`, and not only what it keeps.

    Attributes:
      bytes: the memory of each plan, in rising order.
      work: the extra work of each plan, which falls.
    """

    def __init__(self, choices: Choices, with_peaks: bool = True) -> None:
        self._choices = choices
        self._successors: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        memory = {len(choices): np.zeros(1)}
        work = {len(choices): np.zeros(1)}
        for start in reversed(range(len(choices))):
            # The candidates are each segment that starts here, followed by each plan from where it ends.
            options = choices[start]
            counts = [len(memory[end]) for end, _ in options]
            all_memory = _concatenate(
                [np.maximum(x.peak_bytes if with_peaks else 0, x.kept_bytes + memory[end]) for end, x in options]
            )
            all_work = _concatenate([float(x.work) + work[end] for end, x in options])
            chosen = _pareto_indices(all_memory, all_work)
            memory[start] = all_memory[chosen]
            work[start] = all_work[chosen]
            first_segments = np.repeat(np.arange(len(options)), counts)[chosen]
            remaining_plans = chosen - np.cumsum([0, *counts])[first_segments]
            self._successors[start] = first_segments, remaining_plans
        self.bytes: np.ndarray = memory[0]
        self.work: np.ndarray = work[0]

    def __len__(self) -> int:
        return len(self.bytes)

    def segments(self, plan: int) -> tuple[Segment, ...]:
        """Returns the segments of the plan with this index, in order."""
        chain = []
        start = 0
        while start < len(self._choices):
            first_segments, remaining_plans = self._successors[start]
            start, segment = self._choices[start][first_segments[plan]]
            chain.append(segment)
            plan = remaining_plans[plan]
        return tuple(chain)

    def within(self, limit: float) -> int:
        """Returns the index of the plan with the least work that needs at most `limit` bytes, or -1 if none does."""
        return int(np.searchsorted(self.bytes, limit, side="right")) - 1


def log_spaced(memory: np.ndarray, count: int) -> np.ndarray:
    """Returns about `count` indices into a rising array, evenly spaced in the logarithm, with the first and last."""
    if len(memory) <= count:
        return np.arange(len(memory))
    limits = np.geomspace(max(memory[0], 1), max(memory[-1], 1), count)
    return np.unique([0, *np.searchsorted(memory, limits, side="right").clip(1) - 1, len(memory) - 1])


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *arrays])


def _pareto_indices(memory: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Returns the indices of the points that no other beats in both memory and work, by rising memory."""
    order = _thin_out(memory, work) if len(memory) > _MAX_PLANS else np.arange(len(memory))
    order = order[np.lexsort((work[order], memory[order]))]
    least_before = np.minimum.accumulate(np.concatenate([[np.inf], work[order]]))[:-1]
    order = order[work[order] < least_before]
    return np.asarray(order)


def _thin_out(memory: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Returns the indices of the points with the least memory, and with the least work in each narrow range of it."""
    logarithms = np.log1p(memory)
    ranges = ((logarithms - logarithms.min()) * (_MAX_PLANS / (np.ptp(logarithms) or 1))).astype(np.intp)
    least = np.full(_MAX_PLANS + 1, np.inf)
    np.minimum.at(least, ranges, work)
    return np.flatnonzero((work == least[ranges]) | (memory == memory.min()))
