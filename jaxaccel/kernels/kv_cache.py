"""`KVCache`: one layer's keys and values, for `attention`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxaccel.kernels import checks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one attention layer, with room for later positions.

    `write` works in place in a jitted function that is given the cache as a donated argument. On a CPU,
    jax 0.10 copies a bfloat16 cache all the same.

    Attributes:
      keys: `[batch, slots, kv_heads, head_size]`.
      values: an array with the shape and dtype of `keys`.

    Examples:
      >>> new = jnp.ones((1, 2, 1, 1))
      >>> KVCache.empty(1, 4, 1, 1).write(new, new, start=1).keys.ravel()
      Array([0., 1., 1., 0.], dtype=float32)
    """

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, batch: int, slots: int, kv_heads: int, head_size: int, dtype: DTypeLike = "float32") -> "KVCache":
        """Creates a cache of zeros.

        Args:
          batch: the number of sequences.
          slots: the number of positions that each sequence has room for.
          kv_heads: the number of key and value heads.
          head_size: the number of features of a head.
          dtype: float32, bfloat16 or float16.

        Returns:
          The new cache.

        Raises:
          ValueError: if a size is negative or not a whole number.
          TypeError: if the dtype is not one of those three.
        """
        sizes = {"batch": batch, "slots": slots, "kv_heads": kv_heads, "head_size": head_size}
        for name, size in sizes.items():
            if not jax.export.is_symbolic_dim(size):
                checks.check_count(f"KVCache.empty: {name}", size, least=0)
        checks.check_float_dtype("KVCache.empty", "dtype", jnp.dtype(dtype))
        shape = tuple(sizes.values())
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def write(self, k: ArrayLike, v: ArrayLike, start: ArrayLike) -> "KVCache":
        """Writes the keys and values of new positions.

        Args:
          k: the new keys, `[batch, positions, kv_heads, head_size]`. They are cast to the dtype of the cache.
          v: the new values, with the shape of `k`.
          start: the slot of the first new position, as one number or `[batch]`.

        Returns:
          A cache that also holds the new positions.

        Raises:
          TypeError: if `k` or `v` does not hold floats, or `start` does not hold integers.
          ValueError: if the shapes do not agree, or the positions do not fit. Under `jit`, positions that do not fit
            overwrite nothing, and `attention` refuses the length that would include them.
        """
        k = checks.as_floats("KVCache.write", "k", k)
        v = checks.as_floats("KVCache.write", "v", v)
        batch, slots, *head = self.keys.shape
        if k.ndim != 4 or k.shape != v.shape or k.shape != (batch, k.shape[1], *head) or k.shape[1] > slots:
            raise ValueError(
                f"KVCache.write: k {list(k.shape)} and v {list(v.shape)} do not fit a cache of {list(self.keys.shape)}"
            )
        name = f"the start of {k.shape[1]} positions in a cache of {slots}"
        start = checks.as_indices("KVCache.write", name, start, 0, slots - k.shape[1])
        if start.shape not in ((), (batch,)):
            raise ValueError(f"KVCache.write: start must be one number or [{batch}], not {list(start.shape)}")
        positions = start.reshape(-1, 1, 1) + lax.broadcasted_iota(jnp.int32, (batch, k.shape[1], 1), 1)
        positions = jnp.where(positions[:, :1] < 0, -1, positions)
        dimension_numbers = lax.ScatterDimensionNumbers((2, 3), (1,), (1,), (0,), (0,))

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.scatter(
                old, positions, new.astype(old.dtype), dimension_numbers, unique_indices=True, mode="drop"
            )

        return KVCache(put(self.keys, k), put(self.values, v))
