"""The command's cache of compiled programs. A damaged entry is compiled again."""

import contextlib
import glob
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxaccel.display.terminal import warn
from jaxaccel.formats.cache import make_cache_folder

_CACHE_FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': ")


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
