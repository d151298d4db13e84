"""Optimizer states that the first release saved with Orbax, after three steps, each with the update of its fourth."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import jaxaccel as ja
from tests.oracles import error
from tests.training.setups import flat, gradients, mesh_of, zeros

SAVED = Path(__file__).parents[1] / "data" / "optimizers_v1"
METHODS = ["powersgd", "topk", "ternary", "vsa"]
SHAPES = {"w": (16, 24), "b": (4,)}


def optimizers(mesh):
    adam = optax.adam(0.1)
    return {
        **{method: optax.chain(ja.compress_gradients(0.2, method, mesh=mesh), adam) for method in METHODS},
        "inner": ja.compress_gradients(0.2, mesh=mesh, inner=adam),
        "local": ja.local_steps(adam, 4, 0.03, mesh=mesh),
    }


def test_they_are_restored_and_go_on_as_they_would_have():
    mesh = mesh_of(2)
    params = jax.device_put(zeros(SHAPES), jax.NamedSharding(mesh, jax.P()))
    txs = optimizers(mesh)
    like = {name: (tx.init(params), params) for name, tx in txs.items()}
    like = jax.tree.map(lambda x: x if x.committed else jax.device_put(x, params["b"].sharding), like)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(SAVED, like)
    for name, (state, expected) in saved.items():
        update = jax.jit(txs[name].update)
        grads = gradients(mesh, SHAPES, seed=3)
        updates, state = update(grads, state, params)
        assert optax.tree.get(state, "step") == 4
        if name in ("ternary", "topk", "vsa"):  # These choose other values now, but their memories are what was saved.
            afresh, _ = update(grads, like[name][0], params)
            assert error(flat(updates), flat(expected)) < 0.6 * error(flat(afresh), flat(expected))
        else:
            assert error(flat(updates), flat(expected)) < 1e-5


def test_the_presets_keep_the_states_of_the_first_release():
    mesh = mesh_of(2)
    params = {"w": jnp.zeros((128, 128))}
    graph = ja.trace_graph(lambda p, x: (x @ p["w"]).mean(), params, jnp.ones((2, 128)))
    released = {
        0.5: {"method": "powersgd"},
        0.1: {"method": "ternary"},
        0.02: {"method": "ternary", "local_steps": 2},
        0.01: {"method": "ternary", "local_steps": 4},
    }
    for ratio, settings in released.items():
        stages = ja.training_pipeline(ratio), ja.stages.training(ratio, **settings)
        inits = [ja.build_train_step(stage(graph), optax.adam(0.1), mesh)[0] for stage in stages]
        chex.assert_trees_all_equal_shapes_and_dtypes(*(jax.eval_shape(init, params) for init in inits))
