"""The tables of a tape."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence

from jaxaccel.display.table import Table, Tabular, bar
from jaxaccel.display.units import format_bytes, format_count, format_seconds
from jaxaccel.tape.entries import PHASES, Count, Residual, Totals
from jaxaccel.tape.ledger import Ledger, cut
from jaxaccel.tape.passes import XlaCost

_SHORT = 24
_NO_SCOPE = "(no scope)"


def _flops(count: Count, unit: str = "") -> str:
    return _marked(format_count(count, unit) if count or unit else "", count)


def _marked(text: str, count: Count) -> str:
    return text if count.exact else f"{text} + ?" if count else "?"


def _short_depth(scopes: Iterable[str]) -> int:
    """The greatest depth that gives few rows, or else the least that gives many, since fewer would hide the layers."""
    parts = [scope.split("/") for scope in set(scopes)]
    depths = range(1, max(map(len, parts), default=1) + 1)
    rows = {depth: len({tuple(p[:depth]) for p in parts}) for depth in depths}
    short = max((depth for depth in depths if rows[depth] <= _SHORT), default=1)
    hidden = {p[short] for p in parts if len(p) > short}
    return short + (sum(name.rpartition("_")[2].isdigit() for name in hidden) > _SHORT / 2)


def summary(ledger: Ledger, by: str, depth: int | None, extras: Sequence[str]) -> Table:
    depth = depth or _short_depth(key.scope for key in ledger.sums)
    groups, whole = ledger.grouped(by, depth=depth), ledger.total()
    phases = {phase: found for phase in PHASES if (found := ledger.grouped(by, phase, depth=depth))}
    kept = ledger.kept_by_scope(depth) if by == "scope" and ledger.residual_bytes else None
    names = (
        sorted(groups, key=lambda name: not name)
        if by == "scope"
        else sorted(groups, key=lambda name: -groups[name].flops)
    )
    most = max((totals.flops for totals in groups.values()), default=0)

    def row(name: str, totals: Totals, by_phase: Iterable[Totals], held: int, length: float) -> list[str]:
        cells = [name, *(_flops(t.flops) for t in by_phase), _marked(format_bytes(totals.bytes), totals.bytes)]
        cells += [] if kept is None else [format_bytes(held) if held else ""]
        return [*cells, f"{totals.flops / whole.flops:.0%}" if whole.flops else "", bar(length)]

    rows = [
        row(
            name or _NO_SCOPE,
            groups[name],
            (found.get(name, Totals()) for found in phases.values()),
            kept[name] if kept else 0,
            groups[name].flops / (most or 1),
        )
        for name in names
    ]
    rows.append(row("total", whole, map(ledger.total, phases), sum(ledger.kept.values()), 0))
    columns = [by, *phases, "moved", *(() if kept is None else ["kept"]), "FLOPs", ""]
    matmuls = ledger.total(kind="matmul").flops
    share = matmuls / (whole.flops or 1)
    title = f"{_flops(whole.flops, 'FLOP')} in {ledger.entries:,} operations, {share:.0%} of it in matmuls"
    notes = []
    if ledger.residual_bytes:
        held, given = map(format_bytes, (ledger.residual_bytes, ledger.residual_bytes - sum(ledger.kept.values())))
        notes.append(f"With {given} of arguments, the backward pass keeps {held}.")
    notes += [*extras, *_few([f"? {cause}" for cause in ledger.unknowns]), *_few(ledger.branches)]
    return Table(title, columns, rows, notes, numbers=range(1, len(columns) - 1), has_total=True)


def _few(notes: Sequence[str]) -> list[str]:
    return [*notes[:3], *([f"... and {len(notes) - 3} more like these"] if len(notes) > 3 else [])]


def extras(ledger: Ledger, seconds: Mapping[str, float], xla: Mapping[str, XlaCost], peak: int | None) -> list[str]:
    """Notes for what was measured or compiled."""
    notes = []
    for name, time in seconds.items():
        flops = ledger.total(None if name == "all" else name).flops
        rate = _marked(format_count(flops / time, "FLOP/s"), flops)
        notes.append(f"Measured, {name}: {format_seconds(time)}, which is {rate}.")
    for name, cost in xla.items():
        flops_text = "?" if cost.flops is None else format_count(cost.flops, "FLOP")
        moved, held = ("?" if count is None else format_bytes(count) for count in (cost.bytes, cost.peak_bytes))
        notes.append(f"XLA, {name}: {flops_text} with each loop once, {moved} moved, {held} at its peak.")
    return notes + ([] if peak is None else [f"Peak memory: {format_bytes(peak)}."])


def residuals(kept: Sequence[Residual], depth: int | None) -> Table:
    groups = collections.defaultdict(list)
    for residual in kept:
        source = residual.source and f"{os.path.basename(residual.source.file)}:{residual.source.line}"
        where = ("(arguments)", "") if residual.is_argument else (cut(residual.scope, depth) or _NO_SCOPE, source or "")
        groups[where].append(residual.value)
    sizes = {where: sum(value.nbytes for value in values) for where, values in groups.items()}
    rows = []
    for where in sorted(groups, key=lambda where: -sizes[where]):
        largest = max(groups[where], key=lambda value: value.nbytes)
        shown = f"{largest.dtype}{list(largest.shape)}", len(groups[where]), format_bytes(sizes[where])
        rows.append([*where, *shown, bar(sizes[where] / (max(sizes.values()) or 1))])
    title = f"The backward pass keeps {format_bytes(sum(sizes.values()))}"
    return Table(title, ("scope", "line", "largest", "arrays", "bytes", ""), rows, numbers=(3, 4))


class Difference(Tabular):
    """The second tape less the first. It prints the totals, and the scopes whose FLOPs change."""

    def __init__(self, before: Ledger, after: Ledger, depth: int | None) -> None:
        self._before, self._after, self._depth = before, after, depth

    def flops(self, phase: str | None = None, kind: str | None = None) -> Count:
        return _less(*(ledger.total(phase, kind).flops for ledger in (self._before, self._after)))

    def bytes(self, phase: str | None = None, kind: str | None = None) -> Count:
        return _less(*(ledger.total(phase, kind).bytes for ledger in (self._before, self._after)))

    @property
    def residual_bytes(self) -> int:
        return self._after.residual_bytes - self._before.residual_bytes

    def table(self) -> Table:
        both = self._before, self._after

        def row(name: str, before: Count, after: Count, unit: str) -> list[str]:
            change = "" if before == after else f"{after / before - 1:+.0%}" if before else "new"
            texts = (_marked(format_bytes(x) if unit == "B" else format_count(x, unit), x) for x in (before, after))
            return [name, *texts, change if before.exact and after.exact else "?"]

        phases = [phase for phase in PHASES if any(ledger.total(phase).entries for ledger in both)]
        rows = [row(phase, *(ledger.total(phase).flops for ledger in both), unit="FLOP") for phase in phases]  # type: ignore[misc]
        rows.append(row("moved", self._before.total().bytes, self._after.total().bytes, "B"))
        rows.append(
            row("kept for backward", Count(self._before.residual_bytes), Count(self._after.residual_bytes), "B")
        )
        depth = self._depth or _short_depth(key.scope for ledger in both for key in ledger.sums)
        first, second = (ledger.grouped("scope", depth=depth) for ledger in both)
        for scope in first | second:
            before, after = (groups.get(scope, Totals()).flops for groups in (first, second))
            if abs(after - before) > 0.005 * before:
                rows.append(row(f"  {scope or _NO_SCOPE}", before, after, "FLOP"))
        return Table("From one tape to the other", ("", "before", "after", "change"), rows, numbers=(1, 2, 3))


def _less(before: Count, after: Count) -> Count:
    return Count(after - before, before.exact and after.exact)
