"""The ways to run a range of operations, each with its memory and its extra work."""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Sequence

import jax.numpy as jnp

from jaxaccel.memory.liveness import Liveness, Step
from jaxaccel.memory.program import Value
from jaxaccel.memory.segment import Segment, pareto_optimal, suits_workers
from jaxaccel.memory.slice_costs import in_slices

_MAX_CANDIDATES = 40
"""How many values are tried for saving in one checkpoint."""


class SegmentOptions:
    """Lists the segments for ranges of one program. Ranges with the same dataflow and sizes are worked out only once.

    A buffer that later operations hold counts for the segment that writes it. Any other counts for each checkpoint that
    needs it as an input.
    """

    def __init__(self, liveness: Liveness, workers: int) -> None:
        self._workers = workers
        self._liveness = liveness
        signatures: dict[Hashable, int] = {}
        self._signatures = [
            signatures.setdefault(self._signature(number), len(signatures)) for number in range(len(liveness.steps))
        ]
        self._at_cuts = {x for alive in liveness.cuts.values() for x in alive}
        self._cache: dict[Hashable, tuple[int, list[Segment]]] = {}

    def plain(self, start: int, stop: int) -> Segment:
        """Returns the segment that recomputes nothing."""
        liveness = self._liveness
        steps = liveness.steps[start:stop]
        made = [x for step in steps for x in step.writes if x in liveness.held_until]
        carry = {x for step in steps for x in liveness.kept_by(step) if liveness.written_at[x] < 0}
        extra_bytes = sum(step.extra_bytes for step in steps if liveness.is_loop or not step.is_fusible)
        kept_bytes = liveness.bytes_of([*made, *carry]) + extra_bytes
        return Segment(stop - start, kept_bytes, self._working_bytes(start, stop))

    def checkpoints(self, start: int, stop: int, may_save: bool, may_slice: bool) -> list[Segment]:
        """Returns the Pareto-optimal checkpoints around the steps from `start` up to `stop`.

        Args:
          start: the first step.
          stop: the step after the last.
          may_save: whether their policies may save more than the results that cannot be recomputed.
          may_slice: whether they may run on slices of the batch.
        """
        transient_bytes = self._liveness.steps[start].transient_bytes
        key = tuple(self._signatures[start:stop]), may_save, may_slice
        if key not in self._cache:
            whole = self._checkpoints(start, stop, may_save)
            sliced = in_slices(self._liveness, start, stop, whole) if may_slice and whole else ()
            self._cache[key] = (
                transient_bytes,
                pareto_optimal([*whole, *(x for x in sliced if suits_workers([x], self._workers))]),
            )
        cached_bytes, found = self._cache[key]
        if transient_bytes == cached_bytes:
            return found
        return [dataclasses.replace(x, peak_bytes=x.peak_bytes + transient_bytes - cached_bytes) for x in found]

    def live_out_bytes(self, start: int, stop: int) -> int:
        """Returns the size of the buffers that a range writes and later operations hold."""
        liveness = self._liveness
        return liveness.bytes_of(
            x for x in liveness.cuts[stop] if liveness.written_at[x] >= start and liveness.held_until.get(x, -1) >= stop
        )

    def _signature(self, number: int) -> Hashable:
        """Returns all that the choices for a step depend on. Positions and transient bytes are relative to it."""
        liveness = self._liveness
        step = liveness.steps[number]

        def described(x: Value) -> Hashable:
            made = liveness.written_at[x]
            held = liveness.held_until.get(x)
            if held == len(liveness.steps):
                return liveness.size[x], number == made
            return liveness.size[x], number - made, made < 0, held if held is None else held - number

        change = step.transient_bytes - liveness.steps[number - 1].transient_bytes
        buffers = tuple(tuple(map(described, group)) for group in (step.reads, step.writes, step.needs, step.holds))
        shapes = tuple(getattr(x.aval, "shape", None) for x in step.operation.outputs)
        return step.operation.name, shapes, step.derivative, step.extra_bytes, change, buffers, number in liveness.cuts

    def _working_bytes(self, start: int, stop: int) -> int:
        """Returns the peak of a range's backward pass: its own residuals, with its cotangents and scratch memory."""
        liveness = self._liveness
        seen: set[Value] = set()
        held = 0
        peak = 0
        for step in liveness.steps[start:stop]:
            for x in step.holds:
                if x not in seen and (liveness.written_at[x] >= start or liveness.is_loop):
                    seen.add(x)
                    held += liveness.size[x]
            if not step.is_fusible:
                held += step.extra_bytes
            peak = max(peak, held + step.transient_bytes + step.scratch_bytes)
        return peak

    def _checkpoints(self, start: int, stop: int, may_save: bool) -> list[Segment]:
        """Returns checkpoints that save more and more values, greedily by the FLOPs that each spares per byte."""
        steps = self._liveness.steps[start:stop]
        if any(step.is_fixed for step in steps) or not any(step.operation.is_active for step in steps):
            return []
        working_bytes = self._working_bytes(start, stop)
        saved = [x for step in steps if not step.derivative.is_repeatable for x in step.writes]
        current = self._checkpoint(start, stop, saved, working_bytes)
        found = [current]
        candidates = self._candidates(steps) if may_save else []
        singles = {x: self._checkpoint(start, stop, [*saved, x], working_bytes) for x in candidates}

        def flops_per_byte(x: Value) -> float:
            return (found[0].flops - singles[x].flops) / max(singles[x].kept_bytes - found[0].kept_bytes, 0.5)

        for x in sorted(filter(flops_per_byte, singles), key=flops_per_byte, reverse=True):
            tried = self._checkpoint(start, stop, [*saved, x], working_bytes)
            if tried.flops < current.flops:
                saved.append(x)
                found.append(tried)
                current = tried
        return pareto_optimal([*found, *singles.values()])

    def _candidates(self, steps: Sequence[Step]) -> list[Value]:
        """Returns the values that may be worth saving: results of expensive operations, values at cuts, and masks."""
        flops = {
            x: step.derivative.flops
            for step in steps
            for x in step.writes
            if not step.is_fusible or x in self._at_cuts or _is_mask(x)
        }
        return sorted(flops, key=lambda x: (x not in self._at_cuts, -flops[x]))[:_MAX_CANDIDATES]

    def _checkpoint(self, start: int, stop: int, saving: Collection[Value], working_bytes: int) -> Segment:
        """Returns the checkpoint whose policy saves the values in `saving`.

        As in JAX, the backward pass recomputes the residuals from the saved values and from the inputs.
        """
        liveness = self._liveness
        saving = set(saving)
        needed: set[Value] = set()
        flops = 1  # so that a checkpoint that gains nothing loses to none
        for step in reversed(liveness.steps[start:stop]):
            derivative = step.derivative
            needed.update(step.needs)
            # A rule that uses its operation's own result has that from before it is named, so it cannot be saved.
            if derivative.outputs or not (needed.isdisjoint(step.writes) or saving.issuperset(step.writes)):
                needed.update(step.reads)
                flops += max(derivative.flops, derivative.extra_flops)
            else:
                flops += derivative.extra_flops

        saved = saving & needed
        inputs = [x for x in needed if liveness.written_at[x] < start]
        charged_inputs = [x for x in inputs if liveness.written_at[x] < 0 or liveness.held_until.get(x, -1) < start]
        charged_saved = [x for x in saved if liveness.held_until.get(x, -1) < stop]
        kept_bytes = liveness.bytes_of(itertools.chain(charged_inputs, charged_saved)) + self.live_out_bytes(
            start, stop
        )
        unheld = (x for x in itertools.chain(charged_inputs, charged_saved) if x not in liveness.held_until)
        positions = ((liveness.written_at[x], liveness.steps[liveness.written_at[x]].writes.index(x)) for x in saving)
        saved_outputs = tuple(sorted((number - start, output) for number, output in positions))
        return Segment(stop - start, kept_bytes, working_bytes + liveness.bytes_of(unheld), flops, saved_outputs)


def _is_mask(value: Value) -> bool:
    return bool(getattr(value.aval, "dtype", None) == jnp.bool_)
