"""Running a decoder on token ids: prompts in chunks, then a token at a time, for a batch."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaccel.formats.sizes import ceil_div, next_power_of_two
from jaxaccel.models.decoder import Decoder
from jaxaccel.runtime.executor import Executor
from jaxaccel.runtime.mesh import SHARDED_SPEC, from_first_device
from jaxaccel.text.cache import LONGEST_CHUNK, Cache, CachePool
from jaxaccel.text.constraints import Constraints
from jaxaccel.text.passes import Passes, State
from jaxaccel.text.sampling import Sampling

# Prompts go through in chunks of these sizes, so that few programs serve every length.
_CHUNKS = (LONGEST_CHUNK, 64, 16)
_MAX_PADDING = 64
DEFAULT_BATCH = 8

Receiver = Callable[[int, float], bool]
"""Takes a prompt's next token and that one's log-probability, and says whether it wants more."""


@dataclasses.dataclass(frozen=True)
class TokenChoice:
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


class _Burst(NamedTuple):
    """Tokens and their log-probabilities, which may still be being computed. Only the first `steps` count."""

    tokens: jax.Array
    logprobs: jax.Array
    steps: int


class Engine:
    """Generates tokens. Calls may overlap.

    Args:
      model: the decoder.
      passes: its compiled passes.
      max_seq_len: the most tokens of one sequence.
      keeps_cache: without one, the whole sequence is read again for each token.
      executor: where it runs.
    """

    def __init__(self, model: Decoder, passes: Passes, max_seq_len: int, keeps_cache: bool, executor: Executor) -> None:
        self._passes = passes
        self._executor = executor
        self._rereading_length = model.config.rotary.rereading_length
        self._slots = slots = ceil_div(max_seq_len, _MAX_PADDING) * _MAX_PADDING + _MAX_PADDING
        empty_cache = executor.jit(model.empty_cache, static_argnums=(0, 1, 2), out_specs=SHARDED_SPEC)

        def new_layers(rows: int) -> Any:
            if not keeps_cache:
                return None
            layers = empty_cache(rows, slots, LONGEST_CHUNK)
            return layers if executor.group else jax.device_put(layers, executor.device)

        self._caches = CachePool(model.config, new_layers)
        self._adopt = executor.jit(
            _with_row, donate_argnums=(0,), in_specs={0: SHARDED_SPEC, 1: SHARDED_SPEC}, out_specs=SHARDED_SPEC
        )
        self._from_first = executor.jit(from_first_device)
        self.max_batch = executor.runtime.max_batch or DEFAULT_BATCH

    def decode(
        self, prompts: Sequence[np.ndarray], counts: Sequence[int], choice: TokenChoice, receivers: Sequence[Receiver]
    ) -> Generator[None, None, None]:
        """Hands over up to `counts` tokens for up to `max_batch` prompts, and yields after each step."""
        live = [row for row, count in enumerate(counts) if count]
        if not live:
            return
        rows = min(next_power_of_two(len(prompts)), self.max_batch)
        counts = [*counts, *[0] * (rows - len(prompts))]
        prompts = [*prompts, *[prompts[0][:1]] * (rows - len(prompts))]
        is_reread = any(self._is_reread(len(prompts[row]), len(prompts[row]) + counts[row] - 1) for row in live)
        with self._executor.profiled(), self._caches.borrow(rows) as cache:
            if cache.layers is None or choice.needs_host or is_reread:
                bursts = self._single_steps(prompts, cache, counts, choice)
            else:
                bursts = _one_ahead(self._bursts(prompts, live, cache, max(counts), choice))
            previous = None
            for step, (tokens, logprobs) in enumerate(_each_step(bursts, rows)):
                if bad := [row for row in live if not math.isfinite(logprobs[row])]:
                    other = ", or its generation settings forbid every token," if choice.constraints else ""
                    raise FloatingPointError(
                        f"the model's logits are not finite{other} at position {len(prompts[bad[0]]) + step}"
                    )
                if rows == 1 and previous is not None and not is_reread:
                    cache.append_generated(previous)
                previous = tokens[0]
                live = [row for row in live if receivers[row](tokens[row], logprobs[row]) and step + 1 < counts[row]]
                yield
                if not live:
                    return

    def logits(self, prompt: np.ndarray) -> jax.Array:
        """Returns the logits at every position of a prompt."""
        with self._executor.profiled(), self._caches.borrow(1) as cache:
            parts = [np.asarray(logits)[0, :size] for logits, size in self._read(prompt, cache, every=True)]
        return self._executor.result(np.concatenate(parts))

    def _is_reread(self, first_length: int, last_length: int) -> bool:
        """Returns whether a sequence is read again while it grows from one length to the other."""
        return self._rereading_length is not None and first_length < self._rereading_length <= last_length

    def _bursts(
        self, prompts: Sequence[np.ndarray], live: Sequence[int], cache: Cache, steps: int, choice: TokenChoice
    ) -> Iterator[_Burst]:
        """Takes several steps on the device for each call."""
        passes = self._passes
        kind = choice.sampling.steps
        numbers = choice.sampling.numbers
        draws = self._draws(choice.sampling, steps + passes.burst, len(prompts))
        logits = self._prefill(prompts, cache, live)
        tokens, logprobs, seen = passes.choose(kind, logits, choice.seen(prompts, logits.shape[2]), numbers, draws[0])
        yield _Burst(tokens, logprobs, 1)
        # A row that is finished goes on, so it must stay within the cache.
        starts = np.minimum(np.add.outer(np.arange(-1, len(draws)), list(map(len, prompts))), self._slots - 1)
        state = State(cache.layers, tokens, seen)
        for step in range(1, steps, passes.burst):
            burst = slice(step, step + passes.burst)
            count = min(passes.burst, steps - step)
            state, tokens, logprobs = passes.advance(
                kind, state, starts[burst].astype(np.int32), numbers, draws[burst], np.int32(count)
            )
            cache.layers = state.cache
            cache.mark_written(len(prompts[0]) + step + count - 1)
            yield _Burst(tokens, logprobs, count)

    def _single_steps(
        self, prompts: Sequence[np.ndarray], cache: Cache, counts: list[int], choice: TokenChoice
    ) -> Iterator[_Burst]:
        """Brings each token to the host before the next is chosen."""
        sampling = choice.sampling
        sequences = prompts
        tokens = None
        for step, draws in enumerate(self._draws(sampling, max(counts), len(prompts))):
            live = [row for row, count in enumerate(counts) if step < count]
            if cache.layers is None or step == 0:
                logits = self._prefill(sequences, cache, live)
            else:
                lengths = np.minimum([len(ids) for ids in sequences], self._slots).astype(np.int32)
                logits, cache.layers = self._passes.read(cache.layers, tokens, lengths - 1, lengths, None)
                cache.mark_written(int(lengths[0]))
                if again := [row for row in live if len(sequences[row]) == self._rereading_length]:
                    logits = self._prefill(sequences, cache, again, others=logits)
            bias = None
            if choice.constraints:
                rows = zip(sequences, counts, strict=True)
                bias = np.stack([choice.constraints.bias(ids, step, count) for ids, count in rows])
            seen = choice.seen(sequences, logits.shape[2])
            tokens, logprobs, _ = self._passes.choose(sampling.steps, logits, seen, sampling.numbers, draws, bias)
            yield _Burst(tokens, logprobs, 1)
            sequences = [np.append(*pair) for pair in zip(sequences, np.asarray(tokens), strict=True)]

    def _draws(self, sampling: Sampling, steps: int, rows: int) -> np.ndarray:
        """Returns `Sampling.draws`. Without a seed, the processes of a mesh first agree on one."""
        if sampling.seed is not None or "draw" not in sampling.steps or not self._executor.is_distributed:
            return sampling.draws(steps, rows)
        local_seed = np.random.default_rng().integers(1 << 32, size=4, dtype=np.uint32)
        return np.random.default_rng(np.asarray(self._from_first(local_seed))).random((steps, rows), np.float32)

    def _prefill(self, prompts: Sequence[np.ndarray], cache: Cache, rows: Sequence[int], others: Any = None) -> Any:
        """Reads the prompts of some rows, each alone so that it meets no padding of another's.

        Returns:
          `[len(prompts), 1, vocabulary]`: the last logits of those rows, and for the rest their row of `others`.
        """
        if len(prompts) == 1:
            return list(self._read(prompts[0], cache, every=False))[-1][0]
        found = []
        with self._caches.borrow(1) as single:
            for row in rows:
                found.append(np.asarray(self._prefill(prompts[row : row + 1], single, [0])))
                cache.layers = self._adopt(cache.layers, single.layers, np.int32(row))
        logits = np.repeat(found[0], len(prompts), axis=0) if others is None else np.array(others)
        logits[list(rows)] = np.concatenate(found)
        return self._executor.put(logits)

    def _read(self, prompt: np.ndarray, cache: Cache, every: bool) -> Iterator[tuple[jax.Array, int]]:
        """Yields each chunk's logits, of `every` position or of its last, and its number of tokens.

        Padding lands in slots that later tokens overwrite before any query sees them.
        """
        start = cache.reuse(prompt, most=0 if every else len(prompt) - 1)
        lengths = np.array([len(prompt)], np.int32)
        while left := len(prompt) - start:
            if cache.layers is None:
                size = max(next_power_of_two(left), _CHUNKS[-1])
            else:
                size = next((size for size in _CHUNKS if left > 0.75 * size), _CHUNKS[-1])
            chunk = prompt[start : start + size]
            ids = self._executor.put(np.pad(chunk, (0, size - len(chunk)))[None])
            last = None if every else np.int32(len(chunk) - 1)
            logits, cache.layers = self._passes.read(cache.layers, ids, np.array([start], np.int32), lengths, last)
            cache.extend(chunk.tolist())
            cache.mark_written(start + size)
            start += len(chunk)
            yield logits, len(chunk)


def _one_ahead(bursts: Iterator[_Burst]) -> Iterator[_Burst]:
    """After the first, starts each burst before the one before it is waited for, which hides Python's time."""
    yield next(bursts)
    for burst, _ in itertools.pairwise(itertools.chain(bursts, [None])):
        assert burst is not None
        yield burst


def _each_step(bursts: Iterator[_Burst], rows: int) -> Iterator[tuple[list[int], list[float]]]:
    for burst in bursts:
        tokens = np.asarray(burst.tokens).reshape(-1, rows)[: burst.steps]
        logprobs = np.asarray(burst.logprobs).reshape(-1, rows)[: burst.steps]
        yield from zip(tokens.tolist(), logprobs.tolist(), strict=True)


def _with_row(cache: Any, single: Any, row: jax.Array) -> Any:
    return jax.tree.map(lambda whole, one: jax.lax.dynamic_update_slice_in_dim(whole, one, row, 0), cache, single)
