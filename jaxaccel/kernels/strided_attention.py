"""Native CPU attention over arrays in any layout, with a mask, a bias and a cap, and no score matrix in memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxaccel.kernels import partitioning
from jaxaccel.kernels.cpu import library

MAX_OUTER_AXES = 8


@dataclasses.dataclass(frozen=True)
class Axes:
    """Einsum-like letters, one for each axis of each array, in any order.

    "q" is the query axis, which is absent everywhere if there is one query, and "k" is the key axis. "d" is the
    features of q and k, and "e" those of v and the output. Any other letter is an outer axis, and the output has them
    all. An array that lacks an outer letter is broadcast along it, and so are a bias and a mask that lack "q" or "k".
    An axis "-" of q, k or v is read at one index, as a layer's cache is in a stack of them.
    Grouped heads with a padding mask are `Axes("bqhgd", "bkhd", "bkhe", "hgqk", "bk", "bqhge")`.
    """

    q: str
    k: str
    v: str
    bias: str
    mask: str
    out: str


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    *,
    axes: Axes,
    scale: ArrayLike,
    picks: Sequence[ArrayLike] = (),
    shapes: Sequence[Sequence[int]] | None = None,
    cap: ArrayLike | None = None,
    fill: ArrayLike | None = None,
    bias_after_mask: bool = False,
    rounded: bool = False,
    partitioned: bool = False,
) -> jax.Array:
    """Computes `softmax(where(mask, scale * q . k + bias, fill)) . v` on a CPU. It has no derivative or batching rule.

    The result is that of JAX's float32 equations, in a wholly masked row too, except that NaN and Inf in hidden keys
    and values may not spread. A hidden key's score counts as Inf from 2**96 on. Hidden keys are skipped wherever their
    weights are sure to be zero. To be sure of that under a moderate bias such as -1e9, the keys are still read.

    Args:
      q: float32. Every array is read in place, and is fastest with its features last.
      k: float32, bfloat16 or float16.
      v: float32, bfloat16 or float16.
      bias: float32, or None.
      mask: bool, true where a query sees a key, or None.
      axes: what each axis of each array is. The letters of a bias or a mask that is None are ignored.
      scale: a scalar, which may be traced, as may `cap` and `fill`.
      picks: an index for each axis "-", in their order.
      shapes: the shapes to read k and v in. XLA would copy a cache that is reshaped after it was written.
      cap: replaces each scaled score `s` by `cap * tanh(s)`.
      fill: the logit where the mask is false; -inf by default.
      bias_after_mask: adds the bias to the fill too, as in `where(mask, scores, fill) + bias`.
      rounded: allows 16-bit products for many queries, with a relative error under about 1e-3.
      partitioned: whether XLA may shard the outer axes and the queries, as for `partitioning.by_xla`.

    Returns:
      A float32 array with the axes `axes.out`.
    """
    axes = dataclasses.replace(axes, bias="" if bias is None else axes.bias, mask="" if mask is None else axes.mask)
    arrays: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "bias": np.float32(0) if bias is None else bias,
        "mask": np.True_ if mask is None else mask,
    }
    scalars = scale, 0.0 if cap is None else cap, -np.inf if fill is None else fill
    others = [jnp.array(list(picks) or [0], jnp.int32), *(jnp.asarray(scalar, jnp.float32) for scalar in scalars)]

    def call(shapes: Sequence[Sequence[int]] | None, *operands: Any) -> jax.Array:
        sizes = {name: array.shape for name, array in zip(arrays, operands, strict=False)}
        if shapes:
            sizes["k"], sizes["v"] = map(tuple, shapes)
        result: jax.Array = library.call("jaxaccel_strided_attention", _output_shape(axes, sizes))(
            *operands,
            axes=",".join(dataclasses.astuple(axes)),
            k_shape=np.array(sizes["k"], np.int64),
            v_shape=np.array(sizes["v"], np.int64),
            biased=bias is not None,
            masked=mask is not None,
            capped=cap is not None,
            bias_after_mask=bool(bias_after_mask),
            rounded=bool(rounded),
        )
        return result

    if not partitioned:
        return call(shapes, *arrays.values(), *others)
    if shapes:
        arrays |= {"k": k.reshape(shapes[0]), "v": v.reshape(shapes[1])}
    *inputs, out = (tuple(None if x in "kde-" else x for x in letters) for letters in dataclasses.astuple(axes))
    signature = partitioning.Signature([*inputs, (None,), (), (), ()], [out], weights=[1])
    return partitioning.by_xla(lambda _, *shards: [call(None, *shards)], signature, *arrays.values(), *others)[0]


def _output_shape(axes: Axes, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the sizes of the output's letters. Native code checks which array may have which letter."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        letters = getattr(axes, name)
        if len(letters) != len(shape):
            raise ValueError(f"attend: {name} has the shape {list(shape)} but the axes {letters!r}")
        for letter, size in zip(letters, shape, strict=True):
            if letter != "-" and sizes.setdefault(letter, size) != size:
                raise ValueError(f"attend: axis {letter!r} has size {size} in {name} but {sizes[letter]} before it")
    if unknown := set(axes.out) - set(sizes):
        raise ValueError(f"attend: no input has the output's axis {min(unknown)!r}")
    return tuple(sizes[letter] for letter in axes.out)
