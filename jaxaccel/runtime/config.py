"""`Runtime`: where and how a text pipeline runs."""

import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import jax
import numpy as np

from jaxaccel.kernels.checks import check_count
from jaxaccel.runtime import devices
from jaxaccel.runtime.mesh import REPLICATED_SPEC, DeviceGroup, check_mesh, replicated

Placement = Literal["device", "host", "disk"]
PLACEMENTS = get_args(Placement)
_FAST_MATH = {
    # NaN and Inf stay what they are, so that logits that overflow are still noticed.
    "cpu": {
        "xla_cpu_enable_fast_math": True,
        "xla_cpu_fast_math_honor_nans": True,
        "xla_cpu_fast_math_honor_infs": True,
    },
    "gpu": {"xla_gpu_ftz": True},
}

_PROFILER_LOCK = threading.Lock()

_LAUNCH_LOCK = threading.Lock()
"""Orders launches on a mesh. Devices that got two threads' programs in different orders would deadlock."""


@dataclasses.dataclass(frozen=True)
class Runtime:
    """Where and how a text pipeline runs. Pass it as `runtime=`.

    A setting that the device's platform lacks is an error when the model is loaded.

    Attributes:
      device: `"cpu"`, `"cuda:N"`, `"tpu:N"`, `"metal"`, or `"auto"` for the first TPU or NVIDIA GPU, or else the CPU.
      max_batch: the most texts in one compiled call. The default is 8 for generation, and 32 for classification and
        embedding.
      optimization_level: XLA's `xla_backend_optimization_level` on a CPU or GPU, from 0 to 3.
      fast_math: whether to set XLA's `xla_cpu_enable_fast_math` or `xla_gpu_ftz`. Our own kernels stay as they are.
      placement: where a decoder's layers are kept. From `"host"` memory or a temporary file on `"disk"`, each is moved
        to the device while the one before it computes.
      profile_dir: a folder in which each call leaves a `jax.profiler` trace.
      mesh: a mesh to use in place of `device`. A decoder's weights and cache are sharded over all its devices.

    Raises:
      ValueError: if a setting is none of its choices, or `mesh` is combined with `device` or `placement`.
      TypeError: if `mesh` is not a `jax.sharding.Mesh`.
    """

    device: str = "auto"
    max_batch: int | None = None
    optimization_level: int | None = None
    fast_math: bool = False
    placement: Placement = "device"
    profile_dir: str | os.PathLike[str] | None = None
    mesh: jax.sharding.Mesh | None = None

    def __post_init__(self) -> None:
        devices.check_name(self.device)
        if self.max_batch is not None:
            check_count("max_batch", self.max_batch, least=1)
        for name, choices in {
            "optimization_level": (None, 0, 1, 2, 3),
            "fast_math": (False, True),
            "placement": PLACEMENTS,
        }.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.mesh is not None:
            check_mesh(self.mesh)
            if self.device != "auto":
                raise ValueError(f"give either mesh or device={self.device!r}, since the mesh names its devices")
            if self.placement != "device":
                raise ValueError(
                    f"a mesh keeps every layer on its devices, so it takes no placement={self.placement!r}"
                )

    @classmethod
    def apple_silicon(cls) -> "Runtime":
        """A preset for a Mac. It uses the CPU, since packed weights have NEON kernels and no Metal ones.

        Returns:
          `Runtime("cpu", max_batch=16)`.
        """
        return cls("cpu", max_batch=16)

    @classmethod
    def discrete_gpu(cls) -> "Runtime":
        """A preset for large batches on the first NVIDIA GPU.

        Returns:
          `Runtime("cuda:0", max_batch=64)`.
        """
        return cls("cuda:0", max_batch=64)

    @classmethod
    def low_memory(cls) -> "Runtime":
        """A preset for a model that does not fit in memory. It reads each layer from disk as it is needed.

        Returns:
          `Runtime(max_batch=1, placement="disk")`.
        """
        return cls(max_batch=1, placement="disk")

    @classmethod
    def max_performance(cls) -> "Runtime":
        """A preset for throughput on the device that `"auto"` finds.

        Returns:
          A runtime with `max_batch=64`. On a CPU or GPU it also has `optimization_level=3` and `fast_math=True`.
        """
        tunable = devices.find("auto").platform in _FAST_MATH
        return cls(max_batch=64, optimization_level=3 if tunable else None, fast_math=tunable)


class Executor:
    """Compiles functions and places arrays as a `Runtime` says.

    Attributes:
      runtime: the settings.
      group: the devices of the runtime's mesh, or None without a mesh.
      device: the runtime's device, or this process's first device in the mesh.
    """

    def __init__(self, runtime: Runtime | None) -> None:
        if not isinstance(runtime, Runtime | None):
            raise TypeError(f"runtime must be a jaxaccel.Runtime, not {type(runtime).__name__}")
        runtime = runtime or Runtime()
        self.runtime = runtime
        self.group = None if runtime.mesh is None else DeviceGroup(runtime.mesh)
        self.device = next(iter(self.group.local.values())) if self.group else devices.find(runtime.device)
        platform = self.device.platform
        level = runtime.optimization_level
        if (runtime.fast_math or level is not None) and platform not in _FAST_MATH:
            raise ValueError(f"fast_math and optimization_level exist for a CPU and a GPU, and not for {platform}")
        if runtime.placement == "host" and platform == "cpu":
            raise ValueError("a CPU has no memory apart from the host's; to save memory, use placement='disk'")
        self._options: dict[str, Any] = {}
        if level is not None:
            self._options["xla_backend_optimization_level"] = int(level)
        if runtime.fast_math:
            self._options |= _FAST_MATH[platform]

    @property
    def is_distributed(self) -> bool:
        """Whether other processes have devices in the mesh."""
        return self.group is not None and len(self.group.local) < self.group.mesh.size

    def jit(
        self,
        fn: Callable[..., Any],
        *,
        static_argnums: tuple[int, ...] = (),
        donate_argnums: tuple[int, ...] = (),
        in_specs: Mapping[int, Any] | None = None,
        out_specs: Any = REPLICATED_SPEC,
    ) -> Callable[..., Any]:
        """Returns `fn` jitted. On a mesh each device runs it, with specs as for `DeviceGroup.shard_map`."""
        group = self.group
        jitted = jax.jit(
            group.shard_map(fn, in_specs or {}, out_specs, static_argnums) if group else fn,
            static_argnums=static_argnums,
            donate_argnums=donate_argnums,
            compiler_options=self._options or None,
        )

        def call(*args: Any) -> Any:
            with jax.default_device(self.device):  # The kernels read their chip from the default device.
                return jitted(*args)

        def call_on_mesh(*args: Any) -> Any:
            assert group is not None
            with _LAUNCH_LOCK, jax.set_mesh(group.mesh):
                return call(*args)

        return call_on_mesh if group else call

    def put(self, x: np.ndarray) -> jax.Array:
        """Returns `x` on the device, or replicated over `group`, as an argument for a function from `jit`."""
        return replicated(x, self.group.mesh) if self.group else jax.device_put(x, self.device)

    def result(self, x: np.ndarray) -> jax.Array:
        """Returns `x` as a result for the user: on the device, or replicated over the user's own mesh."""
        return self.put(x) if self.runtime.mesh is None else replicated(x, self.runtime.mesh)

    @contextlib.contextmanager
    def profiled(self) -> Iterator[None]:
        """Traces the block into `profile_dir`, if there is one. Blocks that overlap are in the trace of the first."""
        if self.runtime.profile_dir is None or not _PROFILER_LOCK.acquire(blocking=False):
            yield
            return
        try:
            parent = os.path.expanduser(self.runtime.profile_dir)
            os.makedirs(parent, exist_ok=True)
            # The profiler names its own folders by the second.
            folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)
            with jax.profiler.trace(folder):
                yield
        finally:
            _PROFILER_LOCK.release()
