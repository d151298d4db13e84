"""A disk cache for the outcome of measuring a large GGUF file, which takes longer than reading it."""

import contextlib
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxaccel.formats.cache import cache_folder, make_cache_folder
from jaxaccel.formats.draft import draft_of
from jaxaccel.pipeline.backoff import Choice

LEAST_BYTES = 1 << 26
"""A smaller model is measured too quickly to be worth caching."""
_CACHE = "measured"


class Outcome(NamedTuple):
    """What backing off found: the choices that differ from the plan, and the error of the logits if it is known."""

    changes: Mapping[str, Choice]
    error: float | None


def key_of(files: Sequence[Path], settings: Any) -> str | None:
    """Returns the cache key for measuring these files under these settings, or None if they are too small to cache.

    Any write to a file changes its `st_ctime`, and so the key.
    """
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) < LEAST_BYTES:
        return None
    identities = [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    described = json.dumps([importlib.metadata.version("jaxaccel"), identities, settings], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def read(key: str) -> Outcome | None:
    """Returns the outcome that is cached under `key`, or None if there is none or it is damaged."""
    try:
        entry = json.loads((cache_folder(_CACHE) / f"{key}.json").read_bytes())
        changes = {path: Choice(*choice) for path, choice in entry["changes"].items()}
        outcome = Outcome(changes, entry["error"])
        return outcome if entry == _as_entry(outcome) else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def write(key: str, outcome: Outcome) -> None:
    """Caches an outcome. If the cache cannot be written, the next process measures again."""
    with contextlib.suppress(OSError), draft_of(make_cache_folder(_CACHE) / f"{key}.json") as draft:
        draft.write_text(json.dumps(_as_entry(outcome)))


def _as_entry(outcome: Outcome) -> dict[str, Any]:
    changes = {path: [choice.format, choice.activations] for path, choice in outcome.changes.items()}
    content = {"changes": changes, "error": outcome.error}
    return content | {"checksum": hashlib.sha256(json.dumps(content).encode()).hexdigest()}
