"""Walking jaxprs, and writing an entry for each operation."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaccel.tape import convolutions, costs, memory, scopes
from jaxaccel.tape.entries import Entry, Totals, Value
from jaxaccel.tape.labels import Path
from jaxaccel.tape.memory import Address, Storage
from jaxaccel.tape.places import Place, Places, entering
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker

_FLOAT_MATMULS = ("dot_general", convolutions.PRIMITIVE)
# Each output of these is one input, elsewhere or later.
_ONE_TO_ONE = ("device_put", "optimization_barrier")


class Slot(NamedTuple):
    """A value during the walk.

    Attributes:
      maker: the entry that computed it, inside any loop or branch, or None for an argument or a constant.
      layer: if it is an argument or a constant, or was made from one alone, its layer, which may be empty.
      is_argument: whether it is one of those, and no copy.
      follows_pullback: whether it is computed from a gradient that the function itself takes.
    """

    value: Value
    maker: int | None = None
    layer: str | None = None
    is_argument: bool = False
    storage: Storage = Storage()
    follows_pullback: bool = False

    @property
    def origin(self) -> int:
        """A number that it keeps on its way out of a loop, unlike its id."""
        return ~self.value.id if self.maker is None else self.maker


class _Context(NamedTuple):
    """`address` is that of the equation, or None where a `shard_map` leaves XLA nothing to split."""

    place: Place = Place()
    repeats: int | None = 1
    address: Address | None = ()
    path: Path = ()

    def address_of(self, *inside: int) -> Address | None:
        return None if self.address is None else (*self.address, *inside)

    def times(self, count: int | None) -> "_Context":
        if 0 in (self.repeats, count):
            return self._replace(repeats=0)
        return self._replace(repeats=None if self.repeats is None or count is None else self.repeats * count)


class Recorder(Walker[Slot | None]):
    """Collects the entries of one or more jaxprs, and finds their scopes when all are there.

    Attributes:
      crossing: the values from other phases that the backward phase reads, by id.
      paths: that of each entry.
      convolutions: which has to learn a jaxpr before its dead code is removed.
    """

    def __init__(self, parent: "Recorder | None" = None) -> None:
        self.crossing: dict[int, Slot] = {}
        self.paths: list[Path] = []
        self.convolutions: convolutions.Convolutions = parent.convolutions if parent else convolutions.Convolutions()
        self._choices: dict[int, tuple[int, bool, Equation]] = parent._choices if parent else {}
        self._rows: list[Callable[..., Entry]] = []
        self._clues: list[scopes.Clue] = []
        self._ids = itertools.count()
        self._places = Places()
        self._context = _Context()
        self._mapped_arguments: dict[Address | None, Storage] = {}
        self._phase: Callable[[frozenset[str]], str] = lambda _: "forward"

    def slot(self, aval: Any, address: Address | None = None, **facts: Any) -> Slot:
        value = _value(next(self._ids), aval)
        return Slot(value, storage=Storage.of(aval, address if value.shape else None), **facts)

    def record(self, jaxpr: Any, inputs: Sequence[Slot | None], phase: str | None) -> list[Slot]:
        """With no phase given, it is read from the name stack."""
        self._phase = (lambda _: phase) if phase else _phase_by_name
        return self._filled(jaxpr, self.walk(jaxpr, inputs))

    def storage_of(self, slot: Slot) -> Storage:
        """An argument without a sharding is taken to lie as the first `shard_map` that reads it needs it."""
        return self._mapped_arguments.get(slot.storage.address, slot.storage)

    def entries(self, gradients: Mapping[int, str]) -> list[Entry]:
        """Returns all that were recorded. `gradients` is as for `scopes.scopes`."""
        clues = self._clues
        if not any(clue.phase == "backward" for clue in clues):
            clues = [clue._replace(phase="forward") for clue in clues]
        rows = zip(self._rows, clues, scopes.scopes(clues, gradients), strict=True)
        return [
            row(id=id, phase=clue.phase, scope=scope, source=clue.place.source)
            for id, (row, clue, scope) in enumerate(rows)
        ]

    def _dearest(self, eqn: Equation) -> tuple[int, bool]:
        """The branch of a `cond` with the most FLOPs, and whether that is sure."""
        if id(eqn) not in self._choices:
            totals = [self._total(branch) for branch in eqn.params["branches"]]
            best = max(range(len(totals)), key=lambda i: (totals[i].known_flops, totals[i].known_bytes))
            self._choices[id(eqn)] = best, not any(t.unknown for i, t in enumerate(totals) if i != best), eqn
        return self._choices[id(eqn)][:2]

    def _total(self, jaxpr: Any) -> Totals:
        recorder = Recorder(self)
        recorder.walk(jaxpr, [None] * len(jaxprs.opened(jaxpr).invars))
        return sum(map(Totals.of, recorder.entries({})), Totals())

    def walk(self, jaxpr: Any, inputs: Sequence[Slot | None]) -> list[Slot | None]:
        pairs = zip(inputs, jaxprs.opened(jaxpr).invars, strict=True)
        return super().walk(jaxpr, [x and x._replace(value=_value(x.value.id, var.aval)) for x, var in pairs])

    def constant(self, value: Any) -> Slot | None:
        if not np.ndim(value):
            return None
        slot = self.slot(jax.typeof(value), layer="", is_argument=True)
        return slot._replace(storage=Storage.of(value)) if memory.is_concrete(value) else slot

    def _filled(self, jaxpr: Any, outputs: Sequence[Slot | None]) -> list[Slot]:
        return [x or self.slot(atom.aval) for x, atom in zip(outputs, jaxprs.outputs(jaxpr), strict=True)]

    @contextlib.contextmanager
    def _within(self, context: _Context) -> Iterator[None]:
        outer = self._context
        self._context = context
        yield
        self._context = outer

    def step(self, eqn: Equation, inputs: list[Slot | None]) -> Sequence[Slot | None]:
        outer = self._context
        place = self._places.of(eqn, outer.place)
        context = _Context(place, outer.repeats, outer.address_of(id(eqn)), (*outer.path, id(eqn)))
        if self._phase(context.place.transforms) == "backward":
            earlier = (
                x
                for x in inputs
                if x and (x.is_argument if x.maker is None else self._clues[x.maker].phase != "backward")
            )
            self.crossing |= {x.value.id: x for x in earlier if x.value.id not in self.crossing}
        with self._within(context):
            return super().step(eqn, inputs)

    def flow(self, eqn: Equation) -> Any:
        return jaxprs.as_it_runs(eqn)

    def scan(self, site: Site[Any], step: ScanStep[Any], carry: list[Any], stacks: list[Any]) -> list[Slot]:
        passed = jaxprs.passed_through(site.flow)
        with self._within(self._context.times(site.flow.length)):
            carry, results = step([x if i in passed else _changing(x) for i, x in enumerate(carry)], stacks)
        return self._join(site.eqn, site.inputs, carry + results, 0, f"{site.flow.length} steps")

    def while_loop(self, site: Site[Any], condition: Body[Any], body: Body[Any], carry: list[Any]) -> list[Slot]:
        carry = list(map(_changing, carry))
        with self._within(self._context.times(None)):
            test = condition(carry)
            results = body(carry)
        return self._join(site.eqn, site.inputs + test, results, None, "a loop of unknown length")

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> list[Slot]:
        best, sure = self._dearest(site.eqn)
        note = f"counted branch {best} of {len(branches)}, the dearest" + " of known cost" * (not sure)
        return self._join(site.eqn, site.inputs, branches[best](), 0 if sure else None, note)

    def primitive(self, eqn: Equation, inputs: list[Slot | None]) -> list[Slot]:
        cost = costs.cost(eqn)
        if eqn.primitive.name == convolutions.PRIMITIVE:
            cost = cost._replace(flops=self.convolutions.flops(eqn, self._context.place.transforms))
        return self._write(eqn, inputs, cost, "" if cost.flops is not None else "its cost is unknown")

    def call(self, site: Site[Any], body: Body[Any], inputs: list[Slot | None]) -> list[Slot | None]:
        eqn, flow = site.eqn, site.flow
        context = self._context
        inner = context._replace(place=entering(_around_body(eqn, context.place), flow.body)).times(flow.copies)
        is_mapped = eqn.primitive.name == "shard_map"
        if is_mapped:
            inner = inner if memory.leaves_axes_to_xla(eqn) else inner._replace(address=None)
            operands = zip(inputs, eqn.invars, jaxprs.opened(flow.body).invars, strict=True)
            inputs = [
                x and self._shard(x, outside.aval, inside.aval, inner.address_of(memory.OPERANDS, number))
                for number, (x, outside, inside) in enumerate(operands)
            ]
        with self._within(inner):
            results = body(inputs)

        def leaving(number: int, x: Slot) -> Slot:
            aval = eqn.outvars[number].aval
            storage = x.storage
            if is_mapped:
                storage = memory.outside_shard_map(aval, x.value, inner.address_of(number))
            elif storage.address is not None and not x.is_argument:
                storage = storage._replace(address=context.address_of(number))
            return x._replace(value=_value(x.value.id, aval), storage=storage)

        return [x and leaving(number, x) for number, x in enumerate(results)]

    def _shard(self, x: Slot, outside: Any, inside: Any, inner_address: Address | None) -> Slot:
        """Returns an operand of a `shard_map` as its body sees it."""
        address = x.storage.address
        if x.maker is None and x.is_argument and address and inner_address is None:
            self._mapped_arguments.setdefault(address, memory.outside_shard_map(outside, inside, None))
        storage = Storage.of(inside, inner_address if inside.shape else None)
        return x._replace(storage=storage._replace(on_host=x.storage.on_host))

    def _join(self, eqn: Equation, inputs: list[Any], results: list[Any], flops: int | None, note: str) -> list[Slot]:
        """The entry after a body, which leads from all that went in and came out to the equation's outputs."""
        outputs = self._write(eqn, inputs + results, costs.Cost("control", flops, 0), note)

        def made_inside(x: Slot, made: Slot) -> Slot:
            storage = x.storage.split(made.storage.splits)
            if made.storage.address is None:
                storage = storage._replace(address=None)
            return x._replace(
                maker=made.maker, layer=made.layer, storage=storage, follows_pullback=made.follows_pullback
            )

        pairs = zip(outputs, results, strict=True)
        return [made_inside(x, made) if made and made.maker is not None else x for x, made in pairs]

    def _write(self, eqn: Equation, inputs: list[Any], cost: costs.Cost, note: str) -> list[Slot]:
        context = self._context
        name = eqn.primitive.name
        given = [x for x in inputs if x] if cost.kind != "control" else []
        # Of two such operands, the weight is the one with a name, or else the matrix on the right.
        fixed = [x for x in reversed(given) if x.layer is not None]
        weight = max(fixed, key=lambda x: (bool(x.layer), len(x.value.shape) > 1), default=None)
        layer = weight.layer if weight else None
        # A transposed, cast or sliced parameter is still that parameter, but rows that were looked up in it are not.
        alone = all(x.layer == layer or not x.value.shape for x in given)
        stays = alone and cost.kind in ("data", "elementwise", "collective") and name != "gather"
        facts = {
            "maker": len(self._rows),
            "layer": layer if stays else None,
            "is_argument": bool(given) and not cost.bytes and all(x.is_argument for x in given),
            "follows_pullback": "pullback" in context.place.transforms or any(x.follows_pullback for x in given),
        }
        outputs = [self.slot(v.aval, context.address_of(i), **facts) for i, v in enumerate(eqn.outvars)]
        if name in _ONE_TO_ONE:
            outputs = [y._replace(layer=x and x.layer) for x, y in zip(inputs, outputs, strict=True)]
            layer = layer if alone else None
        row = functools.partial(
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
        self._rows.append(row)
        self.paths.append(context.path)
        self._clues.append(
            scopes.Clue(
                phase=self._phase(context.place.transforms),
                place=context.place,
                layer=layer,
                kind=cost.kind,
                is_sum_of_gradients=name == "add_any",
                operands=tuple(x.origin for x in given),
                flops=cost.flops,
            )
        )
        return outputs


def totals_of(groups: Sequence[tuple[Sequence[Any], int]]) -> list[Totals]:
    """For groups of work from `survey`, each with its repeats."""
    recorder, ends = Recorder(), [0]
    for work, repeats in groups:
        for eqn, around in work:
            context = _Context(repeats=repeats)
            for outer, branch in around:
                context = context.times(
                    None if outer.primitive.name == "while" else int(recorder._dearest(outer)[0] == branch)
                )
            with recorder._within(context):
                recorder.step(eqn, [None] * len(eqn.invars))
        ends.append(len(recorder._rows))
    entries = recorder.entries({})
    return [sum(map(Totals.of, entries[start:end]), Totals()) for start, end in itertools.pairwise(ends)]


def _around_body(eqn: Equation, place: Place) -> Place:
    """The equations of a fusion were traced beside it, and so have its callers on their own stacks."""
    return place._replace(stack=place.stack[: -len(place.site) or None]) if eqn.primitive.name == "fusion" else place


class EveryBranchRecorder(Recorder):
    """Records all the branches of a `cond`, for a run to show which are taken."""

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> list[Slot]:
        results = [branch() for branch in branches]
        return self._join(site.eqn, site.inputs, results[self._dearest(site.eqn)[0]], 0, "")


def _changing(carry: Slot | None) -> Slot | None:
    """A loop's state may start as a parameter, but does not stay one."""
    return carry and carry._replace(layer=None)


def _phase_by_name(transforms: frozenset[str]) -> str:
    return "backward" if "transpose" in transforms else "forward" if "jvp" in transforms else "other"


def _value(id: int, aval: Any) -> Value:
    if not hasattr(aval, "shape"):
        return Value(id, (), "token", 0)
    if not all(isinstance(size, int | np.integer) for size in aval.shape):
        raise ValueError(f"a tape needs fixed shapes, not {aval.shape}")
    return Value(id, tuple(aval.shape), _dtype_name(aval.dtype), int(aval.size) * aval.dtype.itemsize)


_dtype_name = functools.lru_cache(256)(str)
