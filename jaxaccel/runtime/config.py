"""`Runtime`: where and how a text pipeline runs."""

import dataclasses
import os
from typing import Literal, get_args

import jax

from jaxaccel.kernels.checks import check_count
from jaxaccel.runtime import devices
from jaxaccel.runtime.mesh import check_mesh

Placement = Literal["device", "host", "disk"]
PLACEMENTS = get_args(Placement)
FAST_MATH = {
    # NaN and Inf stay what they are, so that logits that overflow are still noticed.
    "cpu": {
        "xla_cpu_enable_fast_math": True,
        "xla_cpu_fast_math_honor_nans": True,
        "xla_cpu_fast_math_honor_infs": True,
    },
    "gpu": {"xla_gpu_ftz": True},
}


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
        tunable = devices.find("auto").platform in FAST_MATH
        return cls(max_batch=64, optimization_level=3 if tunable else None, fast_math=tunable)
