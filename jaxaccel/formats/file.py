"""Parameters in one safetensors file. `docs/saving.md` describes the format."""

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors.numpy import save_file

from jaxaccel.display.terminal import printable
from jaxaccel.formats import trees
from jaxaccel.formats.array import QuantizedArray, is_packed
from jaxaccel.formats.draft import draft_of
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.formats.outline import Code, outline_of, rebuild
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.spec import FORMATS
from jaxaccel.formats.variables import with_float_weights, with_plain_variables

VERSION = 3
MOST_AXES = 64
"""Of a packed weight, as of a NumPy array."""
_VERSION_KEY = "jaxaccel.version"
_ARRAYS_KEY = "jaxaccel.arrays"
_TREE_KEY = "jaxaccel.tree"
_SETTINGS_KEY = "jaxaccel.settings"
_TENSORS_KEY = "jaxaccel.checksums"
_HEADER_KEY = "jaxaccel.checksum"
_LEAVES = ("codes", "scales", "exponent")
_SHAPES = ("layer_shape", "axes", "stack_offsets", "outer_shape")
_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def save_params(path: str | os.PathLike[str], params: Any) -> None:
    """Writes parameters, with their packed weights and their settings. The file appears whole or not at all.

    Args:
      path: the file.
      params: a pytree or an NNX module. Of a function among its leaves, only the place is written.

    Raises:
      TypeError: for any other leaf that would not come back as it is.
    """
    writer = _Writer()
    entries: dict[str, dict[str, Any]] = {}
    first_path: dict[int, str] = {}
    for name, leaf in trees.arrays_by_path(with_float_weights(params)).items():
        first = first_path.setdefault(id(leaf), name)
        entries[name] = writer.add(name, leaf) if first == name else {"same_as": first}
    metadata = {
        _VERSION_KEY: str(VERSION),
        _ARRAYS_KEY: json.dumps(entries),
        _TREE_KEY: json.dumps(outline_of(params)),
        _SETTINGS_KEY: json.dumps(list(map(dataclasses.asdict, writer.settings))),
        _TENSORS_KEY: json.dumps({name: _tensor_checksum(array) for name, array in writer.tensors.items()}),
    }
    metadata[_HEADER_KEY] = _header_checksum(metadata)
    try:
        with draft_of(Path(path)) as draft:
            save_file(writer.tensors, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(printable(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")) from error


def load_params(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save_params` wrote.

    Args:
      path: the file.
      like: a tree with the same paths and shapes, whose arrays may be float, packed or `ShapeDtypeStruct`s. It
        supplies the containers, and the functions among the leaves.

    Returns:
      A copy of `like` that holds the file's leaves. Without `like`, dicts, lists and tuples come back as they were,
      and any other container, such as a module, as a dict.

    Raises:
      ValueError: if the file is damaged or does not fit `like`, or if only a `like` could make the tree whole.
    """
    name = printable(str(path))
    if not os.path.exists(path):
        raise FileNotFoundError(f"{name} does not exist")
    if os.path.isdir(path):
        raise IsADirectoryError(f"{name} is a folder; load_params reads the one file that save_params wrote")
    lost: list[Code] = []
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            _check_version(name, (file.metadata() or {}).get(_VERSION_KEY))
            try:
                tree, arrays = _Reader(file).read(lost)
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
                reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise ValueError(f"{name} is damaged: {printable(reason)}") from error
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, damaged or no safetensors file: {printable(str(error))}") from error
    if like is not None:
        return _fill(like, arrays, trees.values_by_path(tree), f"{name} does not fit `like`")
    if lost:
        raise ValueError(f"{name}: {lost[0].refusal}")
    return tree


def _fill(like: Any, arrays: Mapping[str, Any], values: Mapping[str, Any], problem: str) -> Any:
    """Returns `like` with the file's leaves. A Python number and an array without axes stand for each other."""
    given = {name: x for name, x in values.items() if not isinstance(x, Code)} | dict(arrays)
    expected = {name: x for name, x in trees.values_by_path(like).items() if name in given}
    expected |= trees.arrays_by_path(like)
    # A leaf that is no array has no shape to compare, though it may have an attribute of that name.
    shaped = ({name: x if trees.is_array(x) else None for name, x in leaves.items()} for leaves in (given, expected))
    trees.check_shapes(problem, *shaped)
    return with_plain_variables(like, given)


def _check_version(path: str, version: str | None) -> None:
    if version is None:
        raise ValueError(f"{path} is a safetensors file, but save_params did not write it")
    if version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {printable(version)}, and this jaxaccel reads up to {VERSION}; use a newer one"
        )


def _tensor_checksum(array: np.ndarray) -> int:
    """Covers the dtype and shape too, since a changed bit in the header could make another valid one of either."""
    start = zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, start)


def _header_checksum(metadata: Mapping[str, str]) -> str:
    keys = _VERSION_KEY, _ARRAYS_KEY, _TREE_KEY, _SETTINGS_KEY, _TENSORS_KEY
    return str(zlib.crc32("".join(metadata[key] for key in keys).encode()))


class _Writer:
    """Collects the tensors of a file, and numbers the distinct settings of its weights."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.settings: dict[TreeSettings, int] = {}

    def add(self, name: str, leaf: Any) -> dict[str, Any]:
        """Adds a leaf's tensors, and returns what else is needed to restore it."""
        caller = f"save_params: {printable(name)}"
        if any(isinstance(part, jax.ShapeDtypeStruct | jax.core.Tracer) for part in jax.tree.leaves(leaf)):
            raise TypeError(f"{caller} has a shape but no values")
        entry: dict[str, Any] = {}
        parts = {"values": leaf}
        if is_packed(leaf):
            leaf.check(caller)
            entry = {field: getattr(leaf, field) for field in ("format", "activations", "rotated", *_SHAPES)}
            entry["dtype"] = leaf.dtype.name
            parts = {field: getattr(leaf, field) for field in _LEAVES}
        elif isinstance(leaf, FloatWeight):
            entry["compute_dtype"] = leaf.compute_dtype.name
        elif isinstance(leaf, np.ma.MaskedArray):
            raise TypeError(f"{caller} has a mask, which the file cannot hold")
        elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry["key"] = str(jax.random.key_impl(leaf))
            parts = {"values": jax.random.key_data(leaf)}
        elif getattr(leaf, "weak_type", False):
            entry["weak_type"] = True
        if trees.is_stored(leaf) and leaf.settings is not None:
            entry["settings"] = self.settings.setdefault(leaf.settings, len(self.settings))
        for field, part in parts.items():
            if part.dtype.name not in _DTYPES:
                raise TypeError(f"{caller} is {part.dtype}, which the file cannot hold")
            self.tensors[f"{name}:{field}"] = np.asarray(part, jnp.dtype(part.dtype.name), order="C")
        return entry


class _Reader:
    """Reads an open file of any version. Version 1 has neither settings nor checksums."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._metadata = file.metadata()
        self._has_checksums = self._metadata[_VERSION_KEY] != "1" or _HEADER_KEY in self._metadata
        self._checksums = json.loads(self._metadata[_TENSORS_KEY]) if self._has_checksums else {}
        self._settings = [_settings(**fields) for fields in json.loads(self._metadata.get(_SETTINGS_KEY, "[]"))]

    def read(self, lost: list[Code]) -> tuple[Any, dict[str, Any]]:
        """Returns the tree, and its arrays by path. `lost` is as for `rebuild`."""
        arrays: dict[str, Any] = {}
        for name, entry in json.loads(self._metadata[_ARRAYS_KEY]).items():
            arrays[name] = arrays[entry["same_as"]] if "same_as" in entry else self._array(name, entry)
        tree = rebuild(json.loads(self._metadata[_TREE_KEY]), arrays, lost)
        if self._has_checksums and self._metadata[_HEADER_KEY] != _header_checksum(self._metadata):
            raise ValueError("its header does not match its checksum")
        return tree, arrays

    def _tensor(self, name: str) -> Any:
        array = self._file.get_tensor(name)
        if self._has_checksums and self._checksums[name] != _tensor_checksum(array):
            raise ValueError(f"the tensor {name} does not match its checksum")
        # JAX would cut 64-bit values to 32 bits unless it is set to keep them.
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array

    def _array(self, name: str, entry: dict[str, Any]) -> Any:
        if "format" in entry:
            return self._packed(name, {"activations": "int8", "rotated": False} | entry)
        values = self._tensor(f"{name}:values")
        if "key" in entry:
            return jax.random.wrap_key_data(values, impl=entry["key"])
        if entry.get("weak_type") and isinstance(values, jax.Array):
            # An array that is filled with a Python number has a weak type, and keeps it through an update.
            weak = jnp.full(values.shape, np.zeros((), values.dtype).item())
            return weak.at[...].set(values) if weak.dtype == values.dtype else values
        if "compute_dtype" not in entry:
            return values
        if not _names_floats(entry["compute_dtype"]):
            raise ValueError(f"the compute_dtype of {name} cannot be {entry['compute_dtype']!r:.80}")
        return FloatWeight(values, jnp.dtype(entry["compute_dtype"]), self._settings[entry["settings"]])

    def _packed(self, name: str, entry: dict[str, Any]) -> QuantizedArray:
        _check_entry(name, entry)
        fields: dict[str, Any] = {field: None if entry[field] is None else tuple(entry[field]) for field in _SHAPES}
        fields |= {field: self._tensor(f"{name}:{field}") for field in _LEAVES}
        packed = QuantizedArray(
            format=entry["format"],
            dtype=jnp.dtype(entry["dtype"]),
            activations=entry["activations"],
            rotated=entry["rotated"],
            settings=self._settings[entry["settings"]] if "settings" in entry else None,
            **fields,
        )
        packed.check(name)
        return packed


def _settings(kept: Any, batch_size: Any, batch_axes: Any) -> TreeSettings:
    """Returns the settings with these JSON fields, if `accelerate` could have made them."""
    axes = batch_axes if isinstance(batch_axes, list) else [batch_axes]
    if not (isinstance(kept, list) and all(isinstance(path, str) for path in kept)):
        raise ValueError(f"the kept paths cannot be {kept!r:.80}")
    if batch_size is not None and not (type(batch_size) is int and batch_size > 0):
        raise ValueError(f"the batch_size cannot be {batch_size!r:.80}")
    if not all(axis is None or type(axis) is int for axis in axes):
        raise ValueError(f"the batch_axes cannot be {batch_axes!r:.80}")
    return TreeSettings(tuple(kept), batch_size, tuple(axes) if axes is batch_axes else batch_axes)


def _names_floats(dtype: object) -> bool:
    return isinstance(dtype, str) and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)


def _check_entry(name: str, entry: dict[str, Any]) -> None:
    """Raises unless these are static data that `quantize` could have made."""

    def expect(field: str, holds: object) -> None:
        if not holds:
            raise ValueError(f"the {field} of {name} cannot be {entry[field]!r:.80}")

    expect("format", isinstance(entry["format"], str) and entry["format"] in FORMATS)
    expect("dtype", _names_floats(entry["dtype"]))
    expect("activations", entry["activations"] in ("int8", "float"))
    expect("rotated", isinstance(entry["rotated"], bool))
    for field in _SHAPES:
        sizes = [] if field == "outer_shape" and entry[field] is None else entry[field]
        expect(field, isinstance(sizes, list) and len(sizes) <= MOST_AXES)
        expect(field, all(type(size) is int and 0 <= size < 1 << 63 for size in sizes))
    rank, axes, offsets = len(entry["layer_shape"]), entry["axes"], entry["stack_offsets"]
    expect("axes", axes == sorted(set(axes)) and all(axis < rank for axis in axes))
    expect("stack_offsets", offsets == sorted(offsets) and all(offset <= rank for offset in offsets))
