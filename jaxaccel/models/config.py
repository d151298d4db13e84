"""What sets one decoder apart from another."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options of a Llama-style decoder.

    Attributes:
      rotary_frequencies: radians per position for each pair of a head's features, with any scaling applied.
      tied: whether the embedding table is the output layer too.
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
    attention_bias: bool = False
    mlp_bias: bool = False
