"""A Hugging Face Llama checkpoint, in the terms of our decoder."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxaccel.checkpoints.folder import Tensors, locate, read_json, require
from jaxaccel.models.config import DecoderConfig

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODULES = {
    "embedding": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class Checkpoint:
    """Opens a Hub name or a folder. No tensor is read until it is asked for."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.folder = locate(model)
        settings = read_json(self.folder / "config.json")
        self.config = _decoder_config(settings)
        self._tensors = Tensors(self.folder)
        if self.config.tied and _HEAD in self._tensors:
            # As in transformers: a tied table may go by either name, and two tables that differ are not tied.
            if _TABLE not in self._tensors:
                self._tensors.rename(_HEAD, _TABLE)
            elif not np.array_equal(self._tensors.read(_HEAD), self._tensors.read(_TABLE)):
                self.config = dataclasses.replace(self.config, tied=False)
        self._tensors.check_names(_all_names(self.config), lambda name: name == _HEAD or name.endswith("inv_freq"))
        end = settings.get("eos_token_id")
        if (generation := self.folder / "generation_config.json").exists():
            end = own if (own := read_json(generation).get("eos_token_id")) is not None else end
        self.end_tokens = frozenset([] if end is None else np.atleast_1d(end).tolist())

    def read(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        """The decoder's parameter at `path`, in the checkpoint's dtype."""
        names = _names(path)
        pieces = [self._tensors.read(name) for name in names]
        if (
            any(piece.shape[1:] != shape[1:] or piece.ndim == 0 for piece in pieces)
            or sum(map(len, pieces)) != shape[0]
        ):
            found = ", ".join(f"{name} {list(piece.shape)}" for name, piece in zip(names, pieces, strict=True))
            raise ValueError(f"config.json calls for {list(shape)} in all, but the checkpoint has {found}")
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def tokenizer(self) -> Any:
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise ValueError(f"{self.folder} has no tokenizer, so it takes token ids only")
        return require("transformers").AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)


def _names(path: str) -> list[str]:
    """The tensors that are joined to make the decoder's parameter at `path`."""
    parts, prefix = path.split("/"), ""
    if parts[0] == "layers":
        parts, prefix = parts[2:], f"model.layers.{parts[1]}."
    return [f"{prefix}{module}.{'bias' if parts[-1] == 'bias' else 'weight'}" for module in _MODULES[parts[0]]]


def _all_names(c: DecoderConfig) -> Iterator[str]:
    for own in ("embedding", "norm", *([] if c.tied else ["head"])):
        yield from _names(own)
    biases = ["qkv/bias", "out/bias"] * c.attention_bias + ["gate_up/bias", "down/bias"] * c.mlp_bias
    for layer in range(c.layers):
        for own in ("attention_norm", "qkv", "out", "mlp_norm", "gate_up", "down", *biases):
            yield from _names(f"layers/{layer}/{own}")


def _decoder_config(settings: dict[str, Any]) -> DecoderConfig:
    if settings.get("model_type") != "llama":
        raise ValueError(f"the architecture {settings.get('model_type')!r} is not supported; 'llama' is")
    if settings.get("quantization_config"):
        raise ValueError("checkpoints with a quantization_config are not supported; load the float model")
    llama = require("transformers").LlamaConfig
    try:
        c = llama.from_dict(dict(settings))
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"config.json is not a valid Llama configuration: {' '.join(str(error).split())}") from error
    if c.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act={c.hidden_act!r} is not supported; 'silu' is")
    return DecoderConfig(
        vocabulary=c.vocab_size,
        width=c.hidden_size,
        hidden=c.intermediate_size,
        layers=c.num_hidden_layers,
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_size=c.head_dim,
        rotary_frequencies=tuple(_rotary_frequencies(c.rope_parameters, c.head_dim).tolist()),
        norm_epsilon=c.rms_norm_eps,
        tied=c.tie_word_embeddings,
        attention_bias=c.attention_bias,
        mlp_bias=c.mlp_bias,
    )


def _rotary_frequencies(rope: dict[str, Any], head_size: int) -> np.ndarray:
    frequencies: np.ndarray = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    kind = rope["rope_type"]
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / float(rope["factor"])
    if kind == "llama3":
        # Waves that turn often within the original context stay, slow ones are stretched, and a ramp joins them.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        ramp = [rope["low_freq_factor"], rope["high_freq_factor"]]
        return frequencies * np.interp(turns, ramp, [1 / rope["factor"], 1.0])
    raise ValueError(f"rope_type={kind!r} is not supported; 'default', 'linear' and 'llama3' are")
