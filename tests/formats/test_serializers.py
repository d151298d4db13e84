"""Packed weights through `flax.serialization` and `jax.export`, and NNX caches beside saved weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxaccel as ja
from jaxaccel.formats.settings import TreeSettings
from tests.oracles import error, normal, rotated_weight, weight

SETTINGS = TreeSettings(("kept",), 4, (0, None))
CAST = ja.FloatWeight(np.ones(3, np.float16), np.dtype("float32"), SETTINGS)


def test_flax_restores_the_bits_and_what_they_mean():
    rotated, values = rotated_weight("int4", 64, 8)
    saved = {"w": dataclasses.replace(rotated, activations="float"), "cast": CAST}
    target = {"w": ja.quantize(np.ones((64, 8), np.float32), "int4"), "cast": jax.tree.map(np.zeros_like, CAST)}
    on_device = jax.tree.map(jnp.asarray, serialization.to_state_dict(saved))
    for back in (
        serialization.from_bytes(target, serialization.to_bytes(saved)),
        serialization.from_state_dict(target, on_device),
    ):
        assert error(ja.matmul(normal(2, 64), back["w"]), normal(2, 64) @ values) < 1e-5
        assert back["cast"].values.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (lambda: weight("int8", 64, 8)[0], None, r"has QuantizedArray\(int8.* at ./w, .*int4"),
        (lambda: weight("int4", 60, 8)[0], None, r"int4\[60, 8\].*int4\[64, 8\]"),  # Their leaves have one shape.
        (lambda: normal(64, 8), None, "no packed weight at ./w"),
        (lambda: weight("int4", 64, 8)[0], CAST, "no plain array at ./w"),
    ],
)
def test_flax_refuses_another_format_or_shape(saved, target, message):
    target = weight("int4", 64, 8)[0] if target is None else target
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes({"w": target}, serialization.to_bytes({"w": saved()}))


def test_an_exported_that_takes_our_pytrees_is_serialized():
    qw, values = rotated_weight("int4", 64, 8)
    arguments = normal(2, 64), dataclasses.replace(qw, settings=SETTINGS), CAST, ja.KVCache.empty(1, 2, 1, 1)
    exported = ja.export_program(jax.jit(lambda x, w, *others: (ja.matmul(x, w), others)))(*arguments)
    y, others = jax.export.deserialize(exported.serialize()).call(*arguments)
    assert error(y, arguments[0] @ values) < 0.01
    assert jax.tree.structure(others) == jax.tree.structure(arguments[2:])


def attention(slots):
    layer = nnx.MultiHeadAttention(1, 4, decode=True, rngs=nnx.Rngs(0))
    if slots:
        layer.init_cache((1, slots, 4))
    return layer


def test_a_cache_is_not_saved_and_comes_from_like(tmp_path):
    used = attention(3)
    used.cache_index[...] = 2
    used.out.bias[...] = jnp.arange(4.0)
    ja.save_params(tmp_path / "file", used)
    assert b"cached_key:" not in (tmp_path / "file").read_bytes()
    for like in (attention(7), nnx.eval_shape(lambda: attention(7))):
        loaded = ja.load_params(tmp_path / "file", like)
        assert loaded.cached_key[...].shape[1] == 7 and loaded.cache_index[...] == 0 and loaded.out.bias[3] == 3
    assert ja.load_params(tmp_path / "file", attention(0)).cached_key is None

    ja.save_params(tmp_path / "cache", nnx.state(used, nnx.Cache))
    assert ja.load_params(tmp_path / "cache", nnx.state(attention(3), nnx.Cache))["cache_index"][...] == 2


def test_a_cache_in_an_older_file_does_not_pin_the_size_and_no_other_is_guessed(tmp_path):
    ja.save_params(tmp_path / "file", {"w": np.ones(2, np.float32), "table": np.ones(3, np.float32)})
    shape = jax.ShapeDtypeStruct((9,), jnp.float32)
    loaded = ja.load_params(tmp_path / "file", {"w": nnx.Param(jnp.zeros(2)), "table": nnx.Cache(shape)})
    assert loaded["w"][0] == 1 and loaded["table"].get_raw_value() == shape
