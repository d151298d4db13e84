"""`KernelHints`: a user's choices for the schedule of a Pallas kernel."""

import dataclasses

from jaxaccel.formats.spec import Activations, FittedFormat
from jaxaccel.kernels.pallas import planner
from jaxaccel.kernels.pallas.limits import Hints, checked_hints, format_hints
from jaxaccel.kernels.pallas.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class KernelHints:
    """How a Pallas kernel is scheduled. A field that is None comes from `autotune`'s cache, or else from a heuristic.

    Hints change speed, and results only by rounding. Native CPU code and XLA ignore them.

    Attributes:
      tile_rows: the rows of `x` that one block works on. On a TPU, attention's query rows too.
      tile_columns: the output columns of one block.
      tile_inputs: the inputs of one pipeline step; for attention, the cache slots.
      load_width: the bytes that a GPU thread of `rms_norm` loads at once: 4, 8 or 16.
      stages: how many steps are in flight, each with buffers of its own.
      swizzle: the width in bytes of a GPU's shared-memory swizzle: 32, 64 or 128, which has the fewest bank conflicts.
      occupancy: the blocks per GPU multiprocessor to aim for. Few rows are split along the inputs until there are
        that many, and the pipeline is kept shallow enough for them to fit.

    Raises:
      ValueError: if a value is no positive integer, or none of those that are listed for its field.

    Examples:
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
        for name, value in checked_hints(**vars(self)).items():
            object.__setattr__(self, name, value)

    @classmethod
    def low_latency(cls) -> "KernelHints":
        """Returns the preset for decoding, with many small blocks."""
        return cls(tile_rows=16, occupancy=4)

    @classmethod
    def balanced(cls) -> "KernelHints":
        """Returns the preset between `low_latency` and `max_throughput`."""
        return cls(tile_rows=32, occupancy=2)

    @classmethod
    def max_throughput(cls) -> "KernelHints":
        """Returns the preset for prompts, in which each unpacked weight serves many rows."""
        return cls(tile_rows=128, occupancy=1)

    def summary(
        self,
        format: FittedFormat = "int4",
        *,
        rows: int = 1,
        inputs: int = 4096,
        outputs: int = 4096,
        activations: Activations = "int8",
        chip: str | None = None,
    ) -> Schedule:
        """Plans a `matmul` under these hints, without running it.

        Args:
          format: the format of the weight.
          rows: the number of rows of `x`.
          inputs: the number of inputs of the weight.
          outputs: the number of outputs of the weight.
          activations: `"int8"` or `"float"`, as for `matmul`.
          chip: such as `"sm_80"`, `"sm_90"`, `"v5e"` or `"v6e"`. The default is this machine's, or else an sm_90.

        Returns:
          The schedule, which prints as a table. It has the fields of the hints that its kernel follows, and
          `registers`, `shared_bytes` and `high_pressure`.

        Raises:
          ValueError: if there is no kernel for the format or the chip, or the chip cannot run these hints.
        """
        return planner.summary(as_dict(self), format, rows, inputs, outputs, activations, chip)

    def __repr__(self) -> str:
        return format_hints(as_dict(self))


def as_dict(hints: KernelHints | None) -> Hints:
    """Returns the fields that are not None, by name."""
    return {name: value for name, value in vars(hints or KernelHints()).items() if value is not None}


def check_hints(caller: str, hints: object) -> None:
    """Raises `TypeError` unless `hints` is a `KernelHints` or None."""
    if not isinstance(hints, KernelHints | None):
        raise TypeError(f"{caller}: hints must be a KernelHints, not {type(hints).__name__}")
