"""Running a jaxpr with the matches of each pattern replaced, also in its loops and branches."""

import collections
import dataclasses
import functools
import graphlib
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxaccel.kernels import fusion
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.fusion import attention, caches, convolutions, flat, norms, products, rotary
from jaxaccel.tracing.fusion.flat import Graph, Match, NearMiss, Node, Value
from jaxaccel.tracing.rebuilder import Rebuilder
from jaxaccel.tracing.walker import Site

Result = TypeVar("Result")

PATTERNS: dict[str, Callable[[Graph], Iterator[Match | NearMiss]]] = {
    attention.NAME: attention.find,
    convolutions.NAME: convolutions.find,
    products.NAME: products.find,
    norms.NAME: norms.find,
}
"""In the order in which they are looked for."""

_ANCHORS = ("dot_general", "conv_general_dilated", "packed_matmul", "reduce_sum")
"""A jaxpr without any of these holds no pattern."""


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Equations of one kind that were fused, or nearly.

    Attributes:
      pattern: `"attention"`, `"convolutions"`, `"products"` or `"norms"`.
      is_fused: False for a near miss, which runs one equation at a time.
      note: what the fused call holds, or what kept a near miss out.
      count: how often it stands in the program. The body of a loop counts once.
    """

    pattern: str
    is_fused: bool
    note: str
    count: int


class Fuser(Rebuilder):
    """Replaces the matches of some patterns, and remembers what it found."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = [find for name, find in PATTERNS.items() if name in patterns]
        self._found: collections.Counter[tuple[str, bool, str]] = collections.Counter()
        self._serves_attention = attention.NAME in patterns

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        return tuple(Fusion(*kind, count) for kind, count in self._found.items())

    def run(self, fn: Callable[[], Any]) -> Any:
        """Returns `fn()`, which is traced and then run with fusions."""
        if not self._patterns:
            return fn()
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), self.walk(jaxpr, []))

    def enters(self, site: Site[Any]) -> bool:
        eqn = site.eqn
        if site.has_own_rule or eqn.primitive is fusion.primitive or jaxprs.is_placed(eqn):
            return False
        return any(inner.primitive.name in _ANCHORS for inner in jaxprs.within(eqn))

    def walk(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        graph = Graph(jaxprs.without_dead_code(jaxpr))
        matches = self._matches(graph) if graph.has_fixed_sizes else []
        order = _schedule(graph, matches)
        if order is None:
            # Only fusions with several outputs can wait for each other.
            matches = [match for match in matches if len(match.outputs) == 1]
            order = _schedule(graph, matches) or []
        self._found.update((match.pattern, True, match.summary) for match in matches)
        tables = rotary.tables(graph) if self._serves_attention else set()
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for unit in order:
            if isinstance(unit, Match):
                arrays.update(zip(unit.outputs, _fused(unit, arrays), strict=True))
            else:
                flat.run_node(unit, arrays, rotary.computed_once if unit in tables else self._step)
        return flat.read(graph.outputs, arrays)

    def _matches(self, graph: Graph) -> list[Match]:
        matches: list[Match] = []
        for find in self._patterns:
            for found in find(graph):
                if isinstance(found, NearMiss):
                    self._found[found.pattern, False, found.reason] += 1
                elif graph.taken.isdisjoint(found.nodes):
                    matches.append(found)
                    graph.claim(found)
        return matches

    def _step(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        if node.outputs and all(value.is_hidden for value in node.outputs):
            return _without_derivative(node, inputs)
        if self._serves_attention and (scan := caches.carried(node.eqn)):
            return self.walk(jax.make_jaxpr(scan)(*inputs), inputs)
        return self.step(node.eqn, inputs)


def with_fusions(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `fn` with every pattern fused, for a function that calls the kernels itself."""
    return functools.wraps(fn)(lambda *args: Fuser(PATTERNS).run(lambda: fn(*args)))


def _without_derivative(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Runs a node from inside a function with a custom derivative, which may be there because the node has none.

    Only a native call reads its outputs. The derivative of that call comes from the function's own rule.
    """
    run = jax.custom_jvp(lambda *inputs: jaxprs.bind(node.eqn, inputs))

    def rule(primals: Sequence[Any], _: Any) -> tuple[list[Any], Any]:
        outputs = run(*primals)
        return outputs, jax.custom_derivatives.zero_from_primal(outputs)

    run.defjvp(rule)
    return run(*inputs)


def _replaced(match: Match) -> tuple[list[Node], list[Value]]:
    """Returns the nodes that compute a match's outputs in their order, and all values that they or its call read."""
    nodes: set[Node] = set()
    inputs = dict.fromkeys(match.operands)
    waiting = list(match.outputs)
    while waiting:
        value = waiting.pop()
        if value.producer not in match.nodes:
            inputs[value] = None
        elif (node := value.maker) and node not in nodes:
            nodes.add(node)
            waiting += node.inputs
    return sorted(nodes, key=lambda node: node.number), list(inputs)


def _schedule(graph: Graph, matches: Sequence[Match]) -> list[Node | Match] | None:
    """Returns what has to run, as near to its first order as the matches allow, or None if no order exists."""
    made_by = {value: match for match in matches for value in match.outputs}
    effects = [node for node in graph.nodes if jaxprs.has_effects(node.eqn)]
    previous = dict(zip(effects[1:], effects, strict=False))

    def makers(values: Sequence[Value]) -> list[Node | Match]:
        return [unit for value in values if (unit := made_by.get(value) or value.maker)]

    needs: dict[Node | Match, list[Node | Match]] = {}
    waiting = [*makers(graph.outputs), *effects]
    while waiting:
        if (unit := waiting.pop()) not in needs:
            needs[unit] = makers(_replaced(unit)[1] if isinstance(unit, Match) else unit.inputs)
            needs[unit] += [previous[unit]] if isinstance(unit, Node) and unit in previous else []
            waiting += needs[unit]

    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    places = {unit: place for place, unit in enumerate(needs)}
    ready: list[tuple[int, int, Node | Match]] = []
    order = []
    while sorter.is_active():
        for unit in sorter.get_ready():
            number = min(node.number for node in unit.nodes) if isinstance(unit, Match) else unit.number
            heapq.heappush(ready, (number, places[unit], unit))
        order.append(heapq.heappop(ready)[2])
        sorter.done(order[-1])
    return order


def _fused(match: Match, arrays: dict[Value, Any]) -> list[Any]:
    nodes, read = _replaced(match)
    inputs = [value for value in read if value.literal is None]

    def reference(*given: Any) -> list[Any]:
        own = dict(zip(inputs, given, strict=True))
        for node in nodes:
            flat.run_node(node, own, lambda node, operands: jaxprs.bind(node.eqn, operands))
        return [own[value] for value in match.outputs]

    def native(*given: Any, **options: Any) -> Sequence[Any]:
        own = dict(zip(inputs, given, strict=True))
        arrays = (own[x] if x in own else jnp.asarray(x.constant, x.aval.dtype) for x in match.operands)
        return match.native(*arrays, **options)

    operands = flat.read(inputs, arrays)
    anchor = next((node for node in nodes if node.name in _ANCHORS), nodes[0])
    with source_info_util.user_context(anchor.eqn.source_info.traceback):
        jaxpr = jax.make_jaxpr(reference)(*operands)
        return fusion.fused(
            operands, name=match.pattern, reference=jaxpr, native=native, takes_shards=match.takes_shards
        )
