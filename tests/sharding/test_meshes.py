"""Meshes with axes of both types or of one device, and batches in pieces, against NumPy."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxaccel as ja
from tests.oracles import error, normal
from tests.sharding.meshes import P, gathers_weights, held, make_mesh, place

W = normal(64, 128) / 8
X = normal(6, 64, seed=1)


def accelerate(fn, w, x, **settings):
    shapes = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None))
    return ja.accelerate(fn, w, shapes, weights="int8", **settings)


def test_a_mesh_may_mix_explicit_and_automatic_axes():
    def fn(w, x):
        w = lax.with_sharding_constraint(jax.sharding.reshard(w, P("data")), P(None, "model"))
        return jnp.dot(x, w, out_sharding=P("data"))

    mesh = make_mesh(("Explicit", "Auto"), data=2, model=2)
    w, x = place((W, X), mesh, (P("data", "model"), P("data")))
    with jax.set_mesh(mesh):
        fast, packed = accelerate(fn, w, x)
        assert error(fast(packed, x), X @ W) < 0.01 and not gathers_weights(fast, packed, x)
        assert ja.dequantize(packed).sharding == w.sharding and held(packed) == packed.nbytes / 4


@pytest.mark.parametrize("sizes", [(1, 2), pytest.param((2, 1), marks=pytest.mark.slow)], ids=str)
def test_an_axis_of_one_device_stays_in_the_type_of_a_weight(sizes):
    mesh = make_mesh("Explicit", data=sizes[0], model=sizes[1])
    specs = P("data", "model"), P(None, "data")
    fn = jax.shard_map(lambda w, x: lax.psum(x @ w, "data"), mesh=mesh, in_specs=specs, out_specs=P(None, "model"))
    w, x = place((W, X), mesh, specs)
    with jax.set_mesh(mesh):
        fast, packed = accelerate(fn, w, x)
        assert error(fast(packed, x), X @ W) < 0.01 and packed.stack_shape == sizes


def test_fused_products_leave_the_layers_of_each_stack_where_they_are():
    mesh = make_mesh("Auto", layers=2)
    stacks = [normal(2, 64, 128, seed=seed) / 8 for seed in (2, 3)]
    fast, packed = accelerate(lambda w, x: (x @ w[0][1]) * (x @ w[1][0]), place(stacks, mesh, [P("layers")] * 2), X)
    assert error(fast(packed, X), (X @ stacks[0][1]) * (X @ stacks[1][0])) < 0.02
    assert "2 weights" in fast.report.fusions[0].note and not gathers_weights(fast, packed, X)


@pytest.mark.slow
def test_a_shard_map_over_fewer_devices_takes_runs_of_the_shards():
    mesh = make_mesh("Auto", model=2, data=2)
    fn = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=(P(None, "model"), P()), out_specs=P(None, "model"))
    fast, packed = accelerate(fn, place(W, mesh, P(None, ("model", "data"))), X)
    assert error(fast(packed, X), X @ W) < 0.01 and packed.stack_shape == (4,)


@pytest.mark.parametrize("kind", ["Explicit", pytest.param("Auto", marks=pytest.mark.slow)])
def test_pieces_of_a_batch_keep_its_sharding(kind):
    mesh = make_mesh(kind, data=2)
    fn = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    x = place(X, mesh, P("data"))
    with jax.set_mesh(mesh):
        fast, packed = accelerate(fn, W, x, batch_size=4)
        for y in (fast(packed, x), jax.jit(fast)(packed, x)):
            assert error(y, X @ W) < 0.01 and y.sharding.is_equivalent_to(x.sharding, 2)
