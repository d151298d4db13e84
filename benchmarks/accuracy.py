"""Mean KL divergence of a packed model's predictions from float32's, over the first 8 windows of 512 tokens."""

from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import gguf_files, harness
from jaxaccel.cli import DEFAULT_MODEL

WINDOWS = 8
WINDOW = 512
KINDS = ("Q8_0", "Q4_K_M", "Q4_0")


def log_softmax(logits) -> np.ndarray:
    return np.asarray(jax.nn.log_softmax(np.asarray(logits)))


def with_llama_cpp(file: Path):
    import llama_cpp

    model = llama_cpp.Llama(str(file), n_ctx=WINDOW, logits_all=True, n_threads=harness.cores(), verbose=False)

    def logits(ids: np.ndarray) -> np.ndarray:
        model.reset()
        model.eval(ids.tolist())
        return model.scores[: len(ids)].copy()

    return logits


def scores(logits, windows: np.ndarray, exact: np.ndarray | None) -> tuple[np.ndarray, dict]:
    log_probs = np.stack([log_softmax(logits(window)) for window in windows])
    exact = log_probs if exact is None else exact
    chosen = np.take_along_axis(log_probs[:, :-1], windows[:, 1:, None], axis=-1)
    kl = np.mean([np.sum(np.exp(a) * (a - b), axis=-1).mean() for a, b in zip(exact, log_probs, strict=True)])
    return exact, {"KL": float(kl), "perplexity": float(np.exp(-chosen.mean()))}


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as the test set of WikiText-2")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", nargs="*", default=["int8", "int4", "q4_k"])
    parser.add_argument(
        "--gguf", type=Path, help="a folder for SmolLM2's GGUF files, to compare with llama.cpp on them"
    )
    args = parser.parse_args()
    reference = ja.text_generation(args.model, "float32", WINDOW)
    ids = reference.tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"]
    if len(ids) < WINDOWS * WINDOW:
        parser.error(f"{args.text} has {len(ids)} tokens, and {WINDOWS * WINDOW} are needed")
    windows = np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW))
    rows = []
    exact = None
    # float32 stands for F16 too, which holds all but the tiniest values of a bfloat16 checkpoint.
    models = {"float32": (args.model, "float32"), **{weights: (args.model, weights) for weights in args.weights}}
    models |= {kind: (gguf_files.cached(args.gguf, "smollm2", kind), "auto") for kind in KINDS if args.gguf}
    for name, (source, weights) in models.items():
        model = reference if name == "float32" else ja.text_generation(source, weights, WINDOW)
        exact, found = scores(model.logits, windows, exact)
        rows.append({"weights": name, "MB": model.report.bytes_after / 1e6, **found})
        if name in KINDS:
            rows[-1] |= {"file MB": source.stat().st_size / 1e6}
            rows[-1] |= {"llama.cpp KL": scores(with_llama_cpp(source), windows, exact)[1]["KL"]}
    harness.report(f"Accuracy of {args.model}", rows, args.json)


if __name__ == "__main__":
    main()
