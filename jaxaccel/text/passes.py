"""The compiled passes of a decoder, whether its layers are on one device, divided among several or offloaded."""

import contextlib
import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.models.decoder import Decoder, run_layer
from jaxaccel.runtime.executor import Executor
from jaxaccel.runtime.mesh import REPLICATED_SPEC, SHARDED_SPEC
from jaxaccel.runtime.offload import OffloadStore
from jaxaccel.runtime.prefetch import prefetch
from jaxaccel.text.sampling import choose
from jaxaccel.tracing.fusion.replace import with_fusions

# Handing hundreds of arrays to a program takes a millisecond, which a small model must share among several tokens.
_BURST_BYTES = 1e9
_LONGEST_BURST = 8


class State(NamedTuple):
    """What goes from one token to the next: the cache, `[batch, 1]` tokens, and the penalty's mask."""

    cache: Any
    tokens: Any
    seen: Any


class Passes:
    """The programs that generate tokens.

    Attributes:
      burst: the most tokens that one call of `advance` gives.
    """

    burst = 1

    def __init__(self, executor: Executor) -> None:
        self.choose = executor.jit(choose, static_argnums=(0,))

    def read(self, cache: Any, ids: Any, start: Any, lengths: Any, last: Any) -> tuple[jax.Array, Any]:
        """Returns logits and the new cache, for the arguments of `Decoder.embed`. With `last`, only it has logits."""
        raise NotImplementedError

    def advance(self, steps: frozenset[str], state: State, starts: Any, numbers: Any, draws: Any, count: Any) -> Any:
        """Returns the state after `count` more tokens, and those and their log-probabilities, shaped like `starts`."""
        logits, cache = self.read(state.cache, state.tokens, starts[0], starts[0] + 1, None)
        tokens, logprobs, seen = self.choose(steps, logits, state.seen, numbers, draws[0])
        return State(cache, tokens, seen), tokens.T, logprobs.T


@with_fusions
def _logits(model: Decoder, x: jax.Array, last: jax.Array | None) -> jax.Array:
    return model.logits(x if last is None else jax.lax.dynamic_slice_in_dim(x, last, 1, axis=1))


class Resident(Passes):
    """Passes of a decoder whose layers all stay on the device, or on those of a mesh."""

    def __init__(self, model: Decoder, executor: Executor) -> None:
        super().__init__(executor)
        # A flat list is much quicker for `jit` to take apart than a module.
        self._leaves, tree = jax.tree.flatten(model)
        device_bytes = sum(leaf.addressable_data(0).nbytes for leaf in self._leaves)
        self.burst = min(round(_BURST_BYTES / device_bytes) or 1, _LONGEST_BURST)
        weights = [leaf.sharding.spec for leaf in self._leaves] if executor.group else REPLICATED_SPEC
        self._read = executor.jit(
            functools.partial(_read, tree),
            donate_argnums=(1,),
            in_specs={0: weights, 1: SHARDED_SPEC},
            out_specs=(REPLICATED_SPEC, SHARDED_SPEC),
        )
        self._advance = executor.jit(
            functools.partial(_advance, tree),
            static_argnums=(1,),
            donate_argnums=(2,),
            in_specs={0: weights, 2: SHARDED_SPEC},
            out_specs=(State(SHARDED_SPEC, REPLICATED_SPEC, REPLICATED_SPEC), REPLICATED_SPEC, REPLICATED_SPEC),
        )

    def read(self, *args: Any) -> tuple[jax.Array, Any]:
        """Runs all layers as one program. The arguments are those of `Passes.read`."""
        return self._read(self._leaves, *args)

    def advance(self, steps: frozenset[str], state: State, *args: Any) -> Any:
        """Takes up to `burst` steps in one program."""
        return self._advance(self._leaves, steps, state.cache, state.tokens, state.seen, *args)


def _read(
    tree: Any, leaves: Any, cache: Any, ids: jax.Array, start: jax.Array, lengths: jax.Array, last: jax.Array | None
) -> Any:
    model = jax.tree.unflatten(tree, leaves)
    x, rotary = model.embed(ids, start, lengths)
    written = []
    for number, layer in enumerate(model.layers):
        x, layer_cache = run_layer(layer, x, cache and cache[number], start, rotary, model.kernels)
        written.append(layer_cache)
    return _logits(model, x, last), cache and written


def _advance(tree: Any, leaves: Any, steps: frozenset[str], cache: Any, tokens: Any, seen: Any, *rest: Any) -> Any:
    starts, numbers, draws, count = rest

    def step(number: jax.Array, carry: tuple[State, jax.Array, jax.Array]) -> Any:
        state, all_tokens, all_logprobs = carry
        logits, cache = _read(tree, leaves, state.cache, state.tokens, starts[number], starts[number] + 1, None)
        tokens, logprobs, seen = choose(steps, logits, state.seen, numbers, draws[number])
        all_tokens = all_tokens.at[number].set(tokens[:, 0])
        return State(cache, tokens, seen), all_tokens, all_logprobs.at[number].set(logprobs[:, 0])

    first = State(cache, tokens, seen), jnp.zeros_like(starts), jnp.zeros_like(draws)
    return jax.lax.fori_loop(0, count, step, first)


class Streamed(Passes):
    """Passes of a decoder whose layers are moved to the device one at a time."""

    def __init__(self, model: Decoder, executor: Executor, offload: OffloadStore) -> None:
        super().__init__(executor)
        self._offload = offload
        self._device = executor.device
        self._layers = list(model.layers)
        self._rest = copy.copy(model)
        self._rest.layers = nnx.List()
        self._embed = executor.jit(Decoder.embed)
        self._logits = executor.jit(_logits)
        self._step = executor.jit(run_layer, static_argnums=(5,), donate_argnums=(2,))

    def read(self, cache: Any, ids: Any, start: Any, lengths: Any, last: Any) -> tuple[jax.Array, Any]:
        """Runs each layer while the next one is being moved."""
        x, rotary = self._embed(self._rest, ids, start, lengths)
        written = []
        with contextlib.closing(prefetch(map(self._offload.fetch, self._layers), self._device, depth=1)) as arriving:
            for number in range(len(self._layers)):
                x, layer_cache = self._step(
                    next(arriving), x, cache and cache[number], start, rotary, self._rest.kernels
                )
                x.block_until_ready()  # which is what bounds the layers in memory
                written.append(layer_cache)
        return self._logits(self._rest, x, last), cache and written
