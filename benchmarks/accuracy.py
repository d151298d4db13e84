"""Mean KL divergence of a packed model's predictions from float32's, over the first 8 windows of 512 tokens."""

from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.cli import DEFAULT_MODEL

WINDOWS, WINDOW = 8, 512


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as the test set of WikiText-2")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", nargs="+", default=["int8", "int4", "q4_k"])
    args = parser.parse_args()
    rows, exact = [], None
    for weights in ["float32", *args.weights]:
        model = ja.text_generation(args.model, weights, WINDOW)
        ids = model.tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"]
        if len(ids) < WINDOWS * WINDOW:
            parser.error(f"{args.text} has {len(ids)} tokens, and {WINDOWS * WINDOW} are needed")
        windows = np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW))
        log_probs = np.stack([jax.nn.log_softmax(model.logits(window)) for window in windows])
        exact = log_probs if exact is None else exact
        chosen = np.take_along_axis(log_probs[:, :-1], windows[:, 1:, None], axis=-1)
        rows.append(
            {
                "weights": weights,
                "MB": model.report.bytes_after / 1e6,
                "KL": float(np.sum(np.exp(exact) * (exact - log_probs), axis=-1, dtype=np.float64).mean()),
                "perplexity": float(np.exp(-chosen.mean())),
            }
        )
    harness.report(f"Accuracy of {args.model}", rows, args.json)


if __name__ == "__main__":
    main()
