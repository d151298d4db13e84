"""The tables of a tape, and the formatting that they share with those of a profile."""

import collections
import linecache
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxaccel.display.table import Table, bar
from jaxaccel.display.units import format_bytes, format_count, format_seconds
from jaxaccel.tape.aggregates import Aggregates, truncate_scope
from jaxaccel.tape.entries import PHASES, Count, Residual, Source, Totals, UpperBound
from jaxaccel.tape.passes import XlaCost

NO_SCOPE = "(no scope)"

SHORT_TABLE_ROWS = 24
"""The most rows of a table that counts as short. One with over twice as many is folded to this length."""

_MAX_QUOTED_CHARACTERS = 44
_MAX_SIMILAR_NOTES = 3


def mark_inexact(text: str, count: Count) -> str:
    """Returns `text`, which shows `count`, with "at most" or "+ ?" if the count is not exact."""
    if count.exact:
        return text
    if isinstance(count, UpperBound):
        return f"at most {text}"
    return f"{text} + ?" if count else "?"


def short_depth(scopes: Iterable[str]) -> int:
    """Returns the greatest depth of scopes that makes a short table, or one more if that hides many numbered layers."""
    paths = [scope.split("/") for scope in set(scopes)]
    depths = range(1, max(map(len, paths), default=1) + 1)
    row_counts = {depth: len({tuple(path[:depth]) for path in paths}) for depth in depths}
    short = max((depth for depth in depths if row_counts[depth] <= SHORT_TABLE_ROWS), default=1)
    hidden = {path[short] for path in paths if len(path) > short}
    hidden_layers = sum(name.rpartition("_")[2].isdigit() for name in hidden)
    return short + 1 if hidden_layers > SHORT_TABLE_ROWS / 2 else short


def cost_table(aggregates: Aggregates, by: str, depth: int | None, extra_notes: Sequence[str]) -> Table:
    """Returns the table of `Tape.table`. Unless a depth is given, the cheapest of too many rows are folded into one."""
    shown_depth = depth or short_depth(key.scope for key in aggregates.sums)
    groups = aggregates.grouped(by, depth=shown_depth)
    total = aggregates.total()
    phases = {phase: found for phase in PHASES if (found := aggregates.grouped(by, phase, depth=shown_depth))}
    kept = aggregates.kept_by_scope(shown_depth) if by == "scope" and aggregates.residual_bytes else None
    by_cost = sorted(groups, key=lambda name: -groups[name].flops)
    folded = set(by_cost[SHORT_TABLE_ROWS:] if depth is None and len(groups) > 2 * SHORT_TABLE_ROWS else ())
    order = sorted(groups, key=lambda name: not name) if by == "scope" else by_cost

    def row(label: str, names: Collection[str]) -> list[str]:
        totals = _sum_groups(groups, names)
        flops_by_phase = [_format_flops(_sum_groups(in_phase, names).flops) for in_phase in phases.values()]
        cells = [label, *flops_by_phase, _format_size(totals.bytes)]
        if kept is not None:
            kept_bytes = sum(kept[name] for name in names)
            cells.append(format_bytes(kept_bytes) if kept_bytes else "")
        if not total.flops:
            return [*cells, "", ""]
        length = totals.flops / groups[by_cost[0]].flops if label != "total" and len(names) == 1 else 0
        return [*cells, f"{totals.flops / total.flops:.1%}", bar(length)]

    shown = [name for name in order if name not in folded and (groups[name].bytes or groups[name].unknown)]
    rows = [row(name or NO_SCOPE, [name]) for name in shown]
    if folded:
        rows.append(row(f"({len(folded)} cheaper ones)", folded))
    rows.append(row("total", {*groups, *(kept or ())}))
    columns = [by, *phases, "moved", *(() if kept is None else ["kept"]), "FLOPs", ""]

    share = aggregates.total(kind="matmul").flops / (total.flops or 1)
    flops = _format_flops(total.flops, "FLOP")
    title = f"{flops} in {aggregates.entry_count:,} operations, {share:.1%} of it in matmuls"
    notes = _cost_notes(aggregates, extra_notes)
    return Table(title, columns, rows, notes, numbers=range(1, len(columns) - 1), has_total=True, max_rows=len(rows))


def residual_table(residuals: Sequence[Residual], aggregates: Aggregates, depth: int | None) -> Table:
    """Returns the table of `Tape.residual_table`."""
    groups = collections.defaultdict(list)
    for residual in residuals:
        if not residual.is_offloaded:
            scope = truncate_scope(residual.scope, depth) or NO_SCOPE
            key = ("(arguments)", None) if residual.is_argument else (scope, residual.source)
            groups[key].append(residual.value)
    sizes = {key: sum(value.nbytes for value in values) for key, values in groups.items()}
    max_size = max(sizes.values(), default=0) or 1

    rows = []
    for scope, source in sorted(groups, key=lambda key: -sizes[key]):
        values = groups[scope, source]
        size = sizes[scope, source]
        line = quote_source(source) if source else ""
        largest = max(values, key=lambda value: value.nbytes)
        largest_type = f"{largest.dtype}{list(largest.shape)}"
        rows.append([scope, line, largest_type, len(values), format_bytes(size), bar(size / max_size)])
    title = f"The backward pass keeps {_format_size(aggregates.residual_bytes)}"
    columns = ("scope", "line", "largest", "arrays", "bytes", "")
    return Table(title, columns, rows, memory_notes(aggregates), numbers=(3, 4))


def memory_notes(aggregates: Aggregates) -> list[str]:
    """Returns the notes on residuals that are offloaded, or whose shards are unknown."""
    notes = []
    if aggregates.offloaded_bytes:
        notes.append(f"Offloaded to the host: {_format_size(aggregates.offloaded_bytes)}.")
    if aggregates.shard_note:
        notes.append(aggregates.shard_note)
    return notes


def measurement_notes(
    aggregates: Aggregates, seconds: Mapping[str, float], xla: Mapping[str, XlaCost], peak_bytes: int | None
) -> list[str]:
    """Returns a note for each figure that has been measured or compiled so far."""
    notes = []
    for name, time in seconds.items():
        flops = aggregates.total(None if name == "all" else name).flops
        rate = mark_inexact(format_count(flops / time, "FLOP/s"), flops)
        notes.append(f"Measured, {name}: {format_seconds(time)}, which is {rate}.")
    for name, cost in xla.items():
        flops_text = "?" if cost.flops is None else format_count(cost.flops, "FLOP")
        moved, held = ("?" if count is None else format_bytes(count) for count in (cost.bytes, cost.peak_bytes))
        notes.append(f"XLA, {name}: {flops_text} with each loop once, {moved} moved, {held} at its peak.")
    if peak_bytes is not None:
        notes.append(f"Peak memory: {format_bytes(peak_bytes)}.")
    return notes


def first_few(notes: Sequence[str]) -> list[str]:
    """Returns the first few of some similar notes, and then a line that counts the rest."""
    if len(notes) <= _MAX_SIMILAR_NOTES:
        return list(notes)
    return [*notes[:_MAX_SIMILAR_NOTES], f"... and {len(notes) - _MAX_SIMILAR_NOTES} more like these"]


def quote_source(source: Source) -> str:
    """Returns a line's file name, its number and the start of its code. A notebook's cell has no useful file name."""
    position = f"{os.path.basename(source.file)}:{source.line}" if os.path.exists(source.file) else f"{source.line:<3}"
    code = linecache.getline(source.file, source.line).strip()
    if len(code) > _MAX_QUOTED_CHARACTERS:
        code = code[: _MAX_QUOTED_CHARACTERS - 3] + "..."
    return f"{position}  {code}".strip()


def _cost_notes(aggregates: Aggregates, extra_notes: Sequence[str]) -> list[str]:
    notes = []
    if aggregates.residual_bytes:
        arguments = format_bytes(aggregates.residual_bytes - sum(aggregates.kept.values()))
        residuals = _format_size(aggregates.residual_bytes)
        notes.append(f"With {arguments} of arguments, the backward pass keeps {residuals}.")
    notes += memory_notes(aggregates)
    notes += extra_notes
    notes += first_few([f"? {cause}" for cause in aggregates.unknown_notes])
    notes += first_few(aggregates.branch_notes)
    return notes


def _sum_groups(groups: Mapping[str, Totals], names: Iterable[str]) -> Totals:
    return sum((groups[name] for name in names if name in groups), Totals())


def _format_flops(count: Count, unit: str = "") -> str:
    return mark_inexact(format_count(count, unit) if count or unit else "", count)


def _format_size(count: Count) -> str:
    return mark_inexact(format_bytes(count), count)
