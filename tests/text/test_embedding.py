import json

import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.cli import main
from tests import families, poolings
from tests.make_reference import EMBEDDER, PAIRS, PATH, RANKER, TEXTS

REFERENCE = dict(np.load(PATH))


@pytest.mark.parametrize("name", poolings.CASES)
def test_each_pooling_matches_sentence_transformers(tmp_path, name):
    embed = ja.text_embedding(poolings.write(tmp_path, name), "float32")
    expected = REFERENCE[f"pooled_{name}"]
    vectors = embed(poolings.TEXTS * 3)
    assert (vectors.dtype, embed.width) == (np.float32, expected.shape[1])
    np.testing.assert_allclose(vectors, np.tile(expected, (3, 1)), rtol=0, atol=1e-4)


def test_a_packed_folder_keeps_the_pooling(tmp_path):
    assert main(["quantize", str(poolings.write(tmp_path, "prompted")), str(tmp_path / "out")]) == 0
    embed = ja.text_embedding(tmp_path / "out")
    np.testing.assert_allclose(embed(poolings.TEXTS[0]), REFERENCE["pooled_prompted"][0], rtol=0, atol=0.02)
    assert embed([]).shape == (0, 24)


@pytest.mark.slow
def test_minilm_in_int8_points_where_sentence_transformers_does_and_truncates_only_when_asked(hub):
    embed = ja.text_embedding(hub(EMBEDDER), "int8")
    assert (embed(TEXTS) * REFERENCE["embeddings"]).sum(axis=1).min() > 0.998
    with pytest.raises(ValueError, match="text 2 has 302 tokens, and the model takes 1 to 256; ask for truncation"):
        embed(["fine", "dull " * 300])
    np.testing.assert_array_equal(embed("dull " * 300, truncate=True), embed("dull " * 254))
    for bad, message in ((["a", None], "text 2 must be text"), ({"a": 1}, "not dict"), ([("a", "b")], "not tuple")):
        with pytest.raises(TypeError, match=message):
            embed(bad)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"more": ["Dense", "Normalize"]}, r"they are \['Transformer', 'Pooling', 'Dense', 'Normalize'\]"),
        ({"pooling": {"pooling_mode": "median"}}, "modes must be some of cls"),
        ({"pooling": {"pooling_mode_attention": True}}, "'pooling_mode_attention' is unknown"),
        ({"pooling": {"include_prompt": False}}, "include_prompt=False"),
        ({"model": {"default_prompt_name": "other", "prompts": {}}}, "they lack 'other'"),
        ({"transformer": {"transformer_task": "fill-mask"}}, "transformer_task='fill-mask'"),
    ],
)
def test_a_module_that_is_not_followed_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        open_checkpoint(poolings.write(tmp_path, "prompted", **changes))


def test_a_model_for_another_task_is_named(tmp_path, tiny_model):
    with pytest.raises(ValueError, match="is a language model, and no embedding model"):
        ja.text_embedding(tiny_model)
    with pytest.raises(ValueError, match="is a classifier, for text_classification"):
        ja.text_embedding(families.write(tmp_path, "bert"))
    with pytest.raises(ValueError, match="is an embedding model, for text_embedding"):
        ja.text_classification(poolings.write(tmp_path, "cls"))
    (tmp_path / "modules.json").write_text(json.dumps({"modules": 1}))
    with pytest.raises(ValueError, match=r"modules of .* cannot be used"):
        ja.text_embedding(tmp_path)


def test_a_cross_encoder_scores_pairs_as_sentence_transformers_does(hub):
    classify = ja.text_classification(hub(RANKER), "float32")
    scores = np.array([best.score for (best,) in classify(PAIRS)])
    np.testing.assert_allclose(np.log(scores / (1 - scores)), REFERENCE["ranked"], rtol=0, atol=1e-3)
    spellings = [list(PAIRS[0]), {"text": PAIRS[1][0], "text_pair": PAIRS[1][1]}, np.array(PAIRS[2]), "alone"]
    assert [best.score for (best,) in classify(spellings)] == pytest.approx([*scores, classify("alone")[0].score])
    for bad in (("a", "b", "c"), ("a",), ("a", None), {"text": "a"}):
        with pytest.raises(TypeError, match="text 1"):
            classify([bad])
