"""`worker_value_and_grad` against `jax.value_and_grad` on one device: a loss is equal, or it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType

import jaxaccel as ja
from tests.oracles import normal
from tests.training.setups import assert_close, mean, mesh_of

KEY = jax.random.key(7)


@pytest.fixture(autouse=True)
def _broadcast_as_users_do():
    with jax.numpy_rank_promotion("allow"):
        yield


def inputs(size, length=4, width=6, padded=True):
    """The last examples are all padding, so that some worker has no token."""
    params = {"w": normal(width, width, seed=1) / 2, "b": normal(width, seed=2)}
    lengths = np.maximum(length - np.arange(size) * 2 * length // size, 0) if padded else np.full(size, length)
    mask = (np.arange(length) < lengths[:, None]).astype(np.float32)
    return params, normal(size, length, width), np.arange(size * length).reshape(size, length) * 5 % width, mask


def assert_equal_to_jax(loss_fn, args, mesh, has_aux=False):
    value, grads = ja.worker_value_and_grad(loss_fn, mesh, has_aux=has_aux)(*args)
    assert_close((value, mean(grads)), jax.jit(jax.value_and_grad(loss_fn, has_aux=has_aux))(*args))


def recurrence(p, h):
    def step(state, row):
        state = jnp.tanh(state @ p["w"] + row)
        return state, state

    return lax.scan(step, jnp.zeros_like(h[:, 0]), h.swapaxes(0, 1))[1].swapaxes(0, 1)


def scanned_layers(p, h):
    @jax.checkpoint
    def layer(carry, own):
        h, balance = carry
        w, key = own
        h = jnp.tanh(h @ w) * jax.random.bernoulli(key, 0.8, h.shape)
        return (h, balance + jnp.square(h.mean((0, 1))).sum()), None

    (h, balance), _ = lax.scan(layer, (h, 0.0), (jnp.stack([p["w"], p["w"].T]), jax.random.split(KEY)))
    return h + balance


def two_views(p, h):
    first, second = jnp.split(jnp.tanh(jnp.concatenate([h, h * 2]) @ p["w"]), 2)
    return first * second


def halving(p, h):
    def count(row):
        return lax.while_loop(lambda c: jnp.abs(c[0]).max() > 0.5, lambda c: (c[0] / 2, c[1] + 1), (row, 1))[1]

    return h * jax.vmap(count)(lax.stop_gradient(h))[:, None, None]


@jax.custom_vjp
def clipped_backward(x):
    return x


clipped_backward.defvjp(lambda x: (x, None), lambda _, g: (g / (1e-3 + jnp.linalg.norm(g)),))

# From parameters and an array of [examples, length, width] to another such array.
LAYERS = {
    "dense": lambda p, h: jax.nn.gelu(h @ p["w"] + p["b"]),
    "flattened": lambda p, h: jax.nn.relu(h.reshape(-1, h.shape[-1]) @ p["w"]).reshape(h.shape),
    "time first": lambda p, h: (
        (h.swapaxes(0, 1).reshape(-1, h.shape[2]) @ p["w"]).reshape(h.swapaxes(0, 1).shape).swapaxes(0, 1)
    ),
    "attention": lambda p, h: jax.nn.dot_product_attention(*[(h @ p["w"])[:, :, None]] * 3, is_causal=True)[:, :, 0],
    "convolution": lambda p, h: lax.conv_general_dilated(
        h, jnp.stack([p["w"]] * 3), (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "depthwise": lambda p, h: lax.conv_general_dilated(
        h, p["w"][:3, None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), h.shape[2]
    ),
    "pooling": lambda p, h: lax.reduce_window(h * p["b"], -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
    "dropout": lambda p, h: (
        h * jax.random.bernoulli(KEY, 0.7, h.shape) + jax.random.normal(KEY, h.shape[:1])[:, None, None]
    ),
    "a key for each": lambda p, h: jax.vmap(lambda k, x: x * jax.random.uniform(k, x.shape))(
        jax.random.split(KEY, len(h)), h
    ),
    "weight noise": lambda p, h: h @ (p["w"] + jax.random.normal(KEY, p["w"].shape) / 9),
    "standardized": lambda p, h: (h - h.mean((0, 1))) / (h.std((0, 1)) + 1),
    "by the largest": lambda p, h: h / (1 + jnp.abs(h * p["b"]).max()),
    "class token": lambda p, h: jnp.concatenate([jnp.broadcast_to(p["b"], h[:, :1].shape) @ p["w"], h[:, 1:]], axis=1),
    "sorted": lambda p, h: jnp.sort(h * p["b"], axis=1).cumsum(axis=2)[:, ::-1] + lax.top_k(h, 1)[0],
    "written": lambda p, h: h.at[:, 0].set(p["b"]).at[jnp.arange(len(h)), h[:, 0, 0].astype(int) % 2].add(1),
    "embedded": lambda p, h: h + p["w"][jnp.argmax(h, axis=-1)],
    "solved": lambda p, h: jnp.linalg.solve(h @ h.swapaxes(1, 2) + 9 * jnp.eye(h.shape[1]), h * p["b"]),
    "spectrum": lambda p, h: jnp.fft.fft(h * p["b"]).real,
    "einsum": lambda p, h: jnp.einsum("btd,de,bse->btd", h, p["w"], h) / 9,
    "branch": lambda p, h: lax.cond(h.mean() > 0, lambda: h @ p["w"], lambda: jnp.ones_like(h) * p["b"]),
    "mapped": lambda p, h: lax.map(lambda x: jnp.tanh(x @ p["w"]), h),
    "input gradient": lambda p, h: jax.grad(lambda x: jnp.tanh(x @ p["w"]).sum())(h),
    "own rule": lambda p, h: clipped_backward(h * p["b"]),
    "recurrence": recurrence,
    "scanned layers": scanned_layers,
    "two views": two_views,
    "halving": halving,
}

MIXING_LAYERS = {
    "rolled": lambda p, h: h + jnp.roll(h, 1, axis=0),
    "reversed": lambda p, h: h * h[::-1],
    "shuffled": lambda p, h: h + h[jax.random.permutation(KEY, len(h))],
    "running sum": lambda p, h: h.cumsum(axis=0),
    "less the first": lambda p, h: h - h[0],
    "ranked": lambda p, h: jnp.sort(h, axis=0),
    "less the median": lambda p, h: h - jnp.median(h),
    "across examples": lambda p, h: jnp.einsum("abt,bte->ate", jnp.tanh(jnp.einsum("atd,btd->abt", h, h)), h),
    "remembering": lambda p, h: lax.scan(lambda c, x: (c / 2 + x, c), jnp.zeros_like(h, shape=h.shape[1:]), h)[1],
    "halves": lambda p, h: jnp.concatenate(jnp.split(h, 2)[::-1]),
    "others' rows": lambda p, h: h + h[(jnp.arange(len(h)) + 1) % len(h), h[:, 0, 0].astype(int) % 2][:, None],
}

# From such an array and labels to a loss for each token.
ERRORS = {
    "squared": lambda h, y: jnp.square(h - jax.nn.one_hot(y, h.shape[-1])).mean(axis=-1),
    "cross-entropy": optax.softmax_cross_entropy_with_integer_labels,
    "indexed": lambda h, y: -jax.nn.log_softmax(h).reshape(y.size, -1)[jnp.arange(y.size), y.ravel()].reshape(y.shape),
    "indexed twice": lambda h, y: h[np.arange(len(y))[:, None], np.arange(y.shape[1])[None], y] ** 2,
}

REDUCTIONS = {
    "mean": lambda e, m: e.mean(),
    "sum": lambda e, m: (e * m).sum(),
    "masked mean": lambda e, m: (e * m).sum() / m.sum(),
    "mean where": lambda e, m: e.mean(where=m > 0),
    "counted": lambda e, m: jnp.where(m > 0, e, 0).sum() / jnp.maximum((m > 0).sum(), 1),
    "average": lambda e, m: jnp.average(e, weights=m + 0.1),
    "by position": lambda e, m: ((e * m).sum(axis=0) / (m.sum(axis=0) + 1e-3)).mean(),
    "root": lambda e, m: jnp.sqrt(jnp.square(e).mean() + 1),
    "soft maximum": lambda e, m: jax.nn.logsumexp(e),
    "variance": lambda e, m: e.mean(axis=1).var(),
    "dice": lambda e, m: 1 - 2 * (e * m).sum() / (jnp.square(e).sum() + m.sum()),
    "by group": lambda e, m: jnp.square(jax.ops.segment_sum(e.ravel(), m.ravel().astype(int), 2)).sum() / e.size,
}


def loss_of(layers, error="cross-entropy", reduction="masked mean", decay=0.0):
    def loss_fn(p, x, y, mask):
        h = x @ p["w"]
        for name in layers:
            h = (LAYERS | MIXING_LAYERS)[name](p, h)
        return REDUCTIONS[reduction](ERRORS[error](h, y), mask) + decay * jnp.square(p["w"]).sum()

    return loss_fn


def check_random_loss(layers, error, reduction, decay, workers, each, length):
    loss_fn = loss_of(layers, error, reduction, decay)
    mesh = mesh_of(workers)
    args = inputs(2 * workers * each, length)
    try:
        value, grads = ja.worker_value_and_grad(loss_fn, mesh)(*args)
    except ValueError as refusal:
        assert "per_worker=True" in str(refusal) and MIXING_LAYERS.keys() & set(layers)
        return
    tx = ja.compress_gradients(1, mesh=mesh)
    assert_close((value, tx.update(grads, tx.init(args[0]))[0]), jax.jit(jax.value_and_grad(loss_fn))(*args))


random_losses = given(
    layers=st.lists(st.sampled_from([*LAYERS, *LAYERS, *MIXING_LAYERS]), max_size=3),
    error=st.sampled_from(list(ERRORS)),
    reduction=st.sampled_from(list(REDUCTIONS)),
    decay=st.sampled_from([0.0, 0.1]),
    workers=st.sampled_from([4, 3, 2]),
    each=st.integers(1, 2),
    length=st.sampled_from([4, 6, 8]),
)


@settings(max_examples=10)
@random_losses
def test_a_random_loss_is_equal_or_refused(**choices):
    check_random_loss(**choices)


@pytest.mark.slow
@settings(max_examples=40)
@random_losses
def test_more_random_losses_are_equal_or_refused(**choices):
    check_random_loss(**choices)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_that_keeps_examples_apart_is_equal(layer):
    assert_equal_to_jax(loss_of([layer]), inputs(8), mesh_of(4))


@pytest.mark.parametrize("layer", MIXING_LAYERS)
def test_each_layer_that_mixes_examples_is_refused(layer):
    with pytest.raises(ValueError, match=r"(?s)mixes examples .* argument 1.* per_worker=True"):
        jax.eval_shape(ja.worker_value_and_grad(loss_of([layer]), mesh_of(4)), *inputs(8))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_every_reduction_is_equal_though_a_worker_holds_only_padding(kind):
    def loss_fn(*args):
        losses = [
            loss_of([], error, reduction)(*args) for reduction, error in zip(REDUCTIONS, 3 * [*ERRORS], strict=True)
        ]
        return sum(losses), losses

    assert_equal_to_jax(loss_fn, inputs(8), mesh_of(4, kind=kind), has_aux=True)


def test_a_masked_mean_sends_its_count_and_its_loss():
    fn = ja.worker_value_and_grad(loss_of(["dropout", "class token"], decay=0.1), mesh_of(4))
    assert ja.wire_bytes(fn, *inputs(8)).sent == 2 * 6


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["dropout", "class token", "scanned layers", "recurrence"])
def test_a_worker_computes_only_its_share(layer):
    def operations(workers):
        fn = ja.worker_value_and_grad(loss_of([layer]), mesh_of(workers))
        compiled = jax.jit(fn).lower(*inputs(256, width=16)).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    assert (operations(4) < 0.35 * operations(1)).all()


def test_aux_is_that_of_the_whole_batch():
    def loss_fn(p, x, y, mask):
        h = x @ p["w"]
        right = (h.argmax(axis=-1) == y) & (mask > 0)
        return h.mean(), {
            "logits": h,
            "by time": h.swapaxes(0, 1),
            "rows by time": h.swapaxes(0, 1).reshape(-1, 6),
            "accuracy": right.sum() / mask.sum(),
            "tokens": mask.sum(),
            "largest": h.max(axis=0),
            "smallest label": y.min(),
            "any": right.any(),
            "all": right.all(axis=0),
            "classes": jnp.bincount(y.ravel(), length=6) + 1,
            "confusion": jnp.ones((6, 6), int).at[y, h.argmax(axis=-1)].add(1),
            "examples": len(x),
            "perplexity": jnp.exp(h.mean()),
        }

    assert_equal_to_jax(loss_fn, inputs(6), mesh_of(3), has_aux=True)


def test_neighbouring_examples_may_be_paired_if_they_share_a_worker():
    def loss_fn(p, x, y, mask):
        reward = (x @ p["b"]).sum(axis=1)
        return -jax.nn.log_sigmoid(reward[::2] - reward[1::2]).mean() + reward.reshape(-1, 2).std(axis=1).sum()

    assert_equal_to_jax(loss_fn, inputs(8), mesh_of(4))
    with pytest.raises(ValueError, match="mixes examples"):
        ja.worker_value_and_grad(loss_fn, mesh_of(4))(*inputs(12))


def test_a_parameter_for_each_example():
    def loss_fn(codes, x):
        return jnp.square(codes - x).mean() + jnp.abs(codes).sum()

    assert_equal_to_jax(loss_fn, (normal(8, 3), normal(8, 3, seed=1)), mesh_of(4))


@pytest.mark.parametrize(
    ("shape", "use"),
    [
        ((8,), lambda h, y, table: (table[y] * h.sum(axis=1)).sum() / table[y].sum()),
        ((8,), lambda h, y, table: (h * table).mean()),
        ((8, 8), lambda h, y, table: jnp.square(h @ table).mean()),
        ((8, 8), lambda h, y, table: (h[:, None] * table).mean()),
        ((8,), lambda h, y, table: h.mean() * table.sum()),
        ((8,), lambda h, y, table: h.mean(axis=1) @ table[jax.random.randint(KEY, y.shape, 0, 8)]),
        ((8,), lambda h, y, table: h.mean(axis=1) @ table.cumprod()[y]),
    ],
)
def test_an_array_that_only_has_the_length_of_the_batch(shape, use):
    args = normal(8, 8), normal(8, 8, seed=1), np.arange(8)[::-1] // 2, np.abs(normal(*shape, seed=2))
    assert_equal_to_jax(lambda w, x, y, table: use(x @ w, y, table), args, mesh_of(4))


def contrastive(w, a, b):
    return optax.softmax_cross_entropy_with_integer_labels((a @ w) @ b.T, jnp.arange(len(a))).mean()


def test_a_contrastive_loss_is_refused_unless_it_is_asked_for_per_worker():
    w = normal(5, 5)
    a = normal(16, 5, seed=1)
    b = normal(16, 5, seed=2)
    with pytest.raises(ValueError, match=r"(?s)dot_general .*test_whole_batch.py.* argument 1, argument 2\."):
        ja.worker_value_and_grad(contrastive, mesh_of(4))(w, a, b)
    losses, grads = jax.vmap(jax.value_and_grad(contrastive), (None, 0, 0))(w, a.reshape(4, 4, 5), b.reshape(4, 4, 5))
    assert_close(ja.worker_value_and_grad(contrastive, mesh_of(4), per_worker=True)(w, a, b), (losses.mean(), grads))
    assert_equal_to_jax(contrastive, (w, a, b), mesh_of(1))


def test_a_large_reduction_is_refused_unless_it_is_only_returned():
    w = jnp.ones(70_000)
    x = jnp.ones((4, 70_000))
    with pytest.raises(ValueError, match="needs 70,000 values of every worker"):
        jax.eval_shape(ja.worker_value_and_grad(lambda w, x: jnp.tanh((x * w).sum(0)).sum(), mesh_of(4)), w, x)
    fn = ja.worker_value_and_grad(lambda w, x: ((x @ w).mean(), x.sum(0)), mesh_of(4), has_aux=True)
    assert (fn(w, x)[0][1] == 4).all()


def test_a_collective_over_the_workers_needs_a_loss_per_worker():
    def loss_fn(w, x):
        return (x @ w).sum() / lax.psum(x.sum(), "data") + lax.axis_index("data")

    w = normal(3)
    x = np.abs(normal(8, 3, seed=1))
    with pytest.raises(ValueError, match=r"axis 'data' .* per_worker=True"):
        ja.worker_value_and_grad(loss_fn, mesh_of(4))(w, x)
    loss, _ = ja.worker_value_and_grad(loss_fn, mesh_of(4), per_worker=True)(w, x)
    assert_close(loss, (x @ w).sum() / x.sum() / 4 + 1.5)


def test_a_reduction_that_only_some_workers_might_reach_is_refused():
    def loss_fn(w, x):
        return lax.cond(w.sum() > 0, lambda: jnp.tanh((x @ w).sum()), lambda: 0.0)

    w = normal(3)
    x = normal(8, 3)
    mesh = mesh_of(4)
    assert_equal_to_jax(loss_fn, (np.abs(w), x), mesh)
    with pytest.raises(ValueError, match="only some workers may run"):
        ja.worker_value_and_grad(loss_fn, mesh)(w, x, opt_state=ja.local_steps(optax.sgd(1.0), 2, mesh=mesh).init(w))


@pytest.mark.parametrize(
    ("impl", "dtype"), [("threefry2x32", "bfloat16"), ("threefry2x32", "float32"), ("rbg", "float32")]
)
def test_random_numbers_are_those_of_one_device(impl, dtype):
    def loss_fn(w, x, step):
        noise = jax.random.uniform(jax.random.key(step, impl=impl), (3, *x.shape), dtype) * x.astype(dtype)
        return (noise @ w).mean(), noise

    args = normal(5), np.ones((6, 5), np.float32), np.int32(3)
    (_, noise), _ = ja.worker_value_and_grad(loss_fn, mesh_of(3), has_aux=True)(*args)
    np.testing.assert_array_equal(noise, jax.jit(loss_fn)(*args)[1])


@pytest.mark.slow
def test_gamma_variates_are_those_of_one_device():
    def loss_fn(w, x):
        learned = jax.random.gamma(KEY, jnp.exp(x @ w))
        fixed = jax.random.gamma(KEY, 2.0, learned.shape) * x[:, 0]
        return (learned + fixed).mean(), (learned, fixed)

    assert_equal_to_jax(loss_fn, (normal(3), normal(8, 3, seed=1)), mesh_of(4), has_aux=True)


@pytest.mark.parametrize("given", [False, True])
def test_an_rbg_key_for_each_example_draws_as_on_one_device(given):
    def loss_fn(w, x, keys):
        keys = jax.random.wrap_key_data(keys, impl="rbg") if given else jax.random.split(keys, len(x))
        return (jax.vmap(lambda key, row: row * jax.random.uniform(key, row.shape))(keys, x) @ w).mean()

    key = jax.random.key(0, impl="rbg")
    keys = jax.random.key_data(jax.random.split(key, 4)) if given else key
    assert_equal_to_jax(loss_fn, (normal(3), normal(4, 3, seed=1), keys), mesh_of(2))
