"""Running a decoder on token ids: prompts in chunks, then a token at a time, for a batch."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxaccel.runtime.config import Executor
from jaxaccel.text.passes import Pass
from jaxaccel.text.sampling import Sampling, choose

# Prompts go through in chunks of these sizes, so that few programs serve every length.
_CHUNKS = (256, 64, 16)
_MOST_PADDING = 64
DEFAULT_BATCH = 8

Receiver = Callable[[int, float], bool]
"""Takes a prompt's next token and that one's log-probability, and says whether it wants more."""


class Engine:
    """Calls may overlap, since each takes a cache of its own. Without `new_cache` there is none."""

    def __init__(
        self, run: Pass, new_cache: Callable[[int, int], Any] | None, max_seq_len: int, executor: Executor
    ) -> None:
        self._run, self._executor = run, executor
        self._slots = -(-max_seq_len // _MOST_PADDING) * _MOST_PADDING + _MOST_PADDING
        self._new_cache = new_cache and executor.jit(new_cache, static_argnums=(0, 1))
        self._idle_caches: dict[bool, tuple[int, Any]] = {}
        self._choose = executor.jit(choose, static_argnums=0)
        self._adopt = executor.jit(_with_row, donate_argnums=0)
        self.max_batch = executor.runtime.max_batch or DEFAULT_BATCH

    def decode(
        self, prompts: Sequence[np.ndarray], counts: Sequence[int], sampling: Sampling, receivers: Sequence[Receiver]
    ) -> Generator[None, None, None]:
        """Hands over up to `counts` tokens for up to `max_batch` prompts, and yields after each step."""
        live, steps = [row for row, count in enumerate(counts) if count], max(counts)
        if not live:
            return
        rows = min(1 << (len(prompts) - 1).bit_length(), self.max_batch)
        prompts = [*prompts, *[prompts[0][:1]] * (rows - len(prompts))]
        starts, draws = np.array(list(map(len, prompts)), np.int32), sampling.draws(steps, rows)
        with self._executor.profiled(), self._borrow_cache(rows) as cache:
            logits, seen = self._prefill(prompts, cache, live), None
            if "penalty" in sampling.steps:
                seen = np.stack([np.bincount(prompt, minlength=logits.shape[2]) > 0 for prompt in prompts])
            settings = sampling.steps, sampling.numbers
            for step in range(steps):
                tokens, logprobs, seen = self._choose(settings[0], logits, seen, settings[1], draws[step])
                # The next step is started before these tokens are waited for, so that Python's time is hidden.
                if step + 1 < steps and cache:
                    logits, cache[:] = self._run(cache, tokens, np.minimum(starts + step, self._slots - 1), None)
                tokens, logprobs = np.asarray(tokens)[:, 0].tolist(), np.asarray(logprobs)[:, 0].tolist()
                if bad := [row for row in live if not np.isfinite(logprobs[row])]:
                    raise FloatingPointError(f"the model's logits are not finite at position {starts[bad[0]] + step}")
                live = [row for row in live if receivers[row](tokens[row], logprobs[row]) and step + 1 < counts[row]]
                yield
                if not live:
                    return
                if not cache:
                    prompts = [np.append(*pair).astype(np.int32) for pair in zip(prompts, tokens, strict=True)]
                    logits = self._prefill(prompts, cache, live)

    def logits(self, prompt: np.ndarray) -> jax.Array:
        with self._executor.profiled(), self._borrow_cache(1) as cache:
            parts = [np.asarray(logits)[0, :size] for logits, size in self._read(prompt, cache, every=True)]
        return jax.device_put(np.concatenate(parts), self._executor.device)

    def _prefill(self, prompts: Sequence[np.ndarray], cache: list[Any], live: Sequence[int]) -> Any:
        """Each prompt's last logits. A prompt is read alone, so it meets no padding of another's."""
        if len(prompts) == 1:
            return list(self._read(prompts[0], cache, every=False))[-1][0]
        found = {}
        with self._borrow_cache(1) as own:
            for row in live:
                found[row] = np.asarray(self._prefill(prompts[row : row + 1], own, [0]))
                cache[:] = self._adopt(cache, own, np.int32(row))
        logits = np.concatenate([found.get(row, found[live[0]]) for row in range(len(prompts))])
        return jax.device_put(logits, self._executor.device)

    def _read(self, prompt: np.ndarray, cache: list[Any], every: bool) -> Iterator[tuple[jax.Array, int]]:
        """Padding lands in slots that later tokens overwrite before any query sees them."""
        start = 0
        while left := len(prompt) - start:
            if cache:
                size = next((size for size in _CHUNKS if left > 0.75 * size), _CHUNKS[-1])
            else:
                size = max(1 << (left - 1).bit_length(), _CHUNKS[-1])
            count = min(size, left)
            ids = jax.device_put(np.pad(prompt[start : start + count], (0, size - count))[None], self._executor.device)
            logits, new = self._run(
                cache or None, ids, np.array([start], np.int32), None if every else np.int32(count - 1)
            )
            cache[:], start = new or [], start + count
            yield logits, count

    @contextlib.contextmanager
    def _borrow_cache(self, rows: int) -> Iterator[list[Any]]:
        """Caches are reused, because clearing a long one costs several tokens. One that met an error is dropped."""
        had, cache = self._idle_caches.pop(rows > 1, (0, []))
        if had != rows and self._new_cache:
            cache = jax.device_put(self._new_cache(rows, self._slots), self._executor.device)
        with contextlib.suppress(GeneratorExit):
            yield cache
        self._idle_caches[rows > 1] = rows, cache


def _with_row(cache: Any, single: Any, row: jax.Array) -> Any:
    return jax.tree.map(lambda whole, one: jax.lax.dynamic_update_slice_in_dim(whole, one, row, 0), cache, single)
