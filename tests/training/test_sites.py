"""Compression on a mesh with a slow axis of workers and a fast one inside each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import error, normal
from tests.training.setups import METHODS, assert_close, flat, gradients, mean, mesh_of, zeros

SHAPES = {"up": (48, 96), "down": (3, 32, 40), "table": (20, 64), "bias": (96,), "gain": ()}
SPECS = {"up": (None, "model"), "down": (None, "model"), "table": (), "bias": ("model",), "gain": ()}
SHARD_BYTES = 4 * (48 * 48 + 3 * 16 * 40 + 20 * 64 + 48 + 1)

keeps_explicit_axes = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="this JAX gathers explicit axes around a partly manual shard_map"
)
both_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=keeps_explicit_axes)], ids=["auto", "explicit"]
)


def placed(tree, mesh, *lead, specs=SPECS):
    return {k: jax.device_put(np.asarray(x), jax.NamedSharding(mesh, jax.P(*lead, *specs[k]))) for k, x in tree.items()}


def copies_agree(tree):
    return all(np.array_equal(s.data, np.asarray(x)[s.index]) for x in tree.values() for s in x.addressable_shards)


@both_kinds
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_each_device_keeps_the_budget_of_its_shards_and_nothing_is_lost(method, kind):
    mesh = mesh_of(2, 2, kind=kind)
    tx = ja.compress_gradients(0.1, method, mesh=mesh, error_feedback=1)
    params = placed(zeros(SHAPES), mesh)
    state = tx.init(params)
    grads = placed(gradients(mesh, SHAPES), mesh, "data")
    update = jax.jit(tx.update)

    sent = ja.wire_bytes(update, grads, state).axes
    assert 0.5 * 0.1 * SHARD_BYTES < sent["data"] <= 0.1 * SHARD_BYTES
    # PowerSGD's factors move inside a site. For the others, that is only whether the step is finite.
    assert sent["model"] <= (0.3 * SHARD_BYTES if method == "powersgd" else 32)

    updates, after = update(grads, state)
    assert copies_agree(updates) and copies_agree(after.memory)
    assert all(updates[k].sharding.is_equivalent_to(x.sharding, x.ndim) for k, x in params.items())
    assert all(after.memory[k].sharding.is_equivalent_to(x.sharding, x.ndim) for k, x in state.memory.items())
    assert error(flat(updates) + flat(mean(after.memory)), flat(mean(grads))) < 1e-5
    assert error(flat(updates), flat(mean(grads))) < 0.99


@pytest.mark.parametrize(("ratio", "spec"), [(0.1, (None, "model")), (0.1, ("model",)), (0.7, (None, "model"))])
def test_powersgd_gives_a_sharded_matrix_the_result_and_the_state_of_the_whole(ratio, spec):
    mesh = mesh_of(2, 2)
    plain = mesh_of(2)
    shapes = {"w": (256, 64), "b": (400,)}
    specs = {"w": spec, "b": ("model",)}
    tx, reference = (ja.compress_gradients(ratio, mesh=m) for m in (mesh, plain))
    grads = placed(gradients(plain, shapes), mesh, "data", specs=specs)
    got = tx.update(grads, tx.init(placed(zeros(shapes), mesh, specs=specs)))
    expected = reference.update(gradients(plain, shapes), reference.init(zeros(shapes)))
    assert error(flat(got), flat(expected)) < 1e-4


def test_powersgd_finds_a_low_rank_matrix_whose_bands_do_not_divide_its_shards():
    mesh = mesh_of(1, 4)
    specs = {"w": ("model",)}
    w = normal(260, 12) @ normal(12, 96, seed=1)
    tx = ja.compress_gradients(0.7, mesh=mesh)
    state = tx.init(placed({"w": w}, mesh, specs=specs))
    bands = len(state.shared[0])
    assert 260 // 4 % bands
    assert error(tx.update(placed({"w": w[None]}, mesh, "data", specs=specs), state)[0]["w"], w) < 1e-4


def test_shardings_that_init_never_saw_cost_nothing_on_the_slow_axis():
    mesh = mesh_of(2, 2)
    specs = {"unseen": ("model",)}
    tx = ja.compress_gradients(0.1, "topk", mesh=mesh)
    state = jax.jit(tx.init)(placed({"unseen": np.zeros((40, 96), np.float32)}, mesh, specs=specs))
    grads = placed(gradients(mesh, {"unseen": (40, 96)}), mesh, "data", specs=specs)
    assert ja.wire_bytes(tx.update, grads, state).axes["data"] <= 0.1 * 4 * 20 * 96
    assert flat(tx.update(grads, state)[0]) @ flat(mean(grads)) > 0


@both_kinds
def test_local_steps_exchange_shard_by_shard(kind):
    mesh = mesh_of(2, 2, kind=kind)
    tx = ja.local_steps(optax.sgd(1.0), 2, 0.05, mesh=mesh, outer=optax.sgd(1.0))
    params = placed(zeros(SHAPES), mesh)
    grads = placed(gradients(mesh, SHAPES), mesh, "data")
    state = tx.init(params)
    update = jax.jit(tx.update)
    exchange = ja.wire_bytes(update, grads, state, params).branches["exchange"]
    assert exchange.axes["data"] <= 0.1 * SHARD_BYTES and exchange.axes["model"] <= 32
    for _ in range(2):
        updates, state = update(grads, state, params)
    assert copies_agree(updates) and flat(updates).any()
    assert error(flat(updates) + flat(mean(state.drift)), -2 * flat(mean(grads))) < 1e-5


@both_kinds
@pytest.mark.parametrize("axes", [("data", "model"), ("model", "data")])
def test_a_batch_that_is_sharded_inside_a_worker_stays_so(kind, axes):
    mesh = mesh_of(2, 2, kind=kind)

    def loss_fn(w, x, key):
        whole = jax.reshard(w, jax.P()) if kind == AxisType.Explicit else w
        y = jnp.tanh(x @ whole) * jax.random.bernoulli(key, 0.9, x.shape)
        return jnp.mean(y**2 * jnp.linspace(1, 2, len(x))[:, None])

    w = jax.device_put(normal(64, 64) / 8, jax.NamedSharding(mesh, jax.P("model")))
    x = jax.device_put(normal(1024, 64, seed=1), jax.NamedSharding(mesh, jax.P(axes)))
    with jax.set_mesh(mesh):
        args = w, x, jax.random.key(0)
        functions = jax.value_and_grad(loss_fn), ja.worker_value_and_grad(loss_fn, mesh)
        plain, ours = (jax.jit(fn).lower(*args).compile() for fn in functions)
        value, grads = ours(*args)
        assert_close((value, mean(grads)), plain(*args))
    assert ours.cost_analysis()["flops"] < 1.25 * plain.cost_analysis()["flops"]


def test_explicit_axes_beside_automatic_ones_draw_a_warning():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto, AxisType.Explicit))
    with pytest.warns(UserWarning, match="up is sharded over an explicit axis"):
        jax.eval_shape(ja.compress_gradients(0.1, mesh=mesh).init, placed(zeros({"up": (48, 96)}), mesh))


def test_a_built_step_keeps_shardings_and_donates_an_array_that_it_gets_twice():
    mesh = mesh_of(2, 2)
    params = placed({"up": normal(8, 16), "table": normal(16)}, mesh)
    params["twin"] = params["table"]
    x = normal(4, 8)
    graph = ja.trace_graph(lambda p, x: jnp.mean((x @ p["up"] * p["twin"][None] + p["table"][None]) ** 2), params, x)
    init, step = ja.build_train_step(ja.stages.training(0.5, local_steps=2)(graph), optax.sgd(0.1), mesh, donate=True)
    state = init(params)
    before = [x.sharding for x in jax.tree.leaves((params, state))]
    assert [x.sharding for x in jax.tree.leaves(step(params, state, x)[:2])] == before

    # A state that was restored as replicated goes back to its workers.
    params = placed({"up": normal(8, 16), "table": normal(16), "twin": normal(16)}, mesh, specs=SPECS | {"twin": ()})
    restored = jax.device_put(init(params), jax.NamedSharding(mesh, jax.P()))
    assert step.lower(params, restored, x).compile().output_shardings[1].drift["up"].spec[0] == "data"
