"""Computing the sines and cosines of rotary positions once. XLA would compute them again for each head and layer."""

from typing import Any

from jax import lax

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.fusion.flat import Graph, Node, Value

_MAX_STEPS = 4


def tables(graph: Graph) -> set[Node]:
    """Returns the nodes of the sines and cosines that are broadcast or concatenated within a few steps."""
    waves = (node for node in graph.nodes if node.name in ("sin", "cos") and graph.has_plain_types)
    return {node for node in waves if _grows(node.outputs[0], _MAX_STEPS)}


def computed_once(node: Node, inputs: list[Any]) -> list[Any]:
    """Runs a node behind a barrier, which keeps XLA from fusing it into each of its users."""
    return list(lax.optimization_barrier(jaxprs.bind(node.eqn, inputs)))


def _grows(value: Value, steps: int) -> bool:
    cheap = (user for user in value.users if user.name in (*jaxprs.ELEMENTWISE, "broadcast_in_dim") or user.is_view)
    results = [user.outputs[0] for user in cheap]
    is_joined = any(user.name == "concatenate" for user in value.users)
    return is_joined or any(x.size > value.size or (steps > 1 and _grows(x, steps - 1)) for x in results)
