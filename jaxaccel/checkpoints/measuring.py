"""Measuring a checkpoint's `"auto"` weights, and backing off those that cause too much error in the logits."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxaccel.checkpoints import outcomes, packed
from jaxaccel.checkpoints.conversion import Converter, with_activations
from jaxaccel.checkpoints.outcomes import Outcome
from jaxaccel.checkpoints.planning import Plan
from jaxaccel.checkpoints.probe import Probe
from jaxaccel.checkpoints.source import Checkpoint, first_token
from jaxaccel.formats.array import is_packed
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.encoder import Encoder
from jaxaccel.pipeline import backoff
from jaxaccel.pipeline.backoff import Choice

_TOLERANCE = 0.8 * backoff.DEFAULT_TOLERANCE
"""This leaves room for the difference between the probe's tokens and a user's."""


def paths_to_measure(checkpoint: Checkpoint, plan: Plan) -> set[str]:
    """Returns the paths of the weights that may be backed off."""
    if isinstance(checkpoint, packed.PackedFolder) and checkpoint.version > 1:  # It was measured when it was written.
        return set()
    paths = {path for path, format in plan.formats.items() if format == "auto"}
    if getattr(checkpoint.config, "rounded_inputs", False):
        # Such layers round their inputs by the model's own definition, and more coarsely than the kernels do.
        return {path for path in paths if not path.startswith("layers/")}
    return paths


def measure(
    checkpoint: Checkpoint,
    model: Decoder | Encoder,
    plan: Plan,
    converter: Converter,
    cache_dtype: str,
    ids: np.ndarray | None,
) -> Outcome:
    """Backs off until the error of the logits is small enough, unless an earlier process has cached the outcome.

    Args:
      checkpoint: the source of the parameters.
      model: its model, with only shapes.
      plan: the formats to start from.
      converter: packs the parameters.
      cache_dtype: the 16-bit dtype of the keys and values.
      ids: held-out calibration tokens to measure on. With None, random tokens are used and the outcome is cached.

    Returns:
      The choices that differ from the plan, and the error of the logits if it is known.
    """
    paths = paths_to_measure(checkpoint, plan)
    if not paths:
        return Outcome({}, None)
    settings = plan.formats, plan.activations, converter.device.platform, cache_dtype, _TOLERANCE
    key = outcomes.key_of(checkpoint.files, settings) if ids is None else None
    if key and (cached := outcomes.read(key)):
        return cached

    parameters = dict(converter.parameters)
    choices: dict[str, Choice] = {}

    def reference(path: str) -> Any:
        """Returns the value to measure against. Reading a weight also shows whether it can be backed off, and how."""
        if path not in paths:
            return plan.value(converter, path, {})
        value = converter.original(path, "auto")
        quantized = [x.format for x in jax.tree.leaves(value, is_packed) if is_packed(x) and x.rounds_activations]
        if quantized:
            parameters[path] = dataclasses.replace(parameters[path], packed=quantized[0])
        if quantized or not checkpoint.settled:
            choices[path] = plan.auto_choice
        return with_activations(value, plan.activations or "float")

    # The probe runs the reference at once, which fills in `choices` and `parameters`.
    probe = Probe(model, reference, functools.partial(plan.value, converter), cache_dtype, first_token(checkpoint), ids)
    chosen = backoff.back_off(choices, parameters, probe, _TOLERANCE, may_keep_floats=plan.activations is None)
    changes = {path: choice for path, choice in chosen.items() if choice != plan.auto_choice}
    # A named format is part of the reference, so the probe does not see its error.
    is_total_error = set(plan.formats.values()) <= {"auto", "float32"}
    outcome = Outcome(changes, probe.last_error if is_total_error else None)
    if key:
        outcomes.write(key, outcome)
    return outcome
