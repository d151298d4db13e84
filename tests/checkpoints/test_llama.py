import json
import os

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxaccel as ja
from jaxaccel.checkpoints.folder import MAX_JSON_BYTES, Tensors
from tests.tiny_llama import IDS, write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_scaling": {"rope_type": "axial", "factor": 4.0}}, "rope_type='axial'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 81}, r"calls for \[48, 81\].*down_proj.weight \[48, 80\]"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"num_hidden_layers": 10**9}, "lacks the tensor"),
        ({"vocab_size": 10**12}, "vocabulary must be"),
        ({"num_labels": 10**9}, "1,000,000,000 labels, and the limit"),
        ({"eos_token_id": [True]}, "eos_token_id"),
        ({"model_type": "qwen3", "mlp_bias": 2**40}, "lacks the tensor"),
        ({"model_type": "mistral", "sliding_window": -1}, "window must be above 0"),
        ({"rope_scaling": {"rope_type": "linear", "factor": float("nan")}}, "factor must be finite"),
        ({"head_dim": 10**10}, "cannot rotate"),
        ({"num_key_value_heads": 0}, "kv_heads|zero"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 1}, "no place for.*layers.1"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        ja.text_generation(write_checkpoint(tmp_path, "tied", **settings), "float32")


@pytest.mark.parametrize(("weights", "value"), [("int8", np.nan), ("float32", np.inf), ("float16", 1e5)])
def test_non_finite_weights_are_refused_by_name(tmp_path, weights, value):
    folder = write_checkpoint(tmp_path, "tied", lambda tensors: tensors[UP].put(5, value))
    with pytest.raises(ValueError, match=r"layers/1/up/kernel.*non-finite"):
        ja.text_generation(folder, weights)


@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "cannot be read as safetensors"), ("config.json", "not valid JSON")]
)
def test_a_cut_file_is_named(tmp_path, name, message):
    file = write_checkpoint(tmp_path, "tied") / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        ja.text_generation(tmp_path)


def test_bfloat16_tensors_and_a_config_saved_on_windows_load(tmp_path):
    logits = []
    for dtype in (np.float32, jnp.bfloat16):
        write_checkpoint(
            tmp_path, "tied", lambda t, d=dtype: t.update({n: t[n].astype(jnp.bfloat16).astype(d) for n in t})
        )
        logits.append(ja.text_generation(tmp_path, "float32").logits(IDS[:5]))
        config = tmp_path / "config.json"
        config.write_text(config.read_text().replace(", ", ",\r\n"), "utf-8-sig")
        logits.append(ja.text_generation(tmp_path, "float32").logits(IDS[:5]))
    assert all(np.array_equal(logits[0], other) for other in logits[1:])


def test_an_unknown_model_or_format_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/no-such-model", tmp_path / "missing"):
        with pytest.raises(ValueError, match=f"unknown model '{name}'"):
            ja.text_generation(name)
    with pytest.raises(ValueError, match=r"has no config\.json"):
        ja.text_generation(tmp_path)
    with pytest.raises(ValueError, match="unknown weight format 'int3'"):
        ja.text_generation(tmp_path, "int3")


def test_a_tied_table_may_go_by_either_name_and_a_head_that_differs_is_used(tmp_path):
    table = "model.embed_tokens.weight"
    head = "lm_head.weight"

    def logits(edit):
        return ja.text_generation(write_checkpoint(tmp_path, "tied", edit), "float32").logits(IDS[:5])

    tied = logits(lambda t: t.update({head: t[table].copy()}))
    np.testing.assert_array_equal(logits(lambda t: t.update({head: t.pop(table)})), tied)
    np.testing.assert_allclose(logits(lambda t: t.update({head: t[table] * 2})), tied * 2, rtol=1e-6)


def test_a_json_file_past_the_limit_is_refused(tmp_path):
    os.truncate(write_checkpoint(tmp_path, "tied") / "config.json", MAX_JSON_BYTES + 1)
    with pytest.raises(ValueError, match=r"config\.json has 67,108,865 bytes, and the limit"):
        ja.text_generation(tmp_path)


def test_the_index_chooses_between_two_copies_and_stays_in_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, "llama3") / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    for number in range(2):
        file = tmp_path / f"model-{number}.safetensors"
        save_file(load_file(file) | {UP: np.float32([number])}, file)
    for number in range(2):
        index.write_text(json.dumps({"weight_map": shards | {UP: f"model-{number}.safetensors"}}))
        assert Tensors(tmp_path, "").read(UP) == [number]
    index.write_text(json.dumps({"weight_map": shards | {UP: f"../{tmp_path.name}/model-0.safetensors"}}))
    with pytest.raises(ValueError, match="files in its own folder"):
        ja.text_generation(tmp_path)
