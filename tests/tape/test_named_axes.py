"""Losses that name a mesh's axes, for `trace_tape` and `trace_graph`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType

import jaxaccel as ja
from tests.training.setups import mesh_of

PARAMS = {"w": np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)}
X = np.random.default_rng(1).normal(size=(8, 64)).astype(np.float32)
ANYWHERE = {
    "constraint": lambda mesh, w, x: lax.with_sharding_constraint(x @ w, P("data")),
    "named constraint": lambda mesh, w, x: lax.with_sharding_constraint(x @ w, jax.NamedSharding(mesh, P("data"))),
    "shard_map": lambda mesh, w, x: jax.shard_map(jnp.dot, in_specs=(P("data"), P()), out_specs=P("data"))(x, w),
    "pmean": lambda mesh, w, x: x @ w - lax.pmean(x.sum(), "data"),
}
EXPLICIT = {
    "reshard": lambda mesh, w, x: jax.reshard(x @ w, P("data", "model")),
    "out_sharding": lambda mesh, w, x: jnp.dot(x, w, out_sharding=P("data", "model")),
}
CASES = [(name, AxisType.Auto) for name in ANYWHERE] + [(name, AxisType.Explicit) for name in ANYWHERE | EXPLICIT]


def placed(mesh, params=PARAMS):
    return jax.device_put((params, X), (jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("data"))))


def centred(p, x):
    y = x @ p["w"]
    return jnp.mean((y - lax.pmean(y.mean(0, keepdims=True), "data")) ** 2)


@pytest.mark.parametrize("is_set", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_each_spelling_is_traced(name, kind, is_set):
    mesh = mesh_of(2, 2, kind=kind)
    args = placed(mesh)

    def loss(p, x):
        return jnp.mean((ANYWHERE | EXPLICIT)[name](mesh, p["w"], x) ** 2)

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        tape = ja.trace_tape(loss, *args)
        graph = ja.trace_graph(loss, *args)
    # A shard_map over both axes repeats its work along the one that it does not split.
    copies = 2 if name == "shard_map" else 1
    assert tape.flops(kind="matmul") == copies * 2 * 2 * 8 * 64 * 32
    assert tape.residual_bytes.exact and tape.collective_bytes(axis="data").exact
    assert [node.path for node in graph.nodes if node.kind == "matmul"] == ["w"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_loss_with_collectives_is_taped_as_each_worker_runs_it(kind):
    mesh = mesh_of(4, kind=kind)
    with jax.set_mesh(mesh):
        tape = ja.trace_tape(centred, PARAMS, X)
        value, pullback = jax.jit(tape.vjp)(PARAMS, X)
        (grads,) = jax.jit(lambda pullback: pullback(jnp.ones(())))(pullback)
    centred_x = X - X.mean(0)
    y = centred_x @ PARAMS["w"]
    np.testing.assert_allclose(value, np.mean(y**2), rtol=1e-5)
    np.testing.assert_allclose(grads["w"], 2 * centred_x.T @ y / y.size, atol=1e-5)
    assert (2, 64) in [residual.value.shape for residual in tape.residuals]
    assert max(x.bytes for x in tape.collectives) == 2 * 3 / 4 * PARAMS["w"].nbytes


@pytest.mark.parametrize("has_mesh", [True, False])
def test_the_graph_of_a_loss_with_collectives_trains_per_worker(has_mesh):
    mesh = mesh_of(2)
    graph = ja.trace_graph(centred, *(placed(mesh) if has_mesh else (PARAMS, X)))
    init, step = ja.build_train_step(ja.stages.training(1.0, seed=0)(graph), optax.sgd(0.1), mesh, per_worker=True)
    np.testing.assert_allclose(step(PARAMS, init(PARAMS), X)[2], np.var(X @ PARAMS["w"], axis=0).mean(), rtol=1e-5)


def test_a_module_with_statistics_over_the_workers_keeps_its_state_and_aux():
    def loss(model, x, rngs):
        y = model(x) + jax.random.normal(rngs.noise(), ())
        return jnp.mean(y**2), {"rows": y, "count": jnp.int32(len(y)), "name": "text"}

    norm = nnx.BatchNorm(64, axis_name="data", rngs=nnx.Rngs(0))
    with jax.set_mesh(mesh_of(4)):
        tape = ja.trace_tape(loss, norm, X, nnx.Rngs(noise=0), has_aux=True)
        graph = ja.trace_graph(lambda *args: loss(*args)[0], norm, X, nnx.Rngs(noise=0))
    assert (8, 64) in [value.shape for value in tape.outputs]
    assert {parameter.path for parameter in graph.parameters} == {"scale", "bias", "mean", "var"}


def test_a_sharded_batch_alone_brings_an_explicit_mesh_into_reach():
    _, x = placed(mesh_of(4, kind=AxisType.Explicit))
    tape = ja.trace_tape(lambda p, x: jnp.tanh(x @ p["w"]).sum(), PARAMS, x)
    assert tape.collective_bytes("backward") == 2 * 3 / 4 * PARAMS["w"].nbytes


def test_collectives_that_cannot_run_are_refused():
    with pytest.raises(ValueError, match="'data', and no mesh is in reach"):
        ja.trace_tape(centred, PARAMS, X)
    with jax.set_mesh(mesh_of(4)):
        with pytest.raises(ValueError, match=r"'batch', and the mesh has the axes \('data',\)"):
            ja.trace_graph(lambda p, x: lax.psum(x @ p["w"], "batch"), PARAMS, X)
        with pytest.raises(ValueError, match="6 examples, which 4 workers cannot share"):
            ja.trace_tape(centred, PARAMS, X[:6])
