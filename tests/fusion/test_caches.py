"""A user's static cache is read and written where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxaccel as ja
from tests.fusion.checks import assert_alike, compare
from tests.oracles import error, normal

LAYERS = 3
BATCH = 2
SLOTS = 512
HEADS = 2
SIZE = 16


def by_slice(cache, new, start):
    return lax.dynamic_update_slice(cache, new.astype(cache.dtype), (0, start, 0, 0))


def by_scatter(cache, new, start):
    return cache.at[:, start + jnp.arange(new.shape[1])].set(new.astype(cache.dtype))


def by_rows(cache, new, start):
    write = jax.vmap(lambda cache, new, start: lax.dynamic_update_slice(cache, new, (start, 0, 0)))
    return write(cache, new.astype(cache.dtype), start + jnp.arange(BATCH))


def attend(x, keys, values, start):
    mask = jnp.arange(SLOTS) <= start + jnp.arange(x.shape[1])[:, None]
    keys, values = (jnp.repeat(cache, 2, axis=2) for cache in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", jnp.concatenate([x, -x], axis=2), keys)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, scores, -1e30)), values)
    return x + mixed[:, :, :HEADS] - mixed[:, :, HEADS:] / 2


def layer(write, start, x, cache):
    cache = write(cache[0], x, start), write(cache[1], jnp.tanh(x), start)
    return attend(x, *cache, start), cache


def listed(write, cache, x, start):
    written = []
    for own in cache:
        x, own = layer(write, start, x, own)
        written.append(own)
    return x, written


def scanned(write, cache, x, start):
    return lax.scan(lambda x, own: layer(write, start, x, own), x, cache, reverse=True)


def stacked(write, cache, x, start):
    for number in range(LAYERS):
        new = jnp.stack([x, jnp.tanh(x)])[None].astype(cache.dtype)
        cache = lax.dynamic_update_slice(cache, new, (number, 0, 0, start, 0, 0))
        x = attend(x, cache[number, 0], cache[number, 1], start)
    return x, cache


def filled(form, dtype):
    stack = jnp.asarray(normal(LAYERS, 2, BATCH, SLOTS, HEADS, SIZE, seed=5), dtype)
    return {listed: [tuple(own) for own in stack], scanned: (stack[:, 0], stack[:, 1]), stacked: stack}[form]


CASES = [
    (listed, by_slice, "float32"),
    (listed, by_scatter, "float16"),
    (stacked, None, "float32"),
    (scanned, by_slice, "float16"),
    (scanned, by_scatter, "float32"),
    (scanned, by_rows, "float32"),
]


@pytest.mark.filterwarnings("ignore:no node is accelerated")
@pytest.mark.parametrize(("form", "write", "dtype"), CASES)
@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_donated_cache_is_not_copied(form, write, dtype, count):
    def step(p, cache, x, start):
        return form(write, cache, x * p, start)

    args = np.float32(0.5), filled(form, dtype), normal(BATCH, count, HEADS, SIZE), 7
    fast, packed = ja.accelerate(step, *args, donate_argnums=1)
    assert fast.lower(packed, *args[1:]).compile().memory_analysis().temp_size_in_bytes < BATCH * SLOTS * HEADS * SIZE
    expected = jax.jit(step)(*args)
    assert_alike(fast(packed, *args[1:]), expected, 1e-5 if dtype == "float32" else 1e-3)


@pytest.mark.parametrize("write", [by_slice, by_scatter, by_rows])
@pytest.mark.parametrize("start", [-2, SLOTS - 1, SLOTS + 9])
def test_a_carried_cache_treats_positions_out_of_range_as_the_scan_does(write, start):
    args = filled(scanned, "float32"), normal(BATCH, 3, HEADS, SIZE), np.int32(start)
    assert compare(lambda *args: scanned(write, *args), args, 1e-5) == {"attention": 1}


def test_a_carried_cache_has_the_gradient_of_the_scan():
    def gradient(fn):
        return jax.grad(lambda *args: sum(jnp.square(x).sum() for x in jax.tree.leaves(fn(*args))), argnums=(0, 1))

    args = filled(scanned, "float32"), normal(BATCH, 3, HEADS, SIZE), np.int32(7)
    compare(lambda *args: scanned(by_slice, *args), args, 1e-5, gradient)


class Cached(nnx.Module):
    def __init__(self):
        self.project = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
        self.attention = nnx.MultiHeadAttention(2, 128, decode=True, rngs=nnx.Rngs(0))
        self.attention.init_cache((1, 64, 128))

    def __call__(self, x):
        return self.attention(self.project(x))


def test_a_module_donates_the_state_that_it_replaces_and_nothing_else():
    module = Cached()
    tokens = normal(4, 1, 1, 128)
    fast = ja.accelerate_module(module, tokens[0], weights="int8", donate_argnums=0)
    for x in tokens:
        old = fast.attention.cached_key.get_value()
        bias = fast.project.bias.get_value()
        assert error(fast(x), module(x)) < 0.03
        assert old.is_deleted() and not bias.is_deleted()
    assert error(fast.attention.cached_key[...], module.attention.cached_key[...]) < 0.03
