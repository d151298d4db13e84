"""The pattern of a norm that no packed product has taken: steps on rows, with a square root of a sum among them."""

from collections.abc import Iterator

from jaxaccel.kernels import programs
from jaxaccel.tracing.fusion import rows
from jaxaccel.tracing.fusion.flat import Graph, Match, Node, Value
from jaxaccel.tracing.fusion.rows import Chain
from jaxaccel.tracing.fusion.translate import match_chain

ANCHORS = ("reduce_sum",)

_MIN_WIDTH = 128
"""A shorter row does not fill the machine's accumulator with AVX-512."""


def find(graph: Graph) -> Iterator[Match]:
    """Yields a match for each sum along a last axis that is part of a norm."""
    for node in graph.nodes:
        if node.name != "reduce_sum" or node in graph.taken:
            continue
        chain = _chain_around(node, graph)
        if chain and (match := match_chain(graph, chain, "steps on rows")):
            yield match


def _chain_around(reduction: Node, graph: Graph) -> Chain | None:
    """Returns the first chain to end that holds a reduction along the last axis and a square root."""
    (source,) = reduction.inputs
    if tuple(reduction.params["axes"]) != (len(source.shape) - 1,) or source.shape[-1] < _MIN_WIDTH:
        return None
    for end in sorted(_ends(reduction, graph), key=lambda value: value.producer.number if value.producer else 0):
        chain = rows.ending_in(end, graph.taken)
        if chain and reduction in chain.nodes and any(node.name in ("sqrt", "rsqrt") for node in chain.nodes):
            return chain
    return None


def _ends(reduction: Node, graph: Graph) -> Iterator[Value]:
    """Yields the whole matrices that follow from a reduction by steps on rows, and that another kind of step reads."""
    shape = reduction.inputs[0].shape
    seen = {reduction}
    waiting = [reduction]
    while waiting and len(seen) < rows.MAX_NODES:
        (value,) = waiting.pop(0).outputs
        onward = {user for user in value.users if user not in graph.taken and _stays_on_rows(user)}
        waiting += sorted(onward - seen, key=lambda node: node.number)
        seen |= onward
        is_last = value.is_needed or not onward.issuperset(value.users)
        if is_last and value.shape == shape and value.dtype in rows.FLOATS and not value.is_hidden:
            yield value


def _stays_on_rows(node: Node) -> bool:
    if node.name in programs.REDUCTIONS or node.name == "broadcast_in_dim" or rows.is_elementwise(node):
        return True
    return node.is_view and node.outputs[0].shape[-1:] in ((), (1,), node.inputs[0].shape[-1:])
