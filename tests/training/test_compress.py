"""The contract that every method of compression keeps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxaccel as ja
from tests.oracles import error
from tests.training.contract import assert_keeps_contract
from tests.training.setups import METHODS, SHAPES, SIZE, flat, gradients, mean, mesh_of, same_bits, zeros

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
@pytest.mark.parametrize(("workers", "ratio"), [(4, 0.1), pytest.param(2, 0.04, marks=pytest.mark.slow)])
def test_it_keeps_the_budget_loses_nothing_and_skips_a_bad_step(method, workers, ratio):
    assert_keeps_contract(method, ratio, workers)


@every_method
@pytest.mark.slow
def test_zeros_stay_zeros_and_the_method_recovers(method):
    mesh = mesh_of(4)
    tx = ja.compress_gradients(0.1, method, mesh=mesh)
    grads = gradients(mesh)
    state = tx.init(zeros())
    nothing = jax.device_put(jax.tree.map(np.zeros_like, grads), grads["up"].sharding)
    for _ in range(200):
        updates, state = jax.block_until_ready(tx.update(nothing, state))
    assert not flat(updates).any() and np.isfinite(flat(state)).all() and state.step == 200
    assert flat(tx.update(grads, state)[0]["up"]) @ flat(mean(grads)["up"]) > 200


@every_method
def test_a_lone_bias_beside_none_and_an_empty_leaf(method):
    mesh = mesh_of(2)
    shapes = {"bias": (100,), "empty": (0, 3)}
    tx = ja.compress_gradients(0.1, method, mesh=mesh)
    grads = gradients(mesh, shapes) | {"none": None}
    updates, _ = tx.update(grads, tx.init(zeros(shapes) | {"none": None}))
    assert updates["none"] is None and updates["empty"].shape == (0, 3)
    assert flat(updates) @ flat(mean(grads)) > 0


def test_biases_too_few_for_any_budget_go_whole_with_a_warning():
    mesh = mesh_of(2)
    shapes = {"bias": (5,)}
    tx = ja.compress_gradients(0.1, mesh=mesh)
    grads = gradients(mesh, shapes)
    with pytest.warns(UserWarning, match="sent whole"):
        updates, _ = tx.update(grads, tx.init(zeros(shapes)))
    assert error(flat(updates), flat(mean(grads))) < 1e-6


@every_method
@pytest.mark.filterwarnings("ignore:with neither mesh")
def test_under_multisteps_the_state_keeps_its_types(method):
    tx = optax.MultiSteps(optax.chain(ja.compress_gradients(0.1, method), optax.sgd(0.1)), 2)
    params = zeros(dtype=jnp.bfloat16)
    state = tx.init(params)
    updates, after = jax.eval_shape(tx.update, zeros(), state, params)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), after) == jax.tree.map(lambda x: (x.shape, x.dtype), state)
    assert updates["up"].dtype == jnp.float32


def test_multisteps_on_a_mesh_goes_after_compression():
    mesh = mesh_of(2)
    compress = ja.compress_gradients(0.1, mesh=mesh)
    grads = gradients(mesh)
    around = optax.MultiSteps(compress, 2)
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="MultiSteps after"):
        around.update(grads, around.init(zeros()))
    after = optax.chain(compress, optax.MultiSteps(optax.sgd(1.0), 2))
    assert jax.eval_shape(after.update, grads, after.init(zeros()))[0]["up"].shape == SHAPES["up"]


@every_method
@pytest.mark.slow
def test_it_works_inside_the_wrappers_of_optax(method):
    mesh = mesh_of(2)
    params = zeros()
    grads = gradients(mesh)
    labels = {"up": "a", "down": "b", "bias": "b", "gain": "b"}
    injected = optax.inject_hyperparams(ja.compress_gradients, static_args=("ratio", "mesh"))(0.1, method, mesh=mesh)
    tx = optax.partition({"a": injected, "b": ja.compress_gradients(1, mesh=mesh), "c": injected}, labels)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    assert error(updates["down"], mean(grads)["down"]) < 1e-6
    assert flat(updates["up"]) @ flat(mean(grads)["up"]) > 200 and error(updates["up"], mean(grads)["up"]) > 0.1


def test_an_inner_optimizer_is_a_chain_that_sits_out_a_bad_step():
    mesh = mesh_of(2)
    params = zeros()
    grads = gradients(mesh)
    adam = optax.adam(0.1)
    tx = ja.compress_gradients(0.1, mesh=mesh, inner=adam)
    chain = optax.chain(ja.compress_gradients(0.1, mesh=mesh), adam)
    updates, state = tx.update(grads, tx.init(params))
    assert error(flat(updates), flat(chain.update(grads, chain.init(params))[0])) < 1e-5
    updates, after = tx.update(jax.tree.map(lambda g: g / 0, grads), state)
    assert not flat(updates).any() and same_bits(after.inner, state.inner)


def test_inject_hyperparams_is_told_what_must_be_static():
    with pytest.raises(TypeError, match=r"ratio .* static_args"):
        optax.inject_hyperparams(ja.compress_gradients)(0.1).init(zeros())
    with pytest.raises(TypeError, match=r"mesh .* static_args"):
        optax.inject_hyperparams(ja.compress_gradients, static_args="ratio")(0.1, mesh=mesh_of(2)).init(zeros())


@every_method
def test_the_smallest_ratio_in_the_error_is_possible_and_a_smaller_one_is_not(method):
    def init(ratio):
        return jax.eval_shape(ja.compress_gradients(ratio, method, mesh=mesh_of(4), dense="bias").init, zeros())

    with pytest.raises(ValueError, match="smallest ratio possible") as raised:
        init(1e-6)
    least = float(re.search(r"possible is ([\d.e-]+)", str(raised.value))[1])
    init(least)
    with pytest.raises(ValueError, match="smallest ratio possible"):
        init(least * 0.98)


@every_method
def test_a_ratio_of_one_is_the_plain_mean(method):
    mesh = mesh_of(4)
    tx = ja.compress_gradients(1, method, mesh=mesh)
    grads = gradients(mesh)
    updates, state = tx.update(grads, tx.init(zeros()))
    assert error(flat(updates), flat(mean(grads))) < 1e-7 and not state.memory


def test_warmup_and_dense_rules_send_exact_means():
    mesh = mesh_of(4)
    tx = ja.compress_gradients(0.6, "topk", mesh=mesh, warmup_steps=2, dense="d*")
    grads = gradients(mesh)
    state = tx.init(zeros())
    exact = []
    for _ in range(3):
        updates, state = tx.update(grads, state)
        exact.append([error(updates[name], mean(grads)[name]) < 1e-6 for name in ("up", "down")])
    assert exact == [[True, True], [True, True], [False, True]]
    branches = ja.wire_bytes(tx.update, grads, state).branches
    assert branches["warmup"].sent == 6 * (SIZE + 1) and branches["compressed"].sent <= 0.6 * 6 * SIZE


@every_method
@pytest.mark.slow
def test_inside_a_shard_map_it_gives_what_it_gives_on_a_mesh(method):
    mesh = mesh_of(4)
    params = zeros()
    grads = gradients(mesh)
    outside = ja.compress_gradients(0.1, method, mesh=mesh, warmup_steps=1)
    tx = ja.compress_gradients(0.1, method, axis_name="data", warmup_steps=1)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=(jax.P(), jax.P("data")))
    def step(own):
        grads, state = jax.tree.map(lambda x: x[0], own)
        updates, state = tx.update(grads, state)
        return updates, jax.tree.map(lambda x: x[None], state)

    state = jax.tree.map(lambda x: jnp.stack([x] * 4), tx.init(params))
    expected_state = outside.init(params)
    state = jax.device_put(state, grads["up"].sharding)
    for _ in range(3):
        updates, state = step((grads, state))
        expected, expected_state = outside.update(grads, expected_state)
    assert error(flat(updates), flat(expected)) < 1e-5


def test_gradients_that_were_summed_are_refused():
    mesh = mesh_of(4)
    params = {"w": jnp.ones((4, 64, 64))}
    tx = ja.compress_gradients(0.1, mesh=mesh)
    with pytest.raises(ValueError, match="summed already"):
        tx.update(params, tx.init(params))

    tx = ja.compress_gradients(0.1, axis_name="data")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def step(params, x):
        return tx.update(jax.grad(lambda p: (p["w"].sum() * x).sum())(params), tx.init(params))[0]

    with pytest.raises(ValueError, match="does not vary over 'data'"):
        jax.eval_shape(step, params, jnp.ones(4))


def test_parameters_that_are_sharded_over_the_workers_draw_a_warning():
    w = jax.device_put(jnp.ones((64, 64)), jax.NamedSharding(mesh_of(2), jax.P("data")))
    with pytest.warns(UserWarning, match="w is sharded over the workers"):
        ja.compress_gradients(0.1, mesh=mesh_of(2)).init({"w": w})


def test_without_workers_it_warns_that_nothing_is_saved():
    with pytest.warns(UserWarning, match="nothing is saved"):
        ja.compress_gradients(0.1).init(zeros())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 0}, "ratio must lie"),
        ({"ratio": True}, "ratio must lie"),
        ({"method": "zip"}, "unknown method"),
        ({"warmup_steps": -1}, "warmup_steps must be"),
        ({"seed": 2**32}, "seed may be at most"),
        ({"warmup_steps": 2**31}, "warmup_steps may be at most"),
        ({"error_feedback": 2}, "error_feedback must lie"),
        ({"axis_name": "batch"}, "none is 'batch'"),
        ({"dense": "biass"}, "nearest paths"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ja.compress_gradients(**{"ratio": 0.1, "mesh": mesh_of(2)} | options).init(zeros())


def test_an_optimizer_that_was_not_called_is_named():
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        ja.compress_gradients(0.1, mesh=mesh_of(2), inner=optax.adamw)
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        ja.local_steps(optax.adamw, 2, mesh=mesh_of(2))
    with pytest.raises(TypeError, match="outer must be an optax transformation"):
        ja.local_steps(optax.adamw(0.1), 2, mesh=mesh_of(2), outer=optax.sgd)


def test_a_leaf_of_integers_is_named():
    with pytest.raises(TypeError, match="steps is int32"):
        ja.compress_gradients(0.1, mesh=mesh_of(2)).init(zeros() | {"steps": jnp.int32(0)})
