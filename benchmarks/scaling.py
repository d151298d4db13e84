"""What `accelerate` itself costs: time and memory at 1B parameters, and time from 100 to 1,000 layers."""

import functools
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from benchmarks import harness
from benchmarks.accelerate import Transformer


def resident(field: str) -> int:
    """Bytes of this process, now ("VmRSS") or at its peak ("VmHWM"). Linux only."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def large_model(weights: str, scanned: bool) -> dict[str, Any]:
    model = Transformer(scanned, width=2048, layers=18)
    ids = jnp.zeros((1, 8), jnp.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)
    draw = jax.jit(lambda key, shape: jax.random.uniform(key, shape, minval=-0.03, maxval=0.03), static_argnums=1)
    leaves, tree = jax.tree.flatten(shapes)
    params = jax.tree.unflatten(
        tree, [draw(jax.random.key(i), x.shape).block_until_ready() for i, x in enumerate(leaves)]
    )
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    start = time.perf_counter()
    report = ja.accelerate(model.apply, params, ids, weights=weights)[0].report
    return {
        "case": f"{report.bytes_before / 4e9:.2f}B parameters, {'scanned' if scanned else 'unrolled'}, {weights}",
        "seconds": time.perf_counter() - start,
        "float GB": report.bytes_before / 1e9,
        "packed GB": report.bytes_after / 1e9,
        "peak GB over both": (resident("VmHWM") - report.bytes_before - report.bytes_after) / 1e9,
    }


def plan(layers: int) -> str | None:
    def mlp(params: Any, x: jax.Array) -> jax.Array:
        for layer in params:
            x = x + jnp.tanh(x @ layer["w"] + layer["b"])
        return x

    vector = jax.ShapeDtypeStruct((256,), jnp.float32)
    params = [{"w": jax.ShapeDtypeStruct((256, 256), jnp.float32), "b": vector} for _ in range(layers)]
    return ja.inference_pipeline(rules={"1*/w": "int4"})(ja.trace_graph(mlp, params, vector)).fingerprint


def deep_model(layers: int) -> float:
    """Returns the seconds of a whole `accelerate`, for a narrow transformer whose compilation is most of them."""
    model = Transformer(False, width=128, layers=layers)
    ids = jnp.zeros((1, 8), jnp.int32)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)
    params = jax.tree.map(lambda x: jnp.asarray(random.uniform(-0.03, 0.03, x.shape).astype(np.float32)), shapes)
    start = time.perf_counter()
    ja.accelerate(model.apply, params, ids, weights="int8")
    return time.perf_counter() - start


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--scanned", action="store_true")
    parser.add_argument("--depths", nargs="+", type=int, default=[100], help="of the narrow transformers")
    args = parser.parse_args()
    rows = [large_model(args.weights, args.scanned)]
    seconds = harness.time_in_turn(
        {layers: functools.partial(plan, layers) for layers in (100, 300, 1000)}, args.rounds
    )
    rows += [{"case": f"plan {n} layers", "seconds": s, "ms per layer": s / n * 1e3} for n, s in seconds.items()]
    whole = {layers: deep_model(layers) for layers in args.depths}
    rows += [{"case": f"accelerate {n} layers", "seconds": s, "ms per layer": s / n * 1e3} for n, s in whole.items()]
    harness.report("The cost of accelerate", rows, args.json)


if __name__ == "__main__":
    main()
