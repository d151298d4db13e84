"""DistilBERT on the SST-2 sentences: right answers and time, beside the transformers pipeline, which needs PyTorch."""

import functools
from pathlib import Path

import transformers

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.cli import DEFAULT_CLASSIFIER


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("sentences", type=Path, help="after a header, lines of 0 or 1, a tab and a sentence")
    args = parser.parse_args()
    truths, texts = zip(
        *(line.split("\t") for line in args.sentences.read_text("utf-8-sig").splitlines()[1:]), strict=True
    )
    peer = transformers.pipeline("text-classification", DEFAULT_CLASSIFIER)
    texts = list(texts)

    def theirs(texts: list[str], size: int) -> list[str]:
        return [best["label"] for best in peer(texts, batch_size=size)]

    def ours(classify) -> list[str]:
        return [best.label for best, *_ in classify(texts)]

    trial = harness.time_in_turn({size: functools.partial(theirs, texts[:128], size) for size in (1, 4, 8, 16, 32)}, 1)
    size = min(trial, key=trial.get)
    runs = {f"transformers, batches of {size}": functools.partial(theirs, texts, size)}
    runs |= {
        name: functools.partial(ours, ja.text_classification(DEFAULT_CLASSIFIER, name)) for name in ("float32", "int8")
    }
    answers = {}
    seconds = harness.time_in_turn({name: lambda n=name: answers.update({n: runs[n]()}) for name in runs}, args.rounds)
    rows = [
        {
            "run": name,
            "right": sum(
                (label == "POSITIVE") == (truth == "1") for label, truth in zip(answers[name], truths, strict=True)
            ),
            "seconds": time,
            "speed-up": next(iter(seconds.values())) / time,
        }
        for name, time in seconds.items()
    ]
    harness.report(f"{len(texts)} sentences", rows, args.json)


if __name__ == "__main__":
    main()
