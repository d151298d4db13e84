"""What sets one decoder or encoder apart from another."""

import dataclasses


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
        _check_sizes(self, "kv_heads", "head_size")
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
        _check_sizes(self, "positions")
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be cut into {self.heads} heads")

    @property
    def longest(self) -> int:
        return self.positions - (0 if self.padding is None else self.padding + 1)


def _check_sizes(config: DecoderConfig | EncoderConfig, *more: str) -> None:
    for name in ("vocabulary", "width", "hidden", "layers", "heads", *more):
        if type(size := getattr(config, name)) is not int or not 0 < size < 1 << 24:
            raise ValueError(f"the model's {name} must be a whole number from 1 to {(1 << 24) - 1}, not {size!r}")
    if not isinstance(config.norm_epsilon, float | int) or not 0 <= config.norm_epsilon < 1:
        raise ValueError(f"the model's norm epsilon must be a small number, not {config.norm_epsilon!r}")
