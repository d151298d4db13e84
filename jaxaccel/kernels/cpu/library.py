"""Loading the native library, and choosing its instruction set."""

import ctypes
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax

ISA_VARIABLE = "JAXACCEL_CPU_ISA"
TARGETS = {
    "jaxaccel_matmul": "jaxaccel_matmul_v1",
    "jaxaccel_attention": "jaxaccel_attention_v1",
    "jaxaccel_strided_attention": "jaxaccel_strided_attention_v1",
    "jaxaccel_rms_norm": "jaxaccel_rms_norm_v1",
    "jaxaccel_products": "jaxaccel_products_v1",
    "jaxaccel_convolution": "jaxaccel_convolution_v1",
    "jaxaccel_cached_attention": "jaxaccel_cached_attention_v1",
}
"""For each function of the library, the name that programs call it by.

Exported programs store these names. So a function whose operands, attributes or results change their meaning needs a
new one.
"""


@functools.cache
def _register() -> ctypes.CDLL | str:
    """Makes the library's functions known to XLA. Returns the library, or the reason that there is none."""
    spec = importlib.util.find_spec("jaxaccel.kernels.cpu._native")
    if spec is None or spec.origin is None:
        return "jaxaccel was installed without its native kernels; reinstall it with GCC or Clang on the PATH"
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return f"jaxaccel's native kernels do not load ({error}); reinstall it on this machine"
    library.jaxaccel_supported_isa.restype = library.jaxaccel_active_isa.restype = ctypes.c_char_p
    library.jaxaccel_select_isa.restype = ctypes.c_bool
    if forced := os.environ.get(ISA_VARIABLE):
        library.jaxaccel_select_isa(forced.encode())  # A wrong name is an error of the first use, not of the import.
    for function, target in TARGETS.items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, function)), platform="cpu")
    return library


@functools.cache
def _open() -> ctypes.CDLL | str:
    """Returns what `_register` does, with the instruction set that the environment names at the first use."""
    library = _register()
    if not isinstance(library, str) and (forced := os.environ.get(ISA_VARIABLE)):
        _select(library, forced)
    return library


def why_unavailable() -> str | None:
    """Returns the reason that the native kernels cannot run, or None if they can."""
    library = _open()
    return library if isinstance(library, str) else None


def _library() -> ctypes.CDLL:
    library = _open()
    if isinstance(library, str):
        raise RuntimeError(library)
    return library


def _supported(library: ctypes.CDLL) -> list[str]:
    names = itertools.takewhile(bool, map(library.jaxaccel_supported_isa, itertools.count()))
    return [name.decode() for name in names]


def _select(library: ctypes.CDLL, name: str) -> None:
    if not library.jaxaccel_select_isa(name.encode()):
        raise ValueError(f"{ISA_VARIABLE}: this CPU cannot run {name!r}; it can run {', '.join(_supported(library))}")


def supported_isas() -> list[str]:
    """Returns the instruction sets that this CPU can run, the fastest first."""
    return _supported(_library())


def active_isa() -> str:
    """Returns the name of the instruction set that the kernels use."""
    return str(_library().jaxaccel_active_isa().decode())


def select_isa(name: str) -> None:
    """Switches to another instruction set at once, also in programs that are compiled already."""
    _select(_library(), name)


def call(function: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    """Returns a native function whose result is one float32 array of this shape."""
    _library()
    return jax.ffi.ffi_call(TARGETS[function], jax.ShapeDtypeStruct(shape, "float32"))


# A deserialized program calls the library without passing through any of our Python.
_register()
