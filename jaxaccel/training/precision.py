"""`mixed_precision`: 16-bit matmuls over float32 parameters."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaccel.tracing.function import PackedFunction

HalfPrecision = Literal["bfloat16", "float16"]
DTYPES = get_args(HalfPrecision)


def mixed_precision(loss_fn: Callable[..., Any], dtype: HalfPrecision | DTypeLike = "bfloat16") -> Callable[..., Any]:
    """Runs a function's matmuls and convolutions on 16-bit operands, in the forward and the backward pass.

    Parameters, gradients, sums and all other arithmetic stay in float32. Products that ask for the highest precision,
    outer products, and the bodies of `custom_jvp`, `custom_vjp` and `shard_map` are left as they are.

    For float16 the loss scale is dynamic and needs no state. In each backward pass, every product scales its incoming
    gradient by the power of two that suits it, and undoes that afterwards. An activation over 65,504 still becomes Inf,
    and `compress_gradients` and `local_steps` then skip the step on all workers.

    Args:
      loss_fn: a function of float32 arrays.
      dtype: bfloat16 or float16, as a name or a dtype.

    Returns:
      A jitted function with the signature of `loss_fn`.

    Raises:
      ValueError: for any other dtype.

    Examples:
      >>> import jax
      >>> loss = mixed_precision(lambda w, x: (x @ w).sum() * 2.0**-40, "float16")
      >>> jax.grad(loss)(jnp.ones(2), jnp.ones((3, 2))) * 2.0**40
      Array([3., 3.], dtype=float32)
    """
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"mixed_precision: dtype must be 'bfloat16' or 'float16', not {name!r}")
    return PackedFunction(loss_fn, None, None, products=name).like(loss_fn)
