"""Checking hints and tiles against what a chip can run."""

from typing import Any

from jaxaccel.kernels.checks import check_count

Hints = dict[str, int]
"""The fields of a `KernelHints` that are not None. The planner and the tuning cache take hints in this form."""

_COUNTS = ("tile_rows", "tile_columns", "tile_inputs", "stages", "occupancy")
_CHOICES = {"load_width": (4, 8, 16), "swizzle": (32, 64, 128)}


class ScheduleError(ValueError):
    """A schedule that the chip cannot run."""


def checked_hints(**values: Any) -> Hints:
    """Returns the values that are not None as Python integers, and raises for any that is no valid hint."""
    hints = {name: value for name, value in values.items() if value is not None}
    for name, value in hints.items():
        if name not in _COUNTS and name not in _CHOICES:
            raise TypeError(f"there is no hint {name!r}")
        check_count(name, value, least=1)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value}")
    return {name: int(value) for name, value in hints.items()}


def format_hints(hints: Hints) -> str:
    """Returns hints as a user would write them."""
    return f"KernelHints({', '.join(f'{name}={value}' for name, value in hints.items())})"


def require(chip: str, name: str, value: int, *, multiple: int = 1, most: int | None = None) -> None:
    """Raises `ScheduleError` unless `value` is a multiple of `multiple`, and at most `most`."""
    if value % multiple:
        raise ScheduleError(f"KernelHints: {name} must be a multiple of {multiple} on {chip}, not {value}")
    if most is not None and value > most:
        raise ScheduleError(f"KernelHints: {name} must be at most {most} on {chip}, not {value}")


def require_memory(chip: str, hints: Hints, needed: int, limit: int) -> None:
    """Raises `ScheduleError` if a schedule with these hints needs more bytes of on-chip memory than `limit`."""
    if needed > limit:
        raise ScheduleError(
            f"{format_hints(hints)} needs {needed:,} bytes of on-chip memory, and the limit on {chip} is {limit:,}; "
            "use smaller tiles or fewer stages"
        )
