"""Targets that damage a small file or folder, load it, and use what was loaded."""

import functools
import json
import shutil
import struct
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors
import transformers
from safetensors.numpy import load_file, save_file

import jaxaccel as ja
from jaxaccel.checkpoints.loading import open_checkpoint, write_packed
from jaxaccel.checkpoints.source import abstract_model
from jaxaccel.formats import trees
from jaxaccel.models.config import DecoderConfig
from tests import families, generation_settings, raw_gguf, tiny_llama
from tests.fuzz.mutations import mutate, spoil

DATA = Path(__file__).parents[1] / "data"
CHAT = [{"role": "user", "content": "ab c"}]
_ran = set()

jax.config.update("jax_disable_most_optimizations", True)
jax.devices()  # Its threads are not counted against the first case's memory.


def _use(path):
    """Reads every tensor. Compiling is what takes time, so a model like one that has run is not run again."""
    checkpoint = open_checkpoint(path)
    shapes = trees.arrays_by_path(abstract_model(checkpoint.config))
    pieces = jax.tree.map(jax.typeof, [checkpoint.read(name, like.shape) for name, like in shapes.items()])
    tokenizer = checkpoint.tokenizer() if path.is_file() else None
    if tokenizer is not None:
        tokenizer.decode(tokenizer("ab c\xe9 12<s>")["input_ids"])
    template = tokenizer is not None and tokenizer.chat_template
    kind = repr((checkpoint.config, pieces, checkpoint.end_tokens, checkpoint.decoding, template))
    if kind in _ran:
        return
    if not isinstance(checkpoint.config, DecoderConfig):
        ja.text_classification(path, "float32").logits([[0, 3]])
    elif tokenizer is None:
        ja.text_generation(path, "float32" if not checkpoint.settled else "auto").tokens([0, 3], 1)
    else:
        ja.text_generation(path)(CHAT if tokenizer.chat_template else "ab", 1)
    _ran.add(kind)


def _mutate_json(random, file, more=None):
    if random.random() < 0.1:
        return spoil(random, file)
    file.write_text(json.dumps(mutate(random, json.loads(file.read_text()), more)))


def _mutate_tensors(random, tensors):
    name = random.choice(sorted(tensors))
    w = tensors.pop(name)
    others = [w.ravel(), w[None], w.T, np.zeros((), w.dtype), np.zeros((0, *w.shape), w.dtype), np.stack([w, w])]
    others += [np.atleast_1d(w)[1:], np.zeros((0, 2**40), w.dtype), np.full_like(w, random.choice([0, 255]))]
    others += [w.astype(random.choice(["bool", "uint8", "int32", "int64", "float16", "float64", "complex64"]))]
    if random.random() < 0.9:
        tensors[name if random.random() < 0.9 else f"{name}x"] = np.array(random.choice(others), order="C")


def _mutate_safetensors(random, file):
    with safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    tensors = load_file(file)
    way = random.random()
    if way < 0.1:
        return spoil(random, file, 8 + int.from_bytes(file.read_bytes()[:8], "little"))
    if way < 0.2:  # The container's own header.
        data = file.read_bytes()
        size = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + size], object_pairs_hook=lambda pairs: dict(sorted(pairs)))
        if random.random() < 0.5:
            entry = header[random.choice(sorted(tensors))]
            entry["dtype"] = random.choice(["F8_E4M3", "F8_E8M0", "I8"])
            entry["shape"] = [entry["data_offsets"][1] - entry["data_offsets"][0]]
        else:
            header = mutate(random, header)
        text = json.dumps(header).encode()
        return file.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + size :])
    if way < 0.45 or "jaxaccel.arrays" not in metadata:
        _mutate_tensors(random, tensors)
    else:
        key = random.choice(["jaxaccel.arrays", "jaxaccel.arrays", "jaxaccel.tree"])
        metadata[key] = json.dumps(mutate(random, json.loads(metadata[key])))
    save_file(tensors, file, metadata)


def saved_params(random, folder):
    file = Path(shutil.copy(DATA / "params_v1.safetensors", folder))
    like = ja.load_params(file) if random.random() < 0.3 else None
    _mutate_safetensors(random, file)
    params = ja.load_params(file, like)
    for w in jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, ja.QuantizedArray)):
        if isinstance(w, ja.QuantizedArray):
            assert all(type(size) is int for size in w.shape) and ja.dequantize(w).shape == w.shape
    ja.save_params(folder / "again", params)


@functools.cache
def _original(name):
    """A folder that lasts as long as the process. Its config.json has every key that transformers knows."""
    keeper = tempfile.TemporaryDirectory()
    folder = Path(keeper.name)
    if name == "packed encoder":
        write_packed(_original("roberta")[0], folder, "float32")
        return folder, keeper
    (tiny_llama.write_checkpoint if name in tiny_llama.VARIANTS else families.write)(folder, name)
    settings = json.loads((folder / "config.json").read_text())
    defaults = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(json.dumps(settings))).to_dict()
    (folder / "config.json").write_text(json.dumps(defaults | settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 5], "bos_token_id": 1}))
    return folder, keeper


_MORE_SETTINGS = {
    **dict.fromkeys(("num_labels", "num_hidden_layers", "n_layer", "n_layers", "max_window_layers"), 2),
    **dict.fromkeys(("head_dim", "sliding_window", "hidden_size", "max_position_embeddings"), 16),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window", "is_causal"), True),
    "partial_rotary_factor": 0.5,
    "rope_theta": 100.0,
    "rope_scaling": tiny_llama.LLAMA3_ROPE,
    "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    "quantization_config": families.SETTINGS["bitlinear"]["quantization_config"],
    "per_layer_config": {"0": {"intermediate_size": 8}},
}


_MORE_GENERATION = {name: value for case in generation_settings.CASES.values() for name, value in case.items()}


def checkpoint_folder(random, folder):
    file = random.choice(["config.json"] * 7 + ["generation_config.json", "tensors"] * 2 + ["index"])
    name = "llama3" if file == "index" else random.choice([*tiny_llama.VARIANTS, *families.SETTINGS])
    shutil.copytree(_original(name)[0], folder, dirs_exist_ok=True)
    if file == "tensors":
        _mutate_safetensors(random, random.choice(sorted(folder.glob("*.safetensors"))))
    elif file == "index":
        _mutate_json(random, folder / "model.safetensors.index.json")
    else:
        _mutate_json(random, folder / file, _MORE_SETTINGS if file == "config.json" else _MORE_GENERATION)
    _use(folder)


def packed_folder(random, folder):
    source = (
        DATA / random.choice(["packed_v1", "packed_v2"]) if random.random() < 0.6 else _original("packed encoder")[0]
    )
    shutil.copytree(source, folder, dirs_exist_ok=True)
    file = random.choice(sorted(folder.glob("*.safetensors")))
    way = random.random()
    if way < 0.6:
        index = json.loads((folder / "jaxaccel.json").read_text())
        kind = random.choice(sorted(index.keys() & {"decoder", "encoder", "decoding"}))
        index = index | {kind: mutate(random, index[kind])} if way < 0.45 else mutate(random, index)
        (folder / "jaxaccel.json").write_text(json.dumps(index))
    elif way < 0.65:
        file.unlink()
    elif way < 0.7:
        shutil.copy(source / random.choice(sorted(source.glob("*.safetensors"))).name, file)
    else:
        _mutate_safetensors(random, file)
    _use(folder)


def gguf_file(random, folder):
    settings, tokenizer, tensors = raw_gguf.parts(random.choice(["llama", "qwen2"]))
    part = random.choice(["settings", "tokenizer", "tensors"] * 3 + ["type", "twice", "bytes"])
    file = folder / "m.gguf"
    settings = mutate(random, settings) if part == "settings" else settings
    pairs = [*settings.items(), *(mutate(random, tokenizer) if part == "tokenizer" else tokenizer).items()]
    if part == "type":
        random.choice(tensors)[2] = random.randrange(42)
    if part == "twice":
        pairs.append((random.choice(pairs)[0], random.choice(pairs)[1]))
    header = raw_gguf.write(file, pairs, mutate(random, tensors) if part == "tensors" else tensors)
    if part == "bytes":
        spoil(random, file, header)
    _use(file)
