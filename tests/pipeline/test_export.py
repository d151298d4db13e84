"""`export`, `load` and the plain route through `jax.export`."""

import collections
import copy
import dataclasses
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import jaxaccel as ja
from jaxaccel.formats import file
from jaxaccel.kernels.cpu import library
from tests.oracles import FORMATS, error, normal, weight

X = normal(3, 64)
W = normal(64, 32, seed=1)
IMAGES = normal(2, 6, 6, 16)
Pair = collections.namedtuple("Pair", ["first", "second"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    rows: Any
    gain: float = dataclasses.field(default=2.0, metadata={"static": True})


def network(params, images):
    y = jax.lax.conv_general_dilated(images, params["filter"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return jnp.tanh(jax.nn.relu(y).mean((1, 2)) @ params["w"] / 100)


PARAMS = {"filter": normal(3, 3, 16, 64), "w": W}


def shapes(sizes):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), jnp.float32)


def native_calls(path):
    program = jax.export.deserialize(bytearray(load_file(path)["jaxaccel.program"])).mlir_module()
    return set(re.findall(r"custom_call @jaxaccel_(\w+)_v\d", program))


@pytest.fixture(scope="module")
def accelerated():
    return ja.accelerate(network, PARAMS, shapes("2, 6, 6, 16"), weights="int8_channel")


@pytest.fixture(scope="module")
def original(accelerated, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.safetensors"
    ja.export(path, *accelerated, IMAGES)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_file_holds_the_fused_program_and_the_weights(accelerated, original):
    fast, packed = accelerated
    model = ja.load(original)
    assert np.array_equal(model(IMAGES), fast(packed, IMAGES)) and error(model(IMAGES), network(PARAMS, IMAGES)) < 0.02
    assert native_calls(original) == {"convolution", "products"}
    assert np.array_equal(fast(ja.load_params(original), IMAGES), model(IMAGES))
    assert repr(model) == "LoadedModel(args[0]: float32[2, 6, 6, 16])"
    assert str(Path(ja.__file__).parent).encode() not in original.read_bytes()
    with pytest.raises(ValueError, match=r"args\[0\] as float32\[2, 6, 6, 16\], not float32\[1, 6, 6, 16\]"):
        model(IMAGES[:1])


@pytest.mark.parametrize(
    ("sizes", "batch_size", "calls"),
    [
        ("b, 6, 6, 16", None, {"convolution", "matmul"}),
        ("b, 6, 6, 16", 2, {"convolution", "products"}),
        ("b, h, 6, 16", None, {"matmul"}),
    ],
)
def test_symbolic_sizes_keep_the_native_calls_that_they_can(accelerated, path, sizes, batch_size, calls):
    fast, packed = accelerated
    if batch_size:
        fast, packed = ja.accelerate(network, packed, shapes("2, 6, 6, 16"), batch_size=batch_size)
    ja.export(path, fast, packed, shapes(sizes))
    assert native_calls(path) == calls
    model = ja.load(path)
    for images in (normal(1, 6, 6, 16), normal(5, 4 if "h" in sizes else 6, 6, 16)):
        assert error(model(images), network(PARAMS, images)) < 0.02


def test_a_plain_export_needs_only_jax_and_says_that_it_is_slower(accelerated):
    fast, packed = accelerated
    with pytest.warns(UserWarning, match="ja.export and ja.export_program keep the native ones"):
        exported = jax.export.export(fast)(packed, IMAGES)
    assert "@jaxaccel" not in exported.mlir_module()
    assert error(jax.export.deserialize(exported.serialize()).call(packed, IMAGES), network(PARAMS, IMAGES)) < 0.02
    assert "@jaxaccel_products" in ja.export_program(fast)(packed, IMAGES).mlir_module()


def test_arguments_and_results_need_none_of_the_users_classes(path):
    def fn(params, batch, mode, *, offset, extra=None, shift=0.0):
        y = batch.rows @ params["w"] * batch.gain + offset[1, "a"] + shift
        return Pair(Batch(y if mode == "plain" else -y), [None, {3: y.sum()}])

    keywords = {"offset": {(1, "a"): np.float32(1)}, "extra": None, "shift": 0.5}
    example = Batch(shapes("3, 64")), "plain"
    ja.export(path, *ja.accelerate(fn, {"w": W}, *example, kwargs=keywords), *example, kwargs=keywords)
    model = ja.load(path)
    keywords = {"shift": 20.0, "offset": {(1, "a"): np.float32(10)}}
    for result in (model(Batch(X), "plain", extra=None, **keywords), model({"rows": X}, **keywords)):
        batch, (nothing, sums) = result
        assert error(batch.rows, 2 * X @ W + 30) < 0.01 and nothing is None and sums.keys() == {3}
        assert result.first["rows"] is batch.rows
    chex.assert_trees_all_equal_structs(pickle.loads(pickle.dumps(result)), result)

    for args, more, message in [
        ((Batch(X), "negated"), {}, r"args\[1\] as 'plain', not 'negated'"),
        ((Batch(X, 3.0),), {}, r"args\[0\] \(its static fields\) as \(2.0\), not \(3.0\)"),
        ((Batch(X),), {"extra": X}, r"exported without kwargs\['extra'\]"),
        ((Batch(X),), {"other": True}, r"exported without kwargs\['other'\]"),
        ((X,), {}, r"no array args\[0\]\['rows'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model(*args, **keywords, **more)


def test_static_arguments_are_compared_or_must_be_left_out(path):
    def fn(params, x, axes, activation, last):
        return last(activation(x @ params["w"])).sum(axes)

    example = (0, 1), jnp.tanh, lambda y: 2 * y
    ja.export(path, *ja.accelerate(fn, {"w": W}, shapes("3, 64"), *example, static_argnums=2), X, *example)
    model = ja.load(path)
    assert model(X, (0, 1), jnp.tanh) == pytest.approx(2 * np.tanh(X @ W).sum(), abs=0.5)
    with pytest.raises(ValueError, match=r"as \(0, 1\), not \(0\)"):
        model(X, (0,))
    with pytest.raises(ValueError, match="tanh, not jax's sin"):
        model(X, (0, 1), jnp.sin)
    with pytest.raises(ValueError, match=r"args\[3\] .* cannot be compared"):
        model(X, (0, 1), jnp.tanh, lambda y: 3 * y)


def test_a_shorter_tuple_or_an_empty_dict_is_another_static_value(path):
    def fn(w, x, names, options, gain):
        return x @ w * len(names) * gain * (options is None)

    example = ("a", "b"), None, 3
    ja.export(path, *ja.accelerate(fn, W, shapes("3, 64"), *example, static_argnums=-1, weights="int8"), X, *example)
    model = ja.load(path)
    assert error(model(X), 6 * X @ W) < 0.01 and np.array_equal(model(X, *example), model(X))
    with pytest.raises(ValueError, match=r"more than 1 entries in args\[1\]"):
        model(X, ("a",))
    with pytest.raises(ValueError, match=r"args\[2\] as None, not a dict"):
        model(X, ("a", "b"), {})


class Running(nnx.Module):
    """With a random counter, a running sum, and a layer that stands in two places."""

    def __init__(self):
        self.w = self.again = nnx.Param(jnp.asarray(W))
        self.total = nnx.BatchStat(jnp.asarray(X @ W))
        self.rngs = nnx.Rngs(0)

    def __call__(self, x):
        self.total[...] += x @ self.again[...]
        return x @ self.w[...] + self.total[...] + self.rngs.uniform(())


def test_a_loaded_module_carries_its_state_as_the_module_does(path):
    module = ja.accelerate_module(Running(), shapes("3, 64"), weights="int8")
    ja.export(path, module, X)
    model = ja.load(path)
    with pytest.raises(ValueError, match="cannot be called under jit"):
        jax.jit(model)(X)
    first = model(X)
    twin = copy.deepcopy(model)
    second = model(X)
    assert error(first, module(X)) < 1e-5 and error(second, module(X)) < 1e-5 and error(second, first) > 0.1
    assert np.array_equal(twin(X), second)


class Window(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W))
        self.rows = nnx.Cache(jnp.zeros((1000, 32)))
        self.index = nnx.Cache(jnp.int32(2))

    def __call__(self, x):
        self.rows[self.index[...]] = x @ self.w[...]
        self.index[...] += 1
        return self.rows[:5]


def test_a_loaded_cache_starts_as_it_was_exported_and_zeros_take_no_room(path):
    ja.export(path, ja.accelerate_module(Window(), shapes("64"), weights="int8"), X[0])
    model = ja.load(path)
    rows = [model(x) for x in X][-1]
    assert error(rows, np.pad(X @ W, ((2, 0), (0, 0)))) < 0.02 and path.stat().st_size < 30_000
    assert ja.load_params(path)["rows"] is None


class Noise(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W))
        self.key = nnx.Cache(jax.random.key(3))

    def __call__(self, *, x):
        return x @ self.w[...] + 9 * jax.random.uniform(self.key[...])


def test_a_module_may_cache_a_key_and_take_only_keywords(path):
    module = ja.accelerate_module(Noise(), kwargs={"x": shapes("3, 64")}, weights="int8")
    ja.export(path, module.accelerated, module, kwargs={"x": X})
    assert error(ja.load(path)(x=X), Noise()(x=X)) < 0.01


def project(w, x):
    return x @ w


def test_a_batch_size_that_was_never_checked_needs_fixed_sizes(path):
    fast, packed = ja.accelerate(project, W, shapes("2, 3, 64"), weights="int8", batch_size=2)
    with pytest.raises(ValueError, match="call this function once with values"):
        ja.export(path, pickle.loads(pickle.dumps(fast)), packed, shapes("b, t, 64"))


def test_what_a_file_cannot_carry_is_refused(path):
    def grow(params, x):
        params["rows"].set_value(jnp.concatenate([params["rows"][...], x]))

    with pytest.raises(ValueError, match="changes the shape or dtype of rows"):
        ja.export(path, grow, {"rows": nnx.Cache(jnp.asarray(X))}, X)
    with pytest.raises(ValueError, match="variable of an argument"):
        ja.export(path, lambda _, rngs: rngs.normal(()), {}, nnx.Rngs(0))
    with pytest.raises(TypeError, match="Window is not accelerated"):
        ja.export(path, Window(), X)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), "rows")
    by_rows = jax.sharding.NamedSharding(mesh, jax.P("rows"))
    with pytest.raises(ValueError, match="spans 3 devices"):
        ja.export(path, lambda _, x: jax.lax.with_sharding_constraint(x, by_rows), {}, X)
    assert not list(path.parent.iterdir())


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
def test_equinox_and_keras_models_are_exported_and_pickled(path):
    import equinox
    import keras

    module = equinox.nn.MLP(64, 32, 64, 1, key=jax.random.key(0))
    fast, packed = ja.accelerate(lambda module, x: module(x), module, shapes("64"), weights="int8")
    ja.export(path, fast, packed, X[0])
    for y in (ja.load(path)(X[0]), fast.lower(packed, X[0]).compile()(packed, X[0])):
        assert error(y, module(X[0])) < 0.03

    layers = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(32)])
    fast = ja.accelerate_module(layers, shapes("3, 64"), weights="int8")
    ja.export(path, fast, shapes("b, 64"))
    for other in (ja.load(path), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert error(other(X), layers(X)) < 0.03


_LEAVES = st.sampled_from([np.float32(2), np.arange(3, dtype=np.int8), np.ones((0, 2), jnp.bfloat16), np.True_, None])
_TREES = st.recursive(
    _LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text("a/']", max_size=2), inner, max_size=2)
        | st.dictionaries(st.integers(), inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=5,
)


@settings(max_examples=8)
@given(_TREES, _TREES, st.sampled_from(FORMATS))
def test_any_trees_pass_through_a_file(tmp_path_factory, held, passed, format):
    def described(tree):
        return [(keys, x.dtype, x.shape, np.asarray(x).tobytes()) for keys, x in jax.tree.leaves_with_path(tree)]

    path = tmp_path_factory.mktemp("tree") / "file"
    qw, values = weight(format, 64, 8)
    ja.export(path, lambda p, tree, x: (p[0], tree, ja.matmul(x, p[1])), [held, qw], passed, X)
    *trees, y = ja.load(path)(passed, X)
    assert described(trees) == described([held, passed]) and error(y, X @ values) < 0.02


def test_any_changed_byte_and_any_cut_is_refused_with_its_cause(original, path):
    whole = original.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    tensors = json.loads(whole[8:start])
    del tensors["__metadata__"]
    random = np.random.default_rng(0)
    causes = {start + random.integers(*x["data_offsets"]): f"tensor {name} does not" for name, x in tensors.items()}
    causes |= dict.fromkeys(random.integers(len(whole[:start].rstrip()), size=60), "damaged|version|did not write it")
    assert {"jaxaccel.program", "jaxaccel.manifest", "w:codes"} < tensors.keys()
    for place, cause in causes.items():
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << random.integers(8)]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=cause):
            ja.load(path)
    for size in random.integers(len(whole), size=5):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short"):
            ja.load(path)


def rewrite(original, path, program=None, **fields):
    """Writes a whole file, as another version of JAX or of jaxaccel might have."""
    contents = file.read(original)
    manifest = json.loads(contents.attachments["jaxaccel.manifest"].tobytes()) | fields
    changed = {"jaxaccel.manifest": json.dumps(manifest).encode()} | ({"jaxaccel.program": program} if program else {})
    attachments = {name: np.frombuffer(data, np.uint8) for name, data in changed.items()}
    file.write(path, contents.tree, contents.attachments | attachments)


def test_a_program_that_cannot_run_here_says_why_and_its_weights_still_open(original, path):
    program = load_file(original)["jaxaccel.program"].tobytes()
    from_the_future, count = re.subn(b"ML\xefR.", b"ML\xefR\xff", program)  # the version of MLIR's bytecode
    assert count == 1
    for changes, message in [
        ({"version": 2, "news": 1}, "program of version 2.*newer"),
        ({"native_calls": ["jaxaccel_matmul_v0"]}, "jaxaccel_matmul_v0, which this jaxaccel lacks"),
        ({"program": b"an older serialization", "jax": "0.4.1"}, r"which jax 0\.4\.1 wrote.*6 months"),
        ({"program": from_the_future}, "cannot read the program.*3 weeks newer"),
    ]:
        rewrite(original, path, **changes)
        with pytest.raises(ValueError, match=message):
            ja.load(path)
        assert error(ja.dequantize(ja.load_params(path)["w"]), W) < 0.01
    ja.save_params(path, {})
    with pytest.raises(ValueError, match="no program"):
        ja.load(path)


def test_a_file_runs_on_its_platforms_and_without_native_kernels_if_asked(original, path, monkeypatch):
    qw, values = weight("int8", 64, 8)
    ja.export(path, lambda w, x: x * 2, qw, X, platforms=["tpu"])
    with pytest.raises(ValueError, match="exported for tpu, and JAX runs on cpu"):
        ja.load(path)
    ja.export(path, lambda w, x: x * 2, qw, X, platforms=["tpu", "cpu"])
    assert np.array_equal(ja.load(path)(X), X * 2)
    ja.export(path, lambda w, x: ja.matmul(x, w), qw, X, native=False)
    assert not native_calls(path)
    monkeypatch.setattr(library, "_open", lambda: "there are none")
    assert error(ja.load(path)(X), X @ values) < 0.01
    with pytest.raises(RuntimeError, match=r"needs native kernels, but there are none.*native=False"):
        ja.load(original)


FRESH = """
import pickle, sys, jax, numpy as np, jaxaccel as ja
pickle.load = pickle.loads = pickle.Unpickler = None
images = np.load("images.npy")
plain = jax.export.deserialize(bytearray(open("program", "rb").read())).call(ja.load_params(sys.argv[1]), images)
np.save("results.npy", [plain, ja.load(sys.argv[1])(images)])
print(ja.kernels.cpu.library.active_isa())
"""


@pytest.mark.slow
def test_both_routes_run_in_a_fresh_process_on_another_instruction_set(accelerated, original, tmp_path):
    fast, packed = accelerated
    (tmp_path / "program").write_bytes(ja.export_program(fast)(packed, IMAGES).serialize())
    np.save(tmp_path / "images.npy", IMAGES)
    environment = os.environ | {"JAXACCEL_CPU_ISA": "portable"}
    done = subprocess.run([sys.executable, "-c", FRESH, original], cwd=tmp_path, env=environment, capture_output=True)
    assert done.stdout == b"portable\n", done.stderr.decode()
    assert all(error(y, fast(packed, IMAGES)) < 1e-3 for y in np.load(tmp_path / "results.npy"))


@pytest.mark.slow
def test_a_kill_during_an_export_leaves_the_old_file(original, path):
    path.write_bytes(original.read_bytes())
    code = (
        "import os, signal, sys, jaxaccel as ja; os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL); "
        "ja.export(sys.argv[1], lambda params, x: x, {}, 1.0)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == original.read_bytes()
