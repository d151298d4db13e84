"""A tiny GGUF model, written with no check at all, so that it can be wrong in any way."""

import math
import struct

from jaxaccel.formats.ggml import TYPES

_TOKENS = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "\u2581", "\u0120", "a", "b", "c", "ab", "1", "2", "12"]
_MATRICES = {"attn_q": 32, "attn_k": 16, "attn_v": 16, "attn_output": 32, "ffn_gate": 32, "ffn_up": 32, "ffn_down": 32}


def parts(architecture):
    """Settings, a tokenizer, and each tensor's name, sizes and type, for a model of one layer."""
    own = {"embedding_length": 32, "feed_forward_length": 32, "block_count": 1, "attention.head_count": 2}
    own |= {"attention.head_count_kv": 1, "attention.key_length": 16, "attention.layer_norm_rms_epsilon": 1e-5}
    own |= {"rope.freq_base": 100.0, "rope.dimension_count": 16, "rope.scaling.factor": 2.0, "expert_count": 0}
    own |= {"rope.scaling.type": "linear", "attention.sliding_window": 64}
    settings = {"general.architecture": architecture, "general.alignment": 32, "split.count": 1}
    settings |= {f"{architecture}.{key}": value for key, value in own.items()}
    own = {"tokens": _TOKENS, "token_type": [2, 3, 3, 6, 6] + [1] * 8 + [4], "bos_token_id": 1, "eos_token_id": 2}
    own |= {"add_bos_token": True, "add_eos_token": False}
    if architecture == "llama":
        own |= {"model": "llama", "scores": [-1.0] * len(_TOKENS), "unknown_token_id": 0, "add_space_prefix": True}
    else:
        own |= {"model": "gpt2", "pre": "qwen2", "merges": ["a b", "1 2"]}
    tokenizer = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tokenizer["tokenizer.chat_template"] = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tensors = [["token_embd.weight", [32, len(_TOKENS)], 8], ["rope_freqs.weight", [8], 0]]
    tensors += [[f"{name}.weight", [32], 0] for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")]
    tensors += [[f"blk.0.{name}.weight", [32, rows], 1 if rows == 16 else 2] for name, rows in _MATRICES.items()]
    if architecture == "qwen2":
        tensors += [[f"blk.0.{name}.bias", [_MATRICES[name]], 0] for name in ("attn_q", "attn_k", "attn_v")]
    return settings, tokenizer, tensors


def _unsigned(value, size):
    return ((value if isinstance(value, int) else 0) % 256**size).to_bytes(size, "little")


def _value(value):
    """The number of its type, and its bytes."""
    if isinstance(value, list):
        items = [_value(item) for item in value]
        kind = items[-1][0] if items else 8
        items = [data for own, data in items if own == kind]
        return 9, struct.pack("<IQ", kind, len(items)) + b"".join(items)
    if isinstance(value, bool | float):
        return (7, bytes([value])) if isinstance(value, bool) else (12, struct.pack("<d", value))
    if isinstance(value, int):
        return 11, _unsigned(value, 8)
    return 8, _unsigned(len(text := str(value).encode()), 8) + text


def write(file, settings, tensors):
    """From `(key, value)`s and `[name, sizes, type]`s, with data for any small sizes. Gives the header's length."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings))
    data = b""
    for key, value in settings:
        kind, own = _value(value)
        header += _value(key)[1] + _unsigned(kind, 4) + own
    for tensor in tensors:
        name, sizes, kind = (tensor + [0] * 3)[:3] if isinstance(tensor, list) else (tensor, [1], 0)
        sizes = [size if isinstance(size, int) else 1 for size in (sizes if isinstance(sizes, list) else [sizes])]
        header += _value(str(name))[1] + _unsigned(len(sizes), 4) + b"".join(_unsigned(n, 8) for n in sizes)
        header += _unsigned(kind, 4) + _unsigned(len(data), 8)
        known = TYPES.get(kind if isinstance(kind, int) else 0, TYPES[0])
        size = min(max(math.prod(sizes) // known.block * known.block_bytes, 0), 1 << 20)
        data += b"\x3c" * (size + -size % 32)  # A finite number in each type.
    file.write_bytes(header + bytes(-len(header) % 32) + data)
    return len(header)
