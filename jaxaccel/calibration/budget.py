"""Choosing one format for each weight, for the least error within a size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxaccel.display.units import format_bytes
from jaxaccel.formats.spec import FITTED, FORMATS

ERRORS = {name: spec.typical_error for name, spec in FORMATS.items()}
"""The relative error of each format on Gaussian weights."""
NARROW_FORMATS = tuple(name for name in FITTED if FORMATS[name].is_budget_choice)
"""A weight chooses among these, the format of 8 bits that suits its use, and its floats."""

_MAX_PLANS = 8192
"""If more plans than this are on the Pareto front, they are binned by size and only the best of each bin is kept."""


class Option(NamedTuple):
    """A way to store one weight, with the squared error that it adds to the output. No format leaves it in float."""

    format: str | None
    nbytes: int
    loss: float


def check_size(smallest: int, max_bytes: int) -> None:
    """Raises `ValueError` if even the smallest possible size is over the budget."""
    if smallest > max_bytes:
        raise ValueError(
            f"the parameters cannot fit max_bytes={max_bytes}: the smallest possible size is {smallest} bytes "
            f"({format_bytes(smallest)})"
        )


def allocate(options: Mapping[str, Sequence[Option]], max_bytes: int) -> dict[str, str | None]:
    """Chooses one option for each weight, so as to minimize the total loss within a size.

    This is a multiple-choice knapsack problem. It adds one weight at a time, and keeps the Pareto front of the plans.

    Args:
      options: the options of each weight, by path.
      max_bytes: the budget, which must be enough for the smallest option of every weight.

    Returns:
      The chosen format of each weight, by path.
    """
    smallest = {path: min(option.nbytes for option in candidates) for path, candidates in options.items()}
    spare = max_bytes - sum(smallest.values())
    sizes = np.zeros(1, np.int64)
    losses = np.zeros(1)
    history = []
    for path, candidates in options.items():
        sizes = np.add.outer(sizes, [option.nbytes - smallest[path] for option in candidates]).reshape(-1)
        losses = np.add.outer(losses, [option.loss for option in candidates]).reshape(-1)
        kept = _pareto_front(sizes, losses, spare)
        sizes = sizes[kept]
        losses = losses[kept]
        history.append(kept)
    formats = {}
    plan = len(sizes) - 1
    for (path, candidates), kept in zip(reversed(list(options.items())), reversed(history), strict=True):
        plan, choice = divmod(int(kept[plan]), len(candidates))
        formats[path] = candidates[choice].format
    return formats


def _pareto_front(sizes: np.ndarray, losses: np.ndarray, spare: int) -> np.ndarray:
    """Returns the indices of the plans within `spare` bytes that no other beats, by rising size and falling loss."""
    order = np.lexsort((losses, sizes))
    order = order[sizes[order] <= min(spare, int(sizes.max()))]
    best_so_far = np.minimum.accumulate(losses[order])
    order = order[np.diff(best_so_far, prepend=np.inf) < 0]
    if len(order) <= _MAX_PLANS:
        return order
    bins = np.ceil(sizes[order] / sizes[order[-1]] * _MAX_PLANS)
    return order[np.diff(bins, append=np.inf) > 0]
