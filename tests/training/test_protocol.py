"""What optax expects of any transformation."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import error, normal
from tests.training.setups import flat, gradients, mean, mesh_of, regression, regression_batch, regression_params, zeros

SHAPES = {"w": (16, 24), "b": (4,)}
WRAPPERS = {
    "compress": lambda inner, mesh: ja.compress_gradients(0.5, mesh=mesh, inner=inner),
    "chain": lambda inner, mesh: optax.chain(ja.compress_gradients(0.5, mesh=mesh), inner),
    "local": lambda inner, mesh: ja.local_steps(inner, 1, 0.5, "powersgd", mesh=mesh, outer=optax.sgd(1.0)),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture
def mesh():
    return mesh_of(2, kind=AxisType.Explicit)


@pytest.fixture
def params(mesh):
    return jax.device_put(zeros(SHAPES), jax.NamedSharding(mesh, jax.P()))


@pytest.fixture
def grads(mesh):
    """The same on each worker, and of rank 1, so that compression loses nothing."""
    one = {"w": normal(16, 1) @ normal(1, 24, seed=1), "b": normal(4)}
    return jax.device_put(jax.tree.map(lambda x: np.stack([x, x]), one), jax.NamedSharding(mesh, jax.P("data")))


class Contract(chex.TestCase):
    __test__ = True

    @chex.variants(with_jit=True, without_jit=True, without_device=True)
    def test_update_takes_names_and_keeps_the_types(self):
        mesh = mesh_of(2)
        params = zeros(SHAPES, jnp.bfloat16) | {"pole": jnp.zeros(3, jnp.complex64)}
        grads = {name: jnp.ones((2, *x.shape), x.dtype) for name, x in params.items()}
        for wrap in WRAPPERS.values():
            tx = wrap(optax.sgd(0.5, momentum=0.9), mesh)
            state = tx.init(params)
            updates, after = self.variant(tx.update)(updates=grads, state=state, params=params)
            chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
            chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
            chex.assert_trees_all_close(updates, optax.tree.full_like(params, -0.5), rtol=2**-7)


@every_wrapper
def test_a_loop_traces_once(wrap, mesh, params, grads):
    tx = wrap(optax.sgd(0.1), mesh)
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(tx.update, n=1))
    state = tx.init(params)
    for _ in range(3):
        updates, state = update(grads, state, params)
    chex.assert_tree_all_finite((updates, state))


@every_wrapper
def test_extra_arguments_of_any_kind_reach_the_inner_optimizer(wrap, mesh, params, grads):
    def update(updates, state, params, *, mode, halve, factor_fn, value, **_):
        factor = {"up": 3, "down": 5}[mode] * factor_fn() * value * (0.5 if halve else 1)
        return optax.tree.scale(factor, updates), state

    tx = wrap(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), mesh)
    setting = {}
    extra = {"halve": True, "factor_fn": lambda: setting["factor"], "value": jnp.float32(2), "unused": {1, 2}}
    for mode, setting["factor"], expected in (("up", 1, 3), ("up", 2, 6), ("down", 2, 10)):
        updates, _ = tx.update(grads, tx.init(params), params, mode=mode, **extra)
        assert error(flat(updates), expected * flat(mean(grads))) < 1e-5


@every_wrapper
@pytest.mark.parametrize("side", ["outside", "inside"])
def test_a_hyperparameter_is_injected_and_set(wrap, side, mesh, params, grads):
    if side == "inside":
        tx = wrap(optax.inject_hyperparams(optax.sgd)(learning_rate=1.0), mesh)
    else:
        tx = optax.inject_hyperparams(lambda learning_rate: wrap(optax.sgd(learning_rate), mesh))(1.0)
    state = optax.tree.set(tx.init(params), learning_rate=0.25)
    updates, state = jax.jit(tx.update)(grads, state, params)
    assert error(flat(updates), -0.25 * flat(mean(grads))) < 1e-5
    assert np.all(optax.tree.get(state, "learning_rate") == 0.25)


def test_a_whole_optimizer_reads_injected_values_on_a_worker(mesh, params, grads):
    def make(rate):
        return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(rate), optax.adamw(rate)), 1)

    schedule = optax.linear_schedule(0.1, 0, 4)
    tx = optax.inject_hyperparams(lambda rate: WRAPPERS["local"](make(rate), mesh))(schedule)
    plain = optax.inject_hyperparams(make)(schedule)
    state = tx.init(params)
    plain_state = plain.init(params)
    for _ in range(2):
        updates, state = tx.update(grads, state, params)
        expected, plain_state = plain.update(jax.tree.map(np.float32, mean(grads)), plain_state, params)
    assert error(flat(updates), flat(expected)) < 1e-4


@every_wrapper
def test_map_params_finds_the_inner_optimizers_copies(wrap, mesh):
    params = {"layer": zeros(SHAPES)}
    tx = wrap(optax.adam(0.1), mesh)
    state = tx.init(params)
    mapped = optax.tree.map_params(tx, lambda x, step: x + step, state, {"layer": {"w": 1, "b": 2}})
    chex.assert_trees_all_equal_structs(mapped, state)
    assert np.all(optax.tree.get(mapped, "nu")["layer"]["b"] == 2)
    assert flat(mapped).sum() - flat(state).sum() == pytest.approx(flat(optax.tree.get(mapped, "mu")).sum() * 2)


@every_wrapper
def test_the_arithmetic_of_optax_tree_gives_states_that_go_on(wrap, mesh, params, grads):
    tx = wrap(optax.adam(0.1), mesh)
    _, state = tx.update(grads, tx.init(params), params)
    same = optax.tree.where(True, optax.tree.add(state, optax.tree.zeros_like(state)), optax.tree.ones_like(state))
    chex.assert_trees_all_equal(
        tx.update(grads, optax.tree.cast_like(same, state), params), tx.update(grads, state, params)
    )
    assert optax.tree.size(state) == flat(state).size and optax.tree.get(state, "step") == 1


def test_complex_leaves_count_twice_and_go_whole(mesh):
    params = {"w": jnp.zeros((64, 64)), "poles": jnp.zeros((8, 8), jnp.complex64)}
    grads = {"w": normal(2, 64, 64), "poles": normal(2, 8, 8) + 1j * normal(2, 8, 8, seed=1)}
    tx = ja.compress_gradients(0.1, "topk", mesh=mesh)
    state = tx.init(params)
    np.testing.assert_allclose(tx.update(grads, state)[0]["poles"], grads["poles"].mean(axis=0), rtol=1e-6)
    assert ja.wire_bytes(tx.update, grads, state).sent <= 0.1 * 4 * (64 * 64 + 128)
    with pytest.raises(ValueError, match="complex ones go whole"):
        ja.compress_gradients(0.02, "topk", mesh=mesh).init(params)


@dataclasses.dataclass(frozen=True)
class TakeTurns(ja.Compressor):
    """Sends the next `kept` values in each round, and keeps its place in the state."""

    kept: int

    @classmethod
    def fit(cls, shapes, words, workers):
        return cls(words) if words > 0 else None

    def init(self, key):
        return (jnp.int32(0),)

    def mean(self, values, state, round):
        x, unravel = ravel_pytree(values)
        places = (state[0] + jnp.arange(self.kept)) % x.size
        mean = jnp.zeros_like(x).at[places].set(round.workers.mean(x[places]))
        return unravel(mean), unravel(x.at[places].set(0)), (state[0] + self.kept,)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_compressor_of_ones_own(kind):
    mesh = mesh_of(2, 2, kind=kind)
    params = jax.device_put({"w": np.zeros((20, 20), np.float32)}, jax.NamedSharding(mesh, jax.P("model")))
    grads = jax.device_put({"w": normal(2, 20, 20)}, jax.NamedSharding(mesh, jax.P("data", "model")))
    tx = ja.compress_gradients(101 / 400, TakeTurns, mesh=mesh)
    state = tx.init(params)
    for number in range(2):
        updates, state = tx.update(grads, state)
        expected = np.where(np.arange(400) // 100 == number, (number + 1) * flat(mean(grads)), 0)
        assert error(flat(updates), expected) < 1e-6


def test_a_compressor_of_ones_own_is_a_setting():
    params = regression_params()
    batch = regression_batch(0)
    traced = ja.trace_graph(regression, params, batch)
    graph = ja.training_pipeline(0.1, method=TakeTurns)(traced)
    assert "TakeTurns" in graph.to_json() and graph.fingerprint != ja.training_pipeline(0.1)(traced).fingerprint
    init, step = ja.build_train_step(graph, optax.sgd(0.1), mesh_of(2))
    assert step(params, init(params), batch)[1].shared[0] > 0
    with pytest.raises(ValueError, match="subclass of Compressor"):
        ja.compress_gradients(0.1, TakeTurns(3))


@pytest.mark.parametrize(("saved", "now", "kind"), [(4, 2, "Auto"), (2, 3, "Explicit"), (4, 1, "Explicit")])
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.slow
def test_a_saved_state_moves_to_another_number_of_workers(local, saved, now, kind, tmp_path):
    def make(mesh):
        if local:
            return ja.local_steps(optax.sgd(1.0, momentum=0.5), 2, mesh=mesh, outer=optax.sgd(1.0))
        return ja.compress_gradients(0.2, mesh=mesh)

    old, new = (mesh_of(count, kind=getattr(AxisType, kind)) for count in (saved, now))
    params = jax.device_get(zeros(SHAPES))
    first = gradients(old, SHAPES)
    second = gradients(new, SHAPES, seed=1)
    delivered, state = make(old).update(first, make(old).init(params), params)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        like = make(new).init(params)
        as_saved = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like)
        restored = checkpointer.restore(tmp_path / "state", like, restore_args=as_saved)

    updates, after = jax.jit(make(new).update)(second, restored, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, like)
    if local:
        assert error(flat(updates), -1.5 * flat(mean(first)) - flat(mean(second))) < 1e-5
    else:
        everything = flat(delivered) + flat(updates) + flat(mean(after.memory))
        assert error(everything, flat(mean(first)) + flat(mean(second))) < 1e-5
    # A state that is still on the old mesh moves too, in a call that is not jitted.
    assert error(flat(make(new).update(second, state, params)[0]), flat(updates)) < 1e-5


def test_a_state_without_memory_moves_from_a_mesh_with_other_workers():
    old, new = (ja.compress_gradients(1, mesh=mesh_of(count)) for count in (4, 2))
    params = jax.device_get(zeros(SHAPES))
    grads = gradients(mesh_of(2), SHAPES)
    assert error(flat(new.update(grads, old.init(params))[0]), flat(mean(grads))) < 1e-6


def test_a_hyperparameter_is_set_in_a_state_of_other_workers():
    old, new = (ja.local_steps(optax.inject_hyperparams(optax.sgd)(1.0), 1, mesh=mesh_of(count)) for count in (4, 2))
    params = jax.device_get(zeros(SHAPES))
    grads = gradients(mesh_of(2), SHAPES)
    state = optax.tree.set(jax.device_get(old.init(params)), learning_rate=0.5)
    assert error(flat(new.update(grads, state, params)[0]), -0.5 * flat(mean(grads))) < 1e-6


def test_the_memory_of_a_leaf_that_now_goes_whole_is_sent(mesh, params, grads):
    tx = ja.compress_gradients(0.5, mesh=mesh, dense="b")
    state = tx.init(params)
    updates, after = tx.update(grads, state._replace(memory=grads))
    assert error(updates["b"], 2 * mean(grads)["b"]) < 1e-6 and not flat(after.memory["b"]).any()


def test_a_built_step_takes_the_drifts_of_other_workers_at_their_mean():
    params = regression_params()
    batch = regression_batch(0)
    graph = ja.stages.training(0.25, local_steps=4)(ja.trace_graph(regression, params, batch))
    build = functools.partial(ja.build_train_step, graph, optax.adam(0.01))
    init, step = build(mesh_of(4))
    params, state, _ = jax.device_get(step(params, init(params), batch))
    _, after, loss = build(mesh_of(2))[1](params, state, batch)
    assert error(loss, regression(ja.end_period(params, state)[0], batch)) < 1e-5
    assert optax.tree.get(after, "count").tolist() == [2, 2]
