"""The tables of a tape."""

import collections
import linecache
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxaccel.display.table import Table, Tabular, bar
from jaxaccel.display.units import format_bytes, format_count, format_seconds
from jaxaccel.tape.entries import PHASES, Count, Residual, Source, Totals, UpperBound
from jaxaccel.tape.ledger import Ledger, cut
from jaxaccel.tape.passes import XlaCost

_SHORT = 24
_QUOTED = 44
_NOTICEABLE = 0.005
NO_SCOPE = "(no scope)"


def _flops(count: Count, unit: str = "") -> str:
    return marked(format_count(count, unit) if count or unit else "", count)


def _size(count: Count) -> str:
    return marked(format_bytes(count), count)


def marked(text: str, count: Count) -> str:
    if count.exact:
        return text
    if isinstance(count, UpperBound):
        return f"at most {text}"
    return f"{text} + ?" if count else "?"


def short_depth(scopes: Iterable[str]) -> int:
    """The greatest depth that gives few rows, or else the least that gives many, since fewer would hide the layers."""
    parts = [scope.split("/") for scope in set(scopes)]
    depths = range(1, max(map(len, parts), default=1) + 1)
    rows = {depth: len({tuple(p[:depth]) for p in parts}) for depth in depths}
    short = max((depth for depth in depths if rows[depth] <= _SHORT), default=1)
    hidden = {p[short] for p in parts if len(p) > short}
    return short + (sum(name.rpartition("_")[2].isdigit() for name in hidden) > _SHORT / 2)


def summary(ledger: Ledger, by: str, depth: int | None, extras: Sequence[str]) -> Table:
    """Unless a depth is given, the cheapest of too many rows are folded into one."""
    shown_depth = depth or short_depth(key.scope for key in ledger.sums)
    groups, whole = ledger.grouped(by, depth=shown_depth), ledger.total()
    phases = {phase: found for phase in PHASES if (found := ledger.grouped(by, phase, depth=shown_depth))}
    kept = ledger.kept_by_scope(shown_depth) if by == "scope" and ledger.residual_bytes else None
    dearest = sorted(groups, key=lambda name: -groups[name].flops)
    folded = set(dearest[_SHORT:] if depth is None and len(groups) > 2 * _SHORT else ())
    order = sorted(groups, key=lambda name: not name) if by == "scope" else dearest

    def row(label: str, names: Collection[str]) -> list[str]:
        totals, *by_phase = (sum((g[n] for n in names if n in g), Totals()) for g in (groups, *phases.values()))
        cells = [label, *(_flops(t.flops) for t in by_phase), _size(totals.bytes)]
        if kept is not None:
            cells.append(format_bytes(held) if (held := sum(kept[name] for name in names)) else "")
        if not whole.flops:
            return [*cells, "", ""]
        length = totals.flops / groups[dearest[0]].flops if label != "total" and len(names) == 1 else 0
        return [*cells, f"{totals.flops / whole.flops:.1%}", bar(length)]

    rows = [
        row(name or NO_SCOPE, [name])
        for name in order
        if name not in folded and groups[name].bytes + groups[name].unknown
    ]
    rows += [row(f"({len(folded)} cheaper ones)", folded)] if folded else []
    rows.append(row("total", {*groups, *(kept or ())}))
    columns = [by, *phases, "moved", *(() if kept is None else ["kept"]), "FLOPs", ""]
    matmuls = ledger.total(kind="matmul").flops
    share = matmuls / (whole.flops or 1)
    title = f"{_flops(whole.flops, 'FLOP')} in {ledger.entries:,} operations, {share:.1%} of it in matmuls"
    notes = []
    if ledger.residual_bytes:
        arguments = format_bytes(ledger.residual_bytes - sum(ledger.kept.values()))
        notes.append(f"With {arguments} of arguments, the backward pass keeps {_size(ledger.residual_bytes)}.")
    notes += [
        *memory_notes(ledger),
        *extras,
        *few([f"? {cause}" for cause in ledger.unknowns]),
        *few(ledger.branches),
    ]
    return Table(title, columns, rows, notes, numbers=range(1, len(columns) - 1), has_total=True, most_rows=len(rows))


def memory_notes(ledger: Ledger) -> list[str]:
    notes = [f"Offloaded to the host: {_size(ledger.offloaded_bytes)}."] if ledger.offloaded_bytes else []
    return [*notes, ledger.unknown_shards] if ledger.unknown_shards else notes


def few(notes: Sequence[str]) -> list[str]:
    return [*notes[:3], *([f"... and {len(notes) - 3} more like these"] if len(notes) > 3 else [])]


def extras(ledger: Ledger, seconds: Mapping[str, float], xla: Mapping[str, XlaCost], peak: int | None) -> list[str]:
    """Notes for what was measured or compiled."""
    notes = []
    for name, time in seconds.items():
        flops = ledger.total(None if name == "all" else name).flops
        rate = marked(format_count(flops / time, "FLOP/s"), flops)
        notes.append(f"Measured, {name}: {format_seconds(time)}, which is {rate}.")
    for name, cost in xla.items():
        flops_text = "?" if cost.flops is None else format_count(cost.flops, "FLOP")
        moved, held = ("?" if count is None else format_bytes(count) for count in (cost.bytes, cost.peak_bytes))
        notes.append(f"XLA, {name}: {flops_text} with each loop once, {moved} moved, {held} at its peak.")
    return notes + ([] if peak is None else [f"Peak memory: {format_bytes(peak)}."])


def residuals(kept: Sequence[Residual], ledger: Ledger, depth: int | None) -> Table:
    groups = collections.defaultdict(list)
    for residual in (x for x in kept if not x.is_offloaded):
        scope = cut(residual.scope, depth) or NO_SCOPE
        groups[("(arguments)", None) if residual.is_argument else (scope, residual.source)].append(residual.value)
    sizes = {where: sum(value.nbytes for value in values) for where, values in groups.items()}
    rows, most = [], max(sizes.values(), default=0) or 1
    for scope, source in sorted(groups, key=lambda where: -sizes[where]):
        values, size = groups[scope, source], sizes[scope, source]
        largest = max(values, key=lambda value: value.nbytes)
        shown = f"{largest.dtype}{list(largest.shape)}", len(values), format_bytes(size), bar(size / most)
        rows.append([scope, quoted(source) if source else "", *shown])
    title = f"The backward pass keeps {_size(ledger.residual_bytes)}"
    columns = ("scope", "line", "largest", "arrays", "bytes", "")
    return Table(title, columns, rows, memory_notes(ledger), numbers=(3, 4))


def quoted(source: Source) -> str:
    """The line's place and the start of its code. A notebook's cell has a file name that tells nothing."""
    place = f"{os.path.basename(source.file)}:{source.line}" if os.path.exists(source.file) else f"{source.line:<3}"
    code = linecache.getline(source.file, source.line).strip()
    return f"{place}  {code if len(code) <= _QUOTED else code[: _QUOTED - 3] + '...'}".strip()


class Difference(Tabular):
    """The second tape less the first. It prints the totals, and the scopes whose FLOPs change."""

    def __init__(self, before: Ledger, after: Ledger, depth: int | None) -> None:
        self._before, self._after, self._depth = before, after, depth

    def flops(self, phase: str | None = None, kind: str | None = None) -> Count:
        return _less(*(ledger.total(phase, kind).flops for ledger in (self._before, self._after)))

    def bytes(self, phase: str | None = None, kind: str | None = None) -> Count:
        return _less(*(ledger.total(phase, kind).bytes for ledger in (self._before, self._after)))

    @property
    def residual_bytes(self) -> Count:
        return _less(self._before.residual_bytes, self._after.residual_bytes)

    def table(self) -> Table:
        both, noticeable = (self._before, self._after), _NOTICEABLE * self._before.total().flops

        def row(name: str, before: Count, after: Count, unit: str) -> list[str]:
            is_same = abs(after - before) <= _NOTICEABLE * before
            change = "" if is_same else f"{after / before - 1:+.0%}" if before else "new"
            texts = (marked(format_bytes(x) if unit == "B" else format_count(x, unit), x) for x in (before, after))
            return [name, *texts, change if before.exact and after.exact else "?"]

        phases = [phase for phase in PHASES if any(ledger.total(phase).entries for ledger in both)]
        rows = [row(p, self._before.total(p).flops, self._after.total(p).flops, "FLOP") for p in phases]
        depth = self._depth or short_depth(key.scope for ledger in both for key in ledger.sums)
        first, second = (ledger.grouped("scope", depth=depth) for ledger in both)
        for scope in first | second:
            before, after = (groups.get(scope, Totals()).flops for groups in (first, second))
            if abs(after - before) > noticeable:
                rows.append(row(f"work in {scope or NO_SCOPE}", before, after, "FLOP"))
        rows.append(row("moved", self._before.total().bytes, self._after.total().bytes, "B"))
        rows.append(row("kept for backward", self._before.residual_bytes, self._after.residual_bytes, "B"))
        if any(ledger.offloaded_bytes for ledger in both):
            rows.append(row("offloaded", self._before.offloaded_bytes, self._after.offloaded_bytes, "B"))
        notes = list(dict.fromkeys(ledger.unknown_shards for ledger in both if ledger.unknown_shards))
        return Table("From one tape to the other", ("", "before", "after", "change"), rows, notes, numbers=(1, 2, 3))


def _less(before: Count, after: Count) -> Count:
    return Count(after - before, before.exact and after.exact)
