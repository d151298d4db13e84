"""Step sizes for `local_steps`: the default outer optimizer, and larger inner steps for adaptive optimizers."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxaccel.tracing import jaxprs
from jaxaccel.training.compressor import Shape

_NORMALIZING_PRIMITIVES = ("sqrt", "rsqrt", "pow", "sign")
_FIRST_GAIN = 0.875
_MAX_GAIN = 2.1
_RAMP = 70, 390
"""The steps between which the gain grows. Early gradients are mostly signal, and a gain above 1 then does harm."""


def default_outer(steps: int) -> optax.GradientTransformation:
    """Returns SGD with the learning rate and Nesterov momentum that suit a period of this length."""
    rate, momentum = _outer_settings(steps)
    return optax.sgd(rate, momentum or None, nesterov=True)


def _outer_settings(steps: int) -> tuple[float, float]:
    """Returns the learning rate and the momentum of the default outer optimizer."""
    # In a short period the inner optimizer's own momentum spans several exchanges, and more of it overshoots.
    if steps < 4:
        return 1.0, 0.0
    return (1.0, 0.2) if steps < 8 else (0.7, 0.6)


def catch_up_factor(step: jax.Array, steps: int, workers: int) -> jax.Array:
    """Returns the factor for the inner updates of an optimizer that normalizes its gradients.

    Each worker divides by the size of its own gradients, whose noise is `sqrt(workers)` times that of their mean. So
    the mean of the updates is up to that much smaller than one update on the whole batch. The default outer optimizer
    makes up for some of that.
    """
    rate, momentum = _outer_settings(steps)
    final_gain = min(1.05 * math.sqrt(workers), _MAX_GAIN)
    progress = jnp.clip((step - _RAMP[0]) / (_RAMP[1] - _RAMP[0]), 0, 1)
    return (_FIRST_GAIN + progress * (final_gain - _FIRST_GAIN)) * (1 - momentum) / rate


def is_adaptive(update: Callable[[], Any], shapes: Collection[Shape]) -> bool:
    """Whether an update normalizes each value, as Adam's and Lion's do, or each direction, as Muon's does.

    SGD, also with clipping by a norm, takes no root or sign of an array like a parameter, and multiplies no matrices.
    """
    for eqn in jaxprs.equations(jax.make_jaxpr(update)()):
        if eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.ndim > 1:
            return True
        if (
            eqn.primitive.name in _NORMALIZING_PRIMITIVES
            and eqn.outvars[0].aval.ndim
            and eqn.outvars[0].aval.shape in shapes
        ):
            return True
    return False
