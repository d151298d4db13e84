"""Convolutional networks with random weights against plain `jit`: a call, and the time to accelerate."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import harness, vision


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(run()), time.perf_counter() - start


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=vision.RANDOM, default=list(vision.RANDOM))
    parser.add_argument("--weights", nargs="+", default=["auto"])
    args = parser.parse_args()
    images = jax.device_put(np.random.default_rng(0).uniform(0, 255, (1, 224, 224, 3)).astype(np.float32))
    rows = []
    for name in args.models:
        fn, params = vision.RANDOM[name](images)
        # A function of its own, so that nothing that it traces or compiles serves `accelerate`.
        plain = functools.partial(jax.jit(lambda *same, fn=fn: fn(*same)), params, images)
        _, compiling = timed(plain)
        for weights in args.weights:
            (fast, packed), seconds = timed(functools.partial(ja.accelerate, fn, params, images, weights=weights))
            times = harness.time_in_turn({"jit": plain, "ours": functools.partial(fast, packed, images)}, args.rounds)
            row = {"model": name, "weights": weights, "jit ms": 1e3 * times["jit"], "ms": 1e3 * times["ours"]}
            row |= {"speed-up": times["jit"] / times["ours"], "error": fast.report.output_error}
            row |= {"packed": fast.report.packed_share, "jit's first call, s": compiling, "accelerate, s": seconds}
            rows.append(row)
            print(row, file=sys.stderr, flush=True)
    harness.report("Convolutional networks", rows, args.json)


if __name__ == "__main__":
    main()
