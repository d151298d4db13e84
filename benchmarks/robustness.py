"""The share of its speed that decoding keeps with AVX2 forced, and with a core taken by another process."""

import subprocess
import sys
from pathlib import Path

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.kernels.cpu import library


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("files", type=Path, nargs="+", help="GGUF files")
    args = parser.parse_args()
    best = library.active_isa()
    rows = []

    def seconds(generate, isa: str, busy: bool) -> float:
        library.select_isa(isa)
        with subprocess.Popen([sys.executable, "-S", "-c", f"while {busy}: pass"]) as other:
            try:
                # Several rounds, since the first may still feel the case before.
                times = harness.time_in_turn({n: lambda n=n: generate.tokens([1000], n, True) for n in (1, 25)}, 5)
            finally:
                other.kill()
        return times[25] - times[1]

    for file in args.files:
        generate = ja.text_generation(file)
        cases = {"AVX2": ("avx2", False), "a core taken": (best, True), "free": (best, False)}
        found = harness.medians_in_turn(
            {name: lambda g=generate, c=c: seconds(g, *c) for name, c in cases.items()}, args.rounds
        )
        rows.append({"file": file.stem, **{name: found["free"] / found[name] for name in list(cases)[:2]}})
    harness.report("Share of decoding speed that is kept", rows, args.json)


if __name__ == "__main__":
    main()
