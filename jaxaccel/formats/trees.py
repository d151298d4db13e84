"""The leaves of a tree of parameters, under paths that are written the same way everywhere."""

import collections
import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax import tree_util

from jaxaccel.display.terminal import printable
from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.array import is_packed as is_packed
from jaxaccel.formats.floats import FloatWeight


def _instance_of(*kinds: type) -> Callable[[object], bool]:
    """Returns an `isinstance` test that is cached by type. Each call of a packed function tests every leaf."""
    known: Callable[[type], bool] = functools.lru_cache(1024)(lambda kind: issubclass(kind, kinds))
    return lambda value: known(type(value))


_STORED = QuantizedArray, FloatWeight
is_stored = _instance_of(*_STORED)
"""Returns whether a value is a pytree that stands for one array."""
is_array = _instance_of(jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct, *_STORED)
is_variable = _instance_of(nnx.Variable)
is_module = _instance_of(nnx.Pytree)
is_box = _instance_of(nnx.Variable, AxisMetadata)
_is_box_or_stored = _instance_of(nnx.Variable, AxisMetadata, *_STORED)


def check_opaque(leaf: object) -> None:
    """Raises for a leaf that is no array but may hide some, which would be frozen into a program or not saved."""
    has_state = type(leaf).__hash__ is object.__hash__ and getattr(leaf, "__dict__", None) and not callable(leaf)
    if has_state or is_module(leaf):
        raise TypeError(
            f"a {type(leaf).__name__} is neither an array nor a pytree; register it as a pytree, or if it never "
            "changes, close over it or name its argument as static"
        )


def check_acyclic(tree: Any, ancestors: tuple[int, ...] = ()) -> None:
    """Raises for an NNX module that holds itself, which JAX would flatten without end."""
    for module in filter(is_module, jax.tree.leaves(tree, is_module)):
        if id(module) in ancestors:
            raise ValueError(
                f"a {type(module).__name__} holds a reference to itself or to its parent, so it is no tree"
            )
        check_acyclic(vars(module), (*ancestors, id(module)))


def key_of(entry: Any) -> Any:
    """Returns the name, index or dictionary key in one step of a JAX key path."""
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)


def spell(keys: Iterable[Any]) -> str:
    """Returns a JAX key path as text, such as `layers/0/up/kernel`."""
    return "/".join(str(key_of(key)) for key in keys)


@dataclasses.dataclass(frozen=True)
class Structure:
    """A tree without its leaves. Unlike a plain treedef, it knows where one NNX variable stands in several places.

    Attributes:
      outer: the treedef of the tree down to its variables.
      slots: for each leaf of `outer`, its index among the distinct ones.
      inner: the treedef of the list of those distinct nodes.
    """

    outer: Any
    slots: tuple[int, ...]
    inner: Any

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Returns the tree with these leaves, which are in the order of `flatten`."""
        distinct = jax.tree.unflatten(self.inner, leaves)
        return jax.tree.unflatten(self.outer, [distinct[slot] for slot in self.slots])


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Returns the leaves and the structure. A packed weight is one leaf, and a shared variable counts once."""
    distinct, outer, slots = _distinct(tree)
    leaves, inner = jax.tree.flatten(distinct, is_leaf=is_stored)
    return leaves, Structure(outer, slots, inner)


def variables(tree: Any) -> list[nnx.Variable[Any] | None]:
    """Returns, for each leaf of `flatten`, the NNX variable that holds it or None."""
    return [node if is_variable(node) else None for node in _distinct(tree)[0] for _ in _leaves(node)]


def paths(tree: Any) -> list[str]:
    """Returns, for each leaf of `flatten`, a path such as `layers/0/up/kernel`. A shared variable has its first."""
    found: list[str] = []
    seen = 0
    _, _, slots = _distinct(tree)
    for (keys, node), slot in zip(tree_util.tree_leaves_with_path(tree, _is_box_or_stored), slots, strict=True):
        if slot == seen:
            seen += 1
            # A variable, or Linen's box around a partitioned parameter, is not a step of the path.
            found += [spell(keys + inner[1:]) for inner, _ in tree_util.tree_leaves_with_path(node, is_stored)]
    return found


def arrays_by_path(tree: Any) -> dict[str, Any]:
    """Returns the arrays and stored weights of a tree, by path."""
    check_acyclic(tree)
    arrays: dict[str, Any] = {}
    for path, leaf in zip(paths(tree), flatten(tree)[0], strict=True):
        if is_array(leaf) and arrays.setdefault(path, leaf) is not leaf:
            raise ValueError(f"two parameters have the path {path!r}; rename one of their keys")
    return arrays


def values_by_path(tree: Any) -> dict[str, Any]:
    """Returns the leaves that are no arrays, by path."""
    all_paths = paths(tree)
    counts = collections.Counter(all_paths)
    values = {path: x for path, x in zip(all_paths, flatten(tree)[0], strict=True) if not is_array(x)}
    for path in values:
        if counts[path] > 1:
            raise ValueError(f"two leaves have the path {path!r}; rename one of their keys")
    return values


def with_arrays(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """Returns a copy of `tree`, with new variables, in which these paths hold these arrays."""
    leaves, structure = flatten(tree)
    return structure.unflatten([arrays.get(path, leaf) for path, leaf in zip(paths(tree), leaves, strict=True)])


def as_globs(name: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """Returns one pattern or several as a tuple. `name` is what an error calls the argument."""
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    globs: tuple[Any, ...] = tuple(patterns) if is_several else (patterns,)
    if wrong := [glob for glob in globs if not isinstance(glob, str)]:
        raise TypeError(f"{name} takes globs over parameter paths, such as '*/kernel', and {wrong[0]!r:.80} is none")
    return globs


def matching(pattern: str, paths: Sequence[str]) -> list[str]:
    """Returns the paths that a glob matches, and raises `ValueError` if there are none."""
    if found := [path for path in paths if path == pattern or fnmatch.fnmatchcase(path, pattern)]:
        return found
    near = difflib.get_close_matches(pattern, paths, cutoff=0)
    raise ValueError(f"the glob {pattern!r} matches no parameter; the nearest paths are {near}")


def check_shapes(problem: str, given: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raises unless both have the same paths, and the same shape at each."""
    for path in {**expected, **given}:
        if path not in given or path not in expected:
            raise ValueError(f"{problem}: {printable(path)} is {'not expected' if path in given else 'missing'}")
        found, wanted = (list(getattr(leaves[path], "shape", ())) for leaves in (given, expected))
        if found != wanted:
            raise ValueError(f"{problem}: {printable(path)} is {found}, not {wanted}")


def _leaves(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=is_stored)


def _distinct(tree: Any) -> tuple[list[Any], Any, tuple[int, ...]]:
    """Returns the distinct nodes of a tree, with the `outer` and `slots` of its `Structure`."""
    nodes, outer = jax.tree.flatten(tree, is_leaf=_is_box_or_stored)
    if not any(map(is_variable, nodes)):
        return nodes, outer, tuple(range(len(nodes)))
    distinct: list[Any] = []
    slot_of: dict[int, int] = {}
    slots = []
    for node in nodes:
        slots.append(slot_of.setdefault(id(node), len(distinct)) if is_variable(node) else len(distinct))
        if slots[-1] == len(distinct):
            distinct.append(node)
    return distinct, outer, tuple(slots)
