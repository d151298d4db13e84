"""The GPU kernels through NVIDIA's own compiler, which needs no GPU.

Mosaic keeps to the first chip that a process compiles for, so pick one with `-k sm_80`.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import jaxaccel as ja
from benchmarks import shapes
from jaxaccel.kernels.pallas import chips
from jaxaccel.kernels.primitive import Kernel
from tests import oracles
from tests.compilers import ptx
from tests.oracles import error, normal, weight

pytestmark = [pytest.mark.compilers, pytest.mark.filterwarnings("error::UserWarning")]
each_chip = pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
CARDS = {
    "sm_80": ("A100", 163, 108, "major: 8"),
    "sm_90": ("H100", 227, 132, "major: 9 feature_extension: ACCELERATED_FEATURES"),
    "sm_100": ("B200", 227, 148, "major: 10 feature_extension: ACCELERATED_FEATURES"),
}


@functools.cache
def device(chip):
    pytest.importorskip("jax_cuda12_plugin")
    name, shared, cores, capability = CARDS[chip]
    description = f"""platform_name: "CUDA" device_description_str: "NVIDIA {name}" gpu_device_info {{
        cuda_compute_capability {{ {capability} }} core_count: {cores} fpus_per_core: 64 clock_rate_ghz: 1.4
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_core_limit: 65536 registers_per_block_limit: 65536 shared_memory_per_block: 49152
        shared_memory_per_block_optin: {shared * 1024} shared_memory_per_core: {shared * 1024 + 1024}
        l2_cache_size: 41943040 memory_bandwidth: 2000000000000 device_memory_size: 80000000000 }}"""
    return topologies.get_topology_desc("t", "cuda", target_config=description, topology="1x1x1").devices[0]


def compiled(chip, fn, *arguments, present=True):
    """Without the chip `present` as the default device, only the mesh names it."""
    mesh = jax.sharding.Mesh(np.array([device(chip)]), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P())
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with jax.default_device(device(chip)) if present else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(lambda *same: fn(*same)).lower(*abstract).compile()


@pytest.fixture
def report(monkeypatch, capfd):
    """What Mosaic and ptxas have said since the last call."""
    for name in ("PTX", "PTXAS", "RESOURCES"):
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{name}", "1")
    return lambda: "".join(capfd.readouterr())


@each_chip
@pytest.mark.parametrize("case", list(shapes.cases()), ids=str)
def test_named_shapes_use_tensor_cores_and_neither_spill_nor_expand(chip, case, report):
    program = compiled(chip, case.run, *case.arguments)
    said = report()
    assert f".target {chip}" in said and re.findall(r"(\d+) bytes spill stores", said) == ["0"]
    if case.operation != "rms_norm":
        is_wide = (chip, case.operation, case.rows) == ("sm_90", "matmul", 512)
        assert ("wgmma.mma_async" if is_wide else "mma.sync") in said
        assert "serialized" not in said
    if case.operation == "matmul":
        qw = case.arguments[1]
        assert program.memory_analysis().temp_size_in_bytes <= (0 if case.rows == 1 else qw.size)
        summary = ja.KernelHints().summary(
            qw.format, rows=case.rows, inputs=qw.shape[0], outputs=qw.shape[1], chip=chip
        )
        shared = int(re.search(r"smem_scratch_bytes=(\d+)", said)[1])
        assert summary.shared_bytes == pytest.approx(shared, rel=0.1)
        assert summary.registers == pytest.approx(int(re.search(r"Used (\d+) registers", said)[1]), rel=0.5)


@each_chip
@pytest.mark.parametrize("preset", ["low_latency", "balanced", "max_throughput"])
def test_presets_compile_without_spills(chip, preset, report):
    case = shapes.named("feed_forward_gemm-int4-512")
    compiled(chip, functools.partial(case.run, hints=getattr(ja.KernelHints, preset)()), *case.arguments)
    assert re.findall(r"(\d+) bytes spill stores", report()) == ["0"]


@pytest.mark.parametrize(
    ("operation", "hints"),
    [
        ("one row", {"tile_rows": 16, "tile_columns": 16, "tile_inputs": 512, "stages": 1}),
        ("rows", {"tile_rows": 16, "tile_columns": 64, "tile_inputs": 256, "stages": 1, "swizzle": 32, "occupancy": 1}),
        ("attention", {"tile_inputs": 64, "stages": 3, "swizzle": 64, "occupancy": 1}),
        ("rms_norm", {"load_width": 4}),
    ],
)
def test_each_hint_changes_the_instructions_on_sm_90(operation, hints, report):
    def instructions(**hints):
        call = functools.partial(
            getattr(ja, operation, ja.matmul), implementation="pallas", hints=ja.KernelHints(**hints)
        )
        compiled("sm_90", call, *arguments)
        return tuple(re.findall(r"(?m)^\t[a-z@].*;$", report()))

    qw = jax.eval_shape(lambda: ja.quantize(jnp.zeros((8192, 4096)), "int4"))
    x, q, cache = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((1, 8192), (1, 1, 8, 64), (1, 4096, 8, 64)))
    rows = jax.ShapeDtypeStruct((32, 8192), jnp.bfloat16)
    arguments = {"one row": (x, qw), "rows": (rows, qw), "attention": (q, cache, cache), "rms_norm": (x,)}[operation]
    found = {instructions(), *(instructions(**{hint: value}) for hint, value in hints.items())}
    assert len(found) == len(hints) + 1 and all(found)


@pytest.mark.parametrize("name", ["feed_forward_gemm-int4-1", "q4_k_gemm-q4_k-512", "llama_attention-1"])
def test_sm_100_compiles(name, report):
    case = shapes.named(name)
    compiled("sm_100", case.run, *case.arguments)
    assert "mma.sync" in report()


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("case", [case for case in shapes.cases() if case.operation == "matmul"], ids=str)
def test_triton_serves_an_sm_80_that_mosaic_cannot_see(case):
    assert "triton" in compiled("sm_80", case.run, *case.arguments, present=False).as_text()


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    """Makes every kernel compile for sm_80, and run as PTX."""
    from jaxaccel.kernels.pallas import mosaic

    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    real = mosaic.kernel
    chip = dataclasses.replace(chips.named("sm_80"), cores=2)

    def kernel(body, name, out, interpret, blocks, *rest, **options):
        def call(*inputs):
            compiled("sm_80", real(body, name, out, False, blocks, *rest, **options), *inputs)
            code, log = (next(tmp_path.glob(pattern)).read_text() for pattern in ("*.ptx", "*.log"))
            # The kernel takes its buffers in the order of their use, and the launch numbers them in that of the call.
            shared = int(re.search(r"gpu.launch_func.*shared_memory_size %c(\d+)", log)[1])
            numbers = [int(n) for n in re.findall(r"%(\d+) :", re.search(r"gpu.launch_func.*args\((.*)", log)[1])]
            outputs = jax.tree.map(lambda like: np.full(like.shape, np.nan, like.dtype), out)
            buffers = [*map(np.array, inputs), *jax.tree.leaves(outputs)]
            ptx.run(code, [buffers[sorted(numbers).index(n)] for n in numbers], blocks, shared)
            return jax.tree.map(jnp.asarray, outputs)

        return call

    monkeypatch.setattr(mosaic, "kernel", kernel)
    monkeypatch.setattr(
        Kernel,
        "__call__",
        lambda k, *xs, implementation, pairing=None, **params: k._pallas(*xs, chip=chip, interpret=False, **params),
    )


@pytest.mark.parametrize(
    ("format", "rows", "inputs", "activations", "hints", "tolerance"),
    [
        ("q4_k", 1, 1280, "int8", {}, 0.004),
        ("int8", 11, 600, "int8", {"tile_columns": 16}, 0.004),
        ("int4", 40, 1300, "int8", {}, 0.004),
        ("q4_k", 17, 500, "int8", {"tile_columns": 64}, 0.004),
        ("ternary", 3, 2600, "float", {"swizzle": 32, "occupancy": 1}, 1e-6),
        ("int8", 9, 1024, "float", {"swizzle": 64, "tile_columns": 128, "occupancy": 1}, 1e-6),
    ],
)
def test_matmul_compiled_for_sm_80_matches_float64(emulated, format, rows, inputs, activations, hints, tolerance):
    x = normal(rows, inputs)
    qw, values = weight(format, inputs, 130)
    assert error(ja.matmul(x, qw, activations=activations, hints=ja.KernelHints(**hints)), x @ values) < tolerance


@pytest.mark.parametrize(
    ("dtype", "size", "tolerance"), [("bfloat16", 80, 2**-8), ("float32", 64, 2e-6), ("float16", 128, 2**-11)]
)
def test_attention_compiled_for_sm_80_matches_float64(emulated, dtype, size, tolerance):
    q, k, v = (normal(1, *shape, size, seed=i).astype(dtype) for i, shape in enumerate([(5, 4), (200, 2), (200, 2)]))
    k[:, 195:] = v[:, 195:] = np.nan
    assert error(ja.attention(q, k, v, lengths=195, causal=True), oracles.attention(q, k, v, [195], True)) < tolerance


def test_rms_norm_compiled_for_sm_80_matches_float64(emulated):
    x = normal(2, 1000)
    w = normal(1000, seed=1)
    assert error(ja.rms_norm(x, w), oracles.rms_norm(x, w, 1e-6)) < 1e-6
