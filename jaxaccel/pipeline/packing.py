"""The packer: applying a plan to weights, one at a time, and measuring what that loses."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.display.terminal import printable
from jaxaccel.formats.array import QuantizedArray, is_packed
from jaxaccel.formats.balance import balanced
from jaxaccel.formats.convert import is_ternary, quantize_as
from jaxaccel.formats.floats import as_computed
from jaxaccel.formats.rounding import round_as
from jaxaccel.pipeline.graph import FORMAT, REASON, Graph, Parameter
from jaxaccel.pipeline.report import WeightReport
from jaxaccel.pipeline.settings import CASTS


def pack(parameter: Parameter, w: Any, format: str | None, note: str = "") -> tuple[Any, WeightReport]:
    """Packs or casts one parameter.

    Args:
      parameter: its description in the graph.
      w: its value, or a `ShapeDtypeStruct`. A packed value is not changed.
      format: a packed format, a float dtype, `"auto"` to decide from the values, or None to change nothing.
      note: a remark for the report.

    Returns:
      The new value and its report.
    """
    if format is not None and isinstance(w, jax.ShapeDtypeStruct):
        result = _pack_abstract(parameter, w, format)
        error = math.nan
    elif format is None or is_packed(w):
        result = w
        error = 0.0
    elif format in CASTS:
        result, error = _cast(checked_floats(parameter, w), format)
        if not jnp.isfinite(error):
            raise ValueError(f"{printable(parameter.path)} holds values that are non-finite in {format}")
    else:
        result, error = _quantize(parameter, checked_floats(parameter, w), format)
    report = WeightReport(
        path=parameter.path,
        shape=parameter.shape,
        format=result.format if is_packed(result) else str(result.dtype),
        bytes_before=_nbytes(w),
        bytes_after=_nbytes(result),
        error=float(error),
        note=note,
        is_weight=parameter.is_weight,
    )
    return result, report


def _quantize(parameter: Parameter, floats: jax.Array, format: str) -> tuple[QuantizedArray, Any]:
    """Returns the packed weight, and its relative error against the values that the function multiplies by."""
    assert parameter.split is not None
    # Except for ternary, the function rounds with the same fit that packs. Fitting twice would change the values.
    is_as_trained = parameter.rounded == format != "ternary"
    if parameter.rounded and not is_as_trained:
        floats = round_as(floats, parameter.rounded, parameter.split)
    if format == "auto":
        format = "ternary" if is_ternary(floats, parameter.split) else parameter.default_format
    packed, error = quantize_as(floats, format, parameter.split, parameter.path)
    if format == "int8_channel" and parameter.taps and not (parameter.rounded or packed.shard_axes):
        packed, error = _with_balanced_taps(packed, floats, parameter)
    return packed, 0.0 if is_as_trained else error


def _pack_abstract(parameter: Parameter, w: jax.ShapeDtypeStruct, format: str) -> Any:
    """Returns the shapes that packing would produce."""
    if format in CASTS:
        return w.update(dtype=jnp.dtype(format))
    assert parameter.split is not None
    return quantize_as(w, parameter.default_format if format == "auto" else format, parameter.split, parameter.path)[0]


def _with_balanced_taps(plain: QuantizedArray, floats: jax.Array, parameter: Parameter) -> tuple[QuantizedArray, Any]:
    """Returns a filter repacked so that the rounding errors of its taps cancel, and its relative error."""
    exact = np.asarray(floats).astype(np.float32)
    values = balanced(exact, plain.split, parameter.taps)
    placed = jax.device_put(values, floats.sharding if floats.committed else None)
    packed, _ = quantize_as(placed, plain.format, plain.split, parameter.path)
    peak = np.abs(exact).max() or 1
    error = np.linalg.norm((values - exact) / peak) / max(np.linalg.norm(exact / peak), 1e-30)
    return dataclasses.replace(packed, dtype=plain.dtype), error


def checked_floats(parameter: Parameter, w: Any) -> jax.Array:
    """Returns a weight that is not packed, as the function sees it."""
    if isinstance(w, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(f"{printable(parameter.path)} has a shape but no values, and packing needs them")
    return jnp.asarray(as_computed(w))


def reasons(graph: Graph) -> Mapping[str, str]:
    """Returns for each path why the plan leaves it as it is, or an empty string if it has a format."""
    found = {parameter.path: parameter.obstacle or "" for parameter in graph.parameters}
    for node in graph.nodes:
        if node.path is not None:
            found[node.path] = "" if FORMAT in node.metadata else node.metadata.get(REASON, "")
    return found


@functools.partial(jax.jit, static_argnums=1)
def _cast(w: jax.Array, dtype: str) -> tuple[jax.Array, Any]:
    """Returns `w` in this dtype, and the relative error of that."""
    wide = w.astype(jnp.float32)
    # Without the barrier, XLA may drop a cast that is followed by one back, and so measure no error.
    result = jax.lax.optimization_barrier(w.astype(dtype))
    peak = jnp.maximum(jnp.abs(wide).max(initial=0), jnp.finfo(dtype).tiny.astype(jnp.float32))
    squared_error = jnp.sum(jnp.square((result.astype(jnp.float32) - wide) / peak))
    squared_norm = jnp.sum(jnp.square(wide / peak))
    return result, jnp.sqrt(squared_error / jnp.maximum(squared_norm, 1e-30))


def _nbytes(leaf: Any) -> int:
    return int(leaf.nbytes if is_packed(leaf) else leaf.size * leaf.dtype.itemsize)
