"""Copying, pickling, lowering and compiling accelerated functions and modules."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxaccel as ja
from tests.oracles import error, normal

X = normal(3, 64)
PARAMS = {"w": normal(64, 32, seed=1)}
SHAPES = jax.ShapeDtypeStruct(X.shape, X.dtype)


def scaled(params, x, gain=1, *, flip=False):
    return params.get("activation", jnp.asarray)(x @ params["w"]) * (-gain if flip else gain)


def accelerate(params=PARAMS, *args, **settings):
    return ja.accelerate(scaled, params, SHAPES, *args, **{"weights": "int8"} | settings)


class Counter(nnx.Module):
    def __init__(self, seed=1):
        self.w = nnx.Param(jnp.asarray(normal(64, 32, seed=seed)))
        self.calls = nnx.Variable(jnp.float32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return self.product(x) * self.calls[...]

    def product(self, x):
        return x @ self.w[...]


def counter(seed=1, **settings):
    return ja.accelerate_module(Counter(seed), SHAPES, weights="int8", **settings)


def through(library):
    return lambda value: pickle.loads(library.dumps(value))


@pytest.mark.parametrize("settings", [{}, {"weights": "bfloat16"}, {"batch_size": 2}], ids=str)
def test_a_function_is_copied_with_its_settings(settings):
    fast, packed = accelerate(**settings)
    for way in (copy.copy, copy.deepcopy, through(pickle)):
        other, weights = way((fast, packed))
        assert error(other(weights, X), X @ PARAMS["w"]) < 0.02 and other.report == fast.report
    assert other.lower(weights, X).as_text() == fast.lower(packed, X).as_text()


def test_a_pickle_holds_no_example_and_its_graph_does_not_miscount():
    x = jnp.asarray(X)
    fast, packed = ja.accelerate(lambda p, x: x * (x @ p["w"]).sum(), PARAMS, x, weights="int8", donate_argnums=1)
    expected = fast(packed, x)
    other = through(cloudpickle)(fast)
    x = jnp.asarray(X) + 0
    assert np.array_equal(other(packed, x), expected) and x.is_deleted()
    assert X.tobytes() not in cloudpickle.dumps(fast)
    with pytest.raises(ValueError, match="lost its equations"):
        ja.stages.cost()(other.graph)


def test_a_pickle_holds_no_devices_of_the_example():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "rows"), jax.P())
    fast, packed = accelerate(PARAMS, jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding))
    assert error(through(pickle)(fast)(packed, X, 2.0), 2 * X @ PARAMS["w"]) < 0.02


def test_a_copy_of_a_module_has_its_class_and_its_own_state():
    model = counter(methods={"product": (X,)})
    model(X)

    def split(library):
        return lambda module: nnx.merge(*through(library)(nnx.split(module)))

    for way in (copy.deepcopy, through(pickle), through(cloudpickle), split(pickle)):
        other = way(model)
        chex.assert_trees_all_equal_structs(other, model)
        assert type(other) is type(model)
        assert error(other(X), 2 * X @ PARAMS["w"]) < 0.02 and model.calls[...] == 1
    assert error(other.product(X), X @ PARAMS["w"]) < 0.02
    assert error(split(cloudpickle)(model)(X), 2 * X @ PARAMS["w"]) < 0.02


def test_two_accelerated_copies_are_one_kind_of_tree_unless_they_compute_differently():
    first = counter()
    second = counter(seed=2)
    picked = jax.tree.map(lambda _, leaf: leaf, first, second)
    assert error(picked(X), X @ normal(64, 32, seed=2)) < 0.02
    assert first.accelerated.report != second.accelerated.report

    # With one treedef, `jit` would run the first one's program for both.
    exact = ja.accelerate_module(first, SHAPES, fuse=False)
    assert type(exact) is type(first) and jax.tree.structure(exact) != jax.tree.structure(first)
    assert "jaxaccel_products" not in nnx.jit(lambda model, x: model(x)).lower(exact, X).as_text()


@pytest.mark.parametrize("settings", [{}, {"weights": "bfloat16"}], ids=str)
def test_a_plain_call_gives_jaxs_own_stages(settings):
    fast, packed = accelerate(**settings)
    compiled = fast.trace(packed, SHAPES).lower().compile()
    assert isinstance(compiled, jax.stages.Compiled) and error(compiled(packed, X), X @ PARAMS["w"]) < 0.02
    assert fast.eval_shape(packed, SHAPES).shape == (3, 32)


@pytest.mark.parametrize(
    ("params", "settings"),
    [(PARAMS, {}), (PARAMS | {"activation": jnp.asarray}, {}), (PARAMS, {"batch_size": 2})],
    ids=["arrays", "a function", "in pieces"],
)
def test_a_compiled_function_takes_or_leaves_out_its_static_arguments(params, settings):
    fast, packed = accelerate(params, 3, kwargs={"flip": True}, static_argnames=("gain", "flip"), **settings)
    compiled = fast.lower(packed, SHAPES, 3, flip=True).compile()
    for y in (compiled(packed, X, 3, flip=True), compiled(packed, X)):
        assert error(y, -3 * X @ PARAMS["w"]) < 0.02
    with pytest.raises(TypeError, match="other static values"):
        compiled(packed, X, 4, flip=True)
    assert fast.eval_shape(packed, X, 3, flip=True).shape == (3, 32)


def test_a_compiled_module_carries_and_donates_its_state():
    model = counter(donate_argnums=0)
    assert model.accelerated.eval_shape(model, X).shape == (3, 32) and model.calls[...] == 0
    compiled = model.accelerated.lower(model, X).compile()
    for calls in (1, 2):
        before = model.calls.get_raw_value()
        assert error(compiled(model, X), calls * X @ PARAMS["w"]) < 0.02 and before.is_deleted()
    with pytest.raises(TypeError, match=r"use ja\.export"):
        jax.export.export(model.accelerated)(model, X)


@pytest.mark.slow
def test_a_pickled_module_runs_in_another_process():
    code = (
        "import pickle, sys; model, fast, packed, x = pickle.load(sys.stdin.buffer); "
        "sys.stdout.buffer.write(pickle.dumps([model(x), fast(packed, x)]))"
    )
    given = pickle.dumps((counter(), *accelerate(batch_size=2), X))
    done = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr.decode()
    assert all(error(y, X @ PARAMS["w"]) < 0.02 for y in pickle.loads(done.stdout))
