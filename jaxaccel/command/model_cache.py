"""The command's cache of packed models. A damaged entry is packed again."""

import json
import os
import shutil
import zlib
from pathlib import Path

from jaxaccel.checkpoints import packed
from jaxaccel.checkpoints.folder import locate
from jaxaccel.checkpoints.loading import write_packed
from jaxaccel.display.terminal import warn
from jaxaccel.formats.cache import cache_folder, make_cache_folder
from jaxaccel.formats.draft import draft_folder
from jaxaccel.pipeline.settings import CASTS, Weights

_CHECKSUMS = "checksums.json"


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
