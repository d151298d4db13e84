"""Checks of the arguments that tapes and profiles share."""

from collections.abc import Sequence

from flax import nnx

from jaxaccel.kernels.checks import check_count


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raises `ValueError` unless the argument called `name` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def check_depth(depth: int | None) -> None:
    """Raises `ValueError` unless `depth` is None or a positive integer."""
    if depth is not None:
        check_count("depth", depth, least=1)


def normalize_argnums(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    """Returns the option called `name` as a list of distinct, non-negative positions among `count` arguments."""
    if isinstance(argnums, nnx.DiffState):
        raise TypeError(f"{name} takes numbers; give the filter of an nnx.DiffState as wrt=")
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [number % count for number in numbers if isinstance(number, int) and -count <= number < count]
    if len(set(positions)) != len(numbers):
        raise ValueError(f"{name}={argnums} must name distinct arguments, of which there are {count}")
    return positions
