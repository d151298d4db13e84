"""A function as one list of operations, with a list of its own for each `scan` and `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable
from jax.extend import source_info_util

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program.

    Attributes:
      aval: its type.
      constant: its value, if it is a literal or the function closes over it.
      path: the path of the parameter that it is, or that it is computed from alone.
      is_active: whether it gets a cotangent: it depends on what is trained, and the loss depends on it.
      split: maps the name and size of each mesh axis that shards it to the array's axis.
    """

    aval: Any
    constant: Any = None
    path: str | None = None
    is_active: bool = False
    split: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Operation:
    """An equation of the program.

    Attributes:
      eqn: the equation, with the named scopes of the calls that were inlined around it.
      inputs: the values that it reads.
      outputs: the values that it writes.
      flow: for a `scan` or a `shard_map`, its description from `jaxprs`, and else None.
      body: for a `scan` or a `shard_map`, its body, and else None.
      slice_links: a cache of the results of `resizing.link_for`, by the sliced axes of the inputs.
    """

    eqn: Equation
    inputs: list[Value]
    outputs: list[Value]
    flow: Any = None
    body: "Program | None" = None
    slice_links: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of its primitive."""
        return str(self.eqn.primitive.name)

    @property
    def is_active(self) -> bool:
        """Whether the backward pass goes through it."""
        return any(x.is_active for x in self.outputs) and any(x.is_active for x in self.inputs)

    def body_edges(self) -> Iterator[tuple[Value, Value]]:
        """Yields each value that enters the body, leaves it or is carried around it, with the value it becomes."""
        assert self.body is not None
        yield from zip(self.inputs[len(self.inputs) - len(self.body.inputs) :], self.body.inputs, strict=True)
        results = zip(self.body.outputs, self.outputs, strict=True)
        yield from ((inner, outer) for inner, outer in results if inner is not None)
        if isinstance(self.flow, jaxprs.Scan):
            yield from zip(self.body.outputs[: self.flow.carried], self.body.inputs, strict=False)


@dataclasses.dataclass(eq=False)
class Program:
    """A function, or the body of a `scan` or a `shard_map`, as a flat list of operations.

    The body of a `scan` takes the carry and the slices, and reads its constants from the program around it. Its output
    is None for a stack that only passes through.
    """

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    @functools.cached_property
    def last_use(self) -> dict[Value, int]:
        """The index of the last operation that reads each value. Outputs count as read after all operations."""
        uses = {x: number for number, operation in enumerate(self.operations) for x in operation.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.operations))

    def nested(self) -> Iterator[Operation]:
        """Yields every operation, each before those of its body."""
        for operation in self.operations:
            yield operation
            if operation.body:
                yield from operation.body.nested()

    def dataflow(self) -> tuple[Any, ...]:
        """Returns the operations and their connections, without shapes. A plan suits all programs that share these.

        The primitives inside an operation count too, since a branch that gains a print may no longer be recomputed.
        """
        numbers = {x: number for number, x in enumerate(self.inputs)}
        rows = []
        for operation in self.nested():
            inner = () if operation.body else tuple(eqn.primitive.name for eqn in jaxprs.within(operation.eqn))
            rows.append((operation.name, inner, *map(numbers.get, operation.inputs)))
            for x in (*operation.outputs, *(operation.body.inputs if operation.body else ())):
                numbers[x] = len(numbers)
        return tuple(rows)


def flatten(jaxpr: Any, keep_checkpoints: bool = False) -> Program:
    """Returns a closed jaxpr as a program. It inlines `jit`, and `jax.checkpoint` too unless `keep_checkpoints`."""
    flattener = _Flattener(keep_checkpoints)
    inputs = list(map(Value, jaxpr.in_avals))
    outputs = flattener.walk(jaxpr, inputs)
    return Program(inputs, flattener.operations, outputs)


def mark_active(program: Program, trained: Sequence[Value], losses: Sequence[Value]) -> None:
    """Sets `is_active` on the values between the trained inputs and the differentiated outputs."""
    forward: dict[Any, list[Any]] = {}
    backward: dict[Any, list[Any]] = {}
    for operation in program.nested():
        edges: list[tuple[Any, Any]] = []
        if operation.body:
            edges += operation.body_edges()
        elif operation.name != "stop_gradient":
            edges += [(x, operation) for x in operation.inputs]
            edges += [(operation, x) for x in operation.outputs]
            edges += [(operation, x) for x in operation.inputs if is_ref(x)]
        for source, target in edges:
            if not isinstance(target, Value) or _holds_floats(target):
                forward.setdefault(source, []).append(target)
                backward.setdefault(target, []).append(source)
    for found in _reachable(trained, forward) & _reachable(losses, backward):
        if isinstance(found, Value):
            found.is_active = True


def mark_paths(program: Program) -> None:
    """Passes the paths of the inputs on to the values that are made from one of them alone, such as slices."""
    for operation in program.nested():
        sources = [x for x in operation.inputs if x.constant is None]
        if operation.body:
            for outer, inner in zip(operation.inputs[::-1], operation.body.inputs[::-1], strict=False):
                inner.path = outer.path
        elif len(sources) == 1:
            for x in operation.outputs:
                x.path = sources[0].path


def is_ref(value: Value) -> bool:
    """Returns whether a value is a mutable `jax.Ref`."""
    return isinstance(value.aval, jax.ref.AbstractRef)


def _holds_floats(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jnp.issubdtype(value.aval.dtype, jnp.inexact)


def _reachable(starts: Sequence[Value], edges: dict[Any, list[Any]]) -> set[Any]:
    found: set[Any] = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _offloads(checkpoint: Equation) -> bool:
    """Returns whether a checkpoint's policy moves residuals to the host, which no plan of ours does."""
    policy = jaxprs.params(checkpoint).get("policy")
    return callable(policy) and any(
        isinstance(policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params), Offloadable)
        for eqn in jaxprs.within(checkpoint)
    )


class _Flattener(Walker[Value]):
    """Collects the operations of a jaxpr, and of the calls that it inlines."""

    def __init__(self, keep_checkpoints: bool) -> None:
        self.operations: list[Operation] = []
        self._keep_checkpoints = keep_checkpoints
        self._scopes = source_info_util.new_name_stack()

    def constant(self, value: Any) -> Value:
        return Value(jax.typeof(value), constant=value)

    def step(self, eqn: Equation, inputs: list[Value]) -> Sequence[Value]:
        outer = self._scopes
        self._scopes = outer + eqn.source_info.name_stack
        outputs = super().step(eqn, inputs)
        self._scopes = outer
        return outputs

    def enters(self, site: Site[Value]) -> bool:
        match site.flow:
            case jaxprs.Call("jit"):
                return bool(site.eqn.primitive.name != "fusion")  # inlined, it would lose its native call
            case jaxprs.Call("checkpoint"):
                is_backward = site.eqn.params.get("differentiated")
                return not (self._keep_checkpoints or is_backward or _offloads(site.eqn))
            case jaxprs.Scan():
                steps_through_refs = any(map(is_ref, site.inputs[site.flow.constants :]))
                return site.eqn.primitive.name == "scan" and site.flow.length > 0 and not steps_through_refs
        return isinstance(site.flow, jaxprs.ShardMap)

    def sharded(self, value: Value, aval: Any, sharding: Any) -> Value:
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_explicit
        place: Callable[..., Any] = jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint
        return self.walk(jax.make_jaxpr(lambda x: place(x, sharding))(value.aval), [value])[0]

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        scoped = eqn.replace(source_info=eqn.source_info.replace(name_stack=self._scopes))
        self.operations.append(Operation(scoped, inputs, [Value(x.aval) for x in eqn.outvars]))
        return self.operations[-1].outputs

    def scan(self, site: Site[Value], step: ScanStep[Value], carry: list[Value], stacks: list[Value]) -> list[Value]:
        def body(inputs: list[Value]) -> list[Value]:
            new_carry, results = step(inputs[: len(carry)], inputs[len(carry) :])
            return new_carry + results

        return self._with_body(site, body, site.flow.constants)

    def shard_map(self, site: Site[Value], body: Body[Value]) -> list[Value]:
        return self._with_body(site, body, 0)

    def while_loop(self, *_: Any) -> NoReturn:
        raise AssertionError("a while_loop is one operation")

    def cond(self, *_: Any) -> NoReturn:
        raise AssertionError("a cond is one operation")

    def _with_body(self, site: Site[Value], body: Body[Value], constants: int) -> list[Value]:
        results = self.primitive(site.eqn, site.inputs)
        outer = self.operations
        inputs = [Value(x.aval) for x in jaxprs.opened(site.flow.body).invars[constants:]]
        self.operations = []
        self._scopes = source_info_util.new_name_stack()
        outputs = body(inputs)
        outer[-1].flow = site.flow
        outer[-1].body = Program(inputs, self.operations, outputs)
        self.operations = outer
        return results
