"""From a program to its frontier of plans, with the choices for the bodies of `scan` and `shard_map`."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxaccel.memory import cuts, shards
from jaxaccel.memory.derivatives import Derivatives
from jaxaccel.memory.frontier import Choices, Frontier, log_spaced
from jaxaccel.memory.liveness import Liveness, Step
from jaxaccel.memory.options import SegmentOptions
from jaxaccel.memory.program import Program
from jaxaccel.memory.segment import Segment, pareto_optimal
from jaxaccel.tracing import jaxprs

_BODY_PLANS = 64
"""How many plans of a body are offered to the program around it, for each limit on the body's peak."""

_PEAK_LIMITS = 12
"""How many such limits are tried."""


def plans_for(program: Program, workers: int = 1) -> Frontier:
    """Returns the plans of a program whose values are marked as active and split. `workers` is as for `replay.run`."""
    return Frontier(_choices(Liveness(program, Derivatives()), workers))


def _choices(liveness: Liveness, workers: int) -> Choices:
    """Returns the segments that may start at each cut of a program."""
    options = SegmentOptions(liveness, workers)
    positions = list(liveness.cuts)
    narrow = cuts.bottlenecks(list(map(liveness.bytes_of, liveness.cuts.values())))
    is_narrow = set(narrow)
    choices = []
    for number, ends in enumerate(cuts.spans(positions, narrow)):
        start = positions[number]
        step = liveness.steps[start]
        if step.operation.body:
            live_out = options.live_out_bytes(start, start + 1)
            without_checkpoint = [
                dataclasses.replace(
                    x, kept_bytes=x.kept_bytes + live_out, peak_bytes=x.peak_bytes + step.transient_bytes
                )
                for x in _body_segments(step, step.operation.body, liveness.derivatives, workers)
            ]
        else:
            without_checkpoint = [options.plain(start, positions[number + 1])]
        at_cut = [(number + 1, x) for x in without_checkpoint]
        for end in ends:
            is_short = end - number <= cuts.MAX_SHORT_SPAN
            may_slice = is_short and {number, end} <= is_narrow
            at_cut += [(end, x) for x in options.checkpoints(start, positions[end], is_short, may_slice)]
        choices.append(at_cut)
    return choices


def _body_segments(step: Step, body: Program, derivatives: Derivatives, workers: int) -> list[Segment]:
    """Returns the ways to run a `scan` or a `shard_map`, with checkpoints inside it."""
    flow = step.operation.flow
    if isinstance(flow, jaxprs.ShardMap):
        frontier = Frontier(_choices(Liveness(body, derivatives), workers))
        plans = {frontier.segments(plan): frontier.bytes[plan] for plan in log_spaced(frontier.bytes, 4 * _BODY_PLANS)}
        return [dataclasses.replace(_repeated(plan, 1), peak_bytes=int(peak)) for plan, peak in plans.items()]

    carry = body.inputs[: flow.carried]
    carry_bytes = sum(map(shards.device_bytes, carry))
    # An iteration copies its slices out of their stacks, and makes their gradients before it copies those in.
    slice_bytes = sum(shards.device_bytes(x) * (2 if x.is_active else 1) for x in body.inputs[flow.carried :])
    loops = []
    for plan in _loop_plans(_choices(Liveness(body, derivatives, carry), workers)):
        loop = _repeated(plan, flow.length)
        working_bytes = max((x.peak_bytes for x in plan), default=0) + slice_bytes + carry_bytes
        loops.append(dataclasses.replace(loop, peak_bytes=loop.kept_bytes + working_bytes))
    loops = pareto_optimal(loops)
    derivative = step.derivative
    if derivative.has_effects or not derivative.is_repeatable or not step.operation.is_active:
        return loops
    return pareto_optimal([*loops, *(x for loop in loops for x in _in_chunks(loop, step, carry_bytes, slice_bytes))])


def _loop_plans(choices: Choices) -> Iterator[tuple[Segment, ...]]:
    """Yields plans for a loop's body. All that it keeps stays until the loop ends, so only the largest peak counts."""
    lowest = {len(choices): 0}
    for start in reversed(range(len(choices))):
        lowest[start] = min(max(x.peak_bytes, lowest[end]) for end, x in choices[start])
    peaks = np.unique([lowest[0], *(x.peak_bytes for at_cut in choices for _, x in at_cut if x.peak_bytes > lowest[0])])
    for limit in peaks[log_spaced(peaks, _PEAK_LIMITS)]:
        allowed = [[(end, x) for end, x in at_cut if x.peak_bytes <= limit] for at_cut in choices]
        frontier = Frontier(allowed, with_peaks=False)
        yield from map(frontier.segments, log_spaced(frontier.bytes, _BODY_PLANS))


def _in_chunks(loop: Segment, step: Step, carry_bytes: int, slice_bytes: int) -> Iterator[Segment]:
    """Yields a loop as a loop over checkpointed chunks, which keeps only the carry between them.

    Memory then grows with the square root of the length, for one more forward pass.
    """
    length = step.operation.flow.length
    iteration_bytes = loop.kept_bytes // length + slice_bytes
    ideal = math.sqrt(length * carry_bytes / max(iteration_bytes, 1))
    divisors = [size for size in range(2, min(length // 2, int(4 * ideal) + 2) + 1) if length % size == 0]
    sizes = {*sorted(divisors, key=lambda size: abs(size - ideal))[:2], max(2, round(ideal))}
    for size in sorted(size for size in sizes if 2 * size <= length):
        chunks, rest = divmod(length, size)
        # With iterations left over, the stacks are cut in two, which copies them.
        kept_bytes = chunks * carry_bytes + (rest * iteration_bytes + length * slice_bytes if rest else 0)
        peak_bytes = kept_bytes + size * iteration_bytes + loop.peak_bytes - loop.kept_bytes
        flops = loop.flops + step.derivative.flops
        yield dataclasses.replace(loop, kept_bytes=kept_bytes, peak_bytes=peak_bytes, flops=flops, chunk=size)


def _repeated(plan: tuple[Segment, ...], times: int) -> Segment:
    """Returns the segment of an operation that runs its body by a plan, without its peak."""
    return Segment(
        length=1,
        kept_bytes=times * sum(x.kept_bytes for x in plan),
        peak_bytes=0,
        flops=times * sum(x.flops for x in plan),
        overhead=times * sum(x.overhead for x in plan),
        body=plan,
    )
