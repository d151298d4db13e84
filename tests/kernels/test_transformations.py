"""The kernels under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxaccel as ja
from tests import oracles
from tests.oracles import FORMATS, error, normal, temporary_bytes, weight

both = pytest.mark.parametrize("implementation", ["cpu", "xla"])
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute")


def exact(implementation=None):
    return functools.partial(ja.matmul, activations="float", implementation=implementation)


@both
@pytest.mark.parametrize("axes", [(1, None), (None, 0), (1, 0)])
def test_vmap_is_one_call(implementation, axes):
    x = normal(*[(6, 40), (6, 3, 40)][axes[0] == 1])
    qw, values = weight("int4", *[(40, 5), (3, 40, 5)][axes[1] == 0])
    mapped = jax.jit(jax.vmap(exact(implementation), axes))
    assert error(mapped(x, qw), np.moveaxis(x, 1, 0) @ values if axes[0] else x @ values) < 1e-6
    if implementation == "cpu":
        text = mapped.lower(x, qw).as_text()
        assert text.count("@jaxaccel_matmul") == 1 and "while" not in text


@both
def test_each_row_can_pick_its_own_layer(implementation):
    x = normal(4, 2, 40)
    stack, values = weight("int4", 3, 40, 5)
    picks = np.array([2, 0, 2, 1])
    matmul = exact(implementation)
    assert error(matmul(x, stack, layer=picks), x @ values[picks]) < 1e-6
    assert error(jax.vmap(lambda x, i: matmul(x, stack, layer=i))(x, picks), x @ values[picks]) < 1e-6
    over_x = jax.vmap(lambda x: matmul(x, stack, layer=picks), 1, 1)
    assert error(over_x(x), x @ values[picks]) < 1e-6


def test_vmap_over_stacks_of_stacks():
    x = normal(6, 40)
    stacks, values = weight("int4", 2, 3, 40, 5)
    assert error(jax.vmap(lambda stack: exact()(x, stack, layer=2))(stacks), x @ values[:, 2]) < 1e-6


@both
def test_scan_slices_a_stack(implementation):
    x = normal(2, 40)
    stack, values = weight("q4_k", 3, 40, 40)
    y, _ = lax.scan(lambda x, qw: (exact(implementation)(x, qw), None), x, stack)
    assert error(y, functools.reduce(np.matmul, values, x)) < 1e-6


@pytest.mark.parametrize("unroll", [1, True])
def test_scan_over_a_layer_index_copies_no_weight(unroll):
    def run(x, stack):
        return lax.scan(lambda x, i: (exact()(x, stack, layer=i), None), x, jnp.arange(3), unroll=unroll)[0]

    x = normal(2, 512)
    stack, values = weight("int4", 3, 512, 512)
    assert error(jax.jit(run)(x, stack), functools.reduce(np.matmul, values, x)) < 1e-6
    assert temporary_bytes(jax.value_and_grad(lambda *args: run(*args).sum()), x, stack) < stack.nbytes / 3 / 4


@pytest.mark.parametrize("format", FORMATS)
def test_the_gradient_is_that_of_the_dequantized_weight(implementation, format):
    x = normal(203, 1000)
    cotangent = normal(203, 257)
    qw, values = weight(format, 1000, 257)
    _, pullback = jax.vjp(lambda x: ja.matmul(x, qw, implementation=implementation), x)
    assert error(pullback(cotangent)[0], cotangent @ values.T) < 2e-6
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) <= qw.nbytes + 4


def test_forward_mode_and_second_derivatives():
    x = normal(33)
    qw, values = weight("int4", 33, 7)
    assert error(jax.jacfwd(ja.matmul)(x, qw), values.T) < 1e-6
    for hessian in (jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert error(hessian(lambda x: jnp.square(ja.matmul(x, qw)).sum())(x), 2 * values @ values.T) < 1e-6


def test_an_adapter_trains_over_frozen_packed_weights():
    x = normal(64, 33)
    qw, values = weight("int4", 33, 7)
    target = (x + x @ normal(33, 1) @ normal(1, 33) * 0.1) @ values
    optimizer = optax.adam(0.02)

    def loss(adapter):
        return jnp.square(ja.matmul(x + x @ adapter[0] @ adapter[1], qw) - target).mean()

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    adapter = (normal(33, 2, seed=3) * 0.1, jnp.zeros((2, 33)))
    _, losses = lax.scan(step, (adapter, optimizer.init(adapter)), length=200)
    assert losses[-1] < losses[0] / 100


def block(x, weights, implementation=None):
    """All three kernels in a row."""
    qw, gain = weights
    heads = exact(implementation)(ja.rms_norm(x, gain, implementation=implementation), qw).reshape(*x.shape[:2], 2, 16)
    return ja.attention(heads, heads, heads, causal=True, scale=0.01, implementation=implementation)


@pytest.fixture(scope="module")
def case():
    x = normal(8, 3, 40)
    gain = normal(40)
    qw, values = weight("int4", 40, 32)
    heads = (oracles.rms_norm(x, gain, 1e-6) @ values).reshape(8, 3, 2, 16)
    gradient = jax.grad(lambda x: block(x, (qw, gain), "xla").sum())(x)
    return x, (qw, gain), oracles.attention(heads, heads, heads, [3] * 8, True, 0.01), gradient


def with_gradient(fn):
    return lambda x, weights: (fn(x, weights), jax.grad(lambda x: fn(x, weights).sum())(x))


def check_split_by_rows(jitted, arguments, case):
    y, gradient = jitted(*arguments)
    assert error(y, case[2]) < 1e-5 and error(gradient, case[3]) < 1e-5
    assert y.addressable_shards[0].data.shape[0] < len(y)
    assert not COLLECTIVE.search(jitted.lower(*arguments).compile().as_text())


@both
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [pytest.param((4, 1), marks=pytest.mark.slow), (2, 2)])
def test_a_batch_sharded_jit_moves_no_data(case, implementation, kind, shape):
    mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind))
    fn = with_gradient(functools.partial(block, implementation=implementation))
    with jax.set_mesh(mesh):
        check_split_by_rows(jax.jit(fn), (jax.device_put(case[0], P("data")), jax.device_put(case[1], P())), case)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments_need_no_mesh_context(case, kind):
    rows = NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), P("data"))
    x = normal(8, 40)
    qw, values = weight("int4", 40, 32)
    for matmul in (exact(), jax.jit(exact()), jax.jit(exact(), in_shardings=(rows, None))):
        y = matmul(jax.device_put(x, rows), qw)
        assert error(y, x @ values) < 1e-6 and y.sharding.is_equivalent_to(rows, 2)


def test_in_shardings_alone_split_the_work(case):
    rows = NamedSharding(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), P("data"))
    check_split_by_rows(jax.jit(with_gradient(block), in_shardings=(rows, None)), case[:2], case)


@both
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(case, implementation, check_vma):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    local = functools.partial(block, implementation=implementation)
    fn = jax.shard_map(local, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), check_vma=check_vma)
    check_split_by_rows(jax.jit(with_gradient(fn)), case[:2], case)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_features_and_weights_still_give_the_product(kind):
    x = normal(8, 1024)
    qw, values = weight("int4", 1024, 256)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        split = jax.tree.map(lambda leaf: jax.device_put(leaf, P("model") if leaf.ndim else P()), qw)
        assert error(jax.jit(exact())(jax.device_put(x, P("data", "model")), split), x @ values) < 1e-6


def test_one_program_lowers_for_every_platform(case):
    traced = jax.jit(block).trace(*case[:2])
    assert "jaxaccel_matmul" in traced.lower(lowering_platforms=("cpu",)).as_text()
    for platform in ("cuda", "tpu"):
        assert "jaxaccel_matmul" not in traced.lower(lowering_platforms=(platform,)).as_text()
    with pytest.raises(ValueError, match="implementation='cpu' cannot run on"):
        jax.jit(functools.partial(block, implementation="cpu")).trace(*case[:2]).lower(lowering_platforms=("tpu",))


def test_a_sharded_program_can_be_exported(case):
    x = jax.device_put(case[0], NamedSharding(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), P("data")))
    exported = ja.export_program(jax.jit(lambda x: block(x, case[1])))(x)
    assert error(exported.call(x), case[2]) < 1e-5


@both
def test_64_bit_mode_and_strict_promotion_change_nothing(case, implementation):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        weights = ja.quantize(normal(40, 32, seed=1), "int4"), case[1][1]
        y = block(case[0], weights, implementation)
        row = ja.lookup(ja.quantize(normal(3, 300), "q4_k", axes=1), [1])
    assert y.dtype == row.dtype == jnp.float32 and error(y, case[2]) < 1e-5


def test_kernels_run_with_jit_disabled(case):
    with jax.disable_jit():
        assert error(block(*case[:2]), case[2]) < 1e-5


def test_a_straight_through_estimator_can_call_quantize():
    def rounded_sum(w):
        return (w + lax.stop_gradient(ja.dequantize(ja.quantize(w, "int4")) - w)).sum()

    np.testing.assert_array_equal(jax.grad(rounded_sum)(normal(40, 32)), 1)


def test_mapped_loops_of_different_lengths_may_step_past_the_stack():
    x = normal(2, 40)
    stack, values = weight("q4_k", 3, 40, 40)
    y = jax.vmap(lambda first: lax.fori_loop(first, 3, lambda i, x: exact()(x, stack, layer=i), x))(np.array([0, 2]))
    assert error(y, np.stack([functools.reduce(np.matmul, values, x), x @ values[2]])) < 1e-6


def test_lookup_quantize_and_gradients_on_an_explicit_mesh():
    x = normal(8, 1024)
    ids = np.arange(8)
    _, values = weight("int4", 1024, 256)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        qw = ja.quantize(jax.device_put(normal(1024, 256, seed=1), P()), "int4")
        gradient = jax.jit(jax.grad(lambda x: ja.matmul(x, qw).sum()))(jax.device_put(x, P("data", "model")))
        table = ja.quantize(normal(1024, 256, seed=1).T, "int4", axes=1)
        for lookup in (ja.lookup, jax.jit(ja.lookup)):
            rows = lookup(table, jax.device_put(ids, P("data")))
            assert error(rows, values.T[ids]) < 1e-6 and rows.sharding.spec[0] == "data"
    assert error(gradient, np.ones((8, 256)) @ values.T) < 1e-6
