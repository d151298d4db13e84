"""The layers that the decoder and the encoder are built from. Their weights may be packed or float.

A constructor gives each parameter only a shape. That is enough to trace a model and plan its formats, so each weight
can be packed as it is read.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxaccel.formats.array import QuantizedArray, is_packed
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.kernels.norm import rms_norm

_TANH_GELU = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "tanh": jnp.tanh,
}
"""By their names in transformers."""


@dataclasses.dataclass(frozen=True)
class Kernels:
    """How a model calls the kernels.

    Attributes:
      implementation: of every call.
      cache: the dtype of the keys and values of a layer whose `qkv` rounds its activations. Other layers keep float32.
      caches_by_head: whether those caches lie head by head, in float16, as the native kernel reads them best. It is
        set wherever the native kernels run.
    """

    implementation: Implementation | None = None
    cache: str = "float32"
    caches_by_head: bool = False

    def multiply(self, x: jax.Array, w: Any, experts: jax.Array | None = None) -> jax.Array:
        """Returns `x @ w.T`, for a packed or a float weight. Of a stack, each row takes its entry in `experts`."""
        if isinstance(w, QuantizedArray):
            return matmul(x, w, layer=experts, implementation=self.implementation)
        einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=x.dtype)
        if experts is None:
            return einsum("bti,oi->bto", x.astype(w.dtype), w)
        # XLA copies the matrix of each row, so a batch of rows takes as much memory as the stack itself.
        rows = x.astype(w.dtype).reshape(experts.size, -1), experts.ravel()
        y = lax.map(lambda row: einsum("i,oi->o", row[0], jnp.asarray(w)[row[1]]), rows, batch_size=len(w))
        return y.reshape(*experts.shape, -1)

    def route(self, logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns the logits and the numbers of the `count` experts that each token takes."""
        best, experts = lax.top_k(logits, count)
        return best, experts


def output_axis(ndim: int) -> int:
    """Returns the axis of a parameter's outputs, along which a checkpoint may hold it in pieces."""
    return max(ndim - 2, 0)


def _param(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """The kernel is `[out, in]`, as checkpoints and embedding tables have it, after the axes of any `stack`.

    It may be a tuple of kernels with some of the outputs each, since a file may store those in different formats.
    """

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, rounds: bool = False, stack: tuple[int, ...] = ()
    ) -> None:
        self.kernel = _param(*stack, outputs, inputs)
        self.bias = _param(outputs) if bias else None
        self.rounds = rounds

    @property
    def rounds_activations(self) -> bool:
        """Whether any piece of the kernel rounds its input to int8."""
        return any(is_packed(w) and w.rounds_activations for w in jax.tree.leaves(self.kernel.get_value(), is_packed))

    def __call__(self, x: jax.Array, kernels: Kernels, experts: jax.Array | None = None) -> jax.Array:
        """Returns `x @ kernel.T + bias`. Of a stack, each row of `x` takes its entry in `experts`."""
        w = self.kernel.get_value()
        pieces = w if isinstance(w, tuple) else (w,)
        y = jnp.concatenate([self._product(x, piece, kernels, experts) for piece in pieces], axis=-1)
        return y if self.bias is None else y + lax.broadcast_to_rank(self.bias.get_value(), y.ndim)

    def _product(self, x: jax.Array, w: Any, kernels: Kernels, experts: jax.Array | None) -> jax.Array:
        kernel_rounds = isinstance(w, QuantizedArray) and w.rounds_activations  # and does so more finely
        if self.rounds and not kernel_rounds:
            scale = 127 / jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-5)
            x = jnp.round(x * scale) / scale
        return kernels.multiply(x, w, experts)

    def rows(self, ids: jax.Array) -> jax.Array:
        """Returns the kernel's rows at these ids, as an embedding table does."""
        w = self.kernel.get_value()
        return lookup(w, ids) if isinstance(w, QuantizedArray) else w[ids].astype(jnp.float32)


class Norm(nnx.Module):
    """RMSNorm, or with `centred` LayerNorm.

    One that `stands_alone` feeds no product, and is a kernel call of its own. XLA would sum a row in an order that
    depends on the number of rows, and a cache would then depend on how its tokens were read.
    """

    def __init__(self, size: int, epsilon: float, centred: bool = False, stands_alone: bool = False) -> None:
        self.scale = _param(size)
        self.epsilon = epsilon
        self.stands_alone = stands_alone
        self.bias = _param(size) if centred else None

    def __call__(self, x: jax.Array, kernels: Kernels) -> jax.Array:
        """Normalizes `x` along its last axis."""
        if self.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        scale = self.scale.get_value()
        if kernels.implementation in (None, "cpu") and not self.stands_alone:  # This joins the next product.
            inverse = lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
            y = x * inverse * lax.broadcast_to_rank(scale, x.ndim)
        else:
            y = rms_norm(x, scale, epsilon=self.epsilon, implementation=kernels.implementation)
        return y if self.bias is None else y + lax.broadcast_to_rank(self.bias.get_value(), x.ndim)
