"""jaxaccel makes JAX programs smaller and faster without editing the model."""

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.convert import dequantize, quantize
from jaxaccel.formats.file import load_params, save_params
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.kernels.norm import rms_norm
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.build import accelerate, build_inference
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.modules import accelerate_module
from jaxaccel.pipeline.presets import chain, inference_pipeline, training_pipeline
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.text.generation import text_generation
from jaxaccel.tracing.calls import with_packed_weights

__all__ = [
    "Graph",
    "KVCache",
    "QuantizedArray",
    "accelerate",
    "accelerate_module",
    "attention",
    "build_inference",
    "chain",
    "dequantize",
    "inference_pipeline",
    "load_params",
    "lookup",
    "matmul",
    "quantize",
    "rms_norm",
    "save_params",
    "stages",
    "text_generation",
    "trace_graph",
    "training_pipeline",
    "with_packed_weights",
]
