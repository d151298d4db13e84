"""The bound on the output's error: 5% where nobody named a format, or the tolerance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.pipeline.backoff import Choice, back_off
from tests.oracles import error, normal

X = normal(4, 128)
NAMES = "abc"
INT8 = "int8", "int8"
CHANNEL = "int8_channel", "int8"


def chain(faulty, size=3000.0):
    """Returns three layers and their weights. One has a large input feature, which its weight ignores."""
    params = {name: normal(128, 128, seed=seed) / 11 for seed, name in enumerate(NAMES, 1)}
    params[faulty][7] = 0

    def fn(params, x):
        for name in NAMES:
            x = jnp.tanh((jnp.asarray(x).at[:, 7].set(size) if name == faulty else x) @ params[name])
        return x

    return fn, params


def ways(packed):
    """Returns each weight's format and activations, or None for floats."""
    return {name: (w.format, w.activations) if isinstance(w, ja.QuantizedArray) else None for name, w in packed.items()}


def test_only_the_layer_with_a_large_feature_gets_float_activations(recwarn):
    fn, params = chain("b")
    fast, packed = ja.accelerate(fn, params, X)
    assert ways(packed) == {"a": INT8, "b": ("int8", "float"), "c": INT8} and not recwarn
    assert fast.report.output_error == pytest.approx(error(fast(packed, X), fn(params, X)), rel=1e-2)
    assert fast.report.output_error < 0.02
    assert [bool(weight.note) for weight in fast.report.weights] == [False, True, False]


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(NAMES), st.floats(0, 6))
def test_the_default_holds_for_a_feature_of_any_size_in_any_layer(faulty, digits):
    fn, params = chain(faulty, 10**digits)
    fast, packed = ja.accelerate(fn, params, X)
    assert error(fast(packed, X), fn(params, X)) < 0.05
    assert all(way == INT8 for name, way in ways(packed).items() if name != faulty)


@pytest.mark.parametrize("largest", [0.3, 30.0, np.inf])
def test_among_many_layers_only_those_at_fault_change_however_large_their_error(largest):
    graph = ja.trace_graph(lambda ws, x: sum(x @ w for w in ws), [normal(128, 128)] * 200, X)
    parameters = {parameter.path: parameter for parameter in graph.parameters}
    local_errors = {("17", "activations"): 0.3, ("101", "weight"): 0.05}

    class Amplifying:
        """The output is off by more than the two layers at fault are."""

        def error(self, choices):
            return largest if choices["17"].rounds_activations else 0.2 if choices["101"].format else 0.03

        def sensitivity(self, path, choice, cause):
            return local_errors.get((path, cause), 0.005)

    chosen = back_off(dict.fromkeys(parameters, Choice("auto")), parameters, Amplifying(), 0.05, may_keep_floats=True)
    changed = {path: choice for path, choice in chosen.items() if choice != Choice("auto")}
    assert changed == {"17": Choice("auto", "float"), "101": Choice(None)}


def test_a_weight_whose_own_rounding_is_at_fault_stays_in_float():
    fn, params = chain("b", size=0.0)
    params["b"][7] = 1000  # It sets the scale of its group of 32 inputs.
    fast, packed = ja.accelerate(fn, params, X)
    assert ways(packed) == {"a": INT8, "b": None, "c": INT8} and error(fast(packed, X), fn(params, X)) < 0.02


def test_a_named_format_is_kept_and_its_error_is_not_charged_to_the_others():
    fn, params = chain("b")
    with pytest.warns(UserWarning, match="off by"):
        _, packed = ja.accelerate(fn, params, X, rules={"b": "int8"})
    assert ways(packed) == dict.fromkeys(NAMES, INT8)


def test_with_int8_activations_asked_for_the_layer_at_fault_is_unpacked():
    _, packed = ja.accelerate(*chain("b"), X, activations="int8")
    assert ways(packed) == {"a": INT8, "b": None, "c": INT8}


@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 0.015), ("int4", 0.2)])
def test_a_tolerance_sees_the_rounding_of_activations_and_unpacks_nothing(weights, tolerance):
    fn, params = chain("c")
    fast, packed = ja.accelerate(fn, params, X, weights=weights, tolerance=tolerance)
    format = "int8" if weights == "auto" else weights
    assert ways(packed) == {"a": (format, "int8"), "b": (format, "int8"), "c": (format, "float")}
    assert error(fast(packed, X), fn(params, X)) <= tolerance


@pytest.mark.parametrize(
    ("size", "activations", "way"),
    [(0.0, None, CHANNEL), (40.0, None, INT8), (40.0, "int8", INT8), (3000.0, None, ("int8", "float"))],
)
def test_a_tolerance_moves_int8_channel_to_int8_and_only_then_further(size, activations, way):
    fn, params = chain("b", size)
    fast, packed = ja.accelerate(fn, params, X, weights="int8_channel", activations=activations, tolerance=0.09)
    assert ways(packed) == {"a": CHANNEL, "b": way, "c": CHANNEL}
    assert error(fast(packed, X), fn(params, X)) <= 0.09


def test_no_layer_goes_past_int8_while_moving_others_there_is_enough():
    graph = ja.trace_graph(lambda ws, x: sum(x @ w for w in ws), [normal(128, 128)] * 10, X)
    parameters = {parameter.path: parameter for parameter in graph.parameters}

    class Independent:
        """In `int8` the first layer is still worse than any other is in `int8_channel`."""

        def error(self, choices):
            return np.linalg.norm([self.sensitivity(path, choice, "activations") for path, choice in choices.items()])

        def sensitivity(self, path, choice, cause):
            errors = {CHANNEL: (0.2, 0.02), INT8: (0.04, 0.001)}.get((choice.format, choice.activations), (0, 0))
            return errors[path != "0"] if cause == "activations" else 0.0

    planned = dict.fromkeys(parameters, Choice("int8_channel"))
    chosen = back_off(planned, parameters, Independent(), 0.05, may_keep_floats=True)
    assert list(chosen.values()) == [Choice("int8")] * 8 + [Choice("int8_channel")] * 2


@pytest.mark.slow
def test_int8_channel_that_was_packed_by_hand_keeps_its_format():
    fn, params = chain("b")
    _, packed = ja.accelerate(fn, {name: ja.quantize(w, "int8_channel") for name, w in params.items()}, X)
    assert ways(packed) == {"a": CHANNEL, "b": ("int8_channel", "float"), "c": CHANNEL}


@pytest.mark.slow
def test_weights_packed_by_hand_or_rounded_by_the_function_are_measured_too():
    fn, params = chain("b")
    by_hand = {name: ja.quantize(w, "int4") for name, w in params.items()}
    fast, packed = ja.accelerate(fn, by_hand, X)
    assert ways(packed) == {"a": ("int4", "int8"), "b": ("int4", "float"), "c": ("int4", "int8")}
    assert error(fast(packed, X), fn({name: ja.dequantize(w) for name, w in by_hand.items()}, X)) < 0.02

    rounded = ja.ternary_aware(fn)
    fast, packed = ja.accelerate(rounded, params, X)
    assert ways(packed) == {"a": ("ternary", "int8"), "b": ("ternary", "float"), "c": ("ternary", "int8")}
    assert error(fast(packed, X), rounded(params, X)) < 0.02


@pytest.mark.slow
def test_the_default_holds_in_a_scanned_stack_a_module_and_an_integer_output():
    x = X.copy()
    stack = normal(2, 128, 128) / 11
    x[:, 7], stack[:, 7] = 3000, 0

    def scanned(stack, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]

    fast, packed = ja.accelerate(scanned, stack, x)
    assert packed.format == "int8" and error(fast(packed, x), scanned(stack, x)) < 0.02

    module = nnx.Linear(128, 128, kernel_init=lambda *_: jnp.asarray(stack[0]), rngs=nnx.Rngs(0))
    assert error(ja.accelerate_module(module, x)(x), x @ stack[0]) < 0.02

    rows = normal(200, 128)
    rows[:, 7] = 3000
    fast, packed = ja.accelerate(lambda w, x: (x @ w).argmax(-1), stack[0], rows)
    assert np.mean(fast(packed, rows) != (rows @ stack[0]).argmax(-1)) <= 0.05


@pytest.mark.filterwarnings("ignore:.*does not depend on the packed weights")
@pytest.mark.parametrize("example", [jax.ShapeDtypeStruct(X.shape, X.dtype), np.zeros_like(X)], ids=["shape", "zeros"])
def test_an_example_that_shows_no_error_leaves_activations_in_float(example):
    w = normal(128, 128)
    x = X.copy()
    w[7], x[:, 7] = 0, 3000
    fast, packed = ja.accelerate(lambda w, x: x @ w, w, example)
    assert packed.format == "int8" and error(fast(packed, x), x @ w) < 0.01
