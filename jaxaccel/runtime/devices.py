"""Finding a device by name, and asking it what it can do."""

import dataclasses
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas import chips

_BACKENDS = {"tpu": ("tpu",), "cuda": ("cuda",), "metal": ("mps", "METAL"), "cpu": ("cpu",)}
_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8")


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"auto|metal|(cpu|cuda|tpu)(:[0-9]+)?", name)):
        raise ValueError(f"a device is 'auto', 'cpu', 'cuda:N', 'tpu:N' or 'metal', not {name!r}")


def _of_kind(kind: str) -> list[Any]:
    for backend in _BACKENDS[kind]:
        try:
            return list(jax.local_devices(backend=backend))
        except RuntimeError:
            continue
    return []


def _named() -> dict[str, Any]:
    found = ((kind, number, device) for kind in _BACKENDS for number, device in enumerate(_of_kind(kind)))
    return {kind if kind in ("cpu", "metal") and not n else f"{kind}:{n}": device for kind, n, device in found}


def find(name: str) -> Any:
    """`"auto"` is the first TPU or NVIDIA GPU, or else the CPU, whose kernels a Metal plug-in does not have."""
    check_name(name)
    kind, _, number = name.partition(":")
    found = (_of_kind("tpu") or _of_kind("cuda") or _of_kind("cpu")) if kind == "auto" else _of_kind(kind)
    if int(number or 0) >= len(found):
        plug_in = {"metal": "jax-mps", "cuda": "jax[cuda13]", "tpu": "jax[tpu]"}.get(kind)
        advice = f". JAX finds one only with {plug_in} installed" if plug_in and not found else ""
        raise ValueError(f"there is no device {name!r}; this machine has {', '.join(_named())}{advice}")
    return found[int(number or 0)]


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """What a device answered. None stands for what it does not tell.

    Attributes:
      dtypes: those in which it gave a matrix product, and `tf32` if it rounded float32 to that on request.
      compute_units: the cores that this process may use, a GPU's multiprocessors, or a TPU's cores.
      unified_memory: whether it reads the host's arrays where they lie.
      kernels: the code that a packed matmul becomes.
    """

    name: str
    kind: str
    dtypes: tuple[str, ...]
    memory_bytes: int | None
    compute_units: int | None
    unified_memory: bool | None
    kernels: str


class Devices(Tabular, tuple[Capabilities, ...]):
    """A tuple of `Capabilities` that prints as a table."""

    def table(self) -> Table:
        def cells(d: Capabilities) -> list[object]:
            unified = None if d.unified_memory is None else "yes" if d.unified_memory else "no"
            told = d.memory_bytes and format_bytes(d.memory_bytes), d.compute_units, unified
            return [d.name, d.kind, *(value or "unknown" for value in told), d.kernels, " ".join(d.dtypes)]

        columns = "device", "kind", "memory", "compute units", "unified memory", "kernels", "dtypes"
        return Table("Devices", columns, list(map(cells, self)))


def devices() -> Devices:
    """The `Capabilities` of each of this process's devices. They print as a table."""
    return Devices(_ask(name, device) for name, device in _named().items())


def _ask(name: str, device: Any) -> Capabilities:
    dtypes = (*(dtype for dtype in _DTYPES if _multiplies(device, dtype)), *["tf32"] * _rounds_to_tf32(device))
    if device.platform != "cpu":
        memory = (device.memory_stats() or {}).get("bytes_limit")
        units = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
        return Capabilities(name, device.device_kind, dtypes, memory, units, None, _accelerator_kernels(name, device))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
    units = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    kernels = "xla" if library.why_unavailable() else f"native {library.active_isa()}"
    return Capabilities(name, device.device_kind, dtypes, memory, units, True, kernels)


def _accelerator_kernels(name: str, device: Any) -> str:
    try:
        with jax.default_device(device):
            chip = chips.for_platform(name.partition(":")[0])
    except chips.Unserved:
        return "xla"
    return f"pallas {chip.family} {chip.name}"


def _product(device: Any, value: float, dtype: str, **options: Any) -> float | None:
    """`value` times the identity, or None if the device cannot compute it."""
    try:
        operands = jax.device_put([(np.eye(128) * x).astype(jnp.dtype(dtype)) for x in (value, 1)], device)
        return float(np.asarray(jax.jit(lambda a, b: lax.dot(a, b, **options))(*operands))[0, 0])
    except (RuntimeError, ValueError, TypeError, NotImplementedError):
        return None


def _multiplies(device: Any, dtype: str) -> bool:
    return _product(device, 3, dtype, preferred_element_type="int32" if dtype == "int8" else "float32") == 3


def _rounds_to_tf32(device: Any) -> bool:
    # TF32 keeps the first of these small bits. float32 keeps both, and bfloat16 neither.
    return _product(device, 1 + 2**-9 + 2**-15, "float32", precision=lax.DotAlgorithmPreset.TF32_TF32_F32) == 1 + 2**-9
