"""Text on its way to a terminal, where a name from a user or a file must not act as an escape code."""

import inspect
import sys
import unicodedata
import warnings

_LIBRARIES = ("jaxaccel", "jax", "flax", "optax", "contextlib", "functools")
"""The packages whose stack frames may lie between a user's call and our warning."""


def printable(text: str) -> str:
    r"""Returns `text` on one line, with line breaks, escape codes and other invisible characters spelled out.

    Examples:
      >>> print(printable("w\x1b[31m\nb"))
      w\x1b[31m\nb
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_prose(text: str) -> str:
    """Returns `text` with its control characters spelled out, except line breaks and tabs.

    Unlike `printable`, it keeps the joiners and spaces that emoji and many scripts are written with.
    """
    return "".join(printable(c) if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def encodable(text: str) -> str:
    """Returns `text` with the characters that standard output cannot encode spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class JaxaccelWarning(UserWarning):
    """The category of all of jaxaccel's warnings, for `warnings.filterwarnings`."""


def warn(message: str) -> None:
    """Issues a `JaxaccelWarning` of one printable line, at the user's own line that led to it."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), JaxaccelWarning, stacklevel=level)
