import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxaccel as ja
from jaxaccel.training.wire import _Program
from tests.training.setups import mesh_of

BYTES = 4 * 1024


def traffic(fn, *sizes, dtype=jnp.float32):
    mesh = mesh_of(*sizes or (4,))
    specs = jax.P(mesh.axis_names)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=(specs, jax.P()), out_specs=specs, check_vma=False)
    return ja.wire_bytes(mapped, jnp.ones(4 * 1024, dtype), 1)


def total(x):
    return lax.psum(jnp.sin(x), "data")


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, n: x + 1, 0),
        (lambda x, n: total(x), 1.5),
        (lambda x, n: lax.all_gather(x, "data"), 3),
        (lambda x, n: lax.psum_scatter(x, "data", tiled=True), 0.75),
        (lambda x, n: lax.all_to_all(x, "data", 0, 0, tiled=True), 0.75),
        (lambda x, n: lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)]), 1),
        (lambda x, n: lax.fori_loop(0, 7, lambda _, x: lax.fori_loop(0, 3, lambda _, x: total(x), x), x), 21 * 1.5),
        (lambda x, n: lax.psum([x[i::8] * i for i in range(8)], "data"), 1.5),
    ],
)
def test_each_collective_counts_as_in_a_ring(fn, expected):
    found = traffic(fn)
    assert found.sent == found.received == expected * BYTES and found.exact


def test_only_the_devices_of_a_group_count():
    assert traffic(lambda x, n: total(x), 2, 2).sent == BYTES
    assert traffic(lambda x, n: lax.psum(x, ("data", "model")), 2, 2).sent == 1.5 * BYTES
    assert traffic(lambda x, n: lax.all_gather(x, "model"), 2, 2, dtype=jnp.int8).sent == BYTES / 4


def test_the_all_reduce_that_jit_adds_is_found():
    x = jax.device_put(jnp.ones((8, 32)), jax.NamedSharding(mesh_of(4), jax.P("data")))
    assert ja.wire_bytes(jax.grad(lambda w, x: jnp.sin(x @ w).sum()), jnp.ones((32, 32)), x).sent == 1.5 * BYTES


def test_each_branch_gives_a_whole_step():
    found = traffic(lambda x, n: total(lax.switch(n, [jnp.cos, lambda x: total(total(x)), total], x)))
    assert [t.sent / BYTES for t in found.branches.values()] == [1.5, 4.5, 3] and found.sent == 4.5 * BYTES
    assert "branch 1  18.4 kB" in repr(found)


def test_a_loop_of_unknown_length_is_marked():
    found = traffic(lambda x, n: lax.fori_loop(0, n, lambda _, x: total(x), x))
    assert not found.exact and "unknown length" in repr(found)


def test_an_asynchronous_pair_counts_once():
    text = """HloModule m, num_partitions=4
ENTRY %main (p: bf16[8]) -> bf16[32] {
  %p = bf16[8]{0:T(128)(2,1)} parameter(0)
  %s.1 = (bf16[8]{0}, bf16[32]{0}) all-gather-start(%p), replica_groups={}, dimensions={0}
  ROOT %d = bf16[32]{0:T(128)(2,1)} all-gather-done(%s.1)
}"""
    assert _Program(text, {}).traffic().sent == 3 * 16


@pytest.mark.parametrize(
    ("fn", "data", "model"),
    [
        (lambda x, n: total(x), 1, 0),
        (lambda x, n: lax.all_gather(x, "model"), 0, 1),
        (lambda x, n: lax.psum(x, ("data", "model")), 1.5, 1.5),
        (lambda x, n: lax.ppermute(x, "data", [(0, 1)]), 1, 0),
        (lambda x, n: lax.cond(n > 0, total, lambda x: lax.psum(x, "model"), x), 1, 1),
    ],
)
def test_a_collective_counts_for_each_axis_that_it_crosses(fn, data, model):
    found = traffic(fn, 2, 2)
    assert found.axes == {"data": data * BYTES, "model": model * BYTES} and "sent over model" in repr(found)


@pytest.mark.parametrize(
    ("groups", "size", "crossed"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", 2, "a"),
        ("[2,4]<=[8]", 4, "b"),
        ("[4,2]<=[2,4]T(1,0)", 2, "a"),
        ("mesh['x'=2,'y'=2,'z'=2] {'x','z'}", 4, "ab"),
        ("mesh['x'=8] {'x':(1)2}", 2, "a"),
        ("mesh['x'=8] {'x':(2)2}", 2, "b"),
        ("mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0)) {'y'}", 2, "a"),
        ("mesh['x'=4,'y'=2], device_ids=(0,4,1,5,2,6,3,7) {'x'}", 4, "b"),
    ],
)
def test_each_way_to_write_groups_is_read(groups, size, crossed):
    text = f"""HloModule m, num_partitions=8
ENTRY %main (p: f32[8]) -> f32[8] {{
  ROOT %s = f32[8]{{0}} all-reduce(%p), replica_groups={groups}, to_apply=%add
}}"""
    sent = 2 * 32 * (size - 1) // size
    assert _Program(text, {"a": 2, "b": 4}).traffic().axes == {axis: sent * (axis in crossed) for axis in "ab"}
