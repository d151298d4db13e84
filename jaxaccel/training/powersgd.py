"""PowerSGD: one step of subspace iteration on each matrix, started from the last (Vogels et al., 2019)."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, join, part
from jaxaccel.training.sites import Site, Spec

_MOST_RANK = 32
"""The work per value grows with the rank. A matrix that can afford more is cut into bands of rows instead."""


class _Factors(NamedTuple):
    """A matrix as `bands` products of rank `rank`. Rank 0 stands for sending it whole."""

    rows: int
    columns: int
    rank: int = 0
    bands: int = 1

    @property
    def words(self) -> int:
        return self.rank * (self.rows + self.bands * self.columns) or self.rows * self.columns

    def at(self, rank: int) -> "_Factors":
        """At no more than the cost of this rank."""
        words = rank * (self.rows + self.columns)
        if words >= self.rows * self.columns:
            return self._replace(rank=0, bands=1)
        best = self._replace(rank=min(rank, _MOST_RANK), bands=1)
        for bands in range(2, min(words // self.columns // (_MOST_RANK // 2), self.rows // _MOST_RANK) + 1):
            if rank > _MOST_RANK and self.rows % bands == 0:
                banded = self._replace(rank=min(words // (self.rows + bands * self.columns), _MOST_RANK), bands=bands)
                if banded.rank and banded.words > best.words * 1.1:
                    best = banded
        return best


def _row_dimensions(shape: Shape) -> int:
    """Returns how many leading dimensions are the rows of the squarest matrix that a reshape gives."""
    return min(range(len(shape) + 1), key=lambda count: math.prod(shape[:count]) + math.prod(shape[count:]))


def _as_matrix(shape: Shape) -> _Factors | None:
    """Returns None if not even rank 1 would save anything."""
    rows = math.prod(shape[: _row_dimensions(shape)])
    columns = math.prod(shape) // rows
    return _Factors(rows, columns) if rows + columns < rows * columns else None


@dataclasses.dataclass(frozen=True)
class PowerSGD(Compressor):
    """Vectors have no low rank, so their values take turns, `window` of them in each round.

    A sharded matrix keeps the rank of the whole, which factors for each shard could not afford. Each device multiplies
    its own shard, and only the factors move inside a site.
    """

    matrices: tuple[_Factors | None, ...]
    window: int

    _across_shards = True

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "PowerSGD | None":
        found = [_as_matrix(shape) for shape in shapes]
        vectors = sum(math.prod(shape) for shape, matrix in zip(shapes, found, strict=True) if matrix is None)

        def at(rank: int) -> list[_Factors | None]:
            return [matrix and matrix.at(rank) for matrix in found]

        def cost(matrices: Sequence[_Factors | None]) -> int:
            return sum(matrix.words for matrix in matrices if matrix)

        spare = words - cost(at(1))
        if spare < min(vectors, 1):
            return None
        for_matrices = words - min(vectors, spare, max(words // 4, 1))
        ranks = range(1, max((min(m.rows, m.columns) for m in found if m), default=1) + 1)
        rank = ranks[bisect.bisect_right(ranks, for_matrices, key=lambda rank: cost(at(rank))) - 1]
        matrices = at(rank)
        spare = for_matrices - cost(matrices)
        for number, (lower, higher) in enumerate(zip(at(rank), at(rank + 1), strict=True)):
            if lower and higher and higher.words - lower.words <= spare:
                matrices[number], spare = higher, spare - higher.words + lower.words
        return cls(tuple(matrices), min(vectors, words - cost(matrices)))

    def init(self, key: jax.Array) -> tuple[jax.Array, ...]:
        shapes = [(m.bands, m.columns, m.rank) for m in self.matrices if m and m.rank]
        return tuple(jax.random.normal(jax.random.fold_in(key, i), s, jnp.float32) for i, s in enumerate(shapes))

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        leaves = list(zip(values, round.specs, self.matrices, strict=True))
        vectors = iter(self._take_turns([(x, spec) for x, spec, matrix in leaves if matrix is None], round))
        starts = iter(state)
        means, losses, next_starts = [], [], []
        for x, spec, matrix in leaves:
            if matrix is None:
                mean, lost = next(vectors)
            elif not matrix.rank:
                mean, lost = round.site.mean(x, spec), jnp.zeros_like(x)
            else:
                mean, lost, start = _iterate(x, spec, next(starts), round.site)
                next_starts.append(start)
            means.append(mean)
            losses.append(lost)
        return means, losses, tuple(next_starts)

    def _take_turns(self, shards: list[tuple[jax.Array, Spec]], round: Round) -> list[tuple[jax.Array, jax.Array]]:
        """Returns the mean of each vector, and what it lost."""
        if not shards:
            return []
        site = round.site
        vectors = [site.gather(x, spec) for x, spec in shards]
        turns = ceil_div(sum(x.size for x in vectors), self.window)
        turn = round.number % turns
        joined = join(vectors, (turns, self.window))
        mean = site.mean(lax.dynamic_index_in_dim(joined, turn), ()) * round.gain(turns)
        is_due = (jnp.arange(turns) == turn)[:, None]
        means = part(jnp.where(is_due, mean, 0), vectors)
        losses = part(jnp.where(is_due, 0, joined), vectors)
        triples = zip(means, losses, shards, strict=True)
        return [(site.shard(mean, spec), site.shard(lost, spec)) for mean, lost, (_, spec) in triples]


def _iterate(x: jax.Array, spec: Spec, start: jax.Array, site: Site) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the mean of a shard of a matrix, what it lost, and the next start, which is `[bands, columns, rank]`."""
    count = _row_dimensions(tuple(size * site.count(axes) for size, axes in zip(x.shape, spec, strict=True)))
    row_axes, column_axes = sum(spec[:count], ()), sum(spec[count:], ())
    rows = math.prod(x.shape[:count])

    # Each band takes some rows of every shard.
    def as_bands(matrix: jax.Array) -> jax.Array:
        return jnp.pad(matrix, ((0, -rows % len(start)), (0, 0))).reshape(len(start), -1, matrix.shape[1])

    def as_rows(bands: jax.Array) -> jax.Array:
        return bands.reshape(-1, bands.shape[2])[:rows]

    bands = as_bands(x.reshape(rows, -1))
    own_left = site.sum(bands @ site.shard(start, ((), column_axes)), column_axes)
    left = site.gather(as_bands(site.mean(as_rows(own_left), (row_axes,))), ((), row_axes))
    # Householder's QR gives an orthonormal basis for any input, zeros too.
    left = site.shard(jnp.linalg.qr(left)[0], ((), row_axes))
    own_right = site.sum(left.mT @ bands, row_axes)
    right = site.mean(own_right, (column_axes,))
    mean = as_rows(left @ right).reshape(x.shape)
    lost = as_rows(bands - left @ own_right).reshape(x.shape)
    return mean, lost, _next_start(site.gather(right.mT, ((), column_axes)), start)


def _next_start(right: jax.Array, old: jax.Array) -> jax.Array:
    """Scaled so that the next product stays in range. A column of zeros would never leave zero, so it is not kept."""
    peak = jnp.abs(right).max(axis=1, keepdims=True)
    usable = peak > 1e-30
    return jnp.where(usable, right / jnp.where(usable, peak, 1), old)
