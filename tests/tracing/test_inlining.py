"""What a function says beside its arithmetic survives the rewriting, or is refused: donation and shardings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import NamedSharding, P
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import error, normal, weight

W = normal(256, 128, seed=1)
X = normal(4, 256)


def write(w, cache, x):
    return cache.at[: len(x)].add(x @ w)


def test_a_donated_argument_is_reused_by_calls_and_not_by_the_example():
    example = jnp.zeros((8, 128))
    fast, packed = ja.accelerate(jax.jit(write, donate_argnames="cache"), W, example, X)
    assert not example.is_deleted() and "tf.aliasing_output" in fast.lower(packed, example, X).as_text()
    for x, by_name in ((X, False), (X[:1], True)):
        cache = jnp.zeros((8, 128))
        result = fast(packed, cache=cache, x=x) if by_name else fast(packed, cache, x)
        assert cache.is_deleted() and error(result[: len(x)], x @ W) < 0.02


def test_the_rewriter_donates_in_just_the_calls_in_which_the_function_does():
    donating = jax.jit(write, donate_argnums=1)
    qw, values = weight("int8", 256, 128)
    apply = ja.with_packed_weights(lambda w, cache, x: (donating if len(x) == 1 else write)(w, cache, x))
    for rows in (1, 4, 1):
        cache = jnp.zeros((8, 128))
        assert error(apply(qw, cache, X[:rows])[:rows], X[:rows] @ values) < 0.02
        assert cache.is_deleted() == (rows == 1)


def test_a_donated_module_keeps_its_weights_and_leaves_the_original_alone():
    class Summing(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W))
            self.total = nnx.Variable(jnp.zeros((4, 128)))

    @nnx.jit(donate_argnums=0)
    def step(module, x):
        module.total[...] += x @ module.w[...]

    module = Summing()
    fast, packed = ja.accelerate(step, module, X)
    before = packed.total[...]
    for _ in range(2):
        fast(packed, X)
    assert before.is_deleted() and error(packed.total[...], 2 * X @ W) < 0.02 and not module.total[...].any()


def test_an_argument_that_is_read_after_an_inner_donation_is_kept():
    inner = jax.jit(write, donate_argnums=1)
    cache = jnp.zeros((8, 128))
    fast, packed = ja.accelerate(lambda w, cache, x: inner(w, cache, x) + cache, W, cache, X)
    fast(packed, cache, X)
    assert not cache.is_deleted()


def test_donation_with_a_batch_size_is_refused():
    step = jax.jit(lambda w, total, x: total + x @ w, donate_argnums=1)
    with pytest.raises(ValueError, match="batch_size is refused: the function donates"):
        ja.accelerate(step, W, jnp.zeros((4, 128)), X, batch_size=2)


def sharding(*spec, kind=AxisType.Auto):
    return NamedSharding(jax.make_mesh((4,), ("model",), (kind,)), P(*spec))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_weight_that_is_cast_keeps_its_sharding(kind):
    columns = sharding(None, "model", kind=kind)
    params = {"w": jax.device_put(W, columns)}
    fast, cast = ja.accelerate(lambda p, x: x @ p["w"], params, X, weights="bfloat16")
    assert cast["w"].values.sharding == columns and error(fast(cast, X), X @ W) < 0.01


def test_a_replicated_weight_stays_on_its_devices():
    _, packed = ja.accelerate(lambda w, x: x @ w, jax.device_put(W, sharding()), X)
    assert all(leaf.sharding.device_set == sharding().device_set for leaf in jax.tree.leaves(packed))


def two_layers(params, x):
    return x @ params["whole"] @ params["split"]


@pytest.mark.parametrize("how", ["in_shardings", "constraint"])
def test_a_weight_that_the_function_shards_is_packed_and_sharded(how):
    columns = sharding(None, "model")
    params = {"whole": W, "split": normal(128, 128)}
    fn = {
        "in_shardings": jax.jit(two_layers, in_shardings=({"whole": sharding(), "split": columns}, sharding())),
        "constraint": lambda p, x: two_layers(p | {"split": jax.lax.with_sharding_constraint(p["split"], columns)}, x),
    }[how]
    fast, packed = ja.accelerate(fn, params, X)
    split, whole = fast.report.weights
    assert (split.format, whole.format) == ("int8", "int8") and packed["split"].stack_shape == (4,)
    y = fast(packed, X)
    assert y.sharding.is_equivalent_to(columns, 2) and error(y, two_layers(params, X)) < 0.02


def test_the_sharding_of_a_result_is_kept():
    fast, packed = ja.accelerate(jax.jit(lambda w, x: x @ w, out_shardings=sharding("model")), W, X)
    assert packed.format == "int8" and fast(packed, X).sharding.is_equivalent_to(sharding("model"), 2)


@pytest.mark.filterwarnings("ignore:no node is accelerated")
def test_a_function_with_the_name_of_one_of_ours_keeps_its_own_meaning():
    @jax.jit
    def round_to_ternary(w):
        return jnp.where(jnp.abs(w) > 1.5 * jnp.abs(w).mean(0, keepdims=True), jnp.sign(w), 0)

    def fn(w, x):
        return x @ round_to_ternary(w)

    fast, packed = ja.accelerate(fn, W, X)
    assert error(fast(packed, X), fn(W, X)) < 1e-6
    qw, values = weight("ternary", 256, 128)
    assert error(ja.with_packed_weights(fn)(qw, X), fn(np.float32(values), X)) < 1e-6
