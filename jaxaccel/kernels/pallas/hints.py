"""`KernelHints`."""

import dataclasses
from typing import TYPE_CHECKING

from jaxaccel.kernels.checks import check_count

if TYPE_CHECKING:
    from jaxaccel.kernels.pallas.schedule import Schedule

_CHOICES = {"load_width": (4, 8, 16), "swizzle": (32, 64, 128)}


@dataclasses.dataclass(frozen=True)
class KernelHints:
    """How a Pallas kernel is scheduled. What is None comes from `autotune`'s cache, or else from a heuristic.

    Hints change speed, and results only by rounding. Native CPU code and XLA take no notice of them.

    Attributes:
      tile_rows: the rows of `x` that one block works on. On a TPU, attention's query rows too.
      tile_columns: the output columns of one block.
      tile_inputs: the inputs of one pipeline step; for attention, the cache slots.
      load_width: the bytes that a GPU thread of `rms_norm` loads at once: 4, 8 or 16.
      stages: how many steps are in flight, each with buffers of its own.
      swizzle: the width in bytes of a GPU's shared-memory swizzle: 32, 64 or 128, which has the fewest bank conflicts.
      occupancy: the blocks per GPU multiprocessor to aim for. Few rows are split along the inputs until there are
        that many, and the pipeline is kept shallow enough for them to fit.

    >>> KernelHints.low_latency().summary("int4", rows=1, chip="v5e").high_pressure
    False
    """

    tile_rows: int | None = None
    tile_columns: int | None = None
    tile_inputs: int | None = None
    load_width: int | None = None
    stages: int | None = None
    swizzle: int | None = None
    occupancy: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            check_count(name, value, least=1)
            if value not in _CHOICES.get(name, (value,)):
                raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value}")
            object.__setattr__(self, name, int(value))

    @classmethod
    def low_latency(cls) -> "KernelHints":
        """For decoding: many small blocks."""
        return cls(tile_rows=16, occupancy=4)

    @classmethod
    def balanced(cls) -> "KernelHints":
        return cls(tile_rows=32, occupancy=2)

    @classmethod
    def max_throughput(cls) -> "KernelHints":
        """For prompts: each unpacked weight serves many rows."""
        return cls(tile_rows=128, occupancy=1)

    def given(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, others: "KernelHints") -> "KernelHints":
        """These hints, and the others where these say nothing."""
        return dataclasses.replace(others, **self.given())

    def summary(
        self,
        format: str = "int4",
        *,
        rows: int = 1,
        inputs: int = 4096,
        outputs: int = 4096,
        activations: str = "int8",
        chip: str | None = None,
    ) -> "Schedule":
        """The schedule of a `matmul` under these hints, with its `registers`, `shared_bytes` and `high_pressure`.

        Args:
          chip: such as `"sm_80"`, `"sm_90"`, `"v5e"` or `"v6e"`. The default is this machine's, or else an sm_90.
        """
        from jaxaccel.kernels.pallas import planner  # which is built on this module

        return planner.summary(self, format, rows, inputs, outputs, activations, chip)

    def __repr__(self) -> str:
        return f"KernelHints({', '.join(f'{name}={value}' for name, value in self.given().items())})"


def check_hints(caller: str, hints: object) -> None:
    if not isinstance(hints, KernelHints | None):
        raise TypeError(f"{caller}: hints must be a KernelHints, not {type(hints).__name__}")


class Unfit(ValueError):
    """A schedule that the chip cannot run."""


def require(chip: str, name: str, value: int, *, multiple: int = 1, most: int | None = None) -> None:
    if value % multiple:
        raise Unfit(f"KernelHints: {name} must be a multiple of {multiple} on {chip}, not {value}")
    if most is not None and value > most:
        raise Unfit(f"KernelHints: {name} must be at most {most} on {chip}, not {value}")


def require_memory(chip: str, hints: KernelHints, needed: int, limit: int) -> None:
    if needed > limit:
        raise Unfit(
            f"{hints} needs {needed:,} bytes of on-chip memory, and the limit on {chip} is {limit:,}; "
            "use smaller tiles or fewer stages"
        )
