import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxaccel as ja
from jaxaccel.pipeline.train import DETERMINISTIC
from tests.models import Stateful
from tests.oracles import error, normal
from tests.training.setups import (
    METHODS,
    agree_on_all_devices,
    flat,
    mesh_of,
    regression,
    regression_batch,
    regression_params,
    same_bits,
)

ADAM = optax.adam(1e-2)


def built(stage, inner=ADAM, workers=4, **options):
    mesh = mesh_of(workers)
    params = jax.device_put(regression_params(), jax.NamedSharding(mesh, jax.P()))
    graph = stage(ja.trace_graph(regression, params, regression_batch(0)))
    init, step = ja.build_train_step(graph, inner, mesh, **options)
    return params, init(params), step


def run(params, state, step, numbers):
    for number in numbers:
        params, state, loss = jax.block_until_ready(step(params, state, regression_batch(number)))
    return params, state, loss


def test_a_ratio_of_one_is_plain_data_parallelism():
    expected = regression_params()
    state = ADAM.init(regression_params())
    for number in range(3):
        updates, state = ADAM.update(jax.jit(jax.grad(regression))(expected, regression_batch(number)), state)
        expected = optax.apply_updates(expected, updates)
    assert error(flat(run(*built(ja.training_pipeline(1)), range(3))[0]), flat(expected)) < 1e-6


@pytest.mark.parametrize(
    "stage",
    [
        *(
            pytest.param(ja.stages.training(0.1, method=method), id=method, marks=pytest.mark.slow)
            for method in METHODS
        ),
        pytest.param(ja.training_pipeline(0.01, warmup_steps=2, mixed_precision="float16"), id="preset"),
    ],
)
def test_it_learns_skips_bad_steps_and_resumes_to_the_bit(stage, tmp_path):
    params, state, step = built(stage)
    halfway = run(params, state, step, range(11))[:2]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (params, state))
    finished = run(*halfway, step, range(11, 130))
    assert same_bits(run(*restored, step, range(11, 130)), finished) and agree_on_all_devices(finished[0])
    assert finished[2] < 0.15 * regression(params, regression_batch(0))

    x, y = regression_batch(0)
    y[9, 0] = np.inf
    after = step(*halfway, (x, y))[:2]
    changed = [not same_bits(a, b) for a, b in zip(jax.tree.leaves(after), jax.tree.leaves(halfway), strict=True)]
    assert sum(changed) == 1 and optax.tree.get(after[1], "skipped") == 1


@pytest.mark.slow
def test_every_setting_changes_the_result_and_the_same_ones_repeat_it():
    def result(ratio=0.5, **settings):
        stage = ja.stages.training(ratio, **{"method": "vsa", "deterministic": "seed" not in settings} | settings)
        return flat(run(*built(stage, optax.sgd(0.1), 2), range(2))[0]).tobytes()

    changes = [{"ratio": 0.2}, {"seed": 1}, {"seed": None}, {"seed": None}, {"mixed_precision": "bfloat16"}]
    changes += [{"warmup_steps": 1}, {"local_steps": 2}, {"dense": "down"}, {}]
    results = [result(**change) for change in changes]
    assert len(set(results)) == len(results) and result() == results[-1]


def test_xla_knows_the_option_that_makes_a_gpu_deterministic():
    assert jax.jit(jnp.negative, compiler_options=DETERMINISTIC)(1) == -1


def test_a_module_comes_back_with_its_state_and_a_bad_step_leaves_its_statistics():
    model = Stateful(nnx.Rngs(0))
    x = normal(16, 128)

    def loss_fn(model, x, power):
        y = model(x)
        return jnp.mean(jax.lax.integer_pow(y, power)), y

    graph = ja.stages.training(0.1)(ja.trace_graph(loss_fn, model, x, 2, static_argnums=2))
    init, step = ja.build_train_step(graph, ADAM, mesh_of(4), has_aux=True)
    new, state, (_, y) = step(model, init(model), x, 2)
    assert y.shape == (16, 128) and new.second.kernel is new.first.kernel and not model.norm.mean[...].any()
    assert error(new.norm.mean[...], 0.5 * (x @ model.first.kernel[...]).mean(axis=0)) < 1e-5
    assert error(new.first.kernel[...], model.first.kernel[...]) > 0.01
    last = step(new, state, x * np.nan, 2)[0]
    assert same_bits(last.norm, new.norm) and last.dropout.rngs.count[...] == 2


def test_rngs_among_the_arguments_advance_and_the_step_compiles_once():
    def loss_fn(params, batch, rngs):
        return regression(params, (nnx.Dropout(0.5)(batch[0], rngs=rngs), batch[1]))

    params = regression_params()
    batch = regression_batch(0)
    mesh = mesh_of(2)
    rngs = jax.device_put(nnx.Rngs(0), jax.NamedSharding(mesh, jax.P()))
    graph = ja.stages.training(1)(ja.trace_graph(loss_fn, params, batch, rngs))
    init, step = ja.build_train_step(graph, optax.sgd(0.0), mesh)
    params, state, first = step(params, init(params), batch, rngs)
    with jax.no_tracing():
        assert np.asarray(step(params, state, batch, rngs)[2]) != np.asarray(first)


def test_mistakes_are_named():
    graph = ja.trace_graph(regression, regression_params(), regression_batch(0))
    with pytest.raises(ValueError, match="no settings for training"):
        ja.build_train_step(graph, ADAM, mesh_of(2))
    with pytest.raises(ValueError, match="'biases' matches no parameter"):
        ja.training_pipeline(0.1, dense="biases")(graph)
    with pytest.raises(ValueError, match="do not fit the graph"):
        ja.build_train_step(ja.training_pipeline(0.1)(graph), ADAM, mesh_of(2))[0]({"up": jnp.ones(3)})


@pytest.mark.parametrize("local_steps", [None, 2])
def test_a_donating_step_reuses_its_buffers_and_gives_the_same_bits(local_steps):
    inner = optax.contrib.schedule_free_sgd(0.1)  # Its state starts with the very arrays of the parameters.
    stage = ja.stages.training(0.2, local_steps=local_steps)
    expected = run(*built(stage, inner, workers=2), range(3))
    params, state, step = built(stage, inner, workers=2, donate=True)
    memory = step.lower(params, state, regression_batch(0)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(x.addressable_data(0).nbytes for x in jax.tree.leaves((params, state)))
    assert same_bits(run(params, state, step, range(3)), expected)
    assert all(x.is_deleted() for x in jax.tree.leaves((params, state)))


def test_a_missing_optimizer_and_a_misspelt_argument_are_refused():
    graph = ja.trace_graph(lambda w, x: (x @ w).mean(), jnp.ones((64, 64)), jnp.ones((4, 64)))
    graph = ja.stages.training(0.1, mixed_precision="bfloat16")(graph)
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        ja.build_train_step(graph, None, mesh_of(2))
    with pytest.raises(ValueError, match="no argument 'y'; it takes w, x"):
        ja.build_train_step(graph, optax.sgd(0.1), mesh_of(2), replicated="y")
