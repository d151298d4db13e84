"""Running a jaxpr with the matches of each pattern replaced, also in its loops and branches."""

import collections
import dataclasses
import functools
import graphlib
import heapq
import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxaccel.kernels import fusion
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.fusion import caches, flat, rotary
from jaxaccel.tracing.fusion.flat import Graph, Match, NearMiss, Node, Value
from jaxaccel.tracing.rebuilder import Rebuilder
from jaxaccel.tracing.walker import Site

Result = TypeVar("Result")

Pattern = Literal["attention", "convolutions", "products", "norms"]
PATTERNS = {name: importlib.import_module(f"jaxaccel.tracing.fusion.{name}") for name in get_args(Pattern)}
"""The module of each pattern, in the order in which they claim equations. Each defines `find` and `ANCHORS`."""

_ANCHORS = {primitive for pattern in PATTERNS.values() for primitive in pattern.ANCHORS}
"""A loop or a branch is searched only if it holds one of these primitives."""


@dataclasses.dataclass(frozen=True)
class Fusion:
    """One row of a report's `fusions`: equations of one kind that were fused, or nearly.

    Attributes:
      pattern: the name of the pattern, such as `"attention"` or `"products"`.
      is_fused: False for a near miss, which runs one equation at a time.
      note: what the fused call holds, or why a near miss was not fused.
      count: how often it occurs in the program. The body of a loop counts once.
    """

    pattern: str
    is_fused: bool
    note: str
    count: int


class Fuser(Rebuilder):
    """Replaces the matches of some patterns, and remembers what it found."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = [name for name in PATTERNS if name in patterns]
        self._found: collections.Counter[tuple[str, bool, str]] = collections.Counter()
        self._fuses_attention = "attention" in patterns

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        """What was fused, and what nearly was, in all that has been run so far."""
        return tuple(Fusion(*kind, count) for kind, count in self._found.items())

    def run(self, fn: Callable[[], Any]) -> Any:
        """Returns `fn()`, which is traced and then run with fusions."""
        if not self._patterns:
            return fn()
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), self.walk(jaxpr, []))

    def enters(self, site: Site[Any]) -> bool:
        """Whether a construct may hold a pattern. Custom derivatives and sharded `jit`s are left whole."""
        eqn = site.eqn
        if site.has_custom_derivative or eqn.primitive is fusion.primitive or jaxprs.is_sharded_jit(eqn):
            return False
        return any(inner.primitive.name in _ANCHORS for inner in jaxprs.within(eqn))

    def walk(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """Runs a jaxpr with each match replaced by its fused call, and returns its outputs."""
        graph = Graph(jaxprs.without_dead_code(jaxpr))
        matches = self._matches(graph) if graph.has_fixed_sizes else {}
        order = _schedule(graph, matches)
        if order is None:
            # Only fusions with several outputs can form a cycle.
            matches = {match: pattern for match, pattern in matches.items() if len(match.outputs) == 1}
            order = _schedule(graph, matches) or []
        self._found.update((pattern, True, match.summary) for match, pattern in matches.items())
        tables = rotary.tables(graph) if self._fuses_attention else set()
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for unit in order:
            if isinstance(unit, Match):
                arrays.update(zip(unit.outputs, _fused(unit, matches[unit], arrays), strict=True))
            else:
                flat.run_node(unit, arrays, rotary.computed_once if unit in tables else self._step)
        return flat.read(graph.outputs, arrays)

    def _matches(self, graph: Graph) -> dict[Match, str]:
        """Returns the matches that do not overlap, each with its pattern's name, and counts the near misses."""
        matches = {}
        for pattern in self._patterns:
            for found in PATTERNS[pattern].find(graph):
                if isinstance(found, NearMiss):
                    self._found[pattern, False, found.reason] += 1
                elif graph.taken.isdisjoint(found.nodes):
                    matches[found] = pattern
                    graph.claim(found)
        return matches

    def _step(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        if node.outputs and all(value.is_hidden for value in node.outputs):
            return _without_derivative(node, inputs)
        if self._fuses_attention and (scan := caches.carried(node.eqn)):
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


def _schedule(graph: Graph, matches: Collection[Match]) -> list[Node | Match] | None:
    """Returns what has to run, as near to the original order as the matches allow, or None if they form a cycle."""
    made_by = {value: match for match in matches for value in match.outputs}
    effects = [node for node in graph.nodes if jaxprs.has_effects(node.eqn)]
    previous = dict(zip(effects[1:], effects, strict=False))

    def makers(values: Sequence[Value]) -> list[Node | Match]:
        return [unit for value in values if (unit := made_by.get(value) or value.maker)]

    needs: dict[Node | Match, list[Node | Match]] = {}
    waiting = [*makers(graph.outputs), *effects]
    while waiting:
        unit = waiting.pop()
        if unit not in needs:
            needs[unit] = makers(_replaced(unit)[1] if isinstance(unit, Match) else unit.inputs)
            if isinstance(unit, Node) and unit in previous:
                needs[unit].append(previous[unit])
            waiting += needs[unit]

    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    positions = {unit: position for position, unit in enumerate(needs)}
    ready: list[tuple[int, int, Node | Match]] = []
    order = []
    while sorter.is_active():
        for unit in sorter.get_ready():
            number = min(node.number for node in unit.nodes) if isinstance(unit, Match) else unit.number
            heapq.heappush(ready, (number, positions[unit], unit))
        order.append(heapq.heappop(ready)[2])
        sorter.done(order[-1])
    return order


def _fused(match: Match, pattern: str, arrays: dict[Value, Any]) -> list[Any]:
    """Emits the fusion primitive for a match, with the replaced nodes as its reference, and returns its outputs."""
    nodes, read = _replaced(match)
    inputs = [value for value in read if value.literal is None]

    def reference(*given: Any) -> list[Any]:
        array_of = dict(zip(inputs, given, strict=True))
        for node in nodes:
            flat.run_node(node, array_of, lambda node, operands: jaxprs.bind(node.eqn, operands))
        return [array_of[value] for value in match.outputs]

    def native(*given: Any, **options: Any) -> Sequence[Any]:
        array_of = dict(zip(inputs, given, strict=True))
        arrays = (array_of[x] if x in array_of else jnp.asarray(x.constant, x.aval.dtype) for x in match.operands)
        return match.native(*arrays, **options)

    operands = flat.read(inputs, arrays)
    anchor = next((node for node in nodes if node.name in _ANCHORS), nodes[0])
    with source_info_util.user_context(anchor.eqn.source_info.traceback):
        jaxpr = jax.make_jaxpr(reference)(*operands)
        return fusion.fused(operands, name=pattern, reference=jaxpr, native=native, takes_shards=match.takes_shards)
