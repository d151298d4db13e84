"""Checks that both pipelines make on their text."""

import functools
import threading
from typing import Any

from jaxaccel.checkpoints.source import Checkpoint


def valid_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
    return text


class Tokenizing:
    """A pipeline whose tokenizer is loaded when text is first given. Encoding changes it, so it has a lock."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._encoding = checkpoint, threading.RLock()

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        with self._encoding:
            if (found := self._checkpoint.tokenizer()) is None:
                raise ValueError("this model has no tokenizer, so it takes token ids only")
        return found
