"""A loss that was written for the whole mesh, against `jax.value_and_grad` on that mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import error, normal
from tests.training.setups import assert_close, flat, mean, mesh_of

ROWS = jax.P("data", None, "model")


def on(mesh, spec=ROWS):
    return jax.NamedSharding(mesh, spec)


def in_backward_rule(h, mesh):
    @jax.custom_vjp
    def identity(h):
        return h

    identity.defvjp(lambda h: (h, None), lambda _, g: (lax.with_sharding_constraint(g, ROWS),))
    return identity(h)


def in_loop(constrain):
    def annotate(h, mesh):
        layer = jax.checkpoint(lambda h, _: (constrain(jnp.sin(h), ROWS), None))
        return lax.scan(layer, constrain(h, ROWS), length=2)[0]

    return annotate


def logical(h, mesh):
    rules = [("batch", "data"), ("features", "model")]
    return linen.with_logical_constraint(h, ("batch", None, "features"), rules, mesh)


AUTO = {
    "spec": lambda h, mesh: lax.with_sharding_constraint(h, ROWS),
    "named": lambda h, mesh: lax.with_sharding_constraint(h, on(mesh)),
    "model axis only": lambda h, mesh: lax.with_sharding_constraint(h, on(mesh, jax.P(None, None, "model"))),
    "unconstrained": lambda h, mesh: lax.with_sharding_constraint(h, jax.P(("data", "model"), jax.P.UNCONSTRAINED)),
    "jit": lambda h, mesh: jax.jit(jnp.sin, in_shardings=on(mesh), out_shardings=on(mesh))(h),
    "device_put": lambda h, mesh: jax.device_put(h, on(mesh)),
    "logical": logical,
    "backward rule": in_backward_rule,
    "loop": in_loop(lax.with_sharding_constraint),
}
EXPLICIT = {
    "reshard": lambda h, mesh: jax.reshard(h, ROWS),
    "named reshard": lambda h, mesh: jax.reshard(h, on(mesh)),
    "einsum": lambda h, mesh: jnp.einsum("btd,de->bte", h, jnp.eye(8), out_sharding=ROWS),
    "new array": lambda h, mesh: h * jnp.ones(h.shape, out_sharding=ROWS),
    "noise": lambda h, mesh: h * jax.random.uniform(jax.random.key(0), h.shape, out_sharding=ROWS),
    "reshape": lambda h, mesh: lax.reshape(h, (32, 8), out_sharding=jax.P("data", "model")),
    "auto_axes": lambda h, mesh: jax.sharding.auto_axes(jnp.sin, out_sharding=ROWS)(h),
    "explicit loop": in_loop(jax.reshard),
}


@pytest.mark.parametrize("name", [*AUTO, *EXPLICIT])
def test_an_annotation_that_names_the_workers_axis(name):
    mesh = mesh_of(2, 2, kind=AxisType.Auto if name in AUTO else AxisType.Explicit)

    def loss_fn(w, x):
        return jnp.mean((AUTO | EXPLICIT)[name](x @ w, mesh) ** 2)

    w = jax.device_put(normal(6, 8), on(mesh, jax.P(None, "model")))
    x = jax.device_put(normal(8, 4, 6, seed=1), on(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        value, grads = ja.worker_value_and_grad(loss_fn, mesh)(w, x)
        assert_close((value, mean(grads)), jax.jit(jax.value_and_grad(loss_fn))(w, x))
    assert not np.allclose(*np.asarray(grads))


def test_a_language_model_with_explicit_shardings():
    mesh = mesh_of(2, 2, kind=AxisType.Explicit)

    class Model(nnx.Module):
        def __init__(self, rngs):
            init = nnx.with_partitioning(nnx.initializers.normal(1), (None, "model"))
            self.embed = nnx.Embed(12, 8, embedding_init=init, rngs=rngs)
            self.drop = nnx.Dropout(0.2, rngs=rngs)

    def loss_fn(model, ids, mask):
        table = model.embed.embedding[...]
        h = model.drop(jax.nn.gelu(table.at[ids].get(out_sharding=ROWS)))
        logits = jnp.einsum("btd,vd->btv", h, table, out_sharding=jax.P("data"))
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids, 12))
        return (losses * mask).sum() / mask.sum(), logits

    ids = np.arange(32).reshape(8, 4) * 5 % 12
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("allow"):
        batch = jax.device_put((ids, np.float32(ids % 3 > 0)), jax.P("data"))
        value, grads = ja.worker_value_and_grad(loss_fn, mesh, has_aux=True)(Model(nnx.Rngs(0)), *batch)
        assert_close(
            (value, mean(grads)), nnx.jit(nnx.value_and_grad(loss_fn, has_aux=True))(Model(nnx.Rngs(0)), *batch)
        )


@pytest.mark.parametrize("per_worker", [False, True])
def test_a_loss_that_closes_over_a_traced_value_and_reshards(per_worker):
    mesh = mesh_of(2, kind=AxisType.Explicit)

    def step(value_and_grad, w, x, temperature):
        return value_and_grad(lambda w, x: jnp.mean(jax.reshard(x @ w / temperature, jax.P("data")) ** 2))(w, x)

    with jax.set_mesh(mesh):
        args = jnp.asarray(normal(6, 8)), jax.device_put(normal(8, 6, seed=1), jax.P("data")), jnp.float32(3)
        step = jax.jit(step, static_argnums=0)
        value, grads = step(lambda fn: ja.worker_value_and_grad(fn, mesh, per_worker=per_worker), *args)
        assert error(flat((value, mean(grads))), flat(step(jax.value_and_grad, *args))) < 1e-6


def test_a_shard_map_over_the_workers_is_refused_by_name():
    mesh = mesh_of(2)
    mapped = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    with pytest.raises(ValueError, match="shard_map over the workers' axis 'data'"):
        ja.worker_value_and_grad(lambda w, x: mapped(x @ w).mean(), mesh)(normal(6, 8), normal(8, 6))
