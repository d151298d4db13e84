"""Numbers as people read them."""


def format_bytes(count: float) -> str:
    """In decimal units.

    >>> format_bytes(144_500_000), format_bytes(12)
    ('144.5 MB', '12 B')
    """
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
