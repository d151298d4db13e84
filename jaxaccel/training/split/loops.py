"""Loops and branches on one worker's examples.

The layout of a carry, or of a branch's result, shows only once the body is traced. So each is traced with the
narrowest layouts first, and again whenever it needs wider ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.training.split.values import Layout, MixesExamples, Split, Value, Whole, sources_of

if TYPE_CHECKING:
    from jaxaccel.training.split.interpreter import Interpreter


class _Widen(Exception):
    """Raised in a body that must be traced again with these wider layouts."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts


def run(
    outer: "Interpreter", eqn: Equation, flow: jaxprs.Scan | jaxprs.While | jaxprs.Cond, inputs: list[Value]
) -> list[Value]:
    """Runs a `cond`, `while` or `scan` equation in the scope `outer`, and returns its outputs."""
    match flow:
        case jaxprs.Cond():
            return _cond(outer, flow, inputs, len(eqn.outvars))
        case jaxprs.While():
            return _while(outer, _with_scalar_condition(eqn, flow), inputs)
    scanned = inputs[flow.constants + flow.carried :]
    if split := next((x.layout for x in scanned if isinstance(x.layout, Split) and x.layout.axis == 0), None):
        return _scan_over_examples(outer, eqn, flow, inputs, split)
    return _scan(outer, eqn, flow, inputs)


def _until_fixed_point(attempt: Callable[[list[Layout]], list[Value]], layouts: list[Layout]) -> list[Value]:
    """Calls `attempt` with ever wider layouts, until it stops raising `_Widen`."""
    while True:
        try:
            return attempt(layouts)
        except _Widen as wider:
            layouts = wider.layouts


def _wider(a: Layout, b: Layout) -> Layout:
    """Returns the layout that both convert to. Of two different splits it returns the first, and converting fails."""
    if isinstance(a, Split):
        return a
    return b if isinstance(b, Split) or b.value > a.value else a


def _arrays_in(scope: "Interpreter", values: Sequence[Value], layouts: list[Layout]) -> list[Any]:
    """Returns the values' arrays in these layouts, or raises `_Widen` if any is too narrow."""
    needed = [_wider(layout, value.layout) for value, layout in zip(values, layouts, strict=True)]
    if needed != layouts:
        raise _Widen(needed)
    return [scope.convert(value, layout).array for value, layout in zip(values, layouts, strict=True)]


def _values(arrays: Sequence[Any], layouts: Sequence[Layout], inputs: Sequence[Value]) -> list[Value]:
    sources = sources_of(inputs)
    return [Value(array, layout, sources) for array, layout in zip(arrays, layouts, strict=True)]


def _shifted(layout: Layout, axes: int) -> Layout:
    return Split(layout.axis + axes, layout.block) if isinstance(layout, Split) else layout


def _cond(outer: "Interpreter", flow: jaxprs.Cond, inputs: list[Value], count: int) -> list[Value]:
    index, *operands = inputs

    def attempt(layouts: list[Layout]) -> list[Value]:
        def branch(body: Any) -> list[Any]:
            scope = outer.nested(diverged=index.layout is Whole.VARYING)
            return _arrays_in(scope, scope.run(body, operands), layouts)

        branches = [functools.partial(branch, body) for body in flow.branches]
        return _values(lax.switch(index.array, branches), layouts, inputs)

    return _until_fixed_point(attempt, [index.layout] * count)


def _while(outer: "Interpreter", flow: jaxprs.While, inputs: list[Value]) -> list[Value]:
    for_condition, for_body, initial = jaxprs.cut(inputs, flow.condition_constants, flow.body_constants)
    takes_all_inputs = len(jaxprs.opened(flow.body).invars) >= len(inputs)  # as from `_with_scalar_condition`
    body_constants = for_condition + for_body if takes_all_inputs else for_body
    diverged = False

    def attempt(layouts: list[Layout]) -> list[Value]:
        def condition(carry: list[Any]) -> Any:
            nonlocal diverged
            (keeps_running,) = outer.nested(diverged).run(
                flow.condition, for_condition + _values(carry, layouts, inputs)
            )
            if keeps_running.layout is Whole.VARYING and not diverged:
                diverged = True
                raise _Widen([_wider(layout, Whole.VARYING) for layout in layouts])
            return keeps_running.array

        def body(carry: list[Any]) -> list[Any]:
            scope = outer.nested(diverged)
            return _arrays_in(scope, scope.run(flow.body, body_constants + _values(carry, layouts, inputs)), layouts)

        return _values(lax.while_loop(condition, body, _arrays_in(outer, initial, layouts)), layouts, inputs)

    return _until_fixed_point(attempt, [value.layout for value in initial])


def _with_scalar_condition(eqn: Equation, flow: jaxprs.While) -> jaxprs.While:
    """Rewrites a loop that has a condition for each row, as `vmap` makes it, into one with a scalar condition.

    The loop runs while any row's condition holds, and finished rows keep their values. The new body takes all the
    loop's inputs.
    """
    if not jaxprs.outputs(flow.condition)[0].aval.ndim:
        return flow

    def keeps_running(*inputs: Any) -> Any:
        return jaxprs.walk(flow.condition, inputs, jaxprs.bind)[0]

    def body(*inputs: Any) -> list[jax.Array]:
        for_condition, for_body, carry = jaxprs.cut(inputs, flow.condition_constants, flow.body_constants)
        active = keeps_running(*for_condition, *carry)
        stepped = jaxprs.walk(flow.body, for_body + carry, jaxprs.bind)
        return [
            lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
            for new, old in zip(stepped, carry, strict=True)
        ]

    condition = jax.make_jaxpr(lambda *inputs: keeps_running(*inputs).any())(*flow.condition.in_avals)
    whole_body = jax.make_jaxpr(body)(*(x.aval for x in eqn.invars))
    return jaxprs.While(condition, whole_body, flow.condition_constants, flow.body_constants)


def _scan(outer: "Interpreter", eqn: Equation, flow: jaxprs.Scan, inputs: list[Value]) -> list[Value]:
    constants, initial, scanned = jaxprs.cut(inputs, flow.constants, flow.carried)
    stacked_layouts: list[Layout] = []

    def attempt(layouts: list[Layout]) -> list[Value]:
        def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            scope = outer.nested()
            sliced = [Value(row, _shifted(x.layout, -1), x.sources) for row, x in zip(rows, scanned, strict=True)]
            results = scope.run(flow.body, constants + _values(carry, layouts, inputs) + sliced)
            new_carry = _arrays_in(scope, results[: flow.carried], layouts)
            # A dropout mask is kept for the backward pass, which needs the same shard of it as the forward pass did.
            stacked = [(x.origin and scope.shard_in_use(x)) or x for x in results[flow.carried :]]
            stacked_layouts[:] = [_shifted(x.layout, 1) for x in stacked]
            return new_carry, [x.array for x in stacked]

        carry, stacked = _scan_like(eqn, body, _arrays_in(outer, initial, layouts), scanned, flow.length)
        return _values(carry + stacked, layouts + stacked_layouts, inputs)

    return _until_fixed_point(attempt, [value.layout for value in initial])


def _scan_like(eqn: Equation, body: Any, carry: list[Any], scanned: Sequence[Value], length: int) -> Any:
    """Runs `lax.scan` with the direction and unrolling of an equation."""
    rows = [x.array for x in scanned]
    params = jaxprs.params(eqn)
    return lax.scan(body, carry, rows, length, reverse=params["reverse"], unroll=params["unroll"])


def _scan_over_examples(
    outer: "Interpreter", eqn: Equation, flow: jaxprs.Scan, inputs: list[Value], split: Split
) -> list[Value]:
    """Runs a scan over the batch, as in `lax.map`. Each worker runs its own steps, so a carry may only accumulate."""
    constants, initial, scanned = jaxprs.cut(inputs, flow.constants, flow.carried)
    unchanged = jaxprs.passed_through(flow)
    accumulates = [number not in unchanged for number in range(flow.carried)]
    if any(adds and not _only_adds(flow, number) for number, adds in enumerate(accumulates)):
        raise MixesExamples("carries a value from one example to the next", inputs)
    if any(isinstance(x.layout, Split) for x in constants + initial):
        raise MixesExamples("pairs examples with others", inputs)
    fixed = [outer.all_reduce(x).array for x in constants]
    start = [outer.summand(x) if adds else outer.all_reduce(x) for x, adds in zip(initial, accumulates, strict=True)]

    def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = jaxprs.walk(flow.body, fixed + carry + rows, jaxprs.in_context(jaxprs.bind))
        return results[: flow.carried], results[flow.carried :]

    shards = [outer.shard(x, split) for x in scanned]
    carry, stacked = _scan_like(eqn, body, [x.array for x in start], shards, flow.length // outer.workers.count)
    totals = _values(carry, [Whole.VARYING] * len(carry), inputs)
    ends = [
        outer.reduced(total, "sum") if adds else x for total, x, adds in zip(totals, start, accumulates, strict=True)
    ]
    return ends + _values(stacked, [split] * len(stacked), inputs)


def _only_adds(flow: jaxprs.Scan, number: int) -> bool:
    """Whether the body of a scan adds to a carry, and uses it for nothing else."""
    body = jaxprs.opened(flow.body)
    total = body.invars[flow.constants + number]
    while True:
        uses = [eqn for eqn in body.eqns for x in eqn.invars if x is total]
        positions = [position for position, x in enumerate(body.outvars) if x is total]
        if positions:
            return positions == [number] and not uses
        if len(uses) != 1 or uses[0].primitive.name not in ("add", "add_any"):
            return False
        (total,) = uses[0].outvars
