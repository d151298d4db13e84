"""Running a decoder on token ids: prompts in chunks, then a token at a time, for a batch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxaccel.formats.sizes import ceil_div, power_of_two_above
from jaxaccel.runtime.config import Executor
from jaxaccel.text.passes import Passes, State
from jaxaccel.text.sampling import Sampling

# Prompts go through in chunks of these sizes, so that few programs serve every length.
_CHUNKS = (256, 64, 16)
_MOST_PADDING = 64
DEFAULT_BATCH = 8

Receiver = Callable[[int, float], bool]
"""Takes a prompt's next token and that one's log-probability, and says whether it wants more."""


class Engine:
    """Calls may overlap, since each takes a cache of its own. Without `new_cache` there is none."""

    def __init__(
        self, passes: Passes, new_cache: Callable[[int, int], Any] | None, max_seq_len: int, executor: Executor
    ) -> None:
        self._passes, self._executor = passes, executor
        self._slots = ceil_div(max_seq_len, _MOST_PADDING) * _MOST_PADDING + _MOST_PADDING
        self._new_cache = new_cache and executor.jit(new_cache, static_argnums=(0, 1))
        self._idle_caches: dict[bool, tuple[int, Any]] = {}
        self._adopt = executor.jit(_with_row, donate_argnums=0)
        self.max_batch = executor.runtime.max_batch or DEFAULT_BATCH

    def decode(
        self, prompts: Sequence[np.ndarray], counts: Sequence[int], sampling: Sampling, receivers: Sequence[Receiver]
    ) -> Generator[None, None, None]:
        """Hands over up to `counts` tokens for up to `max_batch` prompts, and yields after each step."""
        live, steps = [row for row, count in enumerate(counts) if count], max(counts)
        if not live:
            return
        rows, done = min(power_of_two_above(len(prompts)), self.max_batch), 0
        prompts = [*prompts, *[prompts[0][:1]] * (rows - len(prompts))]
        with self._executor.profiled(), self._borrow_cache(rows) as cache:
            bursts = self._bursts(prompts, live, cache, steps, sampling)
            # After the first, each burst is started before the one before it is waited for, to hide Python's time.
            later: Iterator[Any] = (burst for burst, _ in itertools.pairwise(itertools.chain(bursts, [None])))
            for *arrays, count in itertools.chain([next(bursts)], later):
                for tokens, logprobs in zip(
                    *(np.reshape(np.asarray(x), (-1, rows))[:count].tolist() for x in arrays), strict=True
                ):
                    if bad := [row for row in live if not math.isfinite(logprobs[row])]:
                        raise FloatingPointError(
                            f"the model's logits are not finite at position {len(prompts[bad[0]]) + done}"
                        )
                    done += 1
                    live = [row for row in live if receivers[row](tokens[row], logprobs[row]) and done < counts[row]]
                    yield
                    if not live:
                        return

    def _bursts(
        self, prompts: Sequence[np.ndarray], live: Sequence[int], cache: list[Any], steps: int, sampling: Sampling
    ) -> Iterator[tuple[jax.Array, jax.Array, int]]:
        """Tokens and log-probabilities that may still be being computed, and how many steps of them count."""
        passes, logits, seen = self._passes, self._prefill(prompts, cache, live), None
        kind, numbers, draws = sampling.steps, sampling.numbers, sampling.draws(steps + passes.burst, len(prompts))
        if "penalty" in kind:
            seen = np.stack([np.bincount(prompt, minlength=logits.shape[2]) > 0 for prompt in prompts])
        tokens, logprobs, seen = passes.choose(kind, logits, seen, numbers, draws[0])
        yield tokens, logprobs, 1
        if not cache:
            for step in range(1, steps):
                prompts = [np.append(*pair) for pair in zip(prompts, np.asarray(tokens), strict=True)]
                logits = self._prefill(prompts, cache, live)
                tokens, logprobs, seen = passes.choose(kind, logits, seen, numbers, draws[step])
                yield tokens, logprobs, 1
            return
        # A row that is finished goes on, so it must stay within the cache.
        starts = np.minimum(np.add.outer(np.arange(-1, len(draws)), list(map(len, prompts))), self._slots - 1)
        state = State(cache, tokens, seen)
        for step in range(1, steps, passes.burst):
            own, count = slice(step, step + passes.burst), min(passes.burst, steps - step)
            state, tokens, logprobs = passes.advance(
                kind, state, starts[own].astype(np.int32), numbers, draws[own], np.int32(count)
            )
            cache[:] = state.cache
            yield tokens, logprobs, count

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
                size = max(power_of_two_above(left), _CHUNKS[-1])
            count = min(size, left)
            ids = jax.device_put(np.pad(prompt[start : start + count], (0, size - count))[None], self._executor.device)
            logits, new = self._passes.read(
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
