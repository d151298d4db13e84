"""An install without the native kernels: the default and each format through XLA, against float32 under `jax.jit`.

Each figure is float32's time over ours, so one under 1 is slower. The library is hidden, and need not be removed.
"""

import functools
import time
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.kernels.cpu import library

WEIGHTS = ("auto", "int8_channel", "int8", "int4")
MATRICES = ((384, 384), (576, 1536), (3072, 768), (2048, 2048))
ROWS = (1, 16, 512)
IMAGES = ((56, 64), (14, 256))
"""The side and the channels of an image, for a 3x3 filter."""
LAYERS = 4
"""Each call goes through this many weights, so that a small product is not timed by the call from Python."""


def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def measure(operation, weight_shape: tuple[int, ...], input_shapes: dict[str, tuple[int, ...]], args) -> list[dict]:
    random = np.random.default_rng(0)
    clock = time.process_time if args.cpu_time else time.perf_counter

    def arrays(shape: tuple[int, ...]) -> list[jax.Array]:
        return [jnp.asarray(random.standard_normal(shape, np.float32)) for _ in range(LAYERS)]

    def layers(weights: list, inputs: list) -> list[jax.Array]:
        return list(map(operation, inputs, weights))

    def seconds(fn, *arguments) -> float:
        start = clock()
        jax.block_until_ready(fn(*arguments))
        return clock() - start

    floats = arrays(weight_shape)
    inputs = {name: arrays(shape) for name, shape in input_shapes.items()}
    example = next(iter(inputs.values()))
    models = {"float32": (jax.jit(layers), floats)}
    models |= {weights: ja.accelerate(layers, floats, example, weights=weights) for weights in WEIGHTS}
    rows = []
    for name, x in inputs.items():
        candidates = {key: functools.partial(seconds, *model, x) for key, model in models.items()}
        times = harness.medians_in_turn(candidates, args.rounds)
        row = {"weight": "x".join(map(str, weight_shape)), "input": name, "float32 ms": times["float32"] / LAYERS * 1e3}
        rows.append(row | {weights: round(times["float32"] / times[weights], 2) for weights in WEIGHTS})
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="count the time of all threads, for a busy machine")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "hidden")
    rows = []
    with mock.patch.object(library, "why_unavailable", lambda: "hidden"):
        for inputs, outputs in MATRICES:
            shapes = {f"{count} x {inputs}": (count, inputs) for count in ROWS}
            rows += measure(jnp.matmul, (inputs, outputs), shapes, args)
        for side, channels in IMAGES:
            shapes = {f"{side}x{side} image": (1, side, side, channels)}
            rows += measure(convolve, (3, 3, channels, channels), shapes, args)
    harness.report("Without the native kernels", rows, args.json)


if __name__ == "__main__":
    main()
