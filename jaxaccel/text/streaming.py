"""Turning tokens into text as they arrive."""

from collections.abc import Callable, Iterable, Iterator


class TextStream(Iterator[str]):
    """Yields pieces of new text, each of whole characters.

    Attributes:
      tokens: the ids that have been generated so far.
    """

    def __init__(self, prompt: list[int], tokens: Iterable[int], decode: Callable[[list[int]], str]) -> None:
        self.tokens: list[int] = []
        self._pieces = _pieces(prompt, tokens, decode, self.tokens)

    def __next__(self) -> str:
        return next(self._pieces)


def _pieces(
    prompt: list[int], tokens: Iterable[int], decode: Callable[[list[int]], str], seen: list[int]
) -> Iterator[str]:
    # A token's text depends on those before it, for example in whether it keeps a leading space. So each is
    # decoded after a context that has been shown already, and the context's own text is cut off.
    context, shown = prompt, decode(prompt)
    pending: list[int] = []

    def new_text() -> str:
        text = decode(context + pending)
        # With byte tokens, half a character makes the decoder spoil the whole characters before it too.
        return text[len(shown) :] if text.startswith(shown) else decode(pending)

    for token in tokens:
        seen.append(token)
        pending.append(token)
        if (piece := new_text()) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            context, pending = pending, []
            shown = decode(context)
    if rest := new_text():
        yield rest
