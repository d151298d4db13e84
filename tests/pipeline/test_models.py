import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxaccel as ja
from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from tests import models
from tests.oracles import error, normal

IDS = np.random.default_rng(0).integers(0, 500, (2, 7), np.int32)


def linen_case(module, x):
    return module.apply, jax.jit(module.init)(jax.random.key(0), x), x


CASES = {
    "mlp": lambda: (models.mlp, models.mlp_params(200, 256, 256, 10), normal(8, 200)),
    "linen": lambda: linen_case(models.LinenTransformer(), IDS),
    "linen, scanned": lambda: linen_case(models.LinenTransformer(scan_axis=0), IDS),
    "linen, scanned on axis 1": lambda: linen_case(models.LinenTransformer(scan_axis=1), IDS),
    "vit": lambda: linen_case(models.ViT(), normal(2, 32, 32, 3)),
    "nnx, scanned": lambda: (lambda model, x: model(x), models.NnxTransformer(nnx.Rngs(0)), IDS),
    "equinox": lambda: (lambda model, x: jax.vmap(model)(x), models.EquinoxModel(jax.random.key(0)), IDS),
}


@pytest.fixture(autouse=True)
def default_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def as_floats(packed):
    return jax.tree.map(lambda x: ja.dequantize(x) if is_packed(x) else x, packed, is_leaf=is_packed)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("weights", "weight_error"), [("auto", 0.0048), ("int4", 0.081)])
@pytest.mark.slow
def test_a_model_comes_out_packed_and_within_the_error_of_its_format(name, weights, weight_error):
    fn, params, x = CASES[name]()
    fast, packed = ja.accelerate(fn, params, x, weights=weights)
    floats = trees.arrays_by_path(params)
    after = trees.arrays_by_path(packed)
    matrices = {path: w.nbytes for path, w in floats.items() if w.ndim > 1}
    assert sum(size for path, size in matrices.items() if is_packed(after[path])) >= 0.95 * sum(matrices.values())
    y = fast(packed, x)
    # The errors of up to 16 products add as squares, each from its weight and from its rounded activations.
    assert error(y, fn(params, x)) < 4 * np.hypot(weight_error, 0.0055)
    assert error(y, fn(as_floats(packed), x)) < 4 * 0.0055
    assert fast.report.output_error == pytest.approx(error(y, fn(params, x)), rel=1e-2)
    # No weight is copied out as state.
    assert len(jax.tree.leaves(fast.lower(packed, x).out_info)) == 1


def test_cast_weights_stay_cast_in_a_module_that_scans_them():
    original = models.NnxTransformer(nnx.Rngs(0))
    model = ja.accelerate_module(original, IDS, weights="bfloat16")
    assert 1e-4 < error(model(IDS), original(IDS)) < 0.01 and model.layers.up.kernel.dtype == jnp.bfloat16


def test_a_module_carries_its_state_as_the_original_does():
    original = models.Stateful(nnx.Rngs(0))
    x = normal(16, 128) + 1
    model = ja.accelerate_module(original, x, weights="int8")
    assert isinstance(model, models.Stateful) and model.first.kernel is model.second.kernel
    assert not original.norm.mean[...].any() and not model.norm.mean[...].any()
    first = model(x)
    assert error(first, original(x)) < 0.02 and error(second := model(x), original(x)) < 0.02
    assert error(first, second) > 0.5 and error(model.norm.mean[...], original.norm.mean[...]) < 0.02
    assert error(nnx.jit(lambda model: model(x))(model), original(x)) < 0.02
    model.eval(), original.eval()
    assert error(model(x), original(x)) < 0.02 and np.array_equal(model(x), model(x))
    assert "first/kernel" in repr(model.accelerated.report)


def test_a_module_saves_its_shared_layer_once_and_loads(tmp_path):
    x = normal(16, 128)
    path = tmp_path / "model.safetensors"
    model = ja.accelerate_module(models.Stateful(nnx.Rngs(0)), x, weights="int8")
    model(x)
    ja.save_params(path, model)
    assert path.stat().st_size < 1.5 * model.first.kernel.get_value().nbytes
    loaded = ja.load_params(path, like=model)
    fresh = ja.accelerate_module(ja.load_params(path, like=nnx.eval_shape(lambda: models.Stateful(nnx.Rngs(1)))), x)
    expected = model(x)
    assert loaded.first.kernel is loaded.second.kernel
    assert np.array_equal(loaded(x), expected) and np.array_equal(fresh(x), expected)


def test_arguments_that_hold_state_are_updated_too():
    class Noisy(nnx.Linear):
        def __call__(self, x, *, rngs, scale):
            return super().__call__(x) + scale * jax.random.normal(rngs(), ())

    rngs = nnx.Rngs(5)
    model = ja.accelerate_module(
        Noisy(128, 128, rngs=nnx.Rngs(0)), x := normal(128), kwargs={"rngs": rngs, "scale": 1.0}
    )
    assert rngs.default.count[...] == 0
    assert (
        not np.allclose(model(x, rngs=rngs, scale=1.0), model(x, rngs=rngs, scale=1.0)) and rngs.default.count[...] == 2
    )


@pytest.mark.parametrize(
    "change",
    [lambda m, x: m.sow(nnx.Intermediate, "seen", x), lambda m, x: setattr(m, "in_features", m.in_features + 1)],
)
def test_a_change_that_cannot_be_carried_is_refused(change):
    class Changing(nnx.Linear):
        def __call__(self, x):
            change(self, x)
            return super().__call__(x)

    with pytest.raises(ValueError, match="attribute of a module"):
        ja.accelerate_module(Changing(128, 128, rngs=nnx.Rngs(0)), normal(128))


@pytest.mark.parametrize("inside", [True, False])
def test_lora_adapters_train_over_a_packed_module(inside):
    rngs = nnx.Rngs(0)
    x = normal(64, 128)
    if inside:
        model = ja.accelerate_module(nnx.Sequential(nnx.LoRALinear(128, 128, lora_rank=64, rngs=rngs), nnx.tanh), x)
    else:
        model = nnx.LoRA(128, 64, 128, base_module=ja.accelerate_module(nnx.Linear(128, 128, rngs=rngs), x), rngs=rngs)
    assert sum(map(is_packed, trees.arrays_by_path(model).values())) == 1
    target = model(x) * 0.5
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss_of = nnx.value_and_grad(
            lambda m: jnp.square(m(x) - target).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )
        loss, grads = loss_of(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 5


def test_a_variable_that_holds_a_container_is_carried():
    class Counting(nnx.Linear):
        def __call__(self, x):
            self.seen["calls"] += 1
            return super().__call__(x)

    module = Counting(128, 128, rngs=nnx.Rngs(0))
    x = normal(128)
    module.seen = nnx.Cache({"calls": jnp.zeros(())})
    model = ja.accelerate_module(module, x)
    model(x), model(x)
    assert (model.seen["calls"], module.seen["calls"]) == (2, 0)


def test_modules_that_are_no_trees_are_refused(tmp_path):
    class Opaque(nnx.Module, pytree=False):
        pass

    model = models.Stateful(nnx.Rngs(0))
    model.extra = nnx.data(Opaque())
    for action in (
        lambda: ja.accelerate_module(model, normal(2, 128)),
        lambda: ja.save_params(tmp_path / "file", model),
    ):
        with pytest.raises(TypeError, match="Opaque is neither an array nor a pytree"):
            action()
    model.extra = nnx.data([model])
    with pytest.raises(ValueError, match="reference to itself"):
        ja.accelerate_module(model, normal(2, 128))


def test_linen_boxes_are_no_step_of_a_path_and_mutable_variables_come_back_packed(tmp_path):
    boxed = linen.Dense(128, kernel_init=linen.with_partitioning(linen.initializers.lecun_normal(), (None, None)))
    apply, params, x = linen_case(linen.Sequential([boxed, linen.Dense(128)]), normal(2, 128))
    fast, packed = ja.accelerate(apply, params, x, kwargs={"mutable": True}, rules={"*0/kernel": "int4"})
    y, returned = fast(packed, x, mutable=True)
    assert [w.format for w in trees.arrays_by_path(returned).values() if is_packed(w)] == ["int4", "int8"]
    ja.save_params(tmp_path / "file", returned)
    for like in (None, params):
        assert error(fast(ja.load_params(tmp_path / "file", like), x), y) < 1e-6
