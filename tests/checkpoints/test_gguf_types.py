import sys
import tracemalloc

import gguf
import numpy as np
import pytest

import jaxaccel as ja
from benchmarks import gguf_files
from benchmarks.gguf_files import Type
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.gguf_file import GGUFFile
from jaxaccel.checkpoints.gguf_types import read_matrix, tensor_type
from tests import families, gguf_parts, raw_gguf
from tests.oracles import error

ROUNDED = [
    *("Q2_K", "Q3_K", "MXFP4", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
]


def random_rows(name, outputs, inputs):
    """Returns blocks of arbitrary bits, but for those with values that no model has."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    count = outputs * inputs // block
    blocks = np.random.default_rng(0).integers(0, 256, (4 * count, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, Type[name])).max(axis=1)
    return blocks[peaks < 1e4][:count].reshape(outputs, -1)


@pytest.mark.parametrize("name", ROUNDED)
def test_each_value_is_within_half_an_int8_step_of_what_the_gguf_package_reads(name):
    kind = tensor_type(Type[name])
    assert (kind.name, kind.is_exact) == (name, False)
    rows = random_rows(name, 130, 512)
    weight = read_matrix(rows, kind)
    assert (weight.format, weight.shape) == ("int8", (130, 512))
    expected = gguf.dequantize(rows, Type[name]).reshape(-1, 32)
    # A float16 scale is off by at most its last bit, which is 2 ** -24 for the smallest.
    steps = np.abs(expected).max(axis=1, keepdims=True) / 127 * (1 + 2**-9) + 2**-24
    assert (np.abs(np.asarray(ja.dequantize(weight)).reshape(-1, 32) - expected) <= steps / 2).all()


def test_a_type_with_a_format_of_its_own_stays_exact():
    kind = tensor_type(Type.Q4_K)
    rows = random_rows("Q4_K", 130, 512)
    assert kind.is_exact
    np.testing.assert_array_equal(ja.dequantize(read_matrix(rows, kind)), gguf.dequantize(rows, Type.Q4_K))


def test_zeros_stay_zeros():
    weight = read_matrix(np.zeros((130, 2 * 84), np.uint8), tensor_type(Type.Q2_K))
    np.testing.assert_array_equal(ja.dequantize(weight), np.zeros((130, 512)))


@pytest.mark.parametrize("scale", [np.nan, -np.inf])
def test_a_non_finite_value_is_refused(scale):
    rows = random_rows("IQ4_NL", 130, 64)
    rows[129, :2] = np.array([scale], "<f2").view(np.uint8)
    with pytest.raises(ValueError, match="IQ4_NL tensor holds non-finite"):
        read_matrix(rows, tensor_type(Type.IQ4_NL))


def test_a_value_beyond_float16_scales_is_refused():
    rows = gguf.quantize(np.full((1, 32), 2.0**30, np.float32), Type.MXFP4)
    with pytest.raises(ValueError, match=r"MXFP4 tensor holds 1.07e\+09, and int8 reaches only 8.32e\+06"):
        read_matrix(rows, tensor_type(Type.MXFP4))


def test_no_whole_tensor_of_floats_is_made():
    rows = np.tile(random_rows("Q2_K", 128, 256), (128, 1))
    kind = tensor_type(Type.Q2_K)
    tracemalloc.start()
    try:
        weight = read_matrix(rows, kind)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * weight.size


def test_a_model_reads_such_a_type_beside_the_others(tmp_path):
    tensors = families.tensors("qwen2").items()
    kinds = {"blk.0.ffn_gate.weight": Type.MXFP4}
    file = gguf_files.write(tmp_path / "m", families.SETTINGS["qwen2"], tensors, lambda name: kinds.get(name, Type.F16))
    stored = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name in kinds)
    expected = gguf.dequantize(stored.data, Type.MXFP4)
    gate, up = GGUF(file).read("layers/0/up/kernel", (2 * len(expected), expected.shape[1]))
    assert (gate.format, up.format) == ("int8", "f16")
    assert error(ja.dequantize(gate), expected) < 0.01


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (26, "I32"), (31, "Q4_0_4_4"), (36, "I2_S"), (999, "999")])
def test_a_type_that_nothing_reads_is_refused_by_name(tmp_path, number, name):
    raw_gguf.write(tmp_path / "m.gguf", [], [["output.weight", [256, 1], number]])
    with pytest.raises(ValueError, match=f"in output.weight, the type {name} is not supported"):
        GGUFFile(tmp_path / "m.gguf")


def test_only_the_rounded_types_need_the_gguf_package(tmp_path, monkeypatch):
    (file,) = gguf_parts.write(tmp_path / "m.gguf")
    rounded = tensor_type(Type.Q2_K)
    monkeypatch.setitem(sys.modules, "gguf", None)
    model = GGUF(file)
    (embedding,) = model.read("embedding/table", (model.config.vocabulary, model.config.width))
    assert embedding.format == "int8"
    with pytest.raises(ModuleNotFoundError, match="text models need gguf"):
        read_matrix(np.zeros((1, 84), np.uint8), rounded)
