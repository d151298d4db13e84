"""A Keras 3 model as a function of its variables. Nothing here imports Keras."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def is_keras_layer(value: Any) -> bool:
    """Returns whether `value` is a Keras layer or model, which it cannot be unless the user has imported Keras."""
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.Layer)


def as_function(model: Any) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Returns a function of the model's variables and its own arguments, and those variables by path."""
    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise ValueError(f"Keras runs on {backend}; set KERAS_BACKEND=jax before importing it")
    if not model.built:
        raise ValueError(f"the Keras model {model.name!r} has no weights yet; call it once, or give it an Input")
    params: dict[str, jax.Array] = {}
    for variable in (*model.trainable_variables, *model.non_trainable_variables):
        path = variable.path
        suffix = 2
        while path in params:  # Layers of different submodels may have one name.
            path = f"{variable.path}_{suffix}"
            suffix += 1
        params[path] = variable.value
    return functools.partial(_call, model, tuple(params), len(model.trainable_variables)), params


def _call(
    model: Any, paths: Sequence[str], trainable: int, params: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("training"):
        raise ValueError("an accelerated Keras model is for inference, and would lose the state that training changes")
    values = [params[path] for path in paths]
    return model.stateless_call(values[:trainable], values[trainable:], *args, **kwargs)[0]
