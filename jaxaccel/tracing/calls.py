"""Flattening a call of a user's function into its arrays and a hashable rest, with NNX state carried in and out."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
from flax import nnx

from jaxaccel.display.terminal import printable
from jaxaccel.formats import trees


@dataclasses.dataclass(frozen=True)
class _StaticLeaf:
    """A value that is part of the compiled program. The type is kept because `1 == 1.0 == True`."""

    value: Any
    kind: type


def _static_leaf(value: Any) -> _StaticLeaf:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"a {type(value).__name__} is neither an array nor hashable, so it cannot be static") from None
    return _StaticLeaf(value, type(value))


def unmarked(leaf: Any) -> Any:
    """Returns a static argument as it was before `Statics.mark`, and any other leaf as it is."""
    return leaf.value if isinstance(leaf, _StaticLeaf) else leaf


@dataclasses.dataclass(frozen=True)
class Statics:
    """A choice of arguments, such as those that are static or donated in `jax.jit`.

    Attributes:
      numbers: their positions.
      names: their keywords.
    """

    numbers: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, fn: Callable[..., Any], numbers: int | Iterable[int], names: str | Iterable[str]) -> "Statics":
        """Completes the positions and names from `fn`'s signature, so that an argument may be passed either way."""
        numbers = {numbers} if isinstance(numbers, int | str) else set(numbers)
        names = {names} if isinstance(names, str) else set(names)
        if wrong := [number for number in numbers if not isinstance(number, Integral)]:
            raise TypeError(f"the position of an argument must be an integer, not {wrong[0]!r:.80}")
        _check_names(fn, names)
        parameters = inspect.signature(fn).parameters.values() if numbers or names else ()
        for number, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (number in numbers or parameter.name in names):
                numbers.add(number)
                names.add(parameter.name)
        return cls(frozenset(numbers), frozenset(names))

    def mark(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments with each static one wrapped as a single hashable leaf."""
        if 0 in self.numbers:
            raise ValueError("argument 0 holds the parameters, and cannot be static")
        return (
            tuple(_static_leaf(x) if {i, i - len(args)} & self.numbers else x for i, x in enumerate(args)),
            {name: _static_leaf(x) if name in self.names else x for name, x in kwargs.items()},
        )


def _check_names(fn: Callable[..., Any], names: Collection[str]) -> None:
    """Refuses a name that no call of `fn` can have, since a misspelt one would be ignored."""
    # A wrapper shows the signature of what it wraps, and may take further keywords.
    if not names or hasattr(fn, "__wrapped__"):
        return
    parameters = {**inspect.signature(fn).parameters, **inspect.signature(fn, follow_wrapped=False).parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if unknown := [name for name in names if name not in parameters]:
        raise ValueError(f"the function has no argument {unknown[0]!r}; it takes {', '.join(parameters)}")


@dataclasses.dataclass(frozen=True)
class Frame:
    """The static part of a call: everything but its arrays.

    Attributes:
      structure: the tree structure of `(args, kwargs)`.
      leaves: the static leaves, with None for each array. Those of the first argument come first.
    """

    structure: trees.Structure
    leaves: tuple[_StaticLeaf | None, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.leaves))

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        """Returns `(args, kwargs)` with these arrays, in new NNX variables."""
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if leaf is None else leaf.value for leaf in self.leaves])


def flatten_call(args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics | None) -> tuple[list[Any], Frame]:
    """Flattens a call into its arrays and its `Frame`.

    Given `statics`, Python numbers after the first argument count as arrays, as for `jit`. Otherwise they are static.
    """
    marked = statics.mark(args, kwargs) if statics else (tuple(args), dict(kwargs))
    leaves, structure = trees.flatten(marked)
    traced = [trees.is_array(leaf) for leaf in leaves]
    if all(traced):
        return leaves, Frame(structure, (None,) * len(leaves))
    if statics:
        first = len(trees.flatten(args[0])[0])
        traced[first:] = [trees.is_array(leaf) or type(leaf) in (int, float, complex) for leaf in leaves[first:]]
    pairs = list(zip(leaves, traced, strict=True))
    for number, (leaf, is_traced) in enumerate(pairs):
        if not is_traced and not isinstance(leaf, Hashable):
            path = trees.paths({"arguments": marked[0], "kwargs": marked[1]})[number].removeprefix("arguments/0/")
            raise TypeError(
                f"{printable(path)} is a {type(leaf).__name__}, which is neither an array nor hashable, so it cannot "
                "be static. If it wraps an array, pass that; a whole Keras model goes to accelerate_module"
            )
        if not is_traced:
            trees.check_opaque(leaf)
    rest = tuple(None if is_traced else _static_leaf(unmarked(leaf)) for leaf, is_traced in pairs)
    return [leaf for leaf, is_traced in pairs if is_traced], Frame(structure, rest)


def run_pure(fn: Callable[..., Any], frame: Frame, *arrays: Any) -> tuple[Any, dict[int, Any]]:
    """Calls `fn` on copies of its arguments. Returns its result, and the new values of the NNX variables that it set.

    Each new value is keyed by its variable's index in `variables((args, kwargs))`.
    """
    args, kwargs = frame.unflatten(arrays)
    found = variables((args, kwargs))
    modules = list(filter(trees.is_module, jax.tree.leaves((args, kwargs), trees.is_module)))
    attributes = _snapshot(modules)
    before = list(map(_snapshot, variable_values(found)))
    result = fn(*args, **kwargs)
    if _snapshot(modules)[:2] != attributes[:2]:
        raise ValueError(
            "the function adds, removes or replaces an attribute of a module, as `sow` does, and that cannot be "
            "carried out of the accelerated call; keep changing state in an nnx.Variable that exists beforehand"
        )
    return result, _changed(enumerate(variable_values(found)), before)


def variables(tree: Any) -> list[nnx.Variable[Any]]:
    """Returns the NNX variables in a tree, each once, in the order of its leaves."""
    return list({id(x): x for x in jax.tree.leaves(tree, trees.is_variable) if trees.is_variable(x)}.values())


def _snapshot(tree: Any) -> tuple[Any, list[int], list[Any]]:
    """Returns a tree's structure, its leaves' ids, and the leaves themselves, which keep those ids from reuse."""
    leaves, structure = jax.tree.flatten(tree, lambda node: trees.is_stored(node) or trees.is_variable(node))
    return structure, list(map(id, leaves)), leaves


def _changed(values: Iterable[tuple[int, Any]], before: Sequence[Any]) -> dict[int, Any]:
    return {number: value for number, value in values if _snapshot(value)[:2] != before[number][:2]}


def changed(values: Mapping[int, Any], tree: Any) -> dict[int, Any]:
    """Returns those of the values from `run_pure` that the variables of `tree` do not hold already."""
    return _changed(values.items(), list(map(_snapshot, variable_values(tree)))) if values else {}


def variable_values(tree: Any) -> list[Any]:
    """Returns the raw value of each of `variables(tree)`."""
    return [variable.get_raw_value() for variable in variables(tree)]


def set_variables(tree: Any, changes: Mapping[int, Any], known: Sequence[nnx.Variable[Any]] | None = None) -> None:
    """Applies the changes from `run_pure` to the call's own variables, which are `known` or else looked up."""
    found = known or (variables(tree) if changes else [])
    for number, value in changes.items():
        found[number].set_raw_value(value)
