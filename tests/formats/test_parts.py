"""Parts of weights of arbitrary bits, against the same parts of their values."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats.array import Split
from jaxaccel.formats.parts import input_block, take_inputs, take_outputs
from jaxaccel.formats.spec import FORMATS, Scales
from tests.oracles import error, normal


def random_weight(format, split, seed=0, rotated=False):
    like = split.abstract(format, np.float32)
    random = np.random.default_rng(seed)
    codes = random.integers(0, 1 << 32, like.codes.shape, np.uint32)
    scales = random.integers(0, 1 << 16, like.scales.shape, np.uint16)
    # Without the highest bit of its exponent, a float is finite.
    codes &= 0xBFFFBFFF if like.spec.floats else 0xFFFFFFFF
    scales &= 0xBFFF
    if like.spec.scales is Scales.COLUMN:
        scales[..., 1, :] = 0x3F80
    exponent = random.integers(-3, 3, like.exponent.shape, np.int32)
    return dataclasses.replace(like, codes=codes.view(np.int32), scales=scales, exponent=exponent, rotated=rotated)


def padded(values, axis, size):
    return np.pad(values, [(0, size - old if own == axis else 0) for own, old in enumerate(values.shape)])


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_a_part_has_the_values_of_its_columns_and_blocks(format, seed):
    qw = random_weight(format, Split((2, 530, 140), (1,), (0,)), seed)
    block = input_block(qw)
    count = -(-530 // block)
    random = np.random.default_rng(seed)
    columns = [*range(120, 135), -1, 0, 1, *random.integers(-1, 140, 122)]
    blocks = np.array([-1, *random.integers(0, count - 1, count - 2), count - 1])
    blocks[:-1] = random.permutation(blocks[:-1])
    rows = (blocks[:, None] * block + np.arange(block)).ravel()[:530]
    values = padded(padded(np.asarray(ja.dequantize(qw)), 1, 531), 2, 141)
    assert np.isfinite(values).all()
    np.testing.assert_array_equal(ja.dequantize(take_outputs(qw, columns)), values[:, :530, columns])
    np.testing.assert_array_equal(ja.dequantize(take_inputs(qw, blocks)), values[:, np.maximum(rows, -1), :140])


@pytest.mark.parametrize(("outputs", "count"), [(40, 200), (200, 40), (40, 7), (200, 0)])
def test_panels_widen_and_narrow(outputs, count):
    qw = ja.quantize(normal(outputs, 64), "int4", axes=1)
    columns = np.arange(count) * 7 % outputs
    part = take_outputs(qw, columns)
    assert part.codes.shape == Split((count, 64), (1,)).abstract("int4", np.float32).codes.shape
    np.testing.assert_array_equal(ja.dequantize(part), np.asarray(ja.dequantize(qw))[columns])


def test_a_part_keeps_the_order_of_axes_and_the_static_data():
    qw = ja.quantize(normal(2, 3, 32, 4, 5), "int8", axes=(0, 2), stack_axes=1)
    qw = dataclasses.replace(qw, activations="float")
    values = np.asarray(ja.dequantize(qw))
    part = take_inputs(take_outputs(qw, range(5, 10)), [1])
    assert (part.shape, part.activations) == ((32, 3, 1, 5, 1), "float")
    np.testing.assert_array_equal(np.squeeze(ja.dequantize(part)), values[1, :, :, 1].swapaxes(0, 1))


@pytest.mark.parametrize("format", ["ternary", "q4_k"])
def test_parts_of_one_size_sum_to_the_product(format):
    qw = ja.quantize(normal(300, 8), format)
    block = input_block(qw)
    half = -(-300 // (2 * block))
    x = normal(3, 300)
    halves = np.split(padded(x, 1, 2 * half * block), 2, axis=1)
    parts = [take_inputs(qw, range(first, first + half), half * block) for first in (0, half)]
    products = [ja.matmul(*pair, activations="float") for pair in zip(halves, parts, strict=True)]
    assert error(sum(products), x @ np.asarray(ja.dequantize(qw), np.float64)) < 1e-5


@pytest.mark.parametrize(("format", "block"), [("int4", 64), ("q4_k", 256)])
def test_a_rotated_weight_moves_in_hadamard_blocks_and_keeps_its_tail_last(format, block):
    qw = random_weight(format, Split((2 * block + 20, 8), (0,)), rotated=True)
    values = np.asarray(ja.dequantize(qw))
    expected = np.concatenate([values[block:-20], np.zeros((block, 8)), values[-20:]])
    assert input_block(qw) == block
    assert error(ja.dequantize(take_inputs(qw, [1, -1, 2])), expected) < 1e-6
    assert error(ja.dequantize(take_inputs(qw, [0, -1], block + 20)), padded(values[:block], 0, block + 20)) < 1e-6
    for blocks, inputs in (([2, 0], None), ([2], block), ([0], 32)):
        with pytest.raises(ValueError, match="is rotated in blocks of 64"):
            take_inputs(qw, blocks, inputs)


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (lambda qw: take_outputs(qw, [8]), "columns must be from -1 to 7, not 8"),
        (lambda qw: take_outputs(qw, [0.5]), "columns must be a list of integers"),
        (lambda qw: take_inputs(qw, [-2]), "blocks must be from -1 to 1, not -2"),
        (lambda qw: take_inputs(qw, [0, 1], 32), "32 inputs do not end in the last of 2 blocks of 32"),
    ],
)
def test_what_the_weight_lacks_is_an_error(take, message):
    with pytest.raises(ValueError, match=message):
        take(random_weight("int4", Split((40, 8), (0,))))
