"""Rounding sizes up."""


def ceil_div(size: int, divisor: int) -> int:
    """Returns `size / divisor`, rounded up."""
    return -(-size // divisor)


def next_power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
