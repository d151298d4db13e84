"""The command's caches of compiled programs and of packed models. A damaged entry is made again."""

import contextlib
import glob
import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxaccel.checkpoints import packed
from jaxaccel.checkpoints.folder import locate
from jaxaccel.checkpoints.loading import write_packed
from jaxaccel.display.terminal import warn
from jaxaccel.formats.cache import cache_folder, make_cache_folder
from jaxaccel.formats.draft import draft_folder
from jaxaccel.pipeline.settings import CASTS, Weights

_CACHE_FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': ")
_CHECKSUMS = "checksums.json"


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Turns on JAX's cache of compiled programs, unless the user has given it a folder.

    JAX writes an entry in place, so a full disk or a signal can cut it short. It never replaces an entry, and only
    warns of one that it cannot read. We remove the entry on that warning, and JAX then writes it again.
    """
    folder = None
    if jax.config.jax_compilation_cache_dir is None:
        try:
            folder = make_cache_folder("programs")
        except OSError as error:
            warn(f"compiled programs are not kept: {error}")
    if folder is None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show_warning = warnings.showwarning

    def heal_or_show(message: Warning | str, *details: Any) -> None:
        failure = _CACHE_FAILURE.match(str(message))
        if failure is None:
            show_warning(message, *details)
        elif failure[1] == "reading":
            _remove_programs(folder, failure[2])

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _CACHE_FAILURE.pattern)
        warnings.showwarning = heal_or_show  # type: ignore[assignment]
        yield


def _remove_programs(folder: Path, name: str) -> None:
    """Removes every program of this name, since JAX's warning does not give the key."""
    for entry in folder.glob(f"{glob.escape(name)}-*"):
        with contextlib.suppress(OSError):
            entry.unlink()


def packed_once(model: str, weights: Weights) -> tuple[str | Path, Weights]:
    """Returns the model and the weights to load: for safetensors on the Hub, a copy that is packed once and kept."""
    # Casting is quick, and rounding to ternary has a warning to give.
    if os.path.exists(os.path.expanduser(model)) or weights in (*CASTS, "ternary"):
        return model, weights
    snapshot = locate(model)  # named by its commit
    if snapshot.is_file():  # A GGUF file is packed already.
        return snapshot, weights
    entry = cache_folder("models") / f"{model.replace('/', '--')}-{snapshot.name[:12]}-{weights}-{packed.VERSION}"
    if not _is_intact(entry):
        shutil.rmtree(entry, ignore_errors=True)
        try:
            make_cache_folder("models")
            with draft_folder(entry) as draft:
                write_packed(snapshot, draft, weights)
                (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft)))
        except OSError as error:
            if not _is_intact(entry):  # Another process may have been quicker.
                warn(f"the packed model could not be kept: {error}")
                return snapshot, weights
    return entry, "auto"


def _is_intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry))
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    """Returns the CRC-32 of each file. A model would load without its chat template, and answer otherwise."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != _CHECKSUMS)
    return {file.relative_to(folder).as_posix(): _crc32(file) for file in files}


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
