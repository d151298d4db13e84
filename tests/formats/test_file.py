import collections
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import jaxaccel as ja
from tests.models import EquinoxModel
from tests.oracles import FORMATS, error, normal

SAVED = Path(__file__).parents[1] / "data"


def example():
    """With every kind of leaf and container. `data/params_v1.safetensors` was written from it."""
    w = np.float32(np.sin(np.arange(40 * 3)).reshape(40, 3))
    packed = {format: ja.quantize(w, format) for format in FORMATS}
    return {
        "packed": packed,
        "again": packed["int4"],
        "stack": ja.quantize(w.reshape(20, 2, 3), "ternary", axes=0, stack_axes=1),
        "layers": [{"bias": jnp.arange(3, dtype=jnp.bfloat16)}, (None, 0.5, "relu", True, jnp.array([True]), {}, [])],
        "numbered": {7: jnp.zeros((0, 2)), 8: np.arange(6).reshape(2, 3).T * 2**40, 9: jnp.float32(1)},
        "key": jax.random.key(3),
    }


def plain(tree):
    def leaf(x):
        x = jax.random.key_data(x) if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return (x.dtype, x.shape, np.asarray(x).tobytes()) if hasattr(x, "dtype") else x

    return jax.tree.structure(tree), [leaf(x) for x in jax.tree.leaves(tree)]


@pytest.fixture
def path(tmp_path):
    ja.save_params(tmp_path / "params.safetensors", example())
    return tmp_path / "params.safetensors"


def test_a_tree_comes_back_bit_for_bit(path):
    for loaded in (ja.load_params(path), ja.load_params(str(path), like=example())):
        assert plain(loaded) == plain(example()) and loaded["again"] is loaded["packed"]["int4"]


def test_a_file_of_version_1_opens_whole():
    loaded, expected = ja.load_params(SAVED / "params_v1.safetensors"), example()
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    w = np.sin(np.arange(40 * 3)).reshape(40, 3)
    for format, bound in {"ternary": 0.35, "int4": 0.07, "q4_k": 0.07, "int8": 0.005}.items():
        assert error(ja.dequantize(loaded["packed"][format]), w) < bound
    assert error(ja.dequantize(loaded["stack"]), w.reshape(20, 2, 3)) < 0.35
    assert all(plain(loaded[key]) == plain(expected[key]) for key in ("layers", "numbered", "key"))


def test_like_supplies_the_containers_and_what_is_no_array(tmp_path):
    model, ids = EquinoxModel(jax.random.key(0)), np.arange(5)
    with jax.numpy_rank_promotion("allow"):
        fast, packed = ja.accelerate(lambda model, ids: model(ids), model, ids)
        ja.save_params(tmp_path / "model", packed)
        np.testing.assert_array_equal(fast(ja.load_params(tmp_path / "model", like=model), ids), fast(packed, ids))
    assert ja.load_params(tmp_path / "model")["embed"]["weight"].format == "int8"


def test_a_like_that_differs_is_named(path):
    with pytest.raises(ValueError, match=r"again is \[40, 3\], not \[40, 4\]"):
        ja.load_params(path, like=example() | {"again": normal(40, 4)})
    with pytest.raises(ValueError, match="extra is missing"):
        ja.load_params(path, like=example() | {"extra": normal(1)})


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    change(tensors, metadata)
    save_file(tensors, path, metadata)


def with_entry(**changes):
    def change(tensors, metadata):
        entries = json.loads(metadata["jaxaccel.arrays"])
        entries["packed/int8"] |= changes
        metadata["jaxaccel.arrays"] = json.dumps(entries)

    return change


def with_tree(outline):
    return lambda tensors, metadata: metadata.update({"jaxaccel.tree": json.dumps(outline)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
        (lambda p: p.write_bytes(b""), "cut short"),
        (lambda p: p.write_bytes(b"\x80\x04 a pickle, perhaps"), "no safetensors file"),
        (lambda p: save_file({"w": normal(2)}, p), "save_params did not write it"),
        (lambda p: rewrite(p, lambda t, m: m.update({"jaxaccel.version": "2"})), "version 2.*newer"),
        (lambda p: rewrite(p, lambda t, m: t.pop("packed/int8:scales")), "damaged"),
        (lambda p: rewrite(p, lambda t, m: m.update({"jaxaccel.tree": "[1"})), "damaged"),
        (lambda p: rewrite(p, with_entry(format="int4")), "damaged.*codes"),
        (lambda p: rewrite(p, with_entry(format="fp4")), "damaged.*fp4"),
        (lambda p: rewrite(p, with_entry(layer_shape=[10**12, 3])), "damaged.*codes"),
        (lambda p: rewrite(p, with_entry(axes=[5])), "the axes of packed/int8 cannot be"),
        (lambda p: rewrite(p, with_entry(axes=[-2])), "the axes of"),
        (lambda p: rewrite(p, with_entry(outer_shape=[None, "x"])), "the outer_shape of"),
        (lambda p: rewrite(p, with_entry(layer_shape=[40.0, 3])), "the layer_shape of"),
        (lambda p: rewrite(p, with_entry(layer_shape=[40, 3] + [1] * 63)), "the layer_shape of"),
        (lambda p: rewrite(p, with_entry(dtype="int8")), "the dtype of"),
        (lambda p: rewrite(p, with_tree({"dict": [[None, {"value": 1}]]})), "keys of a dict"),
        (lambda p: rewrite(p, with_tree({"dict": [["a", {"value": 1}]] * 2})), "keys of a dict"),
        (lambda p: rewrite(p, with_tree({"set": "key"})), "a tree cannot hold"),
    ],
)
def test_a_cut_foreign_or_newer_file_is_named(path, spoil, message):
    spoil(path)
    with pytest.raises(ValueError, match=message):
        ja.load_params(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        ja.save_params(path, {"w": normal(3)})
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_is_refused(tmp_path):
    with pytest.raises(TypeError, match="w has a shape but no values"):
        ja.save_params(tmp_path / "file", {"w": jax.ShapeDtypeStruct((2,), "float32")})
    with pytest.raises(ValueError, match="two parameters have the path 'a/b'"):
        ja.save_params(tmp_path / "file", {"a/b": normal(1), "a": {"b": normal(1)}})
    assert not list(tmp_path.iterdir())


def test_python_numbers_and_arrays_without_axes_stand_for_each_other(tmp_path):
    ja.save_params(tmp_path / "file", {"a": 0.5, "b": jnp.int32(3), "c": 7})
    like = {"a": jax.ShapeDtypeStruct((), "float32"), "b": 0, "c": 0}
    assert ja.load_params(tmp_path / "file", like) == {"a": 0.5, "b": 3, "c": 7}


def test_keys_of_two_kinds_come_back_as_a_tree(tmp_path):
    tree = collections.OrderedDict([("a", jnp.ones(2)), (0, jnp.zeros(3))])
    ja.save_params(tmp_path / "file", tree)
    assert plain(ja.load_params(tmp_path / "file")) == plain(ja.load_params(tmp_path / "file", tree)) == plain(tree)


def test_a_folder_is_named_as_one(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        ja.load_params(tmp_path)
