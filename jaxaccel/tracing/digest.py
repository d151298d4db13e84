"""A hash of a jaxpr that is the same in every process."""

import enum
import hashlib
import itertools
import numbers
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxaccel.tracing import jaxprs


def digest(jaxpr: Any) -> str:
    """Hashes a jaxpr's equations, their wiring, shapes and parameters, and its scalar constants, but no names."""
    counter = itertools.count()
    hashed = hashlib.sha256()

    def step(eqn: jaxprs.Equation, inputs: list[Any]) -> list[int]:
        settings = sorted((key, _plain(value)) for key, value in eqn.params.items() if key != "name")
        types = [var.aval.str_short() for var in (*eqn.invars, *eqn.outvars)]
        bodies = list(map(digest, jaxprs_in_params(eqn.params)))
        hashed.update(repr((eqn.primitive.name, inputs, types, settings, bodies)).encode())
        return [next(counter) for _ in eqn.outvars]

    inputs = [f"input {number}" for number in range(len(jaxprs.opened(jaxpr).invars))]
    hashed.update(repr(jaxprs.walk(jaxpr, inputs, step, lambda value: ("constant", _plain(value)))).encode())
    return hashed.hexdigest()


def _plain(value: Any) -> Any:
    """Returns as much of a parameter or a constant as has the same `repr` in every process."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, numbers.Number | np.ndarray | np.generic):
        array = np.asarray(value)
        return array.item() if array.ndim == 0 else None
    return str(value) if isinstance(value, str | enum.Enum | np.dtype) else None
