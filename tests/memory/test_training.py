"""A fitted loss with NNX, with the library's other wrappers, and as a setting of the training step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxaccel as ja
from tests.memory.networks import assert_close, filled, floats, leanest, smallest_budget


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return nnx.gelu(self.second(self.dropout(nnx.gelu(self.norm(self.first(x))))))


def mean_square(model, x):
    return jnp.mean(model(x) ** 2)


def blocks(params, x):
    for up, down in params:
        x = x + jax.nn.gelu(x @ up) @ down
    return jnp.mean(x**2)


BLOCKS = [(floats(8, 64), floats(64, 8))] * 2


def data_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("data",), (kind,))


@pytest.mark.parametrize("on_workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dropout_and_batch_statistics_advance_as_without_it(on_workers):
    x = filled(floats(64, 8))
    fitted = leanest(mean_square, nnx.eval_shape(Network), x)
    assert fitted.report.recomputed_flops
    runs = []
    for loss in (mean_square, fitted):
        model = Network()
        step = ja.worker_value_and_grad(loss, data_mesh()) if on_workers else nnx.jit(nnx.value_and_grad(loss))
        runs.append((step(model, x), step(model, x), nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))))
    assert_close(*runs)


@pytest.mark.parametrize("examples", [16, 64], ids=["one worker's share", "the whole batch"])
def test_workers_run_slices_of_their_own_examples(examples):
    params, x = filled((BLOCKS, floats(64, 4, 8)))
    fitted = leanest(blocks, params, x[:examples])
    assert "slices" in str(fitted)
    value, grads = ja.worker_value_and_grad(fitted, data_mesh())(params, x)
    assert_close((value, jax.tree.map(lambda g: g.mean(0), grads)), jax.jit(jax.value_and_grad(blocks))(params, x))


def test_mixed_precision_goes_inside_or_around_it():
    args = filled((BLOCKS, floats(256, 8)))
    mixed = ja.mixed_precision(blocks)
    inside = leanest(mixed, *args)
    assert inside.report.recomputed_flops
    losses = mixed, inside, ja.mixed_precision(leanest(blocks, *args))
    expected, *found = (jax.jit(jax.value_and_grad(loss))(*args) for loss in losses)
    assert_close(found, [expected] * 2)


def test_adapters_train_over_packed_weights():
    def loss(params, x):
        for layer in params:
            x = jax.nn.gelu(x @ layer["w"] + x @ layer["a"] @ layer["b"])
        return jnp.mean(x**2)

    params, x = filled(([{"w": floats(64, 64), "a": floats(64, 2), "b": floats(2, 64)}] * 2, floats(64, 64)))
    params = [layer | {"w": ja.quantize(layer["w"], "int8")} for layer in params]
    packed = ja.with_packed_weights(loss)
    fitted = leanest(packed, params, x, wrt=nnx.Any(nnx.PathContains("a"), nnx.PathContains("b")))
    assert fitted.report.recomputed_flops

    def gradient(function):
        adapters = [{name: layer[name] for name in "ab"} for layer in params]
        return jax.jit(jax.grad(lambda own: function([a | b for a, b in zip(params, own, strict=True)], x)))(adapters)

    assert_close(gradient(fitted), gradient(packed))


def test_the_training_setting_is_a_budget_for_each_worker():
    params, x = filled((BLOCKS, floats(4096, 8)))
    budget = 600_000
    runs = []
    for settings in ({}, {"max_bytes": budget}):
        graph = ja.training_pipeline(1.0, **settings)(ja.trace_graph(blocks, params, x))
        init, step = ja.build_train_step(graph, optax.sgd(0.1), data_mesh(AxisType.Explicit))
        state = init(params)
        memory = step.lower(params, state, x).compile().memory_analysis()
        runs.append((memory.temp_size_in_bytes, step(params, state, x)[::2]))
    (plain_bytes, expected), (fitted_bytes, found) = runs
    assert fitted_bytes < budget < plain_bytes
    assert_close(found, expected)


def test_the_training_setting_refuses_what_one_worker_cannot_meet():
    params, x = filled(([(floats(8, 8), floats(8, 8))], floats(8, 8)))
    graph = ja.stages.training(1.0, max_bytes=100)(ja.trace_graph(blocks, params, x))
    init, step = ja.build_train_step(graph, optax.sgd(0.1), data_mesh())
    with pytest.raises(ValueError, match=f"is {smallest_budget(blocks, params, x[:2])} bytes"):
        step(params, init(params), x)
    with pytest.raises(ValueError, match="max_bytes must be"):
        ja.stages.training(1.0, max_bytes=0)


def test_a_whole_batch_that_is_too_large_for_one_device_warns_and_keeps_the_plan():
    fitted = leanest(blocks, BLOCKS, floats(64, 8))
    with pytest.warns(UserWarning, match="one worker's share"):
        jax.eval_shape(ja.worker_value_and_grad(fitted, data_mesh()), BLOCKS, floats(4096, 8))
