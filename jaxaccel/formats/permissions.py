"""Setting the permissions of the files that we write."""

import contextlib
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy_permissions(original: Path, path: Path) -> None:
    """Copies the owner, group, access lists and mode of `original` to `path`, as far as this user may."""
    wanted = original.stat()
    mode = stat.S_IMODE(wanted.st_mode)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(path, -1, wanted.st_gid)
            os.chown(path, wanted.st_uid, -1)
    if sys.platform == "linux":
        for name in _ACCESS_LISTS:
            with contextlib.suppress(OSError):  # There may be no such list.
                os.removexattr(path, name)
            with contextlib.suppress(OSError):
                os.setxattr(path, name, os.getxattr(original, name))
    if path.stat().st_gid != wanted.st_gid:
        # The group's rights were meant for other people. These get those of everyone else.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    _set_mode(path, mode)


def hide_like(source: Path, paths: Sequence[Path], target: Path) -> None:
    """Closes `paths` to the group, and to others, unless they may read `source` and every file directly in it.

    `target` is where the paths will be. The folders above `source` count too, if they hide it and not the target.
    """
    originals = [source, *(file for file in source.glob("*") if file.is_file())]
    if all(parent.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for parent in target.parents):
        originals += set(source.resolve().parents) - set(target.parents)
    for path in paths:
        status = path.stat()
        mode = stat.S_IMODE(status.st_mode)
        for original in originals:
            mode &= _allowed_mode(original, status.st_gid)
        _set_mode(path, mode)


def _allowed_mode(original: Path, group: int) -> int:
    """Returns the mode bits that a copy of `original` may have, if the copy belongs to `group`."""
    status = original.stat()
    needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    others_read = bool(status.st_mode & needed)
    # With an access list, the group's bits are only an upper bound on what the list grants.
    same_readers = status.st_gid == group and not _has_access_list(original)
    group_reads = bool(status.st_mode & needed << 3) and (same_readers or others_read)
    return ~((0 if group_reads else stat.S_IRWXG) | (0 if others_read else stat.S_IRWXO))


def _has_access_list(path: Path) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _ACCESS_LISTS[0] in os.listxattr(path)
    return False


def _set_mode(path: Path, mode: int) -> None:
    # A file system with one mode for all files, such as FAT, refuses chmod.
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)
