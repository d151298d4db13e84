"""Finding the operation that keeps a function from being differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.tape import costs
from jaxaccel.tape.entries import Source
from jaxaccel.tape.locations import Location, LocationReader, enter_body
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker


def find_undifferentiable(jaxpr: Any, differentiated: Sequence[bool]) -> tuple[str, Source | None] | None:
    """Returns the name and line of the first primitive that a differentiated input reaches and whose vjp fails."""
    finder = _Finder()
    finder.walk(jaxpr, differentiated)
    return finder.found


class _Finder(Walker[bool]):
    """Tracks whether a differentiated input reaches each value. It enters a failing construct to find the cause."""

    def __init__(self) -> None:
        self.found: tuple[str, Source | None] | None = None
        self._locations = LocationReader()
        self._location: Location | None = None

    def walk(self, jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
        outer = self._location
        self._location = Location() if outer is None else enter_body(outer, jaxpr)
        outputs = super().walk(jaxpr, inputs)
        self._location = outer
        return outputs

    def step(self, eqn: Equation, inputs: list[bool]) -> list[bool]:
        is_reached = any(inputs) and eqn.primitive.name != "stop_gradient"
        if is_reached and not self.found and costs.cost(eqn).kind not in ("matmul", "data") and _vjp_fails(eqn, inputs):
            outer = self._location
            location = self._locations.read(eqn, outer or Location())
            self._location = location
            super().step(eqn, inputs)
            self._location = outer
            self.found = self.found or (eqn.primitive.name, location.source)
        return [is_reached and _is_float(var.aval) for var in eqn.outvars]

    def constant(self, value: Any) -> bool:
        return False

    def enters(self, site: Site[bool]) -> bool:
        return not site.has_custom_derivative

    def scan(self, site: Site[bool], step: ScanStep[bool], carry: list[bool], stacks: list[bool]) -> list[bool]:
        carry, results = step([_is_float(var.aval) for var in site.eqn.outvars[: len(carry)]], stacks)
        return carry + results

    def while_loop(self, site: Site[bool], condition: Body[bool], body: Body[bool], carry: list[bool]) -> list[bool]:
        return carry  # The loop itself is the cause.

    def cond(self, site: Site[bool], branches: Sequence[Callable[[], list[bool]]]) -> list[bool]:
        return list(map(any, zip(*(branch() for branch in branches), strict=True)))

    def primitive(self, eqn: Equation, inputs: list[bool]) -> list[bool]:
        return [False] * len(eqn.outvars)


def _vjp_fails(eqn: Equation, differentiated: list[bool]) -> bool:
    def both_passes(inputs: list[Any]) -> Any:
        def run(replaced: dict[int, Any]) -> list[Any]:
            return [y for y in jaxprs.bind(eqn, [replaced.get(i, x) for i, x in enumerate(inputs)]) if _is_float(y)]

        outputs, pullback = jax.vjp(run, {i: x for i, x in enumerate(inputs) if differentiated[i]})
        return pullback(outputs)

    try:
        jax.eval_shape(both_passes, [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars])
    except Exception:  # a rule may raise anything
        return True
    return False


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
