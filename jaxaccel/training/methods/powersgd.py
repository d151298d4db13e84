"""PowerSGD: one step of subspace iteration on each matrix, warm-started from the last round (Vogels et al., 2019)."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, flatten_padded, unflatten
from jaxaccel.training.sites import Site, Spec

_MAX_RANK = 32
"""The work per value grows with the rank. A matrix that can afford more is cut into bands of rows instead."""


class _Factors(NamedTuple):
    """How a matrix is sent: as `bands` bands of rows, each a product of rank `rank`. Rank 0 sends it uncompressed."""

    rows: int
    columns: int
    rank: int = 0
    bands: int = 1

    @property
    def words(self) -> int:
        """The size of the message."""
        if not self.rank:
            return self.rows * self.columns
        return self.rank * (self.rows + self.bands * self.columns)

    def at_rank(self, rank: int) -> "_Factors":
        """Returns the best factorization that costs no more than one band of this rank."""
        words = rank * (self.rows + self.columns)
        if words >= self.rows * self.columns:
            return self._replace(rank=0, bands=1)
        best = self._replace(rank=min(rank, _MAX_RANK), bands=1)
        for bands in range(2, min(words // self.columns // (_MAX_RANK // 2), self.rows // _MAX_RANK) + 1):
            if rank > _MAX_RANK and self.rows % bands == 0:
                banded = self._replace(rank=min(words // (self.rows + bands * self.columns), _MAX_RANK), bands=bands)
                if banded.rank and banded.words > best.words * 1.1:
                    best = banded
        return best


def _row_dimensions(shape: Shape) -> int:
    """Returns how many leading dimensions to merge into rows, so that the matrix is as square as possible."""
    return min(range(len(shape) + 1), key=lambda count: math.prod(shape[:count]) + math.prod(shape[count:]))


def _as_matrix(shape: Shape) -> _Factors | None:
    """Returns the array as an uncompressed matrix, or None if not even rank 1 would save anything."""
    rows = math.prod(shape[: _row_dimensions(shape)])
    columns = math.prod(shape) // rows
    return _Factors(rows, columns) if rows + columns < rows * columns else None


@dataclasses.dataclass(frozen=True)
class PowerSGD(Compressor):
    """Sends two low-rank factors of each matrix. Vectors are sent round-robin, `window` values in each round.

    A sharded matrix keeps the rank of the whole, which factors for each shard could not afford. Each device multiplies
    its own shard, and only the factors move inside a site.

    Attributes:
      matrices: the factorization of each array, or None for one that is treated as a vector.
      window: how many of the vectors' values are sent in one round.
    """

    matrices: tuple[_Factors | None, ...]
    window: int

    _across_shards = True

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "PowerSGD | None":
        """Chooses the highest rank that all matrices can afford, and raises it by one for as many as fit."""
        uncompressed = [_as_matrix(shape) for shape in shapes]
        vector_size = sum(
            math.prod(shape) for shape, matrix in zip(shapes, uncompressed, strict=True) if matrix is None
        )

        def all_at_rank(rank: int) -> list[_Factors | None]:
            return [matrix and matrix.at_rank(rank) for matrix in uncompressed]

        def cost(matrices: Sequence[_Factors | None]) -> int:
            return sum(matrix.words for matrix in matrices if matrix)

        spare = words - cost(all_at_rank(1))
        if spare < min(vector_size, 1):
            return None
        for_matrices = words - min(vector_size, spare, max(words // 4, 1))
        ranks = range(1, max((min(m.rows, m.columns) for m in uncompressed if m), default=1) + 1)
        rank = ranks[bisect.bisect_right(ranks, for_matrices, key=lambda rank: cost(all_at_rank(rank))) - 1]
        matrices = all_at_rank(rank)
        spare = for_matrices - cost(matrices)
        for index, (lower, higher) in enumerate(zip(all_at_rank(rank), all_at_rank(rank + 1), strict=True)):
            if lower and higher and higher.words - lower.words <= spare:
                matrices[index] = higher
                spare -= higher.words - lower.words
        return cls(tuple(matrices), min(vector_size, words - cost(matrices)))

    def init(self, key: jax.Array) -> tuple[jax.Array, ...]:
        """Returns a random right factor for each low-rank matrix to start from."""
        shapes = [(m.bands, m.columns, m.rank) for m in self.matrices if m and m.rank]
        return tuple(jax.random.normal(jax.random.fold_in(key, i), s, jnp.float32) for i, s in enumerate(shapes))

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """Runs one iteration on each matrix. The state holds the right factors that the next round starts from."""
        leaves = list(zip(values, round.specs, self.matrices, strict=True))
        vectors = iter(self._round_robin([(x, spec) for x, spec, matrix in leaves if matrix is None], round))
        starts = iter(state)
        means = []
        errors = []
        next_starts = []
        for x, spec, matrix in leaves:
            if matrix is None:
                mean, error = next(vectors)
            elif not matrix.rank:
                mean = round.site.mean(x, spec)
                error = jnp.zeros_like(x)
            else:
                mean, error, start = _iterate(x, spec, next(starts), round.site)
                next_starts.append(start)
            means.append(mean)
            errors.append(error)
        return means, errors, tuple(next_starts)

    def _round_robin(self, shards: list[tuple[jax.Array, Spec]], round: Round) -> list[tuple[jax.Array, jax.Array]]:
        """Sends this round's window of the vectors. Returns the mean and the error of each vector."""
        if not shards:
            return []
        site = round.site
        vectors = [site.gather(x, spec) for x, spec in shards]
        windows = ceil_div(sum(x.size for x in vectors), self.window)
        current = round.number % windows
        flat = flatten_padded(vectors, (windows, self.window))
        mean = site.mean(lax.dynamic_index_in_dim(flat, current), ()) * round.gain(windows)
        is_due = (jnp.arange(windows) == current)[:, None]
        means = unflatten(jnp.where(is_due, mean, 0), vectors)
        errors = unflatten(jnp.where(is_due, 0, flat), vectors)
        triples = zip(means, errors, shards, strict=True)
        return [(site.shard(mean, spec), site.shard(error, spec)) for mean, error, (_, spec) in triples]


def _iterate(x: jax.Array, spec: Spec, start: jax.Array, site: Site) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the mean of a shard of a matrix, its error, and the next start, which is `[bands, columns, rank]`."""
    count = _row_dimensions(tuple(size * site.count(axes) for size, axes in zip(x.shape, spec, strict=True)))
    row_axes = sum(spec[:count], ())
    column_axes = sum(spec[count:], ())
    rows = math.prod(x.shape[:count])

    # Each band takes some rows of every shard.
    def as_bands(matrix: jax.Array) -> jax.Array:
        return jnp.pad(matrix, ((0, -rows % len(start)), (0, 0))).reshape(len(start), -1, matrix.shape[1])

    def as_rows(bands: jax.Array) -> jax.Array:
        return bands.reshape(-1, bands.shape[2])[:rows]

    bands = as_bands(x.reshape(rows, -1))
    local_left = site.sum(bands @ site.shard(start, ((), column_axes)), column_axes)
    left = site.gather(as_bands(site.mean(as_rows(local_left), (row_axes,))), ((), row_axes))
    # Householder's QR gives an orthonormal basis for any input, zeros too.
    left = site.shard(jnp.linalg.qr(left)[0], ((), row_axes))
    local_right = site.sum(left.mT @ bands, row_axes)
    right = site.mean(local_right, (column_axes,))
    mean = as_rows(left @ right).reshape(x.shape)
    error = as_rows(bands - left @ local_right).reshape(x.shape)
    return mean, error, _next_start(site.gather(right.mT, ((), column_axes)), start)


def _next_start(right: jax.Array, old: jax.Array) -> jax.Array:
    """Scales the right factor to keep the next product in range. A zero column would stay zero, so it takes `old`."""
    peak = jnp.abs(right).max(axis=1, keepdims=True)
    usable = peak > 1e-30
    return jnp.where(usable, right / jnp.where(usable, peak, 1), old)


COMPRESSOR = PowerSGD
