"""Draws the README's picture, from the JSON of `benchmarks.llama_cpp_peer`, `encoders` and `embed`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

Bar = tuple[str, str, float]
"""The title of a panel, a label, and our speed over the peer's."""
MODELS = {
    "vit": "ViT-base",
    "bert128": "BERT-base",
    "minilm": "MiniLM",
    "whisper": "Whisper-tiny",
    "resnet50_nhwc": "ResNet-50",
}
PANELS = PROMPT, DECODING, ENCODERS, EMBEDDINGS = (
    "Prompts, against llama.cpp",
    "Decoding, against llama.cpp",
    "Unmodified JAX models at a batch of 1, against\nthe faster int8 of OpenVINO and ONNX Runtime",
    "Embeddings, against\nsentence-transformers in float32",
)


def bars(row: dict) -> Iterator[Bar]:
    if "file" in row:
        label = row["file"].replace("smollm2-", "135M ").replace("1b-", "1B ")
        yield PROMPT, label, row["prompt ratio"]
        yield DECODING, label, row["decode ratio"]
    elif row.get("model") in MODELS and row["run"] == "int8_channel" and row["batch"] == 1:
        yield ENCODERS, MODELS[row["model"]], row["against the faster peer"]
    elif row.get("weights") == "int8":
        yield EMBEDDINGS, row["texts"], row["speed-up"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/speed.png"))
    args = parser.parse_args()
    found = [bar for file in args.results for row in json.loads(file.read_bytes())["rows"] for bar in bars(row)]
    figure = Figure((9, 4), dpi=90, layout="constrained")
    for axes, title in zip(figure.subplots(2, 2, sharex=True).ravel(), PANELS, strict=True):
        ratios = {label: ratio for panel, label, ratio in found if panel == title}
        drawn = axes.barh(list(ratios), list(ratios.values()), 0.7, color="#0072b2")
        axes.bar_label(drawn, fmt="%.2fx", padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="0.3", linewidth=1, linestyle="--")
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xlim=(0, 1.15 * max(ratio for _, _, ratio in found)), ylim=(4.5, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("jaxaccel's speed over the peer's, on the same 2 CPU cores", fontsize=10)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
