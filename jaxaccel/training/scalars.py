"""Choosing whether a Python number is static or traced, for a function that jits itself."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxaccel.formats import trees

_Result = TypeVar("_Result")
_Path = tuple[Any, ...]


class ChangingNumbers:
    """Traces a Python number from the first time that its value changes, so that a schedule does not compile each step.

    A number that stays the same stays a Python number, as under `jax.grad`. So does one whose value the function
    needs, for a shape or an `if`.
    """

    def __init__(self) -> None:
        self._first_values: dict[_Path, Any] = {}
        self._changing: set[_Path] = set()
        self._must_be_static: set[_Path] = set()

    def call(self, fn: Callable[[Any, Any], _Result], args: Any, kwargs: Any) -> _Result:
        """Returns `fn(args, kwargs)`, with arrays for the changing numbers that it can take as arrays."""
        leaves = jax.tree.leaves_with_path((args, kwargs), _is_nnx)
        if any(isinstance(leaf, jax.core.Tracer) for _, leaf in leaves):
            return fn(args, kwargs)  # The caller compiles, and has chosen what is static.
        numbers = {path: leaf for path, leaf in leaves if type(leaf) in (int, float, complex)}
        for path, number in numbers.items():
            if self._first_values.setdefault(path, number) != number:
                self._changing.add(path)
        traced = (self._changing & numbers.keys()) - self._must_be_static
        if traced:
            with contextlib.suppress(Exception):  # If the numbers were not the cause, the next call raises it again.
                return fn(*_with_arrays((args, kwargs), traced))
        result = fn(args, kwargs)
        at_fault = {path for path in traced if not _takes_array(fn, (args, kwargs), path)}
        self._must_be_static |= at_fault or traced
        return result


def with_floats_as_arrays(params: Any) -> Any:
    """Turns Python floats among the parameters into arrays, as `jax.grad` does. Those inside a module are settings."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if type(x) in (float, complex) else x,
        params,
        is_leaf=lambda node: not isinstance(node, dict | list | tuple),
    )


def _takes_array(fn: Callable[..., Any], arguments: Any, path: _Path) -> bool:
    """Whether `fn` can be traced with an array in place of the number at `path`."""
    try:
        jax.eval_shape(lambda: fn(*_with_arrays(arguments, [path])))
    except Exception:
        return False
    return True


def _is_nnx(node: Any) -> bool:
    return trees.is_module(node) or trees.is_variable(node)


def _with_arrays(tree: Any, paths: Collection[_Path]) -> Any:
    return jax.tree.map_with_path(lambda path, x: jnp.asarray(x) if path in paths else x, tree, is_leaf=_is_nnx)
