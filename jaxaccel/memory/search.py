"""Choosing one plan from the frontier: by XLA's own figures where it can compile here, or else by the estimates."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaccel.display.units import format_bytes
from jaxaccel.memory import planner
from jaxaccel.memory.call import Call
from jaxaccel.memory.frontier import Frontier
from jaxaccel.memory.segment import Segment

MARGIN = 1.5
"""What an estimate of temporary memory is multiplied by where XLA does not check it."""

MOST_OPERATIONS = 6000
"""A longer program takes too long to compile several times, unless the caller asks for that."""

_USUAL_RATIO = 1.1
"""That of XLA's figure to the estimate, for the first trial."""

_MOST_TRIALS = 6
_LEAST_GAIN = 0.02
"""Once a plan fits, another is compiled only if it spares this share of the extra work."""

_SPARE = 1.1
"""A plan leaves bytes to spare if the budget allows this multiple of its temporary memory."""

_LEANEST = (1.0, 1.1, 1.25)
"""The smallest budget is the best of the plans at these multiples of the lowest estimate."""


class Peak(NamedTuple):
    """The memory of one device: for the arguments, results and gradients, and for everything else."""

    fixed: int
    temporary: int

    @property
    def total(self) -> int:
        return self.fixed + self.temporary


@dataclasses.dataclass(frozen=True)
class Plan:
    """A plan that fits.

    Attributes:
      segments: None if the function keeps its own checkpoints.
      peak: XLA's, or the estimate.
      unchecked: why XLA was not asked, or "" if it was.
      plain_bytes: the peak without any checkpoint. It is XLA's only if that plan was compiled.
      scale: the ratio of `peak.temporary` to the model's figure, for later plans that XLA cannot check.
    """

    segments: tuple[Segment, ...] | None
    peak: Peak
    unchecked: str
    plain_bytes: int
    scale: float


class BudgetError(ValueError):
    """No plan fits."""


class _CannotCompile(Exception):
    pass


def find_plan(
    call: Call, shapes: Sequence[Any], max_bytes: int, verify: bool | None, scale: float, workers: int
) -> Plan:
    """Returns the plan with the least work that fits.

    Args:
      call: with the splits of its values marked.
      shapes: those of its inputs, with their shardings.
      max_bytes: as for `fit_memory`.
      verify: as for `fit_memory`.
      scale: what estimates are multiplied by, if XLA is not asked.
      workers: as for `replay.run`.

    Raises:
      BudgetError: if none fits.
    """
    frontier = planner.plans_for(call.program, workers)
    fixed = call.fixed_bytes()
    unchecked = _why_not_compile(call, shapes, fixed + int(frontier.bytes[0]), verify)
    if not unchecked:
        try:
            return _by_xla(call, shapes, frontier, max_bytes)
        except _CannotCompile as error:
            if verify:
                raise ValueError(f"verify=True, but {error}") from error.__cause__
            unchecked = str(error)
    temporaries = np.ceil(frontier.bytes * scale).astype(np.int64)
    number = int(np.count_nonzero(fixed + temporaries <= min(max_bytes, np.iinfo(np.int64).max))) - 1
    if number < 0:
        raise _too_small(Peak(fixed, int(temporaries[0])))
    peak = Peak(fixed, int(temporaries[number]))
    return Plan(frontier.segments(number), peak, unchecked, fixed + int(temporaries[-1]), scale)


def _why_not_compile(call: Call, shapes: Sequence[Any], least_bytes: int, verify: bool | None) -> str:
    """The answer does not depend on the budget, so the smallest one that an error gives is judged the same way."""
    if verify is not None:
        return "" if verify else "verify=False"
    if any(isinstance(getattr(x.sharding, "mesh", None), jax.sharding.AbstractMesh) for x in shapes):
        return "the mesh is abstract"
    if jax.sharding.get_abstract_mesh().manual_axes or call.closes_over_tracers:
        return "the function is traced inside another"
    if least_bytes > _device_memory():
        return "the function is too large for the device here"
    if sum(1 for _ in call.program.nested()) > MOST_OPERATIONS:
        return f"the function has over {MOST_OPERATIONS:,} operations"
    return ""


def _device_memory() -> float:
    device = jax.local_devices()[0]
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float((device.memory_stats() or {}).get("bytes_limit", np.inf))


def _compile(call: Call, shapes: Sequence[Any], segments: Sequence[Segment] | None) -> Peak:
    traced = call.trace_gradient(segments, shapes)
    # LLVM's passes come after buffers are assigned, and take half of the time.
    options: Any = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    try:
        memory = traced.lower().compile(options).memory_analysis()
    except Exception as error:  # such as for another platform's kernel
        reason = str(error).partition("\n")[0]
        raise _CannotCompile(f"XLA cannot compile the function here: {reason}") from error
    if memory is None:
        raise _CannotCompile("XLA does not report memory on this device")
    fixed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Peak(fixed, memory.temp_size_in_bytes)


def _by_xla(call: Call, shapes: Sequence[Any], frontier: Frontier, max_bytes: int) -> Plan:
    peaks: dict[int, Peak] = {}

    def measure(number: int) -> Peak:
        if number not in peaks:
            peaks[number] = _compile(call, shapes, frontier.segments(number))
        return peaks[number]

    def plan_of(segments: tuple[Segment, ...] | None, peak: Peak, estimate: float) -> Plan:
        scale = peak.temporary / estimate if estimate and peak.temporary else MARGIN
        plain = peaks.get(len(frontier) - 1, Peak(peak.fixed, int(frontier.bytes[-1] * scale)))
        return Plan(segments, peak, "", plain.total, scale)

    number = _climb(frontier, measure, max_bytes, call.fixed_bytes())
    if number >= 0:
        number = _use_spare_bytes(frontier, measure, max_bytes, number)
        return plan_of(frontier.segments(number), peaks[number], frontier.bytes[number])
    # These do not depend on the budget, so the smallest peak among them is found again when it is asked for.
    leanest = sorted({frontier.within(frontier.bytes[0] * factor) for factor in _LEANEST}, reverse=True)
    for number in leanest:
        if measure(number).total <= max_bytes:
            return plan_of(frontier.segments(number), peaks[number], frontier.bytes[number])
    lowest = [peaks[number] for number in leanest]
    if call.has_checkpoints:
        lowest.append(_compile(call, shapes, None))
        if lowest[-1].total <= max_bytes:
            return plan_of(None, lowest[-1], 0)
    raise _too_small(min(lowest, key=lambda peak: peak.total))


def _climb(frontier: Frontier, measure: Callable[[int], Peak], max_bytes: int, fixed: int) -> int:
    """Returns the last plan that was found to fit, or -1. Each peak from XLA corrects the guess for the next trial."""
    fits = -1
    fails = len(frontier)
    estimate = (max_bytes - fixed) / _USUAL_RATIO
    for _ in range(_MOST_TRIALS):
        number = _next_trial(frontier, estimate, fits, fails)
        if number is None:
            break
        peak = measure(number)
        if peak.total <= max_bytes:
            fits = number
        else:
            fails = number
        if fits >= 0 and fails < len(frontier):
            totals = [measure(fits).total, measure(fails).total]
            estimate = float(np.interp(max_bytes, totals, frontier.bytes[[fits, fails]]))
        else:
            estimate = frontier.bytes[number] * (max_bytes - peak.fixed) / max(peak.temporary, 1)
            estimate *= 1.0 if fits >= 0 else 0.98
    return fits


def _use_spare_bytes(frontier: Frontier, measure: Callable[[int], Peak], max_bytes: int, fits: int) -> int:
    """Returns the plan that `fits`, or a better one from one more trial.

    XLA's peak does not always rise with the estimate. So one plan that was underestimated can end the climb far below
    the budget, though later ones fit. This trial goes by the ratio of the plan that fits alone.
    """
    peak = measure(fits)
    growth = (max_bytes - peak.fixed) / max(peak.temporary, 1)
    if growth < _SPARE:
        return fits
    least_work = frontier.work[frontier.within(frontier.bytes[fits] * growth)]
    # Of the plans with about that work, the leanest is the likeliest to fit.
    number = int(np.count_nonzero(frontier.work > (1 + _LEAST_GAIN) * least_work))
    is_worthwhile = frontier.work[number] < (1 - _LEAST_GAIN) * frontier.work[fits]
    return number if is_worthwhile and measure(number).total <= max_bytes else fits


def _next_trial(frontier: Frontier, estimate: float, fits: int, fails: int) -> int | None:
    """Returns a plan between one that fits and one that does not, near the estimate at which the budget is reached."""
    last = len(frontier) - 1
    if fits < last < fails and frontier.bytes[last] <= 1.3 * estimate:
        return last
    number = min(frontier.within(estimate), fails - 1)
    if fits < 0:
        return number if number >= 0 else None
    worthwhile = int(np.count_nonzero(frontier.work >= (1 - _LEAST_GAIN) * frontier.work[fits]))
    number = max(number, worthwhile)
    return number if number < fails and frontier.bytes[number] <= 1.1 * estimate else None


def _too_small(smallest: Peak) -> BudgetError:
    return BudgetError(
        f"max_bytes cannot be met: the smallest budget possible is {smallest.total} bytes "
        f"({format_bytes(smallest.total)}) on each device. The arguments, results and gradients take "
        f"{format_bytes(smallest.fixed)} of that. For less, use a smaller batch or shard over more devices"
    )
