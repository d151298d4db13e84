"""The settings of the `inference`, `calibrate`, `fuse` and `training` stages, and the checks on them."""

import dataclasses
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, get_args

from jaxaccel.formats.spec import Activations, FittedFormat
from jaxaccel.kernels.checks import check_activations, check_count
from jaxaccel.tracing.fusion.replace import PATTERNS
from jaxaccel.training.exchange import Method, check_fraction, compressor_for
from jaxaccel.training.precision import DTYPES, HalfPrecision

Cast = Literal["float32", "bfloat16", "float16"]
Weights = Literal["auto", FittedFormat, Cast]
"""What `weights=` and a rule may name."""
CASTS: tuple[Cast, ...] = get_args(Cast)
WEIGHTS: tuple[Weights, ...] = get_args(Weights)

OPT_IN = {"kv_cache": "text_generation", "max_seq_len": "text_generation", "max_tokens": "a text model"}
"""The settings that no builder in this folder reads, and what each is for.

They are refused unless whoever traced the graph has listed them in `Program.extra_settings`.
"""


def check_weights(name: str, weights: object) -> None:
    """Raises `ValueError` unless `weights` is one of `WEIGHTS`. `name` is what the message calls it."""
    if weights not in WEIGHTS:
        raise ValueError(f"{name}: unknown weight format {weights!r}; choose from {', '.join(WEIGHTS)}")


@dataclasses.dataclass(frozen=True)
class Inference:
    """The arguments of `stages.inference`, checked and in hashable form."""

    weights: Weights = "auto"
    rules: tuple[tuple[str, Weights | None], ...] = ()
    exclude: tuple[str, ...] = ()
    activations: Activations | None = None
    tolerance: float | None = None
    batch_size: int | None = None
    batch_axes: int | tuple[int | None, ...] | None = None
    kv_cache: bool | None = None
    max_seq_len: int | None = None
    donate_argnums: tuple[int, ...] = ()
    donate_argnames: tuple[str, ...] = ()
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        check_weights("weights", self.weights)
        for pattern, weights in self.rules:
            if weights is not None:
                check_weights(f"the rule {pattern!r}", weights)
        if self.activations is not None:
            check_activations("inference", self.activations)
        if self.tolerance is not None and not (isinstance(self.tolerance, numbers.Real) and self.tolerance > 0):
            raise ValueError(f"tolerance must be a number above 0, not {self.tolerance!r}")
        for name in ("batch_size", "max_seq_len", "max_bytes"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=1)
        axes = self.batch_axes if isinstance(self.batch_axes, tuple) else (self.batch_axes,)
        if not all(axis is None or isinstance(axis, int) for axis in axes):
            raise ValueError(
                f"batch_axes must be an axis, or an axis or None for each argument, not {self.batch_axes!r}"
            )
        if self.kv_cache not in (None, True, False):
            raise ValueError(f"kv_cache must be True or False, not {self.kv_cache!r}")
        if not all(type(number) is int and number >= 0 for number in self.donate_argnums):
            raise ValueError(
                f"donate_argnums must number arguments from 0, which is the parameters, not {self.donate_argnums!r}"
            )

    @property
    def planning(self) -> tuple[Any, ...]:
        """The settings that take effect only through the formats that `stages.inference` writes."""
        return self.weights, self.rules, self.exclude

    def contradictions(self) -> Iterable[str]:
        """Yields a message for each pair of these settings that cannot both hold."""
        formats = {self.weights, *(weights for _, weights in self.rules)}
        if self.max_bytes is not None and self.weights != "auto":
            yield f"max_bytes chooses the formats, and weights={self.weights!r} names them; to fix some, use rules"
        if self.batch_axes is not None and self.batch_size is None:
            yield "batch_axes needs a batch_size"
        if (self.donate_argnums or self.donate_argnames) and self.batch_size is not None:
            yield "donation applies only to a function of your own, without a batch_size"
        if self.activations == "int8" and formats <= {*CASTS, None}:
            yield f"activations='int8' needs packed weights, but weights={self.weights!r} only casts"


@dataclasses.dataclass(frozen=True)
class Calibrate:
    """The arguments of `stages.calibrate` other than the data, checked."""

    rotate: bool = True
    max_tokens: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rotate, bool):
            raise TypeError(f"rotate must be True or False, not {self.rotate!r}")
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens, least=2)


@dataclasses.dataclass(frozen=True)
class Fuse:
    """The argument of `stages.fuse`, checked."""

    patterns: tuple[str, ...] = tuple(PATTERNS)

    def __post_init__(self) -> None:
        if unknown := set(self.patterns) - PATTERNS.keys():
            raise ValueError(f"unknown pattern {min(unknown)!r}; choose from {', '.join(PATTERNS)}")


@dataclasses.dataclass(frozen=True)
class Training:
    """The arguments of `stages.training`, checked and in hashable form."""

    ratio: float
    method: Method = "powersgd"
    seed: int | None = 0
    deterministic: bool = False
    mixed_precision: HalfPrecision | None = None
    warmup_steps: int = 0
    local_steps: int | None = None
    dense: tuple[str, ...] = ()
    catch_up: bool = False
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        check_fraction("ratio", self.ratio)
        compressor_for(self.method)
        check_count("warmup_steps", self.warmup_steps, least=0)
        if self.local_steps is not None:
            check_count("local_steps", self.local_steps, least=1)
        if self.max_bytes is not None:
            check_count("max_bytes", self.max_bytes, least=1)
        if self.seed is not None:
            check_count("seed", self.seed, least=0)
        if self.mixed_precision not in (None, *DTYPES):
            raise ValueError(f"mixed_precision must be None, 'bfloat16' or 'float16', not {self.mixed_precision!r}")

    def contradictions(self) -> Iterable[str]:
        """Yields a message for each pair of these settings that cannot both hold."""
        if self.deterministic and self.seed is None:
            yield "deterministic=True needs a seed"
        if self.catch_up and self.local_steps is None:
            yield "catch_up=True needs local_steps"


_BY_STAGE = {"inference": Inference, "calibrate": Calibrate, "fuse": Fuse, "training": Training}


def contradictions(settings: Mapping[str, Any], extra_settings: Collection[str]) -> Iterable[str]:
    """Finds the settings of a graph that contradict each other or would do nothing.

    Args:
      settings: `Graph.settings`.
      extra_settings: the names in `OPT_IN` that the graph's builder follows.

    Yields:
      A message for each problem.

    Raises:
      ValueError: if a stage's entry has an unknown name or an invalid value.
    """
    checked: dict[str, Any] = {}
    for stage, kind in _BY_STAGE.items():
        if stage not in settings:
            continue
        if unknown := set(settings[stage]) - {field.name for field in dataclasses.fields(kind)}:
            raise ValueError(f"the {stage} stage has no setting {min(unknown)!r}")
        checked[stage] = kind(**settings[stage])
        for name, purpose in OPT_IN.items():
            if settings[stage].get(name) is not None and name not in extra_settings:
                yield f"{name} applies only to {purpose}"
    if "inference" in checked:
        yield from checked["inference"].contradictions()
    if "training" in checked:
        if "inference" in checked:
            yield "a graph is set up for inference or for training, not for both"
        if "calibrate" in checked:
            yield "calibration applies only to inference"
        if "fuse" in checked:
            yield "fusion applies only to inference"
        yield from checked["training"].contradictions()


def as_entry(settings: Inference | Calibrate | Fuse | Training) -> dict[str, Any]:
    """Returns a stage's entry in `Graph.settings`. NumPy scalars become Python's, so that it can be JSON."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in vars(settings).items()}
