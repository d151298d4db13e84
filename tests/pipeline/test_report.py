"""What stays in float, and what is said of it."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxaccel as ja
from jaxaccel.formats.array import is_packed
from tests.oracles import FORMATS, error, normal

X = normal(4, 64)


def mixed(p, x):
    return ((x @ p["w"])[None] + p["offset"])[0] @ jnp.exp(p["<large>"] / 9) @ (p["small"] + 1)


def params(large):
    return {
        "w": normal(64, 64),
        "offset": np.zeros((1, 1, 64), "f4"),
        "<large>": normal(64, large),
        "small": normal(large, 8),
    }


def warned(*args, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast, _ = ja.accelerate(*args, **settings)
    return fast.report, [str(w.message) for w in caught if w.category is ja.JaxaccelWarning]


def test_the_report_opens_with_the_packed_share_and_the_causes():
    report, (message,) = warned(mixed, params(64), X)
    assert report.packed_share == 64 / 136
    title, first, second, *_ = str(report).splitlines()
    assert "47% of the weights packed" in title and "offset" not in str(report)
    assert first == "In float: 16.4 kB in <large>: it is used by div." and "2.0 kB in small" in second
    assert message == "53% of the weights' bytes stay in float; the most are 16.4 kB in <large>: it is used by div"
    assert "&lt;large&gt;: it is used" in report._repr_html_()


@pytest.mark.parametrize(
    ("large", "settings"), [(16, {}), (64, {"exclude": ["<large>"]}), (64, {"weights": "bfloat16"})]
)
def test_a_small_share_in_float_or_a_wanted_one_gives_no_warning(large, settings):
    assert warned(mixed, params(large), X, **settings)[1] == []


def test_with_nothing_packed_one_warning_names_the_largest_weight():
    _, (message,) = warned(
        lambda p, x: x @ (p["a"] + 1) @ jnp.sin(p["b"]), {"a": normal(64, 8), "b": normal(8, 640)}, X
    )
    assert "leaves b as it is: it is used by sin" in message


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_no_weight_is_made_larger_and_a_narrow_one_pays_for_no_padding(format):
    weights = [normal(64, 1), normal(1, 3), normal(3, 256), normal(256, 16)]
    _, packed = ja.accelerate(lambda p, x: x @ p[0] @ p[1] @ p[2] @ p[3], weights, X, weights=format)
    assert all(new.nbytes <= old.nbytes for new, old in zip(packed, weights, strict=True)) and not is_packed(packed[1])
    assert packed[3].nbytes < weights[3].nbytes * 0.27


def test_a_filters_rounding_errors_cancel_over_its_taps():
    def fn(w, x):
        return lax.conv_general_dilated(x, w, (1, 1), "VALID")

    w = normal(32, 64, 3, 3)
    smooth = np.broadcast_to(normal(1, 64, 1, 1), (1, 64, 5, 5))
    fast, packed = ja.accelerate(fn, w, smooth, weights="int8", activations="float")
    plain = ja.dequantize(ja.quantize(w, "int8_channel", axes=(1, 2, 3)))
    assert packed.format == "int8_channel"
    assert fast.report.weights[0].error == pytest.approx(error(ja.dequantize(packed), w), rel=1e-3)
    assert error(fast(packed, smooth), fn(w, smooth)) < 0.4 * error(fn(plain, smooth), fn(w, smooth))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.slow
def test_a_transposed_convolution_is_calibrated(groups):
    def fn(w, x):
        return lax.conv_general_dilated(x, w[:, :, ::-1], (1,), [(2, 1)], (2,), (3,), feature_group_count=groups)

    w = normal(32, 32 // groups, 3)
    mixing = normal(32, 4, seed=1)
    data = [np.einsum("ck,bkt->bct", mixing, normal(2, 4, 64, seed=seed)) for seed in range(9)]
    calibration = [(x,) for x in data[1:]]
    errors = []
    for given in (None, calibration):
        with warnings.catch_warnings(action="ignore"):
            fast, packed = ja.accelerate(fn, w, data[1], weights="int4", calibration=given)
        errors.append(error(fast(packed, data[0]), fn(w, data[0])))
    assert errors[1] <= errors[0] * (0.5 if groups == 1 else 1)
