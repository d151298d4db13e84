import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxaccel as ja
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.checkpoints.source import abstract_model
from jaxaccel.cli import DEFAULT_CLASSIFIER
from tests import families
from tests.make_reference import GPT2, PATH, REAL_ENCODERS, TEXTS, VOCABULARY_STEP
from tests.oracles import error
from tests.tiny_llama import IDS

REFERENCE = dict(np.load(PATH))
DECODERS = [name for name in families.SETTINGS if name not in families.ENCODERS]

QUICK = ("gemma3", "phi3", "qwen3_moe", "qwen2", "gpt2", "bitlinear")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DECODERS])
def test_decoders_match_transformers_in_a_prompt_and_from_the_cache(tmp_path, name):
    generate = ja.text_generation(families.write(tmp_path, name), "float32")
    expected = REFERENCE[f"family_{name}"][0]
    # At position 31 a BitNet activation lies on a tie, which transformers' own two linear classes round differently.
    count = 31 if "bitlinear" in name else 40
    np.testing.assert_allclose(generate.logits(IDS[:count]), expected[:count], rtol=0, atol=1e-3)
    if name not in families.LONG:
        new = generate.tokens(IDS[:30], 8, ignore_eos=True)
        assert generate.logits([*IDS[:30], *new[:-1]])[29:].argmax(-1).tolist() == new
        return
    assert generate.tokens(IDS[:30], 24, ignore_eos=True) == REFERENCE[f"tokens_{name}"].tolist()
    logits = generate.logits(families.LONG_IDS)[:: families.LONG_STEP]
    np.testing.assert_allclose(logits, REFERENCE[f"long_{name}"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe"])
def test_packed_decoders_stay_near_transformers_past_their_window(tmp_path, name):
    generate = ja.text_generation(families.write(tmp_path, name), "int8")
    errors = list(map(error, generate.logits(families.LONG_IDS)[:: families.LONG_STEP], REFERENCE[f"long_{name}"]))
    assert np.median(errors) < 0.05  # Rounding gives a few tokens other experts.
    assert {w.format for w in generate.report.weights if len(w.shape) > 1} == {"int8"}


def test_rows_of_a_batch_pass_the_original_length_of_longrope_each_at_its_own_step(tmp_path):
    generate = ja.text_generation(families.write(tmp_path, "longrope"), "float32")
    prompts = [IDS[:30], IDS[5:32], IDS[:50]]
    together = generate.tokens(prompts, 24, ignore_eos=True)
    assert together[0] == REFERENCE["tokens_longrope"].tolist()
    assert together[1:] == [generate.tokens(prompt, 24, ignore_eos=True) for prompt in prompts[1:]]


def test_without_a_cache_the_window_holds_too(tmp_path):
    generate = ja.text_generation(families.write(tmp_path, "mistral"), "float32", kv_cache=False)
    assert generate.tokens(IDS[:30], 3, ignore_eos=True) == REFERENCE["tokens_mistral"][:3].tolist()


def test_the_cache_of_a_sliding_layer_does_not_grow_with_the_sequence(tmp_path):
    model = abstract_model(open_checkpoint(families.write(tmp_path, "gemma3")).config)
    caches = jax.eval_shape(lambda: model.empty_cache(1, 100_000, 256))
    assert [cache.keys.shape[1] for cache in caches] == [320, 100_000, 320]


def test_experts_that_are_stored_as_stacks_are_the_same_model(tmp_path):
    apart = open_checkpoint(families.write(tmp_path, "qwen3_moe")).read("layers/1/up/kernel", (6, 128, 64))
    save_file(families.tensors("qwen3_moe"), tmp_path / "model.safetensors")
    (stacked,) = open_checkpoint(tmp_path).read("layers/1/up/kernel", (6, 128, 64))
    np.testing.assert_array_equal(stacked, np.concatenate(apart, axis=1))


def test_yarns_attn_factor_multiplies_its_own(tmp_path):
    scaling = families.YARN | {"attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3-8B cancels it in this way.
    config = open_checkpoint(families.write(tmp_path, "yarn", rope_scaling=scaling)).config
    assert config.rotary.attention_factor == pytest.approx(1)


def test_a_router_keeps_8_bits(tmp_path):
    report = ja.text_generation(families.write(tmp_path, "qwen3_moe"), "int4").report
    formats = {w.path: w.format for w in report.weights}
    assert [formats[f"layers/0/{name}/kernel"] for name in ("router", "up", "down")] == ["int8", "int4", "int4"]


@pytest.mark.parametrize("name", ["bitlinear", "online"])
def test_bitnet_becomes_ternary_without_loss(tmp_path, name):
    generate = ja.text_generation(families.write(tmp_path, name), exclude="embedding/*")
    products = [w for w in generate.report.weights if w.path.startswith("layers") and len(w.shape) == 2]
    assert {(w.format, w.error) for w in products} == {("ternary", 0)}
    assert error(generate.logits(IDS[:40]), REFERENCE[f"family_{name}"][0]) < 0.05


def test_bitnet_codes_that_are_no_matrix_are_named(tmp_path):
    file = families.write(tmp_path, "bitlinear") / "model.safetensors"
    save_file(load_file(file) | {"model.layers.0.mlp.up_proj.weight": np.zeros((), np.uint8)}, file)
    with pytest.raises(ValueError, match=r"up_proj.weight must be a matrix, not \[\]"):
        ja.text_generation(tmp_path)


@pytest.mark.parametrize("name", families.ENCODERS)
def test_encoders_match_transformers_in_a_batch_and_alone(tmp_path, name):
    classify = ja.text_classification(families.write(tmp_path, name), "float32")
    expected = REFERENCE[f"family_{name}"]
    np.testing.assert_allclose(classify.logits(families.SEQUENCES), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(classify.logits(families.SEQUENCES[:1]), expected[:1], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_real_gpt2_matches_transformers(hub):
    logits = ja.text_generation(hub(GPT2), "float32").logits(IDS[:20] * 500)
    np.testing.assert_allclose(logits[:, ::VOCABULARY_STEP], REFERENCE["gpt2_logits"], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_ENCODERS)
def test_real_encoders_match_transformers(hub, tmp_path, name):
    classify = ja.text_classification(families.with_head(tmp_path, hub(name)), "float32")
    logits = classify.logits(classify.tokenizer(TEXTS)["input_ids"])
    np.testing.assert_allclose(logits, REFERENCE[name.split("/")[1]], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_real_classifier_gives_the_pipelines_labels_and_truncates_only_when_asked(hub):
    classify = ja.text_classification(hub(DEFAULT_CLASSIFIER), "float32")
    for labels, expected in zip(classify(TEXTS), json.loads(str(REFERENCE["classified"])), strict=True):
        assert [(x.label, x.score) for x in labels] == [
            (x["label"], pytest.approx(x["score"], abs=1e-4)) for x in expected
        ]
    assert classify("A fine film.")[0].label == "POSITIVE" and classify([]) == []
    with pytest.raises(ValueError, match="text 2 has 602 tokens, and the model takes 1 to 512; ask for truncation"):
        classify(["fine", "dull " * 600])
    assert classify("dull " * 600, truncate=True) == classify("dull " * 510)
    with pytest.raises(TypeError, match="text 2 must be text, not NoneType"):
        classify(["fine", None])


def test_several_labels_are_scored_apart(tmp_path):
    classify = ja.text_classification(families.write(tmp_path, "bert"), "float32")
    classify.tokenizer = lambda texts, **_: {"input_ids": families.SEQUENCES[:1]}
    expected = dict(zip(("low", "middle", "high"), 1 / (1 + np.exp(-REFERENCE["family_bert"][0])), strict=True))
    assert {x.label: x.score for x in classify("text")} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [("gpt2", {}, "41; the model has no more positions"), ("phi", {"sliding_window": 48}, "48; .*which layers")],
)
def test_a_sequence_past_the_models_own_limit_is_refused(tmp_path, name, settings, limit):
    with pytest.raises(ValueError, match=f"prompt of 40 tokens and 9 new ones do not fit a cache of {limit}"):
        ja.text_generation(families.write(tmp_path, name, **settings), "float32").tokens(IDS[:40], 9)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("phi", {"qk_layernorm": True}, "qk_layernorm=True"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("qwen3", {"model_type": "llama"}, "no place for 4 tensors .* 'layers.0.self_attn.k_norm"),
        ("qwen3", {"model_type": "bert"}, "holds no float classifier"),
        ("bitlinear", {"quantization_config": None}, "no place for .*weight_scale"),
        ("online", {"quantization_config": {"quant_method": "bitnet", "use_rms_norm": True}}, "use_rms_norm"),
        ("bert", {}, "is a classifier"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3_moe", {"num_experts": 7}, r"lacks the tensor layers.0.mlp.experts.6"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "cannot take 7 of 6 experts"),
        ("yarn", {"rope_scaling": families.YARN | {"factor": -1.0}}, "factor must be finite and above 0"),
        ("dynamic", {"rope_scaling": {"rope_type": "proportional"}}, "rope_type='proportional' is not supported"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        ja.text_generation(families.write(tmp_path, name, **settings))


@pytest.mark.parametrize("name", ["qwen3", "phi", "gpt2", "online"])
@pytest.mark.slow
def test_fused_kernels_stay_as_near_to_transformers_as_xla_does(tmp_path, name):
    folder = families.write(tmp_path, name)
    expected = REFERENCE[f"family_{name}"][0]
    fused, plain = (
        error(ja.text_generation(folder, implementation=i).logits(IDS[:40]), expected) for i in (None, "xla")
    )
    assert fused < min(1.2 * plain, 0.06)
