"""Gemma 3, Phi-3, Qwen3's experts and YaRN, in files that are written as llama.cpp's converter writes them."""

import collections
import re

import gguf
import numpy as np
import pytest

import jaxaccel as ja
from benchmarks import gguf_files
from benchmarks.gguf_files import Type
from tests import families
from tests.make_reference import PATH
from tests.oracles import error
from tests.tiny_llama import IDS

REFERENCE = dict(np.load(PATH))


def gemma(writer):
    writer.add_sliding_window(7)
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(8.0)


def longrope(writer):
    writer.add_rope_dimension_count(12)
    writer.add_sliding_window(0)
    writer.add_rope_scaling_orig_ctx_len(33)
    writer.add_rope_scaling_attn_factors(np.sqrt(1 + np.log(400 / 33) / np.log(33)))
    for length in ("long", "short"):
        writer.add_tensor(f"rope_factors_{length}.weight", np.float32(families.LONGROPE[f"{length}_factor"]))


def experts(writer):
    writer.add_expert_count(6)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(64)


def yarn(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4.0)
    writer.add_rope_scaling_orig_ctx_len(24)


CASES = {
    "gemma3_scaled": ({"model_type": "gemma3", "rope_theta": 1e6}, gemma),
    "phi3": ({"rms_norm_eps": 1e-5}, lambda writer: writer.add_sliding_window(9)),
    "longrope": ({"rms_norm_eps": 1e-5}, longrope),
    "qwen3_moe": ({"model_type": "qwen3moe"}, experts),
    "yarn": ({}, yarn),
    "mistral": ({"model_type": "llama"}, lambda writer: writer.add_sliding_window(13)),
}


def write(path, name, kind=lambda name: Type.F32):
    settings, more = CASES[name]
    parts = collections.defaultdict(list)
    for key, w in families.with_experts_apart(families.tensors(name)).items():
        parts[re.sub(r"experts\.\d+", "experts", key)].append(w + ("gemma" in name and "norm" in key))
    tensors = [(key, np.stack(own) if "experts" in key else own[0]) for key, own in parts.items()]
    return gguf_files.write(path, families.SETTINGS[name] | settings, tensors, kind, more)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_file_gives_the_logits_of_its_source(tmp_path, name):
    logits = ja.text_generation(write(tmp_path / "m.gguf", name)).logits(IDS[:40])
    np.testing.assert_allclose(logits, REFERENCE[f"family_{name}"][0], rtol=0, atol=1e-3)


def test_experts_of_several_types_keep_their_values(tmp_path):
    kinds = {"ffn_gate_exps": Type.Q4_0, "ffn_up_exps": Type.Q5_0, "ffn_down_exps": Type.Q8_0}
    file = write(tmp_path / "m.gguf", "qwen3_moe", lambda name: kinds.get(name.split(".")[-2], Type.F32))
    exact = [(t.name, gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(file).tensors]
    settings = families.SETTINGS["qwen3_moe"] | CASES["qwen3_moe"][0]
    floats = gguf_files.write(tmp_path / "f32.gguf", settings, exact, lambda _: Type.F32, experts)
    generate = ja.text_generation(file, activations="float")
    assert {w.format for w in generate.report.weights if len(w.shape) == 3} == {"int4", "q5_0", "int8"}
    assert error(generate.logits(IDS[:9]), ja.text_generation(floats).logits(IDS[:9])) < 1e-5


def test_a_type_without_a_format_of_its_own_is_named_in_the_report(tmp_path):
    file = write(tmp_path / "m.gguf", "qwen3_moe", lambda name: Type.MXFP4 if "down_exps" in name else Type.F32)
    converted = [(w.path, w.format, w.note) for w in ja.text_generation(file).report.weights if "MXFP4" in w.note]
    assert converted == [(f"layers/{number}/down/kernel", "int8", "converted from MXFP4") for number in range(2)]
