"""Bytes on the slow axis and FLOPs of a compressed step, beside plain JAX's, on meshes of two sites. Nothing is run."""

import sys

import jax
import numpy as np
import optax

import jaxaccel as ja
from benchmarks import harness, shakespeare
from jaxaccel.training.exchange import METHODS

RATIO = 0.1
SITES = 2
BATCH = 64


def spec(parallelism: str, path: str, x: np.ndarray) -> jax.P:
    if parallelism == "fsdp":
        return jax.P(None, "model") if path == "tokens" else jax.P("model" if x.ndim == 2 else None)
    if path.endswith(("qkv/kernel", "up/kernel")):
        return jax.P(None, "model")
    return jax.P("model" if path.endswith(("out/kernel", "down/kernel", "up/bias")) else None)


def measure(step, *args) -> tuple[int, float]:
    """Returns a device's bytes on the slow axis, and its FLOPs."""
    jitted = jax.jit(step)
    return ja.wire_bytes(jitted, *args).axes["data"], jitted.lower(*args).compile().cost_analysis()["flops"]


def compare(size: int, parallelism: str, methods: list[str]) -> list[dict]:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: SITES * size], (SITES, size)), ("data", "model"))
    task = shakespeare.Task(np.zeros(0), np.zeros(0), vocabulary=65)

    def placed(keys, x: np.ndarray) -> jax.Array:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        return jax.device_put(x, jax.NamedSharding(mesh, spec(parallelism, path, x)))

    params = jax.tree.map_with_path(placed, task.init(0))
    rows = jax.P(("data", "model") if parallelism == "fsdp" else "data")
    batch = jax.device_put(np.zeros((BATCH, shakespeare.CONTEXT + 1), np.int32), jax.NamedSharding(mesh, rows))
    shards = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(params))

    def stepped(tx: optax.GradientTransformation, value_and_grad) -> tuple[int, float]:
        def step(params, state, batch):
            loss, grads = value_and_grad(params, batch)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        return measure(step, params, tx.init(params), batch)

    _, plain_flops = stepped(task.optimizer(), jax.value_and_grad(shakespeare.loss))
    results = []
    for method in methods:
        tx = ja.compress_gradients(RATIO, method, mesh=mesh, inner=task.optimizer())
        sent, flops = stepped(tx, ja.worker_value_and_grad(shakespeare.loss, mesh))
        row = {"mesh": f"{SITES}x{size}", "parallelism": parallelism, "method": method}
        results.append(row | {"of the shards' bytes": sent / shards, "of plain FLOPs": flops / plain_flops})
        print(results[-1], file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8], help="devices in a site")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", SITES * max(args.sizes))
    rows = [row for size in args.sizes for kind in ("tensor", "fsdp") for row in compare(size, kind, args.methods)]
    harness.report(f"A step at ratio {RATIO}", rows, args.json)


if __name__ == "__main__":
    main()
