"""`Profile`: the seconds of one call, and the tables of them."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

from jaxaccel.display import plot
from jaxaccel.display.table import Table, Tabular, bar
from jaxaccel.display.units import format_bytes, format_count, format_seconds
from jaxaccel.profiling.timings import COLLECTIVES, UNPLACED, Timing, TimingKey
from jaxaccel.runtime.peak import Peak
from jaxaccel.tape import views
from jaxaccel.tape.aggregates import truncate_scope
from jaxaccel.tape.checks import check_choice, check_depth
from jaxaccel.tape.entries import PHASES, Phase

Grouping = Literal["scope", "kind", "phase", "line"]

_IDLE = "(between operations)"

_NOTICEABLE_SLOWDOWN = 0.1
"""If the profiler makes a call slower by more than this share, the table says so."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """The measured time of one call, by layer. `profile` returns one, and it prints as a table from the slowest layer.

    Attributes:
      seconds: the wall time of one call under the profiler.
      unprofiled_seconds: the wall time of one call without the profiler.
      runs: how many calls were timed each way.
      peak: the FLOP/s and bytes/s of the roofline, for all the devices that ran the call. Unless you passed them, they
        were measured through JAX, and are not the hardware's limits.
    """

    seconds: float
    unprofiled_seconds: float
    runs: int
    peak: Peak
    _sums: Mapping[TimingKey, Timing]

    @property
    def idle_seconds(self) -> float:
        """The part of `seconds` in which no operation ran, as during dispatch. `statistics` holds the rest."""
        return max(self.seconds - sum(timing.seconds for timing in self._sums.values()), 0.0)

    @property
    def unplaced_seconds(self) -> float:
        """The time of the operations that lead back to no entry of the tape."""
        return sum(timing.seconds for key, timing in self._sums.items() if key.scope == UNPLACED)

    def statistics(
        self, by: Grouping = "scope", *, phase: Phase | None = None, depth: int | None = None
    ) -> dict[str, Timing]:
        """Adds up the measured operations in groups.

        Args:
          by: the attribute of `Entry` to group by, or `"line"` for the line of your code.
          phase: count only the operations of this phase.
          depth: how many components of each scope to keep. At 2, `blocks/0/up` counts as `blocks/0`. None keeps all.

        Returns:
          The timing of each group by its name, from the slowest. `"(not placed)"` and `"(collectives)"` may be among
          the names.

        Raises:
          ValueError: if `by` or `phase` is none of its choices, or `depth` is below 1.
        """
        check_choice("by", by, get_args(Grouping))
        check_depth(depth)
        if phase is not None:
            check_choice("phase", phase, PHASES)
        groups: dict[str, Timing] = collections.defaultdict(Timing)
        for key, timing in self._sums.items():
            if phase in (None, key.phase):
                groups[_group_name(key, by, depth)] += timing
        return dict(sorted(groups.items(), key=lambda item: -item[1].seconds))

    def table(self, by: Grouping = "scope", *, depth: int | None = None) -> Table:
        """Shows `statistics`, and the time between operations.

        Args:
          by: what to group by, as for `statistics`.
          depth: how many components of each scope to keep. The default makes a short table, in which the fastest
            rows may be folded into one.

        Returns:
          A table whose rows add up to `seconds`.

        Raises:
          ValueError: if `by` is none of its choices, or `depth` is below 1.
        """
        shown_depth = _shown_depth(depth, self)
        groups = self.statistics(by, depth=shown_depth)
        phases = self._by_phase(by, shown_depth)
        if by == "phase" or len(phases) == 1:
            phases = {}
        slowest = max((timing.seconds for timing in groups.values()), default=0.0) or 1.0

        def row(label: str, names: Collection[str], idle: float = 0.0) -> list[str]:
            timing = sum((groups[name] for name in names), Timing(idle))
            phase_times = [_format_time(_sum_seconds(in_phase, names)) for in_phase in phases.values()]
            time = _format_time(timing.seconds) or "-"
            share = f"{timing.seconds / self.seconds:.1%}"
            length = timing.seconds / slowest if len(names) == 1 and label != "total" else 0
            return [label, *phase_times, time, share, *_count_cells(timing), bar(length)]

        rows = [row(label, names) for label, names in _group_rows(groups, by, fold=depth is None).items()]
        rows += [row(_IDLE, [], self.idle_seconds), row("total", groups, self.idle_seconds)]
        columns = [by, *phases, "time", "share", "FLOPs", "moved", "roofline", ""]
        numbers = range(1, len(columns) - 1)
        return Table(self._title(), columns, rows, self._notes(), numbers, has_total=True, max_rows=len(rows))

    def plot(self, by: Grouping = "scope", *, depth: int | None = None, axes: Any = None) -> Any:
        """Draws the rows of `table` as bars, each with a mark at its time on the roofline.

        Args:
          by: what to group by, as for `statistics`.
          depth: how many components of each scope to keep, as for `table`.
          axes: the matplotlib axes to draw on. By default a new figure is made.

        Returns:
          The matplotlib figure.

        Raises:
          ValueError: if `by` is none of its choices, or `depth` is below 1.
          ModuleNotFoundError: if matplotlib is not installed.
        """
        shown_depth = _shown_depth(depth, self)
        groups = self.statistics(by, depth=shown_depth)
        phases = self._by_phase(by, shown_depth)
        bars = []
        for label, names in _group_rows(groups, by, fold=depth is None).items():
            timing = sum((groups[name] for name in names), Timing())
            by_phase = {phase: _sum_seconds(in_phase, names) for phase, in_phase in phases.items()}
            bars.append(plot.Bar(label, timing.seconds, by_phase, timing.least_seconds if timing.roofline else None))
        return plot.times([*bars, plot.Bar(_IDLE, self.idle_seconds, {}, None)], self._title(), axes)

    def diff(self, after: "Profile", *, by: Grouping = "scope", depth: int | None = None) -> "ProfileDifference":
        """Compares this profile with another, such as that of the accelerated function.

        Args:
          after: the other profile.
          by: what to group by, as for `statistics`.
          depth: how many components of each scope to keep. The default makes a short table.

        Returns:
          The change from this profile to `after`, which prints as a table.

        Raises:
          TypeError: if `after` is not a `Profile`.
          ValueError: if `by` is none of its choices, or `depth` is below 1.
        """
        if not isinstance(after, Profile):
            raise TypeError(f"diff needs another Profile, not a {type(after).__name__}")
        return ProfileDifference(self, after, by, _shown_depth(depth, self, after))

    def _by_phase(self, by: Grouping, depth: int) -> dict[str, dict[str, Timing]]:
        return {phase: found for phase in PHASES if (found := self.statistics(by, phase=phase, depth=depth))}

    def _title(self) -> str:
        placed = max(self.seconds - self.idle_seconds - self.unplaced_seconds, 0.0)
        return f"{format_seconds(self.seconds)} for a call, {placed / self.seconds:.1%} of it placed"

    def _notes(self) -> list[str]:
        flops = format_count(self.peak.flops, "FLOP/s")
        bandwidth = format_count(self.peak.bandwidth, "B/s")
        unprofiled = format_seconds(self.unprofiled_seconds)
        notes = [f"Without the profiler: {unprofiled}. The roofline is {flops} and {bandwidth}."]
        if self.seconds > (1 + _NOTICEABLE_SLOWDOWN) * self.unprofiled_seconds:
            notes.append("The profiled calls were slower: the operations are too small, or the machine is busy.")
        if not any(key.scope for key in self._sums if key.phase):
            notes.append('No layer has a name. Pass the parameters as the first argument, or see table("line").')
        return notes


class ProfileDifference(Tabular):
    """The change from one profile to another. `Profile.diff` returns one, and it prints as a table.

    Attributes:
      seconds: the second wall time minus the first, which is negative if the second call is faster.
      changes: the change in the seconds of each group by its name, from the largest.
    """

    def __init__(self, before: Profile, after: Profile, by: Grouping, depth: int) -> None:
        self._by = by
        self._wall_before = before.seconds
        self._wall_after = after.seconds
        self._before = _seconds_by_group(before, by, depth)
        self._after = _seconds_by_group(after, by, depth)
        names = self._before | self._after
        changes = {name: self._after.get(name, 0.0) - self._before.get(name, 0.0) for name in names}
        self.seconds = after.seconds - before.seconds
        self.changes = dict(sorted(changes.items(), key=lambda item: -abs(item[1])))

    def table(self) -> Table:
        """Shows the two profiles side by side.

        Returns:
          A table with each group's time before and after, from the largest change.
        """

        def row(label: str, before: float, after: float) -> list[str]:
            change = f"{'-' if after < before else '+'}{format_seconds(abs(after - before))}"
            relative = f"{after / before - 1:+.0%}" if before else "new"
            return [label, _format_time(before), _format_time(after), change, relative]

        times = {name: (self._before.get(name, 0.0), self._after.get(name, 0.0)) for name in self.changes}
        rows = [row(_label(name, self._by), *pair) for name, pair in times.items() if any(pair)]
        rows.append(row("total", self._wall_before, self._wall_after))
        columns = self._by, "before", "after", "change", "relative"
        return Table("From one profile to the other", columns, rows, numbers=(1, 2, 3, 4), has_total=True)


def _seconds_by_group(profile: Profile, by: Grouping, depth: int) -> dict[str, float]:
    seconds = {name: timing.seconds for name, timing in profile.statistics(by, depth=depth).items()}
    return seconds | {_IDLE: profile.idle_seconds}


def _sum_seconds(groups: Mapping[str, Timing], names: Collection[str]) -> float:
    return sum(groups[name].seconds for name in names if name in groups)


def _group_name(key: TimingKey, by: str, depth: int | None) -> str:
    if by == "kind":
        return key.kind
    if key.phase is None:
        return key.scope
    if by == "line":
        return views.quote_source(key.source) if key.source else ""
    return key.phase if by == "phase" else truncate_scope(key.scope, depth)


def _label(name: str, by: str) -> str:
    return name or f"(no {by})"


def _shown_depth(depth: int | None, *profiles: Profile) -> int:
    """Returns the user's `depth` once it is checked, or else the one that makes a short table of the profiles."""
    check_depth(depth)
    return depth or views.short_depth(key.scope for profile in profiles for key in profile._sums if key.phase)


def _group_rows(groups: Mapping[str, Timing], by: str, fold: bool) -> dict[str, list[str]]:
    """Returns the names of the groups in each row, by the row's label. Time that belongs to no entry comes last."""
    special = [name for name in (COLLECTIVES, UNPLACED) if name in groups]
    names = [name for name, x in groups.items() if name not in special and (x.seconds or x.flops or x.totals.unknown)]
    count = views.SHORT_TABLE_ROWS if fold and len(names) > 2 * views.SHORT_TABLE_ROWS else len(names)
    rows = {_label(name, by): [name] for name in names[:count]}
    if names[count:]:
        rows[f"({len(names) - count} faster ones)"] = names[count:]
    return rows | {name: [name] for name in special}


def _format_time(seconds: float) -> str:
    return format_seconds(seconds) if seconds else ""


def _count_cells(timing: Timing) -> list[str]:
    """Returns the cells for the FLOPs, the bytes and the share of the roofline."""
    flops = views.mark_inexact(format_count(timing.flops) if timing.flops else "", timing.flops)
    moved = views.mark_inexact(format_bytes(timing.bytes) if timing.bytes else "", timing.bytes)
    if timing.totals.unknown:
        return [flops, moved, "?"]
    return [flops, moved, "" if timing.roofline is None else f"{timing.roofline:.0%}"]
