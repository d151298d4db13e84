"""Parameters in one safetensors file. `docs/saving.md` describes the format."""

import collections
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors.numpy import save_file

from jaxaccel.formats import trees
from jaxaccel.formats.array import QuantizedArray, is_packed
from jaxaccel.formats.draft import draft_of
from jaxaccel.formats.spec import FORMATS

VERSION = 1
MOST_AXES = 64
"""Of a packed weight, as of a NumPy array."""
_VERSION_KEY, _ARRAYS_KEY, _TREE_KEY = "jaxaccel.version", "jaxaccel.arrays", "jaxaccel.tree"
_LEAVES = ("codes", "scales", "exponent")
_SHAPES = ("layer_shape", "axes", "stack_offsets", "outer_shape")


def save_params(path: str | os.PathLike[str], params: Any) -> None:
    """Writes a pytree or an NNX module, with its packed weights. The file appears whole or not at all."""
    tensors: dict[str, np.ndarray] = {}
    entries: dict[str, dict[str, Any]] = {}
    first_path: dict[int, str] = {}
    for name, leaf in trees.arrays_by_path(params).items():
        first = first_path.setdefault(id(leaf), name)
        entries[name] = _store(name, leaf, tensors) if first == name else {"same_as": first}
    outline = _outline(params, (), {})
    metadata = {_VERSION_KEY: str(VERSION), _ARRAYS_KEY: json.dumps(entries), _TREE_KEY: json.dumps(outline)}
    try:
        with draft_of(Path(path)) as draft:
            draft.touch()
            mode = os.stat(path if os.path.exists(path) else draft).st_mode
            save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def load_params(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save_params` wrote.

    Args:
      path: the file.
      like: a tree with the same paths and shapes, whose arrays may be float, packed or `ShapeDtypeStruct`s. The
        result is a copy of it that holds the file's arrays and numbers. Without it, dicts, lists and tuples come
        back as they were, and any other container, such as a module, as a dict.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder; load_params reads the one file that save_params wrote")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            try:
                arrays: dict[str, Any] = {}
                for name, entry in json.loads(metadata[_ARRAYS_KEY]).items():
                    arrays[name] = arrays[entry["same_as"]] if "same_as" in entry else _restore(name, entry, file)
                tree = _rebuild(json.loads(metadata[_TREE_KEY]), arrays)
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
                reason = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"{path} is damaged: {reason}") from error
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, damaged or no safetensors file: {error}") from error
    if like is None:
        return tree
    # A Python number and an array without axes stand for each other.
    numbers, expected = trees.numbers_by_path(tree), trees.arrays_by_path(like)
    expected |= {name: x for name, x in trees.numbers_by_path(like).items() if name in arrays or name in numbers}
    arrays |= {name: x for name, x in numbers.items() if name in expected}
    trees.check_shapes(f"{path} does not fit `like`", arrays, expected)
    return trees.with_arrays(like, arrays)


def _check_version(path: object, version: str | None) -> None:
    if version is None:
        raise ValueError(f"{path} is a safetensors file, but save_params did not write it")
    if version != str(VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this jaxaccel reads up to {VERSION}; use a newer one"
        )


def _store(name: str, leaf: Any, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Adds a leaf's tensors, and returns what else is needed to restore it."""
    if any(isinstance(part, jax.ShapeDtypeStruct | jax.core.Tracer) for part in jax.tree.leaves(leaf)):
        raise TypeError(f"save_params: {name} has a shape but no values")
    entry: dict[str, Any] = {}
    if is_packed(leaf):
        leaf.check(f"save_params: {name}")
        entry = {"format": leaf.format, "dtype": leaf.dtype.name} | {field: getattr(leaf, field) for field in _SHAPES}
        parts = {field: getattr(leaf, field) for field in _LEAVES}
    elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        entry, parts = {"key": str(jax.random.key_impl(leaf))}, {"values": jax.random.key_data(leaf)}
    else:
        parts = {"values": leaf}
    for field, part in parts.items():
        array = np.asarray(part, order="C")
        if array.dtype.kind not in "biuf" and array.dtype.name not in ("bfloat16", "complex64"):
            raise TypeError(f"save_params: {name} is {array.dtype}, which the file cannot hold")
        tensors[f"{name}:{field}"] = array
    return entry


def _restore(name: str, entry: dict[str, Any], file: Any) -> Any:
    def tensor(field: str) -> Any:
        array = file.get_tensor(f"{name}:{field}")
        # JAX would cut 64-bit values to 32 bits unless it is set to keep them.
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array

    if "key" in entry:
        return jax.random.wrap_key_data(tensor("values"), impl=entry["key"])
    if "format" not in entry:
        return tensor("values")
    _check_entry(name, entry)
    fields: dict[str, Any] = {field: None if entry[field] is None else tuple(entry[field]) for field in _SHAPES}
    fields |= {field: tensor(field) for field in _LEAVES}
    packed = QuantizedArray(format=entry["format"], dtype=jnp.dtype(entry["dtype"]), **fields)
    packed.check(name)
    return packed


def _check_entry(name: str, entry: dict[str, Any]) -> None:
    """Raises unless these are static data that `quantize` could have made."""

    def expect(field: str, holds: object) -> None:
        if not holds:
            raise ValueError(f"the {field} of {name} cannot be {entry[field]!r:.80}")

    expect("format", isinstance(entry["format"], str) and entry["format"] in FORMATS)
    expect("dtype", isinstance(entry["dtype"], str) and jnp.issubdtype(jnp.dtype(entry["dtype"]), jnp.floating))
    for field in _SHAPES:
        sizes = [] if field == "outer_shape" and entry[field] is None else entry[field]
        expect(field, isinstance(sizes, list) and len(sizes) <= MOST_AXES)
        expect(field, all(type(size) is int and 0 <= size < 1 << 63 for size in sizes))
    rank, axes, offsets = len(entry["layer_shape"]), entry["axes"], entry["stack_offsets"]
    expect("axes", axes == sorted(set(axes)) and all(axis < rank for axis in axes))
    expect("stack_offsets", offsets == sorted(offsets) and all(offset <= rank for offset in offsets))


def _outline(node: Any, keys: tuple[Any, ...], first_keys: dict[int, tuple[Any, ...]]) -> Any:
    """The containers of a tree as JSON, with a path in place of each array."""
    if trees.is_box(node):
        return _outline(
            jax.tree.leaves(node, lambda x: x is not node)[0], first_keys.setdefault(id(node), keys), first_keys
        )
    if trees.is_array(node):
        return {"array": trees.spell(keys)}
    if node is None or isinstance(node, str | int | float):
        return {"value": node}
    if jax.tree_util.all_leaves([node]):
        trees.check_opaque(node)
        return {"value": None}  # a function, say, which only `like` can supply
    children = jax.tree_util.tree_leaves_with_path(node, lambda x: x is not node)
    outlines = [(trees.key_of(key), _outline(child, (*keys, key), first_keys)) for (key,), child in children]
    if type(node) in (list, tuple):
        return {type(node).__name__: [outline for _, outline in outlines]}
    return {"dict": [(key if isinstance(key, str | int) else str(key), outline) for key, outline in outlines]}


def _rebuild(outline: dict[str, Any], arrays: dict[str, Any]) -> Any:
    ((kind, content),) = outline.items()
    if kind == "dict":
        items = {key: _rebuild(child, arrays) for key, child in content}
        if len(items) < len(content) or not all(isinstance(key, str | int) for key in items):
            raise ValueError("the keys of a dict must be distinct strings or whole numbers")
        # JAX sorts the keys of a plain dict, which it cannot do for strings and numbers together.
        return collections.OrderedDict(items) if len({isinstance(key, str) for key in items}) > 1 else items
    if kind in ("list", "tuple"):
        children = [_rebuild(child, arrays) for child in content]
        return children if kind == "list" else tuple(children)
    if kind == "array":
        return arrays[content]
    if kind != "value" or isinstance(content, list | dict):
        raise ValueError(f"a tree cannot hold {outline!r:.80}")
    return content
