"""Each method against NumPy, and all of them against the budget for any shapes."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.tracing.jaxprs import equations
from jaxaccel.training.methods.rotated import Levels
from jaxaccel.training.methods.ternary import Ternary
from jaxaccel.training.methods.topk import TopK
from tests.oracles import error, normal
from tests.training.setups import METHODS, flat, gradients, mean, mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:with neither mesh")


def outputs(g, ratio, method, steps, **options):
    tx = ja.compress_gradients(ratio, method, **options)
    state = tx.init(g)
    for _ in range(steps):
        update, state = tx.update(g, state)
        yield np.asarray(update)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_powersgd_converges_to_the_truncated_svd(scale):
    left, right = (np.linalg.qr(normal(size, 30, seed=size))[0] for size in (60, 90))
    values = (0.6 ** np.arange(30)).astype(np.float32)
    *_, last = outputs(left * values @ right.T * np.float32(scale), 3.5 * 150 / 5400, "powersgd", 15, error_feedback=0)
    assert error(last / scale, left[:, :3] * values[:3] @ right[:, :3].T) < 1e-4


def test_powersgd_spends_a_large_budget_on_bands():
    g = np.concatenate([normal(256, 30, seed=i) @ normal(30, 512, seed=10 + i) for i in range(4)])
    *_, last = outputs(g, 0.2, "powersgd", 2, error_feedback=0)
    assert np.linalg.matrix_rank(g) == 120 and error(last, g) < 1e-4


def test_the_sketch_is_unbiased_and_follows_its_seed():
    g = normal(40, 50)
    estimates = list(outputs(g, 0.25, "vsa", 400, error_feedback=0))
    # Each value is bundled with at most 4 others, whose signs are random.
    assert error(np.mean(estimates, axis=0), g) < 1.1 * math.sqrt(4 / 400)
    assert np.array_equal(next(outputs(g, 0.25, "vsa", 1, error_feedback=0)), estimates[0])
    assert not np.array_equal(next(outputs(g, 0.25, "vsa", 1, error_feedback=0, seed=1)), estimates[0])


@pytest.mark.parametrize(("workers", "ratio"), [(1, 0.1), (2, 0.02), (4, 0.1)])
def test_ternary_rounding_is_unbiased(workers, ratio):
    mesh = mesh_of(workers)
    steps = 1000
    tx = ja.compress_gradients(ratio, "ternary", mesh=mesh)
    grads = gradients(mesh, {"w": (20, 50)})
    run = jax.jit(lambda s, grads: jax.lax.scan(lambda s, _: tx.update(grads, s)[::-1], s, length=steps)[1]["w"])
    estimates = np.asarray(run(tx.init({"w": jnp.zeros((20, 50))}), grads))
    # Without bias, the squared distance of the mean is the variance over the number of steps.
    distance = np.square(estimates.mean(axis=0) - mean(grads)["w"]).sum()
    assert distance < 1.2 * estimates.var(axis=0).sum() / steps


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("feedback", [0, 1])
def test_what_has_no_gradient_on_any_worker_does_not_move(method, feedback):
    mesh = mesh_of(4)
    grads = {name: np.array(x) for name, x in gradients(mesh, dict.fromkeys("abc", (48, 40))).items()}
    grads["a"][:] = grads["b"][:, 5:20] = grads["c"][:, :, 7] = 0
    grads["b"][:3, 30] = 0  # One worker still has a gradient for this row.
    tx = ja.compress_gradients(0.2, method, mesh=mesh, error_feedback=feedback)
    state = tx.init(mean(grads))
    moved = 0
    for _ in range(4):
        updates, state = tx.update(grads, state)
        moved = moved + np.abs(flat(updates))
    assert not moved[flat(mean(grads)) == 0].any()
    assert moved.reshape(3, 48, 40)[1, 30].any() or method == "topk"


@settings(max_examples=10)
@given(st.integers(1, 70_000), st.floats(0.0005, 0.9))
def test_topk_keeps_the_largest_values_of_each_block(size, ratio):
    code = TopK.fit([(size,)], int(size * ratio), 1)
    assume(code)
    x = normal(code.blocks, code.length)
    least = np.sort(np.abs(x))[:, -code.kept, None]
    decoded = jax.jit(lambda x: code.decode(code.encode(x)))(x)
    np.testing.assert_allclose(decoded, np.where(np.abs(x) >= least, x, 0), rtol=2**-8)


@settings(max_examples=10)
@given(st.integers(40, 70_000), st.sampled_from([0.2, 1 / 16, 0.04, 0.01, 0.001]))
def test_ternary_codes_hold_the_sign_of_each_groups_peak(size, ratio):
    code = Ternary.fit([(size,)], int(size * ratio), 1)
    assume(code)
    assert code.group == 1 or ratio < 1 / 16 or size < 1000
    rng = np.random.default_rng(size)
    shape = (code.blocks, code.group, code.length // code.group)
    is_peak = np.arange(code.group)[:, None] == rng.integers(code.group, size=(shape[0], 1, shape[2]))
    signs = is_peak * rng.integers(-1, 2, shape)
    signs[:, :, 0] = is_peak[:, :, 0]
    exact = (signs * 2.0 ** rng.integers(-20, 20, (code.blocks, 1, 1))).reshape(code.blocks, -1).astype(np.float32)
    noise = np.abs(exact).max(axis=1, keepdims=True) * rng.uniform(-0.01, 0.01, exact.shape) * (exact == 0)
    noise *= np.broadcast_to(signs.any(axis=1, keepdims=True), shape).reshape(exact.shape)
    decoded = jax.jit(lambda x: code.decode(code.encode(x)))((exact + noise).astype(np.float32))
    np.testing.assert_allclose(decoded, exact, rtol=1e-6)


shapes = st.lists(st.lists(st.sampled_from([1, 2, 7, 64, 129, 1024]), max_size=3).map(tuple), min_size=1, max_size=4)


@settings(max_examples=60)
@given(shapes, st.sampled_from(METHODS), st.sampled_from([0.9, 0.5, 0.1, 1 / 16, 0.01, 0.001]), st.integers(1, 4))
def test_what_goes_into_collectives_fits_the_budget(shapes, method, ratio, workers):
    size = sum(map(math.prod, shapes))
    assume(size > 256)
    tx = ja.compress_gradients(ratio, method, mesh=mesh_of(workers))
    params, grads = ([jax.ShapeDtypeStruct((*n, *s), jnp.float32) for s in shapes] for n in ((), (workers,)))
    try:
        state = jax.eval_shape(tx.init, params)
    except ValueError as raised:
        assert float(re.search(r"possible is ([\d.e-]+)", str(raised))[1]) > ratio
        return
    sent = [
        e for e in equations(jax.make_jaxpr(tx.update)(grads, state)) if e.primitive.name.startswith(("psum", "all_"))
    ]
    assert 0 < sum(x.aval.size for e in sent for x in e.invars) <= ratio * size + 1e-6


def test_topk_sends_rows_with_small_gradients_too():
    g = normal(64, 256) * np.logspace(0, -6, 64, dtype=np.float32)[:, None]
    sent = next(outputs(g, 0.05, "topk", 1))
    assert sent.any(axis=1).all()
    np.testing.assert_allclose(sent[sent != 0], g[sent != 0], rtol=2**-8)


def test_topk_remembers_values_until_their_turn_comes():
    g = normal(100, 100)
    delivered = np.mean(list(outputs(g, 0.01, "topk", 400)), axis=0)
    # With a feedback of 0.8, a tenth of the gradient would arrive.
    assert flat(delivered) @ flat(g) / (flat(g) @ flat(g)) > 0.4


@pytest.mark.parametrize(("levels", "least_error"), [(2, 0.3634), (3, 0.1902), (4, 0.1188), (9, 0.0307), (16, 0.0115)])
def test_levels_round_normal_values_nearly_as_well_as_is_published(levels, least_error):
    """The errors are those of the best evenly spaced levels (Max, 1960)."""
    code = Levels(64, 256, levels)
    x = normal(64, 256) * np.logspace(-8, 8, 64, dtype=np.float32)[:, None]
    decoded = np.float64(jax.jit(lambda x: code.decode(code.encode(x)))(x))
    assert np.mean(np.square(decoded - x).sum(axis=1) / np.square(x).sum(axis=1)) < 1.05 * least_error


def test_rotated_codes_are_unbiased_and_as_exact_in_small_rows_and_columns_as_in_large_ones():
    mesh = mesh_of(4)
    steps = 200
    shape = (96, 128)
    scales = np.outer(np.logspace(0, -5, 96), np.logspace(-3, 0, 128)).astype(np.float32)
    tx = ja.compress_gradients(0.12, "rotated", mesh=mesh)
    grads = np.asarray(gradients(mesh, {"w": shape})["w"])
    run = jax.jit(lambda s, grads: jax.lax.scan(lambda s, _: tx.update(grads, s)[::-1], s, length=steps)[1])
    errors = np.asarray(run(tx.init(jnp.zeros(shape)), grads * scales)) / scales - grads.mean(axis=0)
    variance = errors.var(axis=0)
    assert np.square(errors.mean(axis=0)).sum() < 1.2 * variance.sum() / steps
    assert max(variance.mean(axis=0).max(), variance.mean(axis=1).max()) < 0.5
