"""The arguments and results of an exported function, as JSON that needs none of the user's classes.

The program takes and returns flat lists of arrays. Arguments are matched by their paths, so a dict stands for any
object with those fields.
"""

import collections
import dataclasses
import enum
import functools
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from jaxaccel.display.terminal import printable
from jaxaccel.formats import outline, trees
from jaxaccel.pipeline.graph import abbreviated
from jaxaccel.tracing import calls
from jaxaccel.tracing.calls import Statics


@jax.tree_util.register_pytree_with_keys_class
class Record(dict[Any, Any]):
    """Replaces an object of a user's class among the results. Its fields are both items and attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this result has no field {name!r}, only {list(self)}")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Returns the fields in their order, which a plain dict would sort."""
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: Sequence[Any], values: Sequence[Any]) -> "Record":
        """Returns a record with these fields."""
        return cls(zip(keys, values, strict=True))


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments after the parameters, without their arrays. It is quick to make and to hash.

    Attributes:
      structure: the treedef of `(args, kwargs)`, in which the parameters are None.
      fixed: for each leaf, its type and value if it is static, and otherwise None.
    """

    structure: Any
    fixed: tuple[tuple[type, Hashable] | None, ...]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics) -> tuple["Call", list[Any]]:
        """Returns the call and its arrays. Python's numbers are arrays, as for `jit`."""
        marked = statics.mark((None, *args), kwargs)
        leaves, structure = jax.tree.flatten(marked, is_leaf=lambda node: node is None)
        fixed = tuple(None if _is_traced(x) else _static_key(x) for x in leaves)
        return cls(structure, fixed), [x for x, static in zip(leaves, fixed, strict=True) if static is None]

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's `args` and `kwargs`, with these arrays in it."""
        leaves = map(calls.unmarked, self._leaves(arrays))
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return args[1:], kwargs

    def describe(self, arrays: Sequence[Any]) -> tuple[list[str], dict[str, str | None]]:
        """Returns the paths of the arrays in their order, and by path a text for each static value."""
        return self._describe(arrays)[:2]

    def _describe(self, arrays: Sequence[Any]) -> tuple[list[str], dict[str, str | None], dict[str, Any]]:
        """Returns what `describe` does, and also the containers among the arguments by path."""
        paths: list[str] = []
        static: dict[str, str | None] = {}
        containers: dict[str, Any] = {}

        def visit(node: Any, path: str) -> None:
            if node is None or jax.tree_util.all_leaves([node]):
                if _is_traced(node):
                    paths.append(path)
                else:
                    static[path] = _stable_text(calls.unmarked(node))
                return
            if path not in ("args", "kwargs"):
                containers[path] = node
            children, structure = _children(node)
            data = structure.node_data()[1]  # The static fields of a dataclass, or the like.
            if not isinstance(node, Mapping) and data is not None and data != ():
                static[f"{path} (its static fields)"] = _stable_text(data)
            for key, child in children:
                visit(child, f"{path}[{key!r}]")

        args, kwargs = jax.tree.unflatten(self.structure, self._leaves(arrays))
        visit(args[1:], "args")
        visit(kwargs, "kwargs")
        if len(set(paths)) != len(arrays):
            raise ValueError("the arrays among the arguments must each have a path of their own")
        return paths, static, containers

    def in_order(self, arrays: Sequence[Any], paths: Sequence[str], static: Mapping[str, str | None]) -> list[Any]:
        """Matches this call with the exported one. Static values may be left out, but not changed.

        Args:
          arrays: the arrays of this call.
          paths: the paths of the exported call's arrays, from `describe`.
          static: the exported call's static values, from `describe`.

        Returns:
          The arrays in the order of `paths`.
        """
        given_paths, given_static, containers = self._describe(arrays)
        by_path = dict(zip(given_paths, arrays, strict=True))
        if missing := [path for path in paths if path not in by_path]:
            raise TypeError(printable(f"the call has no array {missing[0]}; the model takes {_listed(paths)}"))
        if extra := by_path.keys() - set(paths) or given_static.keys() - static.keys():
            raise TypeError(printable(f"the model was exported without {min(extra)}; it takes {_listed(paths)}"))
        for path, text in given_static.items():
            if static[path] is None:
                raise ValueError(
                    printable(f"{path} is part of the program and cannot be compared with a new value; ")
                    + "leave it out, or for an object pass a dict of its arrays"
                )
            if text != static[path]:
                raise ValueError(printable(f"the model was exported with {path} as {static[path]}, not {text}"))
        for path, container in containers.items():
            _check_container(path, container, static)
        return [by_path[path] for path in paths]

    def _leaves(self, arrays: Sequence[Any]) -> list[Any]:
        remaining = iter(arrays)
        return [static[1] if static else next(remaining) for static in self.fixed]


def _check_container(path: str, container: Any, static: Mapping[str, str | None]) -> None:
    """Raises if a container differs from the example's value in a way that none of its leaves shows."""
    if path in static:
        found = type(container).__name__
        raise ValueError(printable(f"the model was exported with {path} as {static[path]}, not a {found}"))
    if type(container) in (list, tuple):
        following = f"{path}[{len(container)}]"
        if any(text is not None and key.startswith(following) for key, text in static.items()):
            raise ValueError(printable(f"the model was exported with more than {len(container)} entries in {path}"))


def _is_traced(leaf: Any) -> bool:
    return trees.is_array(leaf) or type(leaf) in (int, float, complex)


def _static_key(leaf: Any) -> tuple[type, Hashable]:
    if not isinstance(leaf, Hashable):
        raise TypeError(f"a {type(leaf).__name__} is neither an array nor hashable, so it cannot be an argument")
    return type(leaf), leaf


def _listed(paths: Sequence[str]) -> str:
    return abbreviated(paths, 8) or "no arrays"


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Returns the keys and children of a pytree node, and its structure."""
    children, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    return [(trees.key_of(key), child) for (key,), child in children], structure


def _stable_text(value: Any) -> str | None:
    """Returns a text that identifies a static value in any process, or None if there is no such text."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = _stable_text([(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)])
        return fields and type(value).__name__ + fields
    if isinstance(value, tuple | list | frozenset | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        texts = [text for text in map(_stable_text, items) if text is not None]
        ordered = texts if isinstance(value, tuple | list) else sorted(texts)
        return f"({', '.join(ordered)})" if len(texts) == len(value) else None
    if callable(value):
        module = getattr(value, "__module__", None) or ""
        name = getattr(value, "__qualname__", "")
        found: Any = sys.modules.get(module)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        return f"{module.partition('.')[0]}'s {name}" if found is value else None
    text = repr(value)
    return text if isinstance(value, str | bytes) or " at 0x" not in text else None


def result_outline(result: Any) -> tuple[Any, list[Any]]:
    """Returns the containers of a result as JSON, with an index in place of each array, and those arrays."""
    arrays: list[Any] = []

    def visit(node: Any) -> Any:
        if node is None:
            return None
        if jax.tree_util.all_leaves([node]):
            arrays.append(node)
            return len(arrays) - 1
        children = _children(node)[0]
        kind = type(node).__name__ if type(node) in (list, tuple, dict, collections.OrderedDict) else "object"
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return {"namedtuple": [type(node).__name__, node._fields, [visit(child) for _, child in children]]}
        if kind in ("list", "tuple"):
            return {kind: [visit(child) for _, child in children]}
        return {kind: [[outline.key_outline(key), visit(child)] for key, child in children]}

    return visit(result), arrays


def rebuild_result(node: Any, arrays: Sequence[Any]) -> Any:
    """Returns the result that `result_outline` described, with a `Record` for each object."""
    if node is None or isinstance(node, int):
        return None if node is None else arrays[node]
    ((kind, content),) = node.items()
    if kind == "namedtuple":
        name, fields, children = content
        return _namedtuple(name, tuple(fields))(*(rebuild_result(child, arrays) for child in children))
    container = {"list": list, "tuple": tuple, "dict": dict, "OrderedDict": collections.OrderedDict, "object": Record}
    if kind in ("list", "tuple"):
        return container[kind](rebuild_result(child, arrays) for child in content)
    return container[kind]((outline.rebuild_key(key, []), rebuild_result(child, arrays)) for key, child in content)


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a named tuple class. It is cached, so that the results of two calls have one tree structure."""
    make: Any = collections.namedtuple
    kind = make(name, fields, rename=True)
    # Pickle would look for the class by its name.
    kind.__reduce__ = lambda self: (_unpickle_namedtuple, (name, fields, tuple(self)))
    return kind


def _unpickle_namedtuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _namedtuple(name, fields)(*values)
