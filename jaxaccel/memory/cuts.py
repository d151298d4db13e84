"""Where checkpoints may start and end: at the narrow places of the dataflow, such as between two residual blocks."""

import itertools
from collections.abc import Sequence

_WIDEST_GAP = 48
"""The most operations between two cuts where there is no product to go by."""

_FEWEST_PIECES = 8
"""A short program is cut more finely, so that it has about this many pieces."""

NEAR = 10
"""A checkpoint may cover any run of up to this many pieces."""

_FAR = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
"""Longer ones reach from one of the narrowest cuts to one that is this many further."""

_LONGEST = 1500
"""The most operations in such a checkpoint. With these limits, the number of choices grows linearly with depth."""


def find(alive: Sequence[int], is_anchor: Sequence[bool], is_alone: Sequence[bool]) -> list[int]:
    """Returns the two ends, and between each two anchors the first place where the fewest bytes are alive.

    Place `i` is just before operation `i`.

    Args:
      alive: the bytes at each place.
      is_anchor: for each operation, whether it is expensive.
      is_alone: for each operation, whether it needs a cut on both sides.
    """
    count = len(is_anchor)
    places = {0, count}
    places.update(number + side for number, alone in enumerate(is_alone) if alone for side in (0, 1))
    anchors = [number for number, anchor in enumerate(is_anchor) if anchor]
    gap = _WIDEST_GAP if len(anchors) >= _FEWEST_PIECES else min(_WIDEST_GAP, max(1, count // _FEWEST_PIECES))
    for before, after in itertools.pairwise([-1, *anchors, count]):
        between = range(before + 1, after + 1)
        for start in range(0, len(between), gap):
            places.add(min(between[start : start + gap], key=alive.__getitem__))
    return sorted(places)


def narrowest(alive: Sequence[int]) -> list[int]:
    """Returns the numbers of the two ends, and of the cuts where no more bytes are alive than at both neighbours."""
    last = len(alive) - 1
    return [i for i in range(last + 1) if i in (0, last) or alive[i] <= min(alive[i - 1], alive[i + 1])]


def spans(places: Sequence[int], narrow: Sequence[int]) -> list[list[int]]:
    """Returns for each cut but the last the numbers of the cuts where a checkpoint that starts there may end.

    Args:
      places: the cuts.
      narrow: from `narrowest`.
    """
    last = len(places) - 1
    ends = [set(range(start + 1, min(start + NEAR, last) + 1)) for start in range(last)]
    for rank, start in enumerate(narrow[:-1]):
        far = (narrow[min(rank + step, len(narrow) - 1)] for step in _FAR)
        ends[start].update(end for end in far if places[end] - places[start] <= _LONGEST)
    return list(map(sorted, ends))
