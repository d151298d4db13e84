"""The arithmetic of calibration, against textbook forms in float64."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.calibration import budget
from jaxaccel.calibration.gptq import round_with_feedback
from jaxaccel.calibration.hessian import Hessian
from jaxaccel.formats.spec import FITTED, FORMATS
from tests.calibration.cases import WIDTH, correlated, matrix
from tests.oracles import error, normal


def hessian_of(x, format, rotated=False):
    """Returns ours, its factor, and the damped matrix that this stands for."""
    moments = x.T @ x / np.float32(np.square(x).sum(axis=0).mean())
    hessian = Hessian(moments, FORMATS[format].padded_inputs(x.shape[1]), rotated)
    sizes = np.float64(np.diag(moments))
    return hessian, hessian.factor(0.01), moments + 0.01 * np.diag(sizes + np.median(sizes[sizes > 0]))


def feedback_of(x, format):
    hessian, factor, _ = hessian_of(x, format)
    return hessian.feedback(factor)


def test_the_codes_are_those_of_optimal_brain_quantization():
    """That removes one input at a time from the inverse Hessian, with no Cholesky factor."""
    w = matrix(0)
    hessian, factor, damped = hessian_of(correlated(0), "int8_channel")
    feedback = hessian.feedback(factor)
    actual = ja.dequantize(round_with_feedback(w, feedback, "int8_channel"))

    inverse = np.linalg.inv(damped)
    step = np.abs(w).max(axis=0) / 127
    left = np.float64(w)
    for i in feedback.order:
        rounded = np.clip(np.round(left[i] / step), -128, 127) * step
        left -= np.outer(inverse[:, i] / inverse[i, i], left[i] - rounded)
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    # A near tie may fall either way, and changes the rest of its column.
    assert np.mean(np.all(np.abs(actual - left) < step / 100, axis=0)) > 0.95


@pytest.mark.parametrize("rotated", [False, True])
def test_the_solver_inverts_the_damped_hessian_in_either_basis(rotated):
    x = correlated(0)[:, :100] * np.float32([1000] + [1] * 98 + [0])
    hessian, factor, damped = hessian_of(x, "q4_k", rotated)
    right = normal(100, 3)
    assert error(hessian.solve(factor, right), np.linalg.solve(damped, right)) < 1e-5


@pytest.mark.slow
@settings(max_examples=10)
@given(st.sampled_from(FITTED), st.sampled_from([(33, 7), (100, 130)]), st.sampled_from([1e-25, 1.0, 1e25]))
def test_feedback_lowers_the_error_of_any_format_at_any_size(format, shape, scale):
    x = correlated(0)[:, : shape[0]]
    w = normal(*shape) * np.float32(scale)
    w[:, 3] = 0
    values = np.float64(ja.dequantize(round_with_feedback(w, feedback_of(x, format), format)))
    plain = np.float64(ja.dequantize(ja.quantize(w, format)))
    assert not values[:, 3].any() and error(x @ values, x @ np.float64(w)) < 0.9 * error(x @ plain, x @ np.float64(w))


def test_without_correlations_feedback_is_as_good_as_plain_rounding():
    w = matrix(0)
    plain = error(ja.dequantize(ja.quantize(w, "int4")), w)
    feedback = feedback_of(np.eye(WIDTH, dtype=np.float32), "int4")
    assert error(ja.dequantize(round_with_feedback(jnp.asarray(w), feedback, "int4")), w) < 1.01 * plain


_OPTIONS = st.lists(st.tuples(st.integers(0, 1000), st.floats(0, 1)), min_size=1, max_size=4)


@given(st.lists(_OPTIONS, max_size=4), st.integers(0, 2000))
def test_the_budget_finds_what_trying_every_plan_finds(weights, spare):
    options = {
        str(i): [budget.Option(str(j), *option) for j, option in enumerate(own)] for i, own in enumerate(weights)
    }
    max_bytes = sum(min(own)[0] for own in weights) + spare
    plans = (plan for plan in itertools.product(*weights) if sum(size for size, _ in plan) <= max_bytes)
    chosen = [weights[int(path)][int(format)] for path, format in budget.allocate(options, max_bytes).items()]
    assert len(chosen) == len(weights) and sum(size for size, _ in chosen) <= max_bytes
    assert sum(loss for _, loss in chosen) <= min(sum(loss for _, loss in plan) for plan in plans) + 1e-12


def test_a_large_budget_problem_comes_within_a_thousandth_of_its_lower_bound():
    random = np.random.default_rng(0)
    sizes = random.integers(10**5, 10**6, (200, 1)) * np.arange(4, 8)
    losses = np.exp(random.normal(size=(200, 1))) * 4.0 ** -np.arange(4)
    options = {str(i): list(map(budget.Option, "0123", sizes[i].tolist(), losses[i].tolist())) for i in range(200)}
    max_bytes = int(sizes[:, 1].sum())
    formats = budget.allocate(options, max_bytes)
    chosen = np.arange(200), [int(formats[str(i)]) for i in range(200)]
    bound = max(
        (losses + price * sizes).min(axis=1).sum() - price * max_bytes for price in np.geomspace(1e-8, 1e-5, 999)
    )
    assert sizes[chosen].sum() <= max_bytes and losses[chosen].sum() < 1.001 * bound
