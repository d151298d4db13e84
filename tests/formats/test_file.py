import collections
import enum
import fractions
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import jaxaccel as ja
from tests.models import EquinoxModel
from tests.oracles import FORMATS, error, normal, weight

SAVED = Path(__file__).parents[1] / "data"


def example():
    """With every kind of leaf and container. `data/params_v1.safetensors` was written from it."""
    w = np.float32(np.sin(np.arange(40 * 3)).reshape(40, 3))
    packed = {format: ja.quantize(w, format) for format in ("ternary", "int4", "q4_k", "int8")}
    return {
        "packed": packed,
        "again": packed["int4"],
        "stack": ja.quantize(w.reshape(20, 2, 3), "ternary", axes=0, stack_axes=1),
        "layers": [{"bias": jnp.arange(3, dtype=jnp.bfloat16)}, (None, 0.5, "relu", True, jnp.array([True]), {}, [])],
        "numbered": {7: jnp.zeros((0, 2)), 8: np.arange(6).reshape(2, 3).T * 2**40, 9: jnp.float32(1)},
        "key": jax.random.key(3),
    }


def values():
    """Returns leaves that are no arrays, and keys that are no strings. Version 1 could not hold them."""
    return {
        "leaves": [b"\x00\xff", 1 + 2j, {1, 2}, frozenset({("a", 1)}), float("inf"), 2**70],
        "dtypes": [jnp.dtype("bfloat16"), jnp.bfloat16, np.float32],
        "flat": {("dense", "kernel"): 1, ("dense", "bias"): 2},
        "odd keys": [{None: 1}, {0.5: 1}, {True: 1}, {b"k": 1}],
    }


def with_settings():
    """Returns a function, its input and parameters. `data/params_v2.safetensors` holds them packed, and `values()`."""
    w = np.float32(np.sin(np.arange(32 * 128)).reshape(32, 128))
    x = np.float32(np.cos(np.arange(64)).reshape(2, 32))
    w[7], x[:, 7] = 0, 3000
    return (
        (lambda p, x: x @ p["packed"] + x @ p["cast"] + x @ p["kept"]),
        x,
        {"packed": w, "cast": w * 2, "kept": w * 3},
    )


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


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_comes_back_bit_for_bit(tmp_path, format):
    qw = weight(format, 33, 7)[0]
    ja.save_params(tmp_path / "params.safetensors", {"w": qw})
    assert plain(ja.load_params(tmp_path / "params.safetensors")) == plain({"w": qw})


def test_a_file_of_version_1_opens_whole():
    loaded = ja.load_params(SAVED / "params_v1.safetensors")
    expected = example()
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    w = np.sin(np.arange(40 * 3)).reshape(40, 3)
    for format, bound in {"ternary": 0.35, "int4": 0.07, "q4_k": 0.07, "int8": 0.005}.items():
        assert error(ja.dequantize(loaded["packed"][format]), w) < bound
    assert error(ja.dequantize(loaded["stack"]), w.reshape(20, 2, 3)) < 0.35
    assert all(plain(loaded[key]) == plain(expected[key]) for key in ("layers", "numbered", "key"))


def test_a_file_of_version_2_opens_whole_and_runs_as_it_was_saved():
    loaded = ja.load_params(SAVED / "params_v2.safetensors")
    assert repr(loaded.pop("values")) == repr(jax.tree.map(lambda x: x, values()))
    fn, x, params = with_settings()
    fast, packed = ja.accelerate(fn, loaded, np.ones_like(x))
    assert [weight.format for weight in fast.report.weights] == ["bfloat16", "float32", "int8"]
    assert packed["packed"].activations == "float" and error(fast(packed, x), fn(params, x)) < 0.01
    assert "tensor<3x32xf32>" in fast.lower(packed, x).as_text()  # It was saved with batch_size=3.


def test_a_file_of_version_3_opens_with_its_rotated_weights():
    loaded = ja.load_params(SAVED / "params_v3.safetensors")
    w = np.sin(np.arange(72 * 3) ** 2).reshape(72, 3)
    for format, bound in {"int4": 0.13, "int5": 0.065, "int6": 0.033}.items():
        assert loaded[format].format == format and loaded[format].rotated
        assert error(ja.dequantize(loaded[format]), w) < bound


_HASHABLE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
_TREES = st.recursive(
    _HASHABLE | st.complex_numbers(allow_nan=False) | st.sets(_HASHABLE, max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_HASHABLE, inner, max_size=1),
    max_leaves=6,
)


@given(_TREES)
def test_any_tree_of_plain_values_comes_back_equal(tmp_path_factory, tree):
    file = tmp_path_factory.mktemp("tree") / "file"
    ja.save_params(file, tree)
    loaded = ja.load_params(file)
    assert loaded == tree and list(map(type, jax.tree.leaves(loaded))) == list(map(type, jax.tree.leaves(tree)))


def test_leaves_that_are_no_arrays_come_from_the_file_and_not_from_like(tmp_path):
    ja.save_params(tmp_path / "file", values() | {"mode": "saved"})
    assert ja.load_params(tmp_path / "file", like=values() | {"mode": "other"}) == values() | {"mode": "saved"}


def test_a_weak_type_is_kept_so_that_products_keep_their_dtype(tmp_path):
    ja.save_params(tmp_path / "file", {"weak": jnp.full(2, 0.5), "scalar": jnp.asarray(3), "strong": jnp.ones(2)})
    loaded = ja.load_params(tmp_path / "file")
    x = jnp.ones(2, jnp.bfloat16)
    assert (x * loaded["weak"]).dtype == jnp.bfloat16 and (x * loaded["strong"]).dtype == jnp.float32
    assert loaded["weak"].tolist() == [0.5, 0.5] and loaded["scalar"] == 3 and loaded["scalar"].weak_type


@pytest.mark.parametrize(
    "leaf",
    [Path("a"), range(3), fractions.Fraction(1, 3), bytearray(2), np.array(["a"]), np.ma.masked_array([1], [True])],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_that_would_not_come_back_is_refused_by_its_path(tmp_path, leaf):
    with pytest.raises(TypeError, match="outer/leaf"):
        ja.save_params(tmp_path / "file", {"outer": {"leaf": leaf}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", [jax.nn.relu, dict, enum.Enum("Mode", "FAST").FAST])
def test_code_needs_a_like(tmp_path, code):
    ja.save_params(tmp_path / "file", {"act": code, "w": 2})
    with pytest.raises(ValueError, match=r"'act' is code.*`like`"):
        ja.load_params(tmp_path / "file")
    assert ja.load_params(tmp_path / "file", like={"act": code, "w": 0}) == {"act": code, "w": 2}


def test_no_changed_bit_gives_another_tree(tmp_path):
    tree = {"w": ja.quantize(normal(32, 1), "int4"), "b": jnp.arange(4, dtype=jnp.int16), "gain": 1.5}
    ja.save_params(file := tmp_path / "file", tree)
    whole = file.read_bytes()
    refused = 0
    header = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(header), *range(header, len(whole), 97), len(whole) - 1]
    for place in places:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            assert plain(ja.load_params(file)) == plain(tree)
        except ValueError:
            refused += 1
    assert refused > 0.99 * len(places)


def test_like_supplies_the_containers_and_what_is_no_array(tmp_path):
    model = EquinoxModel(jax.random.key(0))
    ids = np.arange(5)
    with jax.numpy_rank_promotion("allow"):
        fast, packed = ja.accelerate(lambda model, ids: model(ids), model, ids)
        ja.save_params(tmp_path / "model", packed)
        np.testing.assert_array_equal(fast(ja.load_params(tmp_path / "model", like=model), ids), fast(packed, ids))
    as_dicts = ja.load_params(tmp_path / "model")
    assert as_dicts["embed"]["weight"].format == "int8"
    with pytest.raises(ValueError, match="'head/activation' is code"):
        as_dicts["head"]["activation"](0.0)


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
        (lambda p: rewrite(p, lambda t, m: m.update({"jaxaccel.version": "4"})), "version 4.*newer"),
        (lambda p: rewrite(p, lambda t, m: t["packed/int8:codes"].put(0, 1)), "packed/int8:codes .* checksum"),
        (lambda p: rewrite(p, with_entry(activations="float")), "header does not match its checksum"),
        (lambda p: rewrite(p, with_entry(activations="int4")), "the activations of"),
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


def test_a_files_name_stays_text(tmp_path):
    file = tmp_path / "a\x1b[31m"
    with pytest.raises(FileNotFoundError, match=r"a\\x1b"):
        ja.load_params(file)
    with pytest.raises(OSError, match=r"cannot write .*a\\x1b"):
        ja.save_params(file / "missing", {})
    file.write_bytes(b"")
    with pytest.raises(ValueError, match=r"a\\x1b.* is cut short"):
        ja.load_params(file)


def test_a_folder_is_named_as_one(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        ja.load_params(tmp_path)
