"""What packing did to each weight and to the output."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.terminal import warn
from jaxaccel.display.units import format_bytes
from jaxaccel.formats import trees
from jaxaccel.formats.shards import on_host, unsharded
from jaxaccel.formats.spec import FORMATS
from jaxaccel.tracing.fusion.replace import Fusion

LARGE_ERROR = 0.25
LARGE_FLOAT_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class WeightReport:
    """One parameter. `error` is the norm of its change, relative to its own norm, or NaN if it has no values.

    `is_weight` is False for what is never packed: integers, a module's state and adapters.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    bytes_before: int
    bytes_after: int
    error: float
    note: str
    is_weight: bool = True

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1

    @property
    def is_packed(self) -> bool:
        return self.format in FORMATS

    @property
    def float_bytes(self) -> int:
        """What it would take in float, for one that came packed too."""
        return (
            4 * math.prod(self.shape)
            if self.is_packed and self.bytes_before == self.bytes_after > 0
            else self.bytes_before
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What packing and fusing did.

    Attributes:
      weights: every parameter.
      output_error: the relative error of the output on the held-out calibration examples, or else on the example. It is
        None if that had no values.
      fusions: what was fused for the example, and what nearly was.
      speedup: the time of plain `jax.jit` on the example over ours, from a few calls. It is None if the example had
        no values, or the parameters were packed already.
      held_out: how many calibration examples were kept from the rounding, to measure on.
    """

    weights: tuple[WeightReport, ...]
    output_error: float | None
    fusions: tuple[Fusion, ...] = ()
    speedup: float | None = dataclasses.field(default=None, compare=False)
    held_out: int = 0

    @property
    def bytes_before(self) -> int:
        return sum(weight.bytes_before for weight in self.weights)

    @property
    def bytes_after(self) -> int:
        return sum(weight.bytes_after for weight in self.weights)

    @property
    def packed_share(self) -> float:
        """The share of the weight matrices that is packed, by their bytes in float. Vectors do not count."""
        return sum(w.float_bytes for w in self._matrices if w.is_packed) / max(self._matrix_bytes, 1)

    @property
    def _matrices(self) -> list[WeightReport]:
        return [weight for weight in self.weights if weight.is_weight and weight.is_matrix]

    @property
    def _matrix_bytes(self) -> int:
        return sum(weight.float_bytes for weight in self._matrices)

    def _causes(self, wanted: Collection[str] = ()) -> list[tuple[int, str]]:
        """Returns the bytes that each cause leaves in float and a sentence on it, the largest first."""
        by_cause = collections.defaultdict(list)
        for weight in self._matrices:
            if not weight.is_packed and weight.path not in wanted:
                by_cause[weight.note or f"it is stored in {weight.format}"].append(weight)
        found = []
        for cause, weights in by_cause.items():
            size = sum(weight.bytes_before for weight in weights)
            largest = max(weights, key=lambda weight: weight.bytes_before).path
            others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
            found.append((size, f"{format_bytes(size)} in {largest}{others}: {cause}"))
        return sorted(found, reverse=True)

    def warn_of_floats(self, wanted: Collection[str]) -> None:
        """Warns if much of the weights stays in float, apart from those at the paths for which that is `wanted`."""
        causes = self._causes(wanted)
        share = sum(size for size, _ in causes) / max(self._matrix_bytes, 1)
        if share > LARGE_FLOAT_SHARE:
            warn(f"{share:.0%} of the weights' bytes stay in float; the most are {causes[0][1]}")

    def table(self) -> Table:
        shown = [w for w in self.weights if w.is_matrix or w.bytes_after != w.bytes_before]
        rows = []
        for w in shown:
            sizes = format_bytes(w.bytes_before), format_bytes(w.bytes_after)
            rows.append(
                (w.path, list(w.shape), w.format, *sizes, "" if math.isnan(w.error) else f"{w.error:.2%}", w.note)
            )
        notes = [f"{hidden} vectors and scalars are unchanged."] if (hidden := len(self.weights) - len(shown)) else []
        for fusion in self.fusions:
            outcome = f"Fused {fusion.pattern}" if fusion.is_fused else f"Did not fuse {fusion.pattern}"
            notes.append(f"{outcome}, {fusion.count}x: {fusion.note}.")
        if self.held_out:
            notes.append(f"The output's error is that on held-out calibration examples: {self.held_out}.")
        if self.speedup is not None:
            notes.append(f"On the example it ran {self.speedup:.2f}x as fast as plain jax.jit.")
        error = "not measured" if self.output_error is None else f"{self.output_error:.2%}"
        change = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        columns = "parameter", "shape", "format", "before", "after", "error", "note"
        title = f"Parameters: {change}, {self.packed_share:.0%} of the weights packed; output error: {error}"
        summary = [f"In float: {sentence}." for _, sentence in self._causes()]
        return Table(title, columns, rows, notes, numbers=(3, 4, 5), summary=summary)

    def warn(self) -> None:
        """Warns if ordinary weights were rounded to ternary, or else if the output's error is large."""
        data = "held-out examples" if self.held_out else "example"
        output = "" if self.output_error is None else f"the output on the {data} is off by {self.output_error:.0%}"
        if worst := max(
            (weight.error for weight in self.weights if weight.format == "ternary" and weight.error > 0), default=0
        ):
            message = f"rounding to ternary changed weights by up to {worst:.0%}{output and ', and '}{output}"
            warn(f"{message}; only models that were trained as ternary survive it")
        elif self.output_error is not None and self.output_error > LARGE_ERROR:
            warn(f"{output}; choose a finer format, or give tolerance=")


def output_error(actual: Any, expected: Any) -> float:
    """The worst leaf's error: for floats the relative norm, and for anything else the share that differs."""
    pairs = zip(_arrays(actual), _arrays(expected), strict=True)
    return max((_leaf_error(a, b) for a, b in pairs if a is not None and b is not None), default=0.0)


def pooled(results: Sequence[Any]) -> list[jax.Array]:
    """Returns the results of several calls as one, in which each array holds the values of all."""
    arrays = ([unsharded(x).reshape(-1) for x in _arrays(result) if x is not None] for result in results)
    return [jnp.concatenate([x for x in same if x is not None]) for same in itertools.zip_longest(*arrays)]


def _arrays(result: Any) -> Sequence[Any]:
    """Without the state and weights that a function may return beside its output."""
    leaves = jax.tree.leaves(result, lambda node: trees.is_stored(node) or trees.is_variable(node))
    return [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]


def _leaf_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return np.inf
    if not jax.dtypes.issubdtype(expected.dtype, np.inexact):
        return float(np.mean(on_host(actual != expected))) if expected.size else 0.0
    actual, expected = (
        on_host(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (actual, expected)
    )
    # A huge value that is the same in both is a mask, and would hide the error of the rest.
    finite = np.isfinite(expected) & ~((actual == expected) & (np.abs(expected) >= 1e4))
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    lost, whole = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    return float(lost / whole) if whole else np.inf if lost else 0.0
