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
    """Raises `ValueError` unless `name` has the form of a device's name. It does not look for the device."""
    if not (isinstance(name, str) and re.fullmatch(r"auto|metal|(cpu|cuda|tpu)(:[0-9]+)?", name)):
        raise ValueError(f"a device is 'auto', 'cpu', 'cuda:N', 'tpu:N' or 'metal', not {name!r}")


def _of_kind(kind: str) -> list[Any]:
    for backend in _BACKENDS[kind]:
        try:
            return list(jax.local_devices(backend=backend))
        except RuntimeError:
            continue
    return []


def _devices_by_name() -> dict[str, Any]:
    """Returns this process's devices by name. The first CPU and the first Metal device have no number."""
    named = {}
    for kind in _BACKENDS:
        for number, device in enumerate(_of_kind(kind)):
            name = kind if kind in ("cpu", "metal") and number == 0 else f"{kind}:{number}"
            named[name] = device
    return named


def find(name: str) -> Any:
    """Returns the device with a name such as `"cuda:1"`, or raises `ValueError`.

    `"auto"` is the first TPU or NVIDIA GPU, or else the CPU. It is never Metal, which has none of our kernels.
    """
    check_name(name)
    kind, _, number = name.partition(":")
    found = (_of_kind("tpu") or _of_kind("cuda") or _of_kind("cpu")) if kind == "auto" else _of_kind(kind)
    if int(number or 0) >= len(found):
        plug_in = {"metal": "jax-mps", "cuda": "jax[cuda13]", "tpu": "jax[tpu]"}.get(kind)
        advice = f". JAX finds one only with {plug_in} installed" if plug_in and not found else ""
        raise ValueError(f"there is no device {name!r}; this machine has {', '.join(_devices_by_name())}{advice}")
    return found[int(number or 0)]


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """What one device can do. A field is None if the device does not report it.

    Attributes:
      name: its name for `Runtime`, such as `"cpu"` or `"cuda:0"`.
      kind: its model, as in `jax.Device.device_kind`.
      dtypes: the dtypes in which it computed a test matmul, and `"tf32"` if it rounded float32 to that on request.
      memory_bytes: the machine's memory for a CPU, and the memory that JAX may use for an accelerator.
      compute_units: the CPU cores that this process may use, a GPU's multiprocessors, or a TPU's cores.
      unified_memory: whether it reads the host's arrays without a copy.
      kernels: what a packed matmul runs on it: `"native"` with an instruction set, `"pallas"` with a chip, or `"xla"`.
    """

    name: str
    kind: str
    dtypes: tuple[str, ...]
    memory_bytes: int | None
    compute_units: int | None
    unified_memory: bool | None
    kernels: str


class Devices(Tabular, tuple[Capabilities, ...]):
    """A tuple of `Capabilities` that prints as a table. `devices` returns one."""

    def table(self) -> Table:
        """Shows what the devices can do.

        Returns:
          A table with a row for each device.
        """
        columns = "device", "kind", "memory", "compute units", "unified memory", "kernels", "dtypes"
        return Table("Devices", columns, [_table_row(device) for device in self])


def _table_row(device: Capabilities) -> list[object]:
    memory = format_bytes(device.memory_bytes) if device.memory_bytes else "unknown"
    units = device.compute_units or "unknown"
    unified = {None: "unknown", True: "yes", False: "no"}[device.unified_memory]
    return [device.name, device.kind, memory, units, unified, device.kernels, " ".join(device.dtypes)]


def devices() -> Devices:
    """Asks each of this process's devices what it can do, and runs a small matmul on it in each dtype.

    Returns:
      The `Capabilities` of each device, in a tuple that prints as a table.
    """
    return Devices(_query(name, device) for name, device in _devices_by_name().items())


def _query(name: str, device: Any) -> Capabilities:
    dtypes = tuple(dtype for dtype in _DTYPES if _can_multiply(device, dtype))
    if _rounds_to_tf32(device):
        dtypes += ("tf32",)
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
    except chips.UnsupportedKernel:
        return "xla"
    return f"pallas {chip.family} {chip.name}"


def _scaled_identity(device: Any, value: float, dtype: str, **options: Any) -> float | None:
    """Returns a diagonal element of `(value * I) @ I` as the device computes it, or None if it cannot."""
    try:
        operands = jax.device_put([(np.eye(128) * x).astype(jnp.dtype(dtype)) for x in (value, 1)], device)
        return float(np.asarray(jax.jit(lambda a, b: lax.dot(a, b, **options))(*operands))[0, 0])
    except (RuntimeError, ValueError, TypeError, NotImplementedError):
        return None


def _can_multiply(device: Any, dtype: str) -> bool:
    return _scaled_identity(device, 3, dtype, preferred_element_type="int32" if dtype == "int8" else "float32") == 3


def _rounds_to_tf32(device: Any) -> bool:
    # TF32 keeps the first of these small bits. float32 keeps both, and bfloat16 neither.
    result = _scaled_identity(device, 1 + 2**-9 + 2**-15, "float32", precision=lax.DotAlgorithmPreset.TF32_TF32_F32)
    return result == 1 + 2**-9
