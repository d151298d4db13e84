"""A Llama decoder in users' own code, beside `text_generation` on the same checkpoint, with `int8` weights.

The user's loop makes one call for each token, and reads that token before the next call.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import harness, llama
from jaxaccel.cli import DEFAULT_MODEL

WRITTEN = {"plain JAX": llama.in_jax, "scanned": functools.partial(llama.in_jax, scanned=True), "NNX": llama.in_nnx}
PROMPT = 512
POSITION = 100
TOKENS = 32
IDS = np.arange(1000, 1000 + PROMPT, dtype=np.int32)[None]


class Loop:
    """A user's model with one cache."""

    def __init__(self, fast: Callable[..., Any], packed: Any, cache: Any) -> None:
        self._step = functools.partial(fast, packed)
        self._cache = cache

    def read(self, ids: np.ndarray, start: int) -> np.ndarray:
        logits, self._cache = self._step(self._cache, ids, start)
        return np.asarray(logits).argmax(axis=-1).astype(np.int32)[None]

    def prompt_seconds(self) -> float:
        return seconds(lambda: self.read(IDS, 0))

    def token_seconds(self) -> float:
        token = self.read(IDS[:, :POSITION], 0)
        began = time.perf_counter()
        for position in range(POSITION, POSITION + TOKENS):
            token = self.read(token, position)
        return (time.perf_counter() - began) / TOKENS


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - began


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--written", nargs="+", choices=WRITTEN, default=list(WRITTEN))
    parser.add_argument("--slots", nargs="+", type=int, default=[2048, 8192])
    parser.add_argument("--cache", default="float32", help="the dtype of the users' caches")
    args = parser.parse_args()
    ours = ja.text_generation(args.model, "int8", 2048)

    def generating(prompt: int, count: int) -> float:
        return seconds(lambda: ours.tokens(harness.unseen(IDS[0, :prompt].tolist()), count, ignore_eos=True))

    baseline = "text_generation", 2048
    runs = {
        (baseline, "prompt"): lambda: generating(PROMPT, 1),
        (baseline, "token"): lambda: (generating(POSITION, 1 + TOKENS) - generating(POSITION, 1)) / TOKENS,
    }
    for name in args.written:
        model = WRITTEN[name](args.model)
        example = model.empty_cache(args.slots[0], args.cache), IDS[:, :1], 0
        fast, packed = ja.accelerate(model.step, model.params, *example, weights="int8", donate_argnums=1)
        print(name, *fast.report.fusions, sep="\n  ", file=sys.stderr)
        for slots in args.slots:
            loop = Loop(fast, packed, model.empty_cache(slots, args.cache))
            runs |= {((name, slots), "prompt"): loop.prompt_seconds, ((name, slots), "token"): loop.token_seconds}
    times = harness.medians_in_turn(runs, args.rounds)
    rows = [
        {
            "model": key[0],
            "slots": key[1],
            "prompt, tokens/s": PROMPT / times[key, "prompt"],
            "prompt ratio": times[baseline, "prompt"] / times[key, "prompt"],
            "decoding, tokens/s": 1 / times[key, "token"],
            "decoding ratio": times[baseline, "token"] / times[key, "token"],
        }
        for key in dict.fromkeys(key for key, _ in times)
    ]
    harness.report(f"Users' decoders with {args.model}", rows, args.json)


if __name__ == "__main__":
    main()
