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

_MOST_PLANS = 8192
"""Of the plans whose sizes differ by less than this part of the budget, only the best is followed."""


class Option(NamedTuple):
    """A way to store one weight, with the squared error that it adds to the output. No format leaves it in float."""

    format: str | None
    nbytes: int
    loss: float


def check_size(smallest: int, max_bytes: int) -> None:
    if smallest > max_bytes:
        raise ValueError(
            f"the parameters cannot fit max_bytes={max_bytes}: the smallest possible size is {smallest} bytes "
            f"({format_bytes(smallest)})"
        )


def allocate(options: Mapping[str, Sequence[Option]], max_bytes: int) -> dict[str, str | None]:
    """Returns the formats with the least sum of losses whose bytes are within `max_bytes`, as the smallest must be.

    This is a knapsack problem. Weight by weight, it keeps the plans that no smaller one is as good as.
    """
    least = {path: min(option.nbytes for option in own) for path, own in options.items()}
    spare = max_bytes - sum(least.values())
    sizes = np.zeros(1, np.int64)
    losses = np.zeros(1)
    history = []
    for path, own in options.items():
        sizes = np.add.outer(sizes, [option.nbytes - least[path] for option in own]).reshape(-1)
        losses = np.add.outer(losses, [option.loss for option in own]).reshape(-1)
        kept = _best_plans(sizes, losses, spare)
        sizes = sizes[kept]
        losses = losses[kept]
        history.append(kept)
    formats = {}
    plan = len(sizes) - 1
    for (path, own), kept in zip(reversed(list(options.items())), reversed(history), strict=True):
        plan, choice = divmod(int(kept[plan]), len(own))
        formats[path] = own[choice].format
    return formats


def _best_plans(sizes: np.ndarray, losses: np.ndarray, spare: int) -> np.ndarray:
    """Returns the numbers of the plans to follow, by rising size and falling loss."""
    order = np.lexsort((losses, sizes))
    order = order[sizes[order] <= min(spare, int(sizes.max()))]
    best_so_far = np.minimum.accumulate(losses[order])
    order = order[np.diff(best_so_far, prepend=np.inf) < 0]
    if len(order) <= _MOST_PLANS:
        return order
    classes = np.ceil(sizes[order] / sizes[order[-1]] * _MOST_PLANS)
    return order[np.diff(classes, append=np.inf) > 0]
