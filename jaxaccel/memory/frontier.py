"""For every budget at once, the chain of segments with the least work: a dynamic program over the cuts."""

from collections.abc import Sequence

import numpy as np

from jaxaccel.memory.segment import Segment

Choices = Sequence[Sequence[tuple[int, Segment]]]
"""For each cut but the last, the segments that start there, each after the number of the cut where it ends."""

_MOST_POINTS = 800
"""How many plans are kept for each cut. They are spread evenly over the logarithm of their memory."""


class Frontier:
    """The plans that no other beats in both memory and work, from the leanest to the one that recomputes least.

    While a segment's backward pass runs, the earlier segments still hold what they keep. So a segment and a plan for
    all that follows it need `max(peak_bytes, kept_bytes + that plan's bytes)`.

    Args:
      choices: the segments. At least one chain of them must reach the last cut.
      with_peaks: False counts only what is kept.

    Attributes:
      bytes: the memory of each plan, rising.
      work: the extra work of each, falling.
    """

    def __init__(self, choices: Choices, with_peaks: bool = True) -> None:
        self._choices = choices
        self._links: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        memory = {len(choices): np.zeros(1)}
        work = {len(choices): np.zeros(1)}
        for start in reversed(range(len(choices))):
            own = choices[start]
            counts = [len(memory[end]) for end, _ in own]
            all_memory = _joined([np.maximum(x.peak_bytes * with_peaks, x.kept_bytes + memory[end]) for end, x in own])
            all_work = _joined([float(x.work) + work[end] for end, x in own])
            chosen = _undominated(all_memory, all_work)
            memory[start] = all_memory[chosen]
            work[start] = all_work[chosen]
            numbers = np.repeat(np.arange(len(own)), counts)[chosen]
            self._links[start] = numbers, chosen - np.cumsum([0, *counts])[numbers]
        self.bytes: np.ndarray = memory[0]
        self.work: np.ndarray = work[0]

    def __len__(self) -> int:
        return len(self.bytes)

    def segments(self, plan: int) -> tuple[Segment, ...]:
        found = []
        start = 0
        while start < len(self._choices):
            numbers, rests = self._links[start]
            start, segment = self._choices[start][numbers[plan]]
            found.append(segment)
            plan = rests[plan]
        return tuple(found)

    def within(self, limit: float) -> int:
        """Returns the plan with the least work among those that need no more than `limit`, or -1."""
        return int(np.searchsorted(self.bytes, limit, side="right")) - 1


def spread(memory: np.ndarray, count: int) -> np.ndarray:
    """Returns the places of about `count` of some rising values, with the first and the last."""
    if len(memory) <= count:
        return np.arange(len(memory))
    limits = np.geomspace(max(memory[0], 1), max(memory[-1], 1), count)
    return np.unique([0, *np.searchsorted(memory, limits, side="right").clip(1) - 1, len(memory) - 1])


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts])


def _undominated(memory: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Returns the places of the points that no other beats in both, by rising memory."""
    order = _promising(memory, work) if len(memory) > _MOST_POINTS else np.arange(len(memory))
    order = order[np.lexsort((work[order], memory[order]))]
    least_before = np.minimum.accumulate(np.concatenate([[np.inf], work[order]]))[:-1]
    order = order[work[order] < least_before]
    return np.asarray(order)


def _promising(memory: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Returns the places of the leanest points, and of those with the least work in each narrow range of memory."""
    logarithms = np.log1p(memory)
    ranges = ((logarithms - logarithms.min()) * (_MOST_POINTS / (np.ptp(logarithms) or 1))).astype(np.intp)
    least = np.full(_MOST_POINTS + 1, np.inf)
    np.minimum.at(least, ranges, work)
    return np.flatnonzero((work == least[ranges]) | (memory == memory.min()))
