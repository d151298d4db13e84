"""A matmul or convolution of float32 values, computed from 16-bit operands in both passes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.layout import power_of_two
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_PRODUCTS = ("dot_general", "conv_general_dilated")

SCALE_SCOPE = "jaxaccel_loss_scale"
"""Any scale gives nearly the same gradient, so workers need not agree on what is computed in this scope."""


def applies_to(eqn: Equation) -> bool:
    """Whether to narrow a float32 product. One that asks for the highest precision stays, and so does an outer one.

    Outer products compute such things as rotary angles, from positions and frequencies.
    """
    if eqn.primitive.name not in _PRODUCTS or any(x.aval.dtype != jnp.float32 for x in (*eqn.invars, *eqn.outvars)):
        return False
    if eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2 and jax.default_matmul_precision.value is None:
        return False
    if eqn.primitive.name == "dot_general":
        return math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0]) > 1
    return True


def lacks_products(dtype: str) -> bool:
    """Whether XLA cannot sum every product of this dtype in float32. Rounded float32 operands then stand in."""
    return dtype == "bfloat16" and jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"


def product(eqn: Equation, operands: Sequence[jax.Array], dtype: str) -> jax.Array:
    """Runs a product on operands that are cast to `dtype`, in both passes. Sums and results stay in float32."""

    def narrowed(eqn: Equation, inputs: Sequence[Any]) -> list[Any]:
        if eqn.primitive.name not in _PRODUCTS:
            return jaxprs.bind(eqn, inputs)
        params = {**eqn.params, "precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}
        narrow = [x.astype(dtype) for x in inputs]
        if lacks_products(dtype):
            narrow = [x.astype(jnp.float32) for x in lax.optimization_barrier(narrow)]
        return jaxprs.bind(eqn.replace(params=params), narrow)

    def pullback(a: jax.Array, b: jax.Array, cotangent: jax.Array) -> Any:
        return jax.vjp(lambda a, b: jaxprs.bind(eqn, [a, b])[0], a, b)[1](cotangent)

    def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        saved = [a.astype(dtype), b.astype(dtype)]
        return narrowed(eqn, saved)[0], saved

    def backward(saved: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
        scale = loss_scale(cotangent) if dtype == "float16" else 1.0
        inputs = [*(x.astype(jnp.float32) for x in saved), cotangent * scale]
        transposed = jaxprs.without_dead_code(jax.make_jaxpr(pullback)(*inputs))
        return tuple(grad / scale for grad in jaxprs.walk(transposed, inputs, narrowed))

    function = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    function.defvjp(forward, backward)
    return function(*operands)


@functools.partial(jax.jit, inline=True)
def loss_scale(cotangent: jax.Array) -> jax.Array:
    """Returns the power of two that brings the largest value near the top of float16's range. It is always finite."""
    with jax.named_scope(SCALE_SCOPE):
        largest = jnp.abs(cotangent).max(initial=0)
    return power_of_two(jnp.clip(15 - jnp.frexp(largest)[1], -100, 100))
