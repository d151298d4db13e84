"""Both ways of calling a packed function see every change to their arguments, and cost little."""

import cProfile
import gc
import pstats
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxaccel as ja
from tests.oracles import normal


def python_calls(run):
    with cProfile.Profile() as profile:
        run()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("rows", [2, 3])
def test_a_tree_of_arrays_is_left_to_jit(rows):
    params = [{"w": normal(64, 64, seed=seed)} for seed in range(30)]
    fast, packed = ja.accelerate(lambda p, x: sum(x @ own["w"] for own in p), params, normal(2, 64), weights="int8")
    x = jnp.ones((rows, 64))
    fast(packed, x)
    assert python_calls(lambda: fast(packed, x)) < 15


def test_a_static_leaf_after_arrays_alone_is_still_static():
    fn = ja.with_packed_weights(lambda x, option: x + 1 if option is True or option == "more" else x)
    assert [int(fn(jnp.int32(0), option)) for option in (None, True, "more", False, None)] == [0, 1, 1, 0, 0]


class Scaled(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(20)])
        self.factor = 2
        self.offsets = nnx.data([jnp.ones(2)])
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        scale = self.layers[0].bias.get_metadata("scale", 1)
        return sum(layer(x) for layer in self.layers) * self.factor * scale + sum(self.offsets)


CHANGES = {
    "a value": lambda m: m.layers[3].bias.set_value(jnp.ones(2)),
    "a static attribute": lambda m: setattr(m, "factor", 3),
    "a variable": lambda m: setattr(m.layers[1], "kernel", nnx.Param(jnp.ones((2, 2)))),
    "a shared variable": lambda m: setattr(m.layers[1], "kernel", m.layers[2].kernel),
    "a layer": lambda m: m.layers.append(nnx.Linear(2, 2, rngs=nnx.Rngs(99))),
    "an item of a list": lambda m: m.offsets.__setitem__(0, jnp.zeros(2)),
    "the length of a list": lambda m: m.offsets.append(jnp.ones(2)),
    "metadata": lambda m: m.layers[0].bias.set_metadata("scale", 5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_module_between_calls_is_seen(name):
    module = Scaled()
    x = jnp.ones(2)
    fn = ja.with_packed_weights(Scaled.__call__)
    before = [fn(module, x) for _ in range(3)][-1]
    CHANGES[name](module)
    after = [fn(module, x) for _ in range(3)]
    assert module.calls[...] == 6 and not jnp.allclose(after[0], before)
    assert all(jnp.allclose(y, module(x), atol=1e-5) for y in after)


def test_a_module_is_not_flattened_again_and_not_kept_alive():
    module = Scaled()
    x = jnp.ones(2)
    fn = ja.with_packed_weights(Scaled.__call__)
    for _ in range(3):
        fn(module, x)
    assert python_calls(lambda: fn(module, x)) < python_calls(lambda: jax.tree.leaves(module)) / 2
    kernel = weakref.ref(module.layers[0].kernel.get_value())
    module = None
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("value", [True, 2, 0.5])
def test_a_python_value_is_static_also_after_a_call_with_an_array_like_it(value):
    fn = ja.with_packed_weights(lambda x, option: x + isinstance(option, jax.Array))
    assert [int(fn(jnp.int32(0), option)) for option in (jnp.asarray(value), value)] == [1, 0]
