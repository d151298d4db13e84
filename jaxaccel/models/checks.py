"""Checks on the fields of a model's configuration, which may come from a damaged file."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

MAX_SIZE = (1 << 24) - 1


def check(config: Any, name: str, holds: object, rule: str) -> None:
    """Raises `ValueError`, with the field's name, its value and the rule, unless the rule holds."""
    if not holds:
        raise ValueError(f"the model's {name} must be {rule}, not {getattr(config, name)!r:.80}")


def check_sizes(config: Any, *names: str, least: int = 1) -> None:
    """Raises unless each of these fields is a whole number from `least` to `MAX_SIZE`."""
    for name in names:
        size = getattr(config, name)
        fits = type(size) is int and least <= size <= MAX_SIZE
        check(config, name, fits, f"a whole number from {least} to {MAX_SIZE}")


def check_positive(config: Any, *names: str) -> None:
    """Raises unless each of these fields is a finite number above 0."""
    for name in names:
        value = getattr(config, name)
        check(config, name, type(value) in (int, float) and 0 < value < math.inf, "a finite number above 0")


def check_choice(config: Any, name: str, choices: Collection[str]) -> None:
    """Raises unless the field is one of the choices."""
    check(config, name, getattr(config, name) in list(choices), f"one of {', '.join(choices)}")


def check_flags(config: Any) -> None:
    """Raises unless every field that is declared as `bool` holds one."""
    for field in dataclasses.fields(config):
        if field.type is bool:
            check(config, field.name, isinstance(getattr(config, field.name), bool), "true or false")


def is_tuple_of(values: object, kind: type) -> bool:
    """Returns whether `values` is a tuple whose items all have this type."""
    return isinstance(values, tuple) and all(isinstance(value, kind) for value in values)
