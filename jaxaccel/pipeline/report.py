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
"""A larger relative error of the output causes a warning."""
LARGE_FLOAT_SHARE = 0.25
"""A warning is issued if more of the weights' bytes stay in float without being asked to."""


@dataclasses.dataclass(frozen=True)
class WeightReport:
    """What packing did to one parameter.

    Attributes:
      path: the keys from the root of the parameters, joined by slashes.
      shape: its shape as the function sees it.
      format: its packed format, or else its dtype.
      bytes_before: its size as it was given.
      bytes_after: its size now.
      error: the norm of its change relative to its own norm, or NaN if it has no values.
      note: why it was left in float or backed off, or whether it was calibrated.
      is_weight: False for what is never packed: integers, a module's state and adapters.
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
        """Whether at least two of its axes are longer than 1."""
        return sum(size > 1 for size in self.shape) > 1

    @property
    def is_packed(self) -> bool:
        """Whether it is now in a packed format."""
        return self.format in FORMATS

    @property
    def float_bytes(self) -> int:
        """Its size in floats, which are taken to be float32 if it was given packed."""
        was_given_packed = self.is_packed and self.bytes_before == self.bytes_after > 0
        return 4 * math.prod(self.shape) if was_given_packed else self.bytes_before


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What packing and fusing did. It prints as a table.

    Attributes:
      weights: a report for every parameter.
      output_error: the relative error of the output on the held-out calibration examples, or else on the example. It is
        None if that had no values.
      fusions: what was fused for the example, and what nearly was.
      speedup: how many times faster than plain `jax.jit` the example ran, from a few calls. It is None if the example
        had no values, or the parameters were packed already.
      held_out: how many calibration examples were held out to measure the error on.
    """

    weights: tuple[WeightReport, ...]
    output_error: float | None
    fusions: tuple[Fusion, ...] = ()
    speedup: float | None = dataclasses.field(default=None, compare=False)
    held_out: int = 0

    @property
    def bytes_before(self) -> int:
        """The size of all the parameters as they were given."""
        return sum(weight.bytes_before for weight in self.weights)

    @property
    def bytes_after(self) -> int:
        """The size of all the parameters now, with their padding."""
        return sum(weight.bytes_after for weight in self.weights)

    @property
    def packed_share(self) -> float:
        """The share of the weight matrices that is packed, by their bytes in float. Vectors do not count."""
        return _share_of_matrices(self, sum(w.float_bytes for w in _matrices(self) if w.is_packed))

    def table(self) -> Table:
        """Returns the table that the report prints as, with a row for each matrix and each changed parameter."""
        shown = [w for w in self.weights if w.is_matrix or w.bytes_after != w.bytes_before]
        rows = []
        for w in shown:
            before = format_bytes(w.bytes_before)
            after = format_bytes(w.bytes_after)
            error = "" if math.isnan(w.error) else f"{w.error:.2%}"
            rows.append((w.path, list(w.shape), w.format, before, after, error, w.note))
        notes = []
        if hidden := len(self.weights) - len(shown):
            notes.append(f"{hidden} vectors and scalars are unchanged.")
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
        summary = [f"In float: {sentence}." for _, sentence in _float_causes(self)]
        return Table(title, columns, rows, notes, numbers=(3, 4, 5), summary=summary)

    def warn(self) -> None:
        """Issues a `JaxaccelWarning` if rounding to ternary lost anything, or else if the output's error is large."""
        data = "held-out examples" if self.held_out else "example"
        output = "" if self.output_error is None else f"the output on the {data} is off by {self.output_error:.0%}"
        ternary_errors = [weight.error for weight in self.weights if weight.format == "ternary" and weight.error > 0]
        if ternary_errors:
            message = f"rounding to ternary changed weights by up to {max(ternary_errors):.0%}"
            if output:
                message += f", and {output}"
            warn(f"{message}; only models that were trained as ternary survive it")
        elif self.output_error is not None and self.output_error > LARGE_ERROR:
            warn(f"{output}; choose a finer format, or give tolerance=")


def warn_of_floats(report: Report, wanted: Collection[str]) -> None:
    """Warns if much of the weights stays in float, not counting the paths in `wanted`."""
    causes = _float_causes(report, wanted)
    share = _share_of_matrices(report, sum(size for size, _ in causes))
    if share > LARGE_FLOAT_SHARE:
        _, largest = causes[0]
        warn(f"{share:.0%} of the weights' bytes stay in float; the most are {largest}")


def _matrices(report: Report) -> list[WeightReport]:
    return [weight for weight in report.weights if weight.is_weight and weight.is_matrix]


def _share_of_matrices(report: Report, nbytes: int) -> float:
    """Returns `nbytes` as a share of the size of all the weight matrices in float."""
    return nbytes / max(sum(weight.float_bytes for weight in _matrices(report)), 1)


def _float_causes(report: Report, wanted: Collection[str] = ()) -> list[tuple[int, str]]:
    """Returns the bytes that each cause leaves in float and a sentence on it, the largest first."""
    by_cause = collections.defaultdict(list)
    for weight in _matrices(report):
        if not weight.is_packed and weight.path not in wanted:
            by_cause[weight.note or f"it is stored in {weight.format}"].append(weight)
    found = []
    for cause, weights in by_cause.items():
        size = sum(weight.bytes_before for weight in weights)
        largest = max(weights, key=lambda weight: weight.bytes_before).path
        others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
        found.append((size, f"{format_bytes(size)} in {largest}{others}: {cause}"))
    return sorted(found, reverse=True)


def output_error(actual: Any, expected: Any) -> float:
    """Returns the worst leaf's error: the relative norm for floats, and the share that differs for anything else."""
    pairs = zip(_arrays(actual), _arrays(expected), strict=True)
    return max((_leaf_error(a, b) for a, b in pairs if a is not None and b is not None), default=0.0)


def concatenate_results(results: Sequence[Any]) -> list[jax.Array]:
    """Returns one flat array for each output, which holds its values from all these calls."""
    arrays = ([unsharded(x).reshape(-1) for x in _arrays(result) if x is not None] for result in results)
    return [jnp.concatenate([x for x in same if x is not None]) for same in itertools.zip_longest(*arrays)]


def _arrays(result: Any) -> Sequence[Any]:
    """Returns the leaves of a result, with None for any state or weights that a function returns beside its output."""
    leaves = jax.tree.leaves(result, lambda node: trees.is_stored(node) or trees.is_variable(node))
    return [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]


def _leaf_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return np.inf
    if not jax.dtypes.issubdtype(expected.dtype, np.inexact):
        return float(np.mean(on_host(actual != expected))) if expected.size else 0.0
    actual = _in_double_precision(actual)
    expected = _in_double_precision(expected)
    # A huge value that is the same in both is a mask, and would hide the error of the rest.
    finite = np.isfinite(expected) & ~((actual == expected) & (np.abs(expected) >= 1e4))
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    difference = np.linalg.norm(actual[finite] - expected[finite])
    norm = np.linalg.norm(expected[finite])
    if not norm:
        return np.inf if difference else 0.0
    return float(difference / norm)


def _in_double_precision(x: Any) -> np.ndarray:
    return on_host(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64)
