"""`jaxaccel devices --check`: a trial of every Pallas kernel on a device, and its report."""

import functools
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.command.process import tell
from jaxaccel.display.table import Table
from jaxaccel.formats.array import Split
from jaxaccel.kernels import attention, matmul, norm
from jaxaccel.kernels.pallas import chips, guard, planner, trial
from jaxaccel.kernels.pallas.matmul import problem_of
from jaxaccel.kernels.pallas.schedule import SERVED
from jaxaccel.kernels.pallas.trial import Call, Verdict
from jaxaccel.kernels.primitive import Kernel

WIDTH = 4096
ROWS = (1, 32, 512)
"""Decoding, a batch and a prompt. Between them they reach each of a chip's matmul kernels."""
SLOTS = 2048
HEADS = {"bfloat16": (32, 8, 128), "float16": (32, 32, 80), "float32": (12, 12, 64)}
"""Query heads, key heads and the head size, by dtype."""

Finding = tuple[str, Verdict]
"""The family of a schedule, and the verdict on it."""


def accelerators() -> list[tuple[Any, chips.Chip]]:
    """Returns one device of each kind that has Pallas kernels, with its chip.

    Raises:
      ValueError: if there is none.
    """
    found: dict[str, tuple[Any, chips.Chip]] = {}
    reason = "JAX finds no GPU or TPU"
    for device in jax.local_devices():
        try:
            with jax.default_device(device):
                chip = chips.present()
        except chips.UnsupportedKernel as error:
            reason = str(error)
            continue
        if chip is not None:
            found.setdefault(device.device_kind, (device, chip))
    if not found:
        raise ValueError(f"there are no Pallas kernels to check: {reason}")
    return list(found.values())


def check(device: Any, chip: chips.Chip) -> list[Finding]:
    """Returns a new verdict on each kernel. It names each on standard error first, since a compiler may abort."""
    findings = []
    for family, call in _calls(chip):
        shapes = " ".join(f"{like.dtype}{list(like.shape)}" for like in call.types[:2])
        tell(f"checking {call.name} ({family}) {shapes} {' '.join(map(str, call.params.values()))}")
        findings.append((family, trial.apart(device, functools.partial(trial.judge, call, timed=True))))
    return findings


def faults(findings: Sequence[Finding]) -> int:
    """Returns how many kernels were not shown to be right. One that is only slower is no fault."""
    return sum(verdict.outcome not in ("right", "slower") for _, verdict in findings)


def report(device: Any, chip: chips.Chip, findings: Sequence[Finding]) -> Table:
    """Returns the findings, with the versions that a bug report needs."""
    rows = []
    for family, verdict in findings:
        error = "" if verdict.error is None else f"{verdict.error:.2g}"
        times = ("" if time is None else f"{time * 1e6:.1f}" for time in (verdict.seconds, verdict.xla_seconds))
        rows.append((verdict.title, family, verdict.outcome, error, *times))
    versions = guard.versions(device) | {"Python": platform.python_version()}
    summary = [", ".join(f"{name} {version}" for name, version in versions.items()), platform.platform()]
    notes = ["An error of 1 is the most that rounding explains."]
    notes += [f"{verdict.title}: {verdict.failure}" for _, verdict in findings if verdict.failure]
    title = f"Pallas kernels on {device.device_kind} ({chip.name}): {len(rows) - faults(findings)} of {len(rows)} right"
    columns = "call", "kernel", "outcome", "error", "Pallas us", "XLA us"
    return Table(title, columns, rows, notes, numbers=(3, 4, 5), max_rows=len(rows), summary=summary)


def _calls(chip: chips.Chip) -> Iterator[tuple[str, Call]]:
    array = jax.ShapeDtypeStruct
    few_and_many = sorted({ROWS[0], ROWS[-1]})
    for format in SERVED:
        for rows in ROWS:
            yield _matmul(chip, format, array((rows, WIDTH), jnp.bfloat16), "int8")
        for rows in few_and_many:
            yield _matmul(chip, format, array((rows, WIDTH), jnp.float32), "float")
    yield _matmul(chip, SERVED[0], array((2, 3, WIDTH - 7), jnp.float16), "int8", stack=(2,))
    if chip.family == "triton":  # It has only the matmul.
        return
    family = "tpu" if chip.family == "tpu" else "mosaic"
    for rows in few_and_many:
        for dtype, (heads, kv_heads, size) in HEADS.items():
            cache = array((2, SLOTS, kv_heads, size), dtype)
            types = array((2, rows, heads, size), dtype), cache, cache, array((2,), jnp.int32)
            yield family, _call(attention.kernel, chip, types, causal=True, scale=size**-0.5)
        row_types = array((rows, WIDTH), jnp.bfloat16), array((WIDTH,), jnp.float32)
        yield family, _call(norm.kernel, chip, row_types, epsilon=1e-6)


def _matmul(chip: chips.Chip, format: str, x: Any, mode: str, stack: tuple[int, ...] = ()) -> tuple[str, Call]:
    inputs = x.shape[-1]
    weight = Split((*stack, inputs, inputs), (len(stack),), tuple(range(len(stack)))).abstract(format, jnp.float32)
    layer = jax.ShapeDtypeStruct(stack, jnp.int32)
    schedule = planner.choose(chip, problem_of(x, layer, format, mode, inputs), None)
    types = x, weight.codes, weight.scales, weight.exponent, layer
    return schedule.kernel, _call(matmul.kernel, chip, types, format=format, mode=mode, width=inputs, rotated=False)


def _call(kernel: Kernel, chip: chips.Chip, types: Sequence[Any], **params: Any) -> Call:
    pallas = functools.partial(kernel._pallas, chip=chip, hints=None, interpret=False, **params)
    return Call(kernel.primitive.name, pallas, kernel._xla, types, params)
