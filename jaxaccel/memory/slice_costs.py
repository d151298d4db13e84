"""The memory and the cost of running a checkpoint in slices."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxaccel.memory import shards, slicing
from jaxaccel.memory.liveness import Liveness
from jaxaccel.memory.segment import Segment

_COUNTS = (2, 4, 8, 16)
"""The numbers of slices that are tried, or the next ones up that divide the axis."""

_FLOPS_PER_BYTE = 2
"""Each slice reads the weights again and adds to their gradients. That is charged as this much arithmetic."""

_FLOPS_PER_SLICE = 500_000
"""The charge for one iteration of the loop over slices, in both passes. It keeps small checkpoints whole."""


def in_slices(liveness: Liveness, start: int, stop: int, checkpoints: Sequence[Segment]) -> Iterator[Segment]:
    """Yields the `checkpoints` of a range in slices of its first axis, and of its second if the first is short."""
    operations = [step.operation for step in liveness.steps[start:stop]]
    for axis in (0, 1):
        if sliced := slicing.find(operations, axis):
            yield from _sliced_segments(liveness, start, stop, checkpoints, sliced, axis)
            if sliced.length >= _COUNTS[1]:
                return


def _sliced_segments(
    liveness: Liveness, start: int, stop: int, checkpoints: Sequence[Segment], sliced: slicing.Slicing, axis: int
) -> Iterator[Segment]:
    """Yields each checkpoint for each number of slices, unless under half of the range's work can be sliced."""
    steps = {step.operation: step for step in liveness.steps[start:stop]}
    inside = {operation for operation, _ in sliced.inside}
    sliced_flops = sum(steps[operation].derivative.flops for operation in inside)
    if 2 * sliced_flops < sum(step.derivative.flops for step in steps.values()):
        return

    # What runs whole is outside the checkpoint, so all that it passes in or needs for its own derivative is kept.
    outside = [steps[operation] for operation in (*sliced.before, *sliced.after) if operation not in inside]
    unsliced = set(liveness.buffers_of(x for x, _ in sliced.inputs))
    unsliced.update(x for step in outside for x in liveness.kept_by(step))
    unsliced_bytes = liveness.bytes_of(x for x in unsliced if liveness.written_at[x] >= start)
    unsliced_bytes += sum(step.extra_bytes for step in outside)
    outside_peaks = [
        step.transient_bytes + step.scratch_bytes
        for step in outside
        if step.operation in sliced.after or not step.is_fusible
    ]

    # The cotangents at both ends and the gradients of the weights are whole, whatever the number of slices.
    at_ends = [*liveness.cuts[start], *liveness.cuts[stop]]
    weights = [x for x, input_axis in sliced.inputs if input_axis is None]
    widened = [x for x in weights if slicing.accumulates_in_float32(x, None)]
    transient_bytes = liveness.bytes_of(x for x in at_ends if x.is_active)
    transient_bytes += 2 * sum(shards.device_bytes(x) for x in weights if x.is_active)
    transient_bytes += sum(shards.device_bytes(x) * (4 // x.aval.dtype.itemsize - 1) for x in widened)
    flops_per_slice = _FLOPS_PER_BYTE * sum(map(shards.device_bytes, weights)) + _FLOPS_PER_SLICE

    divisors = [number for number in range(2, 2 * _COUNTS[-1]) if sliced.length % number == 0]
    counts = {next((number for number in divisors if number >= wanted), 0) for wanted in _COUNTS} - {0}
    for count in sorted(counts):
        for checkpoint in checkpoints:
            kept_bytes = checkpoint.kept_bytes + unsliced_bytes
            working_bytes = max([transient_bytes + checkpoint.peak_bytes // count, *outside_peaks])
            yield dataclasses.replace(
                checkpoint,
                kept_bytes=kept_bytes,
                peak_bytes=working_bytes if liveness.is_loop else kept_bytes + working_bytes,
                slices=count,
                axis=axis,
                max_slices=sliced.length,
                overhead=count * flops_per_slice,
            )
