"""Measured seconds and the tape's counts, summed by layer, phase, kind and line."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxaccel.profiling import timeline
from jaxaccel.profiling.attribution import Charge
from jaxaccel.profiling.hlo import Program
from jaxaccel.tape.entries import Count, Entry, Source, Totals

UNPLACED = "(not placed)"
COLLECTIVES = "(collectives)"


@dataclasses.dataclass(frozen=True)
class Timing:
    """One row of a profile.

    Attributes:
      seconds: its part of the wall time of one call.
      least_seconds: the time that it would take on the roofline.
      totals: the tape's counts.
    """

    seconds: float = 0.0
    least_seconds: float = 0.0
    totals: Totals = dataclasses.field(default_factory=Totals)

    @property
    def flops(self) -> Count:
        """As on the tape."""
        return self.totals.flops

    @property
    def bytes(self) -> Count:
        """As on the tape, where nothing is fused."""
        return self.totals.bytes

    @property
    def roofline(self) -> float | None:
        """`least_seconds / seconds`, or None if it took no time, or if the tape knows no cost or only a part."""
        is_known = self.seconds and self.least_seconds and not self.totals.unknown
        return self.least_seconds / self.seconds if is_known else None

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            self.seconds + other.seconds, self.least_seconds + other.least_seconds, self.totals + other.totals
        )


class Key(NamedTuple):
    """The finest group. Time that belongs to no entry has a name in brackets as its `scope`, and no `phase`."""

    scope: str
    phase: str | None
    kind: str
    source: Source | None


def timings(
    entries: Sequence[Entry],
    least_seconds: Sequence[float],
    branches: Sequence[set[int]],
    program: Program,
    charges: Mapping[str, Sequence[Charge]],
    seconds: Mapping[str, float],
) -> dict[Key, Timing]:
    """Returns the sums of the entries, and of the instructions whose `seconds` and `charges` are given by name.

    The entries of those `branches` in which no instruction ran are left out.
    """
    ran = {charge.entry for name in seconds for charge in charges.get(name, ())}
    skipped = set[int]().union(*(branch for branch in branches if ran.isdisjoint(branch)))
    sums: dict[Key, Timing] = collections.defaultdict(Timing)
    for entry, least in zip(entries, least_seconds, strict=True):
        if entry.id not in skipped:
            sums[Key(entry.scope, entry.phase, entry.kind, entry.source)] += Timing(0.0, least, Totals.of(entry))
    for name, time in seconds.items():
        # XLA joins the collectives of many layers into one, which keeps the label of only one of them.
        if timeline.is_collective(name, program):
            sums[Key(COLLECTIVES, None, "collective", None)] += Timing(time)
        elif not charges.get(name):
            sums[Key(UNPLACED, None, UNPLACED, None)] += Timing(time)
        else:
            for charge in charges[name]:
                entry = entries[charge.entry]
                sums[Key(entry.scope, entry.phase, charge.kind, entry.source)] += Timing(time * charge.share)
    return dict(sums)
