"""The same GGUF files in `text_generation` and in llama.cpp, in turn, on the same threads.

It needs `llama-cpp-python`, built for this machine: `pip install --no-binary llama-cpp-python llama-cpp-python`.
"""

import functools
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np

import jaxaccel as ja
from benchmarks import gguf_files, harness

FILES = ("smollm2-Q8_0", "smollm2-Q4_0", "1b-Q4_K_M", "1b-TQ2_0")
SLOTS = 2048
PROMPT = 512
FAR = 2000
BATCH = 8
IDS = np.random.default_rng(0).integers(1000, 40000, SLOTS).tolist()


class Peer:
    """Greedy decoding through llama.cpp's C interface, so that none of the binding's Python is timed."""

    def __init__(self, file: Path, flash: bool) -> None:
        threads = {"n_threads": harness.cores(), "n_threads_batch": harness.cores()}
        self.model = llama_cpp.Llama(str(file), n_ctx=SLOTS, flash_attn=flash, verbose=False, **threads)
        self.memory = llama_cpp.llama_get_memory(self.model.ctx)

    def feed(self, ids: list[int]) -> int:
        for first in range(0, len(ids), PROMPT):
            some = ids[first : first + PROMPT]
            tokens = (llama_cpp.llama_token * len(some))(*some)
            if llama_cpp.llama_decode(self.model.ctx, llama_cpp.llama_batch_get_one(tokens, len(some))):
                raise SystemExit("llama.cpp failed")
        logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax())

    def prompt(self, count: int) -> None:
        llama_cpp.llama_memory_clear(self.memory, False)
        self.feed(IDS[:count])

    def decode(self, context: int, count: int) -> float:
        """Seconds per token. The context is kept from one round to the next."""
        if llama_cpp.llama_memory_seq_pos_max(self.memory, 0) < context - 1:
            self.prompt(context)
        llama_cpp.llama_memory_seq_rm(self.memory, 0, context, -1)
        token = IDS[0]
        start = time.perf_counter()
        for _ in range(count):
            token = self.feed([token])
        return (time.perf_counter() - start) / count


def decode(generate, context: int, count: int) -> float:
    """Seconds per token after the first, turning them into text included."""
    stream = generate.stream(" the" * (context - 8) + " 1, 2, 3", count + 1)
    marks = [(time.perf_counter(), len(stream.tokens)) for _ in stream]
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def compare(file: Path, args) -> dict:
    ours = ja.text_generation(file, max_seq_len=SLOTS, activations=args.activations)
    peers = {flash: Peer(file, flash) for flash in (True, False)}
    row = {"file": file.stem}

    def add(name: str, seconds: dict) -> None:
        best = min(seconds[flash] for flash in peers)
        row.update({name: 1 / seconds["ours"], f"{name}, llama.cpp": 1 / best, f"{name} ratio": best / seconds["ours"]})

    runs = {flash: functools.partial(peer.prompt, PROMPT) for flash, peer in peers.items()}
    runs["ours"] = lambda: ours.tokens(harness.unseen(IDS[:PROMPT]), 1)
    seconds = harness.time_in_turn(runs, args.prompt_rounds)
    add("prompt", {name: time / PROMPT for name, time in seconds.items()})
    layers = sum(np.prod(w.shape) for w in ours.report.weights if w.path.startswith("layers/"))
    row["GMAC/s"] = row["prompt"] * layers / 1e9
    row["float activations"] = sum("float activations" in weight.note for weight in ours.report.weights)
    read = harness.memory_reader()
    for name, context in {"decode": 16, **({"far": FAR} if args.far else {})}.items():
        runs = {flash: functools.partial(peer.decode, context, args.tokens) for flash, peer in peers.items()}
        rounds = args.rounds if name == "decode" else args.prompt_rounds
        runs = {"ours": functools.partial(decode, ours, context, args.tokens), "byte": read, **runs}
        seconds = harness.medians_in_turn(runs, rounds)
        add(name, seconds)
        if name == "decode":
            row["read GB/s"] = 1e-9 / seconds["byte"]
            row["of bandwidth"] = ours.report.bytes_after * seconds["byte"] / seconds["ours"]
    prompts = [IDS[n : n + 16] for n in range(BATCH)]
    runs = {n: functools.partial(ours.tokens, prompts, n, ignore_eos=True) for n in (1, 1 + args.tokens)}
    seconds = harness.time_in_turn(runs, args.prompt_rounds)
    row["batch of 8"] = BATCH * args.tokens / (seconds[1 + args.tokens] - seconds[1]) / row["decode"]
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=7)
    parser.add_argument("folder", type=Path, help="where the GGUF files are made and kept (3.5 GB)")
    parser.add_argument("--files", nargs="+", default=FILES, choices=FILES)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--prompt-rounds", type=int, default=3)
    parser.add_argument("--activations", choices=["int8"], help="round every layer's input, as llama.cpp does")
    parser.add_argument("--far", action="store_true", help=f"also decode after {FAR} tokens")
    args = parser.parse_args()
    if args.far and FAR + args.tokens >= SLOTS:
        parser.error(f"with --far, --tokens must be under {SLOTS - FAR}")
    files = [gguf_files.cached(args.folder, *name.split("-")) for name in args.files]
    rows = [compare(file, args) for file in files]
    about = harness.machine()
    about |= {"llama-cpp-python": llama_cpp.__version__, "flags": llama_cpp.llama_print_system_info().decode()}
    harness.report("Tokens/s against llama.cpp", rows, args.json, about)


if __name__ == "__main__":
    main()
