"""Parameters in one safetensors file. `docs/file-formats.md` describes the format."""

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
from jaxaccel.formats import placement, shards, static, trees
from jaxaccel.formats.array import QuantizedArray, check_leaves, is_packed
from jaxaccel.formats.draft import draft_of
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.formats.nnx_caches import cache_paths, empty_caches, without_caches
from jaxaccel.formats.outline import UnsavedCode, outline_of, rebuild
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.variables import with_float_weights, with_plain_variables

VERSION = 3
_VERSION_KEY = "jaxaccel.version"
_ARRAYS_KEY = "jaxaccel.arrays"
_TREE_KEY = "jaxaccel.tree"
_SETTINGS_KEY = "jaxaccel.settings"
_TENSORS_KEY = "jaxaccel.checksums"
_HEADER_KEY = "jaxaccel.checksum"
_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


@dataclasses.dataclass(frozen=True)
class Contents:
    """The contents of a file.

    Attributes:
      tree: the parameters, with a dict for each object.
      arrays: the arrays of the tree, by path.
      unsaved: the functions and other code without which the tree cannot come back as it was.
      attachments: the tensors that are no part of the tree.
    """

    tree: Any
    arrays: dict[str, Any]
    unsaved: list[UnsavedCode]
    attachments: dict[str, np.ndarray]


def save_params(path: str | os.PathLike[str], params: Any) -> None:
    """Writes parameters, with their packed weights and their settings. The file appears whole or not at all.

    Args:
      path: the file to write.
      params: a pytree or an NNX module. Of a function among its leaves, only the path is written. An
        `nnx.Cache` is left out, unless the tree holds nothing else.

    Raises:
      TypeError: for any other leaf that would not come back as it is.
      ValueError: if two leaves have the same path, or a module holds a reference to itself.
      OSError: if the file cannot be written.
    """
    write(path, params, {})


def write(path: str | os.PathLike[str], params: Any, attachments: Mapping[str, np.ndarray]) -> None:
    """Writes a file as `save_params` does, with extra tensors whose names have no colon."""
    params = without_caches(params)
    writer = _Writer(attachments)
    entries: dict[str, dict[str, Any]] = {}
    first_path: dict[int, str] = {}
    for name, leaf in trees.arrays_by_path(with_float_weights(params)).items():
        first = first_path.setdefault(id(leaf), name)
        entries[name] = writer.add(name, leaf) if first == name else {"same_as": first}
    metadata = {
        _VERSION_KEY: str(VERSION),
        _ARRAYS_KEY: json.dumps(entries),
        _TREE_KEY: json.dumps(outline_of(params)),
        _SETTINGS_KEY: json.dumps(writer.settings),
        _TENSORS_KEY: json.dumps({name: _tensor_checksum(array) for name, array in writer.tensors.items()}),
    }
    metadata[_HEADER_KEY] = _header_checksum(metadata)
    try:
        with draft_of(Path(path)) as draft:
            save_file(writer.tensors, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(printable(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")) from error


def load_params(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save_params` wrote, or the parameters of an exported file. It runs nothing that is in the file.

    Args:
      path: the file to read.
      like: a tree with the same paths and shapes, whose arrays may be float, packed or `ShapeDtypeStruct`s. It
        supplies the containers, the functions among the leaves, and any `nnx.Cache`. Where one of its arrays is on a
        mesh, that of the file is read into the same sharding.

    Returns:
      A copy of `like` that holds the file's leaves. Without `like`, dicts, lists and tuples come back as they were,
      and any other container, such as a module, as a dict.

    Raises:
      FileNotFoundError: if there is no such file.
      IsADirectoryError: if `path` is a folder.
      ValueError: if the file is damaged or does not fit `like`, or if only a `like` could make the tree whole.
    """
    contents = read(path, {} if like is None else trees.arrays_by_path(like))
    name = printable(str(path))
    if like is not None:
        return _fill(like, contents.arrays, trees.values_by_path(contents.tree), f"{name} does not fit `like`")
    if contents.unsaved:
        raise ValueError(f"{name}: {contents.unsaved[0].message}")
    return contents.tree


def read(path: str | os.PathLike[str], like: Mapping[str, Any] | None = None) -> Contents:
    """Verifies a file and returns its contents. Each array is sharded as the one at its path in `like` is."""
    name = printable(str(path))
    if not os.path.exists(path):
        raise FileNotFoundError(f"{name} does not exist")
    if os.path.isdir(path):
        raise IsADirectoryError(f"{name} is a folder, and not the one file that save_params or export wrote")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            _check_version(name, (file.metadata() or {}).get(_VERSION_KEY))
            try:
                return _Reader(file).read(like or {})
            except placement.PlacementError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
                reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise ValueError(f"{name} is damaged: {printable(reason)}") from error
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, damaged or no safetensors file: {printable(str(error))}") from error


def _fill(like: Any, arrays: Mapping[str, Any], values: Mapping[str, Any], problem: str) -> Any:
    """Returns `like` with the file's leaves. A Python number and an array without axes stand for each other."""
    caches = cache_paths(like)
    stored = {name: x for name, x in values.items() if not isinstance(x, UnsavedCode)} | dict(arrays)
    stored = {name: x for name, x in stored.items() if name not in caches}
    expected = {name: x for name, x in trees.values_by_path(like).items() if name in stored}
    expected |= {name: x for name, x in trees.arrays_by_path(like).items() if name not in caches}
    # A leaf that is no array has no shape to compare, though it may have an attribute of that name.
    shaped = ({name: x if trees.is_array(x) else None for name, x in leaves.items()} for leaves in (stored, expected))
    trees.check_shapes(problem, *shaped)
    return with_plain_variables(like, stored | empty_caches(like, caches))


def _check_version(path: str, version: str | None) -> None:
    if version is None:
        raise ValueError(f"{path} is a safetensors file, but save_params did not write it")
    if version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {printable(version)}, and this jaxaccel reads up to {VERSION}; use a newer one"
        )


def _tensor_checksum(array: np.ndarray) -> int:
    """Returns the CRC of an array's bytes, dtype and shape. One changed bit could make another valid dtype or shape."""
    start = zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, start)


def _header_checksum(metadata: Mapping[str, str]) -> str:
    keys = _VERSION_KEY, _ARRAYS_KEY, _TREE_KEY, _SETTINGS_KEY, _TENSORS_KEY
    return str(zlib.crc32("".join(metadata[key] for key in keys).encode()))


def _on_devices(value: Any, like: Any, name: str) -> Any:
    """Returns a value that was read as JAX arrays, sharded as `like` is if that has its shape and a mesh."""
    # JAX would cut 64-bit values to 32 bits unless it is set to keep them.
    if any(jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype for leaf in jax.tree.leaves(value)):
        return value
    if (sharding := placement.requested_sharding(like)) and like.shape == value.shape:
        return placement.place(value, sharding, printable(name))
    return jax.tree.map(jnp.asarray, value)


class _Writer:
    """Collects the tensors of a file, and numbers the distinct settings of its weights."""

    def __init__(self, attachments: Mapping[str, np.ndarray]) -> None:
        self.tensors = dict(attachments)
        self.settings: list[Any] = []
        self._numbers: dict[TreeSettings, int] = {}

    def add(self, name: str, leaf: Any) -> dict[str, Any]:
        """Adds a leaf's tensors, and returns what else is needed to restore it."""
        caller = f"save_params: {printable(name)}"
        if any(isinstance(tensor, jax.ShapeDtypeStruct | jax.core.Tracer) for tensor in jax.tree.leaves(leaf)):
            raise TypeError(f"{caller} has a shape but no values")
        entry: dict[str, Any] = {}
        tensors = {"values": leaf}
        if is_packed(leaf):
            check_leaves(caller, leaf)
        if trees.is_stored(leaf):
            entry = static.encode(static.static_of(leaf))
            tensors = {field: getattr(leaf, field) for field in static.leaf_names(type(leaf))}
        elif isinstance(leaf, np.ma.MaskedArray):
            raise TypeError(f"{caller} has a mask, which the file cannot hold")
        elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry["key"] = str(jax.random.key_impl(leaf))
            tensors = {"values": jax.random.key_data(leaf)}
        elif getattr(leaf, "weak_type", False):
            entry["weak_type"] = True
        if settings := entry.pop("settings", None):
            entry["settings"] = self._numbers.setdefault(leaf.settings, len(self.settings))
            if entry["settings"] == len(self.settings):
                self.settings.append(settings)
        for field, tensor in tensors.items():
            if tensor.dtype.name not in _DTYPES:
                raise TypeError(f"{caller} is {tensor.dtype}, which the file cannot hold")
            values = shards.on_host(tensor)
            self.tensors[f"{name}:{field}"] = np.asarray(values, jnp.dtype(tensor.dtype.name), order="C")
        return entry


class _Reader:
    """Reads an open file of any version. Version 1 has neither settings nor checksums."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._metadata = file.metadata()
        self._has_checksums = self._metadata[_VERSION_KEY] != "1" or _HEADER_KEY in self._metadata
        self._checksums = json.loads(self._metadata[_TENSORS_KEY]) if self._has_checksums else {}
        self._settings = json.loads(self._metadata.get(_SETTINGS_KEY, "[]"))

    def read(self, like: Mapping[str, Any]) -> Contents:
        arrays: dict[str, Any] = {}
        entries = json.loads(self._metadata[_ARRAYS_KEY])
        for name, entry in entries.items():
            first = entry.get("same_as", name)
            sharding = placement.requested_sharding(like.get(name))
            is_shared = first != name and sharding == placement.requested_sharding(like.get(first))
            arrays[name] = arrays[first] if is_shared else self._array(first, entries[first], like.get(name))
        unsaved: list[UnsavedCode] = []
        tree = rebuild(json.loads(self._metadata[_TREE_KEY]), arrays, unsaved)
        if self._has_checksums and self._metadata[_HEADER_KEY] != _header_checksum(self._metadata):
            raise ValueError("its header does not match its checksum")
        attachments = {name: self._tensor(name) for name in self._checksums if ":" not in name}
        return Contents(tree, arrays, unsaved, attachments)

    def _tensor(self, name: str) -> np.ndarray:
        array: np.ndarray = self._file.get_tensor(name)
        if self._has_checksums and self._checksums[name] != _tensor_checksum(array):
            raise ValueError(f"the tensor {name} does not match its checksum")
        return array

    def _array(self, name: str, entry: dict[str, Any], like: Any) -> Any:
        if "format" in entry:
            packed = self._stored(QuantizedArray, name, entry)
            check_leaves(name, packed)
            return _on_devices(packed, like, name)
        if "compute_dtype" in entry:
            return _on_devices(self._stored(FloatWeight, name, entry), like, name)
        values = _on_devices(self._tensor(f"{name}:values"), like, name)
        if "key" in entry:
            return jax.random.wrap_key_data(values, impl=entry["key"])
        if entry.get("weak_type") and isinstance(values, jax.Array):
            # An array that is filled with a Python number has a weak type, and keeps it through an update.
            weak = jnp.full(values.shape, np.zeros((), values.dtype).item())
            if weak.dtype == values.dtype:
                return (jax.device_put(weak, values.sharding) if values.committed else weak).at[...].set(values)
        return values

    def _stored(self, kind: type, name: str, entry: dict[str, Any]) -> Any:
        settings = self._settings[entry["settings"]] if "settings" in entry else None
        fields = static.decode(kind, entry | {"settings": settings}, name)
        return kind(**fields, **{field: self._tensor(f"{name}:{field}") for field in static.leaf_names(kind)})
