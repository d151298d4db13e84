"""What each setting of the inference stage changes in the built function."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxaccel as ja
from jaxaccel.tracing.fusion.replace import PATTERNS
from tests.models import Stateful, mlp_params
from tests.oracles import error, normal

X = normal(8, 256)


def mlp(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"][None])
    return x


@pytest.fixture(scope="module")
def params():
    return mlp_params(256, 256, 256, 256)


def formats(packed):
    return [
        layer["w"].format if isinstance(layer["w"], ja.QuantizedArray) else layer["w"].dtype.name for layer in packed
    ]


@pytest.mark.parametrize(
    ("weights", "low", "high"),
    [
        ("int8", 0.005, 0.02),
        ("int8_channel", 0.01, 0.03),
        ("int4", 0.1, 0.2),
        ("q4_k", 0.09, 0.2),
        ("bfloat16", 1e-3, 5e-3),
        ("float16", 1e-4, 1e-3),
    ],
)
def test_weights_sets_the_format_and_the_report_tells_the_truth(params, weights, low, high):
    fast, packed = ja.accelerate(mlp, params, X, weights=weights)
    y = fast(packed, X)
    assert formats(packed) == [weights] * 3 and y.dtype == jnp.float32 and low < error(y, mlp(params, X)) < high
    assert fast.report.output_error == pytest.approx(error(y, mlp(params, X)), rel=1e-2)
    row = next(row for row in fast.report.weights if row.path == "1/w")
    w = packed[1]["w"]
    values = ja.dequantize(w) if isinstance(w, ja.QuantizedArray) else w
    assert (row.format, row.bytes_before, row.bytes_after) == (weights, 4 * 256 * 256, w.nbytes)
    assert row.error == pytest.approx(error(values, params[1]["w"]), rel=1e-3)
    assert fast.report.bytes_after == sum(leaf.nbytes for leaf in jax.tree.leaves(packed))


def test_auto_keeps_packed_weights_finds_ternary_ones_and_makes_the_rest_int8(params, recwarn):
    mixed = [
        params[0] | {"w": ja.quantize(params[0]["w"], "int4")},
        params[1] | {"w": jnp.sign(params[1]["w"]) / 16},
        params[2],
    ]
    _, packed = ja.accelerate(mlp, mixed, X)
    assert formats(packed) == ["int4", "ternary", "int8"] and packed[0]["w"] is mixed[0]["w"] and not recwarn
    np.testing.assert_array_equal(ja.dequantize(packed[1]["w"]), mixed[1]["w"])


def test_auto_makes_nothing_larger_and_warns_if_nothing_is_left():
    with pytest.warns(UserWarning, match="no node is accelerated") as caught:
        fast, packed = ja.accelerate(mlp, mlp_params(4, 256), X[:, :4])
    assert formats(packed) == ["float32"] and "larger" in repr(fast.report) and caught[0].filename == __file__


def test_ternary_and_other_large_errors_warn_with_the_figure(params):
    with pytest.warns(UserWarning, match=r"ternary changed weights by up to 4\d%, and the output .* off by \d\d%"):
        ja.accelerate(mlp, params, X, weights="ternary")
    with pytest.warns(UserWarning, match=r"^the output on the example is off by \d+%"):
        ja.accelerate(lambda p, x: jnp.sin(30 * mlp(p, x)), params, X, weights="int4")


def test_rules_and_exclude_pick_parameters_by_path(params):
    fast, packed = ja.accelerate(
        mlp, params, X, weights="int4", rules={"0/w": "int8", "[01]/*": "float16", "2/w": "int8"}, exclude="2/*"
    )
    assert formats(packed) == ["int8", "float16", "float32"] and packed[2]["w"] is params[2]["w"]
    assert fast.lower(packed, X).as_text().count("@jaxaccel_products") == 1
    with pytest.raises(ValueError, match=r"the glob '0\.w' matches no parameter.*'0/w'"):
        ja.accelerate(mlp, params, X, rules={"0.w": None})


def test_float_activations_leave_only_the_weights_error(params):
    for activations, low, high in (("float", 0, 1e-5), ("int8", 1e-3, 0.02)):
        fast, packed = ja.accelerate(mlp, params, X, weights="int4", activations=activations)
        assert low <= error(fast(packed, X), mlp([p | {"w": ja.dequantize(p["w"])} for p in packed], X)) < high


def test_tolerance_refines_the_most_sensitive_weights_first(params):
    def weighted(params, x):
        return sum(scale * (x @ layer["w"]) for scale, layer in zip((0.01, 1, 0.1), params, strict=True))

    for tolerance, expected in (
        (0.2, ["int4"] * 3),
        (0.02, ["int4", "int8", "int4"]),
        (0.002, ["int4", "float32", "int8"]),
        (1e-9, ["float32"] * 3),
    ):
        fast, packed = ja.accelerate(weighted, params, X, weights="int4", tolerance=tolerance)
        assert formats(packed) == expected and error(fast(packed, X), jax.jit(weighted)(params, X)) <= tolerance


def test_tolerance_prefers_floats_to_a_format_that_is_no_smaller():
    w = normal(6, 128)  # Padded to 32 inputs, it is smaller in int4 and larger in int8.
    _, packed = ja.accelerate(lambda w, x: x @ w, w, X[:, :6], weights="int4", tolerance=0.02)
    np.testing.assert_array_equal(packed, w)


def test_batch_size_runs_any_length_through_one_program(params):
    traced = []
    fast, packed = ja.accelerate(lambda p, x: (traced.append(len(x)), mlp(p, x))[1], params, X, batch_size=4)
    whole, _ = ja.accelerate(mlp, params, X)
    traced.clear()
    for rows in (0, 1, 4, 11):
        x = normal(rows, 256, seed=rows)
        assert error(fast(packed, x), whole(packed, x)) < 1e-3
    assert not traced and "tensor<4x256xf32>" in fast.lower(packed, X).as_text()
    assert error(jax.jit(fast)(packed, X[:7]), whole(packed, X[:7])) < 1e-3


def test_batch_axes_says_which_axis_of_which_argument(params):
    def fn(params, columns, shift):
        return {"y": mlp(params, columns.T + shift[None]).T, "shift": shift * 2}

    fast, packed = ja.accelerate(fn, params, X.T, X[0], batch_size=3, batch_axes=(1, None))
    result, expected = (f(p, X.T[:, :7], X[1]) for f, p in ((fast, packed), (fn, params)))
    assert all(error(result[key], expected[key]) < 0.02 for key in expected)
    with pytest.raises(ValueError, match="one batch length"):
        ja.accelerate(fn, params, X.T[:, :7], X[0], batch_size=3, batch_axes=(1, 0))


@pytest.mark.parametrize(
    "example", [X[:5], np.zeros((32, 256), np.float32), X[:1], jax.ShapeDtypeStruct((5, 256), "float32")]
)
@pytest.mark.parametrize(
    "across",
    [
        lambda y: y.mean(0),
        lambda y: y - y.mean(0, keepdims=True),
        lambda y: y.cumsum(0),
        lambda y: y / len(y),
        lambda y: y @ y.T,
    ],
)
def test_batch_size_is_refused_when_rows_affect_each_other(params, example, across):
    with pytest.raises(ValueError, match="batch_size is refused"):
        ja.accelerate(lambda p, x: across(mlp(p, x)), params[:1], example, batch_size=32)


def test_batch_size_is_refused_while_a_module_changes_its_state():
    module = Stateful(nnx.Rngs(0))
    with pytest.raises(ValueError, match="changes a module's state"):
        ja.accelerate_module(module, normal(8, 128), batch_size=4)
    module.eval()
    assert error(ja.accelerate_module(module, x := normal(9, 128), batch_size=4)(x), module(x)) < 0.02


def test_keyword_and_static_arguments_and_other_shapes(params):
    def fn(params, x, depth, *, scale=1.0, act="tanh", flip=False):
        return getattr(jnp, act)(mlp(params[:depth], x)) * (-scale if flip else scale)

    fast, packed = ja.accelerate(fn, params, X, 3, kwargs={"scale": 2.0}, static_argnames="depth")
    for args, kwargs in (((X, 3), {}), ((X[:3], 1), {"scale": 3.0, "flip": True}), ((X,), {"depth": 2, "act": "cos"})):
        assert error(fast(packed, *args, **kwargs), fn(params, *args, **kwargs)) < 0.02


def test_one_array_at_two_paths_is_packed_once(params):
    fast, packed = ja.accelerate(mlp, [params[0], params[0]], X)
    assert packed[0]["w"] is packed[1]["w"] and fast.report.bytes_after < 1.1 * packed[0]["w"].nbytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "int3"}, "unknown weight format 'int3'"),
        ({"rules": {"*": "fp4"}}, r"the rule '\*': unknown weight format"),
        ({"exclude": ["3/*"]}, "matches no parameter"),
        ({"activations": "int4"}, "activations"),
        ({"weights": "bfloat16", "activations": "int8"}, "only casts"),
        ({"batch_size": 0}, "batch_size must be a whole number, 1 or more, not 0"),
        ({"batch_axes": 1}, "batch_axes needs a batch_size"),
        ({"batch_size": 2, "batch_axes": 5}, "no axis 5"),
        ({"tolerance": 0}, "tolerance must be a number above 0"),
    ],
)
def test_bad_settings_are_named(params, settings, message):
    with pytest.raises(ValueError, match=message):
        ja.accelerate(mlp, params, X, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": [("*", "int4")]}, "rules must map each glob to a format"),
        ({"rules": {0: "int4"}}, "rules takes globs .* 0 is none"),
        ({"exclude": None}, "exclude takes globs .* None is none"),
        ({"exclude": [("0", "w")]}, r"exclude takes globs .* \('0', 'w'\) is none"),
        ({"static_argnums": "depth"}, "must be an integer, not 'depth'"),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(params, settings, message):
    with pytest.raises(TypeError, match=message):
        ja.accelerate(mlp, params, X, **settings)


@pytest.mark.parametrize("entry", [ja.accelerate, ja.trace_graph, ja.trace_tape, ja.profile])
def test_a_misspelt_static_argument_is_refused(params, entry):
    with pytest.raises(ValueError, match="no argument 'dpeth'; it takes params, x, depth"):
        entry(lambda params, x, depth=1: mlp(params[:depth], x), params, X, static_argnames="dpeth")


@pytest.mark.parametrize("wrap", [lambda fn: fn, functools.partial], ids=["plain", "partial"])
def test_a_static_argument_may_belong_to_a_wrapper(params, wrap):
    @functools.wraps(mlp)
    def shortened(params, x, *, depth):
        return mlp(params[:depth], x)

    fast, packed = ja.accelerate(wrap(shortened), params, X, kwargs={"depth": 1}, static_argnames="depth")
    assert error(fast(packed, X, depth=2), mlp(params[:2], X)) < 0.02


@pytest.mark.parametrize(("name", "value"), [("kv_cache", True), ("kv_cache", False), ("max_seq_len", 128)])
def test_a_setting_for_text_generation_is_refused_for_a_function(params, name, value):
    with pytest.raises(ValueError, match=f"{name} applies only to text_generation"):
        ja.inference_pipeline(**{name: value})(ja.trace_graph(mlp, params, X))
    with pytest.raises(TypeError, match=f"unknown setting '{name}'"):
        ja.accelerate(mlp, params, X, **{name: value})


def test_every_way_in_takes_the_same_settings_with_the_same_defaults():
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    pipeline = defaults(ja.inference_pipeline)
    assert pipeline == defaults(ja.stages.inference) | {"fuse": True, "calibration": None}
    del pipeline["kv_cache"], pipeline["max_seq_len"]
    assert defaults(ja.accelerate) == pipeline | defaults(ja.trace_graph)
    assert defaults(ja.accelerate_module) == defaults(ja.accelerate) | {"methods": None}
    recipe = dict.fromkeys(["method", "local_steps", "catch_up"], "auto")
    assert defaults(ja.training_pipeline) == defaults(ja.stages.training) | recipe
    assert defaults(ja.stages.fuse) == {"patterns": tuple(PATTERNS)}


def test_params_that_do_not_fit_the_graph_are_named(params):
    graph = ja.inference_pipeline()(ja.trace_graph(mlp, params, X))
    for wrong, message in (
        (params[:2], "2/b is missing"),
        (params * 2, "3/b is not expected"),
        (mlp_params(256, 256, 256, 9), r"2/b is \[9\], not \[256\]"),
        (jax.tree.map(jnp.float16, params), "0/b is float16, not float32"),
        (jax.tree.map(lambda x: x * np.nan, params), "0/w .* non-finite"),
    ):
        with pytest.raises(ValueError, match=message):
            ja.build_inference(graph, wrong)
    with pytest.raises(ValueError, match="no plan"):
        ja.build_inference(ja.trace_graph(mlp, params, X), params)


@pytest.mark.parametrize("across", [lambda y: (y.astype("float32") + 100).mean(), lambda y: y + y.mean(0)[None] / 50])
def test_batch_size_is_refused_even_where_16_bit_rounding_is_larger_than_the_effect(params, across):
    coarse = jax.tree.map(jnp.bfloat16, params[:1])
    with pytest.raises(ValueError, match="batch_size is refused"):
        ja.accelerate(lambda p, x: across(mlp(p, x)), coarse, jnp.bfloat16(X[:5]), batch_size=32)


def test_batch_size_is_checked_again_for_other_static_values(params):
    def fn(params, x, keys, center=False, gain="1"):
        y = mlp(params, x) * int(gain) + jax.vmap(jax.random.normal)(keys)[:, None]
        return y - y.mean(0)[None] if center else y

    keys = jax.random.split(jax.random.key(0), len(X))
    fast, packed = ja.accelerate(fn, params, X, keys, batch_size=3)
    assert error(fast(packed, X, keys, gain="2"), fn(params, X, keys, gain="2")) < 0.02
    with pytest.raises(ValueError, match="batch_size is refused"):
        fast(packed, X, keys, center=True)


def test_a_mask_or_a_dead_example_does_not_pass_for_accuracy(params):
    fast, _ = ja.accelerate(lambda p, x: mlp(p, x).at[:, 0].set(-1e9), params, X, weights="int4")
    assert fast.report.output_error > 0.1
    with pytest.warns(UserWarning, match="does not depend on the packed weights"):
        ja.accelerate(mlp, params[:1], X * 0, weights="int4")


def test_an_object_that_could_change_unseen_is_refused_and_so_is_a_ref(params):
    class Batch:
        def __init__(self, x):
            self.x = x

    with pytest.raises(TypeError, match="a Batch is neither an array nor a pytree"):
        ja.accelerate(lambda p, batch: mlp(p, batch.x), params, Batch(X))
    count = jax.new_ref(0)
    with pytest.raises(ValueError, match=r"jax\.Ref"):
        ja.accelerate(lambda p, x: (jax.ref.addupdate(count, (), 1), mlp(p, x))[1], params, X)


def test_a_rule_that_cannot_change_a_packed_weight_warns(params):
    with pytest.warns(UserWarning, match="does not change 0/w, which is int8 already"):
        ja.accelerate(mlp, ja.accelerate(mlp, params, X)[1], X, rules={"0/w": "int4"})


def test_a_keyword_of_the_function_is_not_taken_for_a_setting(params):
    with pytest.raises(TypeError, match=r"unknown setting 'train'; choose from weights, rules.*kwargs="):
        ja.accelerate(mlp, params, X, train=False)
    with pytest.raises(TypeError, match=r"unknown setting 'warmup'; choose from .*warmup_steps"):
        ja.training_pipeline(0.1, warmup=3)


def test_a_model_in_place_of_a_function_is_told_the_call():
    for model in (nnx.Linear(256, 8, rngs=nnx.Rngs(0)), linen.Dense(8), eqx.nn.Linear(256, 8, key=jax.random.key(0))):
        with pytest.raises(TypeError, match=r"function of the parameters.*NNX.*Linen.*Equinox"):
            ja.accelerate(model, X)
    with pytest.raises(TypeError, match=r"this Dense is none.*model\.apply"):
        ja.accelerate_module(linen.Dense(8), X)


def test_a_partial_that_holds_its_input_is_a_function():
    fast, packed = ja.accelerate(jax.tree_util.Partial(jnp.matmul, jnp.ones(256)), jnp.ones((256, 128)))
    assert packed.format == "ternary" and np.allclose(fast(packed), 256)


def test_the_warning_that_nothing_is_accelerated_gives_a_reason(params):
    with pytest.warns(UserWarning, match="leaves 0/w as it is: it is used by sin"):
        ja.accelerate(lambda p, x: x @ jnp.sin(p[0]["w"]), params, X)
    with pytest.warns(UserWarning, match="weights that it closes over are not seen"):
        ja.accelerate(lambda _, x: mlp(params, x), {}, X)
