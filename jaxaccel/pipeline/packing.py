"""The packer: applying a choice of format to one weight."""

from typing import Any

import jax.numpy as jnp

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.convert import is_ternary, quantize
from jaxaccel.formats.spec import FORMATS

CASTS = ("float32", "bfloat16", "float16")
WEIGHTS = ("auto", *FORMATS, *CASTS)


def check_weights(caller: str, weights: str) -> None:
    if weights not in WEIGHTS:
        raise ValueError(f"{caller}: unknown weight format {weights!r}; choose from {', '.join(WEIGHTS)}")


def pack(path: str, w: Any, weights: str, axes: tuple[int, ...], stack_axes: int = 0) -> Any:
    """`w` in the format `weights`. `axes` are its contracted axes, counted as `quantize` counts them."""
    if isinstance(w, QuantizedArray):
        return w
    if weights in CASTS:
        cast = jnp.asarray(w).astype(weights)
        if not jnp.isfinite(cast).all():
            raise ValueError(f"{path} holds values that are non-finite in {weights}")
        return cast
    if weights == "auto":
        weights = "ternary" if is_ternary(w, axes=axes) else "int8"
    try:
        return quantize(w, weights, axes=axes, stack_axes=stack_axes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
