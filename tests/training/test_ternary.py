import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxaccel as ja
from jaxaccel.tracing.jaxprs import equations
from tests.models import LinenTransformer
from tests.oracles import error, normal

pytestmark = pytest.mark.filterwarnings("error")


def rounded(w):
    columns = []
    for column in np.asarray(w, np.float64).T:
        kept = np.abs(column) > 0.7 * np.abs(column).mean()
        columns.append(np.sign(column) * kept * (np.abs(column[kept]).mean() if kept.any() else 0))
    return np.stack(columns, axis=1)


def test_the_layer_rounds_and_its_gradient_passes_straight_through():
    layer = ja.TernaryLinear(100, 30, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x = normal(4, 100)
    layer.kernel[...] = layer.kernel[...].at[:, 0].set(0)
    y = x @ rounded(layer.kernel[...]) + 1
    assert error(layer(x), y) < 1e-6
    assert error(nnx.grad(lambda layer: jnp.sum(layer(x) ** 2))(layer)["kernel"][...], 2 * x.T @ y) < 1e-6


class Stack(nnx.Module):
    def __init__(self):
        self.first = ja.TernaryLinear(100, 128, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: ja.TernaryLinear(128, 128, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(1))
        )
        self.head = nnx.Linear(128, 128, rngs=nnx.Rngs(2))

    def __call__(self, x):
        run = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(run(self.first(x), self.layers))


def test_trained_layers_pack_without_loss_and_load_again(tmp_path):
    model = Stack()
    x = normal(4, 100)
    packed = ja.accelerate_module(model, x, activations="float")
    kernels = [layer.kernel.get_value() for layer in (packed.first, packed.layers, packed.head)]
    assert [kernel.format for kernel in kernels] == ["ternary", "ternary", "int8"]
    assert error(ja.dequantize(kernels[1])[1], rounded(model.layers.kernel[1])) < 1e-6
    assert error(packed(x), model(x)) < 0.01
    assert "abs" not in {e.primitive.name for e in equations(jax.make_jaxpr(lambda x: packed(x))(x))}
    ja.save_params(tmp_path / "m.safetensors", packed)
    assert error(ja.load_params(tmp_path / "m.safetensors", like=Stack()).first(x), model.first(x)) < 0.01


@pytest.mark.parametrize("scan_axis", [None, 1])
@pytest.mark.slow
def test_any_function_is_trained_as_it_will_run(scan_axis):
    model = LinenTransformer(scan_axis=scan_axis, layers=1 + bool(scan_axis))
    ids = np.arange(16).reshape(2, 8)
    with jax.numpy_rank_promotion("allow"):
        params = jax.jit(model.init)(jax.random.key(0), ids)
        aware = ja.ternary_aware(model.apply, exclude="*/out/*")
        fast, packed = ja.accelerate(
            aware, params, ids, weights="ternary", exclude=["*/out/*", "*Embed*", "*positions"], activations="float"
        )
        assert sum(w.format == "ternary" for w in fast.report.weights) == 5
        assert fast.report.output_error < 1e-5 < 0.05 < error(aware(params, ids), jax.jit(model.apply)(params, ids))
        assert error(ja.with_packed_weights(model.apply, activations="float")(packed, ids), aware(params, ids)) < 1e-5


def test_training_through_the_rounding_beats_rounding_afterwards():
    x = normal(256, 8) @ normal(8, 64, seed=1)
    y = x @ normal(64, 16, seed=2)
    tx = optax.adam(optax.cosine_decay_schedule(0.1, 300))

    def loss(w):
        return jnp.mean((x @ w - y) ** 2)

    def train(fn):
        def step(carry, _):
            updates, state = tx.update(jax.grad(fn)(carry[0]), carry[1])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (w := jnp.asarray(normal(64, 16, seed=3)), tx.init(w)), length=300)[0][0]

    assert loss(rounded(train(ja.ternary_aware(loss)))) < 0.5 * loss(rounded(train(loss)))


def test_a_weight_that_is_also_used_unrounded_stays_in_float():
    layer = ja.TernaryLinear(128, 128, rngs=nnx.Rngs(0))
    x = normal(4, 128)
    graph = ja.trace_graph(lambda layer, x: layer(x) @ layer.kernel[...], layer, x)
    assert not ja.stages.inference()(graph).plan and "do not all round it" in graph.parameters[1].obstacle


def test_a_function_with_nothing_to_round_warns():
    with pytest.warns(UserWarning, match="no weight to round"):
        ja.ternary_aware(jnp.add)(jnp.ones(3), 1)
