"""Small random checkpoints of the families other than Llama, the same for the tests and for their reference values."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxaccel.checkpoints.folder import locate

SHAPES = Path(__file__).parent / "data" / "shapes.json"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "eos_token_id": 2, "bos_token_id": 1}
ENCODER = SIZES | {"max_position_embeddings": 40, "id2label": {"0": "low", "1": "middle", "2": "high"}}


def bitnet(linear_class, mode="offline"):
    own = {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}
    return DECODER | {"model_type": "bitnet", "tie_word_embeddings": True, "quantization_config": own}


def factors(pairs, top):
    return np.linspace(1, top, pairs).round(3).tolist()


GEMMA = DECODER | {"model_type": "gemma3_text", "head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window": 7}
MOE = DECODER | {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
LONGROPE = {"type": "longrope", "short_factor": factors(6, 1.5), "long_factor": factors(6, 9)}
SETTINGS = {
    "mistral": DECODER | {"model_type": "mistral", "sliding_window": 13, "head_dim": 24},
    "gemma3": GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    "gemma3_scaled": GEMMA
    | {"num_hidden_layers": 6, "query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": DECODER | {"model_type": "phi3", "sliding_window": 9, "pad_token_id": 0},
    "longrope": DECODER
    | {"model_type": "phi3", "pad_token_id": 0, "rope_scaling": LONGROPE, "partial_rotary_factor": 0.75}
    | {"original_max_position_embeddings": 33, "max_position_embeddings": 400},
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "qwen3_moe_mixed": MOE | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 20},
    "qwen2_sliding": DECODER
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "yarn": DECODER | {"model_type": "qwen3", "head_dim": 32, "rope_scaling": YARN, "max_position_embeddings": 96},
    "yarn_tuned": DECODER
    | {"model_type": "llama", "max_position_embeddings": 96}
    | {"rope_scaling": YARN | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "mscale": 2, "mscale_all_dim": 1}},
    "dynamic": DECODER
    | {"model_type": "llama", "max_position_embeddings": 33, "rope_scaling": {"rope_type": "dynamic", "factor": 6.0}},
    "qwen2": DECODER | {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 4, "tie_word_embeddings": True},
    "qwen3": DECODER | {"model_type": "qwen3", "head_dim": 32},
    "phi": DECODER | {"model_type": "phi", "num_key_value_heads": 4, "partial_rotary_factor": 0.4},
    "gpt2": {"model_type": "gpt2", "vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 41},
    "bitlinear": bitnet("bitlinear"),
    "autobitlinear": bitnet("autobitlinear"),
    "online": bitnet("autobitlinear", "online"),
    "bert": ENCODER | {"model_type": "bert", "problem_type": "multi_label_classification"},
    "roberta": ENCODER | {"model_type": "roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "distilbert": {
        "model_type": "distilbert",
        "vocab_size": 96,
        "dim": 64,
        "hidden_dim": 96,
        "n_layers": 2,
        "n_heads": 4,
    },
}
ENCODERS = ("bert", "roberta", "distilbert")
LONG = ("mistral", "gemma3", "phi3", "longrope", "qwen3_moe", "dynamic")
"""These are also compared on a sequence that goes round a sliding window's cache, and token by token."""
LONG_IDS = np.random.RandomState(4).randint(0, 96, 700)
LONG_STEP = 23
# 1 is RoBERTa's padding id, which takes no position.
SEQUENCES = [[5], list(range(3, 41)), [0, 9, 1, 7, 2], list(range(60, 49, -1))]


def tensors(name):
    random = np.random.RandomState(2)
    packed = name in ("bitlinear", "autobitlinear")
    found = {}
    for key, shape in json.loads(SHAPES.read_text())[name].items():
        is_gain = len(shape) == 1 and key.endswith("weight")
        found[key] = (random.randn(*shape) * 0.2 + is_gain).astype(np.float32)
        if packed and "proj" in key:
            codes = random.randint(0, 3, (4, shape[0] // 4, shape[1]))
            found[key] = sum(codes[quarter] << 2 * quarter for quarter in range(4)).astype(np.uint8)
            found[f"{key}_scale"] = np.float32([random.uniform(3, 6) ** (1 if name == "bitlinear" else -1)])
    return found


def with_experts_apart(stacked):
    """Returns the tensors as the Hub has them, from those of transformers' modules."""
    apart = {key: w for key, w in stacked.items() if w.ndim < 3}
    for key in stacked.keys() - apart:
        prefix, _, joined = key.rpartition(".")
        names = joined.split("_")[:-1]
        for number, expert in enumerate(stacked[key]):
            parts = zip(names, np.split(expert, len(names)), strict=True)
            apart |= {f"{prefix}.{number}.{name}_proj.weight": w for name, w in parts}
    return apart


def write(folder, name, **settings):
    (folder / "config.json").write_text(json.dumps(SETTINGS[name] | settings))
    save_file(with_experts_apart(tensors(name)), folder / "model.safetensors", {"format": "pt"})
    return folder


def with_head(folder, name):
    """A real masked language model, with a random classifier in place of its head."""
    source = locate(name)
    random = np.random.RandomState(3)
    for file in source.iterdir():
        if file.suffix in (".json", ".txt"):
            (folder / file.name).write_bytes(file.read_bytes())
    body = {key: w for key, w in load_file(source / "model.safetensors").items() if key.startswith(("bert", "roberta"))}
    outputs = {"classifier.dense": 768, "classifier.out_proj": 2} if "roberta" in name else {"classifier": 2}
    for module, size in outputs.items():
        body[f"{module}.weight"], body[f"{module}.bias"] = (
            np.float32(random.randn(size, *n) * 0.1) for n in ([768], [])
        )
    save_file(body, folder / "model.safetensors", {"format": "pt"})
    return folder
