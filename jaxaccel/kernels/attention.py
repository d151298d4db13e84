"""`attention` over keys and values that may be a partly filled cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.typing import ArrayLike

from jaxaccel.kernels import checks
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas.attention import attention as pallas_attention
from jaxaccel.kernels.pallas.hints import KernelHints, check_hints
from jaxaccel.kernels.partitioning import Signature
from jaxaccel.kernels.primitive import Kernel


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    implementation: Implementation | None = None,
    hints: KernelHints | None = None,
) -> jax.Array:
    """Computes `softmax(scale * q @ k.T) @ v` per head, summed in float32. The kernels read only live positions.

    Args:
      q: the queries, `[batch, queries, heads, head_size]` as in `jax.nn.dot_product_attention`.
      k: the keys, `[batch, slots, kv_heads, head_size]`. Each run of `heads // kv_heads` query heads shares a key head.
      v: the values, with the shape and dtype of `k`.
      causal: whether the queries are the last live positions of their row, and none sees a later one.
      lengths: how many slots are live, as `[batch]` or one number. The others may hold anything. The default is all.
      scale: the factor of the logits, `1 / sqrt(head_size)` by default.
      implementation: `"cpu"`, `"pallas"`, `"xla"` or None, as for `matmul`. With None, no hints and no lengths, a GPU
        runs cuDNN's fused attention where that fits.
      hints: the schedule of the Pallas kernel.

    Returns:
      An array with the shape and dtype of `q`. A query that sees no key gets zeros.

    Raises:
      TypeError: if an array is not float32, bfloat16 or float16, or `k` and `v` differ in dtype.
      ValueError: if the shapes do not agree, or a known length is outside the cache.

    Examples:
      >>> k = jnp.zeros((1, 4, 1, 1))
      >>> v = jnp.arange(4.0).reshape(1, 4, 1, 1)
      >>> attention(jnp.ones((1, 2, 1, 1)), k, v, causal=True, lengths=2).ravel()
      Array([0. , 0.5], dtype=float32)
    """
    checks.check_implementation("attention", implementation)
    check_hints("attention", hints)
    q = checks.as_floats("attention", "q", q)
    k = checks.as_floats("attention", "k", k)
    v = checks.as_floats("attention", "v", v)
    shapes = f"(q: {list(q.shape)}, k: {list(k.shape)}, v: {list(v.shape)})"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape:
        raise ValueError(f"attention: each array must be [batch, positions, heads, head_size], and k like v {shapes}")
    batch, slots, kv_heads, head_size = k.shape
    if (q.shape[0], q.shape[3]) != (batch, head_size) or head_size == 0:
        raise ValueError(f"attention: q and k must have one batch size, and one head size above 0 {shapes}")
    if kv_heads == 0 or q.shape[2] % kv_heads:
        raise ValueError(f"attention: {q.shape[2]} query heads cannot share {kv_heads} key heads evenly {shapes}")
    if k.dtype != v.dtype:
        raise TypeError(f"attention: k is {k.dtype} but v is {v.dtype}")
    has_defaults = lengths is None and implementation is None and hints is None
    lengths = checks.as_indices("attention", "lengths", slots if lengths is None else lengths, 0, slots)
    if lengths.shape not in ((), (batch,)):
        raise ValueError(f"attention: lengths must be one number or [{batch}], not {list(lengths.shape)}")
    lengths = jnp.broadcast_to(lengths, (batch,))
    dtype = q.dtype
    if isinstance(scale, jax.core.Tracer):
        q = q.astype(jnp.float32) * scale.astype(jnp.float32)
        scale = 1.0
    factor = head_size**-0.5 if scale is None else float(np.asarray(scale))
    params: dict[str, Any] = {"causal": bool(causal), "scale": factor}

    def our_kernel(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return kernel(q, k, v, lengths, implementation=implementation, hints=hints, **params).astype(dtype)

    cudnn = functools.partial(
        jax.nn.dot_product_attention, is_causal=bool(causal), scale=factor, implementation="cudnn"
    )
    if has_defaults and _cudnn_fits(cudnn, q, k, v):
        return lax.platform_dependent(q, k, v, cuda=cudnn, default=our_kernel)
    return our_kernel(q, k, v)


def _cudnn_fits(cudnn: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array) -> bool:
    """Returns whether cuDNN serves the call. It needs whole 16-bit sequences, as its causal mask starts at slot 0."""
    mesh = jax.typeof(q).sharding.mesh
    if jax.default_backend() != "gpu" or mesh.manual_axes or mesh.explicit_axes:
        return False
    if q.dtype != k.dtype or q.dtype == jnp.float32 or q.shape[1] != k.shape[1] or q.shape[1] % 64 or not q.size:
        return False
    try:
        jax.eval_shape(cudnn, q, k, v)  # JAX checks the chip, the library's version and the head size.
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, *, causal: bool, scale: float) -> jax.Array:
    batch, queries, heads, size = q.shape
    _, slots, kv_heads, _ = k.shape
    slot = jnp.arange(slots, dtype=jnp.int32)[None, None, :]
    lengths = lengths[:, None, None]
    live = slot < lengths
    position = lengths - queries + jnp.arange(queries, dtype=jnp.int32)[None, :, None]
    visible = (slot <= position if causal else live)[:, None, None]
    # A weight of zero would not cancel a NaN in a dead slot.
    k, v = (jnp.where(live.reshape(batch, slots, 1, 1), array.astype(jnp.float32), 0.0) for array in (k, v))
    grouped = q.astype(jnp.float32).reshape(batch, queries, kv_heads, heads // kv_heads, size) * scale
    scores = jnp.einsum("bqhgd,bshd->bhgqs", grouped, k, precision="highest")
    weights = jax.nn.softmax(scores, where=visible)
    out = jnp.einsum("bhgqs,bshd->bqhgd", weights, v, precision="highest").reshape(q.shape)
    return jnp.where(((lengths >= 0) & (lengths <= slots))[..., None], out, jnp.nan).astype(q.dtype)


def _native(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, *, causal: bool, scale: float) -> jax.Array:
    call = library.call("jaxaccel_attention", q.shape)
    return call(q.astype(jnp.float32), k, v, lengths, causal=causal, scale=np.float32(scale)).astype(q.dtype)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        # More queries on the same keys are more heads that share them, so the cache is not copied for each.
        q = jnp.moveaxis(operands[0], axes[0], 3)
        return kernel(lax.collapse(q, 2, 4), *operands[1:], **params).reshape(q.shape), 3
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    fronted = [batching.bdim_at_front(operand, axis, size) for operand, axis in pairs]
    return kernel(*(lax.collapse(operand, 0, 2) for operand in fronted), **params).reshape(fronted[0].shape), 0


class _Attention(Kernel):
    def signature(self, avals: Sequence[Any], **params: Any) -> Signature:
        """Returns a signature by which a device has whole key heads, each with the query heads that share it."""
        names = "batch", None, "heads" if avals[0].shape[2] else None, None
        return Signature([names, names, names, names[:1]], [names])


kernel = _Attention(
    "attention", xla=_xla, cpu=_native, pallas=pallas_attention, row_axes=lambda q, k, v, lengths: (1, 1, 1, 1)
)
kernel.differentiate_through_xla()
batching.primitive_batchers[kernel.primitive] = _batch
