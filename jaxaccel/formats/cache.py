"""Where jaxaccel keeps what it could make again."""

import os
from pathlib import Path

VARIABLE = "JAXACCEL_CACHE_DIR"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get(VARIABLE) or "~/.cache/jaxaccel").expanduser() / name
