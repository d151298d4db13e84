"""`Profile`: the seconds of one call, and the tables of them."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jaxaccel.display import plot
from jaxaccel.display.table import Table, Tabular, bar
from jaxaccel.display.units import format_bytes, format_count, format_seconds
from jaxaccel.profiling.timings import COLLECTIVES, UNPLACED, Key, Timing
from jaxaccel.runtime.peak import Peak
from jaxaccel.tape import views
from jaxaccel.tape.entries import PHASES
from jaxaccel.tape.ledger import check_choice, cut
from jaxaccel.tape.tape import checked_depth

_GROUPS = ("scope", "kind", "phase", "line")
_IDLE = "(between operations)"
_MOST_ROWS = 24
_NOTICEABLE = 0.1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """Made by `profile`. It prints as a table by layer, from the slowest.

    Attributes:
      seconds: the wall time of one call under the profiler.
      unprofiled_seconds: the same without it.
      runs: how many calls were timed each way.
      peak: the FLOP/s and bytes/s of the roofline, for all the devices that ran the call.
    """

    seconds: float
    unprofiled_seconds: float
    runs: int
    peak: Peak
    _sums: Mapping[Key, Timing]

    @property
    def idle_seconds(self) -> float:
        """The part of `seconds` in which no operation ran, as during dispatch. `statistics` holds the rest."""
        return max(self.seconds - sum(timing.seconds for timing in self._sums.values()), 0.0)

    @property
    def unplaced_seconds(self) -> float:
        """The time of the operations that lead back to no entry of the tape."""
        return sum(timing.seconds for key, timing in self._sums.items() if key.scope == UNPLACED)

    def statistics(self, by: str = "scope", *, phase: str | None = None, depth: int | None = None) -> dict[str, Timing]:
        """Adds up the measured operations.

        Args:
          by: "scope", "kind", "phase", or "line" for the line of your code.
          phase: count only "forward", "backward" or "other".
          depth: cuts scopes to their first parts.

        Returns:
          Each group by its name on the tape, from the slowest. "(not placed)" and "(collectives)" may be among them.
        """
        check_choice("by", by, _GROUPS)
        checked_depth(depth)
        if phase is not None:
            check_choice("phase", phase, PHASES)
        groups: dict[str, Timing] = collections.defaultdict(Timing)
        for key, timing in self._sums.items():
            if phase in (None, key.phase):
                groups[_name(key, by, depth)] += timing
        return dict(sorted(groups.items(), key=lambda item: -item[1].seconds))

    def table(self, by: str = "scope", *, depth: int | None = None) -> Table:
        """Shows `statistics`, and the time between operations.

        Args:
          by: as for `statistics`.
          depth: as for `statistics`. By default it is one that gives a short table, and the fastest rows are folded.

        Returns:
          A table whose rows add up to `seconds`.
        """
        shown_depth = checked_depth(depth) or _short_depth(self)
        groups = self.statistics(by, depth=shown_depth)
        phases = self._by_phase(by, shown_depth) if by != "phase" else {}
        phases = phases if len(phases) > 1 else {}
        slowest = max((timing.seconds for timing in groups.values()), default=0.0) or 1.0

        def row(label: str, names: Collection[str], idle: float = 0.0) -> list[str]:
            timing = sum((groups[name] for name in names), Timing(idle))
            parts = (sum(own[name].seconds for name in names if name in own) for own in phases.values())
            times = [*map(_time, parts), _time(timing.seconds) or "-", f"{timing.seconds / self.seconds:.1%}"]
            length = timing.seconds / slowest if len(names) == 1 and label != "total" else 0
            return [label, *times, *_counts(timing), bar(length)]

        rows = [row(label, names) for label, names in _rows(groups, by, fold=depth is None).items()]
        rows += [row(_IDLE, [], self.idle_seconds), row("total", groups, self.idle_seconds)]
        columns = [by, *phases, "time", "share", "FLOPs", "moved", "roofline", ""]
        numbers = range(1, len(columns) - 1)
        return Table(self._title(), columns, rows, self._notes(), numbers, has_total=True, most_rows=len(rows))

    def plot(self, by: str = "scope", *, depth: int | None = None, axes: Any = None) -> Any:
        """Draws the rows of `table` as bars, each with a mark at its time on the roofline. It needs matplotlib.

        Args:
          by: as for `table`.
          depth: as for `table`.
          axes: those to draw on, by default new ones.

        Returns:
          The matplotlib figure.
        """
        shown_depth = checked_depth(depth) or _short_depth(self)
        groups = self.statistics(by, depth=shown_depth)
        phases = self._by_phase(by, shown_depth)
        bars = []
        for label, names in _rows(groups, by, fold=depth is None).items():
            timing = sum((groups[name] for name in names), Timing())
            parts = {phase: sum(own[name].seconds for name in names if name in own) for phase, own in phases.items()}
            bars.append(plot.Bar(label, timing.seconds, parts, timing.least_seconds if timing.roofline else None))
        return plot.times([*bars, plot.Bar(_IDLE, self.idle_seconds, {}, None)], self._title(), axes)

    def diff(self, after: "Profile", *, by: str = "scope", depth: int | None = None) -> "ProfileDifference":
        """Compares it with another profile, such as that of the accelerated function.

        Args:
          after: the other.
          by: as for `statistics`.
          depth: as for `statistics`. By default it is one that gives a short table.

        Returns:
          The change of each row, which prints as a table.
        """
        if not isinstance(after, Profile):
            raise TypeError(f"diff needs another Profile, not a {type(after).__name__}")
        return ProfileDifference(self, after, by, checked_depth(depth) or _short_depth(self, after))

    def _by_phase(self, by: str, depth: int) -> dict[str, dict[str, Timing]]:
        return {phase: found for phase in PHASES if (found := self.statistics(by, phase=phase, depth=depth))}

    def _title(self) -> str:
        placed = max(self.seconds - self.idle_seconds - self.unplaced_seconds, 0.0)
        return f"{format_seconds(self.seconds)} for a call, {placed / self.seconds:.1%} of it placed"

    def _notes(self) -> list[str]:
        rates = format_count(self.peak.flops, "FLOP/s"), format_count(self.peak.bandwidth, "B/s")
        unprofiled = format_seconds(self.unprofiled_seconds)
        notes = [f"Without the profiler: {unprofiled}. The roofline is {rates[0]} and {rates[1]}."]
        if self.seconds > (1 + _NOTICEABLE) * self.unprofiled_seconds:
            notes.append("The profiled calls were slower: the operations are too small, or the machine is busy.")
        if not any(key.scope for key in self._sums if key.phase):
            notes.append('No layer has a name. Pass the parameters as the first argument, or see table("line").')
        return notes


class ProfileDifference(Tabular):
    """The second profile less the first. It prints the rows from the largest change.

    Attributes:
      seconds: the change of the wall time.
      changes: that of each row's seconds, by its name.
    """

    def __init__(self, before: Profile, after: Profile, by: str, depth: int) -> None:
        self._by = by
        self._walls = before.seconds, after.seconds
        self._sides = [
            {name: timing.seconds for name, timing in x.statistics(by, depth=depth).items()} | {_IDLE: x.idle_seconds}
            for x in (before, after)
        ]
        first, second = self._sides
        changes = {name: second.get(name, 0.0) - first.get(name, 0.0) for name in first | second}
        self.seconds = after.seconds - before.seconds
        self.changes = dict(sorted(changes.items(), key=lambda item: -abs(item[1])))

    def table(self) -> Table:
        def row(label: str, before: float, after: float) -> list[str]:
            change = f"{'-' if after < before else '+'}{format_seconds(abs(after - before))}"
            return [label, _time(before), _time(after), change, f"{after / before - 1:+.0%}" if before else "new"]

        times = {name: [side.get(name, 0.0) for side in self._sides] for name in self.changes}
        rows = [row(_label(name, self._by), *pair) for name, pair in times.items() if any(pair)]
        rows.append(row("total", *self._walls))
        columns = self._by, "before", "after", "change", "relative"
        return Table("From one profile to the other", columns, rows, numbers=(1, 2, 3, 4), has_total=True)


def _name(key: Key, by: str, depth: int | None) -> str:
    if by == "kind":
        return key.kind
    if key.phase is None:
        return key.scope
    if by == "line":
        return views.quoted(key.source) if key.source else ""
    return key.phase if by == "phase" else cut(key.scope, depth)


def _label(name: str, by: str) -> str:
    return name or f"(no {by})"


def _short_depth(*profiles: Profile) -> int:
    return views.short_depth(key.scope for profile in profiles for key in profile._sums if key.phase)


def _rows(groups: Mapping[str, Timing], by: str, fold: bool) -> dict[str, list[str]]:
    """Returns the groups that each row holds, by its label. Time that belongs to no entry comes last."""
    apart = [name for name in (COLLECTIVES, UNPLACED) if name in groups]
    names = [name for name, x in groups.items() if name not in apart and (x.seconds or x.flops or x.totals.unknown)]
    count = _MOST_ROWS if fold and len(names) > 2 * _MOST_ROWS else len(names)
    rows = {_label(name, by): [name] for name in names[:count]}
    if names[count:]:
        rows[f"({len(names) - count} faster ones)"] = names[count:]
    return rows | {name: [name] for name in apart}


def _time(seconds: float) -> str:
    return format_seconds(seconds) if seconds else ""


def _counts(timing: Timing) -> list[str]:
    """Returns the cells for the FLOPs, the bytes and the share of the roofline."""
    flops = views.marked(format_count(timing.flops) if timing.flops else "", timing.flops)
    moved = views.marked(format_bytes(timing.bytes) if timing.bytes else "", timing.bytes)
    share = "?" if timing.totals.unknown else "" if timing.roofline is None else f"{timing.roofline:.0%}"
    return [flops, moved, share]
