"""What it costs to run equations again, in the tape's FLOPs."""

from collections.abc import Iterable

from jaxaccel.tape import convolutions, costs
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_FLOPS_PER_BYTE = 100
"""The charge for collectives and foreign calls, which have no count. An accelerator does about this many per byte."""


def flops(eqns: Iterable[Equation]) -> int:
    """Returns the FLOPs of some equations. A `while_loop` counts once, and a `cond` its most expensive branch."""
    return sum(map(_flops_of, eqns))


def is_collective(eqn: Equation) -> bool:
    """Returns whether an equation exchanges data between devices."""
    return costs.cost(eqn).kind == "collective"


def _flops_of(eqn: Equation) -> int:
    match flow := jaxprs.executed_flow(eqn):
        case jaxprs.Inline() | jaxprs.While():
            return flops(jaxprs.opened(flow.body).eqns)
        case jaxprs.Scan():
            return flow.length * flops(jaxprs.opened(flow.body).eqns)
        case jaxprs.Cond():
            return max(flops(jaxprs.opened(branch).eqns) for branch in flow.branches)
    if eqn.primitive.name == convolutions.PRIMITIVE:
        return convolutions.ConvolutionCounter().flops(eqn, frozenset())
    cost = costs.cost(eqn)
    if cost.flops is None or cost.kind == "collective":
        return _FLOPS_PER_BYTE * cost.bytes
    return cost.flops
