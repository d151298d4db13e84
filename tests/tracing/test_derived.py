"""Weights that are scaled, sliced, joined or gathered before their product, against the function on their floats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxaccel as ja
from jaxaccel.formats.array import is_packed
from tests.oracles import error, normal, temporary_bytes, weight

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = np.int32([[3, 0], [3, 3], [-1, 1]])
X = normal(3, 64, seed=5)
C = 2 + np.cos(np.arange(64, dtype=np.float32))


def unpacked(tree):
    return jax.tree.map(lambda w: ja.dequantize(w) if is_packed(w) else w, tree, is_leaf=is_packed)


def routed(w, x):
    return jnp.einsum("td,tkdh->tkh", x, w[IDS])


FUNCTIONS = {
    "a number": ((64, 48), lambda w, x: x @ (w * 3.0) + x @ (w / 8)),
    "a vector of inputs": ((64, 48), lambda w, x: x @ (C[:, None] * w)),
    "a vector of outputs, transposed": ((48, 64), lambda w, x: (w / C[:48, None]) @ x.T),
    "a traced vector, in bfloat16": ((64, 64), lambda w, x: x @ (w * x[:1]).astype(jnp.bfloat16).astype(jnp.float32)),
    "a vector for each of a stack": ((3, 64, 8), lambda w, x: jnp.einsum("bd,bdh->bh", x, w * x[:, None, :8])),
    "a scaled table": ((100, 64), lambda w, x: (w * 8 * C[None])[IDS] + (w / 2)[None, 5:7]),
    "a tied, cut table": ((128, 64), lambda w, x: (w[IDS[:, 0]] + x) @ w[:101].T),
    "uneven outputs": ((64, 90), lambda w, x: [x @ part for part in jnp.split(w, [50, 70], axis=1)]),
    "uneven heads": ((64, 88), lambda w, x: jnp.einsum("td,dhk->htk", x, w[:, 8:56].reshape(64, 6, 8))),
    "uneven inputs": ((70, 48), lambda w, x: x @ w[3:67] + x[:, :6] @ w[64:]),
    "a part of a stack": ((5, 64, 8), lambda w, x: jnp.einsum("bd,bdh->bh", x, w[1:4])),
    "joined outputs": ([(64, 8), (64, 40)], lambda w, x: x @ jnp.concatenate([w[0], jnp.eye(64), w[1]], axis=1)),
    "joined inputs": ([(24, 48), (40, 48)], lambda w, x: x @ jnp.concatenate(w)),
    "stacked outputs": ([(64, 8)] * 3, lambda w, x: jnp.einsum("td,dhe->the", x, jnp.stack(w, axis=-1))),
    "a stacked batch": ([(64, 8)] * 3, lambda w, x: jnp.einsum("bd,bdh->bh", x, jnp.stack(w))),
    "experts": ((5, 64, 48), routed),
    "experts, weighted": ((5, 64, 48), lambda w, x: jnp.einsum("tk,tkdh,td->th", x[:, :2], w[IDS], x)),
    "experts under vmap": ((5, 48, 64), lambda w, x: jax.vmap(lambda row, id: w[id] @ row)(x, IDS[:, 0])),
    "experts for all rows": ((5, 64, 48), lambda w, x: x @ w[IDS[0]]),
    "experts out of range": (
        (5, 64, 48),
        lambda w, x: jnp.nan_to_num(x[:, None] @ jnp.take(w, IDS[:, 0] * 2, axis=0), nan=7),
    ),
    "experts in halves": (
        (5, 64, 48),
        lambda w, x: [jnp.einsum("td,tkdh->tkh", x, half) for half in jnp.split(w[IDS], 2, -1)],
    ),
    "scaled experts": ((5, 64, 48), lambda w, x: routed(w * C[:5, None, None], x)),
    "experts on a middle axis": ((2, 5, 64, 8), lambda w, x: jnp.einsum("td,htdo->tho", x, w[:, IDS[:, 0]])),
    "scanned experts": ((2, 5, 64, 64), lambda w, x: lax.scan(lambda x, w: (routed(w, x).sum(1) / 8, None), x, w)[0]),
    "ragged_dot": ((4, 64, 48), lambda w, x: lax.ragged_dot(x, w, jnp.int32([0, 1, 0, 1]))),
    "ragged_dot, transposed": ((4, 48, 64), lambda w, x: lax.ragged_dot(x, w.mT * 2, jnp.int32([2, 0, 0, 1]))),
    "made outside a loop": (
        [(64, 24), (64, 40)],
        lambda w, x: (lambda joined: lax.fori_loop(0, 2, lambda _, x: x @ joined / 8, x))(jnp.hstack(w)),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_weight_is_packed_and_never_expanded(name):
    shapes, fn = FUNCTIONS[name]
    params = [normal(*shape, seed=i) for i, shape in enumerate(shapes)] if isinstance(shapes, list) else normal(*shapes)
    fast, packed = ja.accelerate(fn, params, X, weights="int8", activations="float")
    assert fast.report.packed_share == 1
    for actual, expected in zip(*map(jax.tree.leaves, (fast(packed, X), fn(unpacked(packed), X))), strict=True):
        assert error(actual, expected) < (0.01 if "bfloat16" in name else 2e-6)
    program = str(jax.make_jaxpr(fast)(packed, X))
    assert "_dequantize" not in program and ("table" in name or "take_columns" not in program)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w, x: x @ (w * w), "used by mul"),
        (lambda w, x: x @ (w * C[:, None] + 1), "used by mul"),
        (lambda w, x: x @ (1 / (w + 9)), "used by add"),
        (lambda w, x: x @ jnp.clip(1 / w, -9, 9), "used by div"),
        (lambda w, x: x @ w[::-1], "used by rev"),
        (lambda w, x: x @ lax.stop_gradient(w * x[:1]), "used by mul"),
        (lambda w, x: x[:, :3] @ w[1:4], "a small or strided slice"),
        (lambda w, x: jnp.take(w * 2, IDS * 50, axis=0, fill_value=1), "used by mul"),
    ],
)
def test_a_near_miss_stays_in_float_with_its_reason(fn, reason):
    w = normal(64, 64)
    with pytest.warns(UserWarning, match=reason):
        fast, packed = ja.accelerate(fn, w, X, weights="int8")
    assert error(fast(packed, X), fn(w, X)) < 1e-6
    qw, values = weight("int8", 64, 64)
    assert error(ja.with_packed_weights(fn, activations="float")(qw, X), fn(jnp.float32(values), X)) < 1e-4


def test_a_scale_is_still_trained():
    def loss(w, scale):
        return jnp.sin(X @ (w * scale[None]) / 8).sum()

    qw, values = weight("int4", 64, 64)
    actual = jax.grad(ja.with_packed_weights(loss, activations="float"), 1)(qw, C)
    assert error(actual, jax.grad(loss, 1)(jnp.float32(values), C)) < 1e-5


def test_uneven_parts_share_one_product():
    fn = FUNCTIONS["uneven outputs"][1]
    fast, packed = ja.accelerate(fn, normal(64, 90), X, weights="int8")
    assert str(jax.make_jaxpr(fast)(packed, X)).count("packed_matmul") == 1


def test_linens_optimized_lstm_is_packed():
    model = linen.RNN(linen.OptimizedLSTMCell(64))
    x = normal(2, 5, 64)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    fast, packed = ja.accelerate(model.apply, variables, x)
    assert fast.report.packed_share == 1 and error(fast(packed, x), model.apply(variables, x)) < 0.02


@settings(max_examples=15)
@given(
    st.sampled_from(["int4", "int8_channel", "ternary"]),
    st.sampled_from([1, 7, 230]),
    st.sampled_from([5, 130]),
    st.integers(0, 99),
)
def test_any_routing_matches_float64(format, tokens, outputs, seed):
    random = np.random.default_rng(seed)
    qw, values = weight(format, 6, 70, outputs)
    x = normal(tokens, 70)
    # Few choices leave experts empty, and some are out of range.
    ids = random.choice(random.integers(-9, 9, 4), (tokens, 2)).astype(np.int32)
    sizes = random.multinomial(random.integers(tokens // 2, tokens + 1), random.dirichlet([0.3] * 6)).astype(np.int32)

    def fn(w, x, ids, sizes):
        clipped, filled = (jnp.einsum("td,tkdh->tkh", x, some) for some in (w[ids], jnp.take(w, ids, axis=0)))
        return clipped, filled, lax.ragged_dot(x, w, sizes)

    chosen = np.einsum("td,tkdh->tkh", x, values[np.clip(np.where(ids < 0, ids + 6, ids), 0, 5)])
    groups = np.repeat(np.arange(6), sizes)
    ragged = np.pad(np.einsum("td,tdh->th", x[: len(groups)], values[groups]), ((0, tokens - len(groups)), (0, 0)))
    inside = (ids >= -6) & (ids < 6)
    for activations, tolerance in (("int8", 0.015), ("float", 2e-6)):
        clipped, filled, by_groups = ja.with_packed_weights(fn, activations=activations)(qw, x, ids, sizes)
        assert error(clipped, chosen) < tolerance and error(by_groups, ragged) < tolerance
        assert np.isnan(filled[~inside]).all() and error(filled[inside], chosen[inside]) < tolerance


def test_experts_are_not_copied_and_have_a_gradient():
    qw, values = weight("int8", 5, 64, 300)
    fast = ja.with_packed_weights(routed)
    assert temporary_bytes(fast, qw, X) < qw.nbytes / 5
    gradient = jax.grad(lambda x: fast(qw, x).sum())(X)
    assert error(gradient, values[IDS].sum(axis=(1, 3))) < 1e-5


@pytest.mark.parametrize("order", [[(0, 1), (0, 1)], [(0, 2), (0, 1)], [(1, 2), (0, 1)]])
@pytest.mark.parametrize(("formula", "x"), [("te,td,edh->th", X), ("te,etd,ehd->ht", normal(5, 3, 64))])
def test_a_one_hot_einsum_reads_only_the_chosen_experts(order, formula, x):
    def fn(w, gates):
        return jnp.einsum(formula, gates, x, w, optimize=order)

    gates = np.float32([[0, 0.5, 0, 2, 0], [0, 0, 0, 0, 0], [1, 0, 0, -1, 0]])
    fast, packed = ja.accelerate(fn, normal(5, 64, 64), gates, weights="int8", activations="float")
    values = ja.dequantize(packed)
    poisoned = dataclasses.replace(packed, scales=packed.scales.at[2].set(0x7FFF))
    assert error(fast(poisoned, gates), np.einsum(formula, gates, x, np.float64(values))) < 2e-6
    actual, expected = (jax.grad(lambda g, f=f, w=w: f(w, g).sum())(gates) for f, w in ((fast, packed), (fn, values)))
    assert error(actual, expected) < 1e-5
    # A weight that is packed along other axes runs the two products as they were.
    other = ja.quantize(values, "int8", axes=(0, 1))
    assert error(ja.with_packed_weights(fn, activations="float")(other, gates), fn(ja.dequantize(other), gates)) < 1e-5


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: lax.ragged_dot(x, w, jnp.int32([0, 1, 0, 1, 0])),
        lambda w, x: jnp.einsum("te,td,edh->th", jax.nn.one_hot(IDS[:, 1], 5), x, w),
    ],
    ids=["ragged_dot", "one-hot"],
)
def test_skipped_experts_leave_gradients_finite(product):
    def loss(w, x, scale):
        return jnp.sin(product(w * scale[None, None], x) / 16).sum()

    qw, values = weight("int8", 5, 64, 64)
    actual = jax.grad(ja.with_packed_weights(loss, activations="float"), (1, 2))(qw, X, C)
    for ours, expected in zip(actual, jax.grad(loss, (1, 2))(jnp.float32(values), X, C), strict=True):
        assert error(ours, expected) < 1e-5


def test_a_divisor_of_zero_for_inputs_that_are_cut_off_does_no_harm():
    qw, values = weight("int8", 70, 48)
    divisor = np.float32(np.arange(70) < 64)[:, None]
    fast = ja.with_packed_weights(lambda w, x: x @ (w / divisor)[:64], activations="float")
    assert error(fast(qw, X), X @ values[:64]) < 2e-6
