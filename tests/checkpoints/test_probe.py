"""The default of the text loaders, on checkpoints with one large feature."""

import json
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import jaxaccel as ja
from benchmarks import gguf_files
from jaxaccel.checkpoints import loading, measuring, outcomes, packed
from jaxaccel.checkpoints.source import abstract_model
from jaxaccel.formats import trees
from jaxaccel.models import stepwise
from tests import families
from tests.oracles import error
from tests.tiny_llama import BASE, IDS, tensors

SETTINGS = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 128)
SETTINGS |= {"head_dim": 32, "attention_bias": True, "mlp_bias": True}
LAYER = "model.layers.1."
slow = pytest.mark.slow


def llama(folder, edit=lambda weights: None, **sizes):
    """Returns a folder whose weights are large enough to be packed, and small enough to keep errors from growing."""
    config = BASE | SETTINGS | sizes
    weights = {name: w / 3 if w.ndim == 2 else w for name, w in tensors(config).items()}
    edit(weights)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def before_the_head(weights):
    weights["model.norm.weight"][7] *= 300
    weights["lm_head.weight"][:, 7] /= 300


def ignored_by_the_mlp(weights):
    weights[LAYER + "post_attention_layernorm.weight"][7] = 3000
    weights[LAYER + "mlp.gate_proj.weight"][:, 7] = 0
    weights[LAYER + "mlp.up_proj.weight"][:, 7] = 0


def values_past_float16(weights):
    weights[LAYER + "self_attn.v_proj.weight"][7] *= 1e6
    weights[LAYER + "self_attn.o_proj.weight"][:, [7, 39]] = 0  # Two heads read that value.


def keys_with_a_large_bias(weights):
    weights[LAYER + "self_attn.k_proj.bias"][15] = 1e5
    weights[LAYER + "self_attn.q_proj.weight"][[31, 63]] = 0  # The rotation mixes some of the bias into this feature.
    weights[LAYER + "self_attn.q_proj.bias"][[31, 63]] = 0


def backed_off(model):
    return {weight.path for weight in model.report.weights if "backed off" in weight.note}


@pytest.mark.parametrize(
    ("edit", "at_fault"),
    [
        (ignored_by_the_mlp, {"layers/1/up/kernel"}),
        pytest.param(before_the_head, {"head/kernel"}, marks=slow),
        pytest.param(values_past_float16, {"layers/1/qkv/kernel", "layers/1/out/kernel"}, marks=slow),
        pytest.param(keys_with_a_large_bias, {"layers/1/qkv/kernel"}, marks=slow),
        pytest.param(lambda weights: None, set(), marks=slow),
    ],
)
def test_only_the_layers_at_fault_change(tmp_path, edit, at_fault):
    model = ja.text_generation(llama(tmp_path, edit))
    assert backed_off(model) == at_fault and model.report.output_error < 0.05
    assert error(model.logits(IDS[:24]), ja.text_generation(tmp_path, "float32").logits(IDS[:24])) < 0.05


@slow
def test_a_large_vocabulary_is_sampled_and_a_named_format_is_not_measured(tmp_path):
    model = ja.text_generation(llama(tmp_path, before_the_head, vocab_size=1500))
    expected = ja.text_generation(tmp_path, "float32").logits(IDS[:24])
    assert backed_off(model) == {"head/kernel"} and error(model.logits(IDS[:24]), expected) < 0.05
    named = ja.text_generation(tmp_path, "int8")
    assert named.report.output_error is None and error(named.logits(IDS[:24]), expected) > 0.1


@slow
@pytest.mark.parametrize("bos", [1, 1499])
def test_a_large_feature_of_the_first_token_alone_is_found(tmp_path, bos):
    def edit(weights):
        weights["model.embed_tokens.weight"][:, 7] = np.arange(1500) == bos
        weights["model.layers.0.input_layernorm.weight"][7] *= 300
        for name in "qkv":
            weights[f"model.layers.0.self_attn.{name}_proj.weight"][:, 7] /= 300

    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(1500)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token=f"w{bos}").save_pretrained(tmp_path)
    model = ja.text_generation(llama(tmp_path, edit, vocab_size=1500))
    ids = [bos, *IDS[:8]]
    assert "layers/0/qkv/kernel" in backed_off(model)
    assert error(model.logits(ids), ja.text_generation(tmp_path, "float32").logits(ids)) < 0.05


@slow
def test_a_packed_folder_and_a_streamed_model_run_as_the_measured_one(tmp_path):
    (source := tmp_path / "source").mkdir()
    expected = ja.text_generation(llama(source, values_past_float16)).logits(IDS[:9])
    assert loading.write_packed(source, tmp_path / "out", "auto").output_error < 0.05
    np.testing.assert_array_equal(ja.text_generation(tmp_path / "out").logits(IDS[:9]), expected)
    assert error(ja.text_generation(source, runtime=ja.Runtime(placement="disk")).logits(IDS[:9]), expected) < 1e-3


@slow
def test_a_folder_of_version_1_is_measured_when_it_is_opened(tmp_path):
    (source := tmp_path / "source").mkdir()
    loading.write_packed(llama(source, ignored_by_the_mlp), tmp_path / "out", "int8")
    index = tmp_path / "out" / packed.INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 1}))
    model = ja.text_generation(index.parent)
    assert backed_off(model) == {"layers/1/up/kernel"}
    assert error(model.logits(IDS[:24]), ja.text_generation(source, "float32").logits(IDS[:24])) < 0.05


@slow
def test_a_gguf_file_keeps_its_weights_and_gets_float_activations_where_it_needs_them(tmp_path):
    weights = load_file(llama(tmp_path, ignored_by_the_mlp) / "model.safetensors")

    def kind(name):  # The gate and the values are then two pieces of one kernel.
        return gguf_files.Type.Q5_0 if "ffn_up" in name else gguf_files.Type.Q8_0

    file = gguf_files.write(tmp_path / "model.gguf", BASE | SETTINGS, weights.items(), kind)
    model, exact = (ja.text_generation(file, weights) for weights in ("auto", "float32"))
    assert [weight.format for weight in model.report.weights if "backed off" in weight.note] == ["int8", "q5_0"]
    assert backed_off(model) == {"layers/1/up/kernel"} and error(model.logits(IDS[:24]), exact.logits(IDS[:24])) < 0.05


def test_a_gguf_file_is_measured_again_only_once_it_or_the_outcome_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "LEAST_BYTES", 0)
    monkeypatch.setenv("JAXACCEL_CACHE_DIR", str(tmp_path / "cache"))
    weights = load_file(llama(tmp_path, ignored_by_the_mlp) / "model.safetensors")
    file = gguf_files.write(tmp_path / "m.gguf", BASE | SETTINGS, weights.items(), lambda _: gguf_files.Type.Q8_0)
    first = ja.text_generation(file)
    assert backed_off(first) == {"layers/1/up/kernel"}

    monkeypatch.setattr(measuring, "Probe", lambda *_: pytest.fail("measured"))
    assert ja.text_generation(file).report == first.report
    (entry,) = (tmp_path / "cache" / "measured").iterdir()
    kept = entry.read_text()
    entry.write_text(kept.replace("layers/1", "layers/0"))
    with pytest.raises(pytest.fail.Exception, match="measured"):
        ja.text_generation(file)
    entry.write_text(kept)
    with pytest.raises(pytest.fail.Exception, match="measured"):
        ja.text_generation(file, exclude="layers/0/*")
    file.write_bytes(file.read_bytes())
    with pytest.raises(pytest.fail.Exception, match="measured"):
        ja.text_generation(file)


@slow
def test_experts_that_nearly_tie_stay_packed(tmp_path):
    weights = {name: w / 3 if w.ndim > 1 else w for name, w in families.tensors("qwen3_moe").items()}
    for router in (w for name, w in weights.items() if name.endswith("mlp.gate.weight")):
        router[:] = router[0] + router / 1000
    save_file(weights, families.write(tmp_path, "qwen3_moe") / "model.safetensors", {"format": "pt"})
    assert backed_off(ja.text_generation(tmp_path)) == set()


@slow
def test_a_classifier_is_measured_too(tmp_path):
    file = families.write(tmp_path, "bert") / "model.safetensors"
    weights = load_file(file)
    weights["bert.encoder.layer.1.output.LayerNorm.bias"][7] = 3000
    weights["bert.pooler.dense.weight"][:, 7] = 0
    save_file(weights, file, {"format": "pt"})
    model, exact = (ja.text_classification(tmp_path, weights) for weights in ("auto", "float32"))
    assert backed_off(model) == {"pooler/kernel"}
    assert error(model.logits(families.SEQUENCES), exact.logits(families.SEQUENCES)) < 0.05


@slow
def test_running_stepwise_gives_the_models_logits_and_holds_one_layer(tmp_path):
    checkpoint = loading.open_checkpoint(llama(tmp_path, num_hidden_layers=4))
    model = abstract_model(checkpoint.config)
    shapes = trees.arrays_by_path(model)
    alive = weakref.WeakValueDictionary()
    most = 0

    def value_of(path):
        nonlocal most
        alive[path] = value = jnp.concatenate(checkpoint.read(path, shapes[path].shape))
        most = max(most, len({path.split("/")[1] for path in alive if path.startswith("layers/")}))
        return value

    logits = stepwise.run_stepwise(model, IDS[None, :9], value_of, "float16")
    assert most == 1 and error(logits[0], ja.text_generation(tmp_path, "float32").logits(IDS[:9])) < 1e-5


@slow
@pytest.mark.parametrize(
    ("load", "name"),
    [
        (ja.text_generation, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (ja.text_classification, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    ],
)
def test_ordinary_models_keep_their_fast_path(hub, load, name):
    model = load(hub(name))
    assert not backed_off(model) and 0 < model.report.output_error < 0.03


def test_a_stage_cannot_edit_a_text_models_configuration(tiny_model):
    def fewer_layers(graph):
        return graph.replace(settings={**graph.settings, "decoder": {**graph.settings["decoder"], "layers": 1}})

    with pytest.raises(ValueError, match="a stage changed the graph's program or its 'decoder' settings"):
        ja.text_generation(tiny_model, pipeline=ja.chain(ja.stages.inference(), fewer_layers))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tolerance": 0.1}, "tolerance applies only to a function of your own"),
        ({"donate_argnums": 1}, "donation applies only to a function of your own"),
        ({"fuse": False}, "fusion can be turned off only for a function of your own"),
    ],
)
def test_a_setting_that_a_text_model_would_ignore_is_refused(tiny_model, settings, message):
    with pytest.raises(ValueError, match=message):
        ja.text_generation(tiny_model, pipeline=ja.inference_pipeline(**settings))
