"""Packed products are fused with the steps around them, and a near miss is never a wrong number."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxaccel as ja
from jaxaccel.tracing.jaxprs import equations
from tests.fusion.checks import ROUNDED_ONCE, assert_alike, compare
from tests.oracles import normal

WIDTH = 40


def inputs(rows=(2, 5), format="int8"):
    weights = {name: ja.quantize(normal(WIDTH, WIDTH, seed=i) / 6, format) for i, name in enumerate("abc")}
    return weights | {"v": normal(WIDTH, seed=7)}, normal(*rows, WIDTH) + 0.3


def layer_norm(x, axis=-1, epsilon=1e-5):
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + epsilon)


# From a value, a vector and the block's input to another such value.
ON_ROWS = {
    "bias": lambda h, v, x: h + v,
    "scale": lambda h, v, x: (1 + v) * h / 2,
    "residual": lambda h, v, x: x - h,
    "by row": lambda h, v, x: h * lax.optimization_barrier(x[..., :1]),
    "by position": lambda h, v, x: h + lax.optimization_barrier(x[0]),
    "relu": lambda h, v, x: jax.nn.relu(h) ** 2,
    "gelu": lambda h, v, x: jax.nn.gelu(h, approximate=False),
    "tanh gelu": lambda h, v, x: jax.nn.gelu(h),
    "silu": lambda h, v, x: jax.nn.silu(h),
    "elu": lambda h, v, x: jax.nn.elu(h),
    "mish": lambda h, v, x: jax.nn.mish(h),
    "hard swish": lambda h, v, x: jax.nn.hard_swish(h),
    "leaky": lambda h, v, x: jax.nn.leaky_relu(h),
    "clamped": lambda h, v, x: lax.clamp(-1.0, h, x),
    "by head": lambda h, v, x: (h.reshape(*h.shape[:-1], 5, 8) + v[:8] + v[:5, None]).reshape(h.shape),
    "layer norm": lambda h, v, x: layer_norm(h) * v,
    "large epsilon": lambda h, v, x: layer_norm(h, epsilon=3.0),
    "rms norm": lambda h, v, x: h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-6) * v,
    "transposed": lambda h, v, x: (jnp.tanh(h.mT * v[:, None]) + x.mT).mT,
    "transposed norm": lambda h, v, x: layer_norm(h.mT, axis=-2).mT,
    "in bfloat16": lambda h, v, x: (h * v).astype(jnp.bfloat16).astype(jnp.float32) - x,
    "softmax": lambda h, v, x: 9 * jax.nn.softmax(h),
}
ACROSS_ROWS = {
    "norm over positions": lambda h, v, x: layer_norm(h, axis=-2),
    "norm over both": lambda h, v, x: layer_norm(h, axis=(-2, -1)),
    "norm by head": lambda h, v, x: layer_norm(h.reshape(*h.shape[:-1], 5, 8)).reshape(h.shape),
    "sums laid along the row": lambda h, v, x: h + jnp.resize(h.sum(-1), WIDTH) / 9,
    "square sums": lambda h, v, x: h + h.reshape(-1, WIDTH).sum(-1) / 9 if h.size == WIDTH**2 else h,
    "swapped": lambda h, v, x: h.swapaxes(-1, -2).reshape(h.shape) + v,
    "recut": lambda h, v, x: (h.reshape(WIDTH, -1) * v[:, None]).reshape(h.shape),
    "narrowed": lambda h, v, x: lax.optimization_barrier(h.astype(jnp.bfloat16)).astype(jnp.float32),
    "halves": lambda h, v, x: jnp.multiply(*jnp.split(jnp.concatenate([h, x], -1), 2, -1)),
    "shifted": lambda h, v, x: h * jnp.concatenate([x, h], -1)[..., 3 : 3 + WIDTH],
    "with its transpose": lambda h, v, x: h + h.mT if h.shape[-2] == WIDTH else h,
    "sine": lambda h, v, x: jnp.sin(h),
}
STEPS = ON_ROWS | ACROSS_ROWS
ACTIVATIONS = jnp.positive, lambda h: jax.nn.gelu(h, approximate=False)


def unfused(fn, *args):
    """Returns the primitives on whole arrays that stand outside every fusion."""
    jaxpr = jax.make_jaxpr(ja.with_packed_weights(fn))(*args).eqns[-1].params["jaxpr"]
    large = [eqn for eqn in jaxpr.eqns if eqn.primitive.name != "fusion" and eqn.outvars[0].aval.size >= args[1].size]
    return {eqn.primitive.name for eqn in large} - {"reshape", "broadcast_in_dim", "copy", "transpose"}


@pytest.mark.parametrize("name", ON_ROWS)
def test_a_step_on_rows_is_part_of_the_product(name):
    def fn(p, x):
        return STEPS[name](x @ p["a"], p["v"], x) @ p["b"]

    assert set(compare(fn, inputs(), ROUNDED_ONCE)) == {"products"}
    assert unfused(fn, *inputs()) <= {"packed_matmul"}


@pytest.mark.parametrize("name", ACROSS_ROWS)
@pytest.mark.parametrize("rows", [(2, 5), (WIDTH,)])
def test_any_other_step_gives_what_its_equations_give(name, rows):
    compare(lambda p, x: STEPS[name](x @ p["a"], p["v"], x) @ p["b"], inputs(rows), ROUNDED_ONCE)


def test_gelu_after_a_product_is_within_float32_of_the_formula():
    p, x = inputs((70,))
    product, activated = (ja.with_packed_weights(lambda p, x, f=f: f(3 * (x @ p["a"])))(p, x) for f in ACTIVATIONS)
    exact = np.vectorize(lambda h: h * math.erfc(-h / math.sqrt(2)) / 2)(np.float64(product))
    assert (abs(activated - exact) <= 4e-7 * abs(product)).all()


def test_a_block_in_bfloat16_is_fused():
    p, x = inputs()
    p = {name: ja.quantize(ja.dequantize(w).astype(jnp.bfloat16), "int8") for name, w in p.items() if name != "v"}
    args = p | {"v": jnp.ones(WIDTH, jnp.bfloat16)}, jnp.asarray(x, jnp.bfloat16)
    assert compare(gated_block, args, 2**-6) == {"products": 2}


def gated_block(p, x):
    h = STEPS["rms norm"](x, p["v"], x)
    return x + (jax.nn.silu(h @ p["a"]) * (h @ p["b"])) @ p["c"]


def post_norm_block(p, x):
    h = layer_norm(x)
    return h + jax.nn.gelu(h @ p["a"] + p["v"]) @ p["b"]


@pytest.mark.parametrize("block", [gated_block, post_norm_block])
@pytest.mark.parametrize(("rows", "format"), [((1, 1), "int4"), ((70,), "int8_channel"), ((), "ternary")])
def test_a_block_is_two_calls_and_nothing_else(block, rows, format):
    assert compare(block, inputs(rows, format), ROUNDED_ONCE) == {"products": 2}
    assert rows != (70,) or not unfused(block, *inputs(rows, format))


INSIDE = {
    "nothing": lambda fn: fn,
    "scan": lambda fn: lambda p, x: lax.scan(lambda _, x: (None, fn(p, x)), None, jnp.stack([x, -x]))[1],
    "cond": lambda fn: lambda p, x: lax.cond(x.sum() > 0, lambda: fn(p, x), lambda: fn(p, -x)),
    "checkpoint": jax.checkpoint,
}


def on_two_devices(fn):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2], axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        lambda p, x: fn(p, x[0]), mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )
    return lambda p, x: mapped(p, jnp.stack([x, 2 * x]))


AROUND = {
    "nothing": lambda fn: fn,
    "grad": lambda fn: jax.grad(lambda p, x: jnp.square(fn(p, x)[0]).sum(), argnums=1),
    "vmap": lambda fn: lambda p, x: jax.vmap(lambda x: fn(p, x))(jnp.stack([x, 2 * x])),
    "shard_map": on_two_devices,
}


def check_random_graph(steps, returned, rows, inside, around):
    def fn(p, x):
        values = [x]
        for name, source, other in steps:
            h = values[-1 - source % len(values)]
            x = values[other % len(values)]
            values.append(h @ p[name] if name in p else h * x if name == "gate" else STEPS[name](h, p["v"], x))
        return values[-1] @ p["a"], [values[number % len(values)] for number in returned]

    compare(INSIDE[inside](fn), inputs(rows), 4 * ROUNDED_ONCE, AROUND[around])


random_graphs = given(
    steps=st.lists(
        st.tuples(st.sampled_from([*"abc" * 4, "gate", *STEPS]), st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 7)),
        min_size=2,
        max_size=8,
    ),
    returned=st.lists(st.integers(0, 8), max_size=2),
    rows=st.sampled_from([(2, 5), (WIDTH,), (1, 3)]),
    inside=st.sampled_from(list(INSIDE)),
    around=st.sampled_from(["nothing"] * 3 + list(AROUND)),
)


@settings(max_examples=15)
@random_graphs
def test_a_random_graph_gives_what_its_equations_give(**choices):
    check_random_graph(**choices)


@pytest.mark.slow
@settings(max_examples=80)
@random_graphs
def test_more_random_graphs(**choices):
    check_random_graph(**choices)


def test_a_fused_step_keeps_its_own_derivative():
    @jax.custom_jvp
    def doubled(h):
        return 2 * h

    doubled.defjvps(lambda tangent, *_: 5 * tangent)
    p, x = inputs()
    fn = ja.with_packed_weights(lambda p, x: doubled(x @ p["a"]))
    assert not unfused(lambda p, x: doubled(x @ p["a"]), p, x)
    expected = 5 * np.broadcast_to(np.asarray(ja.dequantize(p["a"])).sum(axis=1), x.shape)
    assert_alike(jax.grad(lambda x: fn(p, x).sum())(x), expected, 1e-5)


def test_a_linear_fusion_can_be_transposed():
    p, x = inputs()
    fn = ja.with_packed_weights(lambda p, x: (x @ p["a"]) * p["v"])
    expected = (x * p["v"]) @ np.asarray(ja.dequantize(p["a"])).T
    assert_alike(jax.linear_transpose(lambda x: fn(p, x), x)(x), (expected,), 1e-5)


def test_effects_keep_their_order():
    seen = []

    def fn(p, x):
        h = layer_norm(x)
        for name in "ba":
            jax.debug.callback(lambda _, name=name: seen.append(name), jax.nn.relu(h @ p[name]), ordered=True)
        return h

    fused = ja.with_packed_weights(fn)
    jax.block_until_ready(fused(*inputs()))
    jax.effects_barrier()
    assert seen == ["b", "a"] and any(e.primitive.name == "fusion" for e in equations(jax.make_jaxpr(fused)(*inputs())))


def test_a_step_without_a_derivative_may_stand_in_a_function_with_its_own():
    @jax.custom_jvp
    def sine(x):
        return 2 * jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def gradient(fn):
        return jax.grad(lambda p, x: fn(p, x).sum(), argnums=1)

    sine.defjvps(lambda tangent, _, x: 2 * jnp.cos(x) * tangent)
    assert compare(lambda p, x: sine(x) @ p["a"], inputs(), 1e-5, gradient) == {"products": 1}


def test_gelu_keeps_its_tail_where_a_later_step_magnifies_it():
    def fn(p, x):
        return jnp.log(jnp.abs(jax.nn.gelu(x @ p["a"] - 6, approximate=False)))

    assert compare(fn, inputs(), 1e-5) == {"products": 1}


def test_each_example_leaves_a_mapped_loop_in_its_own_time():
    def fn(p, x):
        def grow(row):
            return lax.while_loop(lambda s: jnp.abs(s[1]).sum() < 200, lambda s: (s[0] + 1, 2 * s[1]), (0, row))

        return jax.vmap(grow)(x * np.float32([[0.1], [1], [50]]))

    p, x = inputs((3,))
    steps, grown = ja.with_packed_weights(fn)(p, x)
    assert len(set(steps.tolist())) > 1
    assert_alike((steps, grown), fn(p, x), 1e-6)
