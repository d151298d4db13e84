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
    """`w` in this format, or as it is for None. `"auto"` is resolved here, where the values are."""
    result, error = w, 0.0
    if format is not None and isinstance(w, jax.ShapeDtypeStruct):
        result, error = _shapes_of(parameter, w, format), math.nan
    elif format is not None and not is_packed(w):
        floats = checked_floats(parameter, w)
        if format in CASTS:
            result, lost = _cast(floats, format)
            if not jnp.isfinite(lost):
                raise ValueError(f"{printable(parameter.path)} holds values that are non-finite in {format}")
        else:
            assert parameter.split is not None
            # But for ternary, the function rounds by the very fit that packs. A second fit would change the values.
            is_as_trained = parameter.rounded == format != "ternary"
            if parameter.rounded and not is_as_trained:
                floats = round_as(floats, parameter.rounded, parameter.split)
            if format == "auto":
                format = "ternary" if is_ternary(floats, parameter.split) else parameter.default_format
            result, lost = quantize_as(floats, format, parameter.split, parameter.path)
            if format == "int8_channel" and parameter.taps and not (parameter.rounded or result.shard_axes):
                result, lost = _with_balanced_taps(result, floats, parameter)
            lost = np.float32(0) if is_as_trained else lost
        error = float(lost)
    name = result.format if is_packed(result) else str(result.dtype)
    sizes = _nbytes(w), _nbytes(result)
    return result, WeightReport(parameter.path, parameter.shape, name, *sizes, error, note, parameter.is_weight)


def _shapes_of(parameter: Parameter, w: jax.ShapeDtypeStruct, format: str) -> Any:
    if format in CASTS:
        return w.update(dtype=jnp.dtype(format))
    assert parameter.split is not None
    return quantize_as(w, parameter.default_format if format == "auto" else format, parameter.split, parameter.path)[0]


def _with_balanced_taps(plain: QuantizedArray, floats: jax.Array, parameter: Parameter) -> tuple[QuantizedArray, Any]:
    exact = np.asarray(floats).astype(np.float32)
    values = balanced(exact, plain.split, parameter.taps)
    packed, _ = quantize_as(
        jax.device_put(values, floats.sharding if floats.committed else None), plain.format, plain.split, parameter.path
    )
    unit = np.abs(exact).max() or 1
    error = np.linalg.norm((values - exact) / unit) / max(np.linalg.norm(exact / unit), 1e-30)
    return dataclasses.replace(packed, dtype=plain.dtype), error


def checked_floats(parameter: Parameter, w: Any) -> jax.Array:
    """Returns a weight that is not packed, as the function sees it."""
    if isinstance(w, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(f"{printable(parameter.path)} has a shape but no values, and packing needs them")
    return jnp.asarray(as_computed(w))


def reasons(graph: Graph) -> Mapping[str, str]:
    """Why each parameter that has no format has none."""
    found = {parameter.path: parameter.obstacle or "" for parameter in graph.parameters}
    for node in graph.nodes:
        if node.path is not None:
            found[node.path] = "" if FORMAT in node.metadata else node.metadata.get(REASON, "")
    return found


@functools.partial(jax.jit, static_argnums=1)
def _cast(w: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    wide, info = w.astype(jnp.float32), jnp.finfo(dtype)
    # Not through the cast itself, which XLA may drop when it is followed by one back.
    kept = jax.lax.optimization_barrier(w.astype(dtype))
    peak = jnp.maximum(jnp.abs(wide).max(initial=0), info.tiny.astype(jnp.float32))
    lost, whole = (jnp.sum(jnp.square(x / peak)) for x in (kept.astype(jnp.float32) - wide, wide))
    return kept, jnp.sqrt(lost / jnp.maximum(whole, 1e-30))


def _nbytes(leaf: Any) -> int:
    return int(leaf.nbytes if is_packed(leaf) else leaf.size * leaf.dtype.itemsize)
