"""What every kind of checkpoint offers."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxaccel.checkpoints.decoding import Decoding
from jaxaccel.models.config import Config, DecoderConfig
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.encoder import Encoder


class Checkpoint:
    """A stored model. No tensor is read until it is asked for."""

    path: Path
    """Its folder or file."""
    config: Config
    end_tokens: frozenset[int] = frozenset()
    decoding = Decoding()
    settled = False
    """Whether the formats were chosen by whoever wrote it, so that `"auto"` keeps them."""
    is_thread_safe = False
    """Whether `read` may be called from several threads at once."""
    files: Sequence[Path] = ()
    """If given, they hold all of the model, so what was measured on it stays true until one of them changes."""

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        """Returns the model's parameter at `path`, as NumPy or packed arrays that make it up along its outputs."""
        raise NotImplementedError

    def note(self, path: str) -> str:
        """Returns what the report should say about how the parameter at `path` was read."""
        return ""

    def tokenizer(self) -> Any:
        """Returns one of transformers', or None if there is none. It is read once."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._read_tokenizer()

    def _read_tokenizer(self) -> Any:
        raise NotImplementedError


def require(module: str) -> ModuleType:
    """Imports a module of the `text` extra, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"text models need {error.name}; in a clone of jaxaccel, run: pip install '.[text]'"
        ) from error


def abstract_model(config: Config) -> Decoder | Encoder:
    """Returns the model with only the shapes of its parameters."""
    return Decoder(config) if isinstance(config, DecoderConfig) else Encoder(config)


def first_token(checkpoint: Checkpoint) -> int | None:
    """Returns the id of the tokenizer's CLS or BOS token, if it has one."""
    try:
        tokenizer = checkpoint.tokenizer()
    except (ValueError, ImportError):  # The model still takes token ids, and says why when it is given a text.
        return None
    ids = () if tokenizer is None else (tokenizer.cls_token_id, tokenizer.bos_token_id)
    return next((id for id in ids if id is not None and id < checkpoint.config.vocabulary), None)


def as_end_tokens(name: str, ids: Any) -> frozenset[int]:
    """Returns the end tokens of a setting that holds an id, a list of them, or None."""
    listed = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(type(id) is int for id in listed):
        raise ValueError(f"{name} must be a token's id or a list of them, not {ids!r:.80}")
    return frozenset(listed)
