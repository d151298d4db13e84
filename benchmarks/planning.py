"""The time to plan the shape of Llama 70B, with unrolled layers, for a mesh of 256 devices that is not here."""

import time

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

import jaxaccel as ja
from benchmarks import harness
from benchmarks.tape import HEADS, KV_HEADS, SIZE, TOKENS, shapes

P = jax.P
DATA = 32
MODEL = 8
ROW_PARALLEL = ("out", "down", "embed")


def sharded_shapes(layers: int, mesh: AbstractMesh) -> dict:
    """FSDP over "data", and tensor parallelism over "model"."""

    def sharded(path, x):
        spec = P() if x.ndim == 1 else P("model", "data") if path[-1].key in ROW_PARALLEL else P("data", "model")
        return x.update(sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map_with_path(sharded, shapes(layers))


def llama(params: dict, ids: jax.Array) -> jax.Array:
    is_explicit = bool(jax.typeof(ids).sharding.mesh.explicit_axes)
    angles = jnp.arange(TOKENS)[:, None, None] * 5e5 ** -jnp.linspace(0, 1, SIZE // 2, endpoint=False)
    cos = jnp.cos(angles).astype(jnp.bfloat16)
    sin = jnp.sin(angles).astype(jnp.bfloat16)
    bias = jnp.where(jnp.tri(TOKENS, dtype=bool), 0, -1e9).astype(jnp.bfloat16)

    def product(x, w, last=None):
        spec = P("data", None, last)
        return jnp.dot(x, w, out_sharding=spec) if is_explicit else jax.lax.with_sharding_constraint(x @ w, spec)

    def norm(x, weight):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def attention(q, k, v):
        q = q.reshape(DATA, TOKENS, KV_HEADS, HEADS // KV_HEADS, SIZE)
        logits = jnp.einsum("btkgd,bskd->bkgts", q, k) * SIZE**-0.5
        weights = jax.nn.softmax(logits + bias)
        return jnp.einsum("bkgts,bskd->btkgd", weights, v).reshape(DATA, TOKENS, -1)

    x = product(jax.nn.one_hot(ids, len(params["embed"]), dtype=jnp.bfloat16), params["embed"])
    for p in params["layers"]:
        h = norm(x, p["norm1"])
        q, k, v = (product(h, p[name], "model").reshape(DATA, TOKENS, -1, SIZE) for name in "qkv")
        x += product(attention(rotated(q), rotated(k), v), p["out"])
        h = norm(x, p["norm2"])
        x += product(jax.nn.silu(product(h, p["gate"], "model")) * product(h, p["up"], "model"), p["down"])
    return jax.nn.logsumexp(product(norm(x, params["norm"]), params["head"], "model"), axis=-1).mean()


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("--layers", type=int, nargs="+", default=[20, 80])
    args = parser.parse_args()
    rows = []
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = AbstractMesh((DATA, MODEL), ("data", "model"), axis_types=(kind, kind))
        ids = jax.ShapeDtypeStruct((DATA, TOKENS), jnp.int32, sharding=jax.NamedSharding(mesh, P("data")))
        for layers in args.layers:
            start = time.perf_counter()
            start_cpu = time.process_time()
            tape = ja.trace_tape(llama, sharded_shapes(layers, mesh), ids)
            sent = {axis: tape.collective_bytes(axis=axis) for axis in mesh.axis_names}
            seconds = time.perf_counter() - start
            rows.append(
                {
                    "axes": kind.name,
                    "layers": layers,
                    "seconds": seconds,
                    "CPU seconds": time.process_time() - start_cpu,
                    "ms per layer": seconds / layers * 1e3,
                    "parameters GB": tape.parameter_bytes / 1e9,
                    "residuals GB": tape.residual_bytes / 1e9,
                    **{f"GB over {axis}": count / 1e9 for axis, count in sent.items()},
                    "exact": all(count.exact for count in (tape.residual_bytes, *sent.values())),
                }
            )
    harness.report("Planning, for each device", rows, args.json)


if __name__ == "__main__":
    main()
