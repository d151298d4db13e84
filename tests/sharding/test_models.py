"""Whole models on a mesh, against the same on one device."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxaccel as ja
from tests.oracles import error, normal
from tests.sharding.meshes import (
    KINDS,
    P,
    assert_same_logits,
    collectives,
    held,
    make_mesh,
    native_calls,
    place,
    transformer,
    transformer_params,
    transformer_shapes,
)

IDS = np.random.default_rng(0).integers(0, 512, (8, 4))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def on_one_device(weights):
    fast, packed = ja.accelerate(transformer, transformer_params()[0], shapes_of(IDS), weights=weights)
    return fast(packed, IDS), fast.report.bytes_after


def shapes_of(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None))


@pytest.mark.parametrize(
    ("kind", "data", "scan", "weights"),
    [
        ("Auto", 1, True, "int4"),
        slow("Explicit", 1, False, "int4"),
        slow("Auto", 2, False, "int8"),
        slow("Explicit", 2, True, "int8"),
    ],
)
def test_a_tensor_parallel_transformer(kind, data, scan, weights):
    model = 4 // data
    mesh = make_mesh(kind, data=data, model=model)
    params, specs = transformer_params()
    params, ids = place((params, IDS), mesh, (specs, P("data")))
    expected, size = on_one_device(weights)
    fn = functools.partial(transformer, scan=scan)
    with jax.set_mesh(mesh):
        fast, packed = ja.accelerate(fn, params, shapes_of(ids), weights=weights)
        assert_same_logits(fast(packed, ids), expected)
        assert held(packed) < 1.1 * size / model
        assert ja.wire_bytes(fast, packed, ids).sent <= ja.wire_bytes(jax.jit(fn), params, ids).sent
        calls = native_calls(fast, packed, ids)
    sizes = {name: math.prod(shape) for name, shape in calls}
    assert sizes["strided_attention"] == IDS.size * 128 // 4 and "products" in sizes


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_70b_shape_lowers_for_an_abstract_mesh(kind):
    mesh = jax.sharding.AbstractMesh((8,), ("model",), (getattr(jax.sharding.AxisType, kind),))
    sizes = {"layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "head_size": 128, "hidden": 28672}
    shapes, specs = transformer_shapes(**sizes, vocabulary=128256)

    def abstract(spec, shape, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    ids = abstract(P(), (1, 16), jnp.int32)
    with jax.sharding.use_abstract_mesh(mesh):
        fast, packed = ja.accelerate(transformer, jax.tree.map(abstract, specs, shapes), ids, weights="int4")
        text = jax.jit(fast).trace(packed, ids).lower(lowering_platforms=("cpu",)).as_text()
    own = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(packed))
    assert 69e9 * 4.5 / 8 / 8 < own < 6e9 and "num_partitions = 8" in text
    assert fast.report.output_error is None and "nan" not in str(fast.report)


def mlp(params, x):
    sharding = jax.typeof(params["down"]).sharding
    whole = sharding.update(spec=P()) if sharding.mesh.explicit_axes else None
    return jnp.dot(jax.nn.gelu(x @ params["up"]), params["down"], out_sharding=whole)


MLP = {"up": normal(128, 512) / 11, "down": normal(512, 128, seed=1) / 22}
MLP_SPECS = {"up": P(None, "model"), "down": P("model")}
X = normal(16, 128, seed=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_function_is_exported_differentiated_and_mapped(kind):
    mesh = make_mesh(kind, model=4)
    alone, whole = ja.accelerate(mlp, MLP, X, weights="int8", activations="float")
    expected = alone(whole, X)
    gradient = jax.grad(lambda x: alone(whole, x).sum())(X)
    with jax.set_mesh(mesh):
        fast, packed = ja.accelerate(mlp, place(MLP, mesh, MLP_SPECS), X, weights="int8", activations="float")
        assert error(jax.grad(lambda x: fast(packed, x).sum())(X), gradient) < 1e-5
        assert error(jax.vmap(fast, (None, 0))(packed, X), expected) < 1e-5
        exported = jax.jit(ja.export_program(jax.jit(fast))(packed, X).call)
        assert error(exported(packed, X), expected) < 1e-5 and collectives(exported, packed, X) == ["all-reduce"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_calibration_keeps_the_sharding_and_lowers_the_error(kind):
    mesh = make_mesh(kind, model=4)
    mixing = normal(8, 128, seed=3) / 3
    examples = [(normal(64, 8, seed=seed) @ mixing + normal(64, 128, seed=seed) / 30,) for seed in range(10, 16)]
    (x,) = examples.pop()
    with jax.set_mesh(mesh):
        params = place(MLP, mesh, MLP_SPECS)
        plain, rounded = ja.accelerate(mlp, params, x, weights="int4")
        fast, packed = ja.accelerate(mlp, params, x, weights="int4", calibration=examples)
        errors = [error(y, mlp(params, x)) for y in (fast(packed, x), plain(rounded, x))]
    assert held(packed) == held(rounded) and errors[0] < 0.8 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["ternary", "int4"])
def test_what_is_trained_on_a_mesh_packs_without_further_loss(format):
    mesh = make_mesh("Auto", model=4)
    aware = ja.quantization_aware(mlp, format)
    fast, packed = ja.accelerate(aware, place(MLP, mesh, MLP_SPECS), X, activations="float")
    assert error(fast(packed, X), aware(MLP, X)) < 1e-5 and held(packed) == fast.report.bytes_after / 4
    assert {w.format for w in packed.values()} == {format}


@pytest.mark.slow
def test_a_constraint_on_a_weight_holds():
    mesh = make_mesh("Auto", data=2, model=2)

    def constrained(spec):
        return lambda w, x: x @ lax.with_sharding_constraint(w, jax.NamedSharding(mesh, spec))

    w = place(MLP["up"], mesh, P("data"))
    for spec, width, sent in ((P(), 512, "all-gather"), (P("data", "model"), 256, "all-reduce")):
        fast, packed = ja.accelerate(constrained(spec), w, X, weights="int8")
        assert error(fast(packed, X), X @ MLP["up"]) < 0.01 and held(packed) == packed.nbytes / 2
        assert set(collectives(fast, packed, X)) == {sent} and native_calls(fast, packed, X)[0][1][-1] == width


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_nnx_module_keeps_the_sharding_of_its_annotations(kind):
    with jax.set_mesh(make_mesh(kind, model=4)):
        initial = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        layer = nnx.Linear(128, 512, kernel_init=initial, rngs=nnx.Rngs(0))
        fast = ja.accelerate_module(layer, X)
        assert error(fast(X), layer(X)) < 0.01 and held(fast.kernel) == fast.kernel.get_value().nbytes / 4
