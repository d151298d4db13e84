"""The memory and the cost of running a checkpoint in slices."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxaccel.memory import shards, slicing
from jaxaccel.memory.segment import Segment
from jaxaccel.memory.timeline import Timeline

_COUNTS = (2, 4, 8, 16)
"""The numbers of slices that are tried, or the next ones up that divide the axis."""

_FLOPS_PER_BYTE = 2
"""Each slice reads the weights again and adds to their gradients. That is charged as this much arithmetic."""

_FLOPS_PER_SLICE = 500_000
"""The same for one turn of the loop in each pass, which keeps small checkpoints whole."""


def in_slices(timeline: Timeline, start: int, stop: int, checkpoints: Sequence[Segment]) -> Iterator[Segment]:
    """Yields the checkpoints of a stretch in slices of its first axis, or of its second if the first is short."""
    operations = [step.operation for step in timeline.steps[start:stop]]
    for axis in (0, 1):
        if found := slicing.find(operations, axis):
            yield from _sliced(timeline, start, stop, checkpoints, found, axis)
            if found.length >= _COUNTS[1]:
                return


def _sliced(
    timeline: Timeline, start: int, stop: int, checkpoints: Sequence[Segment], found: slicing.Slicing, axis: int
) -> Iterator[Segment]:
    steps = {step.operation: step for step in timeline.steps[start:stop]}
    inside = {operation for operation, _ in found.inside}
    if 2 * sum(steps[operation].derivative.flops for operation in inside) < sum(
        x.derivative.flops for x in steps.values()
    ):
        return
    # What runs whole is outside the checkpoint, so all that it hands in or needs for its own derivative is kept.
    outside = [steps[operation] for operation in (*found.before, *found.after) if operation not in inside]
    whole = {*timeline.buffers_of(x for x, _ in found.inputs), *(x for step in outside for x in timeline.kept_by(step))}
    whole_bytes = timeline.bytes_of(x for x in whole if timeline.made_at[x] >= start)
    whole_bytes += sum(step.extra_bytes for step in outside)
    passing = [*timeline.cuts[start], *timeline.cuts[stop]]
    weights = [x for x, at in found.inputs if at is None]
    weight_bytes = sum(map(shards.device_bytes, weights))
    busy_bytes = timeline.bytes_of(x for x in passing if x.is_active)
    busy_bytes += 2 * sum(shards.device_bytes(x) for x in weights if x.is_active)
    widened = [x for x in weights if slicing.is_widened(x, None)]
    busy_bytes += sum(shards.device_bytes(x) * (4 // x.aval.dtype.itemsize - 1) for x in widened)
    stored = [
        step.busy_bytes + step.scratch_bytes for step in outside if step.operation in found.after or not step.is_fusible
    ]
    divisors = [number for number in range(2, 2 * _COUNTS[-1]) if found.length % number == 0]
    counts = {next((number for number in divisors if number >= wanted), 0) for wanted in _COUNTS} - {0}
    for count in sorted(counts):
        for x in checkpoints:
            kept_bytes = x.kept_bytes + whole_bytes
            yield dataclasses.replace(
                x,
                kept_bytes=kept_bytes,
                peak_bytes=(0 if timeline.is_loop else kept_bytes) + max([busy_bytes + x.peak_bytes // count, *stored]),
                slices=count,
                axis=axis,
                most_slices=found.length,
                overhead=count * (_FLOPS_PER_BYTE * weight_bytes + _FLOPS_PER_SLICE),
            )
