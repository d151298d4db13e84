"""The named shapes at which the accelerator kernels are compiled, checked, timed and tuned."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxaccel as ja

ROWS = (1, 512)
"""Decoding, and a prompt."""
SLOTS = 2048
MATMULS = {
    "feed_forward_gemm": (4096, 14336, ("ternary", "int4", "int8")),
    "q4_k_gemm": (11008, 4096, ("q4_k",)),
}
# Query heads, key heads, head size, dtype.
ATTENTIONS = {
    "llama_attention": (32, 32, 128, "bfloat16"),
    "phi2_attention": (32, 32, 80, "float16"),
    "multi_head_attention": (12, 12, 64, "float32"),
    "tensor_core_attention": (32, 8, 128, "bfloat16"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    operation: str
    rows: int
    arguments: tuple[Any, ...]

    def run(self, *arguments: Any, **options: Any) -> jax.Array:
        options = {"implementation": "pallas"} | options
        if self.operation == "attention":
            return ja.attention(*arguments[:3], causal=True, lengths=arguments[3], **options)
        return getattr(ja, self.operation)(*arguments, **options)

    def __str__(self) -> str:
        return f"{self.name}-{self.rows}"


def cases() -> Iterator[Case]:
    """With abstract arguments."""
    array = jax.ShapeDtypeStruct
    for rows in ROWS:
        for name, (inputs, outputs, formats) in MATMULS.items():
            for format in formats:
                qw = jax.eval_shape(lambda w, f=format: ja.quantize(w, f), array((inputs, outputs), jnp.float32))
                yield Case(f"{name}-{format}", "matmul", rows, (array((rows, inputs), jnp.bfloat16), qw))
        for name, (heads, kv_heads, size, dtype) in ATTENTIONS.items():
            q = array((1, rows, heads, size), dtype)
            cache = array((1, SLOTS, kv_heads, size), dtype)
            yield Case(name, "attention", rows, (q, cache, cache, array((1,), jnp.int32)))
        yield Case("rms_norm", "rms_norm", rows, (array((rows, 4096), jnp.bfloat16), array((4096,), jnp.float32)))


def named(name: str) -> Case:
    return next(case for case in cases() if str(case) == name)
