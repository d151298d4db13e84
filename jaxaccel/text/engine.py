"""Running a decoder on token ids: the compiled steps and their cache."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.models.decoder import Decoder

# Prompts go through in chunks, the last padded to one of these sizes, so that few programs serve every length.
_CHUNKS = (16, 64, 256)


class Engine:
    """Greedy decoding of one sequence at a time. Calls may overlap, since each takes a cache of its own."""

    def __init__(self, model: Decoder, max_seq_len: int, *, kv_cache: bool) -> None:
        # A flat list is much quicker for `jit` to take apart at each token than a module.
        self._leaves, tree = jax.tree.flatten(model)
        self.max_seq_len, self._kv_cache = max_seq_len, kv_cache
        self._new_cache = functools.partial(model.empty_cache, 1, _padded_length(max(max_seq_len, _CHUNKS[-1])))
        self._idle_caches: list[list[KVCache]] = []

        def next_token(leaves: Any, cache: Any, ids: jax.Array, start: jax.Array, count: jax.Array) -> Any:
            model = jax.tree.unflatten(tree, leaves)
            hidden, cache = model(ids, cache, start)
            logits = model.logits(jax.lax.dynamic_slice_in_dim(hidden, count - 1, 1, axis=1))
            best = jnp.argmax(logits, axis=-1).astype(jnp.int32)
            return jnp.where(jnp.isfinite(logits[0, 0, best[0, 0]]), best, -1), cache

        def all_logits(leaves: Any, cache: Any, ids: jax.Array, start: jax.Array) -> Any:
            model = jax.tree.unflatten(tree, leaves)
            hidden, cache = model(ids, cache, start)
            return model.logits(hidden), cache

        self._next_token = jax.jit(next_token, donate_argnums=1)
        self._all_logits = jax.jit(all_logits, donate_argnums=1)

    def decode(self, prompt: np.ndarray, count: int) -> Iterator[int]:
        """The `count` tokens that follow `prompt`."""
        if count == 0:
            return
        if not self._kv_cache:
            for _ in range(count):
                token, _ = self._next_token(self._leaves, None, *_chunk(prompt, 0))
                prompt = np.append(prompt, np.int32(_checked(token, len(prompt))))
                yield int(prompt[-1])
            return
        with self._borrow_cache() as cache:
            for ids, start, size in _chunks(prompt):
                token, cache[:] = self._next_token(self._leaves, cache, ids, start, size)
            for position in range(len(prompt), len(prompt) + count):
                ready = token
                # The next step is started before this token is waited for, so that Python's time is hidden.
                if position + 1 < len(prompt) + count:
                    token, cache[:] = self._next_token(self._leaves, cache, token, _at(position), np.int32(1))
                yield _checked(ready, position)

    def logits(self, prompt: np.ndarray) -> jax.Array:
        if not self._kv_cache:
            return self._all_logits(self._leaves, None, *_chunk(prompt, 0)[:2])[0][0, : len(prompt)]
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


def _checked(token: jax.Array, position: int) -> int:
    if (value := int(np.asarray(token).item())) < 0:
        raise FloatingPointError(f"the model's logits are not finite at position {position}")
    return value


def _padded_length(length: int) -> int:
    return next((size for size in _CHUNKS if size >= length), -(-length // _CHUNKS[-1]) * _CHUNKS[-1])


def _chunk(ids: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray, np.int32]:
    """`(padded ids, start, size)`. Padding lands in slots that later tokens overwrite before any query sees them."""
    return np.pad(ids, (0, _padded_length(len(ids)) - len(ids)))[None], _at(start), np.int32(len(ids))


def _chunks(prompt: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.int32]]:
    return (_chunk(prompt[start : start + _CHUNKS[-1]], start) for start in range(0, len(prompt), _CHUNKS[-1]))
