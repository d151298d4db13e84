"""Writing a stack of caches in place, where a `scan` over layers takes each cache in and returns it updated.

XLA copies each layer's cache out of the stack and into a new one. So the stack is carried instead, and each step
writes only its new positions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.fusion.flat import Graph, Node
from jaxaccel.tracing.jaxprs import Equation


def carried(eqn: Equation) -> Callable[..., list[Any]] | None:
    """Returns a function that runs a `scan` with its stacks of caches in the carry, or None if it has no such stack."""
    flow = jaxprs.control_flow(eqn)
    if not isinstance(flow, jaxprs.Scan) or not flow.length:
        return None
    if not any(inner.primitive.name in ("dynamic_update_slice", "scatter") for inner in jaxprs.within(eqn)):
        return None
    graph = Graph(jaxprs.without_dead_code(flow.body))
    _, _, scanned = jaxprs.cut(graph.inputs, flow.constants, flow.carried)
    stacked = graph.outputs[flow.carried :]
    writes: dict[Node, int] = {}
    for number, cache in enumerate(scanned):
        if len(cache.users) != 1 or cache.is_needed:
            continue
        (user,) = cache.users
        if _is_write(user) and user.inputs[0] is cache and user.outputs[0] in stacked:
            writes[user] = number
    if not writes or not graph.has_plain_types or any(x.aval.manual_axis_type.varying for x in eqn.outvars):
        return None

    def run(*inputs: Any) -> list[Any]:
        constants, carry, stacks = jaxprs.cut(inputs, flow.constants, flow.carried)
        caches = [stacks[number] for number in writes.values()]
        others = [None if number in writes.values() else stack for number, stack in enumerate(stacks)]

        def body(state: tuple[list[Any], list[Any]], step: tuple[jax.Array, list[Any]]) -> Any:
            layer, slices = step
            carry, caches = state
            written = dict(zip(writes, caches, strict=True))

            def write_or_bind(node: Node, operands: list[Any]) -> Sequence[Any]:
                if node not in written:
                    return jaxprs.bind(node.eqn, operands)
                written[node] = _write(node, written[node], layer, operands[1:])
                return [lax.dynamic_index_in_dim(written[node], layer, keepdims=False)]

            outputs = graph.run([*constants, *carry, *slices], write_or_bind)
            rest = [None if x.producer in written else y for x, y in zip(stacked, outputs[flow.carried :], strict=True)]
            return (outputs[: flow.carried], list(written.values())), rest

        steps = jnp.arange(flow.length, dtype=jnp.int32), others
        options = {name: jaxprs.params(eqn)[name] for name in ("reverse", "unroll")}
        (carry, caches), rest = lax.scan(body, (carry, caches), steps, **options)
        final: dict[Node | None, Any] = dict(zip(writes, caches, strict=True))
        return [*carry, *(final.get(x.producer, y) for x, y in zip(stacked, rest, strict=True))]

    return run


def _is_write(node: Node) -> bool:
    return node.name in ("dynamic_update_slice", "scatter") and not node.outputs[0].wrapper


def _write(node: Node, stack: jax.Array, layer: jax.Array, operands: Sequence[Any]) -> jax.Array:
    """Returns the stack with a node's update made in one layer."""
    if node.name == "dynamic_update_slice":
        update, *starts = operands
        starts = [layer, *(_as_int32(start) for start in starts)]
        return lax.dynamic_update_slice(stack, update[None], starts, allow_negative_indices=False)
    indices, updates = operands
    numbers = node.params["dimension_numbers"]
    layers = jnp.broadcast_to(layer, (*indices.shape[:-1], 1))

    def shifted(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in axes)

    return lax.scatter(
        stack,
        jnp.concatenate([layers, _as_int32(indices)], axis=-1),
        updates,
        numbers._replace(
            inserted_window_dims=(0, *shifted(numbers.inserted_window_dims)),
            scatter_dims_to_operand_dims=(0, *shifted(numbers.scatter_dims_to_operand_dims)),
            operand_batching_dims=shifted(numbers.operand_batching_dims),
        ),
        unique_indices=node.params["unique_indices"],
        mode=node.params["mode"],
    )


def _as_int32(indices: Any) -> jax.Array:
    """Returns indices as int32. One beyond that range saturates, so it stays out of bounds for every array."""
    limits = jnp.iinfo(jnp.int32)
    source_limits = jnp.iinfo(jax.typeof(indices).dtype)
    return jnp.clip(indices, max(limits.min, source_limits.min), min(limits.max, source_limits.max)).astype(jnp.int32)
