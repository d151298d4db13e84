"""A GGUF file of Llama or Qwen."""

import itertools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaccel.checkpoints import gguf_fields, gguf_tokenizer
from jaxaccel.checkpoints.gguf_file import GGUFFile, settings
from jaxaccel.checkpoints.gguf_types import read_matrix
from jaxaccel.checkpoints.names import Names, check_pieces
from jaxaccel.checkpoints.rotary import rotary_frequencies
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.spec import FORMATS
from jaxaccel.models.config import DecoderConfig

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_NAMES = Names(
    {"embedding": "token_embd", "norm": "output_norm", "head": "output"},
    "blk.{}.",
    {
        "attention_norm": "attn_norm",
        "qkv": "attn_q attn_k attn_v",
        "q_norm": "attn_q_norm",
        "k_norm": "attn_k_norm",
        "out": "attn_output",
        "mlp_norm": "ffn_norm",
        "up": "ffn_gate ffn_up",
        "down": "ffn_down",
    },
)
_FACTORS = "rope_freqs.weight"


class GGUF(Checkpoint):
    config: DecoderConfig
    settled = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = file = GGUFFile(path)
        self._architecture = file.metadata.get("general.architecture")
        if self._architecture not in ARCHITECTURES:
            raise ValueError(
                f"the architecture {self._architecture!r} is not supported in GGUF; {', '.join(ARCHITECTURES)} are"
            )
        try:
            gguf_fields.check_metadata(file.metadata, self._architecture)
            self.config = self._decoder_config()
            self.end_tokens = gguf_tokenizer.end_tokens(file.metadata)
            self.decoding = gguf_fields.decoding(file.metadata)
            self.decoding.check(self.config.vocabulary)
        except (KeyError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be used: {reason}") from error
        _NAMES.check(path, self.config, file.tensors, _FACTORS.__eq__)

    def _decoder_config(self) -> DecoderConfig:
        tensors = self._file.tensors
        own = settings(self._file.metadata, f"{self._architecture}.", gguf_fields.MODEL_KINDS)
        width, heads = own["embedding_length"], own["attention.head_count"]
        head_size = own.get("attention.key_length", width // (heads or 1))  # The configuration refuses 0 heads.
        if own.get("attention.value_length", head_size) != head_size:
            raise ValueError(f"attention.value_length={own['attention.value_length']} is not that of keys, {head_size}")
        scaling = own.get("rope.scaling.type", "linear")
        rope = {
            "rope_type": "default" if scaling == "none" else scaling,
            "rope_theta": own.get("rope.freq_base", 10000.0),
            "factor": own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1,
        }
        if own.get("rope.dimension_count", head_size) != head_size:
            raise ValueError(
                f"rotating {own['rope.dimension_count']} of a head's {head_size} features is not supported"
            )
        frequencies = np.array(rotary_frequencies(rope, head_size))
        if _FACTORS in tensors:
            check_pieces(frequencies.shape, {_FACTORS: tensors[_FACTORS].shape})
            frequencies /= self._vector(_FACTORS)
        biased = ("qkv", "out", "up", "down")
        return DecoderConfig(
            vocabulary=tensors["token_embd.weight"].shape[0],
            width=width,
            hidden=own["feed_forward_length"],
            layers=own["block_count"],
            heads=heads,
            kv_heads=own.get("attention.head_count_kv", heads),
            head_size=head_size,
            rotary_frequencies=tuple(frequencies.tolist()),
            norm_epsilon=own["attention.layer_norm_rms_epsilon"],
            tied="output.weight" not in tensors,
            window=own.get("attention.sliding_window") or None,
            biases=tuple(name for name in biased if _NAMES.of(f"layers/0/{name}/bias")[0] in tensors),
            head_norms=self._architecture == "qwen3",
        )

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        names, tensors = _NAMES.of(path), self._file.tensors
        check_pieces(shape, {name: tensors[name].shape for name in names})
        if len(shape) == 1:
            return [self._in_our_order(name, self._vector(name)) for name in names]
        pieces = []
        for kind, run in itertools.groupby(names, lambda name: tensors[name].kind):
            rows = [self._in_our_order(name, self._file.rows(name)) for name in run]
            pieces.append(read_matrix(rows[0] if len(rows) == 1 else np.concatenate(rows), kind))
        return pieces

    def _vector(self, name: str) -> np.ndarray:
        kind = self._file.tensors[name].kind
        if not (dtype := FORMATS[kind.format].floats):
            raise ValueError(f"the vector {name} is {kind.name}, and must be floats")
        return self._file.rows(name).view(jnp.dtype(dtype)).reshape(-1).astype(np.float32)

    def _in_our_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A Llama file has the two features that rotate together side by side."""
        if self._architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        if len(rows) % self.config.head_size:
            raise ValueError(f"{name} has {len(rows)} rows, which are no whole heads of {self.config.head_size}")
        return rows[np.arange(len(rows)).reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).ravel()]

    def tokenizer(self) -> Any:
        return gguf_tokenizer.build(self.path, self._file.metadata)
