"""Tells `jax.export` and `flax.serialization` how to store packed weights. Importing it registers them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxaccel.display.terminal import printable
from jaxaccel.formats import static
from jaxaccel.formats.array import QuantizedArray, check_leaves
from jaxaccel.formats.floats import FloatWeight

_STATIC_KEY = "static"


def register_for_export(kind: type) -> None:
    """Lets an `Exported` that takes or returns this dataclass of ours be serialized."""
    names = static.static_names(kind)

    def serialize(values: Any) -> bytes:
        return json.dumps(static.encode(dict(zip(names, values, strict=True)))).encode()

    def deserialize(data: bytes) -> tuple[Any, ...]:
        return tuple(static.decode(kind, json.loads(data), "an exported weight").values()) if names else ()

    jax.export.register_pytree_node_serialization(
        kind, serialized_name=f"jaxaccel.{kind.__name__}", serialize_auxdata=serialize, deserialize_auxdata=deserialize
    )


def _packed_state(weight: QuantizedArray) -> dict[str, Any]:
    """Returns Flax's state dict of a weight. The static data is an array too, since users map over the leaves."""
    text = json.dumps(static.encode(static.static_of(weight) | {"settings": None}))
    leaves = {name: getattr(weight, name) for name in static.leaf_names(QuantizedArray)}
    return leaves | {_STATIC_KEY: np.frombuffer(text.encode(), np.uint8)}


def _restore_packed(target: QuantizedArray, state: Any) -> QuantizedArray:
    path = printable(serialization.current_path())
    if not (isinstance(state, Mapping) and _STATIC_KEY in state):
        raise ValueError(f"the state dict has no packed weight at {path}, where the target has {target}")
    fields = static.decode(QuantizedArray, json.loads(np.asarray(state[_STATIC_KEY]).tobytes()), path)
    fields |= {name: state[name] for name in static.leaf_names(QuantizedArray)}
    fields["settings"] = target.settings
    weight = QuantizedArray(**fields)
    check_leaves(path, weight)
    if repr(weight) == repr(target) and weight.split != target.split and weight.split.joined == target.split.joined:
        raise ValueError(
            f"the state dict has {weight} at {path} in other shards than the target; save_params and load_params "
            "move a weight between meshes"
        )
    if (weight.format, weight.shape, weight.split) != (target.format, target.shape, target.split):
        raise ValueError(f"the state dict has {weight!r} at {path}, where the target has {target!r}")
    return weight


def _restore_floats(target: FloatWeight, values: Any) -> FloatWeight:
    if isinstance(values, Mapping):
        path = printable(serialization.current_path())
        raise ValueError(f"the state dict has no plain array at {path}, where the target has one of {target.dtype}")
    return dataclasses.replace(target, values=values)


register_for_export(QuantizedArray)
register_for_export(FloatWeight)
serialization.register_serialization_state(QuantizedArray, _packed_state, _restore_packed)
serialization.register_serialization_state(FloatWeight, lambda weight: weight.values, _restore_floats)
