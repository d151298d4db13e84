import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxaccel as ja
from tests import oracles
from tests.oracles import error, normal


@pytest.mark.parametrize("shape", [(1,), (3, 37), (2, 150, 576), (0, 8)])
def test_rows_match_float64(implementation, shape):
    x = normal(*shape) * 0.01
    w = normal(shape[-1], seed=1)
    assert error(ja.rms_norm(x, w, epsilon=1e-4, implementation=implementation), oracles.rms_norm(x, w, 1e-4)) < 1e-6


def test_float16_squares_do_not_overflow(implementation):
    x = (normal(2, 64) * 1e4).astype(np.float16)
    y = ja.rms_norm(x, implementation=implementation)
    assert y.dtype == jnp.float16 and error(y, oracles.rms_norm(x, 1, 1e-6)) < 1e-3


def test_gradients_match_finite_differences():
    x, w, dx, dw = (normal(*shape, seed=i).astype(np.float64) for i, shape in enumerate([(3, 9), (9,)] * 2))
    grads = jax.grad(lambda x, w: jnp.sin(ja.rms_norm(x, w)).sum(), (0, 1))(x, w)
    ahead, behind = (np.sin(oracles.rms_norm(x + h * dx, w + h * dw, 1e-6)).sum() for h in (1e-6, -1e-6))
    assert np.vdot(grads[0], dx) + np.vdot(grads[1], dw) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


def test_vmap_over_rows_and_over_weights():
    x = normal(9, 4)
    w = normal(4, 9)
    assert error(jax.vmap(ja.rms_norm, (1, None))(x, w[0]), oracles.rms_norm(x.T, w[0], 1e-6)) < 1e-6
    assert error(jax.vmap(ja.rms_norm, (1, 0))(x, w), oracles.rms_norm(x.T, w, 1e-6)) < 1e-6


def test_a_weight_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"x: \[3, 9\], weight: \[8\]"):
        ja.rms_norm(normal(3, 9), normal(8))
