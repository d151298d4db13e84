"""The folders of jaxaccel's caches."""

import os
from pathlib import Path

VARIABLE = "JAXACCEL_CACHE_DIR"


def cache_folder(name: str) -> Path:
    """Returns the path of the cache `name`, which may not exist."""
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or "~/.cache/jaxaccel")) / name


def make_cache_folder(name: str) -> Path:
    """Creates and returns the folder of the cache `name`. A new one is private, since its sources may be."""
    folder = cache_folder(name)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the cache {folder}: {error.strerror}; set {VARIABLE} to another place") from error
    return folder
