"""Each setting of a folder is followed, known to be harmless, or refused by name."""

import json

import huggingface_hub
import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

from jaxaccel.checkpoints.config_fields import CONFIG
from jaxaccel.checkpoints.families import FAMILIES
from jaxaccel.checkpoints.generation_config import GENERATION
from jaxaccel.checkpoints.loading import open_checkpoint
from tests import families, generation_settings, tiny_llama
from tests.tiny_llama import LLAMA3_ROPE, write_checkpoint

NORM = "model.norm.weight"


def write(folder, name, **settings):
    return (write_checkpoint if name in tiny_llama.VARIANTS else families.write)(folder, name, **settings)


def final_norm(folder):
    return open_checkpoint(folder).read("norm/scale", (48,))[0]


def save_with_norm(file, value):
    tensors = tiny_llama.tensors(tiny_llama.BASE | tiny_llama.VARIANTS["llama3"])
    save_file(tensors | {NORM: np.full(48, value, np.float32)}, file)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_that_transformers_saves_is_known(family):
    settings = transformers.CONFIG_MAPPING[family]().to_dict()
    assert all(map(CONFIG.knows, settings)), [name for name in settings if not CONFIG.knows(name)]


def test_every_generation_setting_of_transformers_is_known():
    assert [name for name in transformers.GenerationConfig().to_dict() if not GENERATION.knows(name)] == []


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tied", {"logit_scale": 0.5}, "'logit_scale' is unknown.*remove it"),
        ("tied", {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}, "'scale_emb'.*'scale_depth', 'dim_m"),
        ("tied", {"rope_interleaved": True}, "rope_interleaved=True"),
        ("tied", {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        ("tied", {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("tied", {"is_causal": False}, "is_causal=False"),
        ("tied", {"num_beams": 4}, "num_beams=4"),
        ("tied", {"transformers_weights": "../model.safetensors"}, "transformers_weights must name a file in"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("gpt2", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
        ("bert", {"is_causal": True}, "is_causal=True"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("roberta", {"is_decoder": True}, "is_decoder=True"),
        ("online", {"quantization_config": {"quant_method": "bitnet", "group_size": 8}}, "group_size"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        open_checkpoint(write(tmp_path, name, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "num_beams=4"),
        ({"guidance_scale": 1.5}, "guidance_scale=1.5"),
        ({"exponential_decay_length_penalty": [4, 1.1]}, "exponential_decay_length_penalty"),
        ({"mood": "calm"}, "'mood' is unknown"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a number above 0"),
        ({"no_repeat_ngram_size": 1.5}, "no_repeat_ngram_size must be a whole number"),
        ({"suppress_tokens": "8"}, "suppress_tokens must be a list"),
        ({"bad_words_ids": [[96]]}, "bad_words_ids must be .* from 0 to 95"),
        ({"sequence_bias": [[[1], "much"]]}, "sequence_bias must be"),
        ({"stop_strings": [""]}, "stop_strings must be"),
    ],
)
def test_a_generation_setting_that_is_not_followed_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(ValueError, match=rf"generation_config\.json cannot be used: .*{message}"):
        open_checkpoint(generation_settings.write(tmp_path, settings))


def test_notes_training_settings_and_features_that_are_off_change_nothing(tmp_path):
    plain = open_checkpoint(write_checkpoint(tmp_path, "tied"))
    notes = {"_name_or_path": "x", "torch_dtype": "bfloat16", "unsloth_version": "1", "attention_dropout": 0.1}
    off = {"rope_interleaved": False, "pruned_heads": {}, "num_beams": 1, "logit_scale": None, "do_sample": True}
    noted = open_checkpoint(write_checkpoint(tmp_path, "tied", **notes, **off))
    assert (noted.config, noted.decoding) == (plain.config, plain.decoding)


@pytest.mark.parametrize(
    ("name", "leftovers"),
    [
        ("bert", {"emb_size": 312, "cell": {}, "pre_trained": "", "structure": [], "training": ""}),  # TinyBERT
        ("bert", {"init_class": "BertModel", "fuse": False, "pool_act": "tanh"}),  # PaddleNLP
        ("roberta", {"export_model_type": "transformer", "loss_type": "focal", "task": "spam", "threshold": 0.4}),
        ("gpt2", {"line_by_line": True, "n_vocab": 50257}),  # aitextgen
        ("gpt2", {"author": "A. Name", "created_date": "2021-04-28", "bias": True}),
        ("online", {"is_bitnet_config": True}),  # Falcon
        ("qwen2", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}, "tokenizer_padding_side": ""}),
    ],
)
def test_what_other_tools_leave_in_a_configuration_changes_nothing(tmp_path, name, leftovers):
    plain = open_checkpoint(write(tmp_path, name))
    assert open_checkpoint(write(tmp_path, name, **leftovers)).config == plain.config


def test_a_harmless_name_does_not_hide_the_tensors_that_it_stands_for(tmp_path):
    bias = {"model.layers.0.self_attn.q_proj.bias": np.ones(48, np.float32)}
    with pytest.raises(ValueError, match=r"q_proj\.bias"):
        open_checkpoint(write_checkpoint(tmp_path, "tied", lambda weights: weights.update(bias), bias=True))


def test_generation_settings_come_from_the_configuration_only_without_a_file_of_their_own(tmp_path):
    write_checkpoint(tmp_path, "tied", repetition_penalty=1.5)
    assert open_checkpoint(tmp_path).decoding.repetition_penalty == 1.5
    (tmp_path / "generation_config.json").write_text("{}")
    assert open_checkpoint(tmp_path).decoding.repetition_penalty == 1


def test_the_original_context_counts_outside_the_rotary_settings_too(tmp_path):
    def frequencies(**settings):
        return open_checkpoint(write_checkpoint(tmp_path, "llama3", **settings)).config.rotary.frequencies

    inside = frequencies(rope_scaling=LLAMA3_ROPE | {"original_max_position_embeddings": 16})
    assert frequencies(original_max_position_embeddings=16) == inside != frequencies()


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("bert", "BertForTokenClassification"),
        ("bert", "BertForMultipleChoice"),
        ("roberta", "RobertaForQuestionAnswering"),
        ("tied", "LlamaForSequenceClassification"),
        ("gpt2", "GPT2ForTokenClassification"),
    ],
)
def test_a_checkpoint_for_another_task_is_refused(tmp_path, name, architecture):
    with pytest.raises(ValueError, match=f"'{architecture}', which is for another task"):
        open_checkpoint(write(tmp_path, name, architectures=[architecture]))


def test_one_file_wins_over_an_index_whether_or_not_its_shards_are_left(tmp_path):
    write_checkpoint(tmp_path, "llama3")
    save_with_norm(tmp_path / "model.safetensors", 7)
    assert set(final_norm(tmp_path)) == {7}
    (tmp_path / "model-0.safetensors").unlink()
    assert set(final_norm(tmp_path)) == {7}


def test_the_weights_that_the_configuration_names_win_over_both(tmp_path):
    write_checkpoint(tmp_path, "llama3", transformers_weights="ema.safetensors")
    save_with_norm(tmp_path / "model.safetensors", 7)
    save_with_norm(tmp_path / "ema.safetensors", 8)
    assert set(final_norm(tmp_path)) == {8}


def test_an_adapter_beside_the_weights_is_not_dropped(tmp_path):
    (write_checkpoint(tmp_path, "tied") / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapters are not applied; merge"):
        open_checkpoint(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-multilingual-cased",
        "distilbert/distilbert-base-uncased",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_the_settings_of_published_models_are_known(name):
    try:
        file = huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} is neither cached nor in reach: {error}")
    with open(file) as opened:
        assert [field for field in json.load(opened) if not CONFIG.knows(field)] == []
