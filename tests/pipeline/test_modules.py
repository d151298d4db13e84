"""`accelerate_module` with further methods, and with Keras."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxaccel as ja
from tests.oracles import error, normal

X = normal(4, 64)


class Autoencoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.down = nnx.Linear(64, 96, rngs=rngs)
        self.up = nnx.Linear(96, 64, rngs=rngs)
        self.filter = nnx.Conv(64, 64, 3, rngs=rngs)
        self.table = nnx.Embed(50, 64, rngs=rngs)
        self.calls = nnx.Variable(jnp.int32(0))

    def encode(self, x):
        self.calls[...] += 1
        return self.down(self.filter(x) + self.table(jnp.arange(len(x))))

    def decode(self, z):
        return self.up(z)

    def __call__(self, x):
        return jnp.tanh(self.encode(x))


def test_further_methods_are_packed_jitted_and_carry_state():
    model = Autoencoder()
    z = normal(4, 96)
    fast = ja.accelerate_module(model, X, methods={"encode": (X,), "decode": (z,)})
    assert fast.accelerated.report.packed_share == 1 and fast.calls[...] == 0
    for name, x in (("__call__", X), ("encode", X[:3]), ("decode", z)):
        assert 0 < error(getattr(fast, name)(x), getattr(model, name)(x)) < 0.02
    assert fast.calls[...] == 2
    assert "jaxaccel_convolution" in fast.accelerated.lower(fast, X).as_text()


def test_the_error_of_a_further_method_is_held_too():
    model = Autoencoder()
    z = normal(4, 96)
    z[:, 7] = 3000
    model.up.kernel[...] = model.up.kernel[...].at[7].set(0)
    fast = ja.accelerate_module(model, X, methods={"decode": (z,)})
    assert fast.up.kernel.get_value().activations == "float" and error(fast.decode(z), model.decode(z)) < 0.02


def test_any_other_use_of_a_packed_weight_says_what_to_do():
    fast = ja.accelerate_module(Autoencoder(), X, exclude=["up/*"])
    weight = fast.down.kernel.get_value()
    uses = [
        lambda: fast.encode(X),
        lambda: fast.down(X),
        lambda: fast.table(jnp.arange(2)),
        lambda: jnp.asarray(X) @ weight,
    ]
    for use in [*uses, lambda: jnp.dot(X, weight), lambda: np.asarray(weight), lambda: weight.T, lambda: 2 * weight]:
        with pytest.raises(TypeError, match=r"with_packed_weights.*methods="):
            use()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"encoder": (X,)}, "no further method 'encoder'"),
        ({"encode": X}, "must be a tuple"),
        (["encode"], "must map each name"),
        ({"encode": (jax.ShapeDtypeStruct(X.shape, X.dtype),)}, "needs values"),
    ],
)
def test_bad_methods_are_refused(methods, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.accelerate_module(Autoencoder(), X, methods=methods)


@jax.numpy_rank_promotion("allow")
def test_a_keras_model_is_accelerated_in_one_call():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    stem = [layers.Conv2D(32, 5, name="stem"), layers.BatchNormalization(), layers.ReLU(6), layers.MaxPool2D()]
    rest = [layers.DepthwiseConv2D(3), layers.Conv2DTranspose(16, 3, 2, name="up"), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((16, 16, 3)), *stem, *rest, layers.Dense(8)], name="net")
    model.layers[0].trainable = False
    x = normal(2, 16, 16, 3)
    fast = ja.accelerate_module(model, x)
    assert {fast.params[f"net/{name}/kernel"].format for name in ("stem", "up")} == {"int8_channel"}
    assert error(fast(x), model(x)) < 0.03 and "net/stem/kernel" in str(fast.accelerated.report)
    with pytest.raises(ValueError, match="for inference"):
        fast(x, training=True)
    with pytest.raises(TypeError, match="accelerate_module"):
        ja.accelerate(model, x, x)
    with pytest.raises(TypeError, match=r"kernel is a Variable.*accelerate_module"):
        ja.accelerate(lambda p, x: x, {"kernel": model.layers[0].kernel}, x)
    with pytest.raises(ValueError, match="no weights yet"):
        ja.accelerate_module(layers.Dense(8), x)
