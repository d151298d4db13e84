"""Plans for an abstract mesh, against closed formulas and against XLA's program for real devices."""

import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import jaxaccel as ja
from tests.tape.networks import elsewhere
from tests.training.setups import mesh_of

pytestmark = pytest.mark.filterwarnings("error")

LAYERS = 3
ROWS = 256
WIDTH = 16
HIDDEN = 64
WEIGHTS = 4 * LAYERS * 2 * WIDTH * HIDDEN
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
# The sizes of the axes, and those along which the width and the hidden units of the weights are split.
DATA_PARALLEL = (4, 1), None, None
FSDP = (4, 1), "data", None
TENSOR_PARALLEL = (1, 4), None, "model"
BOTH = (2, 2), "data", "model"


def abstract(*sizes, kind=AxisType.Explicit):
    return AbstractMesh(sizes, ("data", "model")[: len(sizes)], axis_types=(kind,) * len(sizes))


def on(mesh, shape, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


def arguments(mesh, width=None, hidden=None, dtype=jnp.float32):
    up = on(mesh, (LAYERS, WIDTH, HIDDEN), None, width, hidden, dtype=dtype)
    down = on(mesh, (LAYERS, HIDDEN, WIDTH), None, hidden, width, dtype=dtype)
    return {"up": up, "down": down}, on(mesh, (ROWS, WIDTH), "data", dtype=dtype)


def product(x, w, spec):
    if jax.typeof(x).sharding.mesh.explicit_axes:
        return jnp.dot(x, w, out_sharding=spec)
    return lax.with_sharding_constraint(x @ w, spec)


def loss(params, x, unroll=1):
    def block(x, p):
        return x + product(jnp.tanh(product(x, p["up"], P("data", "model"))), p["down"], P("data")), None

    return (lax.scan(block, x, params, unroll=unroll)[0] ** 2).sum()


def by_operation(tape):
    sent = collections.Counter()
    for collective in tape.collectives:
        sent[collective.operation] += collective.bytes
    return sent


@KINDS
@pytest.mark.parametrize(
    "strategy", [BOTH, *(pytest.param(x, marks=pytest.mark.slow) for x in (DATA_PARALLEL, FSDP, TENSOR_PARALLEL))]
)
def test_a_plan_is_what_xla_compiles_for_real_devices(strategy, kind):
    sizes, *split = strategy
    tape = ja.trace_tape(loss, *arguments(abstract(*sizes, kind=kind), *split))
    mesh = mesh_of(*sizes, kind=kind)
    params, x = arguments(mesh, *split)
    shardings = jax.tree.map(lambda x: x.sharding, params)
    with jax.set_mesh(mesh):
        wire = ja.wire_bytes(jax.jit(jax.value_and_grad(loss), out_shardings=(None, shardings)), params, x)
        forward = jax.jit(lambda p, x: jax.vjp(lambda p: loss(p, x), p)[1]).lower(params, x).compile()
    # XLA's CPU back end makes an all-reduce of a reduce-scatter, which sends twice as much.
    assert tape.collective_bytes() + by_operation(tape)["reduce-scatter"] == wire.sent
    assert tape.parameter_bytes == forward.memory_analysis().argument_size_in_bytes - 4 * ROWS * WIDTH // sizes[0]
    kept = [(x.sharding.shard_shape(x.shape), str(x.dtype)) for x in jax.tree.leaves(forward.out_info)]
    assert [(x.value.shape, x.value.dtype) for x in tape.residuals] == kept
    assert tape.residual_bytes.exact and tape.collective_bytes().exact


@KINDS
def test_collectives_follow_the_closed_formulas_on_more_devices_than_there_are(kind):
    def plan(sizes, *split, fn=loss):
        return ja.trace_tape(fn, *arguments(abstract(*sizes, kind=kind), *split, dtype=jnp.bfloat16))

    weights = WEIGHTS // 2
    ring = 15 / 16
    data = plan((16, 1), fn=functools.partial(loss, unroll=2))
    assert (data.parameter_bytes, data.collective_bytes("backward")) == (weights, 2 * ring * weights)
    fsdp = plan((16, 1), "data")
    assert fsdp.parameter_bytes == weights / 16
    assert [by_operation(fsdp)[name] for name in ("all-gather", "reduce-scatter")] == [
        2 * ring * weights,
        ring * weights,
    ]
    tensor = plan((1, 16), None, "model")
    activations = 2 * ROWS * WIDTH
    assert [(x.operation, x.axes, x.phase, x.scope, x.bytes) for x in tensor.collectives] == [
        ("all-reduce", ("model",), "forward", "down", LAYERS * 2 * ring * activations),
        ("all-reduce", ("model",), "backward", "up", LAYERS * 2 * ring * activations),
    ]
    assert tensor.collective_bytes(axis="data") == 0 < tensor.collective_bytes(axis="model")


def test_shardings_pass_through_operations_that_xla_expands_first():
    def fn(w, x):
        y = jnp.sin(jnp.square(jnp.sin(jnp.sinh(x @ w))))
        return jnp.sin(lax.top_k(jnp.flip(y, 1), 4)[0]).sum() + y.argmax(1).sum()

    meshes = abstract(4, kind=AxisType.Auto), mesh_of(4)
    planned, real = (ja.trace_tape(fn, on(mesh, (8, 8)), on(mesh, (16, 8), "data")) for mesh in meshes)
    assert [x.value for x in planned.residuals] == [x.value for x in real.residuals]
    assert repr(planned.collective_bytes("backward")) == str(2 * 3 * 4 * 8 * 8 // 4)
    assert [x.note for x in planned.collectives if x.note] == ["only XLA knows what mhlo.topk needs from other devices"]


def test_a_value_that_several_layers_read_is_gathered_once_in_a_pass():
    def siblings(p, x):
        return [jnp.dot(x, w, out_sharding=P(None, "data")) for w in p]

    mesh = abstract(4)
    tape = ja.trace_tape(siblings, [on(mesh, (8, 64), None, "data")] * 3, on(mesh, (16, 8), "data"), backward=False)
    assert by_operation(tape) == {"all-gather": 4 * 16 * 8 * 3 / 4}


def test_the_collectives_of_a_shard_map_are_those_of_the_compiled_program():
    def body(x):
        gathered = lax.all_gather(x, "data", tiled=True)
        scattered = lax.psum_scatter(jnp.sin(gathered), "model", tiled=True)
        turned = lax.all_to_all(scattered, "data", 1, 0, tiled=True)
        return lax.pmax(lax.ppermute(turned, "model", [(0, 1), (1, 0)]), ("data", "model"))

    def mapped(x):
        return jax.shard_map(body, in_specs=P("data"), out_specs=P())(x)

    tape = ja.trace_tape(mapped, on(abstract(2, 2), (16, 8), "data"), backward=False)
    mesh = mesh_of(2, 2, kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert tape.collective_bytes() == ja.wire_bytes(jax.jit(mapped), on(mesh, (16, 8), "data")).sent
    assert [x.axes for x in tape.collectives] == [("data",), ("model",), ("data",), ("model",), ("data", "model")]


def test_of_a_cond_the_branch_that_sends_most_counts():
    def either(x, n):
        return lax.switch(n, [lambda: x[:, :8].sum(0).max(), lambda: x.sum(0).max(), lambda: x[:, :4].sum(0).max()])

    tape = ja.trace_tape(either, on(abstract(4), (16, 32), "data"), 1, backward=False)
    assert tape.collective_bytes() == 2 * 3 / 4 * 4 * 32


@pytest.mark.parametrize(
    ("fn", "known", "cause"),
    [
        (
            lambda x: lax.while_loop(lambda y: y[0] < 9, lambda y: (x * y[None]).sum(0), jnp.ones(8)),
            48,
            "unknown length",
        ),
        (lambda x: jax.ffi.ffi_call("foreign", jax.ShapeDtypeStruct((), x.dtype))(x), 0, "foreign"),
        (lambda x: jnp.flip(x, 0), 0, "what reverse needs"),
        (lambda x: lax.conv(x[None, None], jnp.ones((1, 1, 3, 3)), (1, 1), "SAME"), 0, "what convolution needs"),
        (elsewhere, 0, "cannot be partitioned here"),
    ],
)
def test_what_cannot_be_known_is_marked(fn, known, cause):
    tape = ja.trace_tape(fn, on(abstract(4, kind=AxisType.Auto), (16, 8), "data"), backward=False)
    with pytest.warns(UserWarning, match=cause):
        assert repr(tape.collective_bytes()) == f"{known} + unknown"
    assert [x.bytes for x in tape.collectives] == [None]
    assert cause in repr(tape.mesh_table()) and "?" in tape.mesh_table().rows[-1][-1]


def test_an_argmax_along_a_split_axis_is_marked():
    tape = ja.trace_tape(lambda x: x.argmax(0), on(abstract(4, kind=AxisType.Auto), (16, 8), "data"), backward=False)
    with pytest.warns(UserWarning, match="what reduce needs"):
        assert not tape.collective_bytes().exact


def test_the_table_has_a_column_for_each_group_of_axes():
    table = ja.trace_tape(loss, *arguments(abstract(2, 2), "data", "model")).mesh_table()
    assert table.title == "On each device of the mesh data=2 x model=2"
    assert table.columns == ["scope", "parameters", "kept", "sent over data", "sent over model"]
    # A quarter of 12,288 bytes; half of that layer's half, three times; half of the batch, once for each layer.
    assert next([row[1], *row[3:]] for row in table.rows if row[0] == "up") == ["3.1 kB", "9.2 kB", "24.6 kB"]


def test_without_a_mesh_nothing_is_sent():
    tape = ja.trace_tape(lambda w, x: (x @ w).sum(), jnp.ones((8, 4)), jnp.ones((2, 8)))
    assert (tape.parameter_bytes, tape.collectives, repr(tape.collective_bytes())) == (128, (), "0")
    with pytest.raises(ValueError, match="on no mesh"):
        tape.collective_bytes(axis="data")


def test_questions_that_an_abstract_mesh_cannot_answer_are_refused():
    tape = ja.trace_tape(loss, *arguments(abstract(2, 2)))
    with pytest.raises(ValueError, match="real devices"):
        _ = tape.peak_bytes
    with pytest.raises(ValueError, match="choose from data, model"):
        tape.collective_bytes(axis="batch")
