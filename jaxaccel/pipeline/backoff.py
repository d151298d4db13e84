"""Changing the weights that are most at fault, until the output's error is within a tolerance."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, Protocol

from jaxaccel.formats.spec import FORMATS
from jaxaccel.pipeline.graph import Parameter
from jaxaccel.pipeline.planning import growth
from jaxaccel.pipeline.settings import CASTS

DEFAULT_TOLERANCE = 0.05
"""For the weights whose format nobody named."""

_FINER = {name: spec.finer for name, spec in FORMATS.items()}
_LARGEST_ERROR = 1e3
"""An infinite error counts as this, so that it can be shared out."""
_LEAST_SHARE = 0.1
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
        return self.format not in (None, *CASTS) and self.activations == "int8"

    @property
    def rounds_whole_rows(self) -> bool:
        """Whether activations have one scale per row, so that a finer format also rounds them more finely."""
        return self.rounds_activations and self.format in FORMATS and FORMATS[self.format].rounds_whole_rows


class Trial(Protocol):
    """A way to measure a model, with choices for the weights that may be changed."""

    def error(self, choices: Mapping[str, Choice]) -> float:
        """Returns the relative error of the output."""

    def sensitivity(self, path: str, choice: Choice, cause: Cause) -> float:
        """Returns the error that one cause makes alone, or an estimate that is in proportion to it."""


def back_off(
    choices: Mapping[str, Choice],
    parameters: Mapping[str, Parameter],
    trial: Trial,
    tolerance: float,
    *,
    may_keep_floats: bool,
) -> dict[str, Choice]:
    """Returns choices whose error is within the tolerance.

    A step gives one weight float activations or the next finer format. An `int8_channel` weight first becomes `int8`,
    whatever the cause. No other step is taken while those promise to be enough, and no weight is unpacked while the
    remaining steps do.

    Args:
      choices: for the weights that may be changed.
      parameters: by path.
      trial: measures the errors.
      tolerance: the largest relative error of the output.
      may_keep_floats: whether a packed weight may get float activations.

    Raises:
      ValueError: if the error is too large with nothing left to change.
    """
    chosen = dict(choices)

    def causes(path: str) -> dict[tuple[str, Cause], float]:
        """Returns the square of each error that a step could remove from this weight."""
        choice = chosen[path]
        is_ours = not parameters[path].packed
        found: list[Cause] = ["activations"] if choice.rounds_activations and (is_ours or may_keep_floats) else []
        found += ["weight"] if choice.format and is_ours else []
        return {(path, cause): min(trial.sensitivity(path, choice, cause), _LARGEST_ERROR) ** 2 for cause in found}

    def finer_format(path: str) -> str | None:
        finer = None if parameters[path].packed or parameters[path].rounded else _FINER.get(chosen[path].format or "")
        # Floats are exact, so a finer format must be smaller than they are.
        return finer if finer and growth(parameters[path], finer) < 0 else None

    def can_round_by_groups(path: str) -> bool:
        return chosen[path].rounds_whole_rows and finer_format(path) is not None

    def after(path: str, cause: Cause) -> Choice:
        if can_round_by_groups(path):
            return dataclasses.replace(chosen[path], format=finer_format(path))
        if cause == "activations" and may_keep_floats:
            return dataclasses.replace(chosen[path], activations="float")
        is_lossy = cause == "weight" and squares[path, cause]
        return dataclasses.replace(chosen[path], format=finer_format(path) if is_lossy else None)

    def next_step(goal: float) -> tuple[str, Cause]:
        """Returns the step with the largest error, of the cheapest kind that promises to reach the goal."""
        to_groups = [step for step in squares if can_round_by_groups(step[0])]
        packed_steps = [step for step in squares if after(*step).format]
        for steps in (to_groups, packed_steps):
            if steps and sum(squares.values()) - sum(squares[step] for step in steps) <= goal:
                return max(steps, key=squares.__getitem__)
        return max(squares, key=squares.__getitem__)

    squares: dict[tuple[str, Cause], float] = {}
    at_least = 1
    while (error := min(trial.error(chosen), _LARGEST_ERROR)) > tolerance:
        squares = squares or {step: square for path in chosen for step, square in causes(path).items()}
        if not squares:
            raise ValueError(
                f"with every weight in float the output still varies by {error:.3g}, over the tolerance of "
                f"{tolerance:g}; to pack without a bound on the error, name a format and no tolerance"
            )
        # Independent errors add as squares. Each measurement compiles, so rounds that fall short grow.
        goal = sum(squares.values()) * (tolerance / error) ** 2
        least_square = _LEAST_SHARE * squares[next_step(goal)]
        steps = 0
        while squares and (steps < at_least or sum(squares.values()) > goal):
            path, cause = next_step(goal)
            if squares[path, cause] < least_square:
                break  # Large errors do not add as squares, so the steps so far may be all that is needed.
            chosen[path] = after(path, cause)
            squares.pop((path, "weight"), None)
            squares.pop((path, "activations"), None)
            squares |= causes(path)
            steps += 1
        else:
            at_least *= 2
    return chosen


def note(planned: Choice, chosen: Choice) -> str:
    """Returns what the report says of a weight for which `back_off` may have chosen otherwise than the plan."""
    if chosen == planned:
        return ""
    has_floats = chosen.format is not None and chosen.activations != planned.activations
    return f"backed off{' to float activations' if has_floats else ''} to meet the tolerance"
