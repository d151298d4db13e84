"""Each architecture of llama.cpp, in the terms of our decoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxaccel.checkpoints.gguf_file import GGUFFile
from jaxaccel.checkpoints.names import Names, check_pieces
from jaxaccel.checkpoints.rotary import as_frequencies, read_rotary
from jaxaccel.models.config import DecoderConfig, Experts
from jaxaccel.models.rotary import Rotary

Settings = dict[str, Any]
VectorReader = Callable[[str], np.ndarray]

_FACTORS = "rope_freqs.weight"
_LONGROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROTARY_TENSORS = (_FACTORS, *_LONGROPE_FACTORS.values())
_GEMMA3_27B_LAYERS = 62

_NAMES = Names(
    {"embedding": "token_embd", "norm": "output_norm", "head": "output"},
    "blk.{}.",
    {
        "attention_norm": "attn_norm",
        "qkv": "attn_q attn_k attn_v",
        "q_norm": "attn_q_norm",
        "k_norm": "attn_k_norm",
        "out": "attn_output",
        "post_attention_norm": "post_attention_norm",
        "mlp_norm": "ffn_norm",
        "up": "ffn_gate ffn_up",
        "down": "ffn_down",
        "post_mlp_norm": "post_ffw_norm",
    },
    {"router": "ffn_gate_inp", "up": "ffn_gate_exps ffn_up_exps", "down": "ffn_down_exps"},
)


def tensor_names(file: GGUFFile) -> Names:
    """Returns the names of a file's tensors. It may hold projections that read one input apart or joined."""
    layer = dict(_NAMES.layer)
    experts = dict(_NAMES.experts)
    if "blk.0.attn_qkv.weight" in file.tensors and file.metadata["general.architecture"] != "llama":
        layer["qkv"] = "attn_qkv"
    if file.metadata["general.architecture"] == "phi3":
        layer["up"] = "ffn_up"
    if "blk.0.ffn_gate_up_exps.weight" in file.tensors:
        experts["up"] = "ffn_gate_up_exps"
    return dataclasses.replace(_NAMES, layer=layer, experts=experts)


def _all_layers_slide(fields: Settings, config: DecoderConfig) -> dict[str, Any]:
    window = fields.get("attention.sliding_window")
    return {"sliding_window": window, "sliding_layers": tuple(range(config.layers))} if window else {}


def _unplaced_window(fields: Settings, config: DecoderConfig) -> dict[str, Any]:
    """Qwen's files do not say which layers have their window."""
    return {"token_limit": fields.get("attention.sliding_window") or None}


def _qwen3(fields: Settings, config: DecoderConfig) -> dict[str, Any]:
    return _unplaced_window(fields, config) | {"head_norms": True}


def _qwen3_moe(fields: Settings, config: DecoderConfig) -> dict[str, Any]:
    chosen = fields["expert_used_count"]
    hidden = fields.get("expert_feed_forward_length") or config.hidden // (chosen or 1)
    return _qwen3(fields, config) | {"experts": Experts(fields["expert_count"], chosen, hidden, normalized=True)}


def _gemma3(fields: Settings, config: DecoderConfig) -> dict[str, Any]:
    # The file lacks query_pre_attn_scalar. It is the head size but in one model, which llama.cpp knows by its depth.
    scalar = config.width // config.heads if config.layers == _GEMMA3_27B_LAYERS else config.head_size
    options = {
        "activation": "gelu_pytorch_tanh",
        "head_norms": True,
        "post_norms": True,
        "embedding_scale": config.width**0.5,
        "query_scale": (config.head_size / scalar) ** 0.5,
        "logit_cap": fields.get("final_logit_softcapping") or None,
    }
    if window := fields.get("attention.sliding_window"):
        period = fields.get("attention.sliding_window_pattern", 6)
        local = {"rope_type": "default", "rope_theta": fields.get("rope.freq_base_swa", 10000.0)}
        options["sliding_window"] = window
        options["sliding_layers"] = tuple(n for n in range(config.layers) if not period or (n + 1) % period)
        options["sliding_rotary"] = read_rotary(local, config.head_size, None)
    return options


ARCHITECTURES: dict[str, Callable[[Settings, DecoderConfig], dict[str, Any]]] = {
    "llama": _all_layers_slide,
    "qwen2": _unplaced_window,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _all_layers_slide,
}
"""By `general.architecture`: from the file's settings and the sizes that all share, the options of `DecoderConfig`."""


def decoder_config(file: GGUFFile, fields: Settings, read_vector: VectorReader) -> DecoderConfig:
    """Returns the configuration of a file's model, from the settings under its architecture's name."""
    architecture = file.metadata["general.architecture"]
    width = fields["embedding_length"]
    heads: int = fields["attention.head_count"]
    head_size = fields.get("attention.key_length", width // (heads or 1))  # The configuration refuses 0 heads.
    if fields.get("attention.value_length", head_size) != head_size:
        raise ValueError(f"attention.value_length={fields['attention.value_length']} is not that of keys, {head_size}")
    rotated = fields.get("rope.dimension_count", head_size)
    if rotated != head_size and architecture != "phi3":
        raise ValueError(f"rotating {rotated} of a head's {head_size} features is supported only for phi3")
    if fields["block_count"] > len(file.tensors):
        raise ValueError(f"it lacks the tensors for block_count={fields['block_count']}")
    names = tensor_names(file)
    linears = ("qkv", "out", "up", "down")
    config = DecoderConfig(
        vocabulary=file.tensors["token_embd.weight"].shape[0],
        width=width,
        hidden=fields["feed_forward_length"],
        layers=fields["block_count"],
        heads=heads,
        kv_heads=fields.get("attention.head_count_kv", heads),
        head_size=head_size,
        rotary=_rotary(file, fields, rotated, read_vector),
        norm_epsilon=fields["attention.layer_norm_rms_epsilon"],
        tied="output.weight" not in file.tensors,
        biases=tuple(name for name in linears if names.of(f"layers/0/{name}/bias")[0] in file.tensors),
    )
    return dataclasses.replace(config, **ARCHITECTURES[architecture](fields, config))


def _rotary(file: GGUFFile, fields: Settings, features: int, read_vector: VectorReader) -> Rotary:
    kind = fields.get("rope.scaling.type", "linear")
    settings = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": fields.get("rope.freq_base", 10000.0),
        "factor": fields.get("rope.scaling.factor", fields.get("rope.scale_linear")) or 1,
        "original_max_position_embeddings": fields.get(
            "rope.scaling.original_context_length", fields.get("context_length")
        ),
    }
    if kind == "yarn":
        settings |= {name: fields.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    if any(name in file.tensors for name in _LONGROPE_FACTORS.values()):
        if kind == "yarn" or (kind == "linear" and settings["factor"] != 1):
            raise ValueError(f"LongRoPE's factors are not supported beside the rotary scaling {kind!r}")
        settings |= {"rope_type": "longrope", "attention_factor": 1.0}
        settings |= {field: read_vector(name) for field, name in _LONGROPE_FACTORS.items()}
    rotary = read_rotary(settings, features, fields.get("context_length"))
    frequencies = np.array(rotary.frequencies)
    if _FACTORS in file.tensors:
        check_pieces(frequencies.shape, {_FACTORS: file.tensors[_FACTORS].shape})
        frequencies /= read_vector(_FACTORS)
    attention_factor = rotary.attention_factor * fields.get("rope.scaling.attn_factor", 1)
    return dataclasses.replace(rotary, frequencies=as_frequencies(frequencies), attention_factor=attention_factor)
