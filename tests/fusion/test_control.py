"""Fusion as users see it: in each framework's layers, in the settings and in the report."""

import contextlib
from pathlib import Path

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx

import jaxaccel as ja
from tests.fusion.checks import count_fusions
from tests.models import EquinoxModel, LinenTransformer, NnxTransformer
from tests.oracles import error, normal

IDS = np.arange(24).reshape(2, 12)


def linen(**options):
    model = LinenTransformer(**options)
    return model.apply, jax.jit(model.init)(jax.random.key(0), IDS), IDS


def haiku():
    def block(x):
        h = hk.LayerNorm(-1, True, True)(x)
        attention = hk.MultiHeadAttention(4, 32, w_init=hk.initializers.VarianceScaling())
        x += attention(h, h, h, np.tri(12, dtype=bool)[None, None])
        return x + hk.Linear(128)(jax.nn.gelu(hk.Linear(256)(hk.LayerNorm(-1, True, True)(x))))

    model = hk.without_apply_rng(hk.transform(block))
    x = normal(2, 12, 128)
    return model.apply, model.init(jax.random.key(0), x), x


def in_keras(dropout):
    """With dropout, it spells attention itself, and masks its weights a second time."""
    x = keras.Input((12, 128))
    h = keras.layers.LayerNormalization()(x)
    mixed = keras.layers.MultiHeadAttention(4, 32, dropout=dropout)(h, h, use_causal_mask=True)
    model = keras.Model(x, keras.layers.Dense(128, activation="gelu")(x + mixed))
    params, state = ([v.value for v in kind] for kind in (model.trainable_variables, model.non_trainable_variables))
    return lambda p, x: model.stateless_call(p, state, x)[0], params, normal(2, 12, 128)


def looped():
    def block(x, p):
        h = jax.nn.standardize(x)
        return x + jax.nn.relu(jax.nn.softmax((h @ p["q"]) @ (h @ p["k"]).T / 11) @ h @ p["v"]), None

    params = {name: normal(2, 128, 128, seed=seed) / 11 for seed, name in enumerate("qkv")}
    return lambda p, x: jax.lax.scan(jax.checkpoint(block), x, p)[0], params, normal(12, 128)


MODELS = {
    "haiku": (haiku, {"attention": 1, "products": 4}),
    "keras": (lambda: in_keras(0.0), {"attention": 1, "products": 3}),
    "keras, with dropout": (lambda: in_keras(0.1), {"attention": 1, "products": 3}),
    "scan of a checkpoint": (looped, {"attention": 1, "products": 2}),
    "linen": (linen, {"attention": 2, "products": 9}),
    "linen, scanned": (lambda: linen(scan_axis=0), {"attention": 1, "products": 5}),
    "nnx": (lambda: (lambda m, ids: m(ids), NnxTransformer(nnx.Rngs(0)), IDS), {"attention": 1, "products": 4}),
    "equinox": (
        lambda: (lambda m, ids: m(ids), EquinoxModel(jax.random.key(0)), IDS[0]),
        {"attention": 1, "products": 5},
    ),
}


@contextlib.contextmanager
def turned_on(flags):
    if missing := set(flags) - jax.config.values.keys():
        pytest.skip(f"this JAX has no {min(missing)}")
    before = {flag: jax.config.values[flag] for flag in flags}
    try:
        for flag in flags:
            jax.config.update(flag, True)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


@pytest.mark.parametrize(
    "flags",
    [(), pytest.param(("jax_scan3", "jax_remat3", "jax_custom_jvp3"), marks=pytest.mark.slow)],
    ids=["default", "upgraded"],
)
@pytest.mark.parametrize("name", MODELS)
def test_the_layers_of_each_framework_are_fused(name, flags):
    make, expected = MODELS[name]
    fn, params, x = make()
    exact = eqx.filter_jit(fn)(params, x)
    with turned_on(flags):
        fast, packed = ja.accelerate(fn, params, jax.ShapeDtypeStruct(x.shape, x.dtype), weights="int8")
        assert count_fusions(lambda x: fast(packed, x), x) == expected
        assert error(fast(packed, x), exact) < 0.03
    reported = {pattern: sum(f.count for f in fast.report.fusions if f.pattern == pattern) for pattern in expected}
    assert reported == expected and all(fusion.is_fused for fusion in fast.report.fusions)


def attend(p, x, return_weights=False):
    weights = jax.nn.softmax((x @ p["q"]) @ (x @ p["k"]).T / 8)
    return weights @ x, weights if return_weights else None


def arguments():
    return {"q": normal(128, 128) / 11, "k": normal(128, 128, seed=1) / 11}, normal(9, 128, seed=2)


def test_fuse_and_its_stage_choose_the_patterns():
    params, x = arguments()

    def fused_by(*stages):
        fast, packed = ja.build_inference(ja.chain(*stages)(ja.trace_graph(attend, params, x)), params)
        return set(count_fusions(fast, packed, x))

    assert fused_by(ja.inference_pipeline("int8")) == {"attention", "products"}
    assert fused_by(ja.inference_pipeline("int8", fuse=False)) == fused_by(ja.stages.inference("int8")) == set()
    assert fused_by(ja.stages.inference("int8"), ja.stages.fuse("products")) == {"products"}
    assert fused_by(ja.inference_pipeline("bfloat16")) == {"attention"}


def test_the_report_says_what_kept_a_near_miss_out():
    fast, _ = ja.accelerate(attend, *arguments(), True, static_argnums=2, weights="int8")
    text = " ".join(str(fast.report).split())
    assert "Did not fuse attention, 1x: its scores or weights are also returned" in text
    assert "Fused products, 1x: 2 weights" in text


def test_the_report_has_the_speed_where_floats_and_values_are_at_hand():
    params, x = arguments()
    fast, packed = ja.accelerate(attend, params, x, weights="int8")
    assert f"{fast.report.speedup:.2f}x as fast as plain jax.jit" in str(fast.report) and fast.report.speedup > 0
    assert ja.accelerate(attend, packed, x)[0].report.speedup is None
    assert ja.accelerate(attend, params, jax.ShapeDtypeStruct(x.shape, x.dtype))[0].report.speedup is None


def test_the_tape_counts_the_equations_of_a_fusion():
    params, x = arguments()
    fused, plain = (ja.accelerate(attend, params, x, weights="int8", fuse=fuse) for fuse in (True, False))
    tapes = [ja.trace_tape(*pair, x, backward=False) for pair in (fused, plain)]
    assert tapes[0].flops() == tapes[1].flops()


@pytest.mark.parametrize("setting", [{"donate_argnums": 1}, {"donate_argnames": "cache"}])
def test_a_donated_cache_is_updated_in_place(setting):
    def step(p, cache, x):
        return {"keys": cache["keys"].at[3].set((x @ p["q"])[0])}

    params, x = arguments()
    cache = {"keys": jnp.zeros((64, 128))}
    fast, packed = ja.accelerate(step, params, cache, x, weights="int8", **setting)
    address = cache["keys"].unsafe_buffer_pointer()
    new = fast(packed, cache, x)
    assert cache["keys"].is_deleted() and new["keys"].unsafe_buffer_pointer() == address
    assert error(new["keys"][3], x[0] @ params["q"]) < 0.02


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"fuse": "attention"}, "True or False"),
        ({"donate_argnums": 0}, "only NNX variables"),
        ({"donate_argnums": -1}, "from 0"),
        ({"donate_argnums": 5}, "5 is to be donated"),
        ({"donate_argnames": "cash"}, "has no argument 'cash'"),
        ({"donate_argnums": 1, "batch_size": 3}, "without a batch_size"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.accelerate(attend, *arguments(), **setting)


def test_fusion_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="unknown pattern 'loops'"):
        ja.stages.fuse("loops")
    with pytest.raises(ValueError, match="only to inference"):
        ja.chain(ja.stages.training(0.1), ja.stages.fuse())(ja.trace_graph(attend, *arguments()))


@pytest.mark.parametrize("format", ["ternary", "int4", "q4_k", "int8"])
def test_a_file_of_version_1_runs_fused(format):
    w = ja.load_params(Path(__file__).parents[1] / "data" / "params_v1.safetensors")["packed"][format]
    x = normal(50, 40)
    fast, packed = ja.accelerate(lambda w, x: jax.nn.standardize(x) @ w + 1, w, x)
    assert count_fusions(fast, packed, x) == {"products": 1}
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) @ np.float64(ja.dequantize(w)) + 1
    assert error(fast(packed, x), expected) < 0.01
