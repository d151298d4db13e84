"""The pattern of a norm that no packed product has taken: steps on rows, with a square root of a sum among them."""

from collections.abc import Iterator
from typing import Any

from jaxaccel.kernels import products_by_shard, programs
from jaxaccel.tracing.fusion import rows
from jaxaccel.tracing.fusion.flat import Graph, Match, Node, Value
from jaxaccel.tracing.fusion.rows import Chain, Matrix
from jaxaccel.tracing.fusion.translate import Translator

NAME = "norms"

_LEAST_WIDTH = 128
"""A shorter row does not fill the machine's accumulator with AVX-512."""


def find(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if node.name == "reduce_sum" and node not in graph.taken and (chain := _chain_around(node, graph)):
            translator = Translator(graph)
            program = translator.program(chain)
            if translator.fits:
                yield _match(chain, translator, program)


def _chain_around(reduction: Node, graph: Graph) -> Chain | None:
    """Returns the first chain to end that holds a reduction along the last axis and a square root."""
    (source,) = reduction.inputs
    if tuple(reduction.params["axes"]) != (len(source.shape) - 1,) or not source.size:
        return None
    width = source.shape[-1]
    if not _LEAST_WIDTH <= width <= programs.MOST_INPUTS:
        return None
    for end in sorted(_ends(reduction, graph), key=lambda value: value.producer.number if value.producer else 0):
        matrix = Matrix(source.shape)
        chain = rows.before(end, matrix, matrix.labels(end.shape), graph.taken)
        if reduction in chain.nodes and any(node.name in ("sqrt", "rsqrt") for node in chain.nodes):
            return chain
    return None


def _ends(reduction: Node, graph: Graph) -> Iterator[Value]:
    """Yields the whole matrices that follow from a reduction by steps on rows, and that another kind of step reads."""
    shape = reduction.inputs[0].shape
    seen = {reduction}
    waiting = [reduction]
    while waiting and len(seen) < rows.MOST_NODES:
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


def _match(chain: Chain, translator: Translator, program: programs.Program) -> Match:
    def native(*arrays: Any, partitioned: bool = False) -> list[Any]:
        operands = translator.arrays(arrays)
        options: dict[str, Any] = {"inputs": chain.matrix.width, "keep_input": True, "partitioned": partitioned}
        (result,) = products_by_shard.multiply(operands, program, [], row_shape=chain.matrix.row_shape, **options)
        return [chain.unpack(result)]

    return Match(
        NAME, "steps on rows", frozenset(chain.nodes), translator.operands, [chain.result], native, takes_shards=True
    )
