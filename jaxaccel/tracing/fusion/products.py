"""The pattern of packed products that read one input, with the steps on its rows before and elementwise ones after."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxaccel.formats.spec import FORMATS
from jaxaccel.kernels import products, products_by_shard, programs
from jaxaccel.tracing.fusion import rows
from jaxaccel.tracing.fusion.flat import Graph, Match, NearMiss, Node, Value
from jaxaccel.tracing.fusion.rows import Chain, Matrix
from jaxaccel.tracing.fusion.translate import Translator

ANCHORS = ("packed_matmul",)


def find(graph: Graph) -> Iterator[Match | NearMiss]:
    """Yields a match for each set of packed products that read one input and have one format."""
    latest = graph.latest_products
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if node.name != "packed_matmul" or node.params["implementation"] not in (None, "cpu"):
            continue
        if reason := _obstacle(node):
            yield NearMiss(reason)
        else:
            groups[node.inputs[0], node.params["format"], node.params["rotated"]].append(node)
    limit = programs.MAX_WEIGHTS
    batches = [group[first : first + limit] for group in groups.values() for first in range(0, len(group), limit)]
    for siblings in sorted(batches, key=lambda batch: batch[0].number):
        if found := _match(graph, siblings, latest):
            yield found


def _obstacle(product: Node) -> str | None:
    """Returns the reason that a packed product cannot be fused, or None."""
    x, *_, layer = product.inputs
    if product.params["mode"] == "transposed":
        return "the weight is multiplied along the axes that it was not packed for"
    if product.params["mode"] != "int8" or FORMATS[product.params["format"]].floats:
        return "its activations are not rounded to int8"
    if x.dtype not in rows.FLOATS:
        return f"its activations are {x.dtype}"
    pairing = product.params["pairing"]
    if layer.shape and not (pairing.has_shards and len(pairing.axes) == len(layer.shape) and None not in pairing.axes):
        return "its rows use different layers of a stack"
    if not (x.size and 1 < x.shape[-1] <= programs.MAX_INPUTS and product.params["width"] > 1):
        return f"it has no rows, one column, or over {programs.MAX_INPUTS} inputs"
    return None


def _input_chain(graph: Graph, siblings: Sequence[Node]) -> Chain:
    """Returns an empty chain that ends in the products' input, from before any views that only they read."""
    x = siblings[0].inputs[0]
    matrix = Matrix(x.shape)
    labels = matrix.labels(x.shape)
    readers = set(siblings)
    while (node := x.producer) and node not in graph.taken and readers.issuperset(x.users):
        is_widening = node.name == "convert_element_type" and node.inputs[0].dtype in ("bfloat16", x.dtype)
        if not (is_widening or node.is_view):
            break
        earlier = labels if is_widening else matrix.letters.backward(node, labels)
        if earlier is None or x.is_needed or x.wrapper:
            break
        readers.add(node)
        x = node.inputs[0]
        labels = earlier
    return Chain(matrix, {}, x, labels)


def _match(graph: Graph, siblings: list[Node], latest: dict[Value, int]) -> Match | NearMiss | None:
    """Returns the match of sibling products with the steps around them, or None if there is nothing to fuse."""

    def is_earlier(value: Value) -> bool:
        """Whether a value precedes these products. Reading a later one could make a cycle of fusions."""
        return latest[value] < siblings[0].number

    if not all(is_earlier(x) for node in siblings for x in node.inputs):
        return NearMiss("a weight is chosen by the product of another")
    before = _input_chain(graph, siblings)
    x = before.result
    core = {*siblings, *_views_between(x, siblings[0].inputs[0])}
    after_chains = [rows.after(product.outputs[0], is_earlier, graph.taken) for product in siblings]
    after_nodes = {node for chain in after_chains for node in chain.nodes}
    if not _reads(after_nodes, core, x):
        longer = rows.before(x, before.matrix, before.labels, graph.taken)
        before = longer if longer.computes else before
    rotated = siblings[0].params["rotated"]
    if not (before.nodes or after_nodes or rotated) and len(siblings) == 1:
        return None

    translator = Translator(graph)
    prologue = translator.program(before)
    epilogues = [
        translator.program(chain, product.outputs[0]) for product, chain in zip(siblings, after_chains, strict=True)
    ]
    if not translator.fits:
        return NearMiss("it has too many steps around it")
    keeps_input = bool(before.nodes) and (x.is_needed or not core.issuperset(x.users))
    results = [*after_chains, before] if keeps_input else after_chains
    operands = translator.operands

    def native(*arrays: Any, partitioned: bool = False) -> list[Any]:
        leaves = iter(arrays[len(operands) :])
        weights = [
            products.Product(next(leaves), next(leaves), next(leaves), next(leaves), node.params["width"], program)
            for node, program in zip(siblings, epilogues, strict=True)
        ]
        matrices = products_by_shard.multiply(
            translator.arrays(arrays[: len(operands)]),
            prologue,
            weights,
            format=siblings[0].params["format"],
            rotated=rotated,
            row_shape=before.matrix.row_shape,
            pairings=[node.params["pairing"] for node in siblings],
            partitioned=partitioned,
            inputs=before.matrix.width,
            keep_input=keeps_input,
        )
        return [chain.unpack(matrix) for chain, matrix in zip(results, matrices, strict=True)]

    return Match(
        _summary(len(siblings), before, bool(after_nodes)),
        frozenset(core | after_nodes | before.nodes.keys()),
        operands + [leaf for node in siblings for leaf in node.inputs[1:]],
        [chain.result for chain in results],
        native,
        takes_shards=True,
    )


def _views_between(source: Value, view: Value) -> Iterator[Node]:
    while view is not source and view.producer:
        yield view.producer
        view = view.producer.inputs[0]


def _reads(nodes: Collection[Node], core: Collection[Node], x: Value) -> bool:
    """Whether any of the nodes depends on `x` other than through the products."""
    seen = set(nodes)
    waiting = list(nodes)
    while waiting and x.producer:
        for value in waiting.pop().inputs:
            if value is x:
                return True
            earlier = value.producer
            if earlier and earlier.number > x.producer.number and earlier not in seen and earlier not in core:
                seen.add(earlier)
                waiting.append(earlier)
    return False


def _summary(weights: int, before: Chain, has_after: bool) -> str:
    words = [f"{weights} weights" if weights > 1 else "1 weight"]
    if before.nodes:
        words.append("a norm before" if before.reduces else "steps before")
    if has_after:
        words.append("steps after")
    return ", ".join(words)
