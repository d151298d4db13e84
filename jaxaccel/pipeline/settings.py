"""The settings of the `inference`, `calibrate`, `fuse` and `training` stages, and the checks on them."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from jaxaccel.formats.spec import FittedFormat
from jaxaccel.kernels.checks import check_activations, check_count
from jaxaccel.tracing.fusion.replace import PATTERNS
from jaxaccel.training.exchange import Method, check_share, compressor_for
from jaxaccel.training.precision import DTYPES

Cast = Literal["float32", "bfloat16", "float16"]
Weights = Literal["auto", FittedFormat, Cast]
"""What `weights=` and a rule may name."""
CASTS: tuple[Cast, ...] = get_args(Cast)
WEIGHTS: tuple[Weights, ...] = get_args(Weights)
DECODER = "decoder"
"""The entry of `Graph.settings` that marks the graph of our own decoder."""


def check_weights(name: str, weights: object) -> None:
    if weights not in WEIGHTS:
        raise ValueError(f"{name}: unknown weight format {weights!r}; choose from {', '.join(WEIGHTS)}")


@dataclasses.dataclass(frozen=True)
class Inference:
    """See `stages.inference`."""

    weights: str = "auto"
    rules: tuple[tuple[str, str | None], ...] = ()
    exclude: tuple[str, ...] = ()
    activations: str | None = None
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

    def contradictions(self, is_decoder: bool) -> Iterable[str]:
        formats = {self.weights, *(weights for _, weights in self.rules)}
        if self.max_bytes is not None and self.weights != "auto":
            yield f"max_bytes chooses the formats, and weights={self.weights!r} names them; to fix some, use rules"
        if self.batch_axes is not None and self.batch_size is None:
            yield "batch_axes needs a batch_size"
        if (self.donate_argnums or self.donate_argnames) and (is_decoder or self.batch_size is not None):
            yield "donation applies only to a function of your own, without a batch_size"
        if self.activations == "int8" and formats <= {*CASTS, None}:
            yield f"activations='int8' needs packed weights, but weights={self.weights!r} only casts"
        for name in ("batch_size", "tolerance") if is_decoder else ("kv_cache", "max_seq_len"):
            if getattr(self, name) is not None:
                where = "a function of your own" if is_decoder else "the decoder of text_generation"
                yield f"{name} applies only to {where}"


@dataclasses.dataclass(frozen=True)
class Calibrate:
    """See `stages.calibrate`."""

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
    """See `stages.fuse`."""

    patterns: tuple[str, ...] = tuple(PATTERNS)

    def __post_init__(self) -> None:
        if unknown := set(self.patterns) - PATTERNS.keys():
            raise ValueError(f"unknown pattern {min(unknown)!r}; choose from {', '.join(PATTERNS)}")


@dataclasses.dataclass(frozen=True)
class Training:
    """See `stages.training`."""

    ratio: float
    method: Method = "powersgd"
    seed: int | None = 0
    deterministic: bool = False
    mixed_precision: str | None = None
    warmup_steps: int = 0
    local_steps: int | None = None
    dense: tuple[str, ...] = ()
    catch_up: bool = False
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        check_share("ratio", self.ratio)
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
        if self.deterministic and self.seed is None:
            yield "deterministic=True needs a seed"
        if self.catch_up and self.local_steps is None:
            yield "catch_up=True needs local_steps"


def contradictions(settings: Mapping[str, Any]) -> Iterable[str]:
    for name, kind in (("inference", Inference), ("calibrate", Calibrate), ("fuse", Fuse), ("training", Training)):
        if unknown := set(settings.get(name, ())) - {field.name for field in dataclasses.fields(kind)}:
            raise ValueError(f"the {name} stage has no setting {min(unknown)!r}")
    if "inference" in settings and "training" in settings:
        yield "a graph is set up for inference or for training, not for both"
    if "inference" in settings:
        yield from Inference(**settings["inference"]).contradictions(DECODER in settings)
    if "calibrate" in settings:
        if Calibrate(**settings["calibrate"]).max_tokens is not None and DECODER not in settings:
            yield "max_tokens applies only to a text model"
        if "training" in settings:
            yield "calibration applies only to inference"
    if "fuse" in settings:
        patterns = Fuse(**settings["fuse"]).patterns
        if "training" in settings:
            yield "fusion applies only to inference"
        if DECODER in settings and set(patterns) != PATTERNS.keys():
            yield "fusion can be turned off only for a function of your own"
    if "training" in settings:
        yield from Training(**settings["training"]).contradictions()


def as_entry(settings: Inference | Calibrate | Fuse | Training) -> dict[str, Any]:
    """For `Graph.settings`, with NumPy's numbers made Python's so that they are JSON."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in vars(settings).items()}
