"""jaxaccel makes JAX programs smaller and faster without editing the model."""

from jaxaccel.display.table import Table
from jaxaccel.display.terminal import JaxaccelWarning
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
from jaxaccel.kernels.pallas.schedule import Schedule
from jaxaccel.kernels.tuning import autotune
from jaxaccel.memory.fit import FittedFunction, fit_memory
from jaxaccel.memory.report import MemoryReport
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.aware import quantization_aware, ternary_aware
from jaxaccel.pipeline.build import build_inference
from jaxaccel.pipeline.export import export
from jaxaccel.pipeline.functions import accelerate
from jaxaccel.pipeline.graph import Event, Graph, Node, Parameter
from jaxaccel.pipeline.loaded import LoadedModel, load
from jaxaccel.pipeline.modules import AcceleratedKerasModel, accelerate_module
from jaxaccel.pipeline.presets import chain, inference_pipeline, training_pipeline
from jaxaccel.pipeline.report import Report, WeightReport
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.pipeline.train import TrainStep, build_train_step
from jaxaccel.profiling.profile import profile
from jaxaccel.profiling.result import Profile, ProfileDifference
from jaxaccel.profiling.timings import Timing
from jaxaccel.runtime.config import Runtime
from jaxaccel.runtime.devices import Capabilities, Devices, devices
from jaxaccel.runtime.peak import Peak
from jaxaccel.runtime.prefetch import prefetch
from jaxaccel.tape.difference import Difference
from jaxaccel.tape.entries import Collective, Count, Entry, Residual, Source, Totals, Value
from jaxaccel.tape.passes import XlaCost
from jaxaccel.tape.roofline import Roofline
from jaxaccel.tape.tape import Tape
from jaxaccel.tape.trace import trace_tape
from jaxaccel.text.classification import Label, TextClassifier, text_classification
from jaxaccel.text.embedding import TextEmbedder, text_embedding
from jaxaccel.text.generation import TextGenerator, text_generation
from jaxaccel.text.streaming import Generation, TextStream
from jaxaccel.tracing.function import with_packed_weights
from jaxaccel.tracing.fusion.replace import Fusion
from jaxaccel.training.compress import compress_gradients
from jaxaccel.training.compressor import Compressor, Round
from jaxaccel.training.gradients import worker_value_and_grad
from jaxaccel.training.linear import TernaryLinear
from jaxaccel.training.local import local_steps
from jaxaccel.training.periods import end_period
from jaxaccel.training.precision import mixed_precision
from jaxaccel.training.wire import Traffic, WireBytes, wire_bytes

__all__ = [
    "Accelerated",
    "AcceleratedKerasModel",
    "Capabilities",
    "Collective",
    "Compressor",
    "Count",
    "Devices",
    "Difference",
    "Entry",
    "Event",
    "FittedFunction",
    "FloatWeight",
    "Fusion",
    "Generation",
    "Graph",
    "JaxaccelWarning",
    "KVCache",
    "KernelHints",
    "Label",
    "LoadedModel",
    "MemoryReport",
    "Node",
    "Parameter",
    "Peak",
    "Profile",
    "ProfileDifference",
    "QuantizedArray",
    "Report",
    "Residual",
    "Roofline",
    "Round",
    "Runtime",
    "Schedule",
    "Source",
    "Table",
    "Tape",
    "TernaryLinear",
    "TextClassifier",
    "TextEmbedder",
    "TextGenerator",
    "TextStream",
    "Timing",
    "Totals",
    "Traffic",
    "TrainStep",
    "Value",
    "WeightReport",
    "WireBytes",
    "XlaCost",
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
