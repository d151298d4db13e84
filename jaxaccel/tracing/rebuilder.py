"""A walk that traces a jaxpr again, and builds its control flow through JAX's public functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.loops import repeat
from jaxaccel.tracing import jaxprs, sharded
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.views import View
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker


class Rebuilder(Walker[Any]):
    """A value is an array, or a `View` of a packed weight. Bodies close over views, so no loop copies one."""

    def call(self, site: Site[Any], body: Body[Any], operands: list[Any]) -> Sequence[Any]:
        """Builds a `checkpoint` with the equation's own policy."""
        params = jaxprs.params(site.eqn)
        options = {"prevent_cse": bool(np.any(params["prevent_cse"])), "policy": params["policy"]}
        return list(jax.checkpoint(lambda: body(operands), **options)())

    def scan(self, site: Site[Any], step: ScanStep[Any], carry: list[Any], stacks: list[Any]) -> Sequence[Any]:
        """Builds a `scan`. A stack of packed weights is not scanned over: each step picks its layer by index."""
        if site.flow.length == 0:
            return [*carry, *(jnp.zeros(var.aval.shape, var.aval.dtype) for var in site.eqn.outvars[len(carry) :])]

        def body(carry: list[Any], scanned: tuple[jax.Array, list[Any]]) -> tuple[list[Any], list[Any]]:
            index, slices = scanned
            pairs = zip(stacks, slices, strict=True)
            return step(carry, [stack.pick(0, index) if isinstance(stack, View) else sliced for stack, sliced in pairs])

        params = jaxprs.params(site.eqn)
        scanned = jnp.arange(site.flow.length, dtype=jnp.int32), [None if isinstance(x, View) else x for x in stacks]
        if jaxprs.hides_effects(site.eqn) and not site.eqn.outvars:
            ordered = jax.tree.map(lambda x: jnp.flip(x, 0) if params["reverse"] else jnp.asarray(x), scanned)
            return repeat(site.flow.length, lambda i, _: body([], jax.tree.map(lambda x: x[i], ordered))[0], [])
        carry, stacked = lax.scan(body, carry, scanned, reverse=params["reverse"], unroll=params["unroll"])
        return [*carry, *stacked]

    def shard_map(self, site: Site[Any], body: Body[Any]) -> Sequence[Any]:
        """Builds a `shard_map`. A view goes in packed if it was packed for its spec, and else as floats."""
        flow = site.flow

        def as_block(value: Any, atom: Any, spec: Any) -> sharded.Block:
            packed = sharded.block(value, flow.options["mesh"], spec) if isinstance(value, View) else None
            return packed or sharded.Block(self.as_array(value, atom.aval, "it is sharded"), spec, lambda local: local)

        blocks = list(map(as_block, site.inputs, site.eqn.invars, flow.in_specs))

        def on_device(*local: Any) -> tuple[Any, ...]:
            return tuple(body([block.inside(x) for block, x in zip(blocks, local, strict=True)]))

        run = jax.shard_map(on_device, in_specs=tuple(block.spec for block in blocks), **flow.options)
        return list(run(*(block.operand for block in blocks)))

    def while_loop(self, site: Site[Any], condition: Body[Any], body: Body[Any], carry: list[Any]) -> Sequence[Any]:
        """Builds a `while_loop`, also one that has a condition for each example."""
        if not jaxprs.outputs(site.flow.condition)[0].aval.shape:
            return lax.while_loop(lambda carry: condition(carry)[0], body, carry)

        # `vmap` leaves a condition for each example. The loop runs while any holds, and the others keep their state.
        def step(carry: list[Any]) -> list[Any]:
            (is_running,) = condition(carry)
            masks = (lax.expand_dims(is_running, range(is_running.ndim, jnp.ndim(x))) for x in carry)
            return [jnp.where(mask, new, old) for mask, new, old in zip(masks, body(carry), carry, strict=True)]

        return lax.while_loop(lambda carry: condition(carry)[0].any(), step, carry)

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> Sequence[Any]:
        """Builds a `switch`."""
        return list(lax.switch(site.inputs[0], branches))

    def primitive(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        """Runs an equation unchanged."""
        return jaxprs.bind(eqn, inputs)
