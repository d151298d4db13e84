"""The time and memory of `trace_tape`: on the shape of Llama 70B with unrolled layers, and as tapes grow."""

import resource
import time

import jax
import jax.numpy as jnp

import jaxaccel as ja
from benchmarks import harness

WIDTH = 8192
HIDDEN = 28672
HEADS = 64
KV_HEADS = 8
SIZE = 128
VOCABULARY = 128256
TOKENS = 4096


def shapes(layers: int) -> dict:
    def of(**sizes):
        return {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in sizes.items()}

    layer = of(norm1=(WIDTH,), q=(WIDTH, HEADS * SIZE), k=(WIDTH, KV_HEADS * SIZE), v=(WIDTH, KV_HEADS * SIZE))
    layer |= of(
        out=(HEADS * SIZE, WIDTH), norm2=(WIDTH,), gate=(WIDTH, HIDDEN), up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH)
    )
    return of(embed=(VOCABULARY, WIDTH), norm=(WIDTH,), head=(WIDTH, VOCABULARY)) | {"layers": [layer] * layers}


def llama(params: dict, ids: jax.Array) -> jax.Array:
    angles = jnp.arange(TOKENS)[:, None, None] * 5e5 ** -jnp.linspace(0, 1, SIZE // 2, endpoint=False)
    cos = jnp.cos(angles).astype(jnp.bfloat16)
    sin = jnp.sin(angles).astype(jnp.bfloat16)

    def norm(x, weight):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = params["embed"][ids]
    for p in params["layers"]:
        h = norm(x, p["norm1"])
        q, k, v = ((h @ p[name]).reshape(TOKENS, -1, SIZE) for name in "qkv")
        x += jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(TOKENS, -1) @ p["out"]
        h = norm(x, p["norm2"])
        x += (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    return -jax.nn.log_softmax(norm(x, params["norm"]) @ params["head"])[jnp.arange(TOKENS), ids].mean()


def main() -> None:
    args = harness.parser(__doc__, timed=False).parse_args()
    rows = []
    for layers in (80, 50, 160, 500):
        start = time.perf_counter()
        tape = ja.trace_tape(llama, shapes(layers), jax.ShapeDtypeStruct((TOKENS,), jnp.int32))
        seconds = time.perf_counter() - start
        values = [e.outputs[0] for e in tape.entries[:: len(tape) // 1000]]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        tape.producer(values[0])  # builds the index
        looked = harness.time_in_turn(
            {"": lambda t=tape, vs=values: [len(t.dependents(v)) + t.producer(v).id for v in vs]}, 5
        )
        rows.append(
            {
                "layers": layers,
                "parameters": f"{sum(x.size for x in jax.tree.leaves(shapes(layers))) / 1e9:.1f}B",
                "entries": len(tape),
                "seconds": seconds,
                "us per entry": seconds / len(tape) * 1e6,
                "process peak GB": peak / 1e9,
                "us per look-up": looked[""] / len(values) / 2 * 1e6,
            }
        )
    harness.report("trace_tape", rows, args.json)


if __name__ == "__main__":
    main()
