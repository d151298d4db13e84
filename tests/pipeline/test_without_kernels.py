"""What the default does on a CPU where the native library is missing."""

import jax
import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.checkpoints.loading import write_packed
from jaxaccel.kernels.cpu import library
from jaxaccel.pipeline.without_kernels import NOTE, with_floats_if_faster
from tests.oracles import error, normal

PARAMS = {"w": normal(64, 40, seed=1), "v": normal(40, 64, seed=2)}
X = normal(4, 64)
pytestmark = pytest.mark.filterwarnings("ignore:no library. Until then XLA")


@pytest.fixture(autouse=True)
def no_library(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda: "no library")


def model(params, x):
    return x @ params["w"] @ params["v"]


def formats(report):
    return {weight.format for weight in report.weights if weight.is_matrix}


def test_auto_leaves_floats_and_says_why_once():
    with pytest.warns(UserWarning, match="no library. Until then weights='auto' packs nothing") as caught:
        fast, packed = ja.accelerate(model, PARAMS, X)
    assert [warning.filename for warning in caught] == [__file__]
    assert {(weight.format, weight.note) for weight in fast.report.weights} == {("float32", NOTE)}
    assert error(fast(packed, X), model(jax.tree.map(np.float64, PARAMS), X)) < 1e-6


def test_a_named_format_is_packed():
    fast, packed = ja.accelerate(model, PARAMS, X, weights="int8_channel")
    assert formats(fast.report) == {"int8_channel"}
    assert error(fast(packed, X), model(PARAMS, X)) < 0.02


@pytest.mark.parametrize("settings", [{"activations": "int8"}, {"max_bytes": 6000}, {"calibration": [(X,)]}])
def test_settings_that_ask_for_packing_keep_their_plan(settings):
    graph = ja.inference_pipeline(**settings)(ja.trace_graph(model, PARAMS, X))
    assert with_floats_if_faster(graph, jax.devices()[0]).plan == {"w": "auto", "v": "auto"}


@pytest.mark.slow
def test_a_text_model_stays_in_float_unless_it_is_being_written(tiny_model, tmp_path):
    with pytest.warns(UserWarning, match="packs nothing") as caught:
        assert formats(ja.text_generation(tiny_model, max_seq_len=8).report) == {"float32"}
    assert caught[0].filename == __file__
    assert "int8" in formats(write_packed(tiny_model, tmp_path / "packed", "auto"))
