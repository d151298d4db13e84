"""`calibration=` and `max_bytes=` for users' functions. Errors are those on inputs that calibration did not see."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxaccel as ja
from jaxaccel.calibration import sweep
from tests.calibration.cases import DATA, ROWS, UNSEEN, WIDTH, against_plain, correlated, float64, matrix
from tests.oracles import error, normal

PARAMS = {"a": matrix(0), "b": matrix(1)}
slow = pytest.mark.slow


def mlp(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def linear(w, x):
    return x @ w


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.fixture(scope="module")
def calibrated():
    return against_plain(mlp, PARAMS)


def test_calibration_halves_the_error_and_reports_that_of_held_out_data(calibrated):
    ratio, fast, packed = calibrated
    assert ratio < 0.5 and all(w.format == "int4" and w.rotated for w in packed.values())
    (held_out,) = DATA[-1]
    assert fast.report.output_error == pytest.approx(
        error(fast(packed, held_out), float64(mlp, PARAMS, held_out)), 1e-3
    )
    assert fast.report.weights[0].error == pytest.approx(error(ja.dequantize(packed["a"]), PARAMS["a"]), 1e-3)
    assert fast.report.held_out == 1 and "held-out" in str(fast.report)


def test_held_out_data_takes_no_part_and_a_loader_may_reuse_its_buffer(calibrated):
    def loader():
        buffer = np.empty((ROWS, WIDTH))
        for (x,) in (*DATA[:-1], (-3 * UNSEEN,)):
            buffer[:] = x
            yield [buffer]

    graph = ja.chain(ja.stages.calibrate(loader()), ja.stages.inference("int4"))(ja.trace_graph(mlp, PARAMS, UNSEEN))
    assert bits(ja.build_inference(graph, PARAMS)[1]) == bits(calibrated[2])


def test_the_result_saves_and_loads_like_any_other(calibrated, tmp_path):
    _, fast, packed = calibrated
    ja.save_params(tmp_path / "file", packed)
    again, loaded = ja.accelerate(mlp, ja.load_params(tmp_path / "file"), jax.ShapeDtypeStruct(UNSEEN.shape, "float32"))
    np.testing.assert_array_equal(again(loaded, UNSEEN), fast(packed, UNSEEN))


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda p, x: x @ p["a"] @ p["b"], id="in its inputs"),
        pytest.param(lambda p, x: x @ p["a"] + (x @ p["b"] + 1), id="in its residual", marks=slow),
    ],
)
def test_a_layer_makes_up_for_the_errors_before_it(fn):
    """White inputs leave feedback nothing to gain, and the finer second layer can undo the first one's errors."""
    params = {"a": np.linalg.qr(matrix(0))[0], "b": matrix(1)}
    data = [(normal(ROWS, WIDTH, seed=seed),) for seed in range(6)]
    assert against_plain(fn, params, data[1:], data[0], rules={"b": "int8"})[0] < 0.5


def scanned(params, x):
    return lax.scan(lambda h, w: (h + jnp.tanh(h @ w), h.sum()), x, params, reverse=True)[0]


def test_a_scanned_stack_gets_the_bits_of_its_layers_written_out():
    stack = matrix(0, 2)
    ratio, _, packed = against_plain(scanned, stack)

    def unrolled(layers, x):
        for w in layers[::-1]:
            x += jnp.tanh(x @ w)
        return x

    _, layers = ja.accelerate(unrolled, list(stack), UNSEEN, weights="int4", calibration=DATA)
    assert ratio < 0.5 and bits(packed) == bits(jax.tree.map(lambda *leaves: np.stack(leaves), *layers))


def test_a_shared_weight_is_rounded_against_the_inputs_of_all_its_uses():
    """Each use sees only half of the features, and the weight stands at two paths."""
    low = np.float32(np.arange(WIDTH) < 64)[None]

    def fn(params, x):
        return jnp.stack([(x * low) @ params["first"], (x * (1 - low)) @ params["second"]])

    w = jnp.asarray(matrix(0))
    _, fast, packed = against_plain(fn, {"first": w, "second": w})
    plain = ja.dequantize(ja.quantize(w, "int4"))
    expected = float64(fn, {"first": w, "second": w}, UNSEEN)
    plainly = fn({"first": plain, "second": plain}, UNSEEN)
    assert packed["first"] is packed["second"]
    assert all(error(a, e) < 0.6 * error(p, e) for a, p, e in zip(fast(packed, UNSEEN), plainly, expected, strict=True))


def recurrent(params, x):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + mlp(params, s[1]) / 4), (0, x))[1]


@jax.custom_vjp
def guarded(w, x):
    return x @ w


guarded.defvjp(lambda w, x: (x @ w, None), lambda _, g: (None, g))
doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)
CONSTRUCTS = {
    "while": (recurrent, PARAMS),
    "map": (lambda p, x: lax.map(lambda rows: mlp(p, rows), x.reshape(2, -1, WIDTH)), PARAMS),
    "calls": (lambda p, x: jax.checkpoint(lambda x: guarded(p["a"], x))(jax.nn.relu(x)) @ p["b"].T, PARAMS),
    "experts": (lambda w, x: jnp.einsum("eri,eoi->ero", jnp.stack([x, x[:, ::-1]]), w), matrix(0, 2)),
    "halves": (lambda w, x: x @ w[:, :WIDTH] + x[:, ::-1] @ w[:, WIDTH:], np.hstack(matrix(0, 2))),
    "patches": (lambda w, x: lax.conv(x.reshape(-1, 2, 8, 8), w, (8, 8), "VALID"), matrix(0).reshape(-1, 2, 8, 8)),
    "cast": (lambda p, x: mlp(jax.tree.map(jnp.float32, p), x), jax.tree.map(jnp.bfloat16, PARAMS)),
}


@slow
@pytest.mark.parametrize("name", CONSTRUCTS)
def test_products_are_found_wherever_they_are(name):
    fn, params = CONSTRUCTS[name]
    ratio, fast, _ = against_plain(fn, params)
    assert ratio < 0.7 and {weight.note for weight in fast.report.weights} == {"calibrated"}


def routed(w, x, sizes):
    return lax.ragged_dot(x, w, sizes)


def with_sizes(*sizes):
    """Returns the data and an unseen example, each with these sizes of the experts' groups."""
    return [(x, np.int32(sizes)) for (x,) in DATA], (UNSEEN, np.int32(sizes))


def test_rows_of_no_expert_take_no_part_and_the_busiest_expert_decides_the_rotation():
    """The first expert has too few rows to gain anything, and the last rows belong to none."""
    data, unseen = with_sizes(1, 200)
    ratio, fast, packed = against_plain(routed, matrix(0, 2), data[-2:], unseen)
    assert ratio < 0.7 and packed.rotated
    assert fast.report.weights[0].note == "calibrated in 1 of 2 layers"


@slow
def test_layers_of_routed_experts_take_one_pass_and_one_product_each(monkeypatch):
    def fn(w, x, sizes):
        return lax.scan(lambda h, experts: (h + routed(experts, h, sizes), None), x, w)[0]

    products = []
    apply = sweep.apply
    monkeypatch.setattr(sweep, "SHARED_BYTES", 1)
    monkeypatch.setattr(sweep, "apply", lambda *args: products.append(1) or apply(*args))
    ratio, fast, _ = against_plain(fn, matrix(0, 3, 2), *with_sizes(100, 150))
    assert ratio < 0.5 and fast.report.weights[0].note == "calibrated"
    assert len(products) <= 2 * 3 * 2 * len(DATA[:-1])  # Both sides, layers, experts and examples.


@slow
def test_experts_that_two_products_share_are_rounded_against_the_inputs_of_both():
    low = np.float32(np.arange(WIDTH) < 64)[None]

    def fn(w, x, sizes):
        return jnp.stack([routed(w, x * low, sizes), routed(w, x * (1 - low), sizes)])

    assert against_plain(fn, matrix(0, 2), *with_sizes(100, 150))[0] < 0.6


@slow
def test_the_bytes_go_to_the_experts_that_matter():
    def fn(params, x, sizes):
        return routed(params["a"], x, sizes) / 100 + routed(params["b"], x, sizes)

    params = {"a": matrix(0, 2), "b": matrix(1, 2)}
    fast, _ = ja.accelerate(fn, params, *with_sizes(100, 150)[1], max_bytes=2 * (INT4 + INT8))
    assert fast.graph.plan == {"a": "int4", "b": "int8"}


@slow
def test_shared_weights_that_do_not_fit_in_memory_together_take_more_passes(monkeypatch):
    monkeypatch.setattr(sweep, "SHARED_BYTES", 1)
    ratio, fast, _ = against_plain(recurrent, PARAMS)
    assert ratio < 0.7 and {weight.note for weight in fast.report.weights} == {"calibrated"}


@slow
@pytest.mark.parametrize(
    "fn", [lambda w, x: jnp.tanh(x @ w.T) @ w, lambda w, x: (x + w[jnp.arange(ROWS) % WIDTH]) @ w.T]
)
def test_a_tied_weight_serves_its_other_use_too(fn):
    ratio, _, packed = against_plain(fn, matrix(0), rules={"*": "int4"})
    assert ratio < 1 and error(ja.dequantize(packed), matrix(0)) < 0.1


@slow
def test_donated_examples_survive_and_keyword_arguments_come_with_them():
    def fn(w, x, *, scale):
        return doubled(x) * scale @ w

    data = [(jnp.asarray(x), {"scale": np.float32(number + 1)}) for number, (x,) in enumerate(DATA)]
    fast, packed = ja.accelerate(fn, matrix(0), UNSEEN, kwargs={"scale": 0.0}, weights="int4", calibration=data)
    assert not any(x.is_deleted() for x, _ in data)
    assert error(fast(packed, UNSEEN, scale=0.5), UNSEEN @ matrix(0)) < 0.04 and fast.report.output_error > 0


@slow
def test_a_module_is_calibrated_on_examples_of_any_length_and_keeps_its_state():
    class Model(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(WIDTH, WIDTH, kernel_init=lambda *_: jnp.asarray(matrix(0)), rngs=nnx.Rngs(0))
            self.calls = nnx.BatchStat(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return self.dense(x)

    model = Model()
    data = [(correlated(rows, rows),) for rows in (256, 100, 256)]
    fast = ja.accelerate_module(model, UNSEEN, weights="int4", calibration=data)
    assert model.calls[...] == fast.calls[...] == 0 and error(fast(UNSEEN), UNSEEN @ matrix(0)) < 0.04


@slow
def test_examples_may_be_sharded_or_empty():
    mesh = jax.make_mesh((4,), ("data",))
    data = [(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data"))),) for (x,) in [(UNSEEN[:0],), *DATA]]
    fast, packed = ja.accelerate(mlp, PARAMS, *data[1], max_bytes=2 * INT4, calibration=data)
    assert error(fast(packed, UNSEEN), float64(mlp, PARAMS, UNSEEN)) < 0.05

    def both_experts(w, x):
        return jnp.tanh(jnp.einsum("eri,eio->ero", jnp.stack([x, 2 * x]), w)) + x[None]

    fast, packed = ja.accelerate(both_experts, matrix(0, 2), *data[1], max_bytes=2 * INT4, calibration=data[1:])
    assert error(fast(packed, UNSEEN), float64(both_experts, matrix(0, 2), UNSEEN)) < 0.05


def test_a_layer_that_the_data_never_reaches_is_rounded_plainly():
    def fn(params, x):
        return lax.cond(x[0, 0] < 100, lambda: x @ params["a"], lambda: x @ params["b"])

    fast, packed = ja.accelerate(fn, PARAMS, UNSEEN, weights="int4", calibration=DATA)
    assert bits(packed["b"]) == bits(ja.quantize(PARAMS["b"], "int4")) and not packed["b"].rotated
    notes = [weight.note for weight in fast.report.weights]
    assert notes == ["calibrated", "rounded plainly, since the data never reaches it"]


def convolve(w, x):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"), groups)


def smooth_images(seed, channels, count=1):
    """Neighbouring pixels are alike, so the errors of a filter's taps add up unless they are balanced."""
    return np.abs(normal(count, 1, 1, channels, seed=seed)) + normal(count, 6, 6, channels, seed=seed + 50) / 10


@pytest.mark.parametrize(
    ("shape", "channels", "reason"),
    [
        pytest.param((3, 3, 16, 64), 16, "the data showed no better way", id="dense"),
        pytest.param((3, 3, 16, 64), 32, "calibration does not cover the way it is used", id="grouped"),
        pytest.param(
            (6, 6, 1, 1024), 1024, "calibration does not cover the way it is used", id="depthwise", marks=slow
        ),
    ],
)
def test_a_filter_that_the_data_cannot_improve_is_packed_as_without_data(shape, channels, reason):
    data = [(smooth_images(seed, channels),) for seed in range(4)]
    ratio, fast, _ = against_plain(convolve, normal(*shape), data[1:], data[0], "auto", activations="float")
    assert ratio == 1 and fast.report.weights[0].note == f"rounded plainly, since {reason}"


@slow
def test_in_a_stack_of_filters_those_that_the_data_never_reaches_are_packed_as_without_data():
    def fn(w, x, number):
        return convolve(w[number], x)

    stack = normal(2, 3, 3, 16, 64)
    data = [(smooth_images(seed, 16, count=64), np.int32(0)) for seed in range(5)]
    ratio, _, packed = against_plain(fn, stack, data[1:], data[0], "auto", activations="float")
    _, plain = ja.accelerate(fn, stack, *data[0], activations="float")
    assert ratio < 1
    np.testing.assert_array_equal(ja.dequantize(packed)[1], ja.dequantize(plain)[1])


ALIVE = np.float32(np.arange(WIDTH) % 5 > 0)
UNIFORM = np.random.default_rng(0).uniform(-1, 1, (WIDTH, WIDTH)).astype(np.float32)
HARD = {
    "dead channels": (matrix(0), [(x * ALIVE,) for (x,) in DATA], UNSEEN * ALIVE),
    "channels that come alive": (matrix(0), [(x * ALIVE,) for (x,) in DATA], UNSEEN),
    "few rows": (matrix(0), [(correlated(seed, 8),) for seed in range(3)], UNSEEN),
    "few rows of noise": (
        matrix(0),
        [(normal(8, WIDTH, seed=seed),) for seed in range(3)],
        normal(ROWS, WIDTH, seed=9),
    ),
    "one row": (matrix(0), [(correlated(0, 1),)], UNSEEN),
    "zeros": (matrix(0), [(0 * x,) for (x,) in DATA], UNSEEN),
    "uniform weights": (UNIFORM, [(normal(ROWS, WIDTH, seed=seed),) for seed in range(3)], normal(ROWS, WIDTH, seed=9)),
}


@pytest.mark.filterwarnings("ignore:the example's output does not depend")
@pytest.mark.parametrize("name", [name if "few" in name else pytest.param(name, marks=slow) for name in HARD])
def test_poor_data_is_never_worse_than_plain_rounding(name):
    w, data, unseen = HARD[name]
    assert against_plain(linear, w, data, (unseen,))[0] <= 1


def test_a_stack_is_not_rotated_if_that_would_harm_a_layer_that_the_data_never_reaches():
    data = [(x, np.int32(0)) for (x,) in DATA]
    stack = np.stack([matrix(0), UNIFORM])
    ratio, _, packed = against_plain(lambda w, x, number: x @ w[number], stack, data, (UNSEEN, np.int32(0)))
    assert ratio < 0.5
    np.testing.assert_array_equal(ja.dequantize(packed)[1], ja.dequantize(ja.quantize(UNIFORM, "int4")))


def test_the_tolerance_holds_on_held_out_data_and_not_on_a_lucky_example():
    w = matrix(0)
    data = [(x.copy(),) for (x,) in DATA]
    w[7] = 0
    for (x,) in data:
        x[:, 7] = 3000
    params = PARAMS | {"a": w}
    fast, packed = ja.accelerate(mlp, params, UNSEEN, tolerance=0.02, calibration=data)
    assert [(w.format, w.activations) for w in packed.values()] == [("int8", "float"), ("int8", "int8")]
    assert error(fast(packed, *data[0]), float64(mlp, params, *data[0])) < 0.02


@slow
def test_rotation_can_be_turned_off():
    pipeline = ja.chain(ja.stages.inference("int4"), ja.stages.calibrate(DATA, rotate=False))
    fast, packed = ja.build_inference(pipeline(ja.trace_graph(linear, matrix(0), UNSEEN)), matrix(0))
    assert not packed.rotated and error(fast(packed, UNSEEN), UNSEEN @ matrix(0)) < 0.04


def with_nan():
    x = UNSEEN.copy()
    x[3, 5] = np.nan
    return (x,)


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        ([], ValueError, "has no examples"),
        (iter(()), ValueError, "has no examples"),
        (UNSEEN, TypeError, "iterable of argument tuples.*not ndarray"),
        ([DATA[0], UNSEEN], TypeError, r"example 1 .* must be a tuple"),
        ([DATA[0], (UNSEEN, UNSEEN)], ValueError, r"example 1 .* has 2 arguments"),
        ([({"x": UNSEEN},)], ValueError, r"example 0 .* has the structure"),
        ([DATA[0], (UNSEEN[0],)], ValueError, r"example 1 .* floats with 1 axes"),
        ([DATA[0], (np.int32(UNSEEN),)], ValueError, r"example 1 .* integers"),
        ([DATA[0], (UNSEEN[:, :5],)], ValueError, r"example 1 .* does not fit the function"),
        ([*DATA[:2], with_nan(), DATA[2]], ValueError, r"example 2 .* holds NaN"),
        ([(UNSEEN - np.inf,), DATA[0]], ValueError, r"example 0 .* inputs of a hold NaN or Inf"),
        ([DATA[0], (UNSEEN - np.inf,)], ValueError, r"example 1 .* inputs of a hold NaN or Inf"),
        ([(jax.ShapeDtypeStruct(UNSEEN.shape, "float32"),)], ValueError, r"example 0 .* no values"),
    ],
)
def test_bad_data_is_named(data, kind, message):
    with pytest.raises(kind, match=message):
        ja.accelerate(mlp, PARAMS, UNSEEN, weights="int4", calibration=data)


@slow
def test_a_mask_may_hold_minus_infinity():
    mask = np.where(np.arange(WIDTH) < 100, 0, -np.inf).astype(np.float32)[None]

    def fn(params, x, mask):
        return jax.nn.softmax(x @ params["a"] + mask) @ params["b"]

    assert against_plain(fn, PARAMS, [(x, mask) for (x,) in DATA], (UNSEEN, mask))[0] < 1


def test_settings_that_would_do_nothing_are_refused():
    graph = ja.trace_graph(mlp, PARAMS, UNSEEN)
    with pytest.raises(ValueError, match="max_tokens applies only to a text model"):
        ja.stages.calibrate(DATA, max_tokens=100)(graph)
    with pytest.raises(ValueError, match="calibration applies only to inference"):
        ja.chain(ja.stages.training(0.1), ja.stages.calibrate(DATA))(graph)
    with pytest.raises(ValueError, match="max_bytes chooses the formats"):
        ja.stages.inference("int4", max_bytes=10**6)(graph)
    with pytest.raises(ValueError, match="max_bytes must be a whole number"):
        ja.stages.inference(max_bytes="100MB")
    with pytest.warns(UserWarning, match="no weight is rounded against"):
        ja.accelerate(mlp, PARAMS, UNSEEN, weights="bfloat16", calibration=DATA)


def uneven(params, x):
    return x @ params["a"] / 100 + x @ params["b"]


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


INT4 = 128 * 128 * 9 // 16 + 4
INT8 = 128 * 128 * 17 // 16 + 4


def test_the_bytes_go_to_the_weight_that_matters():
    fast, packed = ja.accelerate(uneven, PARAMS, UNSEEN, max_bytes=INT4 + INT8, calibration=DATA)
    assert fast.graph.plan == {"a": "int4", "b": "int8"} and nbytes(packed) == fast.report.bytes_after == INT4 + INT8


def test_a_filter_with_room_for_eight_bits_gets_one_scale_per_channel():
    w = normal(3, 3, 16, 64)
    images = jax.ShapeDtypeStruct((1, 6, 6, 16), "float32")
    assert ja.accelerate(convolve, w, images, max_bytes=w.nbytes // 2)[1].format == "int8_channel"


def test_a_size_that_cannot_be_met_gives_the_smallest_that_can():
    params = PARAMS | {"bias": normal(7)}
    shape = jax.ShapeDtypeStruct(UNSEEN.shape, "float32")
    with pytest.raises(ValueError, match="smallest possible size") as raised:
        ja.accelerate(uneven, params, shape, max_bytes=1000, rules={"a": "int8"})
    smallest = int(re.search(r"is (\d+) bytes", str(raised.value))[1])
    assert smallest == INT4 + INT8 + 28
    assert nbytes(ja.accelerate(uneven, params, shape, max_bytes=smallest, rules={"a": "int8"})[1]) == smallest


@slow
def test_more_bytes_never_lose_more():
    errors = []
    for size in (2 * INT4, 2.3e4, 2 * INT8, 10**6):
        fast, packed = ja.accelerate(mlp, PARAMS, UNSEEN, max_bytes=size)
        assert nbytes(packed) <= size
        errors.append(error(fast(packed, UNSEEN), float64(mlp, PARAMS, UNSEEN)))
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-6


@slow
@pytest.mark.parametrize("last", [lambda y: y.argmax(-1), lambda y: jax.pure_callback(np.abs, jax.typeof(y), y)])
def test_a_function_without_a_gradient_is_weighed_by_its_products(last):
    """A product whose inputs cancel has the larger relative error."""
    ones = np.ones((ROWS, WIDTH), np.float32)
    params = {"a": matrix(0), "b": matrix(1) - matrix(1).mean(axis=0)}

    def fn(params, x):
        return last(x @ params["a"] + (x + 10 * ones) @ params["b"])

    assert ja.accelerate(fn, params, UNSEEN, max_bytes=INT4 + INT8)[0].graph.plan == {"a": "int4", "b": "int8"}


@slow
def test_a_size_and_a_tolerance_that_exclude_each_other_are_an_error():
    with pytest.raises(ValueError, match=r"tolerance was met only in \d+ bytes"):
        ja.accelerate(linear, matrix(0), UNSEEN, max_bytes=INT4, tolerance=0.02)


@slow
def test_ternary_weights_stay_exact():
    w = np.sign(np.round(matrix(0) * 10))
    _, packed = ja.accelerate(mlp, PARAMS | {"a": w}, UNSEEN, max_bytes=INT4 + INT8, calibration=DATA)
    assert packed["b"].format == "int8" and np.array_equal(ja.dequantize(packed["a"]), w)
