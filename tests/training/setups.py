"""Meshes, parameters and gradients for the tests of training."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from tests.oracles import normal

METHODS = ["powersgd", "topk", "ternary", "vsa", "rotated"]
SHAPES = {"up": (48, 96), "down": (3, 32, 40), "bias": (96,), "gain": ()}
SIZE = sum(map(math.prod, SHAPES.values()))


def mesh_of(*sizes, kind=AxisType.Auto):
    names = ("data", "model")[: len(sizes)]
    return jax.make_mesh(sizes, names, axis_types=(kind,) * len(sizes), devices=jax.devices()[: np.prod(sizes)])


def zeros(shapes=SHAPES, dtype=jnp.float32):
    return {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}


def gradients(mesh, shapes=SHAPES, seed=0):
    """A common part, and as much again of each worker's own."""
    count = mesh.shape["data"]
    grads = {
        name: normal(1, *shape, seed=[seed, i]) + normal(count, *shape, seed=[seed, i, 1])
        for i, (name, shape) in enumerate(shapes.items())
    }
    return jax.device_put(grads, jax.NamedSharding(mesh, jax.P("data")))


def flat(tree):
    return np.concatenate([np.asarray(x, np.float64).reshape(-1) for x in jax.tree.leaves(tree)])


def mean(grads):
    return jax.tree.map(lambda g: np.asarray(g, np.float64).mean(axis=0), grads)


def assert_close(got, expected):
    """For results that differ in the order of their float32 sums."""
    chex.assert_trees_all_equal_structs(got, expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5 * np.abs(np.asarray(b, float)).max(initial=1))


def same_bits(a, b):
    def data(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    a, b = jax.tree.map(lambda x: np.asarray(data(x)), (a, b))
    chex.assert_trees_all_equal_structs(a, b)
    chex.assert_trees_all_equal_shapes_and_dtypes(a, b)
    return all(x.tobytes() == y.tobytes() for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def agree_on_all_devices(tree):
    return all(same_bits(s.data, x.addressable_data(0)) for x in jax.tree.leaves(tree) for s in x.addressable_shards)


def regression(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params["up"] + params["bias"][None]) @ params["down"] - y) ** 2)


def regression_params(seed=0):
    up = normal(32, 64, seed=[seed, 1]) / 6
    down = normal(64, 24, seed=[seed, 2]) / 8
    return {"up": up, "bias": np.zeros(64, np.float32), "down": down}


def regression_batch(step, size=32):
    x = normal(size, 32, seed=step)
    teacher = regression_params(seed=99)
    return x, np.tanh(x @ teacher["up"]) @ teacher["down"]
