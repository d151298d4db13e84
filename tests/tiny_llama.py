"""Small random Llama checkpoints, written the same way for the tests and for their reference values."""

import json

import numpy as np
from safetensors.numpy import save_file

BASE = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biased": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 20,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "num_key_value_heads": 1},
}
# Longer than one chunk of a prompt.
IDS = np.random.RandomState(0).randint(0, 96, 300)


def tensors(c):
    random = np.random.RandomState(1)
    width = c["hidden_size"]
    hidden = c["intermediate_size"]
    q = c["num_attention_heads"] * c["head_dim"]
    kv = c["num_key_value_heads"] * c["head_dim"]
    shapes = {"model.embed_tokens.weight": (c["vocab_size"], width), "model.norm.weight": (width,)}
    if not c.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (c["vocab_size"], width)
    for layer in range(c["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (q, width),
            "self_attn.k_proj": (kv, width),
            "self_attn.v_proj": (kv, width),
            "self_attn.o_proj": (width, q),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if c.get("mlp_bias") and len(shape) == 2:
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return {name: (random.randn(*shape) * 0.2 + ("norm" in name)).astype(np.float32) for name, shape in shapes.items()}


def write_checkpoint(folder, variant, edit=lambda weights: None, **settings):
    config = BASE | VARIANTS[variant]
    weights = tensors(config)
    edit(weights)
    (folder / "config.json").write_text(json.dumps(config | settings))
    if variant != "llama3":
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({name: w for name, w in weights.items() if shard_of[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder
