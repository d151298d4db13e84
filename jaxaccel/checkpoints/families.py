"""Each architecture of transformers, in the terms of our decoder or encoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxaccel.checkpoints.names import EXPERT, Names
from jaxaccel.checkpoints.rotary import read_rotary
from jaxaccel.models.config import Config, DecoderConfig, EncoderConfig, Experts
from jaxaccel.models.layers import ACTIVATIONS
from jaxaccel.models.rotary import Rotary

# The families with a sliding window, by whether `layer_types` says which layers have it.
_MASK_BY_LAYER = ("qwen2", "qwen3", "gemma3_text")
_ONE_MASK = ("mistral", "phi3", "qwen3_moe")


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read the checkpoints of one `model_type`.

    Attributes:
      convert: from transformers' configuration to ours.
      prefix: what the names of the model's body may begin with. `names` leaves it out.
      spare: the endings of tensors that the model does not read.
      transposed: whether a layer's weights are `[in, out]`.
      norm_offset: is added to the stored scale of each norm.
    """

    convert: Callable[[Any], Config]
    prefix: str
    names: Names
    spare: tuple[str, ...] = ("inv_freq",)
    transposed: bool = False
    norm_offset: float = 0.0


def _expect(c: Any, **supported: Any) -> None:
    for key, value in supported.items():
        if (found := getattr(c, key, None)) not in (value, None):
            raise ValueError(f"{key}={found!r} is not supported; {value!r} is")


def _activation(c: Any, key: str) -> str:
    if (name := getattr(c, key)) not in ACTIVATIONS:
        raise ValueError(f"{key}={name!r} is not supported; {', '.join(ACTIVATIONS)} are")
    return str(name)


def _window(c: Any) -> dict[str, Any]:
    """Returns our settings for the configuration's sliding window."""
    kinds = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types with {min(others)!r} are not supported")
    window = getattr(c, "sliding_window", None)
    layers = tuple(number for number, kind in enumerate(kinds) if kind == "sliding_attention")
    has_one_mask = c.model_type in _ONE_MASK
    if not window or not (layers or has_one_mask):
        return {}
    if c.model_type in _MASK_BY_LAYER or (has_one_mask and len(layers) == len(kinds)):
        return {"sliding_window": window, "sliding_layers": layers}
    return {"token_limit": window}  # Past it, transformers' cache and its mask disagree.


def _rotary_decoder(c: Any, activation: str = "hidden_act", **overrides: Any) -> DecoderConfig:
    _expect(c, is_causal=True)
    c.standardize_rope_params()  # Its model does so too, and only then do the fields outside `rope_parameters` count.
    head_size = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads

    def rotary(settings: dict[str, Any]) -> Rotary:
        share = settings.get("partial_rotary_factor") or 1
        if share != 1 and c.model_type not in ("phi", "phi3"):
            raise ValueError(f"partial_rotary_factor={share} is supported only for Phi")
        return read_rotary(settings, int(head_size * share), c.max_position_embeddings)

    if "sliding_attention" in c.rope_parameters:
        overrides["sliding_rotary"] = rotary(c.rope_parameters["sliding_attention"])
    biases: tuple[str, ...] = ("qkv", "out") if getattr(c, "attention_bias", False) else ()
    biases += ("up", "down") if getattr(c, "mlp_bias", False) else ()
    return DecoderConfig(
        vocabulary=c.vocab_size,
        width=c.hidden_size,
        hidden=c.intermediate_size,
        layers=c.num_hidden_layers,
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_size=head_size,
        rotary=rotary(c.rope_parameters.get("full_attention", c.rope_parameters)),
        norm_epsilon=c.layer_norm_eps if overrides.get("layer_norm") else c.rms_norm_eps,
        tied=c.tie_word_embeddings,
        activation=_activation(c, activation),
        **{"biases": biases, **_window(c), **overrides},
    )


def _gemma3(c: Any) -> DecoderConfig:
    return _rotary_decoder(
        c,
        activation="hidden_activation",
        head_norms=True,
        post_norms=True,
        embedding_scale=c.hidden_size**0.5,
        query_scale=(c.head_dim / c.query_pre_attn_scalar) ** 0.5,
        logit_cap=c.final_logit_softcapping,
    )


def _qwen3_moe(c: Any) -> DecoderConfig:
    layers = range(c.num_hidden_layers)
    dense = tuple(layer for layer in layers if layer in c.mlp_only_layers or (layer + 1) % c.decoder_sparse_step)
    experts = Experts(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, c.norm_topk_prob, dense)
    return _rotary_decoder(c, head_norms=True, experts=experts)


def _phi(c: Any) -> DecoderConfig:
    _expect(c, tie_word_embeddings=False)
    return _rotary_decoder(c, biases=("qkv", "out", "up", "down", "head"), gated=False, layer_norm=True, parallel=True)


def _gpt2(c: Any) -> DecoderConfig:
    _expect(c, is_causal=True)
    return DecoderConfig(
        vocabulary=c.vocab_size,
        width=c.n_embd,
        hidden=c.n_inner or 4 * c.n_embd,
        layers=c.n_layer,
        heads=c.n_head,
        kv_heads=c.n_head,
        head_size=c.n_embd // c.n_head,
        rotary=Rotary(),
        norm_epsilon=c.layer_norm_epsilon,
        tied=c.tie_word_embeddings,
        positions=c.n_positions,
        biases=("qkv", "out", "up", "down"),
        activation=_activation(c, "activation_function"),
        gated=False,
        layer_norm=True,
        **_window(c),
    )


def _encoder(c: Any) -> EncoderConfig:
    _expect(c, is_decoder=False, is_causal=False)
    distilled = c.model_type == "distilbert"
    several = c.problem_type == "multi_label_classification"
    return EncoderConfig(
        vocabulary=c.vocab_size,
        width=c.hidden_size,
        hidden=c.hidden_dim if distilled else c.intermediate_size,
        layers=c.num_hidden_layers,
        heads=c.num_attention_heads,
        positions=c.max_position_embeddings,
        token_types=0 if distilled else c.type_vocab_size,
        norm_epsilon=1e-12 if distilled else c.layer_norm_eps,
        activation=_activation(c, "activation" if distilled else "hidden_act"),
        padding=c.pad_token_id if c.model_type == "roberta" else None,
        pooling="relu" if distilled else "tanh",
        labels=tuple(str(c.id2label[number]) for number in range(c.num_labels)),
        scores="raw" if c.problem_type == "regression" else "sigmoid" if several or c.num_labels == 1 else "softmax",
    )


_LLAMA = Names(
    {"embedding": "embed_tokens", "norm": "norm", "head": "lm_head"},
    "layers.{}.",
    {
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "out_norm": "self_attn.attn_sub_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.gate_proj mlp.up_proj",
        "down_norm": "mlp.ffn_sub_norm",
        "down": "mlp.down_proj",
    },
)
_GEMMA3 = dataclasses.replace(
    _LLAMA,
    layer={
        **_LLAMA.layer,
        "post_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    },
)
_QWEN3_MOE = dataclasses.replace(
    _LLAMA,
    experts={
        "router": "mlp.gate",
        "up": f"mlp.experts.{EXPERT}.gate_proj mlp.experts.{EXPERT}.up_proj",
        "down": f"mlp.experts.{EXPERT}.down_proj",
    },
)
STACKED_EXPERTS = {"router": "mlp.gate", "up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}
"""The names of experts as transformers holds them in memory, which it can also save."""
_PHI3 = dataclasses.replace(_LLAMA, layer={**_LLAMA.layer, "qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"})
_PHI = Names(
    {**_LLAMA.outer, "norm": "final_layernorm"},
    "layers.{}.",
    {**_LLAMA.layer, "out": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"},
)
_GPT2 = Names(
    {"embedding": "wte", "positions": "wpe", "norm": "ln_f", "head": "lm_head"},
    "h.{}.",
    {
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
)
_BERT = Names(
    {
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
        "head": "classifier",
    },
    "encoder.layer.{}.",
    {
        "qkv": "attention.self.query attention.self.key attention.self.value",
        "out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
)
_ROBERTA = dataclasses.replace(
    _BERT, outer={**_BERT.outer, "pooler": "classifier.dense", "head": "classifier.out_proj"}
)
_DISTILBERT = Names(
    {**_BERT.outer, "pooler": "pre_classifier"},
    "transformer.layer.{}.",
    {
        "qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
)
_BUFFERS = ("position_ids", "token_type_ids")
POOLER = ("pooler.dense.weight", "pooler.dense.bias")

FAMILIES = {
    "llama": Family(_rotary_decoder, "model.", _LLAMA),
    "mistral": Family(lambda c: _rotary_decoder(c, biases=()), "model.", _LLAMA),
    "qwen2": Family(lambda c: _rotary_decoder(c, biases=("qkv",)), "model.", _LLAMA),
    "qwen3": Family(lambda c: _rotary_decoder(c, head_norms=True), "model.", _LLAMA),
    "qwen3_moe": Family(_qwen3_moe, "model.", _QWEN3_MOE),
    "gemma3_text": Family(_gemma3, "model.", _GEMMA3, norm_offset=1.0),
    "bitnet": Family(lambda c: _rotary_decoder(c, inner_norms=True), "model.", _LLAMA),
    "phi": Family(_phi, "model.", _PHI),
    "phi3": Family(lambda c: _rotary_decoder(c, biases=()), "model.", _PHI3),
    "gpt2": Family(_gpt2, "transformer.", _GPT2, (".attn.bias", ".attn.masked_bias"), transposed=True),
    "bert": Family(_encoder, "bert.", _BERT, _BUFFERS),
    "distilbert": Family(_encoder, "distilbert.", _DISTILBERT, _BUFFERS),
    "roberta": Family(_encoder, "roberta.", _ROBERTA, (*_BUFFERS, *POOLER)),
}
"""By `model_type`."""
