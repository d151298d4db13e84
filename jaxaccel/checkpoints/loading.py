"""From a checkpoint to a decoder with packed weights, through the same stages and packer as any function."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxaccel.checkpoints.llama import Checkpoint
from jaxaccel.display.progress import progress_bar
from jaxaccel.formats import trees
from jaxaccel.models.decoder import Decoder, Kernels
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.packing import pack, reasons
from jaxaccel.pipeline.report import Report
from jaxaccel.pipeline.settings import DECODER
from jaxaccel.pipeline.trace import trace_graph


def load_decoder(
    checkpoint: Checkpoint, pipeline: stages.Stage, implementation: str | None, progress: bool
) -> tuple[Decoder, Graph, Report]:
    decoder = Decoder(checkpoint.config)
    graph = trace_graph(_logits, decoder, jax.ShapeDtypeStruct((1, 2), jnp.int32))
    graph = pipeline(graph.replace(settings={DECODER: dataclasses.asdict(checkpoint.config)}))
    settings = stages.inference_settings(graph)
    plan, notes = graph.plan, reasons(graph)
    values, weights = {}, []
    total = sum(math.prod(parameter.shape) for parameter in graph.parameters)
    with progress_bar(f"Loading {settings.weights} weights", total, show=progress) as advance:
        for parameter in graph.parameters:
            w = checkpoint.read(parameter.path, parameter.shape)
            values[parameter.path], weight = pack(
                parameter, w, plan.get(parameter.path, "float32"), notes[parameter.path]
            )
            weights.append(weight)
            advance(w.size)
    decoder.kernels = Kernels(implementation, settings.activations or "int8")
    return trees.with_arrays(decoder, values), graph, Report(tuple(weights), None)


def _logits(decoder: Decoder, ids: jax.Array) -> jax.Array:
    return decoder.logits(decoder(ids, None, jnp.zeros(1, jnp.int32))[0])
