"""Writing a file or a folder so that it appears whole or not at all.

A draft is made in a hidden workspace that only its owner can enter. The writer holds a lock in there, which the system
releases however the process ends. So the next writer in that folder can tell an abandoned workspace, and removes it.
"""

import contextlib
import errno
import os
import platform
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxaccel.formats.permissions import copy_permissions, hide_like

if sys.platform != "win32":
    import fcntl

_WORKSPACE = ".jaxaccel-{}.part"
_LOCK = "lock"
_DAY_SECONDS = 24 * 60 * 60
_unfinished: set[Path] = set()
"""The paths that this process must remove if it is stopped now."""


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yields an unused path. The file that is written there replaces `target`, and keeps its permissions.

    After an error, `target` is as it was and nothing else is left.
    """
    target = Path(os.path.realpath(target))
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "it exists and is no regular file", str(target))
    _check_writable(target)
    with _workspace(target.parent) as workspace:
        draft = workspace / "draft"
        yield draft
        _flush(draft)
        # The lock has the permissions of any new file here, whatever the code that wrote the draft chose.
        copy_permissions(target if target.exists() else workspace / _LOCK, draft)
        draft.replace(target)


@contextlib.contextmanager
def draft_folder(target: Path, source: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, whose files become those of `target`. After an error nothing is left of them.

    Args:
      target: a new folder, or an empty one, which keeps its permissions. Missing parents are made.
      source: the file or folder that the files derive from. Those who cannot read it cannot read them.
    """
    folder = Path(os.path.realpath(target))
    _remove_abandoned(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{target} exists already; name a new folder or an empty one")
    try:
        _check_writable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        in_place = folder.exists() and not _is_replaceable(folder)
        with _workspace(folder if in_place else folder.parent) as workspace:
            draft = workspace / "draft"
            draft.mkdir()
            if folder.exists():
                copy_permissions(folder, draft)  # first, so that the files inherit its group and access list
            yield draft
            entries = list(draft.rglob("*"))
            for file in filter(Path.is_file, entries):
                _flush(file)
            if source is not None:
                hide_like(source, entries if folder.exists() else [draft, *entries], folder)
            if in_place:
                _move_entries(draft, folder)
            else:
                draft.replace(folder)
    except OSError as error:
        cause = error.__cause__ or error  # A writer's own message names the draft, which the user never saw.
        raise OSError(f"cannot write {target}: {getattr(cause, 'strerror', None) or cause}") from cause


def remove_unfinished() -> None:
    """Removes this process's drafts. It is for a signal handler that then ends the process."""
    for path in list(_unfinished):
        _remove(path)


def _check_writable(target: Path) -> None:
    """Raises for a read-only target. A rename checks only the parent folder, so it would replace one."""
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only", str(target))


def _is_replaceable(folder: Path) -> bool:
    """Returns whether another folder can be renamed to this one. A shell in a replaced folder sees no files."""
    return not (os.path.ismount(folder) or folder.samefile(".")) and os.access(folder.parent, os.W_OK)


def _move_entries(draft: Path, folder: Path) -> None:
    moved = [folder / entry.name for entry in draft.iterdir()]
    if any(path.exists() for path in moved):
        raise OSError(errno.ENOTEMPTY, "another process has written to it")
    _unfinished.update(moved)
    try:
        for path in moved:
            (draft / path.name).replace(path)
    except BaseException:
        for path in moved:
            _remove(path)
        raise
    finally:
        _unfinished.difference_update(moved)


def _flush(file: Path) -> None:
    """Syncs a file to disk. Some file systems report a full disk only now, and a crash could leave it empty."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    _remove_abandoned(parent)
    workspace = parent / _WORKSPACE.format(uuid.uuid4().hex)
    _unfinished.add(workspace)
    try:
        workspace.mkdir(mode=0o700)
        with (workspace / _LOCK).open("wb", buffering=0) as lock:
            if _try_lock(lock):
                lock.write(platform.node().encode())
            yield workspace
    finally:
        _remove(workspace)
        _unfinished.discard(workspace)


def _try_lock(file: IO[bytes]) -> bool:
    """Returns False if another writer holds the lock, or the file system has no locks."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _remove_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for workspace in parent.glob(_WORKSPACE.format("?" * 32)):
            with contextlib.suppress(OSError):  # It is another user's, or has just gone.
                if _is_abandoned(workspace):
                    _remove(workspace)


def _is_abandoned(workspace: Path) -> bool:
    if (workspace / _LOCK).is_file():
        with (workspace / _LOCK).open("rb+") as lock:
            if lock.read(256) == platform.node().encode():
                return _try_lock(lock)
    # A shared file system may not show us the lock of another machine.
    changed = max(path.stat().st_mtime for path in (workspace, *workspace.rglob("*")))
    return time.time() - changed > _DAY_SECONDS
