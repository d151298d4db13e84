"""Writing GGUF files with the `gguf` package, in the way of llama.cpp's converter."""

import ctypes
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import gguf
import numpy as np

from jaxaccel.checkpoints.folder import Tensors, locate
from jaxaccel.cli import DEFAULT_MODEL

Type = gguf.GGMLQuantizationType


def write(
    path: Path,
    config: dict,
    tensors: Iterable[tuple[str, np.ndarray]],
    kind: Callable[[str], Type] = lambda name: Type.F16,
    more: Callable[[gguf.GGUFWriter], None] = lambda writer: None,
) -> Path:
    """From the settings and tensors of a Hugging Face checkpoint. `kind` gives a matrix's type from its GGUF name."""
    architecture = config["model_type"]
    heads = config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_context_length(4096)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    more(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    for name, w in tensors:
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        w = w.astype(np.float32)
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            w = w.reshape(-1, 2, size // 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)
        own = kind(name) if w.ndim > 1 else Type.F32
        writer.add_tensor(name, gguf.quantize(w, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_pair_tokenizer(folder: Path, pre: str) -> Callable[[gguf.GGUFWriter], None]:
    def add(writer: gguf.GGUFWriter) -> None:
        source = json.loads((folder / "tokenizer.json").read_bytes())
        added = {token["id"]: token for token in source["added_tokens"]}
        texts = {id: text for text, id in source["model"]["vocab"].items()} | {
            i: t["content"] for i, t in added.items()
        }
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([texts[id] for id in range(len(texts))])
        kinds = {id: gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"] for id, token in added.items()}
        writer.add_token_types([kinds.get(id, gguf.TokenType.NORMAL) for id in range(len(texts))])
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    return add


def cached(folder: Path, model: str, kind: str, importance: Callable[[], dict[str, np.ndarray]] | None = None) -> Path:
    """`"smollm2"`, or `"1b"` with random weights, in F16 or as llama.cpp quantizes that. It is made only once.

    `importance` returns an importance matrix for llama.cpp: a weight for each input, by the name of a tensor.
    """
    path = folder / f"{model}-{kind}{'-imatrix' if importance else ''}.gguf"
    draft = folder / "draft"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "F16":
        source = locate(DEFAULT_MODEL)
        config = json.loads((source / "config.json").read_bytes())
        stored = Tensors(source, "")
        tensors = ((name, stored.read(name)) for name in sorted(stored))
        if model == "1b":
            config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
            config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
            tensors = _random_1b(config["vocab_size"])
        write(draft, config, tensors, more=byte_pair_tokenizer(source, "smollm"))
    else:
        import llama_cpp

        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
        if importance:
            rows = {name.encode(): np.ctypeslib.as_ctypes(np.array(x, np.float32)) for name, x in importance().items()}
            entries = [(name, row, len(row)) for name, row in rows.items()]
            options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(rows) + 1))(*entries)  # An empty one ends it.
        if llama_cpp.llama_model_quantize(bytes(cached(folder, model, "F16")), bytes(draft), ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not make {path}")
    return draft.replace(path)


def _random_1b(vocabulary: int) -> Iterable[tuple[str, np.ndarray]]:
    attention = {"q": (2048, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 2048)}
    layer = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (8192, 2048), "mlp.up_proj": (8192, 2048), "mlp.down_proj": (2048, 8192)}
    layer |= {"input_layernorm": (2048,), "post_attention_layernorm": (2048,)}
    shapes = {"embed_tokens": (vocabulary, 2048), "norm": (2048,)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(16) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        yield f"model.{name}.weight", (random.random(shape, np.float32) - 0.5) * 0.07 + (len(shape) == 1)
