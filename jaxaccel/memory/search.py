"""Choosing one plan from the frontier: by XLA's own figures where it can compile here, or else by the estimates."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaccel.display.units import format_bytes
from jaxaccel.memory import planner
from jaxaccel.memory.call import TracedLoss
from jaxaccel.memory.frontier import Frontier
from jaxaccel.memory.segment import Segment

MARGIN = 1.5
"""What an estimate of temporary memory is multiplied by where XLA does not check it."""

MAX_OPERATIONS = 6000
"""A longer program takes too long to compile several times, unless the caller asks for that."""

_USUAL_RATIO = 1.1
"""The usual ratio of XLA's figure to the estimate, which guides the first trial."""

_MAX_TRIALS = 6
_MIN_GAIN = 0.02
"""Once a plan fits, another is compiled only if it spares this share of the extra work."""

_SPARE_RATIO = 1.1
"""A plan leaves bytes to spare if the budget allows this multiple of its temporary memory."""

_SMALLEST_PLAN_RATIOS = (1.0, 1.1, 1.25)
"""The smallest budget is the best of the plans at these multiples of the lowest estimate."""


class PeakMemory(NamedTuple):
    """The memory of one device: `fixed` for the arguments, results and gradients, and `temporary` for the rest."""

    fixed: int
    temporary: int

    @property
    def total(self) -> int:
        """The sum that must fit in the budget."""
        return self.fixed + self.temporary


@dataclasses.dataclass(frozen=True)
class Plan:
    """A plan that fits.

    Attributes:
      segments: its segments, or None if the function keeps its own checkpoints.
      peak: its memory, according to XLA or else to the estimate.
      unverified: why it was not compiled, or an empty string if it was.
      plain_bytes: the peak without any checkpoint. It is XLA's figure only if that plan was compiled.
      scale: the ratio of `peak.temporary` to the planner's count, for later plans that XLA cannot check.
    """

    segments: tuple[Segment, ...] | None
    peak: PeakMemory
    unverified: str
    plain_bytes: int
    scale: float


class BudgetError(ValueError):
    """No plan fits."""


class _CannotCompile(Exception):
    """XLA cannot compile the function here, or does not report its memory."""


def find_plan(
    call: TracedLoss, shapes: Sequence[Any], max_bytes: int, verify: bool | None, scale: float, workers: int
) -> Plan:
    """Returns the plan with the least work that fits.

    Args:
      call: the traced function, with the splits of its values marked.
      shapes: the shapes of its inputs, with their shardings.
      max_bytes: the budget, as for `fit_memory`.
      verify: whether to compile plans, as for `fit_memory`.
      scale: what estimates are multiplied by, if XLA is not asked.
      workers: the number of workers, as for `replay.run`.

    Raises:
      BudgetError: if no plan fits.
    """
    frontier = planner.plans_for(call.program, workers)
    fixed = call.fixed_bytes()
    unverified = _why_not_compile(call, shapes, fixed + int(frontier.bytes[0]), verify)
    if not unverified:
        try:
            return _find_verified_plan(call, shapes, frontier, max_bytes)
        except _CannotCompile as error:
            if verify:
                raise ValueError(f"verify=True, but {error}") from error.__cause__
            unverified = str(error)
    temporaries = np.ceil(frontier.bytes * scale).astype(np.int64)
    number = int(np.count_nonzero(fixed + temporaries <= min(max_bytes, np.iinfo(np.int64).max))) - 1
    if number < 0:
        raise _budget_error(PeakMemory(fixed, int(temporaries[0])))
    peak = PeakMemory(fixed, int(temporaries[number]))
    return Plan(frontier.segments(number), peak, unverified, fixed + int(temporaries[-1]), scale)


def _why_not_compile(call: TracedLoss, shapes: Sequence[Any], least_bytes: int, verify: bool | None) -> str:
    """Returns the reason to rely on estimates, or an empty string if plans are to be compiled.

    The answer does not depend on the budget, so the smallest budget that an error names is judged in the same way.
    """
    if verify is not None:
        return "" if verify else "verify=False"
    if any(isinstance(getattr(x.sharding, "mesh", None), jax.sharding.AbstractMesh) for x in shapes):
        return "the mesh is abstract"
    if jax.sharding.get_abstract_mesh().manual_axes or call.closes_over_tracers:
        return "the function is traced inside another"
    if least_bytes > _device_memory():
        return "the function is too large for the device here"
    if sum(1 for _ in call.program.nested()) > MAX_OPERATIONS:
        return f"the function has over {MAX_OPERATIONS:,} operations"
    return ""


def _device_memory() -> float:
    device = jax.local_devices()[0]
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float((device.memory_stats() or {}).get("bytes_limit", np.inf))


def _compile(call: TracedLoss, shapes: Sequence[Any], segments: Sequence[Segment] | None) -> PeakMemory:
    """Compiles the gradient for a plan, and returns XLA's figures for its memory."""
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
    return PeakMemory(fixed, memory.temp_size_in_bytes)


def _find_verified_plan(call: TracedLoss, shapes: Sequence[Any], frontier: Frontier, max_bytes: int) -> Plan:
    """Returns a plan that XLA finds to fit. It falls back to the smallest plans, then to the user's checkpoints."""
    peaks: dict[int, PeakMemory] = {}

    def measure(number: int) -> PeakMemory:
        if number not in peaks:
            peaks[number] = _compile(call, shapes, frontier.segments(number))
        return peaks[number]

    def plan_of(segments: tuple[Segment, ...] | None, peak: PeakMemory, estimate: float) -> Plan:
        scale = peak.temporary / estimate if estimate and peak.temporary else MARGIN
        plain = peaks.get(len(frontier) - 1, PeakMemory(peak.fixed, int(frontier.bytes[-1] * scale)))
        return Plan(segments, peak, "", plain.total, scale)

    number = _search_frontier(frontier, measure, max_bytes, call.fixed_bytes())
    if number >= 0:
        number = _use_spare_bytes(frontier, measure, max_bytes, number)
        return plan_of(frontier.segments(number), peaks[number], frontier.bytes[number])
    # These do not depend on the budget, so the smallest peak among them is found again when it is asked for.
    smallest_plans = sorted(
        {frontier.within(frontier.bytes[0] * factor) for factor in _SMALLEST_PLAN_RATIOS}, reverse=True
    )
    for number in smallest_plans:
        if measure(number).total <= max_bytes:
            return plan_of(frontier.segments(number), peaks[number], frontier.bytes[number])
    lowest = [peaks[number] for number in smallest_plans]
    if call.has_checkpoints:
        lowest.append(_compile(call, shapes, None))
        if lowest[-1].total <= max_bytes:
            return plan_of(None, lowest[-1], 0)
    raise _budget_error(min(lowest, key=lambda peak: peak.total))


def _search_frontier(frontier: Frontier, measure: Callable[[int], PeakMemory], max_bytes: int, fixed: int) -> int:
    """Returns the index of the best plan that was found to fit, or -1. Each peak from XLA corrects the next guess."""
    fits = -1
    fails = len(frontier)
    estimate = (max_bytes - fixed) / _USUAL_RATIO
    for _ in range(_MAX_TRIALS):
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
            if fits < 0:
                estimate *= 0.98  # Nothing fits yet, so aim a little below the budget.
    return fits


def _use_spare_bytes(frontier: Frontier, measure: Callable[[int], PeakMemory], max_bytes: int, fits: int) -> int:
    """Returns the index `fits`, or that of a better plan from one more trial.

    XLA's peak does not always rise with the estimate. So one plan that was underestimated can end the search far below
    the budget, though later ones fit. This trial goes only by the ratio of the plan that fits.
    """
    peak = measure(fits)
    growth = (max_bytes - peak.fixed) / max(peak.temporary, 1)
    if growth < _SPARE_RATIO:
        return fits
    least_work = frontier.work[frontier.within(frontier.bytes[fits] * growth)]
    # Of the plans with about that work, the smallest is the likeliest to fit.
    number = int(np.count_nonzero(frontier.work > (1 + _MIN_GAIN) * least_work))
    is_worthwhile = frontier.work[number] < (1 - _MIN_GAIN) * frontier.work[fits]
    return number if is_worthwhile and measure(number).total <= max_bytes else fits


def _next_trial(frontier: Frontier, estimate: float, fits: int, fails: int) -> int | None:
    """Returns a plan between one that fits and one that does not, near the estimate at which the budget is reached."""
    last = len(frontier) - 1
    if fits < last < fails and frontier.bytes[last] <= 1.3 * estimate:
        return last
    number = min(frontier.within(estimate), fails - 1)
    if fits < 0:
        return number if number >= 0 else None
    worthwhile = int(np.count_nonzero(frontier.work >= (1 - _MIN_GAIN) * frontier.work[fits]))
    number = max(number, worthwhile)
    return number if number < fails and frontier.bytes[number] <= 1.1 * estimate else None


def _budget_error(smallest: PeakMemory) -> BudgetError:
    return BudgetError(
        f"max_bytes cannot be met: the smallest budget possible is {smallest.total} bytes "
        f"({format_bytes(smallest.total)}) on each device. The arguments, results and gradients take "
        f"{format_bytes(smallest.fixed)} of that. For less, use a smaller batch or shard over more devices"
    )
