"""A jaxpr in normal form: one flat graph, in which each value knows its producer and its users.

Calls of `jit` are inlined, and identical reshapes and casts of one value are merged. A small function with a custom
derivative, such as `relu`, is opened so that patterns see its equations. It still runs whole, with its rule.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_EXPENSIVE = ("dot_general", "conv_general_dilated", "packed_matmul")
_DEDUPLICATED = ("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type")


@dataclasses.dataclass(eq=False)
class Value:
    """One array of the graph.

    Attributes:
      aval: its type.
      producer: the node that computes it, or None for an input or a constant.
      constant: its value, if it is a literal or a constant of the jaxpr.
      users: the nodes that read it.
      is_needed: whether it must exist even if no node reads it: it is returned, or a fusion takes it.
      wrapper: if it is the result of a function with a custom derivative, the call of that function.
      is_hidden: whether it exists only inside such a function.
    """

    aval: Any
    producer: "Node | None" = None
    constant: Any = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_needed: bool = False
    wrapper: "Node | None" = None
    is_hidden: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return tuple(self.aval.shape)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return int(self.aval.size)

    @property
    def dtype(self) -> str:
        """The name of its dtype, such as `"float32"`."""
        return str(getattr(self.aval, "dtype", ""))  # a token has none

    @property
    def maker(self) -> "Node | None":
        """The node that is run to compute it: its `wrapper` if it has one, and else its `producer`."""
        return self.wrapper or self.producer

    @property
    def literal(self) -> float | None:
        """Its value, if it is a real scalar that is known before the program runs, and else None."""
        if self.constant is None or isinstance(self.constant, jax.Array) or self.shape:
            return None
        return None if self.dtype.startswith("complex") else float(self.constant)


@dataclasses.dataclass(eq=False)
class Node:
    """One equation. A node's `number` is larger than those of the nodes that it depends on."""

    eqn: Equation
    inputs: list[Value]
    outputs: list[Value]
    number: int

    @property
    def name(self) -> str:
        """The name of the equation's primitive, such as `"reduce_sum"`."""
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Any:
        """The equation's parameters."""
        return self.eqn.params

    @property
    def keeps_order(self) -> bool:
        """Whether its one output holds the values of its one input, in the same row-major order."""
        if self.name not in ("reshape", "squeeze", "broadcast_in_dim", "transpose", "copy", "stop_gradient", "name"):
            return False
        (source,) = self.inputs
        (result,) = self.outputs
        order = self.params.get({"transpose": "permutation", "reshape": "dimensions"}.get(self.name, ""))
        moved = [axis for axis in order or () if source.shape[axis] != 1]
        return source.size == result.size and moved == sorted(moved)

    @property
    def is_view(self) -> bool:
        """Whether its one output holds the values of its one input, in any order."""
        return self.name == "transpose" or self.keeps_order

    @property
    def is_product(self) -> bool:
        """Whether it is a packed product or a convolution, which a pattern may join with the steps after it."""
        is_packed_convolution = self.name == "fusion" and self.params["name"] == "convolution"
        return is_packed_convolution or self.name in ("packed_matmul", "conv_general_dilated")

    @property
    def location(self) -> str:
        """The user's line of code as `" at file:line"`, to end a message with, or `""` if it is unknown."""
        line = source_info_util.summarize(self.eqn.source_info)
        return f" at {line}" if line else ""


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """Some nodes that a pattern found, and the native call that replaces them.

    Attributes:
      summary: what the call holds, in a few words, for the report.
      nodes: the nodes that it replaces. Nothing else may read their values, apart from `outputs`.
      operands: the values whose arrays `native` takes.
      outputs: the values whose arrays `native` returns.
      native: computes a list of the outputs from the operands, on a CPU. It is never differentiated or batched.
      takes_shards: whether `native` accepts `partitioned=True`, and then runs on each device's own shard.
    """

    summary: str
    nodes: frozenset[Node]
    operands: Sequence[Value]
    outputs: Sequence[Value]
    native: Callable[..., Sequence[Any]]
    takes_shards: bool = False


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """Equations that look like a pattern but are not fused, with the `reason` that the report shows."""

    reason: str


class Graph:
    """The normal form of a jaxpr.

    Attributes:
      inputs: the values of the jaxpr's inputs.
      nodes: its equations, in an order that they can run in.
      outputs: the values of its outputs.
      taken: the nodes that a match has claimed.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self._shared: dict[tuple[Any, ...], list[Value]] | None = {}
        self.inputs = [Value(x.aval) for x in jaxprs.opened(jaxpr).invars]
        self.outputs = self._add_body(jaxpr, self.inputs, source_info_util.new_name_stack())
        for value in self.outputs:
            value.is_needed = True
        self.taken: set[Node] = set()
        self._varying: dict[Value, frozenset[int]] = {}
        if self.has_fixed_sizes:
            for node in self.nodes:
                if (varying := self._varying_output(node)) is not None:
                    self._varying[node.outputs[0]] = varying

    @functools.cached_property
    def _types(self) -> set[Any]:
        values = itertools.chain(self.inputs, *(node.outputs for node in self.nodes))
        return {value.aval for value in values if hasattr(value.aval, "sharding")}

    @functools.cached_property
    def has_fixed_sizes(self) -> bool:
        """Whether no dimension is symbolic."""
        return all(type(size) is int for aval in self._types for size in aval.shape)

    @functools.cached_property
    def has_plain_types(self) -> bool:
        """Whether no dimension is symbolic, and no array is sharded by its type."""
        return self.has_fixed_sizes and not any(any(aval.sharding.spec) for aval in self._types)

    def run(self, inputs: Sequence[Any], step: Callable[[Node, list[Any]], Sequence[Any]]) -> list[Any]:
        """Runs every node through `step`, which returns a node's outputs from its inputs. Returns the outputs."""
        makers = {value.maker for node in self.nodes for value in node.outputs if not value.is_hidden}
        makers |= {node for node in self.nodes if jaxprs.has_effects(node.eqn)}
        arrays = dict(zip(self.inputs, inputs, strict=True))
        for node in sorted(filter(None, makers), key=lambda node: node.number):
            run_node(node, arrays, step)
        return read(self.outputs, arrays)

    @functools.cached_property
    def latest_products(self) -> dict[Value, int]:
        """Maps each value to the index of the last product node that it depends on, or to -1 if there is none."""
        latest: dict[Value, int] = collections.defaultdict(lambda: -1)
        for node in self.nodes:
            number = node.number if node.is_product else max(map(latest.__getitem__, node.inputs), default=-1)
            latest.update(dict.fromkeys(node.outputs, number))
        return latest

    def claim(self, match: Match) -> None:
        """Keeps later matches from taking the nodes of this one, or fusing away what it reads."""
        self.taken |= match.nodes
        for value in match.operands:
            value.is_needed = True

    def varying_axes(self, value: Value) -> frozenset[int]:
        """Returns the axes along which a value may change. Along the others it is a broadcast."""
        if value in self._varying:
            return self._varying[value]
        return frozenset(axis for axis, size in enumerate(value.shape) if size != 1)

    def _varying_output(self, node: Node) -> frozenset[int] | None:
        """Returns the axes that a node's output may vary along, or None if nothing is known of them."""
        if node.name == "iota":
            return self.varying_axes(node.outputs[0]) & {node.params["dimension"]}
        if node.name == "broadcast_in_dim":
            return frozenset(
                int(node.params["broadcast_dimensions"][axis]) for axis in self.varying_axes(node.inputs[0])
            )
        if node.name == "transpose":
            return frozenset(node.params["permutation"].index(axis) for axis in self.varying_axes(node.inputs[0]))
        if node.keeps_order and node.outputs[0].size:
            (source,) = node.inputs
            (result,) = node.outputs
            return self.varying_axes(result) - _constant_axes(source.shape, self.varying_axes(source), result.shape)
        if node.name in jaxprs.ELEMENTWISE and len(node.outputs) == 1:
            return frozenset().union(*map(self.varying_axes, node.inputs))
        return None

    def _add_body(self, jaxpr: Any, inputs: Sequence[Value], scopes: Any) -> list[Value]:
        def step(eqn: Equation, inputs: list[Value]) -> list[Value]:
            info = eqn.source_info.replace(name_stack=scopes + eqn.source_info.name_stack)
            return self._add(eqn.replace(source_info=info), inputs)

        return jaxprs.walk(jaxpr, inputs, step, lambda x: Value(jax.typeof(x), constant=x))

    def _add(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """Adds an equation's nodes, unless an identical one exists, and returns its outputs."""
        body, has_rule = (None, False) if eqn.primitive.name == "fusion" else jaxprs.plain_body(eqn)
        if body is not None and not has_rule:
            return self._add_body(body, inputs, eqn.source_info.name_stack)
        if body is not None and _is_small(body) and len(eqn.outvars) == 1:
            first = len(self.nodes)
            shared = self._shared
            self._shared = None  # Values inside the function are hidden, so none may be shared with the outside.
            (result,) = self._add_body(body, inputs, eqn.source_info.name_stack)
            self._shared = shared
            for value in (value for node in self.nodes[first:] for value in node.outputs):
                value.is_hidden = value is not result
            result.wrapper = Node(eqn, inputs, [result], len(self.nodes) - 1)
            return [result]
        node = Node(eqn, inputs, [], len(self.nodes))
        node.outputs = [Value(x.aval, node) for x in eqn.outvars]
        if self._shared is not None and node.name in _DEDUPLICATED and len(inputs) == 1:
            orders = (eqn.params.get(name) for name in ("dimensions", "permutation", "broadcast_dimensions"))
            key = node.name, inputs[0], node.outputs[0].aval, *(tuple(order or ()) for order in orders)
            if self._shared.setdefault(key, node.outputs) is not node.outputs:
                return self._shared[key]
        if self._shared is not None and node.name == "packed_matmul":
            # Uneven parts of one weight each ask for its whole product.
            operands = (value if value.literal is None else value.literal for value in inputs)
            key = node.name, *operands, *sorted(eqn.params.items())
            if self._shared.setdefault(key, node.outputs) is not node.outputs:
                return self._shared[key]
        for value in inputs:
            value.users.append(node)
        self.nodes.append(node)
        return node.outputs


def _is_small(body: Any) -> bool:
    """Whether a function only does cheap arithmetic, and both uses all of its inputs and computes its result."""
    eqns = list(jaxprs.equations(body))
    is_plain = all(eqn.primitive.name not in _EXPENSIVE and not eqn.effects for eqn in eqns)
    is_flat = all(jaxprs.plain_body(eqn)[0] is not None or not any(jaxprs.within(eqn)) for eqn in eqns)
    passes_input = bool(jaxprs.passed_through(jaxprs.Call("jit", body)))
    has_inputs = all(jaxprs.needed_inputs(body, [True] * len(jaxprs.outputs(body))))
    return bool(eqns) and is_plain and is_flat and has_inputs and not passes_input


def _constant_axes(shape: Sequence[int], varying: frozenset[int], reshaped: Sequence[int]) -> set[int]:
    """Returns the axes of a reshaped array that lie within a run of the first one's axes that it is constant along."""
    bounds, new_bounds = (list(itertools.accumulate(sizes, operator.mul, initial=1)) for sizes in (shape, reshaped))
    edges = [-1, *sorted(varying), len(shape)]
    runs = [(bounds[before + 1], bounds[after]) for before, after in itertools.pairwise(edges)]
    spans = enumerate(itertools.pairwise(new_bounds))
    return {axis for axis, (low, high) in spans if any(low % first == 0 and last % high == 0 for first, last in runs)}


def read(values: Iterable[Value], arrays: dict[Value, Any]) -> list[Any]:
    """Returns the array of each value: from `arrays`, or else its constant."""
    return [arrays.get(value, value.constant) for value in values]


def run_node(node: Node, arrays: dict[Value, Any], step: Callable[[Node, list[Any]], Sequence[Any]]) -> None:
    """Adds a node's outputs to `arrays`. `step` computes them, under the node's own scope and source line."""
    outputs = jaxprs.in_context(lambda _, inputs: step(node, inputs))(node.eqn, read(node.inputs, arrays))
    arrays.update(zip(node.outputs, outputs, strict=True))


def without_broadcasts(array: Any, varying: frozenset[int]) -> Any:
    """Returns one entry along each axis that an array does not vary along. XLA then never materializes the rest."""
    limits = [size if axis in varying else 1 for axis, size in enumerate(array.shape)]
    return array if tuple(limits) == array.shape else lax.slice(array, [0] * array.ndim, limits)
