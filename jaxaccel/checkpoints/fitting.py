"""`max_bytes` and calibration for a checkpoint, whose weights are read one at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.model import Kind, TappedModel, Use, apply
from jaxaccel.calibration.replay import Pair
from jaxaccel.checkpoints import corpus
from jaxaccel.checkpoints.conversion import Converter
from jaxaccel.checkpoints.source import Checkpoint, abstract_model, first_token
from jaxaccel.formats.array import QuantizedArray, is_packed
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.models.config import DecoderConfig
from jaxaccel.pipeline.fitting import Calibrated, Fitter
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.settings import Calibrate

DEFAULT_TOKENS = 24576


@dataclasses.dataclass(frozen=True)
class Fitted:
    """The result of `fit`.

    Attributes:
      graph: the graph with its final formats.
      calibrated: the weights that were rounded against the texts.
      model: the model with those weights tapped, or None without calibration.
      held_out: the examples to measure the error on.
    """

    graph: Graph
    calibrated: Calibrated = dataclasses.field(default_factory=dict)
    model: TappedModel | None = None
    held_out: Sequence[Example] = ()

    @property
    def ids(self) -> Any:
        """The token ids of the largest held-out example, or None if there is none."""
        return max((example.args[0] for example in self.held_out), key=lambda ids: ids.size, default=None)

    def error(self, value_of: Callable[[str], Any]) -> float:
        """Returns the relative error of the logits on the held-out text. `value_of` returns a packed weight by path."""
        model = self.model
        assert model is not None

        def evaluate(use: Use) -> Pair:
            matrix = model.matrix(use.layer)
            value = value_of(use.layer.path)
            exact, packed = use.operand
            if not is_packed(value):
                return Pair(apply(use.kind, exact, matrix), apply(use.kind, packed, matrix))
            return Pair(apply(use.kind, exact, matrix), _apply_packed(use.kind, packed, value, use.layer.number))

        squared_error = 0.0
        squared_norm = 0.0
        for example in self.held_out:
            ((exact, packed),) = model.outputs(example, evaluate)
            squared_error += float(jnp.square(packed - exact).sum())
            squared_norm += float(jnp.square(exact).sum())
        return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0


def fit(checkpoint: Checkpoint, graph: Graph, device: Any, progress: bool) -> Fitted:
    """Chooses formats if the graph has `max_bytes`, and calibrates if it has texts."""
    has_budget = graph.settings["inference"].get("max_bytes") is not None
    if graph.calibration is None and not has_budget:
        return Fitted(graph)
    config = checkpoint.config
    if graph.calibration is None:
        examples = corpus.random_examples(config, first_token(checkpoint))
    else:
        max_tokens = Calibrate(**graph.settings["calibrate"]).max_tokens or DEFAULT_TOKENS
        examples, held_out = corpus.examples(checkpoint, graph.calibration.items, max_tokens)
    fitter = Fitter(graph, abstract_model(config), Converter(checkpoint, graph, device, None, lambda _: None), progress)
    with jax.default_device(device):
        if has_budget:
            is_decoder = isinstance(config, DecoderConfig)
            fitter.choose_formats(examples, _root_of_probabilities if is_decoder else lambda logits: logits)
        if graph.calibration is None:
            return Fitted(fitter.graph)
        calibrated, model = fitter.calibrate(examples, held_out)
    return Fitted(fitter.graph, calibrated, model, held_out)


@functools.partial(jax.jit, static_argnums=0)
def _apply_packed(kind: Kind, operand: jax.Array, weight: QuantizedArray, expert: int) -> jax.Array:
    """Returns a use's result with a packed weight. Our models never multiply a weight transposed."""
    if kind == "lookup":
        return lookup(weight, operand)
    return matmul(operand, weight, layer=expert if weight.stack_shape else None)


def _root_of_probabilities(logits: jax.Array) -> jax.Array:
    """Returns the square roots of the probabilities, whose squared error is about half the KL divergence."""
    return jnp.exp(jax.nn.log_softmax(logits) / 2)
