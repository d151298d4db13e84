"""The accelerators that the kernels serve, and which one a program is being lowered for."""

import dataclasses
import re

import jax
from jax.extend.backend import get_default_device

KIB = 1 << 10
MIB = 1 << 20


class UnsupportedKernel(Exception):
    """A kernel cannot serve this chip or these shapes, so XLA has to."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """A GPU or TPU, as far as the kernels need to know it.

    Attributes:
      name: such as `sm_90` or `v5e`.
      family: the kernels that serve it: `"tpu"`, `"wgmma"` or `"mma"` (both Mosaic GPU), or `"triton"`.
      memory: the bytes of shared memory that a block may use, or of a TPU core's VMEM.
      cores: the number of a GPU's multiprocessors.
    """

    name: str
    family: str
    memory: int
    cores: int = 1

    @property
    def has_copy_engine(self) -> bool:
        """Whether hardware copies tiles to shared memory. Before Hopper, a GPU's threads do that themselves."""
        return not self.name.startswith("sm_8")


# Shared memory per block is from the CUDA programming guide. Cores are those of a typical card.
_GPUS = {
    "sm_80": (163, 108),
    "sm_86": (99, 72),
    "sm_87": (163, 16),
    "sm_89": (99, 128),
    "sm_90": (227, 132),
    "sm_100": (227, 148),
    "sm_103": (227, 148),
    "sm_120": (99, 170),
    "sm_121": (99, 48),
}
_TPUS = {"v4": 16, "v5e": 128, "v5p": 64, "v6e": 128, "7x": 64}
_TPU_KINDS = {"v5 lite": "v5e", "v5": "v5p", "v6 lite": "v6e", "v4 lite": "v4"}
# Mosaic GPU gained `mma` and copies for chips before Hopper in this version.
HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)


def named(name: str) -> Chip:
    """Returns the chip of this name, and raises `UnsupportedKernel` if there is no kernel for it."""
    if name in _TPUS:
        return Chip(name, "tpu", _TPUS[name] * MIB)
    if name not in _GPUS:
        raise UnsupportedKernel(f"there is no kernel for the chip {name!r}, only for {', '.join([*_GPUS, *_TPUS])}")
    memory, cores = _GPUS[name]
    mosaic_family = "wgmma" if name == "sm_90" else "mma"
    return Chip(name, mosaic_family if HAS_MOSAIC else "triton", memory * KIB, cores)


def for_platform(platform: str) -> Chip:
    """Returns the chip of the abstract mesh or the default device. Without either it is an sm_90 or a v5e."""
    device = get_default_device()
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    kind = (abstract or device).device_kind
    if platform in ("tpu", "cpu"):
        version = kind.removeprefix("TPU").strip() if kind.startswith("TPU") else "v5e"
        return named(_TPU_KINDS.get(version, version))
    if platform != "cuda":
        raise UnsupportedKernel("there is no kernel for this platform")
    if kind == device.device_kind and (capability := getattr(device, "compute_capability", None)):
        chip = named(f"sm_{capability.replace('.', '')}")
        return dataclasses.replace(chip, cores=getattr(device, "core_count", chip.cores))
    if kind == "cpu" or re.search(r"H[12]00", kind):
        return named("sm_90")
    # Mosaic takes any absent GPU for an sm_90, and Triton reads the mesh. This chip has the least memory.
    return dataclasses.replace(named("sm_86"), family="triton")


def present() -> Chip | None:
    """Returns the chip of the default device, or None if that is a CPU."""
    platform = get_default_device().platform
    return None if platform == "cpu" else for_platform("cuda" if platform == "gpu" else platform)
