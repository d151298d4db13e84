"""Measuring what packing does to a text model's logits, one layer at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.array import is_packed
from jaxaccel.formats.convert import dequantize
from jaxaccel.formats.spec import PANEL, Activations
from jaxaccel.kernels.matmul import matmul
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.encoder import Encoder
from jaxaccel.models.stepwise import ROUNDED_CACHE, run_stepwise
from jaxaccel.pipeline.backoff import Cause, Choice
from jaxaccel.pipeline.report import output_error

_DECODER_SHAPE = 2, 32
_ENCODER_SHAPE = 16, 8
"""The number of random texts and their length. A classifier has few logits for each text, so it needs more texts."""
_SAMPLED_PANELS = 8
"""How many panels of the vocabulary are used, so that its tables are never whole in float32.

Each row is packed independently, so a sample of rows has the same errors as the whole table.
"""


class Probe:
    """A `backoff.Evaluator`. A weight's sensitivity is the error of its own product, so one pass measures them all.

    Args:
      model: the model, with only the shapes of its parameters.
      exact: returns the reference value of the parameter at a path.
      packed: returns the parameter at a path under some choices.
      cache: the 16-bit dtype of the keys and values. Rounding to it counts with the activations of `qkv`.
      first_token: the id that texts start with, if any. Its states often hold a model's largest features.
      ids: the `[texts, tokens]` to measure on. Without them the tokens are seeded random ones.

    Attributes:
      last_error: the latest result of `error`.
    """

    def __init__(
        self,
        model: Decoder | Encoder,
        exact: Callable[[str], Any],
        packed: Callable[[str, Mapping[str, Choice]], Any],
        cache: str,
        first_token: int | None,
        ids: np.ndarray | None = None,
    ) -> None:
        self._exact = exact
        self._packed = packed
        is_decoder = isinstance(model, Decoder)
        self._tables = {"embedding/kernel", "head/kernel", "head/bias"} if is_decoder else {"embedding/kernel"}
        self._panels: np.ndarray | None = None
        self._tokens = np.arange(model.config.vocabulary)
        if ids is None:
            ids = self._draw_tokens(_DECODER_SHAPE if is_decoder else _ENCODER_SHAPE, first_token)
        # Every run takes the first one's experts. Any rounding swaps some that nearly tie, and only floats would not.
        self._run = functools.partial(run_stepwise, model, ids, cache=cache, routing={})
        self._expected = self._run(self._exact_value)
        self.last_error = 0.0

    def error(self, choices: Mapping[str, Choice]) -> float:
        """Returns the relative error of the logits under these choices."""
        if choices:
            logits = self._run(lambda path: self._sample(path, self._packed(path, choices)))
            self.last_error = output_error(logits, self._expected)
        return self.last_error

    def sensitivity(self, path: str, choice: Choice, cause: Cause) -> float:
        """Returns the error of one weight's product, from rounding the weight or from rounding its inputs."""
        return self._sensitivities.get((path, cause), 0.0)

    def _draw_tokens(self, shape: tuple[int, int], first_token: int | None) -> np.ndarray:
        """Cuts a large vocabulary down to a sample, and returns random ids within that."""
        if len(self._tokens) > _SAMPLED_PANELS * PANEL:
            spread = np.linspace(0, len(self._tokens) // PANEL - 1, _SAMPLED_PANELS).astype(int)
            self._panels = np.union1d(spread, [(first_token or 0) // PANEL])
            self._tokens = self._tokens[np.isin(self._tokens // PANEL, self._panels)]
        ids = np.random.default_rng(0).integers(0, len(self._tokens), shape, np.int32)
        if first_token is not None:
            ids[:, 0] = np.searchsorted(self._tokens, first_token)
        return ids

    @functools.cached_property
    def _sensitivities(self) -> dict[tuple[str, Cause], float]:
        found: dict[tuple[str, Cause], float] = {}

        def observe(values: Mapping[str, Any], inputs: Mapping[str, jax.Array]) -> None:
            for path in (path for path in values if path.endswith("kernel")):
                packed = self._sample(path, self._packed(path, {}))
                weight, activations = map(float, _local_errors(inputs.get(path), values[path], packed))
                if path == "embedding/kernel" and path in inputs:  # It is both multiplied and read by rows.
                    weight = max(weight, float(_local_errors(None, values[path], packed)[0]))
                layer = path.removesuffix("qkv/kernel")
                if layer + ROUNDED_CACHE in inputs:
                    from_cache = _feature_error(inputs[layer + ROUNDED_CACHE], inputs[layer + "out/kernel"])
                    activations = math.hypot(activations, from_cache)
                found[path, "weight"] = weight
                found[path, "activations"] = activations

        self._run(self._exact_value, observe=observe)
        return found

    def _exact_value(self, path: str) -> Any:
        value = self._sample(path, self._exact(path))
        return value.astype(np.float32) if isinstance(value, np.ndarray) else value

    def _sample(self, path: str, value: Any) -> Any:
        """Returns a parameter, with only the sampled rows if it has one for each token."""
        if self._panels is None or path not in self._tables:
            return value
        if not is_packed(value):
            return np.asarray(value)[self._tokens]
        codes = np.asarray(value.codes)[self._panels]
        scales = np.asarray(value.scales)[self._panels]
        return dataclasses.replace(value, codes=codes, scales=scales, layer_shape=(len(self._tokens), value.shape[1]))


@jax.jit
def _local_errors(x: jax.Array | None, exact: Any, packed: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the errors of `x @ w.T` from rounding `w` and from rounding `x`. Without `x`, those of its rows."""

    def product(weight: Any, activations: Activations) -> jax.Array:
        if isinstance(weight, tuple):
            return jnp.concatenate([product(piece, activations) for piece in weight], axis=-1)
        if x is None:
            return dequantize(weight) if is_packed(weight) else weight.astype(jnp.float32)
        rows = x.reshape(-1, x.shape[-1])
        experts = None
        if weight.ndim == 3:  # Each expert gets one row, which need not be one that it would be chosen for.
            rows = rows[: weight.shape[0]]
            experts = jnp.arange(len(rows))
        if is_packed(weight):
            return matmul(rows, weight, layer=experts, activations=activations)
        if experts is None:
            return jnp.dot(rows, weight.astype(jnp.float32).T, precision="highest")
        return jnp.einsum("ei,eoi->eo", rows, weight[: len(rows)].astype(jnp.float32), precision="highest")

    unrounded = product(packed, "float")
    return _feature_error(unrounded, product(exact, "float")), _feature_error(product(packed, "int8"), unrounded)


@jax.jit
def _feature_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns the root mean square of each feature's relative error, so that a large feature hides no other's."""
    rows = range(expected.ndim - 1)
    squared_errors = jnp.square(actual - expected).sum(rows)
    squared_norms = jnp.square(expected).sum(rows)
    return jnp.sqrt(
        jnp.where(squared_errors == 0, 0, jnp.nan_to_num(squared_errors / squared_norms, nan=1.0, posinf=1.0)).mean()
    )
