"""One pass of a decoder over some tokens and its cache, whether its layers are on the device or on a shelf."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxaccel.models.decoder import Decoder, Layer, run_layer
from jaxaccel.runtime.config import Executor
from jaxaccel.runtime.prefetch import prefetch
from jaxaccel.runtime.shelf import Shelf

Pass = Callable[[Any, Any, Any, Any], tuple[jax.Array, Any]]
"""From `(cache, ids, start, last)` to logits and the new cache. With `last`, only that position has logits."""


def _logits(model: Decoder, x: jax.Array, last: jax.Array | None) -> jax.Array:
    return model.logits(x if last is None else jax.lax.dynamic_slice_in_dim(x, last, 1, axis=1))


def resident(model: Decoder, executor: Executor) -> Pass:
    # A flat list is much quicker for `jit` to take apart at each token than a module.
    leaves, tree = jax.tree.flatten(model)

    def run(leaves: Any, cache: Any, ids: jax.Array, start: jax.Array, last: jax.Array | None) -> Any:
        model, written = jax.tree.unflatten(tree, leaves), []
        x, turn = model.embed(ids, start)
        for number, layer in enumerate(model.layers):
            x, own = run_layer(layer, x, cache and cache[number], start, turn, model.kernels)
            written.append(own)
        return _logits(model, x, last), cache and written

    jitted = executor.jit(run, donate_argnums=1)
    return lambda *args: jitted(leaves, *args)


def streamed(model: Decoder, executor: Executor, shelf: Shelf) -> Pass:
    layers, rest = list(model.layers), copy.copy(model)
    rest.layers = nnx.List()
    embed, logits = executor.jit(Decoder.embed), executor.jit(_logits)
    step = executor.jit(Layer.__call__, static_argnums=5, donate_argnums=2)

    def run(cache: Any, ids: jax.Array, start: jax.Array, last: jax.Array | None) -> Any:
        (x, turn), written = embed(rest, ids, start), []
        with contextlib.closing(prefetch(map(shelf.fetch, layers), executor.device, depth=1)) as arriving:
            for number, layer in enumerate(arriving):
                # Waiting here is what bounds the layers in memory.
                x, own = jax.block_until_ready(step(layer, x, cache and cache[number], start, turn, model.kernels))
                written.append(own)
        return logits(rest, x, last), cache and written

    return run
