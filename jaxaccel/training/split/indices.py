"""Finding the indices that only count the examples, as in `logits[jnp.arange(len(labels)), labels]`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.training.split.values import Value, Whole

_MAX_DEPTH = 12
"""How many equations back an index is followed."""


def counting_columns(eqn: Equation, inputs: list[Value]) -> dict[int, int]:
    """For a gather or scatter, maps each axis of the indices to the column that holds 0, 1, 2... along it."""
    if eqn.primitive.name != "gather" and not eqn.primitive.name.startswith("scatter"):
        return {}
    found = {}
    for number, column in enumerate(_columns(inputs[1], eqn.invars[1].aval.shape[-1])):
        if column is None:
            continue
        for axis in range(column.ndim):
            if np.array_equal(column, _iota(shape=column.shape, dimension=axis)):
                found[axis] = number
    return found


def _columns(indices: Value, count: int) -> list[np.ndarray | None]:
    """Returns each column of the indices that is known before the program runs, and None for the others."""
    origin = indices.origin
    if origin and origin.eqn.primitive.name == "concatenate":
        pieces = zip(origin.inputs, origin.eqn.invars, strict=True)
        if origin.eqn.params["dimension"] == origin.eqn.outvars[0].aval.ndim - 1:
            return [column for piece, x in pieces for column in _columns(piece, x.aval.shape[-1])]
    known = _as_constant(indices, _MAX_DEPTH)
    return [None if known is None else known[..., number] for number in range(count)]


def _as_constant(value: Value, depth: int) -> np.ndarray | None:
    """Returns a value as a NumPy constant, or None if it is not one. JAX would only stage the computation."""
    if value.layout is not Whole.REPLICATED:
        return None
    if not isinstance(value.array, jax.core.Tracer):
        return np.asarray(value.array)
    if value.origin is None or depth == 0 or value.origin.eqn.primitive.name not in _NUMPY:
        return None
    inputs = [_as_constant(x, depth - 1) for x in value.origin.inputs]
    if any(x is None for x in inputs):
        return None
    eqn = value.origin.eqn
    return np.asarray(_NUMPY[eqn.primitive.name](*inputs, **eqn.params)).astype(eqn.outvars[0].aval.dtype)


def _iota(*, shape: tuple[int, ...], dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=(dimension,))


def _broadcast(x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, **_: a + b,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda x, **_: x,
    "iota": _iota,
    "lt": lambda a, b: a < b,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stage": lambda x, **_: x,
}
