"""Rounding sizes up."""


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def power_of_two_above(size: int) -> int:
    """Or `size` itself, if it is one."""
    return 1 << (size - 1).bit_length()
