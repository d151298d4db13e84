import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jaxaccel as ja
from jaxaccel.tracing.jaxprs import equations
from jaxaccel.tracing.narrow import lacks_products, loss_scale
from tests.models import LinenTransformer, Stateful
from tests.oracles import error, normal
from tests.training.setups import flat

both = pytest.mark.parametrize(("dtype", "epsilon"), [("bfloat16", 2**-8), ("float16", 2**-11)])


def product_dtypes(fn, *args):
    products = ("dot_general", "conv_general_dilated")
    return {
        str(x.aval.dtype)
        for e in equations(jax.make_jaxpr(fn)(*args))
        if e.primitive.name in products
        for x in e.invars
    }


@both
def test_a_product_rounds_its_operands_and_nothing_else(dtype, epsilon):
    x = normal(8, 64)
    w = normal(64, 16, seed=1)
    c = normal(8, 16, seed=2)
    y, pull = jax.vjp(ja.mixed_precision(jnp.matmul, dtype), x, w)
    x, w, rounded = (a.astype(jnp.dtype(dtype)).astype(np.float64) for a in (x, w, c))
    for found, expected in zip((y, *pull(c)), (x @ w, rounded @ w.T, x.T @ rounded), strict=True):
        assert found.dtype == jnp.float32 and error(found, expected) < 1e-6


@both
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (LinenTransformer(width=32, scan_axis=0), np.arange(16).reshape(2, 8)),
        (linen.Conv(8, (3, 3), 2), normal(2, 9, 9, 4)),
    ],
)
@pytest.mark.slow
def test_every_product_of_both_passes_is_narrow(dtype, epsilon, model, x):
    with jax.numpy_rank_promotion("allow"):
        params = jax.jit(model.init)(jax.random.key(0), x)

        def loss(params):
            return jnp.mean(model.apply(params, x) ** 2)

        grad = jax.jit(jax.grad(ja.mixed_precision(loss, dtype)))
        assert product_dtypes(grad, params) == {"float32" if lacks_products(dtype) else dtype}
        assert epsilon / 100 < error(flat(grad(params)), flat(jax.jit(jax.grad(loss))(params))) < 8 * epsilon


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_float16_gradients_neither_vanish_nor_overflow(size):
    x = normal(8, 64)
    w = normal(64, 16)
    grad = jax.grad(ja.mixed_precision(lambda w: jnp.sum((x @ w) ** 2) * size, jnp.float16))(w)
    assert error(grad / size, 2 * x.T @ (x @ w)) < 2**-10


def test_the_scale_is_finite_for_any_gradient():
    for value in (0.0, 1e-45, 3e38, np.inf, np.nan):
        assert 0 < loss_scale(jnp.full(3, value)) < np.inf
    assert not jax.grad(ja.mixed_precision(lambda w: 0 * (w @ w).sum(), "float16"))(jnp.ones((4, 4))).any()


def test_products_that_need_float32_keep_it():
    def fn(x):
        return jnp.einsum("i,j->ij", x, x) + jnp.dot(x, x, precision=lax.Precision.HIGHEST)

    assert product_dtypes(ja.mixed_precision(fn), jnp.ones(4)) == {"float32"}


def test_nnx_state_is_carried_and_stays_float32():
    model = Stateful(nnx.Rngs(0))
    x = normal(8, 128)
    grads = nnx.grad(ja.mixed_precision(lambda model, x: jnp.mean(model(x) ** 2)))(model, x)
    assert grads["first"]["kernel"].dtype == model.norm.mean.dtype == jnp.float32
    assert error(model.norm.mean[...], 0.5 * (x @ model.first.kernel[...]).mean(axis=0)) < 2**-7


def test_another_dtype_is_refused():
    with pytest.raises(ValueError, match="'bfloat16' or 'float16', not 'float32'"):
        ja.mixed_precision(jnp.sum, jnp.float32)


@pytest.mark.parametrize(
    "wrap", [ja.mixed_precision, ja.with_packed_weights, lambda fn: ja.mixed_precision(jax.jit(fn))]
)
def test_a_functions_own_activations_hold_inside_another(wrap):
    w = normal(256, 128)
    x = normal(4, 256, seed=1)
    w[7], x[:, 7] = 0, 3000  # An outlier, beside which int8 loses the other inputs.
    packed = ja.quantize(w, "int8")
    expected = x @ np.float64(ja.dequantize(packed))
    assert error(wrap(ja.with_packed_weights(lambda w, x: x @ w, activations="float"))(packed, x), expected) < 1e-5
    assert error(wrap(ja.with_packed_weights(lambda w, x: x @ w))(packed, x), expected) > 0.1
