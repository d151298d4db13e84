"""Every entry of a tape, as text, JSON or Graphviz source."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxaccel.display.dot import dot
from jaxaccel.display.terminal import printable
from jaxaccel.display.units import format_count
from jaxaccel.tape.aggregates import Aggregates
from jaxaccel.tape.entries import PHASES, Entry, Residual, Value


def to_text(entries: Sequence[Entry], aggregates: Aggregates) -> str:
    """Returns a line for each entry, and one for the totals."""
    lines = [_text_line(entry) for entry in entries]
    left_out = aggregates.entry_count - len(entries)
    if left_out:
        lines.append(f"... {left_out} more entries")
    total = aggregates.total()
    lines.append(f"total  flops={total.flops!r} bytes={total.bytes!r}")
    return "\n".join(lines) + "\n"


def to_json(
    entries: Sequence[Entry],
    residuals: Sequence[Residual],
    aggregates: Aggregates,
    values: Mapping[str, Sequence[Value]],
    seconds: Mapping[str, float] | None,
) -> str:
    """Returns a JSON object in which unknown costs are null. `values` holds the inputs, outputs and gradients."""
    totals = {phase or "all": aggregates.total(phase) for phase in (*PHASES, None)}
    document = {
        "totals": {
            name: {"entries": x.entries, "flops": x.known_flops, "bytes": x.known_bytes, "exact": not x.unknown}
            for name, x in totals.items()
        },
        "residual_bytes": aggregates.residual_bytes,
        "residual_bytes_exact": aggregates.residual_bytes.exact,
        "offloaded_bytes": aggregates.offloaded_bytes,
        "seconds": None if seconds is None else dict(seconds),
        **{name: _json_data(x) for name, x in values.items()},
        "residuals": _json_data(residuals),
        "entries": _json_data(entries),
    }
    return json.dumps(document)


def to_dot(entries: Sequence[Entry]) -> str:
    """Returns Graphviz source with a node for each entry. The nodes of the backward pass are filled."""
    producers = {value.id: entry.id for entry in entries for value in entry.outputs}
    nodes = ((entry.id, _node_label(entry), entry.phase == "backward") for entry in entries)
    edges = ((producers[value.id], entry.id) for entry in entries for value in entry.inputs if value.id in producers)
    return dot(nodes, dict.fromkeys(edges))


def _or_unknown(count: int | None) -> str:
    return "unknown" if count is None else str(count)


def _text_line(entry: Entry) -> str:
    call = f"{', '.join(map(repr, entry.outputs))} = {entry.primitive}({', '.join(map(repr, entry.inputs))})"
    cost = f"flops={_or_unknown(entry.flops)} bytes={_or_unknown(entry.bytes)}"
    repeats = f"repeats={_or_unknown(entry.repeats)}" if entry.repeats != 1 else ""
    fields = [f"{entry.id} {entry.phase}", call, cost, repeats, entry.scope, str(entry.source or ""), entry.note]
    return printable("  ".join(filter(None, fields)))


def _json_data(item: Any) -> Any:
    """Returns entries and named tuples as dicts, and other sequences as lists, at any depth."""
    if isinstance(item, Entry):
        names = [field.name for field in dataclasses.fields(item)] + ["flops", "bytes"]
        return {name: _json_data(getattr(item, name)) for name in names}
    if hasattr(item, "_asdict"):
        return {name: _json_data(value) for name, value in item._asdict().items()}
    return list(map(_json_data, item)) if isinstance(item, tuple | list) else item


def _node_label(entry: Entry) -> list[str]:
    shapes = " ".join(str(list(value.shape)) for value in entry.outputs[:2])
    lines = [f"{entry.primitive} {shapes}"]
    if entry.scope:
        lines.append(entry.scope)
    if entry.flops is None:
        lines.append("unknown cost")
    elif entry.flops:
        lines.append(format_count(entry.flops, "FLOP"))
    return lines
