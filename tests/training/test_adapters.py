"""Adapters over packed weights, trained by several workers."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxaccel as ja
from tests.oracles import error, normal
from tests.training.setups import agree_on_all_devices, flat, mean, same_bits

X = normal(32, 128)


def adapted():
    layer = nnx.LoRALinear(128, 128, lora_rank=8, rngs=nnx.Rngs(0), b_initializer=nnx.initializers.normal(0.1))
    return ja.accelerate_module(layer, X, weights="int4", activations="float")


def loss_fn(model, x, y):
    return ((model(x) - y) ** 2).mean()


def test_the_workers_gradients_are_those_of_the_closed_formula():
    model = adapted()
    y = normal(32, 128, seed=1)
    mesh = jax.make_mesh((4,), ("data",))
    _, grads = ja.worker_value_and_grad(loss_fn, mesh, wrt=nnx.LoRAParam)(model, X, y)
    w, a, b = (np.float64(x) for x in (ja.dequantize(model.kernel.get_value()), *jax.tree.leaves(model.lora)))
    slope = 2 * (X @ w + X @ a @ b - y) / y.size
    assert error(flat(mean(grads)), flat([X.T @ slope @ b.T, (X @ a).T @ slope])) < 1e-4


def test_compressed_gradients_train_the_adapters_and_nothing_else():
    model = adapted()
    mesh = jax.make_mesh((4,), ("data",))
    y = X @ ja.dequantize(model.kernel.get_value())
    frozen = jax.tree.leaves((model.kernel, model.bias))
    graph = ja.training_pipeline(0.1)(ja.trace_graph(loss_fn, model, X, y))
    init, step = ja.build_train_step(graph, optax.adam(1e-2), mesh, wrt=nnx.LoRAParam)
    state = init(model)
    losses = []
    # A ring carries 1.5 times the float32 bytes of the two factors.
    assert ja.wire_bytes(step, model, state, X, y).sent <= 0.1 * 1.5 * 4 * 2 * 128 * 8
    for _ in range(40):
        model, state, loss = step(model, state, X, y)
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 10 and loss_fn(model, X, y) < losses[0] / 10
    assert same_bits(jax.tree.leaves((model.kernel, model.bias)), frozen) and agree_on_all_devices(model.lora)


def test_powersgd_names_the_method_for_narrow_matrices():
    tx = ja.compress_gradients(0.1, mesh=jax.make_mesh((4,), ("data",)))
    with pytest.raises(ValueError, match="for narrow matrices, try method='ternary'"):
        tx.init({"a": np.zeros((128, 8), np.float32)})
