"""Backing off: raising the precision of the weights that cause the most error, until the output is accurate enough."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, Protocol

from jaxaccel.formats.spec import FORMATS
from jaxaccel.pipeline.graph import Parameter
from jaxaccel.pipeline.planning import growth
from jaxaccel.pipeline.settings import CASTS

DEFAULT_TOLERANCE = 0.05
"""The error that the weights in the `"auto"` format may add to the output."""

_FINER = {name: spec.finer for name, spec in FORMATS.items()}
_LARGEST_ERROR = 1e3
"""An infinite error counts as this, so that sums and ratios of errors stay finite."""
_MIN_SHARE = 0.1
"""A round ends at a step whose squared error is under this share of its first step's."""

Cause = Literal["weight", "activations"]
"""What is rounded: a weight, or the activations that it multiplies."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one weight is stored and multiplied. With no format, it stays in the floats that it was given in."""

    format: str | None = None
    activations: str = "int8"

    @property
    def rounds_activations(self) -> bool:
        """Whether the weight is packed and its inputs are rounded to int8."""
        return self.format not in (None, *CASTS) and self.activations == "int8"

    @property
    def rounds_whole_rows(self) -> bool:
        """Whether activations have one scale per row, so that a finer format also rounds them more finely."""
        return self.rounds_activations and self.format in FORMATS and FORMATS[self.format].rounds_whole_rows


class Evaluator(Protocol):
    """Measures a model's error under given choices for its weights."""

    def error(self, choices: Mapping[str, Choice]) -> float:
        """Returns the relative error of the output."""

    def sensitivity(self, path: str, choice: Choice, cause: Cause) -> float:
        """Returns the error from rounding only this weight or only its inputs, or an estimate in proportion to it."""


def back_off(
    choices: Mapping[str, Choice],
    parameters: Mapping[str, Parameter],
    evaluator: Evaluator,
    tolerance: float,
    *,
    may_keep_floats: bool,
) -> dict[str, Choice]:
    """Raises the precision of weights, step by step, until the output's error is within the tolerance.

    A step moves one weight to float activations or to the next finer format. The cheapest kind of step that is
    predicted to be enough is taken first: `int8_channel` to `int8`, then any step that keeps a weight packed, and last
    a step back to floats.

    Args:
      choices: the starting choice of each weight that may be changed, by path.
      parameters: the graph's parameters, by path.
      evaluator: measures the errors.
      tolerance: the largest relative error of the output.
      may_keep_floats: whether a packed weight may get float activations.

    Returns:
      The final choice for each path of `choices`.

    Raises:
      ValueError: if the error is too large with nothing left to change.
    """
    chosen = dict(choices)

    def causes(path: str) -> dict[tuple[str, Cause], float]:
        """Returns the square of each error that a step could remove from this weight."""
        choice = chosen[path]
        can_repack = not parameters[path].packed
        found: list[Cause] = []
        if choice.rounds_activations and (can_repack or may_keep_floats):
            found.append("activations")
        if choice.format and can_repack:
            found.append("weight")
        return {(path, cause): min(evaluator.sensitivity(path, choice, cause), _LARGEST_ERROR) ** 2 for cause in found}

    def finer_format(path: str) -> str | None:
        finer = None if parameters[path].packed or parameters[path].rounded else _FINER.get(chosen[path].format or "")
        # Floats are exact, so a finer format must be smaller than they are.
        return finer if finer and growth(parameters[path], finer) < 0 else None

    def can_round_by_groups(path: str) -> bool:
        return chosen[path].rounds_whole_rows and finer_format(path) is not None

    def after(path: str, cause: Cause) -> Choice:
        """Returns the weight's choice after a step against this cause."""
        if can_round_by_groups(path):
            return dataclasses.replace(chosen[path], format=finer_format(path))
        if cause == "activations" and may_keep_floats:
            return dataclasses.replace(chosen[path], activations="float")
        is_lossy = cause == "weight" and squared_errors[path, cause]
        return dataclasses.replace(chosen[path], format=finer_format(path) if is_lossy else None)

    def next_step(goal: float) -> tuple[str, Cause]:
        """Returns the step with the largest error, of the cheapest kind that promises to reach the goal."""
        to_groups = [step for step in squared_errors if can_round_by_groups(step[0])]
        packed_steps = [step for step in squared_errors if after(*step).format]
        for steps in (to_groups, packed_steps):
            if steps and sum(squared_errors.values()) - sum(squared_errors[step] for step in steps) <= goal:
                return max(steps, key=squared_errors.__getitem__)
        return max(squared_errors, key=squared_errors.__getitem__)

    squared_errors: dict[tuple[str, Cause], float] = {}
    min_steps = 1
    while (error := min(evaluator.error(chosen), _LARGEST_ERROR)) > tolerance:
        squared_errors = squared_errors or {step: square for path in chosen for step, square in causes(path).items()}
        if not squared_errors:
            raise ValueError(
                f"with every weight in float the output still varies by {error:.3g}, over the tolerance of "
                f"{tolerance:g}; to pack without a bound on the error, name a format and no tolerance"
            )
        # Independent errors add as squares. Each measurement compiles, so rounds that fall short grow.
        goal = sum(squared_errors.values()) * (tolerance / error) ** 2
        min_square = _MIN_SHARE * squared_errors[next_step(goal)]
        steps = 0
        while squared_errors and (steps < min_steps or sum(squared_errors.values()) > goal):
            path, cause = next_step(goal)
            if squared_errors[path, cause] < min_square:
                break  # Large errors do not add as squares, so the steps so far may be all that is needed.
            chosen[path] = after(path, cause)
            squared_errors.pop((path, "weight"), None)
            squared_errors.pop((path, "activations"), None)
            squared_errors |= causes(path)
            steps += 1
        else:
            min_steps *= 2
    return chosen


def note(planned: Choice, chosen: Choice) -> str:
    """Returns the report's note for a weight, which is empty unless `back_off` changed it."""
    if chosen == planned:
        return ""
    has_floats = chosen.format is not None and chosen.activations != planned.activations
    return f"backed off{' to float activations' if has_floats else ''} to meet the tolerance"
