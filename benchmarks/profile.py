"""How much of the wall time `profile` places in layers, and whether a layer that is 4x larger comes out on top."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxaccel as ja
from benchmarks import harness

WIDTH = 256
TOKENS = 512
BLOCKS = 3
LARGER = 1


class Block(nnx.Module):
    def __init__(self, hidden: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x))
        return x + self.down(nnx.gelu(self.up(x)))


class ConvolutionBlock(nnx.Module):
    def __init__(self, hidden: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.Conv(32, hidden // 32, (3, 3), rngs=rngs)
        self.down = nnx.Conv(hidden // 32, 32, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(nnx.relu(self.up(x)))


def stack(block: type) -> nnx.Sequential:
    """One block has four times the hidden units of the others."""
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(block(4 * WIDTH * (4 if i == LARGER else 1), rngs) for i in range(BLOCKS)))


def loss(model: nnx.Module, x: jax.Array) -> jax.Array:
    return jnp.mean(model(x) ** 2)


@functools.partial(nnx.jit, donate_argnums=(0, 1))
def train(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, x))


def scanned_loss(params: dict, x: jax.Array) -> jax.Array:
    def step(x: jax.Array, blocks: list) -> tuple[jax.Array, None]:
        for block in blocks:
            x += jnp.tanh(x @ block["up"]) @ block["down"]
        return x, None

    return jnp.mean(jax.lax.scan(step, x, params["layers"])[0] ** 2)


def cases() -> Iterator[tuple]:
    """Yields a name, a function and its arguments."""
    model = stack(Block)
    x = jax.random.normal(jax.random.key(0), (4, TOKENS // 4, WIDTH))
    yield "transformer", model, x
    yield "transformer, int8", ja.accelerate_module(model, x, weights="int8"), x
    yield "transformer, Adam step", train, model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), x
    hidden = [WIDTH * (4 if i == LARGER else 1) for i in range(BLOCKS)]
    layers = [{"up": jnp.full((4, WIDTH, n), 0.01), "down": jnp.full((4, n, WIDTH), 0.01)} for n in hidden]
    yield "scan, gradient", jax.grad(scanned_loss), {"layers": layers}, x
    model = stack(ConvolutionBlock)
    images = jax.random.normal(jax.random.key(0), (8, 32, 32, 32))
    yield "convolutions, gradient", nnx.grad(loss), model, images
    yield "convolutions, int8", ja.accelerate_module(model, images, weights="int8"), images


def main() -> None:
    args = harness.parser(__doc__, timed=False).parse_args()
    rows = []
    for name, fn, *inputs in cases():
        found = ja.profile(fn, *inputs)
        groups = found.statistics(depth=2)
        placed = sum(timing.seconds for timing in groups.values()) - found.unplaced_seconds
        blocks = {scope: timing.seconds for scope, timing in groups.items() if scope.startswith("layers/")}
        larger = blocks.pop(f"layers/{LARGER}")
        rows.append(
            {
                "function": name,
                "ms": found.seconds * 1e3,
                "ms unprofiled": found.unprofiled_seconds * 1e3,
                "placed / wall": placed / found.seconds,
                "placed / unprofiled": placed / found.unprofiled_seconds,
                "not placed / wall": found.unplaced_seconds / found.seconds,
                "slowest": next(iter(groups)),
                "larger / next block": larger / max(blocks.values()),
            }
        )
    harness.report(f"profile, with layers/{LARGER} made larger", rows, args.json)


if __name__ == "__main__":
    main()
