"""Finding batch statistics, which stay on their worker: an all-reduce would synchronize all workers in each layer.

A sum over examples is a batch statistic if it both normalizes those examples and goes into a running average that
the function returns. The sum is put in a named scope, which differentiation passes on to the backward pass.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import ELEMENTWISE, Equation

SCOPE = "jaxaccel_batch_statistic"

_SUMS = ("reduce_sum", "psum")
"""Equinox sums over the examples with `psum`, under `vmap`."""

_STACKS = ("stack", "unstack")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", *_STACKS)

_Location = tuple[int, ...]
"""Where an equation is: the indices of the equations around it, and then its own."""


@dataclasses.dataclass(frozen=True)
class _Dependencies:
    """What a value depends on.

    Attributes:
      batch: whether it depends on the examples at all.
      state: whether it is a simple function of an array that is neither trained nor part of the batch.
      decayed: whether that array was multiplied by a scalar on the way, as by a momentum.
      sums: the sums over examples that it is a simple function of, each with the size of what was summed.
      averaged: those of the sums that went into a running average on the way.
    """

    batch: bool = False
    state: bool = False
    decayed: bool = False
    sums: frozenset[tuple[_Location, int]] = frozenset()
    averaged: frozenset[_Location] = frozenset()


def with_statistics_marked(jaxpr: Any, batch: Sequence[bool], trained: Sequence[bool]) -> Any:
    """Returns the closed jaxpr of a loss function, with its batch statistics in `SCOPE`.

    Args:
      jaxpr: the closed jaxpr.
      batch: for each input, whether it holds examples.
      trained: for each input, whether it is differentiated.
    """
    pairs = zip(batch, trained, strict=True)
    inputs = [_Dependencies(batch=is_batch, state=not (is_batch or is_trained)) for is_batch, is_trained in pairs]
    normalizing: set[_Location] = set()
    outputs = _follow(jaxpr, inputs, (), normalizing)
    running = {location for flow in outputs for location in flow.averaged}
    return _marked(jaxpr, running & normalizing)


def _body(eqn: Equation) -> Any:
    """Returns the body of a `jit`, `checkpoint` or `scan`, and None for any other equation."""
    flow = jaxprs.control_flow(eqn)
    is_open = isinstance(flow, jaxprs.Scan) or (isinstance(flow, jaxprs.Call) and flow.kind in ("jit", "checkpoint"))
    return eqn.params.get("jaxpr") if is_open else None


def _follow(
    jaxpr: Any, inputs: list[_Dependencies], within: _Location, normalizing: set[_Location]
) -> list[_Dependencies]:
    """Returns what the outputs depend on. Adds the sums that are broadcast back over the examples to `normalizing`."""
    numbers = itertools.count()

    def step(eqn: Equation, inputs: list[_Dependencies]) -> list[_Dependencies]:
        location = (*within, next(numbers))
        if body := _body(eqn):
            return _follow(body, inputs, location, normalizing)
        name = eqn.primitive.name
        batch = any(flow.batch for flow in inputs)
        if name not in (*ELEMENTWISE, *_RESHAPES, *_SUMS) or not eqn.outvars[0].aval.ndim:
            return [_Dependencies(batch)] * len(eqn.outvars)
        size = eqn.outvars[0].aval.size
        sums = frozenset().union(*(flow.sums for flow in inputs))
        if name in _SUMS:
            return [_Dependencies(batch, sums=sums | {(location, eqn.invars[0].aval.size)} if batch else sums)]
        if name == "div" and inputs[1].batch and all(size < summed for _, summed in inputs[0].sums):
            # A masked mean is all-reduced, because a worker that holds only padding would divide by zero.
            sums = frozenset()
        normalizing.update(at for at, summed in sums if size >= summed)
        if any(size >= summed for _, summed in sums):
            return [_Dependencies(batch, sums=sums)] * len(eqn.outvars)
        return [_on_statistics(eqn, inputs, _Dependencies(batch, sums=sums))] * len(eqn.outvars)

    return jaxprs.walk(jaxpr, inputs, step, lambda _: _Dependencies(state=True))


def _on_statistics(eqn: Equation, inputs: list[_Dependencies], result: _Dependencies) -> _Dependencies:
    """Follows a running average, as in `m * old + (1 - m) * new` or `old + m * (new - old)`."""
    name = eqn.primitive.name
    size = eqn.outvars[0].aval.size
    full = [flow for flow, x in zip(inputs, eqn.invars, strict=True) if x.aval.size == size or name in _STACKS]
    state = any(flow.state for flow in full)
    scales = name in ("mul", "div") and any(x.aval.size == 1 for x in eqn.invars)
    decayed = any(flow.decayed for flow in full) or (state and scales)
    averaged = frozenset().union(*(flow.averaged for flow in full))
    if name in ("add", "sub") and decayed and len(full) == 2:
        averaged |= {location for location, _ in result.sums}
    return dataclasses.replace(result, state=state, decayed=decayed, averaged=averaged)


def _marked(jaxpr: Any, locations: Collection[_Location]) -> Any:
    """Returns the jaxpr with the equations at these locations in `SCOPE`."""
    if not locations:
        return jaxpr
    opened = jaxprs.opened(jaxpr)
    eqns = list(opened.eqns)
    for number in {location[0] for location in locations}:
        eqn = eqns[number]
        if (number,) in locations:
            scopes = eqn.source_info.name_stack.extend(SCOPE)
            eqns[number] = eqn.replace(source_info=eqn.source_info.replace(name_stack=scopes))
        else:
            inside = {location[1:] for location in locations if location[0] == number}
            eqns[number] = eqn.replace(params=eqn.params | {"jaxpr": _marked(_body(eqn), inside)})
    marked = opened.replace(eqns=eqns)
    return marked if opened is jaxpr else jaxpr.replace(jaxpr=marked)
