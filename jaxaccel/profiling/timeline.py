"""Dividing wall time among instructions that overlap, on several threads or devices."""

import collections
import statistics
from collections.abc import Iterable, Sequence

from jaxaccel.profiling.events import Call, Span
from jaxaccel.profiling.hlo import HloProgram


def typical_call(calls: Sequence[Call], program: HloProgram) -> tuple[float, dict[str, float]]:
    """Returns the wall time of a typical call, and the seconds of each instruction in it.

    The wall time, and the time during which anything ran, are means over the faster half of the calls. The latter is
    shared out in proportion to each instruction's median, so that none is blamed for a pause in one call.
    """
    ordered = sorted(calls, key=lambda call: call.end - call.start)
    per_call = [wall_seconds(call.spans, program) for call in ordered]
    faster_half = (len(calls) + 1) // 2
    wall = statistics.fmean(call.end - call.start for call in ordered[:faster_half]) * 1e-9
    busy = statistics.fmean(sum(seconds.values()) for seconds in per_call[:faster_half])
    names = dict.fromkeys(name for seconds in per_call for name in seconds)
    medians = {name: statistics.median_low(seconds.get(name, 0.0) for seconds in per_call) for name in names}
    total = sum(medians.values())
    return wall, {name: busy * median / total for name, median in medians.items() if median}


def wall_seconds(spans: Iterable[Span], program: HloProgram) -> dict[str, float]:
    """Returns the seconds of each instruction, by name. They add up to the time during which anything ran.

    Instructions that run at once share that time equally. A collective gets only the time in which nothing is
    computed, since it may be waiting for another device, and a loop only the time between the instructions of its body.
    """
    edges = []
    for span in spans:
        if span.end > span.start:
            edges += [(span.start, 1, span.name), (span.end, -1, span.name)]
    edges.sort()
    ranks = {name: _rank(name, program) for _, _, name in edges}
    running: list[collections.Counter[str]] = [collections.Counter() for _ in range(3)]
    seconds: dict[str, float] = collections.defaultdict(float)
    previous_time = 0.0
    for time, change, name in edges:
        if charged := next(filter(None, running), None):
            share = (time - previous_time) / charged.total() * 1e-9
            for other, count in charged.items():
                seconds[other] += count * share
        previous_time = time
        counts = running[ranks[name]]
        counts[name] += change
        if not counts[name]:
            del counts[name]
    return dict(seconds)


def _rank(name: str, program: HloProgram) -> int:
    """Returns 0 for computation, 1 for a collective, and 2 for a loop or a call. The lowest running rank is charged."""
    instruction = program.instructions.get(name)
    if instruction is not None and (instruction.is_control_flow or instruction.opcode == "call"):
        return 2
    return 1 if is_collective(name, program) else 0


def is_collective(name: str, program: HloProgram) -> bool:
    """Returns whether an instruction is a collective, or wraps one."""
    instruction = program.instructions.get(name)
    return instruction is not None and any(inner.is_collective for inner in program.fused_instructions(instruction))
