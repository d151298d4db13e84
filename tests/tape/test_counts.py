"""FLOPs and bytes, against closed formulas, published figures, XLA and JAX's own pullback."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType

import jaxaccel as ja
from tests.models import LinenTransformer, mlp, mlp_params
from tests.oracles import normal
from tests.tape.networks import ResNet50, Transformer, ViTB16, floats, gpt2, ints, mean_square
from tests.training.setups import mesh_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def matmuls(tape):
    tape.validate()
    return tape.flops("forward", "matmul"), tape.flops("backward", "matmul")


def forward(fn, *args, **options):
    return ja.trace_tape(fn, *args, backward=False, **options)


@pytest.mark.parametrize("scanned", [False, True])
def test_gpt2_gives_the_published_figures(scanned):
    tape = ja.trace_tape(*gpt2(scanned))
    assert matmuls(tape)[0] == 291_648_307_200 and tape.flops(kind="matmul") == 874_944_921_600


@pytest.mark.parametrize(
    ("model", "published", "first"), [(ResNet50(), 8.18e9, 112**2 * 64 * 147), (ViTB16(), 35.1e9, 196 * 768**2)]
)
@pytest.mark.slow
def test_image_models_give_the_published_figures(model, published, first):
    images = floats(1, 224, 224, 3)
    there, back = matmuls(ja.trace_tape(model.apply, jax.eval_shape(model.init, jax.random.key(0), images), images))
    assert there == pytest.approx(published, rel=0.005)
    assert back == 2 * there - 2 * first  # the images need no gradient


def three_steps(ws, x):
    return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]


@pytest.mark.parametrize(
    ("fn", "args", "expected"),
    [
        (three_steps, (floats(3, 4, 4), floats(4, 4)), 384),
        (three_steps, (floats(0, 4, 4), floats(4, 4)), 0),
        (lambda ws, xs: lax.map(lambda x: three_steps(ws, x), xs), (floats(3, 4, 4), floats(5, 4, 4)), 5 * 384),
        (lambda w, *xs: [x @ w for x in xs], (floats(100, 100), *[floats(100)] * 3), 60_000),
        (jnp.matmul, (floats(2, 1, 4, 8), floats(3, 8, 5)), 1920),
        (jnp.matmul, (floats(8), floats(8)), 16),
        (jnp.matmul, (floats(2**20, 2**20 + 1), floats(2**20 + 1, 2**30 + 1)), 2**21 * (2**20 + 1) * (2**30 + 1)),
        (lax.ragged_dot, (floats(10, 8), floats(3, 8, 5), ints(3)), 800),
        (lambda w: (w @ w, w.sum())[1], (floats(4, 4),), 0),
        (ja.attention, (floats(2, 5, 4, 8), floats(2, 7, 2, 8), floats(2, 7, 2, 8)), 4 * 2 * 4 * 5 * 7 * 8),
    ],
)
def test_small_programs(fn, args, expected):
    assert matmuls(ja.trace_tape(fn, *args))[0] == matmuls(forward(fn, *args))[0] == expected


@given(st.lists(st.sampled_from(["a", "b", "ab", "ao", "bo", "abo"]), min_size=1, max_size=5), st.randoms())
def test_matmuls_agree_with_xla_on_random_einsums(roles, random):
    sizes = {letter: random.randint(2, 9) for letter in "ijklmxyz"}
    roles = dict(zip("xyzijklm", ["ao", "bo", "ab", *(role + "o" * (len(role) == 1) for role in roles)], strict=False))
    a, b, out = ("".join(random.sample(own := [k for k in roles if side in roles[k]], len(own))) for side in "abo")
    tape = forward(lambda x, y: jnp.einsum(f"{a},{b}->{out}", x, y), *(floats(*map(sizes.get, s)) for s in (a, b)))
    assert tape.flops(kind="matmul") == 2 * math.prod(map(sizes.get, roles)) == tape.xla["all"].flops


def test_both_passes_agree_with_xla():
    tape = ja.trace_tape(
        lambda p, x: x @ p[0] @ p[1] @ p[2], [floats(64, 96), floats(96, 80), floats(80, 8)], floats(32, 64)
    )
    assert matmuls(tape) == (tape.xla["forward"].flops, tape.xla["backward"].flops)


def residual_cases():
    model = LinenTransformer(width=32, scan_axis=0)
    ids = np.arange(16).reshape(2, 8)
    yield model.apply, jax.jit(model.init)(jax.random.key(0), ids), ids
    yield mlp, mlp_params(8, 16, 4), jnp.ones((5, 8))
    yield jax.checkpoint(mlp), mlp_params(8, 16, 4), jnp.ones((5, 8))
    yield jax.jit(mean_square), Transformer(layers=1), ids
    yield lambda x, w: jnp.sin(ja.matmul(x, w)), jnp.ones((2, 64), jnp.bfloat16), ja.quantize(normal(64, 128), "int4")


@pytest.mark.slow
def test_residual_bytes_are_those_of_the_real_pullback():
    for fn, params, x in residual_cases():
        pullback = jax.vjp(lambda p, fn=fn, x=x: fn(p, x), params)[1]
        real = sum(jnp.asarray(leaf).nbytes for leaf in jax.tree.leaves(pullback))
        assert ja.trace_tape(fn, params, x).residual_bytes == real > 0


def test_recomputation_counts_as_backward():
    def fn(w, x):
        return jnp.sin(jnp.sin(x @ w) @ w)

    plain, recomputed = (ja.trace_tape(f, floats(16, 16), floats(64, 16)) for f in (fn, jax.checkpoint(fn)))
    once = 2 * 64 * 16 * 16
    change = plain.diff(recomputed)
    assert matmuls(plain) == (2 * once, 3 * once) and matmuls(recomputed) == (2 * once, 5 * once)
    assert change.flops(kind="matmul") == 2 * once and change.residual_bytes == -3 * 4 * 64 * 16
    assert "-71%" in repr(change)


def test_bytes_of_a_matmul_a_lookup_and_one_layer_of_a_packed_stack():
    assert forward(jnp.matmul, floats(3, 8), floats(8, 5)).bytes() == 4 * (24 + 40 + 15)
    assert forward(lambda table, ids: table[ids], floats(10**6, 64), ints(2)).bytes() < 2 * 2 * 64 * 4 + 200
    stack = ja.quantize(normal(4, 256, 128), "int4")
    tape = ja.trace_tape(lambda x, w: ja.matmul(x, w, layer=1), floats(2, 256), stack)
    assert matmuls(tape) == (2 * 2 * 256 * 128,) * 2
    assert tape.bytes("forward", "matmul") == 256 * 128 * 4.5 / 8 + 4 * 2 * (256 + 128)


def test_accelerate_keeps_the_flops_and_cuts_the_bytes():
    params = mlp_params(256, 256, 128)
    x = jnp.ones((1, 256))
    change = forward(mlp, params, x).diff(forward(*ja.accelerate(mlp, params, x, weights="int8"), x))
    assert change.flops(kind="matmul") == 0 and change.bytes(kind="matmul") == -256 * 384 * (4 - 8.5 / 8)


def test_a_shard_map_counts_every_device():
    fn = jax.shard_map(lambda w, x: x @ w, mesh=mesh_of(4), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    tape = ja.trace_tape(fn, floats(8, 8), floats(16, 8))
    assert matmuls(tape) == (2048, 2048) and tape.statistics("kind")["collective"].entries == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_xla_counts_one_device_of_a_mesh(kind):
    w, x = (
        jax.device_put(jnp.ones((32, 32)), jax.NamedSharding(mesh_of(2, kind=kind), p))
        for p in (jax.P(), jax.P("data"))
    )
    tape = ja.trace_tape(lambda w, x: x @ w, w, x)
    assert [cost.flops for cost in tape.xla.values()] == pytest.approx([count / 2 for count in matmuls(tape)], rel=0.04)


def test_cond_takes_its_most_expensive_branch_and_says_so():
    tape = forward(lambda w, i: lax.switch(i, [jnp.sin, lambda w: w @ w @ w, lambda w: w @ w], w), floats(4, 4), 0)
    assert matmuls(tape)[0] == 256 and "counted branch 1 of 3, the most expensive" in repr(tape)


def foreign(w):
    return jax.ffi.ffi_call("foreign", w)(w)


def doubled(estimate):
    def kernel(x, out):
        out[...] = x[...] * 2

    return pl.pallas_call(kernel, floats(4, 4), cost_estimate=estimate)


@pytest.mark.parametrize(
    "fn",
    [
        foreign,
        doubled(None),
        lambda w: lax.while_loop(lambda w: w.sum() < 9, lambda w: w @ w, w),
        lambda w: lax.cond(w[0, 0] > 0, foreign, jnp.sin, w),
        lambda w: lax.scan(lambda w, _: (jax.jit(foreign)(w), None), w, length=2)[0],
    ],
)
def test_what_cannot_be_known_is_marked_in_every_total(fn):
    tape = forward(lambda w: fn(w @ w), floats(4, 4))
    assert any(entry.flops is None for entry in tape) and "+ ?" in repr(tape) and "+ unknown" in tape.to_text()
    for total in (tape.flops, tape.bytes, lambda: tape.flops("forward", "matmul")):
        with pytest.warns(UserWarning, match=r"not exact: .*test_counts\.py"):
            assert not total().exact and total() >= 128 and str(total()).endswith("+ unknown")
    assert not tape.diff(tape).flops().exact and not tape.statistics("phase", kind="matmul")["forward"].flops.exact


def test_a_pallas_estimate_counts():
    tape = forward(doubled(pl.CostEstimate(flops=16, transcendentals=0, bytes_accessed=128)), floats(4, 4))
    assert (tape.flops(), tape.bytes()) == (16, 128)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: jnp.tanh(x) * 2, 2 * 256),
        (lambda x: x.max(0), 256),
        (lambda x: lax.sort(x), 256 * 4),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2)), 256),
        (lambda x: lax.fft(x.astype(jnp.complex64), "FFT", (16,)), 16 * 5 * 16 * 4),
        (lambda x: lax.linalg.lu(x)[0], 2 * 16**3 // 3),
        (lambda x: lax.linalg.triangular_solve(x, x[:, :2], left_side=True), 2 * 256),
    ],
)
def test_other_primitives_follow_their_textbook_counts(fn, expected):
    assert forward(fn, floats(16, 16)).flops() == expected


def test_everyday_functions_have_a_known_cost():
    def fn(x, key):
        y = (
            jnp.linalg.solve(x, x)
            + jnp.diag(jnp.diag(x))
            + jnp.tile(x[0], (16, 1))
            + jnp.cumsum(x, 0)
            + jnp.stack([*x])
        )
        y += (
            jax.random.normal(jax.random.split(key)[0], x.shape) + x.at[jnp.argsort(x[0])].add(1) + ja.rms_norm(x, x[0])
        )
        y += jnp.interp(x, x[0], x[1]) + jnp.searchsorted(x[0], x)
        return nnx.max_pool(jax.nn.softplus(y)[..., None], (2, 2)), lax.top_k(jnp.roll(y, 1), 2), jnp.linalg.norm(y)

    assert ja.trace_tape(fn, floats(16, 16), jax.random.key(0)).flops().exact


def test_the_cost_stage_agrees_with_the_tape():
    def fn(params, x):
        x = three_steps(params["stack"], x)
        return lax.cond(x.sum() > 0, lambda: x @ params["small"] @ params["small"], lambda: jnp.sin(x))

    params = {"stack": floats(3, 4, 4), "small": floats(4, 4)}
    x = floats(4, 4)
    graph = ja.stages.cost()(ja.trace_graph(fn, params, x))
    assert [node.metadata["cost.flops"] for node in graph.nodes if node.path] == [384, 128, 128]
    tape = forward(fn, params, x)
    assert sum(node.metadata["cost.flops"] for node in graph.nodes) == tape.flops() and "FLOPs" in repr(graph)
    assert sum(node.metadata["cost.bytes"] for node in graph.nodes) == tape.bytes()
    endless = ja.trace_graph(lambda w, x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x), x, x)
    assert not any(node.metadata["cost.exact"] for node in ja.stages.cost()(endless).nodes)
