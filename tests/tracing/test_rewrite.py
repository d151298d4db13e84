"""Each function runs on packed weights, and is compared with itself on the same values as floats."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType

import jaxaccel as ja
from jaxaccel.tracing import jaxprs
from tests.oracles import FORMATS, error, normal, temporary_bytes, weight

pytestmark = pytest.mark.filterwarnings("ignore:.*(ternary|off by|no node)")


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in jaxprs.equations(jaxprs.without_dead_code(jax.make_jaxpr(fn)(*args)))]


def check(fn, w, *args, weights="int4", multiplies=True):
    """Asserts that `w` is packed and that no float product is left. Returns the function, the weight and its values."""
    fast, qw = ja.accelerate(fn, w, *args, weights=weights, activations="float")
    assert isinstance(qw, ja.QuantizedArray), fast.report
    assert qw.shape == w.shape
    values = ja.dequantize(qw)
    assert error(values, w) < 0.6 and error(fast(qw, *args), fn(values, *args)) < 1e-5
    found = primitives(fast, qw, *args)
    assert not {"dot_general", "conv_general_dilated"} & set(found) and ("packed_matmul" in found) == multiplies
    return fast, qw, values


@settings(max_examples=40)
@given(st.data())
@pytest.mark.slow
def test_any_einsum_over_one_weight(data):
    # Each letter is contracted, a batch, the weight's alone, x's alone, or summed out of the weight.
    roles = [
        "contracted",
        *data.draw(st.lists(st.sampled_from(["contracted", "batch", "w", "x", "summed"]), max_size=4)),
    ]
    size = {
        letter: data.draw(st.sampled_from([1, 2, 3, 4] if i else [47, 64]))
        for i, letter in enumerate("abcde"[: len(roles)])
    }

    def letters(*wanted):
        return "".join(data.draw(st.permutations([c for c, role in zip(size, roles, strict=True) if role in wanted])))

    w = letters("contracted", "batch", "w", "summed")
    x = letters("contracted", "batch", "x")
    out = letters("batch", "w", "x")
    swapped = data.draw(st.booleans())

    def fn(w_array, x_array):
        return (
            jnp.einsum(f"{w},{x}->{out}", w_array, x_array)
            if swapped
            else jnp.einsum(f"{x},{w}->{out}", x_array, w_array)
        )

    check(fn, normal(*map(size.get, w), seed=1), normal(*map(size.get, x)), weights=data.draw(st.sampled_from(FORMATS)))


@settings(max_examples=40)
@given(st.data())
@pytest.mark.slow
def test_any_rearrangement_gives_the_right_values_however_the_weight_was_packed(data):
    shape = (4, 6, 10)
    steps = []
    for _ in range(data.draw(st.integers(1, 4))):
        kind = data.draw(st.sampled_from(["transpose", "reshape", "slice", "take"] if len(shape) > 1 else ["reshape"]))
        if kind == "transpose":
            step = functools.partial(jnp.transpose, axes=data.draw(st.permutations(range(len(shape)))))
        elif kind == "reshape":
            size = int(np.prod(shape))
            step = functools.partial(
                jnp.reshape, shape=(data.draw(st.sampled_from([d for d in range(1, 21) if size % d == 0])), -1)
            )
        elif kind == "take":
            step = functools.partial(jnp.take, indices=np.array([1, 0, 1]) % shape[0], axis=0)
        else:
            axis = data.draw(st.integers(0, len(shape) - 1))
            start = data.draw(st.integers(0, shape[axis] - 1))
            step = functools.partial(
                lax.slice_in_dim,
                start_index=start,
                limit_index=data.draw(st.integers(start + 1, shape[axis])),
                axis=axis,
            )
        steps.append(step)
        shape = jax.eval_shape(step, jax.ShapeDtypeStruct(shape, "float32")).shape

    def fn(w, x):
        w = functools.reduce(lambda w, step: step(w), steps, w)
        return w @ x, w

    qw = ja.quantize(normal(4, 6, 10), "int8", **data.draw(st.sampled_from([{}, {"axes": 2}, {"axes": (1, 2)}])))
    x = normal(shape[-1])
    results = ja.with_packed_weights(fn, activations="float")(qw, x)
    for actual, expected in zip(results, fn(ja.dequantize(qw), x), strict=True):
        np.testing.assert_allclose(
            ja.dequantize(actual) if isinstance(actual, ja.QuantizedArray) else actual, expected, atol=2e-5
        )


PRODUCTS = {
    "transposed": ((24, 64), lambda w, x: x @ w.T),
    "on the left": ((24, 64), lambda w, x: w @ x.T),
    "heads split off": ((64, 24), lambda w, x: jnp.einsum("bd,dhk->bhk", x, w.reshape(64, 4, 6))),
    "heads merged": ((4, 16, 24), lambda w, x: x @ w.reshape(64, 24)),
    "from a flat vector": ((64 * 24,), lambda w, x: x @ w.reshape(64, 24)),
    "regrouped": ((96, 16), lambda w, x: x @ w.reshape(64, 24)),
    "block diagonal": ((64, 24), lambda w, x: jnp.einsum("bhk,hkd->bhd", x.reshape(5, 2, 32), w.reshape(2, 32, 24))),
    "split in thirds": ((64, 72), lambda w, x: sum(i * (x @ part) for i, part in enumerate(jnp.split(w, 3, 1), 1))),
    "indexed layers": ((2, 64, 64), lambda w, x: x @ w[1] @ w[0]),
    "iterated layers": ((2, 64, 64), lambda w, x: functools.reduce(jnp.matmul, w, x)),
    "a traced layer": ((3, 64, 24), lambda w, x: x @ w[x.argmax() % 3]),
    "both ways": ((64, 24), lambda w, x: jnp.tanh(x @ w) @ w.T),
    "frozen": ((64, 24), lambda w, x: x @ lax.stop_gradient(w)),
    "mapped": ((3, 64, 24), lambda w, x: jax.vmap(lambda w: x @ w)(w)),
    "jit": ((24, 64), lambda w, x: jax.jit(lambda x, w: x @ w)(x, jax.jit(jnp.transpose)(w))),
    "scan over layers": ((3, 64, 64), lambda w, x: lax.scan(lambda x, w: (x @ w / 8, x), x, w, reverse=True)[1]),
    "scan in a scan": (
        (2, 2, 64, 64),
        lambda w, x: lax.scan(lambda x, w: lax.scan(lambda x, w: (x @ w / 8, None), x, w), x, w)[0],
    ),
    "scan over time": ((64, 64), lambda w, x: lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, x[0], x)[1]),
    "fori_loop": ((3, 64, 64), lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i] / 8, x)),
    "cond": ((64, 64), lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w @ w)),
    "switch": (
        (64, 64),
        lambda w, x: lax.switch(x.argmax() % 2 + 1, [lambda w: x, lambda w: x @ w, lambda w: -x @ w], w),
    ),
    "checkpoint": ((64, 24), jax.checkpoint(lambda w, x: jnp.sin(x @ w))),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients(name):
    shape, fn = PRODUCTS[name]
    x = normal(5, 64)
    fast, qw, values = check(fn, normal(*shape, seed=1), x)
    gradients = [jax.grad(lambda x, f=f, w=w: jnp.square(f(w, x)).sum())(x) for f, w in ((fast, qw), (fn, values))]
    assert error(*gradients) < 1e-4


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_weight_that_is_cast_first_or_stored_in_16_bits(dtype):
    def fn(w, x):
        return x.astype(dtype) @ w.astype(dtype)

    for w in (normal(128, 128), normal(128, 128).astype(dtype)):
        fast, qw = ja.accelerate(fn, w, x := normal(5, 128, seed=1))
        assert (qw.format, fast(qw, x).dtype) == ("int8", dtype) and error(fast(qw, x), fn(w, x)) < 0.015


@pytest.mark.parametrize(
    ("numbers", "window", "strides", "padding"),
    [
        (("NHWC", "HWIO", "NHWC"), (1, 1), (1, 1), "SAME"),
        (("NCHW", "OIHW", "NCHW"), (1, 1), (2, 3), "VALID"),
        (("NHWC", "HWIO", "NHWC"), (4, 2), (4, 2), "VALID"),
        (("NCHW", "OIHW", "NWHC"), (4, 3), (4, 3), "SAME"),
        (("HWCN", "IHOW", "CHNW"), (2, 1), (2, 1), ((3, -1), (0, 2))),
    ],
)
def test_convolutions_that_are_matmuls(numbers, window, strides, padding):
    x = normal(*[{"N": 2, "C": 6, "H": 10, "W": 11}[c] for c in numbers[0]])
    w = normal(*[{"O": 7, "I": 6, "H": window[0], "W": window[1]}[c] for c in numbers[1]], seed=1)
    check(lambda w, x: lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers), w, x)


@pytest.mark.parametrize(
    "read",
    [
        lambda w, ids: w[ids],
        lambda w, ids: jnp.take(w, ids, axis=0),
        lambda w, ids: jnp.take(w.T, ids, axis=1, mode="clip"),
        lambda w, ids: jnp.take(w, ids * 9, axis=0, fill_value=7.0),
        lambda w, ids: jnp.take(w, ids.astype(jnp.uint8), axis=0, mode="clip"),
        lambda w, ids: jax.vmap(lambda i: w[i])(ids[0]),
        lambda w, ids: w[:7] * 2,
        lambda w, ids: w[100:200] * 2,
        lambda w, ids: w[None][:, 3:40:5],
        lambda w, ids: lax.dynamic_slice_in_dim(w, ids[0, 1], 5),
    ],
)
def test_tables_are_read_row_by_row(read):
    w = normal(300, 40)
    ids = jnp.array([[0, 299, -2], [130, 5, 5]])
    _, qw, _ = check(read, w, ids, multiplies=False)
    assert (qw.format, qw.axes) == ("int8", (1,))


@pytest.mark.parametrize("ids", [np.array([3, 2000]), np.int32(7)])
def test_a_tied_embedding_is_stored_once_and_never_expanded(ids):
    fast, qw, _ = check(lambda w, ids: jnp.tanh(w[ids]) @ w.T, jnp.asarray(normal(4096, 64)), ids, weights="int8")
    assert temporary_bytes(fast, qw, ids) < qw.nbytes / 4


def scanned(stack, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w / 16), x.sum()), x, stack)


def test_a_scanned_stack_is_read_in_place():
    fast, qw, _ = check(lambda w, x: scanned(w, x)[0], normal(3, 256, 256), x := normal(2, 256))
    assert qw.stack_shape == (3,) and temporary_bytes(fast, qw, x) < qw.nbytes / 3 / 4


def test_a_scan_of_length_0_is_right_and_still_packed():
    fast, qw = ja.accelerate(scanned, normal(0, 256, 256), x := normal(2, 256), weights="int4")
    carry, sums = fast(qw, x)
    assert (qw.format, qw.shape, sums.shape) == ("int4", (0, 256, 256), (0,)) and np.array_equal(carry, x)


def test_a_while_loop_whose_condition_closes_over_a_traced_bound():
    def fn(w, x, bound):
        return lax.while_loop(lambda s: s[0] + 0 * (s[1] @ w)[0] < bound, lambda s: (s[0] + 1, s[1] @ w / 8), (0, x))[1]

    fast, qw, values = check(fn, normal(64, 64), x := normal(64), 3)
    assert error(fast(qw, x, 5), x @ np.linalg.matrix_power(values / 8, 5)) < 1e-5


def test_checkpoint_of_jit_compiles_once():
    compiled = []
    fn = ja.with_packed_weights(jax.checkpoint(jax.jit(lambda w, x: scanned(w, x)[0])))
    qw = weight("int4", 3, 40, 40)[0]
    x = jnp.asarray(normal(2, 40))

    def listener(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        fn(qw, x), fn(qw, x)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert len(compiled) == 1


@jax.custom_vjp
def tripled_vjp(w, x):
    return jnp.sin(x @ w)


tripled_vjp.defvjp(lambda w, x: (tripled_vjp(w, x), (w, x)), lambda s, g: (s[1].T @ g, 3 * g @ s[0].T))


@jax.custom_jvp
def tripled_jvp(w, x):
    return jnp.sin(x @ w)


tripled_jvp.defjvp(lambda p, t: (tripled_jvp(*p), 3 * t[1] @ p[0] + p[1] @ t[0]))


@pytest.mark.parametrize("fn", [tripled_vjp, tripled_jvp])
def test_a_custom_derivative_survives_and_the_value_under_grad_is_the_plain_one(fn):
    fast, qw = ja.accelerate(fn, normal(64, 24) / 8, x := normal(5, 64), weights="int4")
    value, pullback = jax.vjp(lambda x: fast(qw, x), x)
    np.testing.assert_array_equal(value, fast(qw, x))
    expected = 3 * np.ones((5, 24)) @ np.asarray(ja.dequantize(qw)).T
    assert error(pullback(jnp.ones((5, 24)))[0], expected) < 0.01
    assert error(jax.jit(jax.vmap(jax.grad(lambda x: fast(qw, x).sum())))(x[None])[0], expected) < 0.01


OTHER_USES = {
    "used by mul": lambda w, x: x @ w + (w * w).sum(),
    "returned": lambda w, x: (x @ w, w),
    "state of a loop": lambda w, x: x @ lax.scan(lambda w, _: (w.T, None), w, length=3)[0],
    "used by conv": lambda w, x: lax.conv(w[None], jnp.ones((3, 64, 2)), (1,), "SAME"),
    "different axes": lambda w, x: (x @ w, x[:, :32] @ w.reshape(32, 128)),
    "small or strided slice": lambda w, x: x @ w[:50:2].T,
    "used by convert_element_type": lambda w, x: x @ w.astype(jnp.float8_e4m3fn).astype(jnp.float32),
    "does not use it": lambda w, x: (x @ w, x + 1)[1],
}


@pytest.mark.parametrize("reason", OTHER_USES)
def test_any_other_use_stays_in_float_with_its_reason_and_is_right_if_packed_anyway(reason):
    fn = OTHER_USES[reason]
    w = jnp.asarray(normal(64, 64))
    x = normal(5, 64, seed=1)
    fast, kept = ja.accelerate(fn, w, x, weights="int4")
    assert kept is w and reason in fast.report.weights[0].note
    assert reason == "does not use it" or any(
        e.id == "audit.skipped" and reason in e.message for e in fast.graph.events
    )
    qw = ja.quantize(w, "int4")
    actual = ja.with_packed_weights(fn, activations="float")(qw, x)
    assert error(jax.tree.leaves(actual)[0], jax.tree.leaves(fn(ja.dequantize(qw), x))[0]) < 1e-5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_rewritten_function_runs_on_a_mesh(kind):
    def fn(w, ids):
        return jnp.tanh(w.at[ids].get(out_sharding=P("data") if explicit else None)) @ w.T + w.sum()

    qw = ja.quantize(normal(300, 40), "int8", axes=1)
    ids = np.arange(8)
    explicit = False
    expected = fn(ja.dequantize(qw), ids)
    packed = ja.with_packed_weights(fn, activations="float")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        ids = jax.device_put(ids, P("data"))
        assert error(jax.shard_map(packed, in_specs=(P(), P("data")), out_specs=P("data"))(qw, ids), expected) < 1e-5
        explicit = kind == AxisType.Explicit
        y = packed(qw, ids)
    assert error(y, expected) < 1e-5 and y.sharding.spec[0] == "data"


def test_each_device_may_hold_its_own_layers():
    x = normal(4, 5, 40)
    stack, values = weight("int4", 4, 40, 5)
    packed = ja.with_packed_weights(jnp.matmul, activations="float")
    mesh = jax.make_mesh((4,), ("expert",), (AxisType.Auto,))
    assert (
        error(jax.shard_map(packed, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"))(x, stack), x @ values)
        < 1e-5
    )
