"""Turning tokens into text as they arrive."""

import dataclasses
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Literal

FinishReason = Literal["end", "stop", "length"]
_BROKEN = "\N{REPLACEMENT CHARACTER}"


@dataclasses.dataclass(frozen=True)
class Generation:
    """The answer to one prompt.

    Attributes:
      text: the new text, up to any stop string.
      tokens: its ids, with those of a stop string and without an end token.
      logprobs: each token's log-probability under the model, before temperature, filters and penalty.
      finish_reason: `"end"` for an end token, `"stop"` for a stop string, or `"length"`.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason


class Writer:
    """One prompt's answer. `pieces` gains only whole characters that cannot be the start of a stop string.

    `ends` gives the reason for each token that ends it.
    """

    def __init__(
        self,
        prompt: list[int],
        decode: Callable[[list[int]], str],
        ends: Mapping[int, FinishReason],
        stops: Sequence[str],
    ) -> None:
        self._decode = decode
        self._ends = ends
        self._stops = stops
        # The prompt's last few tokens are context enough, if they begin with a whole character.
        tails = (prompt[-count:] for count in range(8, 12))
        self._context = next((ids for ids in tails if not decode(ids).startswith(_BROKEN)), prompt)
        self._shown = decode(self._context)
        self._held = ""
        self._pending: list[int] = []
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.pieces: list[str] = []
        self._reason: FinishReason = "length"
        self._cut = False

    def add(self, token: int, logprob: float) -> bool:
        """Returns whether the answer goes on."""
        if token in self._ends:
            self._reason = self._ends[token]
            return False
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self._pending.append(token)
        if (piece := self._new_text()) and not piece.endswith(_BROKEN):
            self._context = self._pending
            self._pending = []
            self._shown = self._decode(self._context)
            self._write(piece)
        elif any(stop in self._held + piece.rstrip(_BROKEN) for stop in self._stops):
            self._write(piece)
        return self._reason == "length"

    def finish(self) -> Generation:
        """Writes any text that was held back, and returns the whole answer."""
        if not self._cut:
            self._write(self._new_text(), last=True)
        return Generation("".join(self.pieces), self.tokens, self.logprobs, self._reason)

    def _new_text(self) -> str:
        # A token's text depends on those before it, for example in whether it keeps a leading space. So each is
        # decoded after a context that has been shown already, and the context's own text is cut off.
        text = self._decode(self._context + self._pending)
        # With byte tokens, half a character makes the decoder spoil the whole characters before it too.
        return text[len(self._shown) :] if text.startswith(self._shown) else self._decode(self._pending)

    def _write(self, piece: str, last: bool = False) -> None:
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._reason = "stop"
            self._cut = True
            end = min(found)
        else:
            opens = (at for at in range(len(text)) if not last and any(s.startswith(text[at:]) for s in self._stops))
            end = next(opens, len(text))
        if end:
            self.pieces.append(text[:end])
        self._held = text[end:]


class TextStream(Iterator[str]):
    """Yields pieces of new text, each of whole characters.

    Attributes:
      tokens: the ids that have been generated so far.
      result: the `Generation`, once the stream has run to its end.
    """

    def __init__(self, writer: Writer, steps: Generator[None, None, None]) -> None:
        self._writer = writer
        self._steps = steps
        self._given = 0
        self.tokens = writer.tokens
        self.result: Generation | None = None

    def __next__(self) -> str:
        while self._given == len(self._writer.pieces):
            if inspect.getgeneratorstate(self._steps) == inspect.GEN_CLOSED:
                raise StopIteration
            if next(self._steps, self) is self:
                self.result = self._writer.finish()
        self._given += 1
        return self._writer.pieces[self._given - 1]

    def close(self) -> None:
        """Stops generating, and frees the cache for the next call."""
        self._steps.close()
