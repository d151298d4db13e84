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


def _as_matrix(shape: Shape) -> _Factors | None:
    """The squarest matrix that a reshape gives, or None if not even rank 1 would save anything."""
    rows, columns = min(((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)), key=sum)
    return _Factors(rows, columns) if rows + columns < rows * columns else None


@dataclasses.dataclass(frozen=True)
class PowerSGD(Compressor):
    """Vectors have no low rank, so their values take turns, `window` of them in each round."""

    matrices: tuple[_Factors | None, ...]
    window: int

    feedback = 1.0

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
        pairs = list(zip(values, self.matrices, strict=True))
        vectors = iter(zip(*self._take_turns([x for x, m in pairs if m is None], round), strict=True))
        whole = iter(round.workers.mean([x for x, m in pairs if m and not m.rank]))
        bands = [x.reshape(m.bands, -1, m.columns) for x, m in pairs if m and m.rank]

        # Householder's QR gives an orthonormal basis for any input, zeros too.
        lefts = [jnp.linalg.qr(p)[0] for p in round.workers.mean([x @ q for x, q in zip(bands, state, strict=True)])]
        own = [p.mT @ x for p, x in zip(lefts, bands, strict=True)]
        rights = round.workers.mean(own)
        factored = iter(zip(bands, lefts, own, rights, strict=True))

        def results(x: jax.Array, matrix: _Factors | None) -> tuple[jax.Array, jax.Array]:
            if matrix is None:
                return next(vectors)
            if not matrix.rank:
                return next(whole), jnp.zeros_like(x)
            band, left, own_right, right = next(factored)
            return (left @ right).reshape(x.shape), (band - left @ own_right).reshape(x.shape)

        means, lost = map(list, zip(*(results(*pair) for pair in pairs), strict=True))
        return means, lost, tuple(_next_start(right.mT, q) for right, q in zip(rights, state, strict=True))

    def _take_turns(self, vectors: Arrays, round: Round) -> tuple[Arrays, Arrays]:
        if not vectors:
            return [], []
        turns = ceil_div(sum(x.size for x in vectors), self.window)
        joined, turn = join(vectors, (turns, self.window)), round.number % turns
        mean = round.workers.mean(lax.dynamic_index_in_dim(joined, turn)) * round.gain(turns)
        is_due = (jnp.arange(turns) == turn)[:, None]
        return part(jnp.where(is_due, mean, 0), vectors), part(jnp.where(is_due, 0, joined), vectors)


def _next_start(right: jax.Array, old: jax.Array) -> jax.Array:
    """Scaled so that the next product stays in range. A column of zeros would never leave zero, so it is not kept."""
    peak = jnp.abs(right).max(axis=1, keepdims=True)
    usable = peak > 1e-30
    return jnp.where(usable, right / jnp.where(usable, peak, 1), old)
