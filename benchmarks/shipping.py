"""How soon an exported ResNet-50 gives its first result in a new process, from the end of `import jaxaccel`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import harness, vision

FIRST_RESULT = """
import json, time, numpy as np, jaxaccel as ja
def now(): return time.perf_counter(), time.process_time()
start = now()
model = ja.load("model.safetensors")
loaded = now()
logits = np.asarray(model(np.load("images.npy")))
end = now()
expected = np.load("logits.npy")
assert np.linalg.norm(logits - expected) < 1e-3 * np.linalg.norm(expected)
print(json.dumps({"load s": loaded[0] - start[0], "first result s": end[0] - start[0], "CPU s": end[1] - start[1]}))
"""


def first_result(folder: Path, cache: str) -> dict[str, float]:
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", FIRST_RESULT]
    return json.loads(subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("--model", default="timm/resnet50.a1_in1k", help="one of timm's ResNets")
    options = parser.parse_args()

    apply, params = vision.resnet("NHWC", options.model)
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    example = jax.ShapeDtypeStruct(images.shape, images.dtype)
    fast, packed = ja.accelerate(apply, params, example, weights="int8_channel")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ja.export(folder / "model.safetensors", fast, packed, example)
        np.save(folder / "images.npy", images)
        np.save(folder / "logits.npy", fast(packed, images))
        megabytes = (folder / "model.safetensors").stat().st_size / 1e6
        runs: dict[str, list[dict[str, float]]] = {"cold": [], "warm": []}
        for number in range(options.rounds):
            for times in runs.values():
                times.append(first_result(folder, f"cache{number}"))
    rows = [
        {"compilation cache": cache, "file MB": megabytes}
        | {key: statistics.median(run[key] for run in times) for key in times[0]}
        for cache, times in runs.items()
    ]
    harness.report(f"An exported {options.model} in a new process", rows, options.json)


if __name__ == "__main__":
    main()
