"""`wrt` picks the same leaves in every kind of tree, and gradients have the structure that NNX and JAX give them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxaccel as ja
from jaxaccel.formats import trees
from jaxaccel.tracing.trainable import Trainable


class Adapted(nnx.Module):
    def __init__(self):
        self.up = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def trained(params, wrt=nnx.Param):
    trainable = Trainable(params, wrt)
    arrays = list(trees.arrays_by_path(params).items())
    assert [arrays[number][0] for number in trainable.numbers] == trainable.paths
    return trainable.tree([arrays[number][1] for number in trainable.numbers])


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "wrt",
    [
        nnx.Param,
        nnx.LoRAParam,
        (nnx.LoRAParam, nnx.BatchStat),
        nnx.All(nnx.Param, nnx.PathContains("norm")),
        lambda path, variable: variable.ndim == 2,
    ],
)
def test_a_module_and_its_state_give_the_filtered_state(wrt, split):
    model = Adapted()
    found = trained(nnx.state(model) if split else model, wrt)
    expected = nnx.state(model, wrt)
    chex.assert_trees_all_equal(found, expected, strict=True)


def test_the_filter_reaches_variables_in_any_container():
    model = Adapted()
    scale = nnx.LoRAParam(jnp.ones(2))
    params = {"model": model, "more": [nnx.state(Adapted()), scale, nnx.BatchStat(jnp.ones(2))], "plain": jnp.ones(2)}
    adapters = nnx.state(model, nnx.LoRAParam)
    expected = {"model": adapters, "more": [adapters, scale, None], "plain": None}
    assert jax.tree.structure(trained(params, nnx.LoRAParam)) == jax.tree.structure(expected)
    assert {"plain", "more/1"} < set(Trainable(params, nnx.Param).paths)
    assert not any(path == "more/2" or "mean" in path for path in Trainable(params, nnx.Param).paths)
    assert all(path.startswith("model/") for path in Trainable(params, nnx.PathContains("model")).paths)


@pytest.mark.parametrize(
    ("wrt", "paths"),
    [
        (nnx.Param, ["base/0", "base/1", "head/b", "head/w"]),
        (..., ["base/0", "base/1", "head/b", "head/w"]),
        (nnx.PathContains("head"), ["head/b", "head/w"]),
        (nnx.All(nnx.Param, nnx.Not(nnx.PathContains("head"))), ["base/0", "base/1"]),
        (lambda path, _: path[-1] in ("w", 1), ["base/1", "head/w"]),
        (lambda _, x: x.ndim == 2, ["base/0", "head/w"]),
    ],
)
def test_plain_arrays_are_picked_by_path_or_value(wrt, paths):
    boxed = linen.Partitioned(jnp.ones((2, 2)), names=("a", "b"))
    params = {"base": [jnp.ones((2, 2)), np.ones(2)], "head": {"w": boxed, "b": jnp.ones(2)}, "steps": jnp.int32(0)}
    assert Trainable(params | {"name": "text"}, wrt).paths == paths


def test_what_is_not_trained_is_none():
    packed = ja.quantize(jnp.ones((32, 8)), "int8")
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "steps": jnp.int32(0), "packed": packed}
    found = trained(params, nnx.Not(nnx.PathContains("b")))
    assert [name for name, leaf in found.items() if leaf is None] == ["b", "packed", "steps"]


def test_a_state_that_is_trained_whole_keeps_its_structure():
    state = nnx.State({"a": nnx.state(Adapted(), nnx.Param), "plain": jnp.ones(2), "none": None, "empty": {}})
    assert jax.tree.structure(trained(state)) == jax.tree.structure(state)


def test_a_shared_variable_is_trained_once():
    shared = nnx.Param(jnp.ones(2))
    assert Trainable({"a": shared, "b": shared}, nnx.Param).paths == ["a"]


@pytest.mark.parametrize(
    ("params", "wrt", "message"),
    [
        ({"w": np.ones(2)}, nnx.LoRAParam, "wrt=LoRAParam picks none of the 1 float parameters, which are plain arr"),
        ({"w": nnx.BatchStat(np.ones(2))}, nnx.Param, "which are BatchStat with paths such as 'w'"),
        ({"w": np.ones(2)}, nnx.PathContains("v"), r"wrt=PathContains\('v'.* picks none"),
        ({"w": np.ones(2, int)}, ..., "hold no floats"),
    ],
)
def test_a_filter_that_picks_nothing_is_refused(params, wrt, message):
    with pytest.raises(ValueError, match=message):
        Trainable(params, wrt)
