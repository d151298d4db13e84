"""What sets one decoder or encoder apart from another."""

import dataclasses
import math
from collections.abc import Collection

from jaxaccel.models.layers import ACTIVATIONS

LARGEST_SIZE = (1 << 24) - 1
_BIASED = ("qkv", "out", "up", "down", "head")


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options of a decoder. The defaults are Llama's.

    Attributes:
      rotary_frequencies: radians per position for each pair of a head's first features, with any scaling applied.
      tied: whether the embedding table is the output layer too.
      positions: the rows of a table of learnt positions, or 0 for none.
      window: how far back a token sees, if not to the start.
      biases: the linear layers that have one, of `qkv`, `out`, `up`, `down` and `head`.
      gated: whether `up` gives a gate and then the values that it multiplies.
      layer_norm: LayerNorm in place of RMSNorm.
      parallel: attention and the feed-forward layer read the same normed input.
      head_norms: queries and keys are normed, head by head.
      inner_norms: `out` and `down` have a norm before them.
      rounded_inputs: each layer's linear layers round a row of their input to 8 bits.
    """

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_frequencies: tuple[float, ...]
    norm_epsilon: float
    tied: bool
    positions: int = 0
    window: int | None = None
    biases: tuple[str, ...] = ()
    activation: str = "silu"
    gated: bool = True
    layer_norm: bool = False
    parallel: bool = False
    head_norms: bool = False
    inner_norms: bool = False
    rounded_inputs: bool = False

    def __post_init__(self) -> None:
        _check_shared(self)
        _check_sizes(self, "kv_heads", "head_size")
        _check_sizes(self, "positions", least=0)
        _check(self, "window", self.window is None or (type(self.window) is int and self.window > 0), "above 0")
        _check(self, "biases", _all_of(self.biases, str) and set(self.biases) <= {*_BIASED}, f"some of {_BIASED}")
        turns = self.rotary_frequencies
        _check(self, "rotary_frequencies", _all_of(turns, float) and all(map(math.isfinite, turns)), "finite numbers")
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            _check(self, name, isinstance(getattr(self, name), bool), "true or false")
        if self.heads % self.kv_heads or 2 * len(self.rotary_frequencies) > self.head_size:
            raise ValueError(
                f"{self.heads} heads of {self.head_size} cannot share {self.kv_heads} key heads and rotate "
                f"{2 * len(self.rotary_frequencies)} features"
            )


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The sizes and options of a BERT-style classifier.

    Attributes:
      token_types: the rows of the table of segments, or 0 for none. A single text is all of the first.
      padding: RoBERTa's padding id. Its positions count on from this number, and skip that token.
      pooling: the activation between the first token's state and the classifier.
      scores: `"softmax"`, `"sigmoid"`, or `"raw"` for a regression.
    """

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    positions: int
    token_types: int
    norm_epsilon: float
    activation: str
    padding: int | None
    pooling: str
    labels: tuple[str, ...]
    scores: str

    def __post_init__(self) -> None:
        _check_shared(self)
        _check_sizes(self, "positions")
        _check_sizes(self, "token_types", least=0)
        if self.padding is not None:
            _check_sizes(self, "padding", least=0)
            _check(self, "padding", self.longest > 0, f"an id that leaves some of the {self.positions} positions")
        _check(self, "labels", _all_of(self.labels, str) and self.labels, "one name or more")
        _check_choice(self, "pooling", ACTIVATIONS)
        _check_choice(self, "scores", ("softmax", "sigmoid", "raw"))
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be cut into {self.heads} heads")

    @property
    def longest(self) -> int:
        return self.positions - (0 if self.padding is None else self.padding + 1)


Config = DecoderConfig | EncoderConfig


def _check(config: Config, name: str, holds: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"the model's {name} must be {rule}, not {getattr(config, name)!r:.80}")


def _check_sizes(config: Config, *names: str, least: int = 1) -> None:
    for name in names:
        fits = type(size := getattr(config, name)) is int and least <= size <= LARGEST_SIZE
        _check(config, name, fits, f"a whole number from {least} to {LARGEST_SIZE}")


def _check_choice(config: Config, name: str, choices: Collection[str]) -> None:
    _check(config, name, getattr(config, name) in list(choices), f"one of {', '.join(choices)}")


def _check_shared(config: Config) -> None:
    _check_sizes(config, "vocabulary", "width", "hidden", "layers", "heads")
    _check_choice(config, "activation", ACTIVATIONS)
    epsilon = config.norm_epsilon
    _check(config, "norm_epsilon", isinstance(epsilon, float | int) and 0 <= epsilon < 1, "a small number")


def _all_of(values: object, kind: type) -> bool:
    return isinstance(values, tuple) and all(isinstance(value, kind) for value in values)
