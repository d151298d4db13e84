"""Deciding each parameter's format from the settings."""

import collections
import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxaccel.formats.array import Split
from jaxaccel.formats.spec import FITTED
from jaxaccel.formats.trees import matching
from jaxaccel.pipeline.graph import Graph, Parameter
from jaxaccel.pipeline.settings import CASTS, Inference
from jaxaccel.tracing.views import nominal

_TABLE_FORMATS: dict[str, str] = dict.fromkeys(FITTED, "int8") | {"ternary": "auto"}
"""The format of an embedding table or a router, by the format that `weights` names."""


class _Rule(NamedTuple):
    """A glob over paths and the format of its matches. None excludes them."""

    pattern: str
    format: str | None


@dataclasses.dataclass(frozen=True)
class Decision:
    """A parameter's format or the reason that it has none, and a warning if a rule could not be followed."""

    format: str | None = None
    reason: str | None = None
    warning: str | None = None


def wanted_in_float(graph: Graph, settings: Inference) -> set[str]:
    """Returns the paths that the user, or an earlier call, has asked not to pack."""
    rules = _rules(graph, settings)
    wanted = {p.path for p in graph.parameters if p.settled or (p.split and settings.max_bytes is not None)}
    formats = {p.path: rules[p.path].format if p.path in rules else settings.weights for p in graph.parameters}
    return wanted | {path for path, format in formats.items() if format is None or format in CASTS}


def _rules(graph: Graph, settings: Inference) -> dict[str, _Rule]:
    """Returns the first rule that matches each path. Exclusions come first."""
    paths = [parameter.path for parameter in graph.parameters]
    exclusions = [(pattern, None) for pattern in settings.exclude]
    rules: dict[str, _Rule] = {}
    for pattern, format in (*exclusions, *settings.rules):
        for path in matching(pattern, paths):
            rules.setdefault(path, _Rule(pattern, format))
    return rules


def needs_no_cast(dtype: str) -> str:
    """Returns the reason that is recorded for a weight that is asked for in the dtype that it has."""
    return f"it is {dtype} already"


def decide(graph: Graph, settings: Inference) -> dict[str, Decision]:
    """Returns the decision for each parameter, by path."""
    rules = _rules(graph, settings)
    kinds = collections.defaultdict(set)
    for node in graph.nodes:
        kinds[node.path].add(node.kind)
    return {p.path: _decide(p, kinds[p.path], settings, rules.get(p.path)) for p in graph.parameters}


def _decide(parameter: Parameter, kinds: set[str], settings: Inference, rule: _Rule | None) -> Decision:
    """Returns the decision for one parameter. `kinds` are the kinds of the nodes that use it."""
    weights: str = settings.weights
    has_budget = settings.max_bytes is not None
    if parameter.packed:
        reason = f"it is packed already, but is expanded for each call because {parameter.obstacle}"
        warning = None
        if rule and rule.format not in (None, "auto", parameter.packed):
            warning = f"the rule {rule.pattern!r} does not change {parameter.path}, which is {parameter.packed} already"
        return Decision(parameter.packed, None, warning) if parameter.split else Decision(None, reason, warning)
    if rule:
        if rule.format is None:
            return Decision(reason=f"the rule {rule.pattern!r} excludes it")
        weights = rule.format
    elif parameter.settled and weights == "auto" and not has_budget:
        is_cast = parameter.cast is not None and parameter.is_weight
        return Decision(parameter.cast) if is_cast else Decision(reason="it was left in float when its tree was packed")
    elif "lookup" in kinds or parameter.is_router:
        # An error in an embedding reaches every later layer, and one in a router changes which experts run.
        weights = _TABLE_FORMATS.get(weights, weights)
    elif parameter.taps and weights == "int8":
        # The kernel would round it to one scale per column at each call.
        weights = "int8_channel"

    if parameter.rounded:
        if weights in CASTS:
            return Decision(reason=f"a cast would change how the function rounds it to {parameter.rounded}")
        weights = parameter.rounded
    if weights in CASTS:
        if not parameter.is_weight or not (parameter.split or kinds - {"other"}):
            return Decision(reason=parameter.obstacle)
        is_done = parameter.dtype == weights and not parameter.cast
        return Decision(reason=needs_no_cast(weights)) if is_done else Decision(weights)
    if parameter.split is None:
        return Decision(reason=parameter.obstacle)
    smallest = "int4" if has_budget and weights == "auto" else weights
    if growth(parameter, smallest) >= 0:
        return Decision(reason="it has so few inputs that padding would make it larger")
    return Decision(weights)


def growth(parameter: Parameter, format: str) -> int:
    """Returns how many bytes packing adds. That is negative unless padding outweighs the saving."""
    assert parameter.split is not None
    split = Split(nominal(parameter.split.shape), parameter.split.in_axes, parameter.split.stack_axes)
    packed = split.abstract(parameter.default_format if format == "auto" else format, parameter.dtype)
    return packed.nbytes - math.prod(split.shape) * jnp.dtype(parameter.dtype).itemsize
