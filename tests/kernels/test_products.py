import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given

import jaxaccel as ja
from jaxaccel.kernels import programs as limits
from jaxaccel.kernels.assembler import OPCODES, assemble
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.products import multiply
from jaxaccel.kernels.programs import ELEMENTWISE, Step
from tests.kernels import programs
from tests.kernels.cases import random_bits
from tests.kernels.programs import PRODUCT, product
from tests.oracles import FORMATS, normal, weight

FIRST = (Step("operand", (0,)),)


def on_each_isa(argument, *checks):
    """One compiled call serves them all."""
    compiled = {}

    def cached(operands, before, products, **sizes):
        if before not in compiled:
            compiled[before] = jax.jit(lambda operands: multiply(operands, before, products, **sizes))
        return compiled[before](operands)

    active = library.active_isa()
    try:
        for isa in library.supported_isas():
            library.select_isa(isa)
            for check in checks:
                check(cached, argument)
    finally:
        library.select_isa(active)


@given(programs.calls())
def test_programs_match_float64(call):
    on_each_isa(call, programs.check_call)


@pytest.mark.parametrize("op", sorted(ELEMENTWISE))
def test_each_op_matches_jax_at_the_edges_and_float64_between(op):
    on_each_isa(op, programs.check_edges, programs.check_accuracy)


@pytest.mark.parametrize("op", sorted(limits.REDUCTIONS))
def test_reductions_keep_nan_and_infinities_in_their_rows_and_ignore_padding(isa, op):
    x = -abs(normal(6, 300))
    x[0, 299], x[1, 0], x[2, 131], x[3], x[4, :2] = np.nan, np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    before = *FIRST, Step("constant", constant=1), Step("sub", (0, 1)), Step(op, (2,))
    products = [product(weight("int8", 300, 7)[0])]
    _, kept = multiply([x], before, products, format="int8", rows=6, inputs=300, keep_input=True)
    np.testing.assert_allclose(kept, programs.evaluate(before, [x], x.shape), rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_trivial_programs_give_the_bits_of_matmul(format):
    weights = [random_bits(format, 300, width, seed=width) for width in (130, 7)]
    for rows in (1, 203) if format == "int8" else (35,):
        x = normal(rows, 300)
        results = multiply([x], FIRST, list(map(product, weights)), format=format, rows=rows, inputs=300)
        for result, qw in zip(results, weights, strict=True):
            np.testing.assert_array_equal(result, ja.matmul(x, qw))


def test_one_row_is_broadcast_and_a_layer_of_a_stack_is_picked():
    x = normal(1, 40)
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *(random_bits("int8", 40, 5, n) for n in range(3)))
    call = jax.jit(
        lambda layer: multiply(
            [x], FIRST, [dataclasses.replace(product(stack), layer=layer)], format="int8", rows=2, inputs=40
        )
    )
    np.testing.assert_array_equal(call(np.int32(2))[0], ja.matmul(np.tile(x, (2, 1)), stack, layer=2))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the stack"):
        jax.block_until_ready(call(np.int32(3)))


def test_no_rows_give_no_rows():
    (y,) = multiply([normal(0, 300)], FIRST, [product(weight("int8", 300, 7)[0])], format="int8", rows=0, inputs=300)
    assert y.shape == (0, 7)


def test_a_call_may_reach_every_limit():
    rows = 2
    inputs = limits.MAX_INPUTS
    count = limits.MAX_OPERANDS
    operands = [normal(rows, 1, seed=seed) for seed in range(count)]
    before = [*FIRST, Step("operand", (count - 1,)), Step("add", (0, 1))]
    while len(before) < limits.MAX_STEPS:  # Each step has a place of its own.
        before.append(Step("reduce_max" if len(before) % 2 else "neg", (len(before) - 1,)))
    qw = random_bits("int8", inputs, 1, seed=0)
    products = [product(qw)] * limits.MAX_WEIGHTS
    *results, kept = multiply(
        operands, tuple(before), products, format="int8", rows=rows, inputs=inputs, keep_input=True
    )
    np.testing.assert_allclose(kept, programs.evaluate(before, operands, kept.shape), rtol=1e-6)
    np.testing.assert_array_equal(results, [ja.matmul(kept, qw)] * len(products))


def test_a_run_of_steps_stays_in_registers_and_a_value_per_row_is_computed_once():
    steps = [("operand", 0), ("operand", 1), ("exp", 1), ("tanh", 0), ("sub", 2, 3), ("log", 0), ("mul", 4, 4)]
    words = assemble(tuple(Step(op, tuple(args)) for op, *args in steps), [9, 1], 9, after_product=False)
    ops = [list(OPCODES)[number] for number in words[2 + 3 * words[0] :: 3]]
    assert " ".join(ops) == "load exp store end load tanh sub_from square end"


def test_the_opcodes_are_those_of_the_native_code():
    header = (Path(library.__file__).parent / "program.h").read_text()
    names = re.findall(r"\bk(\w+)", re.sub("//.*", "", header.split("enum class Op")[1].split("kCount")[0]))
    assert [name.lower() for name in names] == [name.removesuffix("_n").replace("_", "") for name in OPCODES]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"before": ()}, "from 1 to 96 steps, not 0"),
        ({"before": FIRST * 97}, "from 1 to 96 steps, not 97"),
        ({"before": PRODUCT}, "'product', which cannot run before"),
        ({"before": (*FIRST, Step("sin", (0,)))}, "'sin', which cannot run"),
        ({"before": (*FIRST, Step("add", (0, 1)))}, r"takes 2 earlier steps, not \(0, 1\)"),
        ({"before": (Step("operand"),)}, "must name an operand"),
        ({"before": (Step("operand", (1,)),)}, "reads operand 1, but the call has 1"),
        ({"before": (Step("operand", (0, 1)),)}, "has 300 columns, but a program reads 300 from column 1"),
        ({"after": (*PRODUCT, Step("reduce_sum", (0,)))}, "cannot run after"),
        ({"after": FIRST}, "has 300 columns, but a program reads 7"),
        ({"rows": 3}, r"1 or 3 rows, not float32\[2, 300\]"),
        ({"operands": [np.ones((2, 300), np.int32)]}, "must be a float32 matrix"),
        ({"products": []}, "from 1 to 16 weights, not 0"),
        ({"inputs": 65537}, "to 65536 inputs"),
        ({"format": "int4"}, r"not those of int4\[300, 7\]"),
        ({"format": "f16"}, "no format of integer codes"),
    ],
)
def test_what_does_not_fit_is_an_error(changes, message):
    products = [product(weight("int8", 300, 7)[0], changes.get("after", PRODUCT))]
    call = dict(operands=[normal(2, 300)], before=FIRST, products=products, format="int8", rows=2, inputs=300) | changes
    call.pop("after", None)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(multiply(**call))
