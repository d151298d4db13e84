"""Where checkpoints may start and end: at the bottlenecks of the dataflow, such as between two residual blocks.

Position `i` is just before operation `i`. A cut is such a position, and a piece is what lies between two adjacent cuts.
"""

import itertools
from collections.abc import Sequence

_MAX_GAP = 48
"""The most operations in a piece, where there is no expensive operation to cut by."""

_MIN_PIECES = 8
"""A short program is cut more finely, so that it has about this many pieces."""

MAX_SHORT_SPAN = 10
"""A checkpoint may cover any run of up to this many pieces."""

_LONG_SPANS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
"""A longer checkpoint reaches from one bottleneck to another that is this many bottlenecks further on."""

_MAX_OPERATIONS = 1500
"""The most operations in such a checkpoint. With these limits, the number of choices grows linearly with depth."""


def find(live_bytes: Sequence[int], is_expensive: Sequence[bool], is_isolated: Sequence[bool]) -> list[int]:
    """Returns the cuts: the two ends, and between expensive operations the first position with the fewest live bytes.

    Args:
      live_bytes: the bytes that are live at each position.
      is_expensive: for each operation, whether it is expensive, as a matmul is.
      is_isolated: for each operation, whether it needs a cut on both sides.
    """
    count = len(is_expensive)
    positions = {0, count}
    for number in itertools.compress(range(count), is_isolated):
        positions.update((number, number + 1))
    expensive = list(itertools.compress(range(count), is_expensive))
    gap = _MAX_GAP if len(expensive) >= _MIN_PIECES else min(_MAX_GAP, max(1, count // _MIN_PIECES))
    for before, after in itertools.pairwise([-1, *expensive, count]):
        between = range(before + 1, after + 1)
        for start in range(0, len(between), gap):
            positions.add(min(between[start : start + gap], key=live_bytes.__getitem__))
    return sorted(positions)


def bottlenecks(live_bytes: Sequence[int]) -> list[int]:
    """Returns the indices of the two ends, and of the cuts that are local minima of `live_bytes`."""
    last = len(live_bytes) - 1
    return [i for i in range(last + 1) if i in (0, last) or live_bytes[i] <= min(live_bytes[i - 1], live_bytes[i + 1])]


def spans(positions: Sequence[int], narrow: Sequence[int]) -> list[list[int]]:
    """Returns, for each cut but the last, the indices of the cuts where a checkpoint that starts there may end.

    Args:
      positions: the cuts.
      narrow: the result of `bottlenecks`.
    """
    last = len(positions) - 1
    ends = [set(range(start + 1, min(start + MAX_SHORT_SPAN, last) + 1)) for start in range(last)]
    for rank, start in enumerate(narrow[:-1]):
        far = (narrow[min(rank + step, len(narrow) - 1)] for step in _LONG_SPANS)
        ends[start].update(end for end in far if positions[end] - positions[start] <= _MAX_OPERATIONS)
    return list(map(sorted, ends))
