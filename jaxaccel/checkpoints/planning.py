"""Planning a text model's formats from its shapes alone, with the same stages as for any function."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.checkpoints.conversion import Converter, float32_casts, with_activations
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.encoder import Encoder
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.backoff import Choice
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.settings import Fuse, Inference
from jaxaccel.pipeline.trace import trace_graph

_CONFIG = "decoder"
"""The entry of `Graph.settings` that shows the model's configuration to the stages and to the fingerprint."""
_EXTRA_SETTINGS = frozenset({"kv_cache", "max_seq_len", "max_tokens"})
"""The settings that a text model follows, and that are refused for a function."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """How each parameter of a checkpoint is to be stored and multiplied, before any backing off.

    Attributes:
      formats: the format of each parameter that is to be packed or cast, by path.
      activations: the user's choice for every weight, or None to keep the checkpoint's own.
    """

    formats: Mapping[str, str]
    activations: str | None

    @classmethod
    def of(cls, graph: Graph, settings: Inference) -> "Plan":
        """Returns the plan that the stages wrote on a text model's graph."""
        return cls(float32_casts(graph) | graph.plan, settings.activations)

    @property
    def auto_choice(self) -> Choice:
        """The choice that an `"auto"` weight starts from."""
        return Choice("auto", self.activations or "int8")

    def format_and_activations(self, path: str, changes: Mapping[str, Choice]) -> tuple[str | None, str | None]:
        """Returns both for one parameter, after the `changes` from backing off. None keeps the checkpoint's own."""
        if path in changes:
            return changes[path].format, changes[path].activations
        return self.formats.get(path), self.activations

    def value(self, converter: Converter, path: str, changes: Mapping[str, Choice]) -> Any:
        """Returns one parameter ready to run, after the `changes` from backing off."""
        format, activations = self.format_and_activations(path, changes)
        return with_activations(converter.value(path, format), activations)


def run_pipeline(model: Decoder | Encoder, pipeline: stages.Stage) -> tuple[Graph, Inference]:
    """Traces a model that has only shapes, and runs the stages on its graph.

    Args:
      model: the model.
      pipeline: the stages, which must include `stages.inference`.

    Returns:
      The graph after the stages, and its inference settings.

    Raises:
      ValueError: if the stages ask for something that a text model cannot follow.
    """
    traced = trace_graph(lambda model, *inputs: model(*inputs), model, jax.ShapeDtypeStruct((1, 2), jnp.int32))
    program = dataclasses.replace(traced.program, extra_settings=_EXTRA_SETTINGS)
    traced = traced.replace(program=program, settings={_CONFIG: dataclasses.asdict(model.config)})
    graph = pipeline(traced)
    if graph.program is not program or graph.settings.get(_CONFIG) != traced.settings[_CONFIG]:
        raise ValueError(
            f"a stage changed the graph's program or its {_CONFIG!r} settings, and a text model is built from its "
            "checkpoint; edit the checkpoint's configuration instead"
        )
    settings = stages.inference_settings(graph)
    if problems := list(_unsupported(settings, Fuse(**graph.settings.get("fuse", {})))):
        raise ValueError(f"the settings contradict each other: {'; '.join(problems)}")
    return graph, settings


def _unsupported(settings: Inference, fuse: Fuse) -> Iterator[str]:
    """Yields a message for each setting that a text model would ignore."""
    if settings.donate_argnums or settings.donate_argnames:
        yield "donation applies only to a function of your own, without a batch_size"
    for name in ("batch_size", "tolerance"):
        if getattr(settings, name) is not None:
            yield f"{name} applies only to a function of your own"
    if set(fuse.patterns) != set(Fuse().patterns):
        yield "fusion can be turned off only for a function of your own"
