"""Calibration of the text loaders and of `jaxaccel quantize`."""

import string
from pathlib import Path

import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.checkpoints import corpus
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.cli import main
from tests import families, raw_gguf
from tests.command.models import write_classifier, write_generator
from tests.oracles import error

IDS = np.random.default_rng(0).integers(3, 9, (12, 40))
"""Few of the tokens, so that there is something to learn."""
TEXTS = [" ".join(map(str, ids)) for ids in IDS[1:]]
SAVED = Path(__file__).parents[1] / "data" / "packed_v3"
"""`jaxaccel quantize --weights int5` of the generator, calibrated on `TEXTS`."""


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return write_generator(tmp_path_factory.mktemp("generator"))


@pytest.fixture(scope="module")
def exact(generator):
    return ja.text_generation(generator, "float32").logits(IDS[0])


def test_a_folder_of_version_3_opens_with_its_rotated_weights(exact):
    assert error(ja.text_generation(SAVED).logits(IDS[0]), exact) < 0.1
    assert ja.load_params(SAVED / "model-0.safetensors")["layers/0/down/kernel"][0].rotated


@pytest.mark.slow
def test_the_command_writes_what_the_loader_makes_from_a_file_as_users_save_it(generator, exact, tmp_path, capsys):
    model = ja.text_generation(generator, "int4", calibration=TEXTS, progress=True)
    assert "Calibrating" in capsys.readouterr().err
    logits = model.logits(IDS[0])
    assert error(logits, exact) < 0.6 * error(ja.text_generation(generator, "int4").logits(IDS[0]), exact)
    assert 0.5 < model.report.output_error / error(logits, exact) < 2
    files = {
        "windows.txt": "\ufeff" + "\r\n".join(TEXTS) + "\r\n\r\n",
        "table.csv": "id;Text\n" + "".join(f'{number};"{text}"\n' for number, text in enumerate(TEXTS)),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
        out = tmp_path / f"{name}.packed"
        assert main(["quantize", str(generator), str(out), "--weights=int4", f"--calibration={tmp_path / name}"]) == 0
        assert f"held-out text: {model.report.output_error:.2%}" in capsys.readouterr().out
        np.testing.assert_array_equal(ja.text_generation(out).logits(IDS[0]), logits)


@pytest.mark.slow
@pytest.mark.parametrize("calibration", [None, TEXTS])
def test_a_size_between_two_formats_gives_an_error_between_theirs(generator, exact, calibration):
    small, large = (ja.text_generation(generator, format) for format in ("int4", "int8"))
    size = (small.report.bytes_after + large.report.bytes_after) // 2
    model = ja.text_generation(generator, max_bytes=size, calibration=calibration)
    assert small.report.bytes_after < model.report.bytes_after <= size and "auto" not in model.graph.plan.values()
    assert error(model.logits(IDS[0]), exact) < 0.5 * error(small.logits(IDS[0]), exact)


@pytest.mark.slow
def test_a_classifier_is_calibrated_on_texts_of_any_length(tmp_path):
    folder = write_classifier(tmp_path)
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list(string.ascii_lowercase[:4]), random.integers(5, 14))) for _ in range(100)]
    models = [ja.text_classification(folder, "float32"), ja.text_classification(folder, "int4")]
    models.append(ja.text_classification(folder, "int4", calibration=["", "a " * 100, *texts[30:]]))
    exact, plain, calibrated = (model.logits(model.tokenizer(texts[:30])["input_ids"]) for model in models)
    assert error(calibrated, exact) < 0.6 * error(plain, exact)


def test_a_long_text_is_sampled_from_start_to_end(generator):
    texts = [f"{number} " * 5000 for number in range(3, 93)]
    fit, held_out = corpus.examples(open_checkpoint(generator), texts, 8192)
    windows = np.concatenate([example.args[0] for example in fit + held_out])
    assert windows.shape == (16, 512) and len(held_out) == 2 and windows.min() < 10 and windows.max() > 80


@pytest.mark.parametrize(
    ("texts", "kind", "message"),
    [
        ("1 2 3", TypeError, "not str"),
        (["", " \n"], ValueError, "no examples"),
        (["1 2", None], TypeError, r"example 1 .* must be text, not NoneType"),
        (["1 2", float("nan")], TypeError, r"example 1 .* must be text, not float"),
        (["1 \ud800"], ValueError, r"example 0 .* not valid Unicode"),
        (["1"], ValueError, "too short"),
    ],
)
def test_bad_texts_are_named(generator, texts, kind, message):
    with pytest.raises(kind, match=message):
        ja.text_generation(generator, "int4", calibration=texts)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"\n\n", [], "has no text"),
        ("1 2".encode("utf-16"), [], "save the file"),
        (b"1 2", ["--max-bytes=1kB"], "smallest possible size is"),
        (b"1 2", ["--max-bytes=much"], "'much' is no size"),
        (b"1 2", ["--max-bytes=1MB", "--weights=int4"], "max_bytes chooses the formats"),
    ],
)
def test_the_command_names_bad_input_and_writes_nothing(generator, tmp_path, capsys, content, options, message):
    (tmp_path / "text").write_bytes(content)
    assert (
        main(["quantize", str(generator), str(tmp_path / "out"), f"--calibration={tmp_path / 'text'}", *options]) == 1
    )
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["text"]


@pytest.mark.slow
def test_experts_are_calibrated_on_the_tokens_that_take_them(tmp_path):
    folder = families.write(write_generator(tmp_path), "qwen3_moe")
    exact = ja.text_generation(folder, "float32").logits(IDS[0])
    plain, calibrated = (ja.text_generation(folder, "int4", calibration=texts) for texts in (None, TEXTS))
    assert all("calibrated" in weight.note for weight in calibrated.report.weights if len(weight.shape) == 3)
    assert error(calibrated.logits(IDS[0]), exact) < error(plain.logits(IDS[0]), exact)


def test_a_quantized_weight_that_a_rule_expands_counts_at_its_expanded_size(tmp_path):
    settings, tokenizer, tensors = raw_gguf.parts("llama")
    raw_gguf.write(tmp_path / "m.gguf", (settings | tokenizer).items(), tensors)
    rules = {"layers/*": "float32"}
    size = ja.text_generation(tmp_path / "m.gguf", rules=rules).report.bytes_after
    with pytest.raises(ValueError, match=f"smallest possible size is {size} bytes"):
        ja.text_generation(tmp_path / "m.gguf", rules=rules, max_bytes=size - 1)
