"""Tokens per second of a real model, packed against float32 on plain XLA, and with a short and a long cache."""

import functools

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.cli import DEFAULT_MODEL

CANDIDATES = [("float32", "xla", 256), ("int8", None, 256), ("int8", None, 4096), ("int4", None, 256)]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    models = {
        (weights, implementation, slots): ja.text_generation(args.model, weights, slots, implementation=implementation)
        for weights, implementation, slots in CANDIDATES
    }
    prompt = list(range(1000, 1016))
    # Decoding is what the later tokens add to the time of the first.
    runs = {
        (key, count): functools.partial(model.tokens, prompt, count, ignore_eos=True)
        for key, model in models.items()
        for count in (1, 1 + args.tokens)
    }
    seconds = harness.time_in_turn(runs, args.rounds)
    rates = {key: args.tokens / (seconds[key, 1 + args.tokens] - seconds[key, 1]) for key in models}
    rows = [
        {
            "weights": key[0],
            "kernels": key[1] or "native",
            "max_seq_len": key[2],
            "tokens/s": rate,
            "GB/s": rate * models[key].report.bytes_after / 1e9,
            "speed-up": rate / rates[CANDIDATES[0]],
        }
        for key, rate in rates.items()
    ]
    harness.report(f"Decoding with {args.model}", rows, args.json)


if __name__ == "__main__":
    main()
