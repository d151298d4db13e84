"""jaxaccel makes JAX programs smaller and faster without editing the model."""

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.convert import dequantize, quantize
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.kernels.norm import rms_norm
from jaxaccel.text.generation import text_generation

__all__ = [
    "KVCache",
    "QuantizedArray",
    "attention",
    "dequantize",
    "lookup",
    "matmul",
    "quantize",
    "rms_norm",
    "text_generation",
]
