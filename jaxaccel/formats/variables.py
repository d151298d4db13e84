"""An NNX variable holds a `FloatWeight` as a plain array, with the rest in its metadata.

`nnx.Optimizer` and `variable[...] = value` work only on variables whose values are arrays.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.formats.floats import FloatWeight

_KEY = "jaxaccel_weight"


def weight_in(variable: nnx.Variable[Any]) -> Any:
    """Returns a variable's value, as a `FloatWeight` if it stands for one."""
    value = variable.get_raw_value()
    fields = variable.get_metadata().get(_KEY)
    is_plain = trees.is_array(value) and not trees.is_stored(value) and jnp.issubdtype(value.dtype, jnp.floating)
    return FloatWeight(value, *fields) if fields and is_plain else value


def with_float_weights(tree: Any) -> Any:
    """Returns the tree with a `FloatWeight` in each variable that stands for one. `tree` is left as it is."""
    trees.check_acyclic(tree)
    if not any(_KEY in variable.get_metadata() for variable in _variables(tree)):
        return tree
    copy = trees.with_arrays(tree, {})
    shared: dict[Any, Any] = {}
    for variable in _variables(copy):
        if fields := variable.get_metadata().get(_KEY):
            variable.set_raw_value(shared.setdefault((id(variable.get_raw_value()), fields), weight_in(variable)))
            variable.del_metadata(_KEY)
    return copy


def with_plain_variables(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """Returns a copy of `tree` with these arrays, whose variables hold each `FloatWeight` as an array and metadata."""
    copy = trees.with_arrays(tree, arrays)
    for variable in _variables(copy):
        value = variable.get_raw_value()
        if isinstance(value, FloatWeight):
            variable.set_raw_value(value.values)
            variable.set_metadata(_KEY, (value.compute_dtype, value.settings))
        elif _KEY in variable.get_metadata():
            variable.del_metadata(_KEY)
    return copy


def _variables(tree: Any) -> list[nnx.Variable[Any]]:
    return [variable for variable in trees.variables(tree) if variable is not None]
