import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import error, normal
from tests.training.setups import (
    METHODS,
    agree_on_all_devices,
    assert_close,
    flat,
    gradients,
    mean,
    mesh_of,
    regression,
    regression_batch,
    regression_params,
    same_bits,
    zeros,
)


def test_it_is_diloco_after_a_plain_warmup():
    mesh = mesh_of(2)
    inner = optax.adamw(1e-2, weight_decay=0.1)
    outer = optax.sgd(0.5, 0.9, nesterov=True)
    tx = ja.local_steps(inner, 3, mesh=mesh, outer=outer, warmup_steps=2)

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(
            ja.worker_value_and_grad(regression, mesh)(params, batch, opt_state=state)[1], state, params
        )
        return optax.apply_updates(params, updates), state

    params = jax.device_put(regression_params(), jax.NamedSharding(mesh, jax.P()))
    state = tx.init(params)
    for number in range(8):
        params, state = step(params, state, regression_batch(number))

    @jax.jit
    def alone(params, state, batch):
        updates, state = inner.update(jax.grad(regression)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    expected = regression_params()
    inner_state = inner.init(expected)
    outer_state = outer.init(expected)
    for number in range(2):
        expected, inner_state = alone(expected, inner_state, regression_batch(number))
    states = [inner_state] * 2
    for start in (2, 5):
        copies = [expected] * 2
        for number, worker in np.ndindex(3, 2):
            batch = [np.split(x, 2)[worker] for x in regression_batch(start + number)]
            copies[worker], states[worker] = alone(copies[worker], states[worker], batch)
        updates, outer_state = outer.update(
            jax.tree.map(lambda p, a, b: p - (a + b) / 2, expected, *copies), outer_state
        )
        expected = optax.apply_updates(expected, updates)
    assert error(flat(params) - flat(regression_params()), flat(expected) - flat(regression_params())) < 1e-4
    assert list(ja.wire_bytes(step, params, state, regression_batch(0)).branches) == ["warmup", "local", "exchange"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_period_keeps_the_budget_loses_nothing_and_waits_for_a_bad_step(method):
    mesh = mesh_of(4)
    params = zeros(dtype=jnp.bfloat16)
    tx = ja.local_steps(optax.sgd(1.0), 4, 0.01, method, mesh=mesh, outer=optax.sgd(1.0))
    grads = gradients(mesh)
    state = tx.init(params)
    branches = ja.wire_bytes(tx.update, grads, state, params).branches
    assert (3 * branches["local"].sent + branches["exchange"].sent) / 4 <= 0.01 * 6 * flat(params).size
    for _ in range(3):
        updates, state = tx.update(grads, state, params)
        assert not flat(updates).any()

    bad = jax.device_put(grads | {"bias": grads["bias"].at[3, 0].set(jnp.nan)}, grads["up"].sharding)
    updates, after = tx.update(bad, state, params)
    assert not flat(updates).any() and after.skipped == 1 and same_bits(after._replace(skipped=state.skipped), state)

    updates, state = tx.update(grads, after, params)
    assert flat(updates).any() and agree_on_all_devices(updates)
    assert error(flat(updates) + flat(mean(state.drift)), -4 * flat(mean(grads))) < 1e-5


def test_inside_a_shard_map_it_gives_what_it_gives_on_a_mesh():
    mesh = mesh_of(4)
    params = zeros()
    tx, outside = (
        ja.local_steps(optax.adam(0.1), 2, 0.05, warmup_steps=1, **o) for o in ({"axis_name": "data"}, {"mesh": mesh})
    )

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def run(params, grads):
        grads = jax.tree.map(lambda x: x[0], grads)
        return jax.lax.scan(lambda state, _: tx.update(grads, state, params)[::-1], tx.init(params), length=3)[1]

    state = outside.init(params)
    for _ in range(3):
        expected, state = outside.update(gradients(mesh), state, params)
    assert error(run(params, gradients(mesh))["up"][2], expected["up"]) < 1e-5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_nnx_model_with_sharding_annotations(kind):
    mesh = mesh_of(2, 2, kind=kind)
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        model = nnx.Linear(32, 64, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, ja.local_steps(optax.adam(0.03), 2, 0.1, mesh=mesh), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            fn = ja.worker_value_and_grad(lambda model, x: jnp.mean(model(x) ** 2), mesh)
            loss, grads = fn(model, x, opt_state=optimizer)
            optimizer.update(model, grads)
            return loss

        losses = [float(step(model, optimizer, normal(64, 32))) for _ in range(6)]
    assert losses[-1] < 0.6 * losses[0]
    assert optimizer.opt_state.drift["kernel"][...].addressable_data(0).size <= 32 * 64


def test_a_drift_for_other_parameters_is_refused():
    mesh = mesh_of(2)
    state = ja.local_steps(optax.sgd(1.0), 2, mesh=mesh).init(zeros())
    with pytest.raises(ValueError, match="drift for gain"):
        ja.worker_value_and_grad(regression, mesh)(regression_params(), regression_batch(0), opt_state=state)


@pytest.mark.parametrize("wrap", ["eager", "jit", "injected"])
def test_gradients_that_were_taken_without_the_drift_are_refused(wrap):
    mesh = mesh_of(2)
    params = regression_params()
    batch = regression_batch(0)
    tx = ja.local_steps(optax.sgd(0.1), 2, mesh=mesh)
    if wrap == "injected":
        tx = optax.inject_hyperparams(lambda rate: ja.local_steps(optax.sgd(rate), 2, mesh=mesh))(0.1)
    fn = ja.worker_value_and_grad(regression, mesh)

    def step(state, given):
        return tx.update(fn(params, batch, opt_state=state if given else None)[1], state, params)

    step = step if wrap == "eager" else jax.jit(step, static_argnums=1)
    with pytest.raises(ValueError, match="opt_state=state"):
        step(tx.init(params), False)
    _, state = step(tx.init(params), True)
    fn(params, batch)  # as for a validation loss
    assert flat(step(state, True)[0]).any()


def test_without_workers_it_is_refused():
    with pytest.raises(ValueError, match="needs mesh="):
        ja.local_steps(optax.sgd(0.1), 2)


def test_the_loss_is_that_of_each_example_at_its_workers_parameters():
    mesh = mesh_of(2)
    w = normal(3)
    x = normal(4, 3, seed=1)
    mask = np.array([1, 1, 1, 0], np.float32)
    drift = normal(2, 3, seed=2)
    state = ja.local_steps(optax.sgd(0.1), 2, mesh=mesh).init({"w": w})._replace(drift={"w": drift})

    def loss_fn(p, x, mask):
        return (jnp.square(x @ p["w"]) * mask).sum() / mask.sum() + jnp.square(p["w"]).sum()

    def spelled_out(own):
        outputs = (x * jnp.repeat(own, 2, axis=0)).sum(axis=1)
        return (jnp.square(outputs) * mask).sum() / mask.sum() + jnp.square(own).sum() / 2

    loss, grads = jax.value_and_grad(spelled_out)(w[None] + drift)
    assert_close(ja.worker_value_and_grad(loss_fn, mesh)({"w": w}, x, mask, opt_state=state), (loss, {"w": 2 * grads}))


def test_a_parameter_that_scales_a_sum_goes_with_its_workers_examples():
    mesh = mesh_of(4)
    x = normal(8)
    drift = normal(4, seed=1)
    params = {"scale": jnp.float32(2)}
    state = ja.local_steps(optax.sgd(1.0), 2, mesh=mesh).init(params)._replace(drift={"scale": drift})
    loss, _ = ja.worker_value_and_grad(lambda p, x: p["scale"] * x.sum(), mesh)(params, x, opt_state=state)
    np.testing.assert_allclose(loss, (2 + drift) @ x.reshape(4, 2).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_ending_a_period_early_keeps_what_was_learned(kind):
    mesh = mesh_of(4, kind=kind)
    params = jax.device_put(zeros(), jax.NamedSharding(mesh, jax.P()))
    grads = gradients(mesh)
    tx = optax.chain(ja.local_steps(optax.sgd(1.0), 4, mesh=mesh, outer=optax.sgd(1.0)))
    state = tx.init(params)
    for _ in range(3):
        _, state = tx.update(grads, state, params)
    ended, after = ja.end_period(params, state)
    assert error(flat(ended), -3 * flat(mean(grads))) < 1e-6 and agree_on_all_devices(ended)
    assert after[0].drift["up"].sharding.is_equivalent_to(state[0].drift["up"].sharding, 3)
    assert error(flat(tx.update(grads, after, ended)[0]), -flat(mean(grads))) < 1e-6


def test_ending_a_period_changes_nnx_objects_in_place():
    mesh = mesh_of(2)
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    x = normal(4, 3)
    optimizer = nnx.Optimizer(model, ja.local_steps(optax.sgd(1.0), 4, mesh=mesh), wrt=nnx.Param)
    before = np.asarray(model.kernel[...])
    optimizer.update(model, ja.worker_value_and_grad(lambda m, x: m(x).sum(), mesh)(model, x, opt_state=optimizer)[1])
    for _ in range(2):
        assert ja.end_period(model, optimizer) == (model, optimizer)
        assert error(model.kernel[...], before - x.sum(axis=0)[:, None]) < 1e-6


def test_ending_a_period_leaves_other_states_alone_and_refuses_other_parameters():
    params = zeros()
    mesh = mesh_of(2)
    assert ja.end_period(params, ja.compress_gradients(0.1, mesh=mesh).init(params))[0] is params
    with pytest.raises(ValueError, match="no array of that path"):
        ja.end_period(regression_params(), ja.local_steps(optax.sgd(1.0), 2, mesh=mesh).init(params))


@pytest.mark.parametrize(
    ("inner", "is_scaled"),
    [
        (optax.adamw(0.1), True),
        (optax.lion(0.1), True),
        (optax.contrib.muon(0.1), True),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)), False),
    ],
    ids=["adamw", "lion", "muon", "sgd"],
)
def test_catching_up_scales_the_steps_of_optimizers_that_normalize(inner, is_scaled):
    mesh = mesh_of(4)
    params = {"w": jnp.zeros((8, 8))}
    grads = gradients(mesh, {"w": (8, 8)})
    tx = ja.local_steps(inner, 4, mesh=mesh, catch_up=True)
    plain = jax.jit(jax.vmap(lambda g: inner.update(g, inner.init(params), params)[0]))(grads)
    # The outer optimizer's own gain is 1.25.
    for step, gain in ((0, 0.875), (1000, 2.1)):
        state = tx.init(params)
        _, state = tx.update(grads, state._replace(step=state.step + step), params)
        assert error(state.drift["w"], plain["w"] * (gain / 1.25 if is_scaled else 1)) < 1e-4


def test_catching_up_is_refused_with_another_outer_optimizer():
    with pytest.raises(ValueError, match="cannot be given with outer="):
        ja.local_steps(optax.adam(0.1), 4, mesh=mesh_of(2), outer=optax.sgd(1.0), catch_up=True)
