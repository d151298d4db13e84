"""Draws the JSON results of `benchmarks.llama_cpp_peer`."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/llama_cpp.png"))
    args = parser.parse_args()
    rows = [row for file in args.results for row in json.loads(file.read_bytes())["rows"]]
    figure, places = Figure((9, 3), dpi=90, layout="constrained"), np.arange(len(rows))
    titles = {"prompt": "512-token prompt", "decode": "Decoding"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        ours = axes.barh(places - 0.2, [row[key] for row in rows], 0.4, label="jaxaccel")
        axes.barh(places + 0.2, [row[f"{key}, llama.cpp"] for row in rows], 0.4, label="llama.cpp", color="0.7")
        axes.bar_label(ours, [f" {row[f'{key} ratio']:.2f}x" for row in rows])
        axes.set(title=title, xlabel="tokens/s", yticks=places, yticklabels=[row["file"] for row in rows])
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.2 * axes.get_xlim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
