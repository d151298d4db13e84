"""What calibration gains and costs: on a language model, on pretrained encoders, and by depth.

With `--gguf`, the language model is also fitted to the size of llama.cpp's Q4_K_M, and compared with that file. That
needs `llama-cpp-python`.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from benchmarks import accuracy, encoders, gguf_files, harness
from benchmarks.accuracy import WINDOW, WINDOWS
from jaxaccel.checkpoints import corpus
from jaxaccel.checkpoints.fitting import DEFAULT_TOKENS
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.checkpoints.source import abstract_model
from jaxaccel.cli import DEFAULT_MODEL
from jaxaccel.formats import trees
from jaxaccel.models.stepwise import run_stepwise
from jaxaccel.pipeline.report import output_error

GGUF_NAMES = {
    "qkv": ("attn_q", "attn_k", "attn_v"),
    "out": ("attn_output",),
    "up": ("ffn_gate", "ffn_up"),
    "down": ("ffn_down",),
}
DECODED_TOKENS = 64
TESTED_INPUTS = 16


def read(path: Path) -> str:
    return path.read_text("utf-8-sig")


def timed(make):
    start = time.perf_counter()
    return make(), time.perf_counter() - start


def importance(text: str) -> dict[str, np.ndarray]:
    """Returns llama.cpp's importance matrix, the mean square of each input, over the windows that we calibrate on."""
    checkpoint = open_checkpoint(DEFAULT_MODEL)
    fit, held_out = corpus.examples(checkpoint, [text], DEFAULT_TOKENS)
    model = abstract_model(checkpoint.config)
    shapes = trees.arrays_by_path(model)
    found = {}

    def value_of(path: str) -> np.ndarray:
        return np.concatenate(checkpoint.read(path, shapes[path].shape)).astype(np.float32)

    def observe(_, inputs) -> None:
        for path, x in inputs.items():
            if path.startswith("layers/") and path.endswith("/kernel"):
                _, number, module, _ = path.split("/")
                for name in (f"blk.{number}.{name}.weight" for name in GGUF_NAMES[module]):
                    found[name] = found.get(name, 0) + np.square(x).mean(axis=(0, 1)) * len(x) / len(windows)

    windows = np.concatenate([example.args[0] for example in fit + held_out])
    for some in np.array_split(windows, len(windows) // 8):
        run_stepwise(model, some, value_of, "float16", observe)
    return found


def language(args: argparse.Namespace) -> list[dict]:
    text = read(args.calibration)
    reference = ja.text_generation(DEFAULT_MODEL, "float32", WINDOW)
    tests = {}
    for name, path in {"KL": args.test, "other KL": args.other}.items():
        ids = reference.tokenizer(read(path), verbose=False)["input_ids"]
        windows = np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW))
        tests[name] = windows, accuracy.scores(reference.logits, windows, None)[0]

    def divergences(logits) -> dict[str, float]:
        return {name: accuracy.scores(logits, *test)[1]["KL"] for name, test in tests.items()}

    rows = {}
    settings = {"int4": {"weights": "int4"}, "int4, calibrated": {"weights": "int4", "calibration": [text]}}
    if args.gguf:
        files = {
            "llama.cpp's Q4_K_M": gguf_files.cached(args.gguf, "smollm2", "Q4_K_M"),
            "with an importance matrix": gguf_files.cached(args.gguf, "smollm2", "Q4_K_M", lambda: importance(text)),
        }
        for name, file in files.items():
            rows[name] = {"MB": file.stat().st_size / 1e6, **divergences(accuracy.with_llama_cpp(file))}
            print(name, rows[name], flush=True)
        size = min(file.stat().st_size for file in files.values())
        settings["max_bytes"] = {"max_bytes": size}
        settings["max_bytes, calibrated"] = {"max_bytes": size, "calibration": [text]}
    models = {}
    for name, own in settings.items():
        models[name], seconds = timed(functools.partial(ja.text_generation, DEFAULT_MODEL, max_seq_len=1024, **own))
        rows[name] = {"MB": models[name].report.bytes_after / 1e6, **divergences(models[name].logits), "s": seconds}
        print(name, rows[name], flush=True)

    def continued(model, ids, count: int) -> list[int]:
        return model.tokens(harness.unseen(ids), count, ignore_eos=True)

    prompt = tests["KL"][0][0]
    for column, (ids, count) in {"prompt": (prompt, 1), "decoding": (prompt[:8], DECODED_TOKENS)}.items():
        runs = {name: functools.partial(continued, model, ids, count) for name, model in models.items()}
        seconds = harness.time_in_turn(runs, args.rounds)
        for name in models:
            rows[name][f"{column} speed"] = seconds["int4"] / seconds[name]
    return [{"weights": name, **row} for name, row in rows.items()]


def pretrained_encoders(args: argparse.Namespace) -> list[dict]:
    rows = []
    for name in args.models:
        case = encoders.CASES[name]
        fn, params = case.write(case.name)
        # The first crops are tested on, and the later ones calibrated on. Passages come from two files.
        unseen = case.make_inputs(case.name, read(args.test), TESTED_INPUTS)
        inputs = case.make_inputs(case.name, read(args.calibration), TESTED_INPUTS + args.inputs)
        data = [tuple(x[at : at + 2] for x in inputs) for at in range(TESTED_INPUTS, len(inputs[0]), 2)]
        expected = jax.jit(fn)(params, *unseen)
        row = {"model": name}
        for kind, calibration in {"plain": None, "calibrated": data}.items():
            make = functools.partial(ja.accelerate, fn, params, *data[0], weights="int4", calibration=calibration)
            (fast, packed), row[f"{kind} s"] = timed(make)
            row[f"{kind} error"] = output_error(fast(packed, *unseen), expected)
        rows.append(row | {"ratio": row["calibrated error"] / row["plain error"], "reported": fast.report.output_error})
        print(rows[-1], flush=True)
    return rows


def at_depth(layers: int, width: int = 1024, outputs: int = 128) -> dict:
    """Runs in a new process. The layers are narrow, so that their statistics are much larger than their weights."""
    random = np.random.default_rng(0)
    mixing = random.standard_normal((width, width), np.float32) / np.arange(1, width + 1, dtype=np.float32)[:, None]
    data = [(random.standard_normal((512, width), np.float32) @ mixing,) for _ in range(8)]
    params = jnp.asarray(random.standard_normal((layers, width, outputs), np.float32) / width**0.5)

    def fn(params, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tile(jnp.tanh(x @ w), width // outputs) / 4, None), x, params)[0]

    _, seconds = timed(lambda: ja.accelerate(fn, params, *data[0], weights="int4", calibration=data))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"layers": layers, "s": seconds, "peak MB": peak / 1e6, "float weights, MB": params.nbytes / 1e6}


def depth(args: argparse.Namespace) -> list[dict]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return list(pool.map(at_depth, args.layers))


def main() -> None:
    parser = harness.parser(__doc__)
    commands = parser.add_subparsers(required=True)
    runs = {"language": language, "encoders": pretrained_encoders, "depth": depth}
    parsers = {name: commands.add_parser(name) for name in runs}
    for name, run in runs.items():
        parsers[name].set_defaults(run=run)
    for name in ("language", "encoders"):
        parsers[name].add_argument("calibration", type=Path, help="a UTF-8 file, such as WikiText-2's validation set")
        parsers[name].add_argument("test", type=Path, help="another of the same kind")
    parsers["language"].add_argument("other", type=Path, help="a text of another kind")
    parsers["language"].add_argument("--gguf", type=Path, help="a folder for llama.cpp's files")
    parsers["encoders"].add_argument("--models", nargs="+", default=["bert128", "vit"], choices=encoders.CASES)
    parsers["encoders"].add_argument("--inputs", type=int, default=64, help="passages or crops to calibrate on")
    parsers["depth"].add_argument("--layers", type=int, nargs="+", default=[8, 32, 128])
    args = parser.parse_args()
    harness.report("Calibration", args.run(args), args.json)


if __name__ == "__main__":
    main()
