"""Finding the operation that keeps a function from being differentiated."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.tape import costs
from jaxaccel.tape.entries import Source
from jaxaccel.tape.places import Place, Places, entering
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation


def culprit(jaxpr: Any, moving: Sequence[bool], outer: Place | None = None) -> tuple[str, Source | None] | None:
    """The first primitive whose own vjp fails, among those that the marked inputs reach."""
    found: list[tuple[str, Source | None]] = []
    places = Places()

    def step(eqn: Equation, inputs: list[bool]) -> list[bool]:
        name = eqn.primitive.name
        reached = any(inputs) and name != "stop_gradient"
        if reached and not found and costs.cost(eqn).kind not in ("matmul", "data") and _fails(eqn, inputs):
            place = places.of(eqn, outer or Place())
            inner = (culprit(body, marks, entering(place, body)) for body, marks in _bodies(eqn, inputs))
            found.append(next(filter(None, inner), (name, place.source)))
        return [reached and _is_float(var.aval) for var in eqn.outvars]

    jaxprs.walk(jaxpr, moving, step, lambda _: False)
    return found[0] if found else None


def _bodies(eqn: Equation, inputs: list[bool]) -> list[tuple[Any, list[bool]]]:
    match flow := jaxprs.control_flow(eqn):
        case jaxprs.Call("jit" | "checkpoint"):
            return [(flow.body, inputs)]
        case jaxprs.Scan():
            carry = range(flow.constants, flow.constants + flow.carried)
            return [(flow.body, [x or (i in carry and _is_float(eqn.invars[i].aval)) for i, x in enumerate(inputs)])]
        case jaxprs.Cond():
            return [(branch, inputs[1:]) for branch in flow.branches]
    return []


def _fails(eqn: Equation, moving: list[bool]) -> bool:
    def both_passes(inputs: list[Any]) -> Any:
        def run(moved: dict[int, Any]) -> list[Any]:
            return [y for y in jaxprs.bind(eqn, [moved.get(i, x) for i, x in enumerate(inputs)]) if _is_float(y)]

        outputs, pullback = jax.vjp(run, {i: x for i, x in enumerate(inputs) if moving[i]})
        return pullback(outputs)

    try:
        jax.eval_shape(both_passes, [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars])
    except Exception:  # a rule may raise anything
        return True
    return False


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
