"""Dividing wall time among instructions that overlap, on several threads or devices."""

import collections
import statistics
from collections.abc import Iterable, Sequence

from jaxaccel.profiling.events import Call, Span
from jaxaccel.profiling.hlo import Program


def typical_call(calls: Sequence[Call], program: Program) -> tuple[float, dict[str, float]]:
    """Returns the seconds of a call, and those of each name in it.

    The wall time, and the time during which anything ran, are means over the faster half of the calls. The latter is
    divided by each name's median, so that an instruction is not blamed for a pause that it met in one call.
    """
    ordered = sorted(calls, key=lambda call: call.end - call.start)
    each = [wall_seconds(call.spans, program) for call in ordered]
    kept = (len(calls) + 1) // 2
    wall = statistics.fmean(call.end - call.start for call in ordered[:kept]) * 1e-9
    busy = statistics.fmean(sum(seconds.values()) for seconds in each[:kept])
    names = dict.fromkeys(name for seconds in each for name in seconds)
    medians = {name: statistics.median_low(seconds.get(name, 0.0) for seconds in each) for name in names}
    total = sum(medians.values())
    return wall, {name: busy * median / total for name, median in medians.items() if median}


def wall_seconds(spans: Iterable[Span], program: Program) -> dict[str, float]:
    """Returns the seconds of each name. They add up to the time during which anything ran.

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
    before = 0.0
    for time, change, name in edges:
        if foremost := next(filter(None, running), None):
            each = (time - before) / foremost.total() * 1e-9
            for other, count in foremost.items():
                seconds[other] += count * each
        before = time
        counts = running[ranks[name]]
        counts[name] += change
        if not counts[name]:
            del counts[name]
    return dict(seconds)


def _rank(name: str, program: Program) -> int:
    instruction = program.instructions.get(name)
    if instruction is None:
        return 0
    if instruction.is_control or instruction.opcode == "call":
        return 2
    return int(is_collective(name, program))


def is_collective(name: str, program: Program) -> bool:
    """Returns whether an instruction is a collective, or wraps one."""
    instruction = program.instructions.get(name)
    return instruction is not None and any(part.is_collective for part in program.parts(instruction))
