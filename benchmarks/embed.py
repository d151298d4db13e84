"""all-MiniLM-L6-v2 beside sentence-transformers, which needs PyTorch: the time, and the cosine between the vectors."""

import functools
from pathlib import Path

import sentence_transformers

import jaxaccel as ja
from benchmarks import harness

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def compare(name: str, texts: list[str], peer, ours: dict, rounds: int) -> list[dict]:
    sizes = {size: functools.partial(peer.encode, texts, batch_size=size) for size in (8, 32)}
    runs = sizes | {weights: functools.partial(embed, texts, truncate=True) for weights, embed in ours.items()}
    seconds = harness.time_in_turn(runs, rounds)
    best = min(seconds[size] for size in sizes)
    expected = sizes[32]()
    return [
        {
            "texts": f"{len(texts)} {name}",
            "weights": weights,
            "least cosine": float((runs[weights]() * expected).sum(axis=1).min()),
            "seconds": seconds[weights],
            "sentence-transformers": best,
            "speed-up": best / seconds[weights],
        }
        for weights in ours
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("sentences", type=Path, help="after a header, lines of a label, a tab and a sentence")
    parser.add_argument("passages", type=Path, help="a text with a paragraph on each line")
    parser.add_argument("--weights", nargs="+", default=["int8"])
    args = parser.parse_args()
    sentences = [line.split("\t")[1] for line in args.sentences.read_text("utf-8-sig").splitlines()[1:]]
    passages = [line for line in args.passages.read_text("utf-8-sig").splitlines() if len(line) > 200][:128]
    peer = sentence_transformers.SentenceTransformer(MODEL, device="cpu")
    ours = {weights: ja.text_embedding(MODEL, weights) for weights in args.weights}
    rows = compare("sentences", sentences, peer, ours, args.rounds)
    harness.report("Embeddings", rows + compare("passages", passages, peer, ours, args.rounds), args.json)


if __name__ == "__main__":
    main()
