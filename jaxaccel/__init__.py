"""jaxaccel makes JAX programs smaller and faster without editing the model."""

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.convert import dequantize, quantize
from jaxaccel.formats.file import load_params, save_params
from jaxaccel.formats.floats import FloatWeight
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.exporting import export_program
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.kernels.norm import rms_norm
from jaxaccel.kernels.pallas.hints import KernelHints
from jaxaccel.kernels.tuning import autotune
from jaxaccel.memory.fit import FittedFunction, fit_memory
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.aware import quantization_aware, ternary_aware
from jaxaccel.pipeline.build import accelerate, build_inference
from jaxaccel.pipeline.export import export
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.loaded import load
from jaxaccel.pipeline.modules import accelerate_module
from jaxaccel.pipeline.presets import chain, inference_pipeline, training_pipeline
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.pipeline.train import build_train_step
from jaxaccel.profiling.profile import profile
from jaxaccel.profiling.result import Profile
from jaxaccel.runtime.config import Runtime
from jaxaccel.runtime.devices import devices
from jaxaccel.runtime.prefetch import prefetch
from jaxaccel.tape.tape import Tape
from jaxaccel.tape.trace import trace_tape
from jaxaccel.text.classification import text_classification
from jaxaccel.text.embedding import text_embedding
from jaxaccel.text.generation import text_generation
from jaxaccel.tracing.function import with_packed_weights
from jaxaccel.training.compress import compress_gradients
from jaxaccel.training.compressor import Compressor
from jaxaccel.training.gradients import worker_value_and_grad
from jaxaccel.training.linear import TernaryLinear
from jaxaccel.training.local import local_steps
from jaxaccel.training.periods import end_period
from jaxaccel.training.precision import mixed_precision
from jaxaccel.training.wire import wire_bytes

__all__ = [
    "Compressor",
    "FittedFunction",
    "FloatWeight",
    "Graph",
    "KVCache",
    "KernelHints",
    "Profile",
    "QuantizedArray",
    "Runtime",
    "Tape",
    "TernaryLinear",
    "accelerate",
    "accelerate_module",
    "attention",
    "autotune",
    "build_inference",
    "build_train_step",
    "chain",
    "compress_gradients",
    "dequantize",
    "devices",
    "end_period",
    "export",
    "export_program",
    "fit_memory",
    "inference_pipeline",
    "load",
    "load_params",
    "local_steps",
    "lookup",
    "matmul",
    "mixed_precision",
    "prefetch",
    "profile",
    "quantization_aware",
    "quantize",
    "rms_norm",
    "save_params",
    "stages",
    "ternary_aware",
    "text_classification",
    "text_embedding",
    "text_generation",
    "trace_graph",
    "trace_tape",
    "training_pipeline",
    "wire_bytes",
    "with_packed_weights",
    "worker_value_and_grad",
]
