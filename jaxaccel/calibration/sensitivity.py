"""How much noise in each weight changes a function's output, from one backward pass for each example.

The gradient of a random projection of the output tells, on average, how far a change of any product moves the output.
"""

import collections
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.model import Kind, TappedModel, Use, apply
from jaxaccel.calibration.replay import Pair
from jaxaccel.formats.shards import unsharded

Metric = Callable[[jax.Array], jax.Array]
"""Turns an output into the array whose relative error counts."""


def sensitivities(
    model: TappedModel, examples: Sequence[Example], metric: Metric, is_calibrated: bool, advance: Callable[[int], None]
) -> dict[str, float]:
    """Estimates how strongly each tapped weight's rounding error affects the output.

    Where no gradient reaches a weight, as when the output is integers, the error of its own product is used. A weight
    that the examples never reach gets the median of the others.

    Args:
      model: the function.
      examples: the calls to average over.
      metric: maps each output to the array whose error counts.
      is_calibrated: whether the weights will be rounded with feedback, so that large inputs do less harm.
      advance: a progress callback, called after each example.

    Returns:
      By path, the output's squared relative error per unit of that weight's squared relative error.
    """
    totals: dict[str, float] = collections.defaultdict(float)
    for number, example in enumerate(examples):
        counts = model.counts(example)
        has_feedback = {
            path: is_calibrated and not (counts[path, "lookup"] or counts[path, "transposed"]) for path in model.weights
        }
        found = _from_gradient(model, example, metric, has_feedback, jax.random.key(number))
        if len(found) < len(model.weights):
            found = _from_local_errors(model, example, has_feedback) | found
        for path, value in found.items():
            totals[path] += value / len(examples)
        advance(1)
    median = statistics.median(totals.values()) if totals else 1.0
    return {path: totals.get(path, median) for path in model.weights}


def _from_gradient(
    model: TappedModel, example: Example, metric: Metric, has_feedback: dict[str, bool], key: jax.Array
) -> dict[str, float]:
    """Returns the sensitivities on one example, from the gradient of a random projection of the output.

    Each use takes a dummy scalar, its probe, whose gradient is defined to be that use's part of the sensitivity.
    """

    def projection(probes: dict[str, jax.Array]) -> jax.Array:
        def evaluate(use: Use) -> Pair:
            path = use.layer.path
            return Pair.same(_probed(model, use, has_feedback[path])(probes[path], use.operand.exact))

        outputs = [x for x, _ in model.outputs(example, evaluate) if jnp.issubdtype(x.dtype, jnp.floating)]
        terms = (_projected(x, jax.random.fold_in(key, number), metric) for number, x in enumerate(outputs))
        return sum(terms, jnp.float32(0))

    try:
        return _usable(jax.grad(projection)(dict.fromkeys(model.weights, np.float32(0))))
    except (NotImplementedError, ValueError):  # The function has a step with no derivative, such as a callback.
        return {}


def _probed(model: TappedModel, use: Use, has_feedback: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns a use as a function of its probe and its operand.

    The backward pass reads the matrix again, so that the weights are never all held in float32.
    """
    layer = use.layer
    kind = use.kind
    function = jax.custom_vjp(lambda probe, operand: apply(kind, operand, model.matrix(layer)))

    def backward(operand: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        matrix = model.matrix(layer)
        variance = _variance(kind, has_feedback, operand, cotangent, matrix)
        if kind == "lookup":
            return variance, None
        return variance, apply("transposed" if kind == "product" else "product", cotangent, matrix)

    function.defvjp(lambda probe, operand: (function(probe, operand), operand), backward)
    return function


def _from_local_errors(model: TappedModel, example: Example, has_feedback: dict[str, bool]) -> dict[str, float]:
    """Returns sensitivities that treat the result of each product as if it were the output."""
    found: dict[str, Any] = collections.defaultdict(float)

    def evaluate(use: Use) -> Pair:
        matrix = model.matrix(use.layer)
        result = apply(use.kind, use.operand.exact, matrix)
        cotangent = jnp.full_like(result, 1 / jnp.sqrt(jnp.square(result).sum()))
        found[use.layer.path] += _variance(use.kind, has_feedback[use.layer.path], use.operand.exact, cotangent, matrix)
        return Pair.same(result)

    model.outputs(example, evaluate)
    return _usable(found)


def _usable(found: dict[str, Any]) -> dict[str, float]:
    return {path: float(value) for path, value in found.items() if 0 < value < math.inf}


@functools.partial(jax.jit, static_argnums=2)
def _projected(output: jax.Array, key: jax.Array, metric: Metric) -> jax.Array:
    """Returns the dot product of the normalized output with a random vector."""
    values = metric(unsharded(output).astype(jnp.float32)).reshape(-1)
    values = jnp.where(jnp.abs(values) < 1e9, values, 0)  # Larger ones are masks.
    norm = jax.lax.stop_gradient(jnp.linalg.norm(values))
    return jnp.vdot(values, jax.random.normal(key, values.shape, jnp.float32)) / jnp.where(norm > 0, norm, 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _variance(kind: Kind, has_feedback: bool, operand: jax.Array, cotangent: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns the variance of the projection, if each weight had noise as large as the values of its column."""
    operand = unsharded(operand)
    cotangent = unsharded(cotangent)
    variances = jnp.square(matrix).mean(axis=0)
    gradients = jnp.square(cotangent).reshape(-1, cotangent.shape[-1])
    if kind == "lookup":
        return jnp.vdot(gradients.sum(axis=1), variances[operand.reshape(-1)])
    squares = jnp.square(operand).reshape(-1, operand.shape[-1])
    if kind == "transposed":
        return jnp.vdot(gradients.sum(axis=1), squares @ variances)
    if has_feedback:  # After a rotation and feedback, the inputs count about as if each had their geometric mean.
        sizes = squares.mean(axis=0, keepdims=True)
        is_live = sizes > 0
        sizes = jnp.where(is_live, sizes, 1)
        squares *= jnp.exp(jnp.log(sizes).mean(where=is_live)) / sizes
    return jnp.vdot(gradients @ variances, squares.sum(axis=1))
