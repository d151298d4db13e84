"""The block Hadamard transform of a rotated weight's inputs. `kernels/cpu/hadamard-inl.h` is the same in native code.

For an orthogonal `R`, `x @ w` equals `(x @ R) @ (R.T @ w)`. A rotated weight stores `R.T @ w`, in which one large
input or weight is spread over a whole block, so that it rounds better (Chee et al., 2023).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 64
"""The number of inputs that are mixed with each other. Those after the last whole block stay as they are."""


def _matrix(xp: Any) -> Any:
    """Builds the rotation with NumPy or `jax.numpy`. A kernel that XLA partitions may hold no constant array."""
    index = xp.arange(BLOCK, dtype=np.int32)
    # Without these signs, the mean of a block's inputs would all go to its first output. With them it is spread evenly.
    flips = xp.bitwise_count(index >> 3 & index)
    parity = (flips[:, None] + xp.bitwise_count(index[:, None] & index[None])) % 2
    return xp.where(parity, np.float32(-1), np.float32(1)) / np.float32(BLOCK**0.5)


MATRIX: np.ndarray = _matrix(np)


def rotate(x: jax.Array, axis: int = -1) -> jax.Array:
    """Returns float32 `x` with each block along `axis` multiplied by `MATRIX`."""
    return _by_blocks(x, _matrix(jnp), axis)


def unrotate(x: jax.Array, axis: int = -1) -> jax.Array:
    """Returns the inverse of `rotate`, applied to `x`."""
    return _by_blocks(x, _matrix(jnp).T, axis)


def _by_blocks(x: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    x = jnp.moveaxis(x, axis, -1)
    count = x.shape[-1] // BLOCK
    whole, rest = jnp.split(x, [count * BLOCK], axis=-1)
    mixed = jnp.dot(whole.reshape(*x.shape[:-1], count, BLOCK), matrix, precision="highest")
    return jnp.moveaxis(jnp.concatenate([mixed.reshape(whole.shape), rest], axis=-1), -1, axis)
