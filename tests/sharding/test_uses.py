"""Each way of using a weight, on a mesh, against the same function on the values that were packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxaccel as ja
from jaxaccel.tracing import jaxprs
from tests.oracles import error, normal
from tests.sharding.meshes import KINDS, P, held, make_mesh, place

X = normal(8, 128, seed=1)
IDS = np.array([5, 0, 7, 2, 2, 6, 1, 7], np.int32)
GROUPS = np.array([1, 0, 2, 0, 3, 0, 1, 0], np.int32)


def whole(w):
    """The `out_sharding` of a result that is on every device, where a type must say so."""
    sharding = jax.typeof(w).sharding
    return sharding.update(spec=P()) if sharding.mesh.explicit_axes else None


def einsum(spec, x, w):
    return jnp.einsum(spec, x, w, out_sharding=whole(w))


def mapped(fn, spec, out=P()):  # noqa: B008
    """Runs `fn(w, x)` inside `shard_map`, with the whole of x."""
    return lambda w, x: jax.shard_map(fn, in_specs=(spec, P()), out_specs=out)(w, x)


def own_columns(x):
    width = x.shape[1] // lax.axis_size("model")
    return lax.dynamic_slice_in_dim(x, lax.axis_index("model") * width, width, 1)


def by_rows(w, x):
    return lax.psum(own_columns(x) @ w, "model")


def scanned(layer):
    return lambda w, x: lax.scan(lambda x, w: (jnp.tanh(layer(w, x) / 8), None), x, w)[0]


def gated(w, x):
    gates, values = jnp.split(w, 2, axis=1)
    return (x @ gates) * (x @ values)


ROWS = P("model")
COLUMNS = P(None, "model")
LAST = P(None, None, "model")
CASES = {
    "columns": (lambda w, x: x @ w, (128, 512), COLUMNS),
    "rows": (lambda w, x: einsum("bi,io->bo", x, w), (128, 256), ROWS),
    "stored transposed": (lambda w, x: x @ w.T, (512, 128), ROWS),
    "one head each": (lambda w, x: jnp.einsum("bi,ihd->bhd", x, w), (128, 4, 64), COLUMNS),
    "joined heads": (lambda w, x: jnp.einsum("bi,ijhd->jbhd", x, w), (128, 3, 8, 16), LAST),
    "rows that cut a group": (lambda w, x: einsum("bi,io->bo", x[:, :120], w), (120, 256), ROWS),
    "scanned rows": (scanned(lambda w, x: einsum("bi,io->bo", x, w)), (3, 128, 128), COLUMNS),
    "table by vocabulary": (lambda w, x: w.at[IDS * 60].get(out_sharding=whole(w)), (512, 128), ROWS),
    "table by features": (lambda w, x: w.at[IDS * 60].get(out_sharding=whole(w)), (512, 128), COLUMNS),
    "every expert": (lambda w, x: jnp.einsum("bi,eio->ebo", x, w), (8, 128, 128), ROWS),
    "gathered experts": (
        lambda w, x: jnp.einsum("bi,bio->bo", x, w.at[IDS].get(out_sharding=whole(w))),
        (8, 128, 128),
        ROWS,
    ),
    "scaled": (lambda w, x: x @ (w * 0.5), (128, 512), COLUMNS),
    "shard_map by columns": (mapped(lambda w, x: x @ w, COLUMNS, COLUMNS), (128, 512), COLUMNS),
    "shard_map by rows": (mapped(by_rows, ROWS), (128, 256), ROWS),
    "shard_map and split": (mapped(gated, COLUMNS, COLUMNS), (128, 1024), COLUMNS),
    "shard_map in a scan": (scanned(mapped(by_rows, ROWS)), (3, 128, 128), COLUMNS),
    "scan in a shard_map": (mapped(scanned(by_rows), COLUMNS), (3, 128, 128), COLUMNS),
    "shard_map by experts": (mapped(lambda w, x: lax.ragged_dot(x, w, GROUPS[4:6]), ROWS, ROWS), (8, 128, 128), ROWS),
}
AUTOMATIC_CASES = {
    "split in two": (gated, (128, 1024), COLUMNS),
    "ragged experts": (lambda w, x: lax.ragged_dot(x, w, GROUPS), (8, 128, 128), ROWS),
    "ragged experts by columns": (lambda w, x: lax.ragged_dot(x, w, GROUPS), (8, 128, 256), LAST),
    "ragged experts by rows": (lambda w, x: lax.ragged_dot(x, w, GROUPS), (8, 128, 128), COLUMNS),
    "one-hot experts": (
        lambda w, x: jnp.einsum("bi,be,eio->bo", x, np.eye(8, dtype="f4")[IDS], w),
        (8, 128, 128),
        ROWS,
    ),
    "layers on devices": (scanned(lambda w, x: x @ w), (4, 128, 128), ROWS),
    "uneven slice": (lambda w, x: x @ w[:500].T, (512, 128), ROWS),
}
FAST = {("Auto", "rows"), ("Explicit", "joined heads"), ("Auto", "ragged experts"), ("Auto", "shard_map in a scan")}
EVERY = [(kind, name) for kind in KINDS for name in CASES] + [("Auto", name) for name in AUTOMATIC_CASES]


@pytest.mark.parametrize(
    ("kind", "name"), [case if case in FAST else pytest.param(*case, marks=pytest.mark.slow) for case in EVERY]
)
def test_a_weight_stays_packed_and_sharded(kind, name):
    fn, shape, spec = (CASES | AUTOMATIC_CASES)[name]
    mesh = make_mesh(kind, model=4)
    w = place(normal(*shape), mesh, spec)
    with jax.set_mesh(mesh):
        fast, packed = ja.accelerate(fn, w, jax.ShapeDtypeStruct(X.shape, X.dtype), weights="int8", activations="float")
        values = ja.dequantize(packed)
        y = fast(packed, X)
        expected = jax.jit(fn)(values, X)
        program = str(jaxprs.without_dead_code(jax.make_jaxpr(fast)(packed, X)))
        text = fast.lower(packed, X).compile().as_text()
    assert held(packed) == packed.nbytes / 4 and values.sharding.is_equivalent_to(w.sharding, w.ndim)
    assert error(values, w) < 0.01 and error(y, expected) < 1e-5
    assert kind == "Auto" or y.sharding == expected.sharding
    assert "_dequantize" not in program and "dot_general" not in program
    assert not [line for line in text.splitlines() if "all-gather(" in line and " f32[" not in line]
