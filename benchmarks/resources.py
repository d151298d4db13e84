"""On Linux: loading a GGUF file, streaming its layers, leaks, start-up and prefetching."""

import multiprocessing
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.cli import DEFAULT_CLASSIFIER, DEFAULT_MODEL

PROMPT = list(range(1000, 1016))


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def load(file: Path, placement: str) -> dict:
    start = time.perf_counter()
    before = megabytes("VmRSS")
    generate = ja.text_generation(file, max_seq_len=256, runtime=ja.Runtime(placement=placement))
    row = {
        "case": f"layers on {placement}",
        "seconds": time.perf_counter() - start,
        "file MB": file.stat().st_size / 1e6,
    }
    row |= {
        "MB before": before,
        "peak MB, loaded": megabytes("VmHWM"),
        "tokens": generate.tokens(PROMPT, 4, ignore_eos=True),
    }
    seconds = harness.time_in_turn({"run": lambda: generate.tokens(PROMPT, 8, ignore_eos=True)}, 1)["run"]
    return row | {"peak MB, run": megabytes("VmHWM"), "tokens/s": 8 / seconds}


def leak() -> dict:
    generate = ja.text_generation(DEFAULT_MODEL)
    classify = ja.text_classification(DEFAULT_CLASSIFIER)
    sizes = []
    for call in range(1100):
        generate("word " * (call % 7) + str(call), 2), classify("word " * (call % 20) + str(call))
        sizes.append(megabytes("VmRSS"))
    return {"case": "1,000 calls of each pipeline", "growth MB": max(sizes[-100:]) - max(sizes[:100])}


def first_token(*options: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxaccel", "generate", "Hello", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise SystemExit("jaxaccel generate failed")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def prefetching() -> dict:
    def batches():
        for _ in range(20):
            time.sleep(0.02)
            yield np.ones(1 << 18, np.float32)

    def consume(source) -> None:
        for _ in source:
            time.sleep(0.02)

    seconds = harness.time_in_turn(
        {"serial": lambda: consume(batches()), "ours": lambda: consume(ja.prefetch(batches()))}, 3
    )
    return {"case": "prefetch", "of serial": seconds["ours"] / seconds["serial"]}


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("file", type=Path, help="a GGUF file")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        rows = [*(fresh.apply(load, (args.file, placement)) for placement in ("device", "disk")), fresh.apply(leak)]
    for name, options in {
        "the default model": (),
        "the file": ("--model", str(args.file), "--max-new-tokens", "9"),
    }.items():
        seconds = harness.medians_in_turn({name: lambda own=options: first_token(*own)}, 3)[name]
        rows.append({"case": f"first token of {name}", "seconds": seconds})
    harness.report("Resources", [*rows, prefetching()], args.json)


if __name__ == "__main__":
    main()
