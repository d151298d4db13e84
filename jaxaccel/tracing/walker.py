"""The one walk over control flow, for values of any kind.

It knows which operands go to which body, and which results are only operands that come back. A subclass gets the
bodies as Python functions, in the form that `lax.scan`, `lax.while_loop` and `lax.switch` take. So it can build the
construct again, or run each body once to learn about it.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

V = TypeVar("V")
Body = Callable[[list[V]], list[V]]
ScanStep = Callable[[list[V], list[V]], tuple[list[V], list[V]]]
"""A scan's body: `(carry, slices) -> (carry, results)`. A stack that only passes through has None as its result."""


@dataclasses.dataclass(frozen=True)
class Site(Generic[V]):
    """One control-flow equation, with all its operands.

    Attributes:
      eqn: the equation.
      flow: its description from `Walker.flow`, such as a `jaxprs.Scan`.
      inputs: the walker's value for each operand.
    """

    eqn: Equation
    flow: Any
    inputs: list[V]

    @property
    def has_custom_derivative(self) -> bool:
        """Whether it is a function with a custom derivative."""
        return isinstance(self.flow, jaxprs.Call) and self.flow.kind.startswith("custom")


class Walker(abc.ABC, Generic[V]):
    """An interpreter of jaxprs on values of type `V`. A subclass says what each kind of equation does to them."""

    def walk(self, jaxpr: Any, inputs: Sequence[V]) -> list[V]:
        """Returns the outputs of a jaxpr on these inputs."""
        return jaxprs.walk(jaxpr, inputs, self.step, self.constant)

    def step(self, eqn: Equation, inputs: list[V]) -> Sequence[V]:
        """Returns an equation's outputs."""
        site = Site(eqn, self.flow(eqn), inputs)
        passed = _passed_through(site)
        outputs = self._enter(site, passed) if site.flow and self.enters(site) else self.primitive(eqn, inputs)
        return [inputs[passed[number]] if number in passed else x for number, x in enumerate(outputs)]

    def body(self, jaxpr: Any, inputs: Sequence[V], kind: str, passed: Collection[int] = ()) -> list[V]:
        """Returns the outputs of a body as they leave a construct of this kind, with None for the `passed` ones."""
        outputs = enumerate(zip(self.walk(jaxpr, inputs), jaxprs.outputs(jaxpr), strict=True))
        reason = f"it is returned from {kind}"
        nothing: Any = None
        return [nothing if number in passed else self.as_array(x, atom.aval, reason) for number, (x, atom) in outputs]

    def _enter(self, site: Site[V], passed: Collection[int]) -> Sequence[V]:
        eqn = site.eqn
        flow = site.flow
        inputs = site.inputs
        match flow:
            case jaxprs.Call("jit"):
                for_inputs, for_outputs = jaxprs.shardings(eqn)
                outputs = self.walk(flow.body, self._with_shardings(inputs, eqn.invars, for_inputs))
                return self._with_shardings(outputs, eqn.outvars, for_outputs)
            case jaxprs.Call():
                return self.call(site, lambda inputs: self.body(flow.body, inputs, flow.kind, passed), inputs)
            case jaxprs.Inline():
                return self.call(site, lambda inputs: self.walk(flow.body, inputs), [inputs[i] for i in flow.operands])
            case jaxprs.ShardMap():
                return self.shard_map(site, lambda inputs: self.body(flow.body, inputs, "shard_map"))
            case jaxprs.Cond():
                branches = [functools.partial(self.body, branch, inputs[1:], "cond") for branch in flow.branches]
                return self.cond(site, branches)
            case jaxprs.While():
                for_condition, for_body, carry = jaxprs.cut(inputs, flow.condition_constants, flow.body_constants)
                return self.while_loop(
                    site,
                    lambda carry: self.walk(flow.condition, [*for_condition, *carry]),
                    lambda carry: self._carried(self.walk(flow.body, [*for_body, *carry]), eqn),
                    self._carried(carry, eqn),
                )
        constants, carry, stacks = jaxprs.cut(inputs, flow.constants, flow.carried)
        passed_stacks = [number for number in passed if number >= flow.carried]

        def step(carry: list[V], slices: list[V]) -> tuple[list[V], list[V]]:
            outputs = self.body(flow.body, [*constants, *carry, *slices], "scan", passed_stacks)
            return outputs[: flow.carried], outputs[flow.carried :]

        return self.scan(site, step, self._carried(carry, eqn), stacks)

    def _carried(self, carry: Sequence[V], loop: Equation) -> list[V]:
        pairs = zip(carry, loop.outvars, strict=False)
        return [self.as_array(x, atom.aval, "it is the state of a loop") for x, atom in pairs]

    def _with_shardings(self, values: Sequence[V], atoms: Sequence[Any], shardings: Sequence[Any]) -> list[V]:
        triples = zip(values, atoms, shardings, strict=True)
        return [x if sharding is None else self.sharded(x, atom.aval, sharding) for x, atom, sharding in triples]

    # What a subclass may change.

    def constant(self, value: Any) -> V:
        """Returns what stands for a literal or a constant."""
        same: V = value
        return same

    def flow(self, eqn: Equation) -> Any:
        """Describes an equation that has bodies to enter, and returns None for any other."""
        return jaxprs.control_flow(eqn) or jaxprs.shard_map(eqn)

    def enters(self, site: Site[V]) -> bool:
        """Whether to go into a construct. Otherwise it counts as a primitive."""
        return True

    def as_array(self, value: V, aval: Any, reason: str) -> V:
        """Returns a value in a form that JAX can carry or return."""
        return value

    def sharded(self, value: V, aval: Any, sharding: Any) -> V:
        """Returns an operand or a result of a `jit`, with the sharding that the `jit` puts on it."""
        return value

    def call(self, site: Site[V], body: Body[V], operands: list[V]) -> Sequence[V]:
        """Runs any construct with one body but `jit`, which is always inlined."""
        return body(operands)

    def shard_map(self, site: Site[V], body: Body[V]) -> Sequence[V]:
        """Runs a `shard_map`, whose `body` takes one device's shard of each input. By default it is not entered."""
        return self.primitive(site.eqn, site.inputs)

    @abc.abstractmethod
    def scan(self, site: Site[V], step: ScanStep[V], carry: list[V], stacks: list[V]) -> Sequence[V]:
        """Returns the final carry and then the stacked results of a `scan` over `stacks`."""

    @abc.abstractmethod
    def while_loop(self, site: Site[V], condition: Body[V], body: Body[V], carry: list[V]) -> Sequence[V]:
        """Returns the final carry of a `while` loop."""

    @abc.abstractmethod
    def cond(self, site: Site[V], branches: Sequence[Callable[[], list[V]]]) -> Sequence[V]:
        """Returns the outputs of a `cond`. Each branch has its operands already, and the index is the first input."""

    @abc.abstractmethod
    def primitive(self, eqn: Equation, inputs: list[V]) -> Sequence[V]:
        """Returns the outputs of an equation that is not entered."""


def _passed_through(site: Site[Any]) -> dict[int, int]:
    """Maps each output that is an input, unchanged and not sharded on the way, to that input."""
    if not (passed := jaxprs.passed_through(site.flow)):
        return {}
    for_inputs, for_outputs = ([jaxprs.is_split(x) for x in side] for side in jaxprs.shardings(site.eqn))
    return {output: origin for output, origin in passed.items() if not (for_inputs[origin] or for_outputs[output])}
