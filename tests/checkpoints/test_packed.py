import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.checkpoints.decoding import Decoding
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.cli import main
from tests import families
from tests.generation_settings import CASES
from tests.make_reference import PATH
from tests.oracles import error
from tests.tiny_llama import IDS, write_checkpoint

SAVED = Path(__file__).parents[1] / "data" / "packed_v1"
"""`jaxaccel quantize --weights int8` of the small Llama, in format version 1."""
SAVED_2 = SAVED.with_name("packed_v2")
"""The same in version 2, with the generation settings `CASES["several"]`."""


def test_a_folder_of_version_1_opens():
    assert error(ja.text_generation(SAVED).logits(IDS)[::13], np.load(PATH)["tied_logits"]) < 0.05
    assert open_checkpoint(SAVED).decoding == Decoding()


def test_a_folder_of_version_2_opens_with_its_generation_settings():
    assert error(ja.text_generation(SAVED_2).logits(IDS)[::13], np.load(PATH)["tied_logits"]) < 0.05
    assert open_checkpoint(SAVED_2).decoding == Decoding(**CASES["several"])


def test_the_window_of_an_earlier_version_stays_a_limit(tmp_path):
    file = Path(shutil.copytree(SAVED, tmp_path / "copy")) / "jaxaccel.json"
    index = json.loads(file.read_text())
    index["decoder"]["window"] = 20
    file.write_text(json.dumps(index))
    assert open_checkpoint(file.parent).config.token_limit == 20


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("gemma3", "int8"),
        ("qwen3_moe", "auto"),
        ("longrope", "int8"),
        ("phi", "int4"),
        ("gpt2", "bfloat16"),
        ("roberta", "auto"),
        ("roberta", "int8_channel"),
    ],
)
@pytest.mark.slow
def test_a_packed_folder_gives_the_same_bits(tmp_path, name, weights):
    source = families.write(tmp_path, name)
    out = tmp_path / "new" / "out"
    assert main(["quantize", str(source), str(out), "--weights", weights]) == 0
    load, ids = (
        (ja.text_classification, families.SEQUENCES) if name in families.ENCODERS else (ja.text_generation, IDS[:9])
    )
    np.testing.assert_array_equal(load(out).logits(ids), load(source, weights).logits(ids))


def test_nothing_is_overwritten_or_left_half_written(tmp_path, capsys):
    source = write_checkpoint(tmp_path, "tied", lambda tensors: tensors["model.norm.weight"].put(0, np.nan))
    before = sorted(tmp_path.iterdir())
    assert main(["quantize", str(source), str(source)]) == 1 and "exists already" in capsys.readouterr().err
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1 and "non-finite" in capsys.readouterr().err
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index.update(version=4), "format version 4"),
        (lambda index: index.update(version=2), "lacks 'decoding'"),
        (lambda index: index.update(version=2, decoding={"suppress_tokens": 8}), "suppress_tokens must be a list"),
        (lambda index: index.update(version=2, decoding={"num_beams": 2}), "is damaged.*num_beams"),
        (lambda index: index["decoder"].update(layers=10**6), "lacks model-2"),
        (lambda index: index["decoder"].update(layers=1), "more layers"),
        (lambda index: index["decoder"].update(hidden=81), r"calls for \[48, 81\]"),
        (lambda index: index["decoder"].pop("tied"), "is damaged"),
        (lambda index: index["decoder"].update(window=[0]), "token_limit must be above 0"),
        (lambda index: index["decoder"].update(rotary_frequencies=["x"]), "frequencies must be finite"),
        (lambda index: index["decoder"].update(gated="no"), "gated must be true or false"),
        (lambda index: index["decoder"].update(activation="mish"), "activation must be one of"),
        (lambda index: index.update(end_tokens="2"), "end_tokens must be a token's id"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, edit, message):
    file = Path(shutil.copytree(SAVED, tmp_path / "copy")) / "jaxaccel.json"
    edit(index := json.loads(file.read_text()))
    file.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        ja.text_generation(file.parent)


@pytest.mark.parametrize(
    "store",
    [
        lambda w: [ja.quantize(w, "int8", axes=0)],
        lambda w: [w.astype(np.int32)],
        lambda w: [ja.quantize(half, "int8", axes=1) for half in np.split(w, 2)],
    ],
)
def test_a_table_that_the_model_would_misread_is_refused(tmp_path, store):
    folder = Path(shutil.copytree(SAVED, tmp_path / "copy"))
    ja.save_params(folder / "model-embedding.safetensors", {"embedding/kernel": store(np.ones((96, 48), np.float32))})
    with pytest.raises(ValueError, match="embedding/kernel is not stored as the model uses it"):
        ja.text_generation(folder)
