"""Formatting and parsing sizes, counts and times."""

import fractions
import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_bytes(text: str) -> int:
    """Returns the number of bytes in a size such as "100MB". Units are decimal, or binary with an `i`.

    Examples:
      >>> parse_bytes("100MB"), parse_bytes("1.5 GiB"), parse_bytes("4096")
      (100000000, 1610612736, 4096)
    """
    found = _SIZE.fullmatch(text)
    if not found:
        raise ValueError(f"{text!r} is no size; write it as 100MB, 1.5GiB or 100000000")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(fractions.Fraction(number) * (1024 if binary else 1000) ** power)


def format_bytes(count: float) -> str:
    """Returns a size in decimal units.

    Examples:
      >>> format_bytes(144_500_000), format_bytes(12)
      ('144.5 MB', '12 B')
    """
    for unit, size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_count(count: float, unit: str = "") -> str:
    """Returns a number with three significant digits and an SI prefix, followed by `unit`.

    Examples:
      >>> format_count(291_648_307_200, "FLOP"), format_count(999_999), format_count(12)
      ('292 GFLOP', '1.00 M', '12')
    """
    rounded = float(f"{count:.3g}")
    power = min((len(f"{abs(rounded):.0f}") - 1) // 3, 7)
    digits = f"{rounded / 1000**power:#.3g}".rstrip(".") if power else f"{rounded:g}"
    return f"{digits} {' kMGTPEZ'[power].strip()}{unit}".strip()


def format_seconds(seconds: float) -> str:
    """Returns a time in seconds, milliseconds or microseconds.

    Examples:
      >>> format_seconds(0.01234)
      '12.3 ms'
    """
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 1e-6:.1f} us"
