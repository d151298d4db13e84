"""Walking jaxprs, and writing an entry for each operation."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaccel.tape import convolutions, costs
from jaxaccel.tape.convolutions import ConvolutionCounter
from jaxaccel.tape.entries import Entry, Phase, Totals, Value, sum_entries
from jaxaccel.tape.labels import EquationPath
from jaxaccel.tape.locations import Location, LocationReader, enter_body
from jaxaccel.tape.scopes import ScopeHint, infer_scopes
from jaxaccel.tape.storage import OPERANDS, Address, Storage, is_concrete, leaves_axes_to_xla, outside_shard_map
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker

_FLOAT_MATMULS = ("dot_general", convolutions.PRIMITIVE)

_ONE_TO_ONE = ("device_put", "optimization_barrier")
"""The primitives whose outputs are their inputs, only elsewhere or later."""


class RecordedValue(NamedTuple):
    """A value during the walk, with what is known of where it comes from.

    Attributes:
      value: its id, shape and dtype.
      producer: the entry that computed it, inside any loop or branch, or None for an argument or a constant.
      layer: for an argument, a constant, or a value made from one of those alone, its layer, which may be empty.
        It is None for any other value.
      is_argument: whether it is an argument or a constant, or a view of one that takes no memory of its own.
      storage: how it is split over devices.
      follows_pullback: whether it is computed from a gradient that the function itself takes.
    """

    value: Value
    producer: int | None = None
    layer: str | None = None
    is_argument: bool = False
    storage: Storage = Storage()
    follows_pullback: bool = False

    @property
    def origin(self) -> int:
        """Its producer, or a negative number if it has none. Unlike its id, this stays the same outside a loop."""
        return ~self.value.id if self.producer is None else self.producer


class _Context(NamedTuple):
    """The surroundings of the equation that is being recorded.

    Attributes:
      location: where it is in the user's program.
      repeats: how often it runs, or None if that is unknown.
      address: the start of its outputs' addresses, or None where a `shard_map` leaves XLA nothing to split.
      path: the equations around it, and then itself.
    """

    location: Location = Location()
    repeats: int | None = 1
    address: Address | None = ()
    path: EquationPath = ()

    def address_of(self, *inside: int) -> Address | None:
        return None if self.address is None else (*self.address, *inside)

    def repeated(self, count: int | None) -> "_Context":
        """Returns the context inside a body that runs `count` times, where None is an unknown number."""
        if 0 in (self.repeats, count):
            return self._replace(repeats=0)
        return self._replace(repeats=None if self.repeats is None or count is None else self.repeats * count)


class _CountedBranch(NamedTuple):
    """The branch of a `cond` that a tape counts.

    Attributes:
      number: the index of the branch with the most FLOPs.
      is_certain: whether the costs of all the other branches are known.
      eqn: the `cond`, which is held here so that no other equation gets its `id`.
    """

    number: int
    is_certain: bool
    eqn: Equation


class Recorder(Walker[RecordedValue | None]):
    """Collects the entries of one or more jaxprs, and infers their scopes once all are recorded.

    During the walk, None stands for a scalar constant.

    Args:
      parent: a recorder whose convolutions and choices of branches this one shares.

    Attributes:
      read_by_backward: the values from other phases that the backward phase reads, by id.
      paths: the path of each entry's equation.
      convolutions: counts the convolutions. Register a jaxpr with it before removing that jaxpr's dead code.
    """

    def __init__(self, parent: "Recorder | None" = None) -> None:
        self.read_by_backward: dict[int, RecordedValue] = {}
        self.paths: list[EquationPath] = []
        self.convolutions: ConvolutionCounter = parent.convolutions if parent else ConvolutionCounter()
        self._counted_branches: dict[int, _CountedBranch] = parent._counted_branches if parent else {}
        self._partial_entries: list[Callable[..., Entry]] = []
        self._hints: list[ScopeHint] = []
        self._ids = itertools.count()
        self._locations = LocationReader()
        self._context = _Context()
        self._mapped_arguments: dict[Address | None, Storage] = {}
        self._fixed_phase: Phase | None = "forward"

    def new_value(self, aval: Any, address: Address | None = None, **fields: Any) -> RecordedValue:
        """Returns a value of the type `aval` with a new id, and with the other `fields` of `RecordedValue`."""
        value = _to_value(next(self._ids), aval)
        return RecordedValue(value, storage=Storage.of(aval, address if value.shape else None), **fields)

    def record(self, jaxpr: Any, inputs: Sequence[RecordedValue | None], phase: Phase | None) -> list[RecordedValue]:
        """Records a jaxpr and returns its outputs. Without a `phase`, each equation's is read from its name stack."""
        self._fixed_phase = phase
        outputs = self.walk(jaxpr, inputs)
        return [x or self.new_value(atom.aval) for x, atom in zip(outputs, jaxprs.outputs(jaxpr), strict=True)]

    def storage_of(self, value: RecordedValue) -> Storage:
        """Returns a value's storage. An argument without a sharding is split as its first `shard_map` splits it."""
        return self._mapped_arguments.get(value.storage.address, value.storage)

    def entries(self, gradients: Mapping[int, str]) -> list[Entry]:
        """Returns all the recorded entries, with their scopes. `gradients` is as for `infer_scopes`."""
        hints = self._hints
        if not any(hint.phase == "backward" for hint in hints):
            hints = [hint._replace(phase="forward") for hint in hints]
        rows = zip(self._partial_entries, hints, infer_scopes(hints, gradients), strict=True)
        return [
            finish(id=id, phase=hint.phase, scope=scope, source=hint.location.source)
            for id, (finish, hint, scope) in enumerate(rows)
        ]

    def walk(self, jaxpr: Any, inputs: Sequence[RecordedValue | None]) -> list[RecordedValue | None]:
        """Records a body. Its inputs keep their ids, and take the shapes that they have inside it."""
        pairs = zip(inputs, jaxprs.opened(jaxpr).invars, strict=True)
        return super().walk(jaxpr, [x and x._replace(value=_to_value(x.value.id, var.aval)) for x, var in pairs])

    def constant(self, value: Any) -> RecordedValue | None:
        """Returns a new value for a constant array, and None for a scalar."""
        if not np.ndim(value):
            return None
        recorded = self.new_value(jax.typeof(value), layer="", is_argument=True)
        return recorded._replace(storage=Storage.of(value)) if is_concrete(value) else recorded

    def step(self, eqn: Equation, inputs: list[RecordedValue | None]) -> Sequence[RecordedValue | None]:
        """Records one equation in a context of its own."""
        outer = self._context
        location = self._locations.read(eqn, outer.location)
        if self._phase_at(location) == "backward":
            for x in inputs:
                if x and self._precedes_backward(x):
                    self.read_by_backward.setdefault(x.value.id, x)
        with self._within(_Context(location, outer.repeats, outer.address_of(id(eqn)), (*outer.path, id(eqn)))):
            return super().step(eqn, inputs)

    def flow(self, eqn: Equation) -> Any:
        """Returns the control flow that an equation runs, or None if it is a plain primitive."""
        return jaxprs.executed_flow(eqn)

    def scan(self, site: Site[Any], step: ScanStep[Any], carry: list[Any], stacks: list[Any]) -> list[RecordedValue]:
        """Records the body once, with the loop's length in its repeats."""
        passed = jaxprs.passed_through(site.flow)
        with self._within(self._context.repeated(site.flow.length)):
            carry, results = step([x if i in passed else _without_layer(x) for i, x in enumerate(carry)], stacks)
        return self._add_control_entry(site.eqn, site.inputs, carry + results, 0, f"{site.flow.length} steps")

    def while_loop(
        self, site: Site[Any], condition: Body[Any], body: Body[Any], carry: list[Any]
    ) -> list[RecordedValue]:
        """Records the condition and the body once, with unknown repeats."""
        carry = list(map(_without_layer, carry))
        with self._within(self._context.repeated(None)):
            test = condition(carry)
            results = body(carry)
        return self._add_control_entry(site.eqn, site.inputs + test, results, None, "a loop of unknown length")

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> list[RecordedValue]:
        """Records only the most expensive branch."""
        branch = self._most_expensive_branch(site.eqn)
        note = f"counted branch {branch.number} of {len(branches)}, the most expensive"
        if not branch.is_certain:
            note += " of known cost"
        results = branches[branch.number]()
        return self._add_control_entry(site.eqn, site.inputs, results, 0 if branch.is_certain else None, note)

    def primitive(self, eqn: Equation, inputs: list[RecordedValue | None]) -> list[RecordedValue]:
        """Records an operation that has no body."""
        cost = costs.cost(eqn)
        if eqn.primitive.name == convolutions.PRIMITIVE:
            cost = cost._replace(flops=self.convolutions.flops(eqn, self._context.location.transforms))
        return self._add_entry(eqn, inputs, cost, "" if cost.flops is not None else "its cost is unknown")

    def call(self, site: Site[Any], body: Body[Any], inputs: list[RecordedValue | None]) -> list[RecordedValue | None]:
        """Records the body of a call or a `shard_map` inline, with no entry for the call itself."""
        eqn = site.eqn
        outer = self._context
        location = enter_body(_caller_location(eqn, outer.location), site.flow.body)
        inner = outer._replace(location=location).repeated(site.flow.copies)
        is_shard_map = eqn.primitive.name == "shard_map"
        if is_shard_map:
            if not leaves_axes_to_xla(eqn):
                inner = inner._replace(address=None)
            operands = zip(inputs, eqn.invars, jaxprs.opened(site.flow.body).invars, strict=True)
            inputs = [
                x and self._enter_shard_map(x, outside.aval, inside.aval, inner.address_of(OPERANDS, number))
                for number, (x, outside, inside) in enumerate(operands)
            ]
        with self._within(inner):
            results = body(inputs)

        def as_output(number: int, x: RecordedValue) -> RecordedValue:
            aval = eqn.outvars[number].aval
            storage = x.storage
            if is_shard_map:
                storage = outside_shard_map(aval, x.value, inner.address_of(number))
            elif storage.address is not None and not x.is_argument:
                storage = storage._replace(address=outer.address_of(number))
            return x._replace(value=_to_value(x.value.id, aval), storage=storage)

        return [x and as_output(number, x) for number, x in enumerate(results)]

    @contextlib.contextmanager
    def _within(self, context: _Context) -> Iterator[None]:
        outer = self._context
        self._context = context
        yield
        self._context = outer

    def _phase_at(self, location: Location) -> Phase:
        if self._fixed_phase:
            return self._fixed_phase
        if "transpose" in location.transforms:
            return "backward"
        return "forward" if "jvp" in location.transforms else "other"

    def _precedes_backward(self, x: RecordedValue) -> bool:
        return x.is_argument if x.producer is None else self._hints[x.producer].phase != "backward"

    def _most_expensive_branch(self, eqn: Equation) -> _CountedBranch:
        if id(eqn) not in self._counted_branches:
            totals = [self._branch_totals(branch) for branch in eqn.params["branches"]]
            best = max(range(len(totals)), key=lambda i: (totals[i].known_flops, totals[i].known_bytes))
            is_certain = not any(total.unknown for i, total in enumerate(totals) if i != best)
            self._counted_branches[id(eqn)] = _CountedBranch(best, is_certain, eqn)
        return self._counted_branches[id(eqn)]

    def _branch_totals(self, jaxpr: Any) -> Totals:
        recorder = Recorder(self)
        recorder.walk(jaxpr, [None] * len(jaxprs.opened(jaxpr).invars))
        return sum_entries(recorder.entries({}))

    def _enter_shard_map(
        self, x: RecordedValue, outside: Any, inside: Any, inner_address: Address | None
    ) -> RecordedValue:
        """Returns an operand of a `shard_map` as its body sees it. `outside` and `inside` are its two types."""
        address = x.storage.address
        if x.producer is None and x.is_argument and address and inner_address is None:
            self._mapped_arguments.setdefault(address, outside_shard_map(outside, inside, None))
        storage = Storage.of(inside, inner_address if inside.shape else None)
        return x._replace(storage=storage._replace(on_host=x.storage.on_host))

    def _add_control_entry(
        self, eqn: Equation, inputs: list[Any], results: list[Any], flops: int | None, note: str
    ) -> list[RecordedValue]:
        """Adds the entry of a loop or a `cond`, which links its inputs and its body's `results` to its outputs."""
        outputs = self._add_entry(eqn, inputs + results, costs.Cost("control", flops, 0), note)
        pairs = zip(outputs, results, strict=True)
        return [_with_origin_of(x, result) if result and result.producer is not None else x for x, result in pairs]

    def _add_entry(self, eqn: Equation, inputs: list[Any], cost: costs.Cost, note: str) -> list[RecordedValue]:
        """Adds an entry with its hint and its path, and returns its outputs."""
        context = self._context
        name = eqn.primitive.name
        operands = [x for x in inputs if x] if cost.kind != "control" else []
        weight = _find_weight(operands)
        layer = weight.layer if weight else None

        # A transposed, cast or sliced parameter is still that parameter, but rows that were looked up in it are not.
        reads_one_layer = all(x.layer == layer or not x.value.shape for x in operands)
        keeps_layer = reads_one_layer and cost.kind in ("data", "elementwise", "collective") and name != "gather"
        fields = {
            "producer": len(self._partial_entries),
            "layer": layer if keeps_layer else None,
            "is_argument": bool(operands) and not cost.bytes and all(x.is_argument for x in operands),
            "follows_pullback": "pullback" in context.location.transforms or any(x.follows_pullback for x in operands),
        }
        outputs = [self.new_value(var.aval, context.address_of(i), **fields) for i, var in enumerate(eqn.outvars)]
        if name in _ONE_TO_ONE:
            outputs = [y._replace(layer=x and x.layer) for x, y in zip(inputs, outputs, strict=True)]
            layer = layer if reads_one_layer else None

        partial_entry = functools.partial(
            Entry,
            primitive=name,
            kind=cost.kind,
            inputs=tuple(x.value for x in inputs if x),
            outputs=tuple(x.value for x in outputs),
            repeats=context.repeats,
            flops_once=0 if context.repeats == 0 and cost.flops is None else cost.flops,
            bytes_once=cost.bytes,
            weight_bytes=weight.value.nbytes if weight and name in _FLOAT_MATMULS else 0,
            note=note,
        )
        hint = ScopeHint(
            phase=self._phase_at(context.location),
            location=context.location,
            layer=layer,
            kind=cost.kind,
            is_sum_of_gradients=name == "add_any",
            operands=tuple(x.origin for x in operands),
            flops=cost.flops,
        )
        self._partial_entries.append(partial_entry)
        self._hints.append(hint)
        self.paths.append(context.path)
        return outputs


class EveryBranchRecorder(Recorder):
    """A recorder for profiles, where only a run can show which branches are taken."""

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> list[RecordedValue]:
        """Records all the branches."""
        results = [branch() for branch in branches]
        counted = results[self._most_expensive_branch(site.eqn).number]
        return self._add_control_entry(site.eqn, site.inputs, counted, 0, "")


def totals_of(groups: Sequence[tuple[Sequence[Any], int]]) -> list[Totals]:
    """Returns the totals of each group of equations.

    Args:
      groups: for each group, its work and how often that repeats. The work is as `tracing/survey.py` lists it: each
        equation with the `while` loops and the branches of `cond`s around it.
    """
    recorder = Recorder()
    boundaries = [0]
    for work, repeats in groups:
        for eqn, enclosing in work:
            context = _Context(repeats=repeats)
            for outer, branch in enclosing:
                if outer.primitive.name == "while":
                    context = context.repeated(None)
                elif recorder._most_expensive_branch(outer).number != branch:
                    context = context.repeated(0)
            with recorder._within(context):
                recorder.step(eqn, [None] * len(eqn.invars))
        boundaries.append(len(recorder.paths))
    entries = recorder.entries({})
    return [sum_entries(entries[start:end]) for start, end in itertools.pairwise(boundaries)]


def _find_weight(operands: Sequence[RecordedValue]) -> RecordedValue | None:
    """Returns the operand that is an argument or a constant. Of several, it prefers a named one, a matrix, the last."""
    candidates = [x for x in reversed(operands) if x.layer is not None]
    return max(candidates, key=lambda x: (bool(x.layer), len(x.value.shape) > 1), default=None)


def _with_origin_of(output: RecordedValue, result: RecordedValue) -> RecordedValue:
    """Returns an output of a loop or a `cond`, with what is known of the `result` of the body that it comes from."""
    storage = output.storage.with_splits(result.storage.splits)
    if result.storage.address is None:
        storage = storage._replace(address=None)
    return output._replace(
        producer=result.producer, layer=result.layer, storage=storage, follows_pullback=result.follows_pullback
    )


def _caller_location(eqn: Equation, location: Location) -> Location:
    """Returns the location of a call. A fusion's call site is dropped, since its equations' stacks have it already."""
    if eqn.primitive.name != "fusion":
        return location
    return location._replace(stack=location.stack[: len(location.stack) - len(location.call_site)])


def _without_layer(carry: RecordedValue | None) -> RecordedValue | None:
    """Returns a loop's carry with no layer. It may start as a parameter, but does not stay one."""
    return carry and carry._replace(layer=None)


def _to_value(id: int, aval: Any) -> Value:
    if not hasattr(aval, "shape"):
        return Value(id, (), "token", 0)
    if not all(isinstance(size, int | np.integer) for size in aval.shape):
        raise ValueError(f"a tape needs fixed shapes, not {aval.shape}")
    return Value(id, tuple(aval.shape), _dtype_name(aval.dtype), int(aval.size) * aval.dtype.itemsize)


_dtype_name = functools.lru_cache(256)(str)
