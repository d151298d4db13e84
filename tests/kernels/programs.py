"""Random programs and their float64 values, for any function that does the work of `products.multiply`."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from jaxaccel.kernels.products import Product
from jaxaccel.kernels.programs import ARITIES, REDUCTIONS, Step
from tests.oracles import normal, weight

FLOAT64 = {
    **{name: getattr(np, name) for name in ARITIES if hasattr(np, name)},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "to_bfloat16": lambda x: np.float32(x).astype(jnp.bfloat16),
    "select_n": lambda predicate, if_false, if_true: np.where(predicate, if_true, if_false),
    "reduce_sum": functools.partial(np.sum, axis=1, keepdims=True),
    "reduce_max": functools.partial(np.max, axis=1, keepdims=True),
}
COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
BOOLEAN_ARGUMENTS = {"and": 2, "or": 2, "not": 1, "select_n": 1}
PRODUCT = (Step("product"),)
TINY = np.finfo(np.float32).tiny


def product(qw, after=PRODUCT, layer=0):
    return Product(qw.codes, qw.scales, qw.exponent, np.int32(layer), qw.out_shape[0], after)


def evaluate(program, operands, shape, product=None, noise=None):
    """In float64. With a generator as `noise`, each step that rounds is off by some ulp of float32."""
    values = []
    for step in program:
        if step.op == "operand":
            first = step.args[1] if len(step.args) == 2 else 0
            value = operands[step.args[0]][:, first : first + shape[1]]
        elif step.op in ("constant", "product"):
            value = np.float32(step.constant) if step.op == "constant" else product
        else:
            args = [np.broadcast_to(values[arg], shape) if step.op in REDUCTIONS else values[arg] for arg in step.args]
            with np.errstate(all="ignore"):
                value = np.float64(FLOAT64[step.op](*args))
                if noise and step.op not in (*COMPARISONS, *BOOLEAN_ARGUMENTS, "sign"):
                    size = np.abs(args[0]).sum(axis=1, keepdims=True) if step.op == "reduce_sum" else np.abs(value)
                    value = value + np.nan_to_num(size * 1e-6, posinf=0) * noise.uniform(-1, 1, value.shape)
                    # Outside the range of float32, nothing is known of what follows.
                    lost = (np.abs(value) > 1e37) | (np.abs(value) < 1e-37)
                    value = np.where(lost & np.isfinite(value) & (value != 0), np.nan, value)
        values.append(np.atleast_2d(np.float64(value)))
    return np.broadcast_to(values[-1], shape)


def _draw_program(random, operands, rows, width, length, after_product):
    steps = [Step("constant", constant=float(random.choice([0.5, -2, 3])))]
    for first in [(), (), (5,), ()]:
        columns = width + 7 if first else random.choice([width, width, 1])
        steps.append(Step("operand", (len(operands), *first)))
        operands.append(normal(random.choice([rows, 1]), columns, seed=random.integers(1 << 30)))
    steps += PRODUCT * after_product
    ops = [
        *(op for op in ARITIES if op != "to_bfloat16"),
        *["add", "sub", "mul", "div"] * 5,
        *sorted(REDUCTIONS) * (0 if after_product else 3),
    ]
    unused = list(range(len(steps)))

    def add(op, *args):
        unused[:] = [number for number in unused if number not in args] + [len(steps)]
        steps.append(Step(op, args))
        return len(steps) - 1

    def pick():
        return int(random.choice(unused) if random.random() < 0.6 else random.integers(len(steps)))

    while len(steps) < length:
        op = str(random.choice(ops))
        args = [add(str(random.choice(COMPARISONS)), pick(), pick()) for _ in range(BOOLEAN_ARGUMENTS.get(op, 0))]
        args += [pick() for _ in range(ARITIES.get(op, 1) - len(args))]
        add(op, *([add("abs", args[0])] if op in ("sqrt", "rsqrt", "log", "log1p") else args))
    while len(unused) > 1 and len(steps) < length + 10:
        add("add", *unused[-2:])
    return tuple(steps)


@dataclasses.dataclass
class Call:
    format: str
    rows: int
    inputs: int
    operands: list = dataclasses.field(repr=False)
    before: tuple
    afters: list  # each with its width


@st.composite
def calls(draw):
    random = np.random.default_rng(draw(st.integers(0, 1 << 32)))
    rows, inputs, widths = draw(st.sampled_from([(6, 300, (130, 7)), (1, 300, (130,)), (35, 1, (130,))]))
    operands = []
    length = draw(st.sampled_from([12, 7, 25, 80]))
    before = _draw_program(random, operands, rows, inputs, length, after_product=False)
    afters = [(_draw_program(random, operands, rows, width, length, after_product=True), width) for width in widths]
    return Call("int8", rows, inputs, operands, before, afters)


def _assert_near(actual, program, operands, product=None):
    """The tolerance of each element is what rounding every step does to it."""
    expected = evaluate(program, operands, actual.shape, product)
    noise = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        spread = np.max(
            [abs(evaluate(program, operands, actual.shape, product, noise) - expected) for _ in range(12)], 0
        )
        assert not (np.isfinite(spread) & ~(abs(actual - expected) <= 4 * spread + 1e-6 * abs(expected))).any()


def check_call(multiply, call):
    weights = [weight(call.format, call.inputs, width)[0] for _, width in call.afters]
    sizes = {"format": call.format, "rows": call.rows, "inputs": call.inputs, "keep_input": True}
    # Each weight comes twice, so that its program is checked against the very product that it read.
    products = [product(qw, after) for qw, (after, _) in zip(weights, call.afters, strict=True)]
    *results, kept = map(np.asarray, multiply(call.operands, call.before, [*products, *map(product, weights)], **sizes))
    _assert_near(kept, call.before, call.operands)
    for (after, width), result, plain in zip(call.afters, results, results[len(weights) :], strict=False):
        _assert_near(result, after, call.operands, plain)
        rows = (abs(kept).max(axis=1) < 1e30) & (abs(kept).max(axis=1) > 1e-30)
        x = np.float64(kept[rows])
        values = weight(call.format, call.inputs, width)[1]
        assert (abs(plain[rows] - x @ values) <= abs(x).max(axis=1, keepdims=True) / 250 * abs(values).sum(0)).all()


def apply(multiply, op, args):
    """Returns `op` of flat arrays."""
    rows = max(20, -(-len(args[0]) // 300))
    operands = [np.resize(np.float32(arg), (rows, 300)) for arg in args]
    program = *(Step("operand", (n,)) for n in range(len(args))), Step(op, tuple(range(len(args))))
    sizes = {"format": "int8", "rows": len(operands[0]), "inputs": 300, "keep_input": True}
    return np.ravel(multiply(operands, program, [product(weight("int8", 300, 7)[0])], **sizes)[-1])[: len(args[0])]


def _arguments(op, values):
    return [np.float32([0, 1])] * BOOLEAN_ARGUMENTS.get(op, 0) + [values] * (ARITIES[op] - BOOLEAN_ARGUMENTS.get(op, 0))


@functools.cache
def _edges(op):
    sizes = [0, 4e-38, 1e-20, 1e-7, 0.5, 1, 2, 4, 9, 30, 87, 88.7, 89, 110, 1e20, np.finfo(np.float32).max, np.inf]
    values = np.float32([*sizes, *np.negative(np.float64(sizes)), np.nan])
    args = np.float32(list(itertools.product(*_arguments(op, values)))).T
    typed = [arg != 0 if number < BOOLEAN_ARGUMENTS.get(op, 0) else arg for number, arg in enumerate(args)]
    others = {name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "not")} | {"to_bfloat16": jnp.bfloat16}
    return args, np.float32(jax.jit(others.get(op) or getattr(lax, op))(*typed))


def check_edges(multiply, op):
    args, expected = _edges(op)
    actual = apply(multiply, op, args)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=TINY)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def check_accuracy(multiply, op, count=1200):
    """Within 8 ulp of float64, on numbers of every exponent and on many of moderate size."""
    random = np.random.default_rng(0)
    anything = random.integers(1 << 23, 255 << 23, count, np.int32).view(np.float32) * random.choice([-1, 1], count)
    values = np.float32([*anything, *(random.uniform(-1, 1, (4, count)) * [[1], [4], [10], [90]]).flat])
    args = [random.choice(arg, len(values)) for arg in _arguments(op, values)]
    with np.errstate(all="ignore"):
        exact = np.float64(FLOAT64[op](*map(np.float64, args)))
        np.testing.assert_allclose(apply(multiply, op, args), np.float32(exact), rtol=8 * 2.0**-24, atol=TINY)
