"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A free name beside `target`. What is made there takes the place of `target`, or after an error is removed."""
    target = target.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)
