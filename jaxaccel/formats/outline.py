"""A tree's containers and non-array leaves, as JSON and back. `docs/file-formats.md` describes the JSON."""

import base64
import collections
import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import trees

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SCALAR_TYPES = {"numpy_type": lambda dtype: dtype.type, "jax_type": lambda dtype: getattr(jnp, dtype.name)}


@dataclasses.dataclass(frozen=True)
class UnsavedCode:
    """A placeholder for a function, a class or a member of an enum, which no file holds."""

    path: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises `ValueError`, since the function was not saved."""
        raise ValueError(self.message)

    @property
    def message(self) -> str:
        """The text of the error that explains what is missing."""
        return f"{self.path!r} is code, such as a function, which a file cannot hold; give load_params a `like`"


def outline_of(tree: Any) -> Any:
    """Returns `tree` as JSON values, with a path in place of each array.

    Raises:
      TypeError: for a leaf that is neither code nor a value that can come back as it was.
    """
    first_keys: dict[int, tuple[Any, ...]] = {}

    def visit(node: Any, keys: tuple[Any, ...]) -> Any:
        if trees.is_box(node):
            return visit(jax.tree.leaves(node, lambda x: x is not node)[0], first_keys.setdefault(id(node), keys))
        if trees.is_array(node):
            return {"array": trees.spell(keys)}
        if node is None or jax.tree_util.all_leaves([node]):
            return _leaf_outline(node, trees.spell(keys))
        children = [(key, child) for (key,), child in jax.tree.leaves_with_path(node, lambda x: x is not node)]
        if type(node) in (list, tuple):
            return {type(node).__name__: [visit(child, (*keys, key)) for key, child in children]}
        items = [(key_outline(trees.key_of(key)), visit(child, (*keys, key))) for key, child in children]
        return {"dict" if isinstance(node, dict) else "object": items}

    return visit(tree, ())


def _leaf_outline(leaf: Any, path: str) -> Any:
    if (outline := _value_outline(leaf)) is not None:
        return outline
    trees.check_opaque(leaf)
    if callable(leaf) or isinstance(leaf, enum.Enum):
        return {"code": path}
    raise TypeError(
        f"save_params: {path!r} is a {type(leaf).__name__}, which the file cannot hold; take it out of the tree, or "
        "make it an array, a number, a string or bytes"
    )


def key_outline(key: Any) -> Any:
    """Returns a key of a dict as JSON values."""
    key = key.item() if isinstance(key, np.integer | np.str_) else key
    return key if type(key) in (str, int) else _value_outline(key) or {"code": str(key)}


def _value_outline(value: Any) -> Any:
    """Returns a value as JSON, or None if it would not come back as it is."""
    kind = type(value)
    if kind in _SCALARS:
        return {"value": value}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in (tuple, set, frozenset):
        items = list(map(_value_outline, value))
        if None in items:
            return None
        return {kind.__name__: items if kind is tuple else sorted(items, key=json.dumps)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name} if value.isnative and jnp.isdtype(value, ("bool", "numeric")) else None
    if isinstance(value, type) and isinstance(dtype := getattr(value, "dtype", None), np.dtype):
        return {"jax_type": dtype.name} if getattr(jnp, dtype.name, None) is value else None
    if isinstance(value, type) and value in np.sctypeDict.values():
        return {"numpy_type": np.dtype(value).name} if np.dtype(value).kind in "biufc" else None
    return None


def rebuild(outline: Any, arrays: Mapping[str, Any], unsaved: list[UnsavedCode], in_object: bool = False) -> Any:
    """Returns the tree that an outline describes, with a dict for each object and placeholders for unsaved code.

    Args:
      outline: the result of `outline_of`.
      arrays: the arrays of the tree, by path.
      unsaved: receives each `UnsavedCode` that keeps a dict, list or tuple from coming back as it was.
      in_object: whether the outline is part of an object's, which does not come back as it was in any case.
    """
    ((kind, content),) = outline.items()

    def child(outline: Any) -> Any:
        return rebuild(outline, arrays, unsaved, in_object or kind == "object")

    if kind in ("dict", "object"):
        unsaved_keys = unsaved if kind == "dict" and not in_object else []
        items = {rebuild_key(name, unsaved_keys): child(value) for name, value in content}
        if len(items) < len(content):
            raise ValueError("the keys of a dict must be distinct")
        return items if _has_order(items) else collections.OrderedDict(items)
    if kind in _SEQUENCES and isinstance(content, list):
        return _SEQUENCES[kind](map(child, content))
    if kind == "array":
        return arrays[content]
    if kind == "code" and isinstance(content, str):
        if not in_object:
            unsaved.append(UnsavedCode(content))
        return UnsavedCode(content)
    return _rebuild_value(kind, content)


def rebuild_key(outline: Any, unsaved: list[UnsavedCode]) -> Any:
    """Returns the key that `key_outline` described. One that was code is its text, and is added to `unsaved`."""
    if not isinstance(outline, str | int | dict):
        raise ValueError(f"the keys of a dict cannot hold {outline!r:.80}")
    found = rebuild(outline, {}, unsaved) if isinstance(outline, dict) else outline
    return found.path if isinstance(found, UnsavedCode) else found


def _has_order(keys: Any) -> bool:
    """Returns whether JAX can sort these keys, as it does those of a plain dict."""
    try:
        sorted(keys)
    except TypeError:
        return False
    return True


def _rebuild_value(kind: str, content: Any) -> Any:
    match kind, content:
        case "value", None | int() | float() | str():
            return content
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "bytes", str():
            return base64.b64decode(content, validate=True)
        case "dtype", str():
            return jnp.dtype(content)
        case "numpy_type" | "jax_type", str():
            return _SCALAR_TYPES[kind](jnp.dtype(content))
    raise ValueError(f"a tree cannot hold { ({kind: content})!r:.80}")
