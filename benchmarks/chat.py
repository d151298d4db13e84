"""The time to the first token of a chat's second turn, beside that of a first turn of about 1,500 tokens."""

import itertools
import time
from pathlib import Path

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.cli import DEFAULT_MODEL

FIRST_TURN = 1500
QUESTION = {"role": "user", "content": "Thank you. Now say that again in other words."}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("text", type=Path, help="the first turn is the start of this")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--answer", type=int, default=200, help="the tokens of the first answer")
    args = parser.parse_args()
    generate = ja.text_generation(args.model)
    start = generate.tokenizer(args.text.read_text("utf-8-sig")[: 10 * FIRST_TURN], verbose=False)["input_ids"]
    passage = generate.tokenizer.decode(start[:FIRST_TURN])
    numbers = itertools.count()
    chat: list[dict] = []

    def turn(tokens: int) -> float:
        """Adds the answer to the chat, and returns the seconds until its first piece."""
        began = time.perf_counter()
        stream = generate.stream(chat, tokens, end_tokens=())
        first = next(stream)
        seconds = time.perf_counter() - began
        chat.append({"role": "assistant", "content": first + "".join(stream)})
        return seconds

    def first_turn() -> float:
        chat[:] = [{"role": "user", "content": f"{next(numbers)}. Go on with this article.\n{passage}"}]
        return turn(args.answer)

    def second_turn() -> float:
        chat.append(QUESTION)
        return turn(8)

    seconds = harness.medians_in_turn({"first": first_turn, "second": second_turn}, args.rounds)
    fresh = ja.text_generation(args.model)
    row = {f"{name} ms": 1000 * own for name, own in seconds.items()} | {"sooner": seconds["first"] / seconds["second"]}
    row["same as fresh"] = generate(chat[:-1], 32, end_tokens=()) == fresh(chat[:-1], 32, end_tokens=())
    harness.report("Two turns of a chat", [row], args.json)


if __name__ == "__main__":
    main()
