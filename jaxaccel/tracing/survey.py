"""Finding every use of each parameter in a jaxpr, and the work between those uses."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxaccel.formats.shards import Cut
from jaxaccel.tracing import derived, experts, jaxprs, sharded, uses
from jaxaccel.tracing.derived import Derived
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.views import REARRANGEMENTS, View, follow
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker

Around = tuple[tuple[Equation, int], ...]
"""The `while` and `cond` equations around an equation, each with the index of the branch."""
Found = list[tuple[View, uses.Use]]
_KINDS = dict.fromkeys(uses.PRODUCTS, "matmul") | {"conv_general_dilated": "convolution"}


@dataclasses.dataclass(frozen=True)
class Source:
    """Stands for a parameter in a `View`. It holds how the function has rounded and sharded it so far."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    rounded: uses.Rounding | None = None
    cuts: tuple[Cut, ...] = ()


@dataclasses.dataclass
class Step:
    """One use of a parameter, or a run of equations that use none.

    Attributes:
      kind: `"matmul"`, `"convolution"` or `"other"` for a use, and `"compute"` for a run.
      repeats: how often the scans around it, and the devices of a `shard_map`, run it.
      view: for a use, the parameter as the equation sees it.
      use: for a use, what the equation does with that view.
      inputs: the indices of the earlier steps whose results it reads.
      operations: the names of its primitives.
      input_shapes: the shapes of the values that enter it.
      output_shapes: the shapes of its last equation's outputs.
      work: each of its equations, with the `while` and `cond` equations around it.
    """

    kind: str
    repeats: int
    view: View | None = None
    use: uses.Use | None = None
    inputs: set[int] = dataclasses.field(default_factory=set)
    operations: list[str] = dataclasses.field(default_factory=list)
    input_shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    output_shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    work: list[tuple[Equation, Around]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    """What the survey knows of a value.

    Attributes:
      steps: the indices of the steps that made it.
      constant: its value, if it is a literal.
      view: the view of a parameter that it is.
      cut_from: the view that it is a slice of, if no view can follow that slice.
      deferred: the deferred equation that it is an output of.
    """

    steps: frozenset[int] = frozenset()
    constant: Any = None
    view: View | None = None
    cut_from: View | None = None
    deferred: Derived | None = None


def survey(jaxpr: Any, sources: Sequence[Source | None], may_stay_packed: Callable[[int, str], bool]) -> list[Step]:
    """Returns the uses of parameters and the runs of equations between them, in program order.

    Args:
      jaxpr: a closed jaxpr.
      sources: for each input, the parameter that it is, or None.
      may_stay_packed: whether the output with this index may be the whole parameter at this path, still packed.
    """
    surveyor = _Surveyor()
    inputs = [_Value(view=View.of(source) if source else None) for source in sources]
    for number, value in enumerate(surveyor.walk(jaxprs.without_dead_code(jaxpr), inputs)):
        if not (value.view and value.view.is_whole and may_stay_packed(number, value.view.source.path)):
            surveyor.as_array(value, None, "it is returned")
    return surveyor.steps


class _Surveyor(Walker[_Value]):
    """Walks each body once, and records the steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._repeats = 1
        self._around: Around = ()

    def walk(self, jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        return jaxprs.walk(jaxpr, inputs, self.step, self.constant, experts.joined(jaxpr))

    def constant(self, value: Any) -> _Value:
        return _Value(constant=None if isinstance(value, jax.Array) else value)

    def as_array(self, value: _Value, aval: Any, reason: str) -> _Value:
        value = self._materialized(value)
        if not value.view:
            return _Value(value.steps)
        return _Value(frozenset([self._add_use("other", value.view, uses.as_floats(value.view, reason), value.steps)]))

    def sharded(self, value: _Value, aval: Any, sharding: Any) -> _Value:
        if not value.view:
            return self._materialized(value) if jaxprs.is_split(sharding) else value
        return self._as_sharded(value, sharded.surveyed_under(value.view, sharding))

    def shard_map(self, site: Site[_Value], body: Body[_Value]) -> list[_Value]:
        mesh = site.flow.options["mesh"]
        blocks = [
            self._as_sharded(x, sharded.surveyed_block(x.view, mesh, spec)) if x.view else _Value(x.steps)
            for x, spec in zip(map(self._materialized, site.inputs), site.flow.in_specs, strict=True)
        ]
        outer = self._repeats
        self._repeats *= math.prod(mesh.shape[axis] for axis in site.flow.options["axis_names"])
        outputs = body(blocks)
        self._repeats = outer
        return outputs

    def _as_sharded(self, value: _Value, view: View | None) -> _Value:
        """Returns a weight as this sharded view of it. If there is none, it records a use that needs floats."""
        if view:
            return _Value(value.steps, view=view)
        assert value.view is not None
        return _Value(frozenset([self._add_use("other", value.view, uses.Other(uses.SHARDED), value.steps)]))

    def scan(
        self, site: Site[_Value], step: ScanStep[_Value], carry: list[_Value], stacks: list[_Value]
    ) -> list[_Value]:
        stacks = list(map(self._materialized, stacks))
        outer = self._repeats
        self._repeats *= site.flow.length
        carry, results = step(carry, [_Value(x.steps, view=x.view and x.view.pick(0, 0)) for x in stacks])
        self._repeats = outer
        return carry + results

    def while_loop(
        self, site: Site[_Value], condition: Body[_Value], body: Body[_Value], carry: list[_Value]
    ) -> list[_Value]:
        self._inside(site.eqn, 0, lambda: condition(carry))
        return self._inside(site.eqn, 0, lambda: body(carry))

    def cond(self, site: Site[_Value], branches: Sequence[Callable[[], list[_Value]]]) -> list[_Value]:
        results = [self._inside(site.eqn, number, branch) for number, branch in enumerate(branches)]
        return [_Value(site.inputs[0].steps.union(*(x.steps for x in same))) for same in zip(*results, strict=True)]

    def call(self, site: Site[_Value], body: Body[_Value], operands: list[_Value]) -> list[_Value]:
        return body(list(map(self._materialized, operands)) if site.has_custom_derivative else operands)

    def _inside(self, eqn: Equation, branch: int, body: Callable[[], list[_Value]]) -> list[_Value]:
        outer = self._around
        self._around = *outer, (eqn, branch)
        outputs = body()
        self._around = outer
        return outputs

    def primitive(self, eqn: Equation, inputs: list[_Value]) -> list[_Value]:
        views = [x.view for x in inputs]
        input_steps = frozenset[int]().union(*(x.steps for x in inputs))
        first = views[0] if views else None
        if first and (sharding := jaxprs.constraint(eqn)):
            return [self.sharded(inputs[0], eqn.invars[0].aval, sharding)]
        if first and (rounded := uses.rounding_of(eqn, first)) is not None:
            source = dataclasses.replace(first.source, rounded=rounded)
            return [_Value(input_steps, view=dataclasses.replace(first, source=source))]
        if first and not any(views[1:]) and (followed := follow(eqn, first, [x.constant for x in inputs[1:]])):
            return [_Value(input_steps, view=view) for view in followed]
        if deferred := derived.defer(eqn, [x.view or x.deferred or x for x in inputs]):
            return [_Value(input_steps, deferred=output) for output in deferred]
        return self._run(eqn, inputs)

    def _materialized(self, value: _Value) -> _Value:
        """Returns a value, after recording its deferred equation as run on floats, if it has one."""
        if value.deferred is None:
            return value
        inputs = [_as_value(x, value.steps) for x in value.deferred.inputs]
        return self._run(value.deferred.eqn, inputs)[value.deferred.output]

    def _through_deferred(self, eqn: Equation, inputs: list[_Value]) -> tuple[int, Found, list[tuple[Any, str]]] | None:
        """Returns the operand whose floats an equation can do without, the uses in its place, and what those need."""
        weights = [x.view or x.deferred for x in inputs]
        if product := uses.product_axes(eqn, weights):
            operand, product_axes = product
            weight = weights[operand]
            assert weight is not None
            plan = derived.plan(weight, product_axes)
            if plan is None:
                return None
            return operand, [(view, axes.use) for view, axes in plan.products], plan.needed
        if inputs and inputs[0].deferred and (table := derived.scaled_table(inputs[0].deferred, eqn)):
            view, needed = table
            use = uses.classify(eqn, [view], 0)
            if isinstance(use, uses.Rows) and use.axis is not None:
                return 0, [(view, use)], needed
        return None

    def _run(self, eqn: Equation, inputs: list[_Value]) -> list[_Value]:
        """Records an equation as a use of each parameter that it reads, or else as plain work."""
        name = eqn.primitive.name
        if through := self._through_deferred(eqn, inputs):
            operand, found, needed = through
            reason = "it is multiplied by another parameter, and only one side can be packed"
            inputs = [x if place == operand else self.as_array(x, None, reason) for place, x in enumerate(inputs)]
            others = [self.as_array(_as_value(x, frozenset()), None, f"it is used by {user}") for x, user in needed]
        elif eqn.primitive is experts.primitive:
            return list(experts.run_apart(eqn, inputs, self.primitive))
        else:
            inputs = list(map(self._materialized, inputs))
            views = [x.view for x in inputs]
            found = [(view, uses.classify(eqn, views, operand)) for operand, view in enumerate(views) if view]
            others = []
        input_steps = frozenset[int]().union(*(x.steps for x in (*inputs, *others)))
        cut_from = inputs[0].cut_from if name in REARRANGEMENTS else None
        if found and isinstance(found[0][1], uses.Rows) and name in ("slice", "dynamic_slice"):
            cut_from = found[0][0]
        if name in _KINDS and not found:
            reason = "a small or strided slice of it is multiplied"
            found = [(x.cut_from, uses.Other(reason)) for x in inputs if x.cut_from]

        indices = [self._add_use(_KINDS.get(name, "other"), view, use, input_steps) for view, use in found] or [
            self._add_work(input_steps)
        ]
        equations = eqn.params["parts"] if eqn.primitive is experts.primitive else [eqn]
        self.steps[indices[0]].work += [(equation, self._around) for equation in equations]
        for index in indices:
            step = self.steps[index]
            step.operations.append(name)
            step.input_shapes += [
                _shape(v) for v, x in zip(eqn.invars, inputs, strict=True) if _enters(x, index, found)
            ]
            step.output_shapes = list(map(_shape, eqn.outvars))
        return [_Value(frozenset(indices), cut_from=cut_from) for _ in eqn.outvars]

    def _add_use(self, kind: str, view: View, use: uses.Use, input_steps: frozenset[int]) -> int:
        """Appends a step for one use of a parameter, and returns its index."""
        self.steps.append(Step(kind, self._repeats, view, use, set(input_steps)))
        return len(self.steps) - 1

    def _add_work(self, input_steps: frozenset[int]) -> int:
        """Returns the index of the current run of plain work, which it starts if there is none."""
        if not self.steps or self.steps[-1].view or self.steps[-1].repeats != self._repeats:
            self.steps.append(Step("compute", self._repeats))
        index = len(self.steps) - 1
        self.steps[index].inputs |= input_steps - {index}
        return index


def _as_value(x: Any, steps: frozenset[int]) -> _Value:
    """Returns an input of a deferred equation as a `_Value`."""
    if isinstance(x, _Value):
        return x
    return _Value(steps, view=x) if isinstance(x, View) else _Value(steps, deferred=x)


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # a token has none


def _enters(value: _Value, step: int, found: Sequence[Any]) -> bool:
    """Whether a value is an input of a step: any operand of a use, and for other work what comes from outside it."""
    return bool(found) or (step not in value.steps and value.constant is None)
