"""The TPU kernels through libtpu's compiler, which needs no TPU."""

import functools
import os
import re
import socket

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import jaxaccel as ja
from benchmarks import shapes

pytestmark = [pytest.mark.compilers, pytest.mark.filterwarnings("error::UserWarning")]
each_chip = pytest.mark.parametrize("chip", ["v5e", "v6e"])


@functools.cache
def mesh_of(chip, count):
    if not os.environ.get("TPU_SKIP_MDS_QUERY") or any(name[0] in "ew" for _, name in socket.if_nameindex()):
        pytest.skip("libtpu must load without a network: run make test-compilers")
    return jax.sharding.Mesh(np.array(topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[:count]), ("x",))


def compiled(mesh, fn, *arguments):
    sharding = jax.NamedSharding(mesh, jax.P())
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(lambda *same: fn(*same)).lower(*abstract).compile()


def the_call(program):
    (line,) = (line for line in program.as_text().splitlines() if 'custom_call_target="tpu_custom_call"' in line)
    return line


@each_chip
@pytest.mark.parametrize("case", list(shapes.cases()), ids=str)
def test_named_shapes_compile_and_expand_no_weight(chip, case):
    program = compiled(mesh_of(chip, 1), case.run, *case.arguments)
    used = int(re.search(r'"used_scoped_memory_configs".*?"size":"(\d+)"', the_call(program))[1])
    if case.operation == "matmul":
        qw = case.arguments[1]
        assert program.memory_analysis().temp_size_in_bytes < (qw.nbytes / 4 if case.rows == 1 else qw.size)
        summary = ja.KernelHints().summary(
            qw.format, rows=case.rows, inputs=qw.shape[0], outputs=qw.shape[1], chip=chip
        )
        assert summary.shared_bytes == pytest.approx(used, rel=0.1)


def test_each_hint_changes_the_kernel():
    def body(**hints):
        program = compiled(
            mesh_of("v5e", 1), functools.partial(case.run, hints=ja.KernelHints(**hints)), *case.arguments
        )
        return re.search(r'"used_scoped_memory_configs".*?"size":"(\d+)"', the_call(program))[1]

    case = shapes.named("q4_k_gemm-q4_k-512")
    hints = {"tile_rows": 32, "tile_columns": 128, "tile_inputs": 512, "stages": 1}
    assert len({body(), *(body(**{hint: value}) for hint, value in hints.items())}) == 5


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_ragged_shapes_compile(dtype):
    def layer(x, qw, cache):
        q = ja.rms_norm(ja.matmul(x, qw, activations="float", layer=1), implementation="pallas").reshape(2, 3, 9, 13)
        return ja.attention(q, cache, cache, causal=True, lengths=50)

    qw = jax.eval_shape(lambda: ja.quantize(np.zeros((2, 70, 117), np.float32), "int4"))
    program = compiled(mesh_of("v5e", 1), layer, np.zeros((6, 70), dtype), qw, np.zeros((2, 77, 3, 13), dtype))
    assert program.as_text().count('custom_call_target="tpu_custom_call"') == 3


def test_several_chips_run_the_kernel_under_shard_map_and_xla_where_it_cannot_be_partitioned():
    mesh = mesh_of("v5e", 4)
    case = shapes.named("q4_k_gemm-q4_k-512")
    mapped = jax.shard_map(case.run, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    assert "f32[1,128,4096]" in the_call(compiled(mesh, mapped, *case.arguments))
    with pytest.warns(UserWarning, match="cannot be partitioned"):
        assert "tpu_custom_call" not in compiled(mesh, case.run, *case.arguments).as_text()
