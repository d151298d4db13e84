"""Choosing the schedule of a packed matmul."""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxaccel.formats.sizes import ceil_div, next_power_of_two
from jaxaccel.formats.spec import FORMATS, PANEL
from jaxaccel.kernels import checks
from jaxaccel.kernels.pallas import cache, chips
from jaxaccel.kernels.pallas.chips import Chip
from jaxaccel.kernels.pallas.limits import Hints, ScheduleError
from jaxaccel.kernels.pallas.schedule import (
    QUAD_INPUTS,
    SERVED,
    SPAN,
    NarrowSchedule,
    Problem,
    Schedule,
    TpuSchedule,
    TritonSchedule,
    WideSchedule,
)

FEW_ROWS = 32
NARROW_ROWS = 16


def choose(chip: Chip, problem: Problem, hints: Hints | None) -> Schedule:
    """Returns a schedule from the hints, then from the cache, then from the heuristic."""
    hints = hints or {}
    try:
        return _first_that_fits(chip, problem, cache.read(problem.key(chip)) | hints)
    except ScheduleError:  # What was tuned need not fit with what is asked for.
        return _first_that_fits(chip, problem, hints)


def _first_that_fits(chip: Chip, problem: Problem, hints: Hints) -> Schedule:
    """Returns the first of the heuristic's schedules that keeps the hints and fits."""
    options = [_with_hints(option, hints) for option in _preferred(chip, problem)]
    valid = [option for option in options if _is_valid(option)]
    if not valid:
        options[-1].check()
    # A single stage overlaps nothing, so it is the last resort.
    valid = [option for option in valid if option.stages > 1] or valid
    relaxed = [option for option in valid if not option.high_pressure]
    return relaxed[0] if relaxed else min(valid, key=lambda option: option.shared_bytes)


def candidates(chip: Chip, problem: Problem) -> list[Schedule]:
    """Returns what `autotune` times: the heuristic's choice, and those that differ from it in one hint."""
    first = _first_that_fits(chip, problem, {})
    found = [first]
    for name, value in first.hints.items():
        others = (value - 1, value + 1) if name == "stages" else (value // 2, value * 2)
        found += [_with_hints(first, {name: other}) for other in others if other and name != "swizzle"]
    return [option for option in found if _is_valid(option)]


def summary(
    hints: Hints, format: str, rows: int, inputs: int, outputs: int, activations: str, chip: str | None
) -> Schedule:
    """Checks the arguments of `KernelHints.summary`, and returns its schedule."""
    if format not in SERVED:
        raise ValueError(f"summary: unknown format {format!r}; choose from {', '.join(SERVED)}")
    for name, size in (("rows", rows), ("inputs", inputs), ("outputs", outputs)):
        checks.check_count(name, size, least=1)
    checks.check_activations("summary", activations)
    try:
        target = chips.named(chip) if chip else chips.present() or chips.named("sm_90")
    except chips.UnsupportedKernel as error:
        raise ValueError(f"summary: {error}") from None
    terms = 3 if activations == "float" else 1
    return choose(target, Problem(FORMATS[format], rows, inputs, outputs, terms), hints)


def _with_hints(schedule: Schedule, hints: Hints) -> Schedule:
    followed = {name: value for name, value in hints.items() if name in schedule.hints}
    return dataclasses.replace(schedule, **followed)  # type: ignore[arg-type]


def _is_valid(schedule: Schedule) -> bool:
    try:
        schedule.check()
    except ScheduleError:
        return False
    return True


def _preferred(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    """Yields schedules from the best to the smallest."""
    if chip.family == "tpu":
        yield from _for_tpu(chip, problem)
    elif chip.family == "triton":
        yield from _for_triton(chip, problem)
    else:
        if problem.rows <= NARROW_ROWS:
            yield from _narrow(chip, problem)
        yield from _wide(chip, problem)


def _tile_rows(problem: Problem, least: int, most: int) -> int:
    return min(max(next_power_of_two(problem.rows), least), most)


def _for_tpu(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    # Large tiles hide the cost of a step, and even ones waste nothing on padding.
    spans = max(n for n in range(1, 9 if problem.rows <= FEW_ROWS else 5) if problem.spans % n == 0)
    panels = max(n for n in range(1, 9) if problem.columns // PANEL % n == 0)
    yield TpuSchedule(chip, problem, _tile_rows(problem, 16, 512), panels * PANEL, spans * SPAN, 2)
    yield TpuSchedule(chip, problem, _tile_rows(problem, 16, 128), PANEL, SPAN, 2)


def _for_triton(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    few = problem.rows <= FEW_ROWS
    bits = problem.spec.bits
    rows = _tile_rows(problem, 16, 32 if problem.terms > 1 else 64)
    # A step of a whole span reads its scales once. With many rows the activations of a span would not fit.
    depths = [SPAN >> n for n in range(4) if 1 << n <= bits and (few or n or bits < 4)]
    for inputs, stages in itertools.product(depths, (3, 2, 1)):
        yield TritonSchedule(chip, problem, rows, 64, inputs, stages, occupancy=3 if few else 2)


def _narrow(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    blocks = problem.batch * problem.columns // 32
    warpgroups = min(next_power_of_two(ceil_div(3 * chip.cores, blocks)), next_power_of_two(problem.spans))
    for most in (4, 2, 1):
        yield NarrowSchedule(chip, problem, _tile_rows(problem, 8, 16), 32, min(warpgroups, most) * SPAN, 2)


def _wide(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    if chip.family == "wgmma" and problem.terms == 1 and problem.rows > 64:
        for most, stages in ((256, 3), (128, 4)):
            option = WideSchedule(chip, problem, _tile_rows(problem, 8, most), PANEL, QUAD_INPUTS, stages, 128, 1)
            if most == 128 or option.tiles >= chip.cores:
                yield option
    rows = _tile_rows(problem, 8, 32 if problem.terms > 1 else 64)
    for columns, stages in itertools.product((PANEL, 64), (3, 2, 1)):
        yield WideSchedule(chip, problem, rows, columns, QUAD_INPUTS, stages, 128, 2)
