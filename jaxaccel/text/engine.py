"""Running a decoder on token ids: the compiled steps and their cache."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.models.decoder import Decoder

# Prompts go through in chunks, the last padded to one of these sizes, so that few programs serve every length.
_CHUNKS = (16, 64, 256)


class Engine:
    """Greedy decoding of one sequence at a time. Calls may overlap, since each takes a cache of its own."""

    def __init__(self, model: Decoder, max_seq_len: int) -> None:
        graph, state = nnx.split(model)
        # A flat list is much quicker for `jit` to take apart at each token than a module's state.
        self._leaves, tree = jax.tree.flatten(state)
        self.weight_bytes = sum(leaf.nbytes for leaf in self._leaves)
        self._new_cache = functools.partial(model.empty_cache, 1, -(-max_seq_len // _CHUNKS[-1]) * _CHUNKS[-1])
        self._idle_caches: list[list[KVCache]] = []

        def next_token(leaves: Any, cache: Any, ids: jax.Array, start: jax.Array, count: jax.Array) -> Any:
            model = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
            hidden, cache = model(ids, cache, start)
            logits = model.logits(jax.lax.dynamic_slice_in_dim(hidden, count - 1, 1, axis=1))
            best = jnp.argmax(logits, axis=-1).astype(jnp.int32)
            return jnp.where(jnp.isfinite(logits[0, 0, best[0, 0]]), best, -1), cache

        def all_logits(leaves: Any, cache: Any, ids: jax.Array, start: jax.Array) -> Any:
            model = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
            hidden, cache = model(ids, cache, start)
            return model.logits(hidden), cache

        self._next_token = jax.jit(next_token, donate_argnums=1)
        self._all_logits = jax.jit(all_logits, donate_argnums=1)

    def decode(self, prompt: np.ndarray, count: int) -> Iterator[int]:
        """The `count` tokens that follow `prompt`."""
        if count == 0:
            return
        with self._borrow_cache() as cache:
            for ids, start, size in _chunks(prompt):
                token, cache[:] = self._next_token(self._leaves, cache, ids, start, size)
            for position in range(len(prompt), len(prompt) + count):
                ready = token
                # The next step is started before this token is waited for, so that Python's time is hidden.
                if position + 1 < len(prompt) + count:
                    token, cache[:] = self._next_token(self._leaves, cache, token, _at(position), np.int32(1))
                if (value := np.asarray(ready).item()) < 0:
                    raise FloatingPointError(f"the model's logits are not finite at position {position}")
                yield value

    def logits(self, prompt: np.ndarray) -> jax.Array:
        parts = []
        with self._borrow_cache() as cache:
            for ids, start, size in _chunks(prompt):
                logits, cache[:] = self._all_logits(self._leaves, cache, ids, start)
                parts.append(np.asarray(logits)[0, :size])
        return jnp.asarray(np.concatenate(parts))

    @contextlib.contextmanager
    def _borrow_cache(self) -> Iterator[list[KVCache]]:
        """Caches are reused, because clearing a long one costs several tokens. One that met an error is dropped."""
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = self._new_cache()
        with contextlib.suppress(GeneratorExit):
            yield cache
        self._idle_caches[:] = [cache]


def _at(position: int) -> np.ndarray:
    return np.array([position], np.int32)


def _chunks(prompt: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.int32]]:
    """`(padded ids, start, size)`. Padding lands in slots that later tokens overwrite before any query sees them."""
    for start in range(0, len(prompt), _CHUNKS[-1]):
        ids = prompt[start : start + _CHUNKS[-1]]
        padded = next(size for size in _CHUNKS if size >= len(ids))
        yield np.pad(ids, (0, padded - len(ids)))[None], _at(start), np.int32(len(ids))
