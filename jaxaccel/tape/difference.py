"""`Difference`: what changes from one tape to another."""

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes, format_count
from jaxaccel.tape import views
from jaxaccel.tape.aggregates import Aggregates
from jaxaccel.tape.entries import PHASES, Count, OperationKind, Phase, Totals

_NOTICEABLE_CHANGE = 0.005
"""A relative change up to this size is not shown."""


class Difference(Tabular):
    """The change from one tape to another. `Tape.diff` returns one, and it prints as a table.

    Each count is that of the second tape minus that of the first, and is exact if both of those are.
    """

    def __init__(self, before: Aggregates, after: Aggregates, depth: int | None) -> None:
        self._before = before
        self._after = after
        self._depth = depth

    def flops(self, phase: Phase | None = None, kind: OperationKind | None = None) -> Count:
        """Compares `Tape.flops`.

        Args:
          phase: count only the operations of this phase.
          kind: count only the operations of this kind.

        Returns:
          The FLOPs that the second tape adds, which are negative if it saves work.

        Raises:
          ValueError: if there is no such phase or kind.
        """
        return _change(self._before.total(phase, kind).flops, self._after.total(phase, kind).flops)

    def bytes(self, phase: Phase | None = None, kind: OperationKind | None = None) -> Count:
        """Compares `Tape.bytes`.

        Args:
          phase: count only the operations of this phase.
          kind: count only the operations of this kind.

        Returns:
          The bytes of memory traffic that the second tape adds, which are negative if it saves some.

        Raises:
          ValueError: if there is no such phase or kind.
        """
        return _change(self._before.total(phase, kind).bytes, self._after.total(phase, kind).bytes)

    @property
    def residual_bytes(self) -> Count:
        """The change in `Tape.residual_bytes`, which is negative if the second tape keeps less."""
        return _change(self._before.residual_bytes, self._after.residual_bytes)

    def table(self) -> Table:
        """Shows the two tapes side by side.

        Returns:
          A table with the FLOPs of each phase and of the scopes that change, the bytes moved, and the residuals.
        """
        before = self._before
        after = self._after
        rows = [
            _row(phase, before.total(phase).flops, after.total(phase).flops, "FLOP")
            for phase in PHASES
            if before.total(phase).entries or after.total(phase).entries
        ]
        rows += self._scope_rows()
        rows.append(_row("moved", before.total().bytes, after.total().bytes, "B"))
        rows.append(_row("kept for backward", before.residual_bytes, after.residual_bytes, "B"))
        if before.offloaded_bytes or after.offloaded_bytes:
            rows.append(_row("offloaded", before.offloaded_bytes, after.offloaded_bytes, "B"))
        notes = list(dict.fromkeys(x.shard_note for x in (before, after) if x.shard_note))
        return Table("From one tape to the other", ("", "before", "after", "change"), rows, notes, numbers=(1, 2, 3))

    def _scope_rows(self) -> list[list[str]]:
        """Returns a row for each scope whose FLOPs change by a noticeable share of the first tape's total."""
        depth = self._depth or views.short_depth(key.scope for key in (*self._before.sums, *self._after.sums))
        groups_before = self._before.grouped("scope", depth=depth)
        groups_after = self._after.grouped("scope", depth=depth)
        threshold = _NOTICEABLE_CHANGE * self._before.total().flops
        rows = []
        for scope in groups_before | groups_after:
            before = groups_before.get(scope, Totals()).flops
            after = groups_after.get(scope, Totals()).flops
            if abs(after - before) > threshold:
                rows.append(_row(f"work in {scope or views.NO_SCOPE}", before, after, "FLOP"))
        return rows


def _row(name: str, before: Count, after: Count, unit: str) -> list[str]:
    if not (before.exact and after.exact):
        change = "?"
    elif abs(after - before) <= _NOTICEABLE_CHANGE * before:
        change = ""
    else:
        change = f"{after / before - 1:+.0%}" if before else "new"
    cells = (views.mark_inexact(format_bytes(x) if unit == "B" else format_count(x, unit), x) for x in (before, after))
    return [name, *cells, change]


def _change(before: Count, after: Count) -> Count:
    return Count(after - before, before.exact and after.exact)
