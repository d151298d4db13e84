import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

import jaxaccel as ja
from tests.models import NnxTransformer, Stateful
from tests.oracles import error, normal
from tests.training.setups import (
    agree_on_all_devices,
    assert_close,
    flat,
    mean,
    mesh_of,
    regression,
    regression_batch,
    regression_params,
)

both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


@both_kinds
def test_each_worker_gets_the_gradient_of_its_own_examples_and_only_the_loss_is_sent(kind):
    params = regression_params()
    x, y = regression_batch(0)
    fn = ja.worker_value_and_grad(regression, mesh_of(4, kind=kind))
    loss, grads = fn(params, (x, y))
    assert error(loss, regression(params, (x, y))) < 1e-6
    expected = jax.grad(regression)(params, (x[16:24], y[16:24]))
    assert error(flat(jax.tree.map(lambda g: np.asarray(g)[2], grads)), flat(expected)) < 1e-5
    assert ja.wire_bytes(fn, params, (x, y)).sent == 6


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = Stateful(rngs), nnx.Linear(128, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x))


@both_kinds
@pytest.mark.parametrize("local", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ordinary_nnx_loop_changes_two_lines(kind, local):
    mesh = mesh_of(4, kind=kind)
    model = Classifier(nnx.Rngs(0))
    nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh, jax.P())))
    tx = optax.chain(ja.compress_gradients(0.1, mesh=mesh), optax.adamw(1e-2))  # the first line
    tx = ja.local_steps(optax.adamw(1e-2), 4, 0.05, mesh=mesh) if local else tx
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def loss_fn(model, x, labels):
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    @nnx.jit
    def step(model, optimizer, x, labels):
        extra = {"opt_state": optimizer.opt_state} if local else {}
        (loss, logits), grads = ja.worker_value_and_grad(loss_fn, mesh, has_aux=True)(model, x, labels, **extra)
        optimizer.update(model, grads)
        return loss, logits

    x = normal(64, 128)
    batch = jax.device_put((x, x[:, :3].argmax(axis=1)), jax.NamedSharding(mesh, jax.P("data")))
    expected_mean = 0.5 * (x @ np.asarray(model.body.first.kernel[...])).mean(axis=0)
    first, logits = step(model, optimizer, *batch)
    assert logits.shape == (64, 3) and error(model.body.norm.mean[...], expected_mean) < 1e-5
    for _ in range(23):
        last = float(step(model, optimizer, *batch)[0])
    assert last < 0.3 * first and model.body.dropout.rngs.count[...] == 24
    assert model.body.second is model.body.first and agree_on_all_devices(nnx.state(model))
    size = flat(nnx.state(model, nnx.Param)).size
    assert ja.wire_bytes(step, model, optimizer, *batch).sent < 6 * ((0.2 if local else 0.1) * size + 2 * 128 + 1)


@pytest.mark.parametrize("per_worker", [False, True])
@pytest.mark.parametrize("source", ["module", "rngs", "key", "raw key", "closed over", "step", "in a loop"])
def test_each_example_and_each_step_has_its_own_dropout(source, per_worker):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    rngs = nnx.Rngs(1)
    closed = jax.random.key(2)

    def mask(random, x):
        if source == "module":
            return random(x)
        if source == "in a loop":
            return jax.lax.fori_loop(0, 2, lambda i, _: jax.random.uniform(jax.random.key(random + i), x.shape), 0 * x)
        key = {"rngs": lambda: random(), "closed over": lambda: jax.random.fold_in(closed, random)}
        key["step"] = lambda: jax.random.key(random)
        return jax.random.bernoulli(key.get(source, lambda: random)(), 0.5, x.shape) * x

    def loss_fn(w, x, random):
        dropped = mask(random, x)
        return (dropped @ w).sum(), dropped

    fn = ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True, per_worker=per_worker)
    masks = []
    for step in range(2):
        random = {"module": dropout, "rngs": rngs, "key": jax.random.key(step), "raw key": jax.random.PRNGKey(step)}
        masks += list(np.asarray(fn(jnp.ones(64), jnp.ones((8, 64)), random.get(source, np.int32(step)))[0][1]))
    assert len({mask.tobytes() for mask in masks}) == 16


def test_a_number_that_changes_is_traced_unless_its_value_is_needed():
    traces = []

    def loss_fn(w, x, scale, options):
        traces.append(scale)
        # The last factor is 1 only in Python's arithmetic.
        return (x * w[None])[:, : options["width"]].sum() * scale * (options["large"] ** 2 / 1e12)

    fn = ja.worker_value_and_grad(loss_fn, mesh_of(2))
    w = jnp.ones(4)
    x = jnp.ones((2, 4))

    def count_traces(scales, width):
        traces.clear()
        for scale in scales:
            assert float(fn(w, x, scale, {"width": width, "large": 10**6})[0]) == pytest.approx(2 * width * scale)
        return len(traces)

    assert count_traces([0.1, 0.2, 0.3, 0.4], width=4) == 2
    assert count_traces([1, 2, 3], width=4) == 1
    count_traces([0.5], width=3)
    assert count_traces([0.6, 0.7], width=3) == 0


def test_a_number_whose_value_is_needed_leaves_the_others_traced():
    traces = []

    def loss_fn(w, x, width, step):
        assert isinstance(width, int)
        traces.append(width)
        return (x @ w)[:, :width].sum() * step

    fn = ja.worker_value_and_grad(loss_fn, mesh_of(2))
    w = jnp.ones((1, 4))
    x = jnp.ones((2, 1))
    assert [float(fn(w, x, width, step)[0]) for width, step in [(1, 1), (2, 2), (2, 3)]] == [2, 8, 12]
    traces.clear()
    assert float(fn(w, x, 2, 4)[0]) == 16 and not traces


def test_a_float_among_the_parameters_is_trained():
    def loss_fn(p, x):
        return (x @ p["w"]).mean() * p["temperature"]

    params = {"w": normal(3), "temperature": 2.0}
    x = normal(4, 3)
    grads = ja.worker_value_and_grad(loss_fn, mesh_of(2))(params, x)[1]
    assert_close(mean(grads), jax.jit(jax.grad(loss_fn))(params, x))


def test_a_float_that_is_branched_on_keeps_its_value():
    fn = ja.worker_value_and_grad(lambda w, x, rate: (x @ w).mean() * (rate if rate > 0 else 7), mesh_of(2))
    assert [float(fn(jnp.ones(1), jnp.ones((2, 1)), rate)[0]) for rate in (0.5, 0.0, 2.0)] == [0.5, 7, 2]


class Normalized(nnx.Module):
    def __init__(self, **options):
        self.linear = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0), **options)

    def __call__(self, x, mask=None):
        return jnp.tanh(self.norm(self.linear(x), mask=mask))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, nnx.remat], ids=["plain", "jit", "remat"])
@pytest.mark.parametrize("fast_variance", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_batch_statistics_stay_on_their_worker_while_the_loss_is_joined(wrap, fast_variance):
    x = normal(16, 6)
    weights = np.arange(16, dtype=np.float32)

    def weighted_sum(model, x, weights):
        return wrap(lambda model, x: model(x))(model, x).sum(axis=1) @ weights

    def loss_fn(model, x, weights):
        return weighted_sum(model, x, weights) / weights.sum()

    model, *copies = (Normalized(use_fast_variance=fast_variance) for _ in range(5))
    alone = map(nnx.value_and_grad(weighted_sum), copies, np.split(x, 4), np.split(weights, 4))
    expected = jax.tree.map(lambda *parts: sum(parts) / weights.sum(), *alone)
    fn = ja.worker_value_and_grad(loss_fn, mesh_of(4))
    loss, grads = fn(model, x, weights)
    assert_close((loss, mean(grads)), expected)
    assert_close(model.norm.var[...], np.mean([copy.norm.var[...] for copy in copies], axis=0))
    assert ja.wire_bytes(fn, model, x, weights).sent == 6 * (2 + 2 * 6)


def test_the_batch_statistics_of_equinox_stay_on_their_worker():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def loss_fn(w, state, x):
        y, state = jax.vmap(norm, (0, None), (0, None), "batch")(x @ w, state)
        return (y**3).mean(), state

    w = normal(3, 3)
    x = normal(8, 3, seed=1)
    grads = ja.worker_value_and_grad(loss_fn, mesh_of(2), has_aux=True, replicated=1)(w, state, x)[1]
    alone = jax.jit(jax.grad(loss_fn, has_aux=True))
    assert_close(grads, np.stack([alone(w, state, part)[0] for part in np.split(x, 2)]))


def test_masked_batch_statistics_are_those_of_the_whole_batch():
    x = normal(8, 6)
    mask = np.arange(8)[:, None] < 5

    def loss_fn(model, x, mask):
        return jnp.square(model(x, mask)).mean(where=mask)

    model = Normalized()
    alone = Normalized()
    loss, grads = ja.worker_value_and_grad(loss_fn, mesh_of(4))(model, x, mask)
    assert_close((loss, mean(grads), model), (*nnx.value_and_grad(loss_fn)(alone, x, mask), alone))


def test_statistics_that_are_only_reported_are_those_of_the_whole_batch():
    center = normal(3, seed=2)
    scale = normal(3, seed=3)
    weights = normal(8, seed=4)

    def loss_fn(w, x):
        h = x @ w
        average = h.mean(axis=0)
        spread = jnp.square(h - average)
        return spread.mean(), (average - center, average * scale + center, spread.sum(axis=1) * weights)

    with jax.numpy_rank_promotion("allow"):
        args = normal(5, 3), normal(8, 5, seed=1)
        value, grads = ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True)(*args)
        assert_close((value, mean(grads)), jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(*args))


@pytest.mark.parametrize(
    "running",
    [
        lambda old, new: old + 0.1 * (new - old),
        lambda old, new: old - (old - new) / 10,
        lambda old, new: old * 0.9 + new,
    ],
)
def test_a_running_average_in_any_form_keeps_its_statistic_on_the_worker(running):
    old = jnp.ones(3)

    def loss_fn(w, x):
        average = (x * w).mean(axis=0)
        return jnp.square(x * w - average[None]).mean(), running(old, average)

    x = normal(8, 3)
    (loss, _), _ = ja.worker_value_and_grad(loss_fn, mesh_of(2), has_aux=True)(np.float32(1), x)
    assert_close(loss, x.reshape(2, 4, 3).var(axis=1).mean())


def test_aux_is_what_one_device_would_give():
    def loss_fn(w, x, step):
        y = x @ w
        return y.mean(), {
            "y": y,
            "by time": y.T,
            "mean": y.mean(0),
            "positive": (y > 0).sum(),
            "next": step + 1,
            "rows": jnp.int32(len(x)),
        }

    args = jnp.asarray(normal(5, 2)), normal(8, 5, seed=1), jnp.int32(3)
    (_, aux), _ = ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True)(*args)
    chex.assert_trees_all_close(aux, loss_fn(*args)[1], rtol=1e-5, strict=True)


@pytest.mark.parametrize("per_worker", [False, True])
def test_metrics_add_up_and_statistics_survive_a_bad_batch(per_worker):
    model = Stateful(nnx.Rngs(0))
    average = nnx.metrics.Average()
    x = normal(8, 128)

    def loss_fn(model, average, x):
        average.update(values=x[:, 0])
        return model(x).mean()

    x[5, 1] = np.inf
    ja.worker_value_and_grad(loss_fn, mesh_of(4), per_worker=per_worker)(model, average, x)
    assert (
        average.count[...] == 8 and error(average.total[...], x[:, 0].sum()) < 1e-6 and not model.norm.mean[...].any()
    )


def test_a_batch_in_the_closure_draws_a_warning():
    x = jnp.ones((4, 3))
    mesh = mesh_of(2)
    with pytest.warns(UserWarning, match="no batch to split"):
        jax.eval_shape(ja.worker_value_and_grad(lambda w: (x @ w).mean(), mesh), x[0])


def test_linen_batch_statistics_are_a_replicated_argument():
    model = linen.BatchNorm(use_running_average=False, momentum=0.0)
    x = normal(8, 12)
    variables = model.init(jax.random.key(0), x)

    def loss_fn(params, stats, x):
        y, new = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return y.mean(), new["batch_stats"]

    args = variables["params"], variables["batch_stats"], x
    (_, stats), _ = ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True, replicated="stats")(*args)
    assert error(stats["mean"], x.mean(axis=0)) < 1e-6
    with pytest.raises(ValueError, match=r"12 in argument 1 mean, 8 in argument 2; .* replicated="):
        ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True)(*args)
    with pytest.raises(ValueError, match="no argument 'batch_stats'; it takes params, stats, x"):
        ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True, replicated="batch_stats")


@pytest.mark.slow
def test_weights_that_pass_through_nnx_transformations_are_not_sent():
    model = NnxTransformer(nnx.Rngs(0))
    ids = np.arange(32).reshape(4, 8)
    wrt = nnx.All(nnx.Param, nnx.PathContains("up"))

    def loss_fn(model, ids):
        return jnp.mean(model(ids) ** 2)

    fn = ja.worker_value_and_grad(loss_fn, mesh_of(2), wrt=wrt)
    expected = nnx.jit(nnx.grad(loss_fn, argnums=nnx.DiffState(0, wrt)))(model, ids)
    assert ja.wire_bytes(fn, model, ids).sent == 4
    grads = fn(model, ids)[1]
    assert jax.tree.structure(grads) == jax.tree.structure(expected) and error(flat(mean(grads)), flat(expected)) < 1e-5


def test_equinox_and_a_recurrence_that_starts_from_zeros():
    model = eqx.nn.MLP(6, 6, 8, 1, key=jax.random.key(0))
    x = normal(4, 3, 6)

    def loss_fn(model, x):
        return jax.lax.scan(lambda h, x: (jax.vmap(model)(h + x), None), jnp.zeros((len(x), 6)), x.swapaxes(0, 1))[
            0
        ].mean()

    grads = ja.worker_value_and_grad(loss_fn, mesh_of(4))(model, x)[1]
    expected = eqx.filter_grad(loss_fn)(model, x)
    assert jax.tree.structure(grads) == jax.tree.structure(expected) and error(flat(mean(grads)), flat(expected)) < 1e-5


@pytest.mark.parametrize("local", [False, True])
def test_an_equinox_step_with_an_optimizer_that_takes_the_loss(local):
    model = eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))
    mesh = mesh_of(2)
    inner = optax.chain(optax.adamw(1e-3), optax.contrib.reduce_on_plateau())
    tx = ja.local_steps(inner, 2, 0.1, mesh=mesh) if local else ja.compress_gradients(0.2, mesh=mesh, inner=inner)

    @eqx.filter_jit
    def step(model, state, x):
        loss, grads = ja.worker_value_and_grad(lambda m, x: jax.vmap(m)(x).mean(), mesh)(model, x, opt_state=state)
        return tx.update(grads, state, model, value=loss)

    assert (
        0
        < ja.wire_bytes(step, model, tx.init(eqx.filter(model, eqx.is_array)), normal(4, 32)).sent
        <= 0.2 * 4 * 2112 + 4
    )


@both_kinds
def test_tensor_parallel_weights_stay_sharded(kind):
    if kind == jax.sharding.AxisType.Explicit and jax.__version_info__ < (0, 11):
        pytest.skip("this JAX gathers explicit axes around a partly manual shard_map")
    mesh = mesh_of(2, 2, kind=kind)
    w = normal(64, 128)
    x = normal(8, 64)
    args = [
        jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in ((w, jax.P(None, "model")), (x, jax.P("data")))
    ]
    fn = ja.worker_value_and_grad(lambda w, x: jnp.mean((x @ w) ** 2), mesh)
    grads = fn(*args)[1]
    assert grads.addressable_data(0).shape == (1, 64, 64) and ja.wire_bytes(fn, *args).sent <= 8
    assert error(mean(grads), 2 * x.T @ (x @ w) / 1024) < 1e-5


def test_adapters_over_packed_weights():
    base = ja.quantize(normal(64, 128), "int8")
    x = normal(8, 64)
    loss_fn = ja.with_packed_weights(lambda p, x: jnp.mean((x @ p["base"] + x @ p["extra"]) ** 2), activations="float")
    grads = ja.worker_value_and_grad(loss_fn, mesh_of(2))({"base": base, "extra": jnp.zeros((64, 128))}, x)[1]
    assert grads["base"] is None and error(mean(grads)["extra"], 2 * x.T @ (x @ ja.dequantize(base)) / 1024) < 1e-5


@pytest.mark.parametrize(
    ("aux", "rows", "message"),
    [
        (lambda x: x, 6, "6 examples, which 4 workers cannot share"),
        (lambda x: x @ x.T, 8, "neither one entry for each example nor a fixed size"),
        (lambda x: (x > 0).all(), 8, "boolean result"),
    ],
)
def test_what_has_no_right_answer_per_worker_is_refused(aux, rows, message):
    fn = ja.worker_value_and_grad(lambda w, x: ((x @ w).mean(), aux(x)), mesh_of(4), has_aux=True, per_worker=True)
    with pytest.raises((TypeError, ValueError), match=message):
        fn(jnp.ones(3), jnp.ones((rows, 3)))


def test_per_worker_floats_are_averaged_counts_summed_and_examples_joined():
    def loss_fn(w, x):
        y = x @ w
        return y.max(), {"by time": y.T, "positive": (y > 0).sum()}

    w = normal(5, 2)
    x = normal(8, 5, seed=1)
    value, _ = ja.worker_value_and_grad(loss_fn, mesh_of(4), has_aux=True, per_worker=True)(w, x)
    assert_close(value, ((x @ w).reshape(4, -1).max(axis=1).mean(), loss_fn(w, x)[1]))


@pytest.mark.parametrize("form", ["module", "state", "dict"])
def test_wrt_freezes_the_base_in_any_form_of_the_parameters(form):
    layer = nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0))
    x = normal(4, 8)
    graphdef, state = nnx.split(layer)
    params, merge = {
        "module": (layer, lambda p: p),
        "state": (state, lambda p: nnx.merge(graphdef, p)),
        "dict": ({"layer": layer}, lambda p: p["layer"]),
    }[form]
    fn = ja.worker_value_and_grad(lambda p, x: jnp.square(merge(p)(x)).mean(), mesh_of(2), wrt=nnx.LoRAParam)
    expected = nnx.grad(lambda m: jnp.square(m(x)).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam))(layer)
    assert_close(mean(fn(params, x)[1]), {"layer": expected} if form == "dict" else expected)


def test_float16_scales_stay_on_their_worker():
    params = regression_params()
    batch = regression_batch(0)
    fn = ja.worker_value_and_grad(ja.mixed_precision(regression, "float16"), mesh_of(4))
    assert error(flat(mean(fn(params, batch)[1])), flat(jax.grad(regression)(params, batch))) < 2**-10
    assert ja.wire_bytes(fn, params, batch).sent == 6
