"""From a program to its frontier of plans, with the choices for the bodies of `scan` and `shard_map`."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxaccel.memory import cuts, shards
from jaxaccel.memory.derivatives import Derivatives
from jaxaccel.memory.frontier import Choices, Frontier, spread
from jaxaccel.memory.options import Options
from jaxaccel.memory.program import Program
from jaxaccel.memory.segment import Segment, best
from jaxaccel.memory.timeline import Step, Timeline
from jaxaccel.tracing import jaxprs

_BODY_PLANS = 64
"""How many plans of a body are offered to the program around it, for each limit on the body's peak."""

_PEAK_LIMITS = 12
"""How many such limits are tried."""


def plans_for(program: Program, workers: int = 1) -> Frontier:
    """Returns the plans of a program whose values are marked as active and as split. `workers` is as for `replay`."""
    return Frontier(_choices(Timeline(program, Derivatives()), workers))


def _choices(timeline: Timeline, workers: int) -> Choices:
    options = Options(timeline, workers)
    places = list(timeline.cuts)
    narrow = cuts.narrowest(list(map(timeline.bytes_of, timeline.cuts.values())))
    is_narrow = set(narrow)
    choices = []
    for number, ends in enumerate(cuts.spans(places, narrow)):
        start = places[number]
        step = timeline.steps[start]
        if step.operation.body:
            handed_on = options.handed_on_bytes(start, start + 1)
            single = [
                dataclasses.replace(x, kept_bytes=x.kept_bytes + handed_on, peak_bytes=x.peak_bytes + step.busy_bytes)
                for x in _around_body(step, step.operation.body, timeline.derivatives, workers)
            ]
        else:
            single = [options.plain(start, places[number + 1])]
        own = [(number + 1, x) for x in single]
        for end in ends:
            is_near = end - number <= cuts.NEAR
            may_slice = is_near and {number, end} <= is_narrow
            own += [(end, x) for x in options.checkpoints(start, places[end], is_near, may_slice)]
        choices.append(own)
    return choices


def _around_body(step: Step, body: Program, derivatives: Derivatives, workers: int) -> list[Segment]:
    """Returns the ways to run a `scan` or a `shard_map`, with checkpoints inside it."""
    flow = step.operation.flow
    if isinstance(flow, jaxprs.ShardMap):
        frontier = Frontier(_choices(Timeline(body, derivatives), workers))
        plans = {frontier.segments(plan): frontier.bytes[plan] for plan in spread(frontier.bytes, 4 * _BODY_PLANS)}
        return [dataclasses.replace(_repeated(plan, 1), peak_bytes=int(peak)) for plan, peak in plans.items()]

    carry = body.inputs[: flow.carried]
    carry_bytes = sum(map(shards.device_bytes, carry))
    # An iteration copies its slices out of their stacks, and makes their gradients before it copies those in.
    slice_bytes = sum(shards.device_bytes(x) * (1 + x.is_active) for x in body.inputs[flow.carried :])
    loops = []
    for plan in _loop_plans(_choices(Timeline(body, derivatives, carry), workers)):
        loop = _repeated(plan, flow.length)
        working_bytes = max((x.peak_bytes for x in plan), default=0) + slice_bytes + carry_bytes
        loops.append(dataclasses.replace(loop, peak_bytes=loop.kept_bytes + working_bytes))
    loops = best(loops)
    derivative = step.derivative
    if derivative.has_effects or not derivative.is_repeatable or not step.operation.is_active:
        return loops
    return best([*loops, *(x for loop in loops for x in _in_chunks(loop, step, carry_bytes, slice_bytes))])


def _loop_plans(choices: Choices) -> Iterator[tuple[Segment, ...]]:
    """Yields plans for a loop's body. All that it keeps stays until the loop ends, so only the largest peak counts."""
    lowest = {len(choices): 0}
    for start in reversed(range(len(choices))):
        lowest[start] = min(max(x.peak_bytes, lowest[end]) for end, x in choices[start])
    peaks = np.unique([lowest[0], *(x.peak_bytes for own in choices for _, x in own if x.peak_bytes > lowest[0])])
    for limit in peaks[spread(peaks, _PEAK_LIMITS)]:
        frontier = Frontier([[(end, x) for end, x in own if x.peak_bytes <= limit] for own in choices], False)
        yield from map(frontier.segments, spread(frontier.bytes, _BODY_PLANS))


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
