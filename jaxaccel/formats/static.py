"""The static data of stored weights, as JSON and back. Files, `jax.export` and Flax all serialize it through here."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.spec import FORMATS

MAX_AXES = 64
"""The largest number of axes of a packed weight, which is that of a NumPy array."""


def _identity(value: Any) -> Any:
    return value


@dataclasses.dataclass(frozen=True)
class _Codec:
    """How one field is written.

    Attributes:
      is_valid: whether a JSON value is one that `quantize` or `accelerate` could have made.
      decode: converts such a value to that of the field.
      encode: converts the field's value to what `json.dumps` takes.
    """

    is_valid: Callable[[Any], bool]
    decode: Callable[[Any], Any] = _identity
    encode: Callable[[Any], Any] = _identity

    def or_none(self) -> "_Codec":
        return _Codec(
            lambda value: value is None or self.is_valid(value),
            lambda value: None if value is None else self.decode(value),
            lambda value: None if value is None else self.encode(value),
        )


def _is_shape(sizes: Any) -> bool:
    is_short = isinstance(sizes, list) and len(sizes) <= MAX_AXES
    return is_short and all(type(size) is int and 0 <= size < 1 << 63 for size in sizes)


def _are_negative_axes(axes: Any) -> bool:
    is_list = isinstance(axes, list) and all(type(axis) is int and -MAX_AXES <= axis < 0 for axis in axes)
    return is_list and axes == sorted(set(axes))


def _is_float_dtype(dtype: Any) -> bool:
    return isinstance(dtype, str) and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)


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


_SHAPE = _Codec(_is_shape, tuple)
_DTYPE = _Codec(_is_float_dtype, jnp.dtype, lambda dtype: np.dtype(dtype).name)
_SETTINGS = _Codec(lambda fields: isinstance(fields, dict), lambda fields: _settings(**fields), vars)
_CODECS = {
    "format": _Codec(lambda format: isinstance(format, str) and format in FORMATS),
    "layer_shape": _SHAPE,
    "axes": _SHAPE,
    "dtype": _DTYPE,
    "stack_offsets": _SHAPE,
    "outer_shape": _SHAPE.or_none(),
    "activations": _Codec(lambda activations: activations in ("int8", "float")),
    "settings": _SETTINGS.or_none(),
    "rotated": _Codec(lambda rotated: isinstance(rotated, bool)),
    "shard_axes": _Codec(_are_negative_axes, tuple),
    "compute_dtype": _DTYPE,
}
"""The codec of each static field of `QuantizedArray` and `FloatWeight`."""

_OPTIONAL: dict[str, Any] = {"activations": "int8", "rotated": False, "shard_axes": [], "settings": None}
"""The fields that older files lack, with the JSON that stands for them there."""


def static_names(kind: type) -> list[str]:
    """Returns the names of a stored weight's static fields, in the order of its pytree's auxiliary data."""
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("static")]


def leaf_names(kind: type) -> list[str]:
    """Returns the names of the fields of a stored weight that are arrays."""
    return [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]


def static_of(weight: QuantizedArray | FloatWeight) -> dict[str, Any]:
    """Returns the static fields of a stored weight, by name."""
    return {name: getattr(weight, name) for name in static_names(type(weight))}


def encode(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns static fields as JSON values."""
    return {name: _CODECS[name].encode(value) for name, value in fields.items()}


def decode(kind: type, entry: Mapping[str, Any], weight: str) -> dict[str, Any]:
    """Returns the static fields of a `kind` of weight, from what `encode` made of them.

    Raises:
      ValueError: naming `weight`, for a value that no such weight has.
    """
    entry = _OPTIONAL | dict(entry)

    def expect(name: str, holds: bool) -> None:
        if not holds:
            raise ValueError(f"the {name} of {weight} cannot be {entry[name]!r:.80}")

    for name in static_names(kind):
        expect(name, _CODECS[name].is_valid(entry[name]))
    if kind is QuantizedArray:
        rank = len(entry["layer_shape"])
        axes = entry["axes"]
        offsets = entry["stack_offsets"]
        expect("axes", axes == sorted(set(axes)) and all(axis < rank for axis in axes))
        expect("stack_offsets", offsets == sorted(offsets) and all(offset <= rank for offset in offsets))
    else:
        expect("settings", entry["settings"] is not None)
    return {name: _CODECS[name].decode(entry[name]) for name in static_names(kind)}
