"""What sets one decoder or encoder apart from another."""

import dataclasses

from jaxaccel.models.checks import check, check_choice, check_flags, check_positive, check_sizes, is_tuple_of
from jaxaccel.models.layers import ACTIVATIONS
from jaxaccel.models.pooling import SentenceEmbedding
from jaxaccel.models.rotary import Rotary

_BIASED = ("qkv", "out", "up", "down", "head")


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of experts in place of a decoder's feed-forward layers.

    Attributes:
      count: the experts of a layer.
      chosen: how many of them each token takes.
      hidden: the hidden features of one.
      normalized: whether the probabilities of the chosen experts are scaled to a sum of 1.
      dense_layers: the numbers of the layers that have no experts.
    """

    count: int
    chosen: int
    hidden: int
    normalized: bool
    dense_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_sizes(self, "count", "chosen", "hidden")
        check(self, "dense_layers", is_tuple_of(self.dense_layers, int), "numbers of layers")
        check_flags(self)
        if self.chosen > self.count:
            raise ValueError(f"a token cannot take {self.chosen} of {self.count} experts")


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options of a decoder. The defaults are Llama's.

    Attributes:
      tied: whether the embedding table is the output layer too.
      positions: the rows of a table of learned positions, or 0 for none.
      sliding_window: how many positions a token sees in the sliding layers, with its own.
      sliding_layers: their numbers.
      sliding_rotary: their rotation, if it is not that of the other layers.
      token_limit: a window of which the checkpoint does not say where it applies. Longer sequences are refused.
      biases: the linear layers that have one, of `qkv`, `out`, `up`, `down` and `head`.
      gated: whether `up` gives a gate and then the values that it multiplies.
      layer_norm: LayerNorm in place of RMSNorm.
      parallel: attention and the feed-forward layer read the same normed input.
      head_norms: queries and keys are normed, head by head.
      inner_norms: `out` and `down` have a norm before them.
      post_norms: they have one after them.
      rounded_inputs: each layer's linear layers round a row of their input to 8 bits.
      embedding_scale: multiplies the rows of the embedding table.
      query_scale: multiplies the queries, beside `1 / sqrt(head_size)`.
      logit_cap: logits become `cap * tanh(logits / cap)`.
    """

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary
    norm_epsilon: float
    tied: bool
    positions: int = 0
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    sliding_rotary: Rotary | None = None
    token_limit: int | None = None
    biases: tuple[str, ...] = ()
    activation: str = "silu"
    gated: bool = True
    layer_norm: bool = False
    parallel: bool = False
    head_norms: bool = False
    inner_norms: bool = False
    post_norms: bool = False
    rounded_inputs: bool = False
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    logit_cap: float | None = None
    experts: Experts | None = None

    def __post_init__(self) -> None:
        _check_shared(self)
        check_sizes(self, "kv_heads", "head_size")
        check_sizes(self, "positions", least=0)
        check_positive(self, "embedding_scale", "query_scale")
        check_flags(self)
        for name in ("sliding_window", "token_limit"):
            size = getattr(self, name)
            check(self, name, size is None or (type(size) is int and size > 0), "above 0")
        if self.logit_cap is not None:
            check_positive(self, "logit_cap")
        check(self, "sliding_layers", is_tuple_of(self.sliding_layers, int), "numbers of layers")
        check(self, "sliding_window", self.sliding_window or not self.sliding_layers, "set for sliding layers")
        check(self, "biases", is_tuple_of(self.biases, str) and set(self.biases) <= {*_BIASED}, f"some of {_BIASED}")
        if self.sliding_rotary and (self.sliding_rotary.original_length or self.rotary.original_length):
            raise ValueError("rotary scaling that depends on the length is not supported beside a second rotation")
        rotated = 2 * max(len(rotary.frequencies) for rotary in self.rotaries)
        if self.heads % self.kv_heads or rotated > self.head_size:
            raise ValueError(
                f"{self.heads} heads of {self.head_size} cannot share {self.kv_heads} key heads and rotate "
                f"{rotated} features"
            )

    @property
    def rotaries(self) -> tuple[Rotary, ...]:
        """The rotation of the layers that see everything, and last that of the sliding ones."""
        return (self.rotary, self.sliding_rotary) if self.sliding_rotary else (self.rotary,)

    def has_experts(self, layer: int) -> bool:
        """Returns whether the layer of this number has experts in place of a feed-forward layer."""
        return self.experts is not None and layer not in self.experts.dense_layers


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The sizes and options of a BERT-style model, which classifies texts or embeds them.

    Attributes:
      token_types: the rows of the table of segments, or 0 for none. A single text is all of the first.
      padding: RoBERTa's padding id. Its positions count on from this number, and skip that token.
      pooling: the activation between the first token's state and the classifier.
      scores: `"softmax"`, `"sigmoid"`, or `"raw"` for a regression.
      sentence_embedding: with this, the model has no classifier, and `pooling`, `labels` and `scores` are unused.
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
    sentence_embedding: SentenceEmbedding | None = None

    def __post_init__(self) -> None:
        _check_shared(self)
        check_sizes(self, "positions")
        check_sizes(self, "token_types", least=0)
        if self.padding is not None:
            check_sizes(self, "padding", least=0)
            check(self, "padding", self.longest > 0, f"an id that leaves some of the {self.positions} positions")
        check(self, "labels", is_tuple_of(self.labels, str) and self.labels, "one name or more")
        check_choice(self, "pooling", ACTIVATIONS)
        check_choice(self, "scores", ("softmax", "sigmoid", "raw"))
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be cut into {self.heads} heads")

    @property
    def longest(self) -> int:
        """The most tokens of one text."""
        fitting = self.positions - (0 if self.padding is None else self.padding + 1)
        return min(fitting, self.sentence_embedding.max_tokens) if self.sentence_embedding else fitting

    @property
    def outputs(self) -> int:
        """The logits or features of one text."""
        if embedding := self.sentence_embedding:
            return min(embedding.features, self.width * len(embedding.modes))
        return len(self.labels)


Config = DecoderConfig | EncoderConfig


def _check_shared(config: Config) -> None:
    check_sizes(config, "vocabulary", "width", "hidden", "layers", "heads")
    check_choice(config, "activation", ACTIVATIONS)
    epsilon = config.norm_epsilon
    check(config, "norm_epsilon", isinstance(epsilon, float | int) and 0 <= epsilon < 1, "a small number")
