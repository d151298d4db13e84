"""The ways to run a stretch of operations, each with its memory and its extra work."""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Sequence

import jax.numpy as jnp

from jaxaccel.memory.program import Value
from jaxaccel.memory.segment import Segment, best, can_be_shared
from jaxaccel.memory.slice_costs import in_slices
from jaxaccel.memory.timeline import Step, Timeline

_MOST_CANDIDATES = 40
"""How many values are tried for saving in one checkpoint."""


class Options:
    """The choices for the stretches of one timeline. Stretches with the same dataflow and sizes are worked out once.

    A buffer that later operations hold counts for the segment that makes it. Any other counts for each checkpoint that
    needs it to start from.
    """

    def __init__(self, timeline: Timeline, workers: int) -> None:
        self._workers = workers
        self._timeline = timeline
        kinds: dict[Hashable, int] = {}
        self._kinds = [kinds.setdefault(self._kind(number), len(kinds)) for number in range(len(timeline.steps))]
        self._at_cuts = {x for alive in timeline.cuts.values() for x in alive}
        self._known: dict[Hashable, tuple[int, list[Segment]]] = {}

    def plain(self, start: int, stop: int) -> Segment:
        """Returns the segment that recomputes nothing."""
        timeline = self._timeline
        steps = timeline.steps[start:stop]
        made = [x for step in steps for x in step.writes if x in timeline.last_holder]
        carry = {x for step in steps for x in timeline.kept_by(step) if timeline.made_at[x] < 0}
        extra_bytes = sum(step.extra_bytes for step in steps if timeline.is_loop or not step.is_fusible)
        kept_bytes = timeline.bytes_of([*made, *carry]) + extra_bytes
        return Segment(stop - start, kept_bytes, self._working_bytes(start, stop))

    def checkpoints(self, start: int, stop: int, may_save: bool, may_slice: bool) -> list[Segment]:
        """Returns the best checkpoints around a stretch. Without `may_save`, they save only what they must."""
        busy_bytes = self._timeline.steps[start].busy_bytes
        key = tuple(self._kinds[start:stop]), may_save, may_slice
        if key not in self._known:
            whole = self._checkpoints(start, stop, may_save)
            sliced = in_slices(self._timeline, start, stop, whole) if may_slice and whole else ()
            self._known[key] = busy_bytes, best([*whole, *(x for x in sliced if can_be_shared([x], self._workers))])
        known_bytes, found = self._known[key]
        if busy_bytes == known_bytes:
            return found
        return [dataclasses.replace(x, peak_bytes=x.peak_bytes + busy_bytes - known_bytes) for x in found]

    def handed_on_bytes(self, start: int, stop: int) -> int:
        """Returns the size of what a stretch makes and later operations hold."""
        timeline = self._timeline
        return timeline.bytes_of(
            x for x in timeline.cuts[stop] if timeline.made_at[x] >= start and timeline.last_holder.get(x, -1) >= stop
        )

    def _kind(self, number: int) -> Hashable:
        """Returns all that the choices depend on, with places and busy bytes relative to the step's own."""
        timeline = self._timeline
        step = timeline.steps[number]

        def described(x: Value) -> Hashable:
            made = timeline.made_at[x]
            held = timeline.last_holder.get(x)
            if held == len(timeline.steps):
                return timeline.size[x], number == made
            return timeline.size[x], number - made, made < 0, held if held is None else held - number

        change = step.busy_bytes - timeline.steps[number - 1].busy_bytes
        buffers = tuple(tuple(map(described, part)) for part in (step.reads, step.writes, step.needs, step.holds))
        shapes = tuple(getattr(x.aval, "shape", None) for x in step.operation.outputs)
        return step.operation.name, shapes, step.derivative, step.extra_bytes, change, buffers, number in timeline.cuts

    def _working_bytes(self, start: int, stop: int) -> int:
        """Returns the most that the backward pass holds of the stretch's own residuals, with its cotangents."""
        timeline = self._timeline
        seen: set[Value] = set()
        held = 0
        most = 0
        for step in timeline.steps[start:stop]:
            for x in step.holds:
                if x not in seen and (timeline.made_at[x] >= start or timeline.is_loop):
                    seen.add(x)
                    held += timeline.size[x]
            held += 0 if step.is_fusible else step.extra_bytes
            most = max(most, held + step.busy_bytes + step.scratch_bytes)
        return most

    def _checkpoints(self, start: int, stop: int, may_save: bool) -> list[Segment]:
        """Saves values in the order of the work that each spares for its bytes."""
        steps = self._timeline.steps[start:stop]
        if any(step.is_fixed for step in steps) or not any(step.operation.is_active for step in steps):
            return []
        working_bytes = self._working_bytes(start, stop)
        saved = [x for step in steps if not step.derivative.is_repeatable for x in step.writes]
        current = self._checkpoint(start, stop, saved, working_bytes)
        found = [current]
        candidates = self._candidates(steps) if may_save else []
        singles = {x: self._checkpoint(start, stop, [*saved, x], working_bytes) for x in candidates}

        def worth(x: Value) -> float:
            return (found[0].flops - singles[x].flops) / max(singles[x].kept_bytes - found[0].kept_bytes, 0.5)

        for x in sorted(filter(worth, singles), key=worth, reverse=True):
            tried = self._checkpoint(start, stop, [*saved, x], working_bytes)
            if tried.flops < current.flops:
                saved.append(x)
                found.append(current := tried)
        return best([*found, *singles.values()])

    def _candidates(self, steps: Sequence[Step]) -> list[Value]:
        """Returns the results of expensive operations, the values at cuts, and masks."""
        flops = {
            x: step.derivative.flops
            for step in steps
            for x in step.writes
            if not step.is_fusible or x in self._at_cuts or _is_mask(x)
        }
        return sorted(flops, key=lambda x: (x not in self._at_cuts, -flops[x]))[:_MOST_CANDIDATES]

    def _checkpoint(self, start: int, stop: int, saving: Collection[Value], working_bytes: int) -> Segment:
        """Follows JAX: from the residuals, the backward pass recomputes back to saved values and to the inputs."""
        timeline = self._timeline
        saving = set(saving)
        needed: set[Value] = set()
        flops = 1  # so that a checkpoint that gains nothing loses to none
        for step in reversed(timeline.steps[start:stop]):
            derivative = step.derivative
            needed.update(step.needs)
            # A rule that uses its operation's own result has that from before it is named, so it cannot be saved.
            if derivative.outputs or not (needed.isdisjoint(step.writes) or saving.issuperset(step.writes)):
                needed.update(step.reads)
                flops += max(derivative.flops, derivative.extra_flops)
            else:
                flops += derivative.extra_flops

        saved = saving & needed
        inputs = [x for x in needed if timeline.made_at[x] < start]
        own_inputs = [x for x in inputs if timeline.made_at[x] < 0 or timeline.last_holder.get(x, -1) < start]
        own_saved = [x for x in saved if timeline.last_holder.get(x, -1) < stop]
        kept_bytes = timeline.bytes_of(itertools.chain(own_inputs, own_saved)) + self.handed_on_bytes(start, stop)
        unheld = (x for x in itertools.chain(own_inputs, own_saved) if x not in timeline.last_holder)
        places = ((timeline.made_at[x], timeline.steps[timeline.made_at[x]].writes.index(x)) for x in saving)
        names = tuple(sorted((number - start, output) for number, output in places))
        return Segment(stop - start, kept_bytes, working_bytes + timeline.bytes_of(unheld), flops, names)


def _is_mask(value: Value) -> bool:
    return bool(getattr(value.aval, "dtype", None) == jnp.bool_)
