"""Cast weights serve wherever plain arrays do."""

import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jaxaccel as ja
from tests.oracles import normal

W = normal(64, 64)
X = jnp.asarray(normal(4, 64))


def product(params, x):
    return x @ params["w"]


@pytest.fixture(scope="module")
def cast():
    return ja.accelerate(product, {"w": W}, X, weights="bfloat16")[1]


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T,
        lambda w: w.reshape(-1).mean(),
        lambda w: w.at[0].set(0),
        lambda w: 1 - w * w,
        lambda w: W @ w,
        lambda w: w == w[:1],
        lambda w: abs(-w)[len(w) - 1],
        lambda w: pickle.loads(pickle.dumps(copy.deepcopy(w)))[...],
    ],
)
def test_it_has_the_operators_and_methods_of_its_array(cast, use):
    found = use(cast["w"])
    assert isinstance(found, jax.Array) and np.array_equal(found, use(jnp.bfloat16(W)))


def test_flax_serializes_it_as_its_array(cast):
    saved = serialization.to_bytes({"w": jnp.bfloat16(W)})
    assert serialization.to_bytes(cast) == saved
    loaded = serialization.from_bytes(jax.tree.map(jnp.zeros_like, cast), saved)
    chex.assert_trees_all_equal_structs(loaded, cast)
    assert np.array_equal(loaded["w"], cast["w"])


def test_the_function_keeps_its_dtype_for_plain_arrays_of_the_cast_dtype():
    x = jnp.bfloat16(X)
    fast, packed = ja.accelerate(product, {"w": W}, x, weights="bfloat16")
    y = fast({"w": jnp.bfloat16(W)}, x)
    assert y.dtype == jnp.float32 and np.array_equal(y, fast(packed, x))


def test_a_cast_module_can_be_trained_set_and_saved(tmp_path):
    def make():
        return nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(0))

    x = jnp.bfloat16(X)
    model = ja.accelerate_module(make(), x, weights="bfloat16")
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    losses = []
    for _ in range(3):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)
        losses.append(loss)
    assert losses[2] < losses[1] < losses[0]

    model.kernel[...] = jnp.bfloat16(W)
    ja.save_params(tmp_path / "file", model)
    loaded = ja.load_params(tmp_path / "file", like=nnx.eval_shape(make))
    assert isinstance(loaded.kernel.get_value(), jax.Array) and loaded.kernel.dtype == jnp.bfloat16
    expected = np.float32(x) @ np.float32(jnp.bfloat16(W))
    for run in (model, ja.accelerate_module(loaded, x), lambda x: ja.with_packed_weights(lambda m: m(x))(loaded)):
        np.testing.assert_allclose(run(x), expected, atol=1e-4)


def test_a_cast_module_can_be_packed_later():
    model = ja.accelerate_module(nnx.Linear(128, 128, rngs=nnx.Rngs(0)), normal(4, 128), weights="bfloat16")
    packed = ja.accelerate_module(model, normal(4, 128), weights="int8")
    assert (packed.kernel.get_value().format, packed.kernel.get_value().dtype) == ("int8", jnp.float32)
    assert model.kernel.dtype == jnp.bfloat16


def test_two_values_at_one_path_are_not_mixed_up(tmp_path):
    tree = {"a/b": 1, "a": {"b": 2}}
    ja.save_params(tmp_path / "file", tree)
    assert ja.load_params(tmp_path / "file") == tree
    with pytest.raises(ValueError, match="two leaves have the path 'a/b'"):
        ja.load_params(tmp_path / "file", like=tree)
