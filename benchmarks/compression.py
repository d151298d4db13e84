"""What compressing costs one worker, beside an AdamW update, for 10M and 100M parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.training.exchange import METHODS


def stepper(tx, params, grads):
    """A jitted update that reuses the memory of its state, and the bytes that it needs beyond its arguments."""
    state = tx.init(params)
    update = jax.jit(tx.update, donate_argnums=1).lower(grads, state, params).compile()

    def step():
        nonlocal state
        updates, state = update(grads, state, params)
        return updates, state

    memory = update.memory_analysis()
    return step, memory.output_size_in_bytes + memory.temp_size_in_bytes


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("--ratio", type=float, default=0.1)
    parser.add_argument("--side", type=int, default=1280, help="of the square matrices")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    args = parser.parse_args()
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    rows = []
    for size in (1e7, 1e8):
        shapes = [(args.side, args.side), (args.side,)] * max(round(size / args.side**2), 1)
        own = [jax.random.normal(jax.random.key(i), (1, *shape)) for i, shape in enumerate(shapes)]
        own = jax.device_put(own, jax.NamedSharding(mesh, jax.P("data")))
        params = [jnp.zeros(shape) for shape in shapes]
        count = sum(x.size for x in params)
        adamw, _ = stepper(optax.adamw(1e-3), params, [jax.device_put(g[0], jax.devices()[0]) for g in own])
        for method in args.methods:
            step, memory = stepper(ja.compress_gradients(args.ratio, method, mesh=mesh), params, own)
            seconds = harness.time_in_turn({"adamw": adamw, method: step}, args.rounds)
            rows.append(
                {
                    "parameters": f"{count / 1e6:.0f}M",
                    "method": method,
                    "ms": seconds[method] * 1e3,
                    "AdamW ms": seconds["adamw"] * 1e3,
                    "AdamW updates": seconds[method] / seconds["adamw"],
                    "ns per parameter": seconds[method] / count * 1e9,
                    "bytes per parameter": memory / count,
                }
            )
    harness.report(f"Compression at ratio {args.ratio}", rows, args.json)


if __name__ == "__main__":
    main()
