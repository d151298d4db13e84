"""A layer of 64 experts with 8 chosen, against plain packed products and against float32 `ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxaccel as ja
from benchmarks import harness

EXPERTS = 64
CHOSEN = 8


def by_gather(w: jax.Array, x: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.einsum("td,tkdh->tkh", x, w[ids])


def by_ragged_dot(w: jax.Array, x: jax.Array, ids: jax.Array) -> jax.Array:
    order = jnp.argsort(ids.reshape(-1))
    y = lax.ragged_dot(x[order // CHOSEN], w, jnp.bincount(ids.reshape(-1), length=EXPERTS))
    return y[jnp.argsort(order)].reshape(*ids.shape, -1)


def by_one_hot(w: jax.Array, x: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.einsum("te,td,edh->th", jax.nn.one_hot(ids, EXPERTS).sum(axis=1), x, w)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[2048, 768], help="of one expert")
    parser.add_argument("--weights", default="int8")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.standard_normal((EXPERTS, *args.shape), np.float32))
    packed = ja.quantize(w, args.weights)
    layers = [jax.tree.map(lambda leaf, e=e: leaf[e], packed) for e in range(EXPERTS)]
    products = jax.jit(lambda chosen, x: [ja.matmul(x, layer) for layer in chosen])
    forms = {fn.__name__: ja.with_packed_weights(fn) for fn in (by_gather, by_ragged_dot, by_one_hot)}
    rows = []
    for tokens in (1, 256):
        x = jnp.asarray(rng.standard_normal((tokens, args.shape[0]), np.float32))
        # Each call has other experts than the one before, as in a model, whose other layers would empty the caches.
        routes = [
            np.argsort(rng.random((tokens, EXPERTS)))[:, :CHOSEN].astype(np.int32)
            for _ in range(16 if tokens == 1 else 1)
        ]

        def calls(fn, weights, x=x, routes=routes):
            return [jax.block_until_ready(fn(weights, x, ids)) for ids in routes]

        runs = {name: functools.partial(calls, fn, packed) for name, fn in forms.items()}
        if tokens == 1:
            peer = "8 packed products"
            runs[peer] = functools.partial(calls, lambda _, x, ids: products([layers[e] for e in ids[0]], x), None)
        else:
            peer = "float32 ragged_dot"
            runs[peer] = functools.partial(calls, jax.jit(by_ragged_dot), w)
        times = harness.time_in_turn(runs, args.rounds if tokens == 1 else 3)
        for name, seconds in times.items():
            rows.append(
                {"tokens": tokens, "run": name, "ms": 1e3 * seconds / len(routes), "speed-up": times[peer] / seconds}
            )
    harness.report("Experts", rows, args.json)


if __name__ == "__main__":
    main()
