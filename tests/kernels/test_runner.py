"""Instruction sets that this CPU may lack, and all of them under sanitizers, through `runner.cc`.

These build the kernels twice more, and need CMake, SIMDe, g++-aarch64-linux-gnu and qemu-user on x86-64 Linux.
"""

import functools
import os
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from jaxaccel.formats import ggml
from jaxaccel.formats.spec import FORMATS as SPECS
from jaxaccel.kernels.assembler import assemble
from jaxaccel.kernels.programs import ELEMENTWISE, Step
from tests import oracles
from tests.kernels import convolutions, programs, strided_cases
from tests.kernels.cases import ggml_weight, largest_codes, rounded_by_rows
from tests.oracles import FORMATS, error, normal, weight

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
SANITIZE += " --param=asan-instrumentation-with-call-threshold=0"  # The same checks as calls, which compile faster.
BUILDS = {
    "x86": ([], ["-DJAXACCEL_EMULATE_AVX512=ON", SANITIZE]),
    "arm": (
        ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"],
        [
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
            "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
            "-DCMAKE_BUILD_TYPE=Release",
        ],
    ),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def command(name):
        folder = tmp_path_factory.mktemp(name)
        prefix, options = BUILDS[name]
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DJAXACCEL_RUNNER=ON", *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
        return [*prefix, folder / "runner"]

    return command


@pytest.fixture(params=["x86 avx512", "x86 avx2", "x86 portable", "arm neon", "arm portable"])
def run(request, build):
    name, isa = request.param.split()

    def run(op, numbers, arrays, shape):
        data = b"".join(np.asarray(array).tobytes() for array in arrays)
        result = subprocess.run(
            [*build(name), isa, op, *(str(int(n)) for n in numbers)], input=data, capture_output=True
        )
        assert result.returncode == 0, result.stderr.decode()
        return np.frombuffer(result.stdout, np.float32).reshape(shape)

    return run


def matmul(run, x, qw, mode, picks=None):
    layers, *sizes = qw.split.matrices
    numbers = [list(SPECS).index(qw.format), ["int8", "float", "transposed"].index(mode), len(x), *sizes]
    arrays = [x, qw.codes, qw.scales, qw.exponent]
    if picks is not None:
        numbers.append(layers)
        arrays.append(picks)
    return run("matmul", numbers, arrays, (len(x), -1))


@pytest.mark.parametrize(("format", "outputs"), [("int4", 5), ("int8_channel", 300)])
def test_rows_that_pick_their_layers_match_float64(run, format, outputs):
    qw, values = weight(format, 4, 290, outputs)
    picks = np.int32([3] * 200 + [0, 3, 0, 4, -1, 1, 1])
    x = normal(207, 290)
    y = normal(207, outputs)
    inside = (picks >= 0) & (picks < 4)
    for mode, rows, formula in (("int8", x, "ti,tio->to"), ("transposed", y, "to,tio->ti")):
        result = matmul(run, rows, qw, mode, picks)
        assert np.isnan(result[~inside]).all()
        assert error(result[inside], np.einsum(formula, rows[inside], values[picks[inside]])) < 0.01


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors])
@given(
    case=convolutions.cases().filter(lambda case: len(case.images) == 4),
    format=st.sampled_from(["int8_channel", "ternary", None]),
    kind=st.sampled_from(["relu", "gelu", "signed"]),
    last=st.sampled_from(["max", "mul"]),
)
@example(case=convolutions.simple(64, 300, size=25), format="int8_channel", kind="relu", last="max")
def test_convolutions_match_float64(run, case, format, kind, last):
    outputs, depth, height, width = case.filter
    qw, values = weight(format or "int8", depth * height * width, outputs)
    x = convolutions.exact_images(case.images, 0, kind)
    y = case.in_float64(values.T.reshape(case.filter), x).transpose(0, 2, 3, 1)
    row = normal(outputs)
    residual = normal(*y.shape) * 100
    steps = [Step("product"), Step("operand", (0,)), Step("operand", (1,)), Step("constant", constant=0.5)]
    steps += [Step("mul", (0, 1)), Step("add", (4, 2)), Step(last, (5, 3))]
    code = assemble(tuple(steps), [outputs, outputs], outputs, after_product=True)
    numbers = [
        list(SPECS).index(format) if format else -1,
        bool(format),
        *case.images[:2],
        outputs,
        case.groups,
        height * width,
    ]
    for axis, step in enumerate((width, 1)):
        numbers += [
            case.images[2 + axis],
            case.counts[axis],
            case.filter[2 + axis],
            case.strides[axis],
            case.dilation[axis],
        ]
        numbers += [case.input_dilation[axis], case.padding[axis][0], axis in case.reversed, step]
    matrix = (qw.codes, qw.scales, qw.exponent) if format else (np.float32(values),)
    arrays = (np.int32(code), x.transpose(0, 2, 3, 1), row, residual, *matrix)
    expected = {"max": np.maximum, "mul": np.multiply}[last](y * row + residual, 0.5)
    assert error(run("convolution", [*numbers, len(code)], arrays, y.shape), expected) < 2e-6


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 1000, 257), (2, 33, 7), (7, 1000, 257), (39, 600, 70), (203, 96, 130)],
)
def test_matmul_matches_float64(run, format, rows, inputs, outputs):
    x = normal(rows, inputs)
    y = normal(rows, outputs)
    qw, values = weight(format, inputs, outputs)
    assert error(matmul(run, x, qw, "int8"), x @ values) < 0.01
    assert error(matmul(run, x, qw, "float"), x @ values) < 2e-6
    assert error(matmul(run, y, qw, "transposed"), y @ values.T) < 2e-6


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(13, 4200, 130), (33, 8200, 5), (199, 130, 200)])
def test_int8_channel_rounds_each_row_with_one_scale(run, rows, inputs, outputs):
    x, rounded = rounded_by_rows(rows, inputs)
    qw, values = weight("int8_channel", inputs, outputs)
    assert error(matmul(run, x, qw, "int8"), rounded @ values) < 2e-6


@pytest.mark.parametrize("format", FORMATS)
def test_identity_zeros_and_nan(run, format):
    qw, values = weight(format, 300, 130)
    x = np.concatenate([np.eye(300), np.zeros((2, 300))]).astype(np.float32)
    x[301, 299] = np.nan
    y = matmul(run, x, qw, "int8")
    np.testing.assert_allclose(y[:300], values, rtol=0, atol=1e-6)
    assert not y[300].any() and np.isnan(y[301]).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [2, 34])
@pytest.mark.parametrize("word", [0, -1])
def test_the_largest_codes_do_not_saturate(run, format, rows, word):
    x, qw, exact = largest_codes(format, rows, word)
    np.testing.assert_array_equal(matmul(run, x, qw, "int8"), exact)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize(("size", "element"), [(64, 0), (13, 0), (80, 1), (21, 2)])
def test_attention_matches_float64(run, causal, queries, size, element):
    dtype = [np.float32, jnp.bfloat16, np.float16][element]
    lengths = np.array([0, 71, 130], np.int32)
    q = normal(3, queries, 6, size)
    k, v = (normal(3, 130, 2, size, seed=seed).astype(dtype) for seed in (1, 2))
    out = run("attention", (3, queries, 6, 130, 2, size, causal, element), (q, k, v, lengths), q.shape)
    assert error(out, oracles.attention(q, k, v, lengths, causal)) < 2e-6


@pytest.mark.parametrize("seed", range(40))
def test_strided_attention_matches_float64(run, seed):
    arrays, options = strided_cases.random_call(seed)
    expected = strided_cases.reference(*arrays, **options)
    axes = options["axes"]
    bias, mask = arrays[3:]
    operands = [*arrays[:3], np.float32(0) if bias is None else bias, np.True_ if mask is None else mask]
    numbers = []
    for array, name in zip([*operands, expected], ["q", "k", "v", "bias", "mask", "out"], strict=True):
        numbers.append(array.ndim)
        for letter, size in zip(getattr(axes, name), array.shape, strict=False):
            numbers += [ord(letter), size]
    numbers += [strided_cases.DTYPES.index(array.dtype) for array in arrays[1:3]]
    numbers += [bias is not None, mask is not None, options["cap"] is not None, options["bias_after_mask"]]
    operands.append(np.float32([options["scale"], options["cap"] or 0, options["fill"]]))
    for rounded in (False, True):
        out = run("strided_attention", [*numbers, rounded], operands, expected.shape)
        strided_cases.assert_close(out, expected, arrays, rounded)


@pytest.mark.parametrize("shape", [(1, 1), (300, 577)])
def test_rms_norm_matches_float64(run, shape):
    x = normal(*shape)
    w = normal(shape[1], seed=1)
    assert error(run("rms_norm", shape, (x, w), shape), oracles.rms_norm(x, w, 1e-6)) < 1e-6


@pytest.mark.parametrize("number", ggml.TYPES)
def test_ggml_types_match_float64(run, number):
    qw, values = ggml_weight(number, 130)
    for rows in (1, 34):
        x = normal(rows, qw.shape[1])
        assert error(matmul(run, x, qw, "int8"), x @ values.T) < 0.012
    assert error(matmul(run, x, qw, "float"), x @ values.T) < 2e-6
    assert error(matmul(run, y := normal(2, 130), qw, "transposed"), y @ values) < 2e-6


def products(run):
    """Returns what does the work of `multiply` with `keep_input`, through the runner."""

    def multiply(operands, before, products, *, format, rows, inputs, keep_input, rotated=False):
        columns = [operand.shape[1] for operand in operands]
        widths = [product.width for product in products]
        code = assemble(before, columns, inputs, after_product=False)
        for product in products:
            code += assemble(product.after, columns, product.width, after_product=True)
        shapes = [size for operand in operands for size in operand.shape]
        numbers = list(SPECS).index(format), rows, inputs, len(code), len(products), *widths, *shapes, rotated
        weights = [array for product in products for array in (product.codes, product.scales, product.exponent)]
        flat = run("products", numbers, (np.int32(code), *operands, *weights), -1)
        return [result.reshape(rows, -1) for result in np.split(flat, rows * np.cumsum(widths))]

    return multiply


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors])
@given(call=programs.calls())
def test_programs_match_float64(run, call):
    programs.check_call(products(run), call)


@pytest.mark.parametrize("op", sorted(ELEMENTWISE))
def test_each_op_matches_jax_at_the_edges_and_float64_between(run, op):
    programs.check_edges(products(run), op)
    programs.check_accuracy(products(run), op)


@pytest.mark.parametrize("format", ["int5", "int6", "int8_channel"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 64), (35, 200), (2, 33)])
def test_rotated_products_match_float64(run, format, rows, inputs):
    x = normal(rows, inputs)
    qw, values = oracles.rotated_weight(format, inputs, 130)
    options = {"format": format, "rows": rows, "inputs": inputs, "keep_input": True, "rotated": True}
    y, kept = products(run)([x], (Step("operand", (0,)),), [programs.product(qw)], **options)
    assert error(y, x @ values) < 0.01 and np.array_equal(kept, x)


def test_appended_positions_match_float64(run):
    qkv = normal(1, 70, 5, 21)
    out = run(
        "append", (70, 3, 21, 4), (qkv, np.zeros((70, 4), np.float32), np.ones((70, 4), np.float32)), (1, 70, 3, 21)
    )
    qkv[:, :, :4, :8] = np.concatenate([-qkv[:, :, :4, 4:8], qkv[:, :, :4, :4]], axis=-1)  # a quarter turn
    assert (
        error(out, oracles.attention(qkv[:, :, :3], np.float16(qkv[:, :, 3:4]), np.float16(qkv[:, :, 4:]), [70], True))
        < 2e-6
    )
