"""What one device keeps for the backward pass, against the shards of a real pullback."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxaccel as ja
from tests.tape.networks import elsewhere, floats
from tests.training.setups import mesh_of

pytestmark = pytest.mark.filterwarnings("error")

OFFLOAD = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
WEIGHTS = np.ones((2, 16, 16), np.float32)
BATCH = np.ones((64, 16), np.float32)


def layer(x, w):
    return jnp.tanh(x @ w)


def unrolled(ws, x):
    return jnp.mean(layer(layer(x, ws[0]), ws[1]) ** 2)


def scanned(ws, x, layer=layer):
    return jnp.mean(lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0] ** 2)


def offloaded(ws, x):
    return scanned(ws, x, jax.checkpoint(layer, policy=OFFLOAD))


def mapped(fn, mesh, **options):
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.shard_map(lambda ws, x: lax.pmean(fn(ws, x), "data"), mesh=mesh, **specs, **options)


def check_against_the_real_pullback(fn, ws, x):
    pullback = jax.jit(lambda ws, x: jax.vjp(lambda ws: fn(ws, x), ws)[1])(ws, x)
    real = {"device": 0, "pinned_host": 0}
    for leaf in jax.tree.leaves(pullback):
        real[leaf.sharding.memory_kind] += leaf.addressable_shards[0].data.nbytes
    tape = ja.trace_tape(fn, ws, x)
    assert tape.residual_bytes.exact
    assert (tape.residual_bytes, tape.offloaded_bytes) == (real["device"], real["pinned_host"])
    # A whole step differs by a few scalars, such as the cotangent of the loss.
    step = ja.trace_tape(jax.jit(jax.value_and_grad(fn)), ws, x, backward=False)
    assert abs(step.residual_bytes - real["device"]) <= 4 and step.offloaded_bytes == real["pinned_host"]
    return tape


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "make",
    [
        lambda mesh: jax.jit(unrolled),
        lambda mesh: offloaded,
        lambda mesh: mapped(scanned, mesh),
        pytest.param(lambda mesh: scanned, marks=pytest.mark.slow),
        pytest.param(lambda mesh: jax.checkpoint(unrolled), marks=pytest.mark.slow),
        pytest.param(lambda mesh: mapped(offloaded, mesh, check_vma=False), marks=pytest.mark.slow),
        pytest.param(lambda mesh: mapped(unrolled, mesh, axis_names={"data"}), marks=pytest.mark.slow),
    ],
)
def test_residuals_follow_a_sharded_batch(make, kind):
    mesh = mesh_of(2, 2, kind=kind)
    ws, x = jax.device_put((WEIGHTS, BATCH), (jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("data"))))
    with jax.set_mesh(mesh):
        check_against_the_real_pullback(make(mesh), ws, x)


def test_residuals_follow_sharded_weights():
    ws = jax.device_put(WEIGHTS, jax.NamedSharding(mesh_of(1, 4), P(None, None, "model")))
    tape = check_against_the_real_pullback(lambda ws, x: layer(x, ws[0]).sum(), ws, BATCH)
    assert (64, 4) in [residual.value.shape for residual in tape.residuals]


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: lambda ws, x: unrolled(ws, lax.with_sharding_constraint(x, rows)),
        lambda rows: jax.jit(unrolled, in_shardings=(None, rows)),
        lambda rows: mapped(unrolled, rows.mesh),
    ],
)
def test_residuals_follow_a_sharding_that_only_the_function_states(make):
    tape = ja.trace_tape(make(jax.NamedSharding(mesh_of(4), P("data"))), floats(2, 16, 16), floats(64, 16))
    assert 0 <= tape.residual_bytes - ja.trace_tape(unrolled, floats(2, 16, 16), floats(16, 16)).residual_bytes <= 8


@pytest.mark.parametrize("place", ["cond", "while", "shard_map"])
def test_residuals_follow_the_sharding_inside_a_step(place):
    mesh = mesh_of(2, 2)
    ws = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P(None, None, "model")))
    x = jax.device_put(BATCH, jax.NamedSharding(mesh, P("data")))

    def loss(ws, x):
        return jnp.sin(x @ ws[0]).sum()

    def step(ws, x):
        return ws - jax.grad(loss)(ws, x)

    fn = {
        "cond": lambda ws, x: lax.cond(x.sum() > 0, lambda ws, x: 2 * ws, step, ws, x),
        "while": lambda ws, x: lax.while_loop(lambda ws: ws.sum() > 0, lambda ws: step(ws, x), ws),
        "shard_map": jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), axis_names={"data"}),
    }[place]
    tape = ja.trace_tape(fn, ws, x, backward=False)
    assert tape.residual_bytes.exact
    # Half of the rows of the batch, and of their cosines half of the columns.
    assert sorted(kept.value.shape for kept in tape.residuals if kept.value.shape) == [(32, 8), (32, 16)]


def test_offloaded_residuals_stand_apart_in_every_view():
    tape = check_against_the_real_pullback(offloaded, WEIGHTS, BATCH)
    assert tape.offloaded_bytes == 2 * BATCH.nbytes == json.loads(tape.to_json())["offloaded_bytes"]
    assert all("Offloaded to the host: 8.2 kB" in repr(view) for view in (tape, tape.residual_table()))
    assert ["offloaded", "0 B", "8.2 kB", "new"] in ja.trace_tape(scanned, WEIGHTS, BATCH).diff(tape).table().rows


def test_residuals_that_xla_cannot_place_are_an_upper_bound():
    mesh = jax.sharding.AbstractMesh((8,), ("data",), axis_types=(AxisType.Auto,))
    x = jax.ShapeDtypeStruct(BATCH.shape, BATCH.dtype, sharding=jax.NamedSharding(mesh, P("data")))
    tape = ja.trace_tape(lambda ws, x: unrolled(ws, x) + elsewhere(x[0, 0]), WEIGHTS, x)
    whole = ja.trace_tape(unrolled, WEIGHTS, BATCH)
    with pytest.warns(UserWarning, match="cannot compile"):
        size = tape.residual_bytes
    assert not size.exact and repr(size) == f"at most {whole.residual_bytes - BATCH.nbytes * 7 // 8}"
    assert all("at most" in repr(view) for view in (tape, tape.residual_table(), whole.diff(tape)))
    assert not whole.diff(tape).residual_bytes.exact and not json.loads(tape.to_json())["residual_bytes_exact"]
    assert tape.statistics("kind")["matmul"].flops == whole.flops(kind="matmul")
