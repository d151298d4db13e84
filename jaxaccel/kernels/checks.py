"""Checks on arguments that several entry points share."""

import numbers
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Implementation = Literal["cpu", "pallas", "xla"]
"""The code that runs a kernel: native code on a CPU, a Pallas kernel, or plain JAX."""
IMPLEMENTATIONS = (None, *get_args(Implementation))
FLOAT_DTYPES = ("float32", "bfloat16", "float16")


def check_implementation(caller: str, implementation: str | None) -> None:
    """Raises `ValueError` unless `implementation` is None or an `Implementation`."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"{caller}: unknown implementation {implementation!r}; choose from {IMPLEMENTATIONS}")


def check_activations(caller: str, activations: str) -> None:
    """Raises `ValueError` unless `activations` is `"int8"` or `"float"`."""
    if activations not in ("int8", "float"):
        raise ValueError(f"{caller}: activations must be 'int8' or 'float', not {activations!r}")


def check_float_dtype(caller: str, name: str, dtype: np.dtype[Any]) -> None:
    """Raises `TypeError` unless the kernels take this dtype."""
    if dtype.name not in FLOAT_DTYPES:
        raise TypeError(f"{caller}: {name} must be float32, bfloat16 or float16, not {dtype}")


def as_floats(caller: str, name: str, value: ArrayLike) -> jax.Array:
    """Returns `value` as an array, and raises `TypeError` unless the kernels take its dtype."""
    array = jnp.asarray(value)
    check_float_dtype(caller, name, array.dtype)
    return array


def as_indices(caller: str, name: str, value: Any, low: int, high: int) -> jax.Array:
    """Returns `value` as int32. Where its values are known already, they must lie from `low` to `high`."""
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        known = known_indices(caller, name, value, low, high)
        return (value if isinstance(value, jax.Array) else jnp.asarray(known)).astype(jnp.int32)
    array = jnp.asarray(value)
    _check_integers(caller, name, array)
    return array.astype(jnp.int32)


def known_indices(caller: str, name: str, value: Any, low: int, high: int) -> np.ndarray:
    """Returns concrete indices as int32 in NumPy, and raises unless they are integers from `low` to `high`."""
    array = np.asarray(value)
    _check_integers(caller, name, array)
    if array.size and not low <= array.min() <= array.max() <= high:
        bad = array.min() if array.min() < low else array.max()
        raise ValueError(f"{caller}: {name} must lie from {low} to {high}, and {bad} does not")
    return array.astype(np.int32)


def _check_integers(caller: str, name: str, array: Any) -> None:
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{caller}: {name} must hold integers, not {array.dtype}")


def check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    """Raises `ValueError` unless `value` is an integer from `least` to `most`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} may be at most {most}, not {value}")
