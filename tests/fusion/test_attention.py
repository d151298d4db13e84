"""Attention in many spellings is fused, and a near miss is never a wrong number."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxaccel as ja
from tests.fusion.checks import assert_alike, compare, count_fusions
from tests.oracles import error, normal

LOWEST = np.finfo(np.float32).min
B = 2
T = 6
S = 10
H = 4
D = 8


def operands(kv_heads=H, queries=T, keys=S):
    """The mask hides every key from one query."""
    mask = normal(B, 1, queries, keys, seed=4) > -0.3
    mask[0, 0, 0] = False
    k, v = (normal(B, keys, kv_heads, D, seed=seed) for seed in (1, 2))
    return normal(B, queries, H, D), k, v, normal(1, H, queries, keys, seed=3), mask


def heads_first(q, k, v, bias, mask):
    q, k, v = (
        x.transpose(0, 2, 1, 3) for x in (q, jnp.repeat(k, H // k.shape[2], 2), jnp.repeat(v, H // v.shape[2], 2))
    )
    scores = q @ k.swapaxes(-1, -2) / jnp.sqrt(D)
    return (jax.nn.softmax(jnp.where(mask, scores, LOWEST) + bias) @ v).transpose(0, 2, 1, 3).reshape(B, -1, H * D)


def merged_heads(q, k, v, bias, mask):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * H, -1, D) for x in (q, k, v))
    scores = (q @ k.mT).reshape(B, H, q.shape[1], -1) + (1.0 - mask) * -1e4
    return jax.nn.softmax(scores.reshape(B * H, q.shape[1], -1)) @ v


def grouped_and_capped(q, k, v, bias, mask):
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, -1, k.shape[2], H // k.shape[2], D), k)
    scores = jnp.tanh(scores.reshape(B, -1, H, k.shape[1]) / 5) * 5
    weights = jax.nn.softmax(jnp.where(~mask[:, 0, :, None], -1e30, scores))
    return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(B, -1, k.shape[2], H // k.shape[2], k.shape[1]), v)


def by_hand(q, k, v, bias, mask):
    scores = jnp.einsum("bshd,bthd->bsht", k, q) - bias.transpose(0, 3, 1, 2)
    weights = jnp.exp(scores - scores.max(axis=1, keepdims=True))
    return jnp.einsum("bsht,bshe->beth", weights / weights.sum(axis=1)[:, None], v[..., :3])


def narrow_cache(q, k, v, bias, mask):
    k, v = lax.optimization_barrier((k.astype(jnp.bfloat16), v.astype(jnp.float16)))
    return heads_first(q, k.astype(jnp.float32), v.astype(jnp.float32), bias, mask)


def scaled_after_transposing(q, k, v, bias, mask):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return jax.nn.softmax((q * 0.6) @ (k / bias[0, 0, 0, 0]).mT) @ v


def masked_softmax(q, k, v, bias, mask):
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k), where=mask), v)


def equinox(q, k, v, bias, mask):
    over_heads = jax.vmap(eqx.nn._attention.dot_product_attention, (1, 1, 1, None), 1)
    return jax.vmap(over_heads)(q, k, v, mask[:, 0])


GROUPED = {
    "jax.nn": lambda q, k, v, bias, mask: jax.nn.dot_product_attention(q, k, v, bias, mask, is_causal=True),
    "heads first": heads_first,
    "grouped and capped": grouped_and_capped,
    "narrow cache": narrow_cache,
}
SPELLINGS = GROUPED | {
    "linen": linen.dot_product_attention,
    "nnx": nnx.dot_product_attention,
    "equinox": equinox,
    "merged heads": merged_heads,
    "by hand": by_hand,
    "scaled after transposing": scaled_after_transposing,
    "masked softmax": masked_softmax,
    "one head": lambda q, k, v, bias, mask: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_fusion(name):
    assert compare(SPELLINGS[name], operands(), 1e-5) == {"attention": 1}


@pytest.mark.parametrize("name", ["jax.nn", "linen", "equinox", "heads first"])
def test_with_operands_of_16_bits_it_is_nearer_to_float32_than_the_equations(name):
    *floats, mask = operands()
    narrow = [jnp.asarray(x, jnp.bfloat16) for x in floats]
    exact = SPELLINGS[name](*(x.astype(jnp.float32) for x in narrow), mask)
    seen = np.asarray(mask.any(axis=-1)[:, 0])
    fused, plain = (ja.with_packed_weights(SPELLINGS[name], fuse=fuse) for fuse in (True, False))
    errors = [error(np.float32(fn(*narrow, mask))[seen], np.asarray(exact)[seen]) for fn in (fused, plain)]
    assert count_fusions(fused, *narrow, mask) == {"attention": 1} and errors[0] <= errors[1]


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize(("kv_heads", "queries"), [(2, 1), (1, T)])
def test_grouped_heads_and_one_query(name, kv_heads, queries):
    assert compare(GROUPED[name], operands(kv_heads, queries), 1e-5) == {"attention": 1}


@pytest.mark.parametrize("name", GROUPED)
def test_no_scores_and_no_copy_of_the_keys_are_in_memory(name):
    def temporary_bytes(queries, keys):
        fn = jax.jit(ja.with_packed_weights(lambda q, k, v, bias, mask: GROUPED[name](q, k, v, bias[:, :1], mask)))
        compiled = fn.lower(*operands(2, queries, keys)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    scores = 4 * B * H * 256 * 256
    assert temporary_bytes(256, 256) < scores / 3
    assert temporary_bytes(1, 4096) < 4 * B * 4096 * 2 * D * (1.2 if name == "narrow cache" else 0.2)


CHANGES = {
    "scale": lambda s, bias, mask: s * -0.7,
    "divide": lambda s, bias, mask: s / bias[0, 0, 0, 0],
    "bias": lambda s, bias, mask: bias + s,
    "less": lambda s, bias, mask: s - bias[..., :1],
    "cap": lambda s, bias, mask: 3 * jnp.tanh(s),
    "mask": lambda s, bias, mask: jnp.where(mask, s, LOWEST),
    "mask of -inf": lambda s, bias, mask: jnp.where(mask, s, -jnp.inf),
    "mild mask": lambda s, bias, mask: jnp.where(mask.mT, -2.0, s),
    "additive mask": lambda s, bias, mask: s + jnp.where(mask, 0, -1e9),
    "scale by head": lambda s, bias, mask: s * bias[:, :, :1, :1],
    "from": lambda s, bias, mask: bias - s,
    "inverse": lambda s, bias, mask: 1 / (9 + jnp.abs(s)),
    "filled with the bias": lambda s, bias, mask: jnp.where(mask, s, bias),
    "transposed": lambda s, bias, mask: s.mT,
    "symmetric": lambda s, bias, mask: s + s.mT,
    "scrambled": lambda s, bias, mask: s.swapaxes(0, 1).reshape(s.shape),
    "narrowed": lambda s, bias, mask: lax.reduce_precision(s, 8, 7),
}
SOFTMAXES = {
    "keys": jax.nn.softmax,
    "queries": lambda s: jax.nn.softmax(s, axis=-2),
    "heads": lambda s: jax.nn.softmax(s, axis=1),
    "both": lambda s: jax.nn.softmax(s, axis=(-2, -1)),
    "masked": lambda s: jax.nn.softmax(s, where=np.tril(np.ones(s.shape[-2:], bool), -1)),
    "masked after": lambda s: jnp.where(np.tri(4, dtype=bool), jax.nn.softmax(s), 0),
    "in bfloat16": lambda s: lax.optimization_barrier(jax.nn.softmax(s).astype(jnp.bfloat16)).astype(jnp.float32),
    "twice as large": lambda s: 2 * jax.nn.softmax(s),
    "with an epsilon": lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / (e.sum(-1, keepdims=True) + 1),
    "other sum": lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1)[:, :, None],
    "other peak": lambda s: (e := jnp.exp(s - s.max(-1)[:, :, None])) / e.sum(-1, keepdims=True),
}
INSIDE = {
    "nothing": lambda fn: fn,
    "scan": lambda fn: lambda q, *rest: lax.scan(lambda _, q: (None, fn(q, *rest)), None, jnp.stack([q, -q]))[1],
    "cond": lambda fn: lambda q, *rest: lax.cond(q.sum() > 0, lambda: fn(q, *rest), lambda: fn(-q, *rest)),
    "checkpoint": jax.checkpoint,
}


def on_two_devices(fn):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2], axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        lambda q, *rest: fn(q[0], *rest), mesh=mesh, in_specs=(jax.P("data"), *[jax.P()] * 4), out_specs=jax.P("data")
    )
    return lambda q, *rest: mapped(jnp.stack([q, 2 * q]), *rest)


AROUND = {
    "nothing": lambda fn: fn,
    "grad": lambda fn: jax.grad(lambda *args: jnp.square(fn(*args)[0]).sum(), argnums=(0, 1, 2, 3)),
    "vmap": lambda fn: lambda q, *rest: jax.vmap(lambda q: fn(q, *rest))(jnp.stack([q, 2 * q])),
    "shard_map": on_two_devices,
}


def check_perturbed(changes, softmax, returns, inside, around):
    def attention(q, k, v, bias, mask):
        scores = jnp.einsum("bthd,bshd->bhts", q, k)
        for name in changes:
            scores = CHANGES[name](scores, bias, mask)
        weights = SOFTMAXES[softmax](scores)
        return jnp.einsum("bhts,bshd->bthd", weights, v), {"scores": scores, "weights": weights}.get(returns)

    fusions = compare(INSIDE[inside](attention), operands(queries=4, keys=4), 1e-4, AROUND[around])
    assert not (fusions and returns)


perturbations = given(
    changes=st.lists(st.sampled_from([*list(CHANGES)[:9] * 2, *CHANGES]), max_size=4),
    softmax=st.sampled_from(["keys"] * 12 + list(SOFTMAXES)),
    returns=st.sampled_from([None] * 8 + ["scores", "weights"]),
    inside=st.sampled_from(list(INSIDE)),
    around=st.sampled_from(["nothing"] * 3 + list(AROUND)),
)


@settings(max_examples=15)
@perturbations
def test_perturbed_attention_gives_what_its_equations_give(**choices):
    check_perturbed(**choices)


@pytest.mark.slow
@settings(max_examples=80)
@perturbations
def test_more_perturbed_attention(**choices):
    check_perturbed(**choices)


@pytest.mark.parametrize("inside", INSIDE)
def test_it_is_found_in_control_flow(inside):
    fn = ja.with_packed_weights(INSIDE[inside](heads_first))
    assert count_fusions(fn, *operands()) == {"attention": 2 if inside == "cond" else 1}


def test_on_sharded_arrays_the_equations_run_where_the_examples_are():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2], axis_types=(jax.sharding.AxisType.Auto,))
    q, k, v, bias, mask = operands()
    q, k, v, mask = jax.device_put((q, k, v, mask), jax.NamedSharding(mesh, jax.P("data")))
    fn = jax.jit(ja.with_packed_weights(heads_first))
    assert ja.wire_bytes(fn, q, k, v, bias, mask).sent == 0
    assert_alike(fn(q, k, v, bias, mask), heads_first(*operands()), 1e-5)


def test_a_total_that_repeats_the_weights_is_left_alone():
    def attention(q, k, v):
        scores = (q @ k.T)[None]
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return weights / jnp.broadcast_to(weights.sum(-1, keepdims=True), (3, T, 1)) @ v

    assert not compare(attention, (normal(T, D), normal(S, D, seed=1), normal(S, D, seed=2)), 1e-5)


@pytest.mark.parametrize(("softmax", "misses"), [(jax.nn.softmax, 1), (jax.nn.softplus, 0)])
def test_an_unknown_step_before_the_softmax_is_reported(softmax, misses):
    def attention(weight, q, k):
        return softmax(jnp.maximum(q @ weight @ k.T, LOWEST)) @ k

    fast, _ = ja.accelerate(attention, normal(128, 128) / 99, normal(T, 128), normal(S, 128), weights="int8")
    found = [(fusion.is_fused, fusion.note.split(" at ")[0]) for fusion in fast.report.fusions]
    assert found == [(False, "max changes the scores")] * misses
