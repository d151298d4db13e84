import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxaccel as ja
from jaxaccel.formats.spec import FITTED
from tests.oracles import error, normal

X = normal(32, 128)
PARAMS = {"stack": normal(2, 128, 128, seed=1) / 11, "heads": normal(4, 32, 130, seed=2) / 11}


def fn(params, x):
    x = lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, params["stack"])[0]
    return jnp.einsum("bhd,hdo->bo", x.reshape(-1, 4, 32), params["heads"])


@pytest.mark.parametrize("format", [f if f == "int4" else pytest.param(f, marks=pytest.mark.slow) for f in FITTED])
def test_what_is_trained_packs_without_further_loss(format):
    aware = ja.quantization_aware(fn, format)
    fast, packed = ja.accelerate(aware, PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype), activations="float")
    assert {w.format for w in packed.values()} == {format} and max(w.error for w in fast.report.weights) < 1e-6
    assert error(fast(packed, X), aware(PARAMS, X)) < 2e-6 < 0.002 < error(aware(PARAMS, X), fn(PARAMS, X))
    assert "stablehlo.round_nearest_even" not in fast.lower(packed, X).as_text()


@pytest.mark.slow
def test_the_gradient_is_that_at_the_rounded_weights_and_training_beats_rounding_afterwards():
    x = normal(32, 256)
    target = normal(32, 128, seed=3)

    def loss(w):
        return jnp.mean((x @ w - target) ** 2)

    def rounded(w):
        return ja.dequantize(ja.quantize(w, "int4"))

    def train(loss):
        optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 200))

        def step(_, state):
            updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
            return state[0] + updates, moments

        return lax.fori_loop(0, 200, step, (start, optimizer.init(start)))[0]

    start = jnp.asarray(normal(256, 128, seed=4) / 16)
    aware = ja.quantization_aware(loss, "int4")
    assert error(jax.grad(aware)(start), jax.grad(loss)(rounded(start))) < 1e-5
    assert loss(rounded(train(aware))) < 0.8 * loss(rounded(train(loss)))


def test_a_weight_that_is_rounded_in_other_groups_than_it_would_be_packed_in_stays_in_float():
    aware = ja.quantization_aware(lambda w, x: jnp.einsum("bhd,hdo->bo", x, w), "int4")
    graph = ja.trace_graph(lambda w, x: aware(w.swapaxes(0, 1), x), normal(16, 4, 128), normal(2, 4, 16))
    assert "do not all round it to int4" in graph.parameters[0].obstacle


def test_an_unknown_format_is_named():
    with pytest.raises(ValueError, match="unknown format 'q5_k'"):
        ja.quantization_aware(np.dot, "q5_k")
