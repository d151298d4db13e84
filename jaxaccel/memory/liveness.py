"""A model of the buffers of one list of operations: which ones XLA stores, and until when the backward pass holds them.

The backward pass visits the operations in reverse. At each, it holds the residuals of the earlier ones, and a cotangent
for each value that is live there. XLA fuses cheap elementwise operations into their readers, so in place of such a
residual it holds the values that it is made from. A `scan` stacks the residuals just as JAX lists them.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence

from jaxaccel.memory import cuts, shards
from jaxaccel.memory.derivatives import Derivative, Derivatives
from jaxaccel.memory.program import Operation, Program, Value, is_ref
from jaxaccel.tracing import jaxprs

_VIEWS = frozenset({"copy", "name", "pvary", "reshape", "squeeze", "stop_gradient", "transpose"})
_FUSIBLE = jaxprs.ELEMENTWISE | _VIEWS | {"broadcast_in_dim", "concatenate", "iota", "pad", "rev", "slice", "split"}
_PRODUCTS = ("conv_general_dilated", "dot_general")
_NOT_DUPLICATED = frozenset(
    {"cos", "div", "erf", "erfc", "exp", "log", "log1p", "logistic", "pow", "rsqrt", "sin", "tanh"}
)
"""The elementwise primitives whose results XLA would rather store than compute twice."""


@dataclasses.dataclass(eq=False)
class Step:
    """An operation in terms of buffers. A view stands for its underlying buffer, and arguments are left out.

    Attributes:
      operation: the operation.
      derivative: what its derivative needs.
      is_fusible: whether XLA can fuse it into its readers.
      reads: the buffers of its inputs.
      writes: the buffers of its outputs.
      needs: the input buffers that are its residuals, or that its residuals are computed from.
      residuals: the buffers that JAX lists as its residuals.
      extra_bytes: one device's share of the residuals that are not values of the program.
      scratch_bytes: one device's share of what is live inside a call or a loop that runs as it stands.
      holds: the buffers that XLA holds for its residuals, after fusion.
      transient_bytes: the cotangents and other temporary values that are live while it runs.
    """

    operation: Operation
    derivative: Derivative
    is_fusible: bool
    reads: list[Value]
    writes: list[Value]
    needs: list[Value]
    residuals: list[Value]
    extra_bytes: int
    scratch_bytes: int
    holds: list[Value] = dataclasses.field(default_factory=list)
    transient_bytes: int = 0

    @property
    def is_fixed(self) -> bool:
        """Whether it must stay outside every checkpoint."""
        if self.derivative.has_effects:
            return not is_deferred(self.operation)
        return not self.derivative.is_repeatable and self.operation.is_active


def is_deferred(operation: Operation) -> bool:
    """Returns whether it is an effect without a result, such as a print, which can wait until its checkpoint ends."""
    return not operation.outputs and not any(map(is_ref, operation.inputs))


class Liveness:
    """The buffers of a program, and the steps between which each is live.

    Args:
      program: the program.
      derivatives: the cache that all the programs of a function share.
      carry: for the body of a `scan`, the inputs that differ in each iteration and must be stacked to be kept.

    Attributes:
      derivatives: that cache.
      is_loop: whether the program is the body of a `scan`.
      steps: one for each operation.
      size: the bytes of each buffer on one device.
      written_at: the step that writes each buffer, which is -1 for the carry.
      held_until: the last step whose backward pass needs each buffer, if nothing is recomputed.
      cuts: the positions where a checkpoint may start or end, each with the buffers that are live there.
    """

    def __init__(self, program: Program, derivatives: Derivatives, carry: Sequence[Value] | None = None) -> None:
        self.derivatives = derivatives
        self.is_loop = carry is not None
        self.written_at = dict.fromkeys(carry or (), -1)
        self._buffers = {x: x for x in carry or ()}
        self.steps = [self._make_step(number, x, derivatives.of(x)) for number, x in enumerate(program.operations)]
        self.size = {x: shards.device_bytes(x) for x in self.written_at}
        self._last_read = {x: number for number, step in enumerate(self.steps) for x in step.reads}
        if self.is_loop:
            self._last_read |= dict.fromkeys(self.buffers_of(program.outputs), len(self.steps))

        self.cuts = self._find_cuts()
        stored = self._fuse()
        self.held_until = {x: number for number, step in enumerate(self.steps) for x in self.kept_by(step)}
        self.held_until |= dict.fromkeys(self._widely_read_buffers(), len(self.steps))
        self._count_transient_bytes(stored)

    def kept_by(self, step: Step) -> list[Value]:
        """Returns the buffers that last from the forward pass to a step's backward pass, if nothing is recomputed."""
        return step.residuals if self.is_loop else step.holds

    def bytes_of(self, buffers: Iterable[Value]) -> int:
        """Returns the total size of some buffers on one device."""
        return sum(self.size[x] for x in buffers)

    def buffers_of(self, values: Iterable[Value]) -> list[Value]:
        """Returns the distinct buffers behind some values, leaving out arguments and constants."""
        return list(dict.fromkeys(self._buffers[x] for x in values if x in self._buffers))

    def _make_step(self, number: int, operation: Operation, derivative: Derivative) -> Step:
        inputs = operation.inputs
        reads = self.buffers_of(inputs)
        writes = [] if operation.name in _VIEWS else operation.outputs
        self._buffers |= {x: x for x in writes}
        self.written_at |= dict.fromkeys(writes, number)
        if reads and not writes:
            self._buffers |= dict.fromkeys(operation.outputs, reads[0])

        residuals = [inputs[i] for i in derivative.inputs]
        if isinstance(operation.flow, jaxprs.Scan) and operation.is_active:
            constants, _, stacks = jaxprs.cut(inputs, operation.flow.constants, operation.flow.carried)
            residuals += constants + stacks
        elif operation.body and operation.is_active:
            residuals += inputs
        needs = self.buffers_of([*residuals, *(inputs[i] for i in derivative.extra_reads)])
        residuals = self.buffers_of([*residuals, *(operation.outputs[i] for i in derivative.outputs)])
        is_fusible = _is_fusible(operation, derivative)
        extra_bytes = derivative.extra_bytes // _shard_count(operation)
        scratch_bytes = 0 if is_fusible else derivative.scratch_bytes // _shard_count(operation)
        return Step(operation, derivative, is_fusible, reads, writes, needs, residuals, extra_bytes, scratch_bytes)

    def _live_bytes(self, buffers: Collection[Value]) -> list[int]:
        """Returns how many bytes of these buffers are live before each step, and then after the last one."""
        changes = [0] * (len(self.steps) + 2)
        for x in buffers:
            changes[self.written_at[x] + 1] += self.size[x]
            changes[self._last_read.get(x, self.written_at[x]) + 1] -= self.size[x]
        return list(itertools.accumulate(changes))[:-1]

    def _find_cuts(self) -> dict[int, list[Value]]:
        is_expensive = [_is_expensive(step) for step in self.steps]
        is_isolated = [step.is_fixed or bool(step.operation.body) for step in self.steps]
        positions = set(cuts.find(self._live_bytes(self.size), is_expensive, is_isolated))
        live = dict.fromkeys(x for x, number in self.written_at.items() if number < 0)
        found: dict[int, list[Value]] = {}
        for number in sorted(positions):
            start = next(reversed(found), 0)
            live |= dict.fromkeys(x for step in self.steps[start:number] for x in step.writes)
            live = {x: None for x in live if self._last_read.get(x, -1) >= number}
            found[number] = list(live)
        return found

    def _fuse(self) -> set[Value]:
        """Sets each step's `holds`, and returns the buffers that XLA stores."""
        stored = {x for live in self.cuts.values() for x in live}
        for step in self.steps:
            if not step.is_fusible and not step.operation.name.startswith("reduce_"):
                stored.update(step.reads)
            if not step.is_fusible or step.operation.name in _NOT_DUPLICATED:
                stored.update(step.writes)
        sources: dict[Value, list[Value]] = {}

        def held_for(buffers: Iterable[Value]) -> list[Value]:
            return list(dict.fromkeys(source for x in buffers for source in sources.get(x, [x])))

        for step in self.steps:
            inputs = held_for(step.reads)
            for x in step.writes:
                if x not in stored and self.bytes_of(inputs) < 2 * max(self.size[x], self.bytes_of(step.reads) // 2):
                    sources[x] = inputs
            recomputed = step.needs if step.is_fusible and not step.derivative.outputs else []
            step.holds = held_for([*step.residuals, *recomputed])
        return self.size.keys() - sources.keys()

    def _widely_read_buffers(self) -> list[Value]:
        """Returns the buffers that many layers read, such as a mask. They count once, where they are made."""
        readers = collections.defaultdict(list)
        for piece, (start, stop) in enumerate(itertools.pairwise(self.cuts)):
            for x in dict.fromkeys(x for step in self.steps[start:stop] for x in step.reads):
                readers[x].append(piece)
        far_apart = (
            x for x, pieces in readers.items() if len(pieces) > 2 and pieces[-1] - pieces[0] > cuts.MAX_SHORT_SPAN
        )
        return [x for x in far_apart if self.written_at[x] >= 0]

    def _count_transient_bytes(self, stored: Collection[Value]) -> None:
        """Sets each step's `transient_bytes`."""
        transient = {x for x in self.size if x.is_active or x not in self.held_until}
        transient -= {
            x
            for x in transient
            if x not in stored and self.steps[self.written_at[x]].operation.name == "broadcast_in_dim"
        }
        live = self._live_bytes(transient)
        live_if_fused = self._live_bytes(transient.intersection(stored))
        uses = collections.Counter(x for step in self.steps for x in step.operation.inputs)
        for number, step in enumerate(self.steps):
            operation = step.operation
            step.transient_bytes = self.bytes_of(transient.intersection(step.writes))
            if step.is_fusible:
                step.transient_bytes += live_if_fused[number]
                continue
            # The gradient of an argument with several uses is summed from parts of its size.
            summed = [x for x in operation.inputs if x.is_active and x not in self._buffers and uses[x] > 1]
            step.transient_bytes += live[number] + sum(map(shards.device_bytes, summed))
            if operation.name in _PRODUCTS and operation.is_active:
                # For the gradient of the weights, XLA may transpose an operand or the cotangent.
                step.transient_bytes += max(self.size[x] for x in (*step.reads, *step.writes))
            if not operation.body:
                step.transient_bytes += 2 * shards.gathered_bytes(operation)


def _shard_count(operation: Operation) -> int:
    """Returns into how many shards the work is split, judging by the largest value that is not a parameter."""
    values = [x for x in operation.inputs if x.path is None] + operation.outputs
    return shards.shard_count(max(values, key=lambda x: shards.total_bytes(x.aval))) if values else 1


def _is_fusible(operation: Operation, derivative: Derivative) -> bool:
    """Returns whether an operation is elementwise, as a function with a custom rule such as `relu` may be too."""
    if operation.body or derivative.has_effects:
        return False
    eqns = [operation.eqn, *jaxprs.within(operation.eqn)]
    return all(x.primitive.name in _FUSIBLE or isinstance(jaxprs.control_flow(x), jaxprs.Call) for x in eqns)


def _is_expensive(step: Step) -> bool:
    """Returns whether a step does several FLOPs for each element that it reads or writes, as a matmul does."""
    values = (*step.operation.inputs, *step.operation.outputs)
    largest = max((getattr(x.aval, "size", 0) for x in values), default=0)
    return not step.is_fusible and step.derivative.flops >= 2 * largest > 0
