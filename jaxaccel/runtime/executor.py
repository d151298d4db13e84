"""Compiling and running a text pipeline's programs as its `Runtime` says."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxaccel.runtime import devices
from jaxaccel.runtime.config import FAST_MATH, Runtime
from jaxaccel.runtime.mesh import REPLICATED_SPEC, DeviceGroup, replicated

_PROFILER_LOCK = threading.Lock()

_LAUNCH_LOCK = threading.Lock()
"""Orders launches on a mesh. Devices that got two threads' programs in different orders would deadlock."""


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
        if (runtime.fast_math or level is not None) and platform not in FAST_MATH:
            raise ValueError(f"fast_math and optimization_level exist for a CPU and a GPU, and not for {platform}")
        if runtime.placement == "host" and platform == "cpu":
            raise ValueError("a CPU has no memory apart from the host's; to save memory, use placement='disk'")
        self._options: dict[str, Any] = {}
        if level is not None:
            self._options["xla_backend_optimization_level"] = int(level)
        if runtime.fast_math:
            self._options |= FAST_MATH[platform]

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
