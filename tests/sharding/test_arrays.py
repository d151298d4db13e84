"""`quantize`, `matmul`, `lookup` and files, for sharded weights."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats import panels
from jaxaccel.formats.spec import FITTED
from tests.oracles import attention, error, normal, rotated_weight
from tests.sharding.meshes import KINDS, P, collectives, held, make_mesh, place

SPECS = [P(None, "b"), P("a", "b"), P(("a", "b")), P(None, ("b", "a")), P("b")]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(KINDS),
    st.sampled_from(FITTED),
    st.sampled_from(SPECS),
    st.sampled_from([24, 256, 400]),
    st.booleans(),
)
def test_shards_hold_the_values_of_one_device_and_multiply_as_float64(kind, format, spec, outputs, transposed):
    w = normal(1024, outputs)
    x = normal(3, 1024, seed=1)
    stored = w.T if transposed else w
    qw = ja.quantize(place(stored, make_mesh(kind, a=2, b=2), spec), format, axes=int(transposed))
    values = np.asarray(ja.dequantize(qw), np.float64)
    assert qw.shape == stored.shape
    assert error(values, ja.dequantize(ja.quantize(stored, format, axes=int(transposed)))) < 1e-6
    assert error(ja.matmul(x, qw, activations="float"), x @ (values.T if transposed else values)) < 1e-5
    if transposed:
        np.testing.assert_array_equal(ja.lookup(qw, [outputs - 1, 0, 13]), values[[outputs - 1, 0, 13]])


def test_packing_sends_only_sums_and_maxima():
    w = place(normal(256, 256), make_mesh("Auto", a=2, b=2), P("a", "b"))
    qw = ja.quantize(w, "ternary")
    assert held(qw) == qw.nbytes / 4
    assert set(collectives(panels.quantize_by_shard, w, "ternary", qw.split, w.sharding)) == {"all-reduce"}
    with pytest.raises(ValueError, match="non-finite"):
        ja.quantize(w.at[200, 3].set(np.nan), "ternary")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [P("a", "b"), P("a", None, "b")])
def test_a_sharded_stack_takes_layers_gradients_and_indices_out_of_range(kind, spec):
    mesh = make_mesh(kind, a=2, b=2)
    qw = ja.quantize(place(normal(4, 128, 256), mesh, spec), "int4")
    values = np.asarray(ja.dequantize(qw))
    x = normal(3, 128, seed=1)
    layers = np.array([3, 0, 2])

    def multiply(x, qw, layer):
        return ja.matmul(x, qw, layer=layer, activations="float")

    with jax.set_mesh(mesh):
        assert error(jax.jit(multiply)(x, qw, 2), x @ values[2]) < 1e-5
        assert error(jax.jit(multiply)(x, qw, layers), np.einsum("bi,bio->bo", x, values[layers])) < 1e-5
        assert error(jax.jit(jax.vmap(multiply, (0, None, 0)))(x, qw, layers)[0], x[0] @ values[3]) < 1e-5
        gradient = jax.jit(jax.grad(lambda *args: multiply(*args).sum()))(x, qw, layers)
        assert error(gradient, values[layers].sum(-1)) < 1e-5
        is_nan = np.isnan(jax.jit(multiply)(x, qw, np.array([1, 4, -1])))
    assert is_nan[1:].all() and not is_nan[0].any()


@pytest.mark.parametrize("kind", KINDS)
def test_inside_shard_map_a_weight_is_that_of_one_device(kind):
    mesh = make_mesh(kind, model=4)
    qw = ja.quantize(place(normal(64, 512), mesh, P(None, "model")), "int8")
    x = normal(2, 64, seed=1)

    def on_each(qw):
        assert qw.shape == (64, 128)
        return ja.with_packed_weights(lambda w: x @ w)(qw)

    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, qw)
    y = jax.jit(jax.shard_map(on_each, mesh=mesh, in_specs=(specs,), out_specs=P(None, "model")))(qw)
    assert error(y, ja.matmul(x, ja.quantize(normal(64, 512), "int8"))) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_attention_runs_on_each_device_with_its_own_heads(kind):
    mesh = make_mesh(kind, data=2, model=2)
    arrays = normal(2, 5, 8, 16), normal(2, 5, 2, 16, seed=1), normal(2, 5, 2, 16, seed=2)
    placed = place(arrays, mesh, (P("data", None, "model"),) * 3)
    run = jax.jit(functools.partial(ja.attention, causal=True))
    assert error(run(*placed), attention(*arrays, [5, 5], True)) < 1e-5 and not collectives(run, *placed)


def shapes_on(mesh, spec, shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize("format", ["ternary", pytest.param("q4_k", marks=pytest.mark.slow)])
@pytest.mark.parametrize("spec", [P(None, "a", "b"), P("b", None, "a"), P(None, ("a", "b")), P()])
def test_a_file_is_read_into_a_sharding_and_from_there_into_another(tmp_path, format, spec):
    mesh = make_mesh("Auto", a=2, b=2)
    params = {"w": ja.quantize(normal(2, 1024, 200), format), "bias": normal(200)}
    like = {"w": shapes_on(mesh, spec, (2, 1024, 200)), "bias": shapes_on(mesh, P("a"), (200,))}
    ja.save_params(tmp_path / "whole", params)
    loaded = ja.load_params(tmp_path / "whole", like)
    assert loaded["bias"].sharding == like["bias"].sharding
    assert held(loaded["w"]) == loaded["w"].nbytes / (4 if spec else 1)

    ja.save_params(tmp_path / "sharded", loaded)
    other = like | {"w": shapes_on(make_mesh("Explicit", c=4), P(None, None, "c"), (2, 1024, 200))}
    for again in (None, loaded, other):
        qw = ja.load_params(tmp_path / "sharded", again)["w"]
        np.testing.assert_array_equal(ja.dequantize(qw), ja.dequantize(params["w"]))
    assert held(qw) == qw.nbytes / 4


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")])
def test_saved_shards_are_divided_for_more_devices(tmp_path, spec):
    whole = ja.quantize(normal(128, 24), "int4")
    qw = whole
    for count in (2, 4):
        ja.save_params(tmp_path / "file", qw)
        qw = ja.load_params(tmp_path / "file", shapes_on(make_mesh("Auto", model=count), spec, whole.shape))
        assert qw.stack_shape == (count,)
    np.testing.assert_array_equal(ja.dequantize(qw), ja.dequantize(whole))
    with pytest.raises(ValueError, match="in other shards than the target"):
        serialization.from_bytes(whole, serialization.to_bytes(qw))


class Annotated(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones((64, 256)), out_sharding=(None, "model"))
        self.cached_key = nnx.Cache(jnp.zeros((4, 8)), out_sharding=("model",))


@pytest.mark.parametrize("kind", KINDS)
def test_the_shardings_of_eval_shape_mean_the_current_mesh(tmp_path, kind):
    ja.save_params(tmp_path / "file", {"w": ja.quantize(normal(64, 256), "int4")})
    with jax.set_mesh(make_mesh(kind, model=2)):
        model = ja.load_params(tmp_path / "file", nnx.eval_shape(Annotated))
    assert held(model.w) == model.w.get_value().nbytes / 2 and held(model.cached_key) == 4 * 8 * 4 / 2


def test_an_array_at_two_paths_gets_the_sharding_of_each_and_keeps_its_weak_type(tmp_path):
    twin = jnp.full((4, 4), 2.0)
    ja.save_params(tmp_path / "file", dict.fromkeys("abc", twin))
    mesh = make_mesh("Explicit", model=2)
    specs = {"a": P("model", None), "b": P(None, "model"), "c": P("model", None)}
    loaded = ja.load_params(tmp_path / "file", {name: shapes_on(mesh, spec, (4, 4)) for name, spec in specs.items()})
    assert {name: x.sharding.spec for name, x in loaded.items()} == specs and loaded["a"] is loaded["c"]
    assert loaded["b"].weak_type and np.array_equal(loaded["b"], twin)


def test_a_stored_file_of_shards_opens():
    qw = ja.load_params(Path(__file__).parents[1] / "data" / "params_v3_shards.safetensors")["w"]
    assert qw.stack_shape == (2, 2)
    np.testing.assert_array_equal(ja.dequantize(qw), np.arange(64 * 6).reshape(64, 6) % 5 % 3 - 1)


def test_a_shard_that_would_cut_a_stored_group_is_refused_with_the_counts_that_fit(tmp_path):
    ja.save_params(
        tmp_path / "file", {"w": ja.quantize(normal(192, 8), "int4"), "r": rotated_weight("int4", 128, 8)[0]}
    )
    rows = functools.partial(shapes_on, make_mesh("Auto", model=4), P("model"))
    whole = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    with pytest.raises(ValueError, match=r"^w is int4.*4 shards would have 48 each. Cut them into 1, 2, 3, 6 shards"):
        ja.load_params(tmp_path / "file", {"w": rows((192, 8)), "r": whole((128, 8))})
    with pytest.raises(ValueError, match=r"^r is int4.*runs of 64.*into 1, 2 shards"):
        ja.load_params(tmp_path / "file", {"w": whole((192, 8)), "r": rows((128, 8))})
