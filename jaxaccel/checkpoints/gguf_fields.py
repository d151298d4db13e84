"""What the metadata of a GGUF file may hold, and what it says about generating."""

from typing import Any

from jaxaccel.checkpoints import gguf_tokenizer
from jaxaccel.checkpoints.decoding import Decoding
from jaxaccel.checkpoints.fields import Fields
from jaxaccel.checkpoints.gguf_file import settings

_SHARED_KINDS = {
    **dict.fromkeys(("embedding_length", "feed_forward_length", "block_count", "context_length"), int),
    **{f"attention.{key}": int for key in ("head_count", "head_count_kv", "key_length", "value_length")},
    **dict.fromkeys(("rope.freq_base", "rope.scale_linear"), float),
    **{f"rope.scaling.{key}": float for key in ("factor", "attn_factor", "yarn_beta_fast", "yarn_beta_slow")},
    **dict.fromkeys(("rope.dimension_count", "rope.scaling.original_context_length", "attention.sliding_window"), int),
    "attention.layer_norm_rms_epsilon": float,
    "rope.scaling.type": str,
}
_OWN_KINDS: dict[str, dict[str, Any]] = {
    "gemma3": {"rope.freq_base_swa": float, "attention.sliding_window_pattern": int, "final_logit_softcapping": float},
    "qwen3moe": dict.fromkeys(("expert_count", "expert_used_count", "expert_feed_forward_length"), int),
}
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "attention.layer_norm_epsilon", "rope.scaling.finetuned"),
    "use_parallel_residual",  # The first converter of Qwen2 wrote it. llama.cpp reads it for none of our families.
)
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"), 0),
    **dict.fromkeys(("attention.scale", "attention.max_alibi_bias", "attention.clamp_kqv"), 0),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length", "nextn_predict_layers"), 0),
    "attention.causal": True,
}
_TOKENIZER = Fields(
    followed=gguf_tokenizer.KINDS,
    harmless=("*_token_id", "add_*_token", "token_type_count", "clean_spaces"),
    neutral=dict.fromkeys(("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"), False),
)
_SAMPLING_KINDS = {"penalty_repeat": float, "penalty_last_n": int, "sequence": str}
# Whether and how to draw is for each call to say.
_SAMPLING = Fields(followed=_SAMPLING_KINDS, harmless=("temp", "top_k", "top_p", "min_p", "xtc_*", "mirostat*"))
_DEFAULT_PENALTY_WINDOW = 64


def model_settings(metadata: dict[str, Any], architecture: str) -> dict[str, Any]:
    """Returns the settings under the architecture's name."""
    return settings(metadata, f"{architecture}.", _SHARED_KINDS | _OWN_KINDS.get(architecture, {}))


def check_metadata(metadata: dict[str, Any], architecture: str) -> None:
    """Raises `ValueError` for what is not followed. Keys outside these groups only describe the file."""
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"its general.type is {metadata['general.type']!r:.80}, so it is no whole model")
    model = model_settings(metadata, architecture)
    for key in ("pooling_type", "classifier.output_labels"):
        if model.pop(key, None):
            raise ValueError(f"its {key} is that of a model for another task, such as embedding or ranking")
    followed = _SHARED_KINDS | _OWN_KINDS.get(architecture, {})
    unused = () if model.get("rope.scaling.type") == "yarn" else ("rope.scaling.yarn_*",)
    neutral = {name: value for name, value in _NEUTRAL.items() if name not in followed}
    Fields(followed, (*_HARMLESS, *unused), neutral).check(model)
    _TOKENIZER.check(settings(metadata, "tokenizer.ggml.", gguf_tokenizer.KINDS))
    _SAMPLING.check(settings(metadata, "general.sampling.", _SAMPLING_KINDS))


def decoding(metadata: dict[str, Any]) -> Decoding:
    """Returns the settings with which llama.cpp would choose the likeliest token."""
    sampling = settings(metadata, "general.sampling.", _SAMPLING_KINDS)
    tokenizer = settings(metadata, "tokenizer.ggml.", gguf_tokenizer.KINDS)
    window = sampling.get("penalty_last_n", _DEFAULT_PENALTY_WINDOW)  # 0 is none, and -1 is all.
    penalizes = window != 0 and "penalties" in sampling.get("sequence", "penalties").split(";")
    return Decoding(
        repetition_penalty=sampling.get("penalty_repeat", 1.0) if penalizes else 1.0,
        repetition_window=max(window, 0),
        suppress_tokens=tokenizer.get("suppress_tokens", []),
        chat_starts_with_bos=gguf_tokenizer.adds_bos(tokenizer),
    )
