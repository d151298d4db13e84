"""Measured seconds and the tape's counts, summed by layer, phase, kind and line."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxaccel.profiling import timeline
from jaxaccel.profiling.attribution import Charge
from jaxaccel.profiling.hlo import HloProgram
from jaxaccel.tape.entries import Count, Entry, Source, Totals, entry_totals

UNPLACED = "(not placed)"
COLLECTIVES = "(collectives)"


@dataclasses.dataclass(frozen=True)
class Timing:
    """The measured time and the counted costs of one group of operations. Two of them can be added with `+`.

    Attributes:
      seconds: the group's part of the wall time of one call.
      least_seconds: the time that it would take at the rates of `Profile.peak`.
      totals: its counts on the tape.
    """

    seconds: float = 0.0
    least_seconds: float = 0.0
    totals: Totals = dataclasses.field(default_factory=Totals)

    @property
    def flops(self) -> Count:
        """The group's floating-point operations, as the tape counts them."""
        return self.totals.flops

    @property
    def bytes(self) -> Count:
        """The bytes that the group reads and writes, as the tape counts them: with nothing fused."""
        return self.totals.bytes

    @property
    def roofline(self) -> float | None:
        """`least_seconds / seconds`, which can exceed 1. It is None if either is 0, or if some cost is unknown."""
        is_known = self.seconds and self.least_seconds and not self.totals.unknown
        return self.least_seconds / self.seconds if is_known else None

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            self.seconds + other.seconds, self.least_seconds + other.least_seconds, self.totals + other.totals
        )


class TimingKey(NamedTuple):
    """The finest group of a profile. Time without an entry has a name in parentheses as `scope`, and no `phase`."""

    scope: str
    phase: str | None
    kind: str
    source: Source | None


def sum_timings(
    entries: Sequence[Entry],
    least_seconds: Sequence[float],
    branches: Sequence[set[int]],
    program: HloProgram,
    charges: Mapping[str, Sequence[Charge]],
    seconds: Mapping[str, float],
) -> dict[TimingKey, Timing]:
    """Adds up the measured seconds and the tape's counts in groups.

    Args:
      entries: the tape's entries.
      least_seconds: each entry's time on the roofline.
      branches: the ids of the entries in each branch of each `cond`. Those in which no instruction ran are left out.
      program: the compiled program.
      charges: the entries that each instruction works for, by its name.
      seconds: the time of each instruction, by its name.
    """
    ran = {charge.entry for name in seconds for charge in charges.get(name, ())}
    skipped = {id for branch in branches if ran.isdisjoint(branch) for id in branch}
    sums: dict[TimingKey, Timing] = collections.defaultdict(Timing)
    for entry, least in zip(entries, least_seconds, strict=True):
        if entry.id not in skipped:
            sums[TimingKey(entry.scope, entry.phase, entry.kind, entry.source)] += Timing(
                0.0, least, entry_totals(entry)
            )
    for name, time in seconds.items():
        # XLA joins the collectives of many layers into one, which keeps the label of only one of them.
        if timeline.is_collective(name, program):
            sums[TimingKey(COLLECTIVES, None, "collective", None)] += Timing(time)
        elif not charges.get(name):
            sums[TimingKey(UNPLACED, None, UNPLACED, None)] += Timing(time)
        else:
            for charge in charges[name]:
                entry = entries[charge.entry]
                sums[TimingKey(entry.scope, entry.phase, charge.kind, entry.source)] += Timing(time * charge.share)
    return dict(sums)
