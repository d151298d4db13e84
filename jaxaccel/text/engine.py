"""Running a decoder on token ids: prompts in chunks, then a token at a time, for a batch."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxaccel.formats.sizes import ceil_div, power_of_two_above
from jaxaccel.runtime.config import Executor
from jaxaccel.runtime.mesh import DIVIDED, from_first_device
from jaxaccel.text.constraints import Constraints
from jaxaccel.text.passes import Passes, State
from jaxaccel.text.sampling import Sampling

# Prompts go through in chunks of these sizes, so that few programs serve every length.
_CHUNKS = (256, 64, 16)
_MOST_PADDING = 64
DEFAULT_BATCH = 8

Receiver = Callable[[int, float], bool]
"""Takes a prompt's next token and that one's log-probability, and says whether it wants more."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one call chooses its tokens. The penalty looks at the last `penalty_window` of them, or with 0 at all."""

    sampling: Sampling
    penalty_window: int
    constraints: Constraints

    def seen(self, sequences: Sequence[np.ndarray], vocabulary: int) -> np.ndarray | None:
        """Returns the `[rows, vocabulary]` mask of the tokens to penalize, or None if there is no penalty."""
        if "penalty" not in self.sampling.steps:
            return None
        return np.stack([np.bincount(ids[-self.penalty_window :], minlength=vocabulary) > 0 for ids in sequences])

    @property
    def needs_host(self) -> bool:
        """Whether each step depends on more than the device keeps."""
        return bool(self.constraints or (self.penalty_window and "penalty" in self.sampling.steps))


class Engine:
    """Calls may overlap, since each takes a cache of its own. Without `new_cache` there is none."""

    def __init__(
        self, passes: Passes, new_cache: Callable[[int, int], Any] | None, max_seq_len: int, executor: Executor
    ) -> None:
        self._passes, self._executor = passes, executor
        self._slots = ceil_div(max_seq_len, _MOST_PADDING) * _MOST_PADDING + _MOST_PADDING
        self._new_cache = new_cache and executor.jit(new_cache, static_argnums=(0, 1), out_specs=DIVIDED)
        self._idle_caches: dict[bool, tuple[int, Any]] = {}
        self._adopt = executor.jit(_with_row, donate_argnums=(0,), in_specs={0: DIVIDED, 1: DIVIDED}, out_specs=DIVIDED)
        self._from_first = executor.jit(from_first_device)
        self.max_batch = executor.runtime.max_batch or DEFAULT_BATCH

    def decode(
        self, prompts: Sequence[np.ndarray], counts: Sequence[int], choice: Choice, receivers: Sequence[Receiver]
    ) -> Generator[None, None, None]:
        """Hands over up to `counts` tokens for up to `max_batch` prompts, and yields after each step."""
        live = [row for row, count in enumerate(counts) if count]
        if not live:
            return
        rows, done = min(power_of_two_above(len(prompts)), self.max_batch), 0
        prompts = [*prompts, *[prompts[0][:1]] * (rows - len(prompts))]
        with self._executor.profiled(), self._borrow_cache(rows) as cache:
            if cache and not choice.needs_host:
                bursts = self._bursts(prompts, live, cache, max(counts), choice)
            else:
                bursts = self._single_steps(prompts, live, cache, [*counts, *[0] * (rows - len(counts))], choice)
            # After the first, each burst is started before the one before it is waited for, to hide Python's time.
            later: Iterator[Any] = (burst for burst, _ in itertools.pairwise(itertools.chain(bursts, [None])))
            for *arrays, count in itertools.chain([next(bursts)], later):
                for tokens, logprobs in zip(
                    *(np.reshape(np.asarray(x), (-1, rows))[:count].tolist() for x in arrays), strict=True
                ):
                    if bad := [row for row in live if not math.isfinite(logprobs[row])]:
                        other = ", or its generation settings forbid every token," if choice.constraints else ""
                        raise FloatingPointError(
                            f"the model's logits are not finite{other} at position {len(prompts[bad[0]]) + done}"
                        )
                    done += 1
                    live = [row for row in live if receivers[row](tokens[row], logprobs[row]) and done < counts[row]]
                    yield
                    if not live:
                        return

    def _bursts(
        self, prompts: Sequence[np.ndarray], live: Sequence[int], cache: list[Any], steps: int, choice: Choice
    ) -> Iterator[tuple[jax.Array, jax.Array, int]]:
        """Tokens and log-probabilities that may still be being computed, and how many steps of them count."""
        passes = self._passes
        kind = choice.sampling.steps
        numbers = choice.sampling.numbers
        draws = self._draws(choice.sampling, steps + passes.burst, len(prompts))
        logits = self._prefill(prompts, cache, live)
        tokens, logprobs, seen = passes.choose(kind, logits, choice.seen(prompts, logits.shape[2]), numbers, draws[0])
        yield tokens, logprobs, 1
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

    def _single_steps(
        self, prompts: Sequence[np.ndarray], live: Sequence[int], cache: list[Any], counts: list[int], choice: Choice
    ) -> Iterator[tuple[jax.Array, jax.Array, int]]:
        """As `_bursts`, but each token comes to the host before the next is chosen."""
        sampling = choice.sampling
        sequences = prompts
        tokens = None
        for step, draws in enumerate(self._draws(sampling, max(counts), len(prompts))):
            if cache and step:
                starts = np.minimum([len(ids) - 1 for ids in sequences], self._slots - 1).astype(np.int32)
                logits, cache[:] = self._passes.read(cache, tokens, starts, None)
            else:
                logits = self._prefill(sequences, cache, live)
            bias = None
            if choice.constraints:
                rows = zip(sequences, counts, strict=True)
                bias = np.stack([choice.constraints.bias(ids, step, count) for ids, count in rows])
            seen = choice.seen(sequences, logits.shape[2])
            tokens, logprobs, _ = self._passes.choose(sampling.steps, logits, seen, sampling.numbers, draws, bias)
            yield tokens, logprobs, 1
            sequences = [np.append(*pair) for pair in zip(sequences, np.asarray(tokens), strict=True)]

    def _draws(self, sampling: Sampling, steps: int, rows: int) -> np.ndarray:
        """Without a seed, each process of a mesh would draw other numbers, and so go on from other tokens."""
        if sampling.seed is not None or "draw" not in sampling.steps or not self._executor.is_distributed:
            return sampling.draws(steps, rows)
        own = np.random.default_rng().integers(1 << 32, size=4, dtype=np.uint32)
        return np.random.default_rng(np.asarray(self._from_first(own))).random((steps, rows), np.float32)

    def logits(self, prompt: np.ndarray) -> jax.Array:
        with self._executor.profiled(), self._borrow_cache(1) as cache:
            parts = [np.asarray(logits)[0, :size] for logits, size in self._read(prompt, cache, every=True)]
        return self._executor.result(np.concatenate(parts))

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
        return self._executor.put(logits)

    def _read(self, prompt: np.ndarray, cache: list[Any], every: bool) -> Iterator[tuple[jax.Array, int]]:
        """Padding lands in slots that later tokens overwrite before any query sees them."""
        start = 0
        while left := len(prompt) - start:
            if cache:
                size = next((size for size in _CHUNKS if left > 0.75 * size), _CHUNKS[-1])
            else:
                size = max(power_of_two_above(left), _CHUNKS[-1])
            count = min(size, left)
            ids = self._executor.put(np.pad(prompt[start : start + count], (0, size - count))[None])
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
            cache = self._new_cache(rows, self._slots)
            if not self._executor.group:
                cache = jax.device_put(cache, self._executor.device)
        with contextlib.suppress(GeneratorExit):
            yield cache
        self._idle_caches[rows > 1] = rows, cache


def _with_row(cache: Any, single: Any, row: jax.Array) -> Any:
    return jax.tree.map(lambda whole, one: jax.lax.dynamic_update_slice_in_dim(whole, one, row, 0), cache, single)
