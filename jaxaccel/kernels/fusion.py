"""The primitive that stands for several equations, and runs them as one native call where it can.

It keeps the equations as its `reference`. They are its derivative, its batching rule, and its lowering wherever the
native call does not serve: on a GPU or TPU, in a plain `jax.export`, and where XLA partitions one that takes no shards.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxaccel.formats.shards import without_explicit_axes
from jaxaccel.kernels import partitioning
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.exporting import allows_native
from jaxaccel.kernels.primitive import unvarying, with_other_inputs_fixed

Native = Callable[..., Sequence[jax.Array]]

primitive = Primitive("fusion")
primitive.multiple_results = True


def fused(
    inputs: Sequence[Any], *, name: str, reference: Any, native: Native, takes_shards: bool = False
) -> list[jax.Array]:
    """Binds the primitive, and returns what `reference(*inputs)` would.

    Args:
      inputs: the arrays that the equations read.
      name: the name of the pattern that was found.
      reference: a closed jaxpr without effects.
      native: computes the same from the same inputs, through the CPU's kernels.
      takes_shards: whether `native` takes `partitioned=True`, and then runs on each device's own shard.
    """
    marker = partitioning.marker(inputs) if takes_shards else None
    return list(primitive.bind(*inputs, name=name, reference=reference, native=native, partitioned=marker))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, reference: Any, **_: Any) -> Any:
    differentiated = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    function = with_other_inputs_fixed(jaxpr_as_fun(reference), primals, differentiated)
    return jax.jvp(function, [primals[i] for i in differentiated], [tangents[i] for i in differentiated])


def _transpose(cotangents: Sequence[Any], *inputs: Any, reference: Any, **_: Any) -> list[Any]:
    linear = [position for position, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    function = with_other_inputs_fixed(jaxpr_as_fun(reference), inputs, linear)
    transposed = jax.linear_transpose(function, *(inputs[i].aval for i in linear))
    gradients = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [gradients.get(position) for position in range(len(inputs))]


def _batch(inputs: Sequence[Any], axes: Sequence[int | None], *, reference: Any, **_: Any) -> Any:
    outputs = jax.vmap(jaxpr_as_fun(reference), in_axes=tuple(axes))(*inputs)
    return outputs, [0] * len(outputs)


def _to_low_level(*inputs: Any, reference: Any, **params: Any) -> Any:
    """Expands the reference's high-level primitives, which a jaxpr may hold since jax 0.11, before it is lowered."""
    traced: Any = jax.jit(jaxpr_as_fun(reference)).trace(*inputs)
    return primitive.bind(*inputs, reference=traced.lojax.jaxpr, **params)


def _lower(on_cpu: bool, ctx: Any, *operands: Any, reference: Any, native: Native, partitioned: Any, **_: Any) -> Any:
    module = ctx.module_context
    is_unpartitioned = not partitioning.is_left_to_xla(module.axis_context)
    can_split = partitioning.can_ask_xla(ctx, partitioned)
    if on_cpu and (is_unpartitioned or can_split) and library.why_unavailable() is None and allows_native(module):
        call = functools.partial(native, partitioned=True) if can_split else native
        fn = without_explicit_axes(lambda *x: list(call(*x)), [aval.sharding for aval in ctx.avals_out])
        return mlir.lower_fun(fn)(unvarying(ctx), *operands)
    return mlir.lower_fun(jaxpr_as_fun(reference))(ctx, *operands)


primitive.def_abstract_eval(lambda *_, reference, **__: reference.out_avals)
primitive.def_impl(lambda *inputs, reference, **_: jaxpr_as_fun(reference)(*inputs))
primitive.to_lojax = _to_low_level  # type: ignore[method-assign]
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, functools.partial(_lower, False))
mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cpu")
