"""The files that keep the hints that `autotune` found, and the verdicts on kernels."""

import contextlib
import dataclasses
import json
import os
from typing import get_args

from jaxaccel.display.terminal import warn
from jaxaccel.formats.cache import cache_folder, make_cache_folder
from jaxaccel.formats.draft import draft_of
from jaxaccel.kernels.pallas.limits import Hints, checked_hints, format_hints
from jaxaccel.kernels.pallas.trial import Outcome, Verdict

_CACHE = "tuning"


def read(key: str) -> Hints:
    """Returns the hints that are kept under `key`, or empty ones. A damaged entry is removed."""
    path = cache_folder(_CACHE) / f"{key}.json"
    if not os.path.exists(path):
        return {}
    try:
        return checked_hints(**json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        with contextlib.suppress(OSError):
            path.unlink()
        warn(f"{path} held no usable hints ({error}); run autotune again")
        return {}


def write(key: str, hints: Hints) -> None:
    """Keeps hints under `key`."""
    # One file for each key, so that processes that tune at once lose nothing of each other's.
    path = make_cache_folder(_CACHE) / f"{key}.json"
    try:
        with draft_of(path) as draft:
            draft.write_text(json.dumps(hints))
    except OSError as error:
        raise OSError(f"cannot keep {format_hints(hints)} in {path}: {error.strerror}") from error


def read_verdict(key: str) -> Verdict | None:
    """Returns the verdict that is kept under `key`, or None if there is none or it is damaged."""
    try:
        verdict = Verdict(**json.loads((cache_folder(_CACHE) / f"verdict-{key}.json").read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError):
        return None
    has_times = all(isinstance(time, float | None) for time in (verdict.seconds, verdict.xla_seconds))
    return verdict if verdict.outcome in get_args(Outcome) and isinstance(verdict.error, float) and has_times else None


def write_verdict(key: str, verdict: Verdict) -> None:
    """Keeps a verdict if the cache can be written. If not, the next process holds the trial again."""
    with contextlib.suppress(OSError), draft_of(make_cache_folder(_CACHE) / f"verdict-{key}.json") as draft:
        draft.write_text(json.dumps(dataclasses.asdict(verdict)))
