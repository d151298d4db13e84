"""Running a jaxpr that was traced with floats, on packed weights or with 16-bit products.

Equations that no packed weight reaches run as they stand. Control flow that one does reach is built again through
JAX's public functions, with the weights in its closure, so that no loop carries or slices them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxaccel.formats.array import is_packed
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.formats.shards import with_sharding, without_explicit_axes
from jaxaccel.kernels.primitive import with_other_inputs_fixed
from jaxaccel.tracing import derived, experts, jaxprs, narrow, packed_ops, sharded, uses
from jaxaccel.tracing.contractions import Contractor
from jaxaccel.tracing.derived import Derived
from jaxaccel.tracing.fusion.replace import Fuser
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.rebuilder import Rebuilder
from jaxaccel.tracing.views import View, follow
from jaxaccel.tracing.walker import Body, ScanStep, Site

JIT_NAMES = {None: "accelerated", "int8": "accelerated_int8", "float": "accelerated_float"}
"""The name of the `jit` that `with_packed_weights` makes, for each value of its `activations`.

A nested one is traced with floats. So the outer one rewrites its products, and finds the setting by this name.
"""
_ACTIVATIONS = {name: activations for activations, name in JIT_NAMES.items()}


def trace(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """Returns the jaxpr of `fn(*inputs)` with floats in place of packed weights and views, and its result's shapes."""
    return jax.make_jaxpr(fn, return_shape=True)(*map(_stand_in, inputs))


def _stand_in(value: Any) -> Any:
    """Returns the type of the floats that a weight stands for, and any other value as it is."""
    if isinstance(value, FloatWeight):
        return jax.ShapeDtypeStruct(value.shape, value.compute_dtype)
    packed = value.source if isinstance(value, View) else value
    if not is_packed(packed):
        return value
    leaf = jax.typeof(packed.exponent)
    if leaf.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    sharding = packed_ops.float_sharding(value if isinstance(value, View) else View.of(value), leaf.sharding)
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, manual_axis_type=leaf.manual_axis_type)


def run_packed(
    jaxpr: Any, result: Any, inputs: Sequence[Any], activations: str | None, products: str | None, fuser: Fuser
) -> Any:
    """Runs what `trace` returned for these inputs. A packed weight that the function returns stays packed.

    Args:
      jaxpr: the function, traced with floats.
      result: the shapes of its result.
      inputs: arrays and packed weights.
      activations: as for `matmul`.
      products: the dtype that the operands of float32 matmuls are narrowed to.
      fuser: replaces patterns, once the packed products are in place.
    """
    packed: dict[int, Any] = {}

    def arrays() -> list[Any]:
        rewriter = _Rewriter(activations, products)
        outputs = rewriter.walk(jaxpr, [View.of(x) if is_packed(x) else x for x in inputs])
        packed.update({number: x.source for number, x in enumerate(outputs) if isinstance(x, View) and x.is_whole})
        return [rewriter.floats(x, jaxpr.out_avals[number]) for number, x in enumerate(outputs) if number not in packed]

    floats = iter(fuser.run(arrays))
    leaves = [packed[number] if number in packed else next(floats) for number in range(len(jaxpr.out_avals))]
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


def _sharded_as(value: jax.Array, aval: Any) -> jax.Array:
    """Returns the value with the sharding in the type of the result that it replaces, on a mesh with explicit axes."""
    if aval.sharding.mesh.explicit_axes and jax.typeof(value).sharding != aval.sharding:
        return jax.sharding.reshard(value, aval.sharding)
    return value


def _by_xla(fn: Callable[..., jax.Array], aval: Any) -> Callable[..., jax.Array]:
    """Wraps a function so that its result has the sharding of this type, and XLA shards its own operations."""
    return without_explicit_axes(fn, aval.sharding)


class _Rewriter(Rebuilder):
    """Replays a jaxpr on values that are arrays, views of packed weights, or deferred equations on those."""

    def __init__(self, activations: str | None, products: str | None = None) -> None:
        self._activations = activations
        self._products = products

    def walk(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.walk(jaxpr, inputs, self.step, self.constant, experts.joined(jaxpr))

    def step(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        if self._activations is None and (nested_activations := _ACTIVATIONS.get(eqn.params.get("name"))):
            return _Rewriter(nested_activations, self._products).step(eqn, inputs)
        return jaxprs.in_context(super().step)(eqn, inputs)

    def enters(self, site: Site[Any]) -> bool:
        if any(map(derived.is_weight, site.inputs)):
            return True
        keeps_precision = site.has_custom_derivative or isinstance(site.flow, jaxprs.ShardMap)
        return (
            self._products is not None and not keeps_precision and any(map(narrow.applies_to, jaxprs.within(site.eqn)))
        )

    def as_array(self, value: Any, aval: Any, reason: str) -> Any:
        return self.floats(value, aval)

    def floats(self, value: Any, aval: Any) -> Any:
        """Returns a weight's values, or any other value as it is."""
        if isinstance(value, Derived):
            return jaxprs.in_context(self._run)(value.eqn, list(value.inputs))[value.output]
        if not isinstance(value, View):
            return value
        floats = _by_xla(lambda view: packed_ops.expand(view, aval.shape), aval)(value)
        missing = aval.manual_axis_type.varying - jax.typeof(floats).manual_axis_type.varying
        return lax.pcast(floats, tuple(missing), to="varying") if missing else floats

    def _materialized(self, values: Sequence[Any]) -> list[Any]:
        """Returns the values, with the deferred equations among them run on floats."""
        return [self.floats(x, None) if isinstance(x, Derived) else x for x in values]

    def scan(self, site: Site[Any], step: ScanStep[Any], carry: list[Any], stacks: list[Any]) -> Sequence[Any]:
        return super().scan(site, step, carry, self._materialized(stacks))

    def sharded(self, value: Any, aval: Any, sharding: Any) -> Any:
        """Applies a `jit`'s sharding to a value. A weight that was not packed for that sharding is expanded."""
        if isinstance(value, View) and (view := sharded.constrained(value, sharding)):
            return view
        if isinstance(value, Derived) and not jaxprs.is_split(sharding):
            return value
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
            return with_sharding(self.floats(value, aval), sharding)
        return lax.with_sharding_constraint(self.floats(value, aval), sharding)

    def call(self, site: Site[Any], body: Body[Any], operands: list[Any]) -> Sequence[Any]:
        if site.flow.kind == "checkpoint":
            return super().call(site, body, operands)
        # A function with a rule of its own keeps the precision that the rule was written for.
        exact = _Rewriter(self._activations)
        rebuild = exact._custom_jvp if site.flow.kind == "custom_jvp" else exact._custom_vjp
        return rebuild(site.eqn, site.flow, self._materialized(operands))

    def primitive(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        views = [x if isinstance(x, View) else None for x in inputs]
        first = views[0] if views else None
        if first and (sharding := jaxprs.constraint(eqn)):
            is_reshard = eqn.primitive.name == "reshard"
            view = sharded.constrained(first, sharding, explicit=is_reshard, automatic=not is_reshard)
            return [view] if view else self._run(eqn, inputs)
        if first and not any(views[1:]) and (followed := follow(eqn, first, inputs[1:])):
            return followed
        if first and (rounded := uses.rounding_of(eqn, first)) is not None:
            source = first.source
            if source.format == rounded.format and uses.packs_alike(source.split, source, rounded):
                return inputs
        return derived.defer(eqn, inputs) or self._run(eqn, inputs)

    def _run(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        """Runs an equation that can be neither followed nor deferred, on packed weights wherever they serve it."""
        if (result := Contractor(eqn, self.floats, self._activations).run(inputs)) is not None:
            return [_sharded_as(result, eqn.outvars[0].aval)]
        if eqn.primitive is experts.primitive:
            return experts.run_apart(eqn, inputs, self.primitive)
        inputs = self._materialized(inputs)
        views = [x if isinstance(x, View) else None for x in inputs]
        for operand, view in enumerate(views):
            if view is None:
                continue
            use = uses.classify(eqn, views, operand)
            if not uses.serves(view.source.split, view, use):
                continue
            if isinstance(use, uses.Product):
                x = self.floats(inputs[1 - operand], eqn.invars[1 - operand].aval)
                return [_sharded_as(packed_ops.product(eqn, view, use, x, self._activations), eqn.outvars[0].aval)]
            if isinstance(use, uses.Rows) and use.axis is not None:
                read = functools.partial(packed_ops.rows, eqn, use.axis)
                return [_by_xla(read, eqn.outvars[0].aval)(view, inputs[1:])]
        floats = [self.floats(x, atom.aval) for x, atom in zip(inputs, eqn.invars, strict=True)]
        if self._products and narrow.applies_to(eqn):
            return [narrow.product(eqn, floats, self._products)]
        return jaxprs.bind(eqn, floats)

    # With a custom derivative, the value always comes from the rewritten body. The derivative comes from tracing
    # the original equation's own rule with floats, and rewriting that too.

    def _custom_jvp(self, eqn: Equation, flow: jaxprs.Call, inputs: list[Any]) -> list[Any]:
        function = jax.custom_jvp(lambda inputs: self.body(flow.body, inputs, flow.kind))

        def rule(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[list[Any], list[Any]]:
            (inputs,) = primals
            (given,) = tangents
            differentiated = [
                i for i, t in enumerate(given) if _has_tangent(inputs[i]) and not isinstance(t, SymbolicZero)
            ]

            def output_tangents(*flat: Any) -> list[Any]:
                original = with_other_inputs_fixed(lambda *x: jaxprs.bind(eqn, x), flat[: len(inputs)], differentiated)
                return list(jax.jvp(original, [flat[i] for i in differentiated], list(flat[len(inputs) :]))[1])

            return function(inputs), self._retrace(output_tangents, [*inputs, *(given[i] for i in differentiated)])

        function.defjvp(rule, symbolic_zeros=True)
        return list(function(inputs))

    def _custom_vjp(self, eqn: Equation, flow: jaxprs.Call, inputs: list[Any]) -> list[Any]:
        function = jax.custom_vjp(lambda inputs: self.body(flow.body, inputs, flow.kind))

        def forward(marked: list[Any]) -> tuple[list[Any], Any]:
            inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(marked)
            differentiated = [i for i, x in enumerate(inputs) if _has_tangent(x) and marked[i].perturbed]
            # As keys of a dictionary, the positions stay static among the residuals.
            return function(inputs), (inputs, dict.fromkeys(differentiated))

        def backward(saved: Any, cotangents: list[Any]) -> tuple[list[Any]]:
            inputs, positions = saved
            differentiated = sorted(positions)
            given = {i: c for i, c in enumerate(cotangents) if not isinstance(c, SymbolicZero) and _has_tangent(c)}

            def input_cotangents(*flat: Any) -> list[Any]:
                original = with_other_inputs_fixed(lambda *x: jaxprs.bind(eqn, x), flat[: len(inputs)], differentiated)
                _, pullback = jax.vjp(
                    lambda *x: [y for i, y in enumerate(original(*x)) if i in given], *(flat[i] for i in differentiated)
                )
                return list(pullback(list(flat[len(inputs) :])))

            found = dict(zip(differentiated, self._retrace(input_cotangents, [*inputs, *given.values()]), strict=True))
            return ([found.get(i) for i in range(len(inputs))],)

        function.defvjp(forward, backward, symbolic_zeros=True)
        return list(function(inputs))

    def _retrace(self, fn: Callable[..., list[Any]], inputs: list[Any]) -> list[Any]:
        return self.body(jaxprs.without_dead_code(trace(fn, inputs)[0]), inputs, "a derivative")


def _has_tangent(value: Any) -> bool:
    return not isinstance(value, View) and jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
