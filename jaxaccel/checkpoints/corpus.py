"""Calibration texts as the token ids that a model runs on."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from jaxaccel.calibration.examples import Example, hold_out, name_of
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.sizes import ceil_div, next_power_of_two
from jaxaccel.models.config import Config, DecoderConfig

T = TypeVar("T")

WINDOW = 512
"""The tokens of one run: a window of a decoder's text, or a batch of a classifier's texts."""
_CHARACTERS_PER_TOKEN = 16
"""More than any tokenizer takes on average."""
_RANDOM_SHAPE = 4, 128


def examples(checkpoint: Checkpoint, texts: Sequence[Any], max_tokens: int) -> tuple[list[Example], list[Example]]:
    """Returns the runs to round against and those to measure on, with about `max_tokens` from all over the texts."""
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name_of(number)} must be text, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name_of(number)} is not valid Unicode at character {error.start}") from None
    if not any(text.strip() for text in texts):
        raise ValueError("calibration has no examples: every text is blank")
    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise ValueError("calibration needs the model's tokenizer, and this model has none")
    config = checkpoint.config
    calls: list[list[tuple[np.ndarray, ...]]]
    if isinstance(config, DecoderConfig):
        joined = "\n".join(text.rstrip("\r\n") for text in texts).strip("\n")
        parts = hold_out(_windows(tokenizer, config, joined, max_tokens))
        calls = [[(ids[None],) for ids in part] for part in parts]
    else:
        calls = [
            _batches(part, config.longest) for part in hold_out(_texts(tokenizer, config.longest, texts, max_tokens))
        ]
    if (largest := max(call[0].max() for call in itertools.chain(*calls))) >= config.vocabulary:
        raise ValueError(f"the calibration text has the token {largest}, and the model has only {config.vocabulary}")
    fit, held_out = ([Example("the calibration text", call) for call in part] for part in calls)
    return fit, held_out


def random_examples(config: Config, first_token: int | None) -> list[Example]:
    """Returns seeded random tokens, for when there is no text."""
    count, length = _RANDOM_SHAPE
    ids = np.random.default_rng(0).integers(0, config.vocabulary, (count, 1, min(length, _longest(config))), np.int32)
    if first_token is not None:
        ids[..., 0] = first_token
    return [Example("random tokens", (one,)) for one in ids]


def _longest(config: Config) -> int:
    if isinstance(config, DecoderConfig):
        return min(limit for limit in (WINDOW, config.positions, config.token_limit) if limit)
    return config.longest


def _windows(tokenizer: Any, config: DecoderConfig, text: str, max_tokens: int) -> list[np.ndarray]:
    """Returns two or more windows of one length, each of which starts as the tokenizer starts a text."""
    first = tokenizer("", verbose=False)["input_ids"][:1]
    start = first if first == [tokenizer.bos_token_id] else []
    room = max(min(_longest(config), max_tokens // 2) - len(start), 1)
    most = max(max_tokens // (room + len(start)), 2)
    # Only as much of a long text is tokenized as could be needed.
    span = room * _CHARACTERS_PER_TOKEN
    text = "".join(text[at : at + span] for at in _spread(range(0, len(text), span), 2 * most))
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < 2:
        raise ValueError("the calibration text is too short: it needs a token to round against and one to measure on")
    length = len(ids) // max(ceil_div(len(ids), room), 2) if len(ids) < most * room else room
    firsts = _spread(range(0, len(ids) - length + 1, length), most)
    return [np.array(start + ids[first : first + length], np.int32) for first in firsts]


def _texts(tokenizer: Any, longest: int, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Returns the ids of two or more texts. Of one that is too long for the model, its start is taken."""
    some = _spread([text for text in texts if text.strip()], max(max_tokens // 4, 2))
    if len(some) < 2:
        raise ValueError(
            "a classifier needs two or more calibration texts: some to round against and one to measure on"
        )
    ids = tokenizer(some, truncation=True, max_length=longest, verbose=False)["input_ids"]
    return _spread(ids, max(len(ids) * max_tokens // sum(map(len, ids)), 2))


def _batches(texts: list[list[int]], longest: int) -> list[tuple[np.ndarray, ...]]:
    """Returns the ids and lengths of batches in few shapes. A text is padded with its own tokens, which are typical."""

    def padded_length(ids: list[int]) -> int:
        return min(next_power_of_two(max(len(ids), 16)), longest)

    batches: list[tuple[np.ndarray, ...]] = []
    for length, group in itertools.groupby(sorted(texts, key=padded_length), padded_length):
        alike = list(group)
        rows = max(WINDOW // length, 1)
        for some in (alike[first : first + rows] for first in range(0, len(alike), rows)):
            ids = np.array([np.resize(one, length) for one in some], np.int32)
            batches.append((ids, np.array([len(one) for one in some], np.int32)))
    return batches


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Returns at most so many of the items, at even distances."""
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]
