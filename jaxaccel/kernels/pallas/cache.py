"""The file in which `autotune` keeps the hints that it found."""

import json
import os
import warnings
from pathlib import Path

from jaxaccel.formats.cache import cache_folder
from jaxaccel.formats.draft import draft_of
from jaxaccel.kernels.pallas.hints import KernelHints


def _path(key: str) -> Path:
    # One file for each key, so that processes that tune at once lose nothing of each other's.
    return cache_folder("tuning") / f"{key}.json"


def read(key: str) -> KernelHints:
    path = _path(key)
    if not os.path.exists(path):
        return KernelHints()
    try:
        return KernelHints(**json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        warnings.warn(f"{path} holds no usable hints ({error}); delete it or run autotune again", stacklevel=2)
        return KernelHints()


def write(key: str, hints: KernelHints) -> None:
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        draft.write_text(json.dumps(hints.given()))
