"""What `fit_memory` chose, as a table."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes, format_count
from jaxaccel.memory import shards, work
from jaxaccel.memory.program import Operation, Program
from jaxaccel.memory.search import Plan
from jaxaccel.memory.segment import Segment
from jaxaccel.tape.scopes import layer_of


class ReportRow(NamedTuple):
    """Consecutive operations that a plan treats alike.

    Attributes:
      layers: the first and the last layer among them.
      choice: what the plan does with them, in words.
      kept_bytes: an estimate of what they keep for the backward pass, over all iterations of the loops around them.
      flops: the work that they recompute, likewise.
    """

    layers: str
    choice: str
    kept_bytes: int
    flops: int


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport(Tabular):
    """The plan that `fit_memory` chose for its example. It prints as a table. Bytes are those of one device.

    Attributes:
      max_bytes: the budget.
      peak_bytes: the plan's peak memory, which is XLA's own figure if `is_verified`, and else an estimate.
      temporary_bytes: the part of the peak that is not an argument, a result or a gradient.
      plain_bytes: roughly the peak without any checkpoint.
      forward_flops: the work of the forward pass.
      recomputed_flops: the work that the plan adds to the backward pass, or None if the function keeps its own
        checkpoints.
      rows: the rows of the table.
      unverified: why the plan was not compiled, or an empty string if it was.
    """

    max_bytes: int
    peak_bytes: int
    temporary_bytes: int
    plain_bytes: int
    forward_flops: int
    recomputed_flops: int | None
    rows: tuple[ReportRow, ...]
    unverified: str

    @property
    def is_verified(self) -> bool:
        """Whether the plan was compiled, so that `peak_bytes` is XLA's."""
        return not self.unverified

    def table(self) -> Table:
        """Shows the plan.

        Returns:
          A table with a row for each checkpoint, and for the operations between checkpoints.
        """
        if self.recomputed_flops is None:
            extra = "with the function's own checkpoints"
        elif self.recomputed_flops:
            share = self.recomputed_flops / max(self.forward_flops, 1)
            extra = f"recomputing {format_count(self.recomputed_flops, 'FLOP')}, {share:.1%} of the forward pass"
        else:
            extra = "recomputing nothing"
        fixed = format_bytes(self.peak_bytes - self.temporary_bytes)
        notes = [f"Arguments, results and gradients take {fixed} of the peak."]
        if self.recomputed_flops != 0:
            notes.append(f"Without checkpoints it would be about {format_bytes(self.plain_bytes)}.")
        notes.append("The peak is XLA's own." if self.is_verified else f"The peak is an estimate: {self.unverified}.")
        return Table(
            title=f"{format_bytes(self.peak_bytes)} of {format_bytes(self.max_bytes)} on each device, {extra}",
            columns=("layers", "choice", "kept", "recomputed"),
            rows=[
                (x.layers, x.choice, format_bytes(x.kept_bytes), format_count(x.flops) if x.flops else "")
                for x in self.rows
            ],
            notes=notes,
            numbers=(2, 3),
        )


def make_report(program: Program, plan: Plan, max_bytes: int) -> MemoryReport:
    """Returns the report on a plan for a program."""
    return MemoryReport(
        max_bytes=max_bytes,
        peak_bytes=plan.peak.total,
        temporary_bytes=plan.peak.temporary,
        plain_bytes=plan.plain_bytes,
        forward_flops=work.flops(operation.eqn for operation in program.operations),
        recomputed_flops=None if plan.segments is None else sum(x.flops for x in plan.segments),
        rows=tuple(_report_rows(program, plan.segments or ())),
        unverified=plan.unverified,
    )


def _report_rows(program: Program, plan: Sequence[Segment], repeats: int = 1, indent: str = "") -> Iterator[ReportRow]:
    """Yields the rows of a plan that runs `repeats` times. Those of a body are indented under its operation."""
    start = 0
    for segment in _merge_plain_segments(plan):
        operations = program.operations[start : start + segment.length]
        start += segment.length
        totals = repeats * segment.kept_bytes, repeats * segment.flops
        if segment.body is None:
            yield ReportRow(indent + _layer_range(operations), _describe_choice(segment, operations), *totals)
            continue
        (operation,) = operations
        assert operation.body is not None
        length = getattr(operation.flow, "length", 1)
        heading = f"scan of {length}" if operation.name == "scan" else operation.name
        choice = f"checkpoint every {segment.chunk}, and:" if segment.chunk else "as follows:"
        yield ReportRow(indent + heading, choice, *totals)
        yield from _report_rows(operation.body, segment.body, repeats * (segment.chunk or length), indent + "  ")


def _merge_plain_segments(plan: Sequence[Segment]) -> list[Segment]:
    """Returns the plan with adjacent segments that have no checkpoint and no body merged into one."""
    joined: list[Segment] = []
    for x in plan:
        if joined and all(y.saved is None and y.body is None for y in (joined[-1], x)):
            joined[-1] = Segment(joined[-1].length + x.length, joined[-1].kept_bytes + x.kept_bytes, 0)
        else:
            joined.append(x)
    return joined


def _layer_range(operations: Sequence[Operation]) -> str:
    """Names some operations by the first and the last parameter that they use, or else by their primitives."""
    paths = [x.path for operation in operations for x in operation.inputs if x.path]
    names = list(map(layer_of, paths)) or [operation.name for operation in operations]
    return names[0] if names[0] == names[-1] else f"{names[0]} to {names[-1]}"


def _describe_choice(segment: Segment, operations: Sequence[Operation]) -> str:
    if segment.saved is None:
        return "keep all"
    sizes = {operations[number]: shards.device_bytes(operations[number].outputs[i]) for number, i in segment.saved}
    saved = list(dict.fromkeys(_layer_range([x]) for x in sorted(sizes, key=sizes.__getitem__, reverse=True)))
    listed = ", ".join(saved[:3]) + (f" and {len(saved) - 3} more" if len(saved) > 3 else "")
    checkpoint = f"checkpoint in {segment.slices} slices" if segment.slices > 1 else "checkpoint"
    return f"{checkpoint}, saving {listed}" if saved else checkpoint
