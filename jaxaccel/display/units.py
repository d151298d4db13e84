"""Numbers as people read them."""


def format_bytes(count: float) -> str:
    """In decimal units.

    >>> format_bytes(144_500_000), format_bytes(12)
    ('144.5 MB', '12 B')
    """
    for unit, size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_count(count: float, unit: str = "") -> str:
    """To three digits.

    >>> format_count(291_648_307_200, "FLOP"), format_count(999_999), format_count(12)
    ('292 GFLOP', '1.00 M', '12')
    """
    rounded = float(f"{count:.3g}")
    power = min((len(f"{abs(rounded):.0f}") - 1) // 3, 7)
    digits = f"{rounded / 1000**power:#.3g}".rstrip(".") if power else f"{rounded:g}"
    return f"{digits} {' kMGTPEZ'[power].strip()}{unit}".strip()


def format_seconds(seconds: float) -> str:
    """
    >>> format_seconds(0.01234)
    '12.3 ms'
    """
    unit, size = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= s), ("us", 1e-6))
    return f"{seconds / size:.1f} {unit}"
