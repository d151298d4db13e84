"""Running a decoder or an encoder one layer at a time, and seeing what each of its weights multiplies."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.models import decoder
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.encoder import Encoder
from jaxaccel.models.layers import Kernels

Observer = Callable[[Mapping[str, Any], Mapping[str, jax.Array]], None]
"""Takes the parameters of one step, and the inputs of those that are multiplied, both by path."""

ROUNDED_CACHE = "rounded_cache"
"""Among the inputs of a decoder's layer: what that of `out` would be if the cache had 16 bits."""


def run_stepwise(
    model: Decoder | Encoder,
    ids: Any,
    value_of: Callable[[str], Any],
    cache: str,
    observe: Observer | None = None,
    routing: dict[int, Any] | None = None,
) -> jax.Array:
    """Returns the logits of `[batch, count]` ids. It holds one layer at a time, and the parameters outside the layers.

    Args:
      model: with only the shapes of its parameters.
      ids: the tokens.
      value_of: returns the parameter at a path.
      cache: as for `Kernels`.
      observe: is called after each layer, and after the logits.
      routing: by the number of a layer, the experts that its tokens must take. Those that it lacks are added.
    """
    routing = {} if routing is None else routing
    outside = copy.copy(model)
    outside.layers = nnx.List()
    outer_values = {path: value_of(path) for path in trees.arrays_by_path(outside)}
    outside = trees.with_arrays(outside, outer_values)
    x, context = _begin(outside, ids)
    for number, layer in enumerate(model.layers):
        values = {path: value_of(f"layers/{number}/{path}") for path in trees.arrays_by_path(layer)}
        x, inputs, routing[number] = _layer(
            trees.with_arrays(layer, values), x, context, cache, observe is not None, routing.get(number)
        )
        x.block_until_ready()  # This is what bounds the layers in memory.
        if observe:
            observe(*({f"layers/{number}/{path}": v for path, v in named.items()} for named in (values, inputs)))
        del values, inputs
    logits, inputs = _end(outside, x, context)
    if observe:
        observe(outer_values, inputs)
    return logits


@dataclasses.dataclass(frozen=True)
class _Recording(Kernels):
    """Keeps the input of each product, by the id of its weight's first leaf, since NNX copies the containers."""

    inputs: dict[int, jax.Array] = dataclasses.field(default_factory=dict)
    experts: list[jax.Array] = dataclasses.field(default_factory=list)
    """Those that each token takes. If it is empty, the router fills it."""

    def route(self, logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        if not self.experts:
            self.experts.append(super().route(logits, count)[1])
        return jnp.take_along_axis(logits, self.experts[0], axis=-1), self.experts[0]

    def multiply(self, x: jax.Array, w: Any, experts: jax.Array | None = None) -> jax.Array:
        self.inputs[id(jax.tree.leaves(w)[0])] = x
        return super().multiply(x, w, experts)

    def by_path(self, module: nnx.Module) -> Iterator[tuple[str, jax.Array]]:
        for path, w in trees.arrays_by_path(module).items():
            if (x := self.inputs.get(id(jax.tree.leaves(w)[0]))) is not None:
                # The pieces of a kernel have a number after its path, and share their input.
                yield path.rstrip("/0123456789"), x


@jax.jit
def _begin(model: Decoder | Encoder, ids: jax.Array) -> tuple[jax.Array, Any]:
    """Returns the first states, and what every layer needs beside them."""
    batch, count = ids.shape
    if isinstance(model, Encoder):
        return model.embed(ids), jnp.full(batch, count)
    start = jnp.zeros(batch, jnp.int32)
    x, rotation = model.embed(ids, start, start + count)
    return x, (start, rotation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _layer(
    layer: Any, x: jax.Array, context: Any, cache: str, is_observed: bool, experts: jax.Array | None
) -> tuple[jax.Array, dict[str, jax.Array], jax.Array | None]:
    """Returns the new states, the inputs of the layer's weights, and the experts that were taken."""
    kernels = _Recording(cache=cache, experts=[] if experts is None else [experts])
    batch, count, _ = x.shape
    if not isinstance(layer, decoder.Layer):
        return layer(x, context, kernels, count), dict(kernels.by_path(layer)), None
    start, rotation = context
    y, _ = layer(x, layer.empty_cache(batch, count, count, kernels), start, rotation, kernels)
    experts = next(iter(kernels.experts), None)
    if not is_observed:
        return y, {}, experts
    inputs = dict(kernels.by_path(layer))
    rounded_cache = KVCache.empty(batch, count, layer.config.kv_heads, layer.config.head_size, cache)
    layer(x, rounded_cache, start, rotation, kernels)
    return y, inputs | {ROUNDED_CACHE: dict(kernels.by_path(layer))["out/kernel"]}, experts


@jax.jit
def _end(model: Decoder | Encoder, x: jax.Array, context: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
    model.kernels = kernels = _Recording()
    outputs = model.outputs(x, context) if isinstance(model, Encoder) else model.logits(x)
    return outputs, dict(kernels.by_path(model))
