"""Which code a kernel becomes on each platform, and how hints and the tuning cache steer it."""

import functools
import json
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

import jaxaccel as ja
from jaxaccel.formats import cache
from jaxaccel.kernels import attention, primitive, tuning
from jaxaccel.kernels.pallas import chips
from jaxaccel.kernels.pallas.schedule import SERVED
from tests import oracles
from tests.oracles import error, normal, weight

GPU_TARGET = "mosaic_gpu" if chips.HAS_MOSAIC else "triton"
X = normal(8, 600)
KV = normal(1, 64, 2, 16)


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    primitive._warn_once.cache_clear()


def targets(fn, *args, platform, kind=None):
    kind = kind or {"tpu": "TPU v5 lite", "cuda": "NVIDIA H100", "cpu": "another CPU"}[platform]
    with use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, 1, platform))):
        text = jax.jit(fn).trace(*jax.eval_shape(lambda: args)).lower(lowering_platforms=(platform,)).as_text()
    return " ".join(re.findall(r"custom_call @([\w$.]+)", text))


@pytest.mark.parametrize(
    ("platform", "target"), [("cpu", "jaxaccel_matmul"), ("cuda", GPU_TARGET), ("tpu", "tpu_custom")]
)
def test_one_function_gets_each_platforms_kernel(platform, target):
    assert target in targets(ja.matmul, X, weight("int4", 600, 65)[0], platform=platform)
    assert (
        targets(functools.partial(ja.matmul, implementation="xla"), X, weight("int4", 600, 65)[0], platform=platform)
        == ""
    )


def test_on_accelerators_attention_is_a_kernel_and_a_norm_is_left_to_xla():
    assert "tpu_custom" in targets(ja.attention, KV, KV, KV, platform="tpu")
    assert targets(ja.rms_norm, X, platform="tpu") == ""
    assert "tpu_custom" in targets(functools.partial(ja.rms_norm, implementation="pallas"), X, platform="tpu")


@pytest.mark.parametrize(
    ("fn", "platform", "kind", "reason"),
    [
        (ja.matmul, "tpu", "TPU v3", "no kernel for the chip 'v3'"),
        (ja.matmul, "rocm", "AMD Instinct", "no kernel for this platform"),
        (jax.grad(lambda x, qw: ja.matmul(x, qw).sum()), "tpu", None, "transposed"),
        (lambda x, qw: ja.attention(*[x.reshape(1, 8, 1, 600)] * 3), "cuda", None, "heads of up to 128|jax 0.11.2"),
    ],
)
def test_what_no_kernel_serves_takes_xla_with_one_warning(fn, platform, kind, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for x in (X, X.astype(jnp.bfloat16)):
            assert targets(fn, x, weight("int4", 600, 65)[0], platform=platform, kind=kind) == ""
    (warning,) = (w for w in caught if w.category is ja.JaxaccelWarning)
    assert re.search(reason, str(warning.message))


def test_an_export_holds_the_kernels_unless_its_sizes_are_symbolic():
    def exported(batch, platform):
        attend = jax.jit(lambda q: ja.attention(q, q, q))
        q = jax.ShapeDtypeStruct((batch, 128, 2, 64), jnp.float32)
        return jax.export.export(attend, platforms=[platform])(q).mlir_module()

    assert "tpu_custom_call" in exported(1, "tpu")
    with pytest.warns(UserWarning, match="exported for sm_90" if chips.HAS_MOSAIC else "Triton"):
        assert ("mosaic_gpu" in exported(1, "cuda")) == chips.HAS_MOSAIC
    with pytest.warns(UserWarning, match="not symbolic"):
        assert "tpu_custom_call" not in exported(*jax.export.symbolic_shape("b"), "tpu")


def test_cudnn_gets_whole_16_bit_sequences_if_jax_accepts_them(monkeypatch):
    def uses_it(q, kv, **options):
        return "platform_index" in str(jax.make_jaxpr(lambda: ja.attention(q, kv, kv, causal=True, **options))())

    narrow = KV.astype(jnp.bfloat16)
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(attention.jax, "default_backend", lambda: "gpu")
    assert not uses_it(narrow, narrow)  # JAX finds no cuDNN here
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, implementation, **rest: real(*qkv, **rest))
    assert uses_it(narrow, narrow)
    assert not (uses_it(KV, KV) or uses_it(narrow[:, :1], narrow) or uses_it(narrow, narrow, lengths=9))


@pytest.mark.parametrize("how", ["jit", "explicit", "shard_map"])
@pytest.mark.slow
def test_the_interpreted_kernels_work_on_sharded_rows(how):
    def layer(x, qw):
        q = ja.matmul(ja.rms_norm(x, implementation="pallas"), qw, implementation="pallas").reshape(-1, 1, 5, 13)
        return ja.attention(q, q, q, implementation="pallas")

    qw, values = weight("int4", 600, 65)
    axis_type = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    if how == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        arguments = jax.device_put(X, jax.P("x")), jax.device_put(qw, jax.P())
        program = jax.jit(layer).lower(*arguments).compile()
        assert error(np.asarray(program(*arguments)).reshape(8, 65), oracles.rms_norm(X, 1, 1e-6) @ values) < 0.008
    assert "all-gather" not in program.as_text()


@pytest.mark.filterwarnings("ignore:packed_matmul runs through XLA")
def test_the_pallas_matmul_has_a_gradient_and_maps_in_64_bit_mode():
    qw, values = weight("int4", 600, 65)
    product = functools.partial(ja.matmul, qw=qw, implementation="pallas", hints=ja.KernelHints.low_latency())
    with jax.enable_x64():
        y, pullback = jax.vjp(jax.vmap(product), X)
        assert error(y, X @ values) < 0.008 and error(pullback(y)[0], np.float64(y) @ values.T) < 1e-5


@pytest.mark.parametrize(
    ("chip", "hints", "message"),
    [
        (
            "sm_80",
            {"tile_rows": 128, "tile_columns": 64, "tile_inputs": 256, "stages": 4},
            "the limit on sm_80 is 165,888",
        ),
        ("sm_90", {"tile_rows": 256, "tile_columns": 128, "occupancy": 2}, "registers .* at most 255"),
        ("sm_90", {"tile_inputs": 64}, "tile_inputs must be a multiple of 128"),
        ("sm_90", {"tile_rows": 48}, "power of two"),
        ("v5e", {"tile_columns": 64}, "multiple of 128 on v5e"),
        ("v6e", {"tile_rows": 4096, "tile_columns": 4096}, "the limit on v6e is"),
        ("v6e", {"stages": 3}, "at most 2"),
        ("sm_75", {}, "no kernel for the chip 'sm_75'"),
        ("sm_90", {"swizzle": 16}, r"one of \(32, 64, 128\)"),
        ("sm_90", {"stages": 0}, "1 or more"),
    ],
)
def test_hints_that_cannot_fit_are_refused_with_the_limit(chip, hints, message):
    with pytest.raises(ValueError, match=message):
        ja.KernelHints(**hints).summary(rows=512, chip=chip)


def test_a_call_refuses_them_before_it_compiles():
    qw = weight("int4", 600, 65)[0]
    huge = ja.KernelHints(tile_rows=1 << 16, tile_inputs=1 << 16)
    for fn in (functools.partial(ja.matmul, X, qw), functools.partial(ja.attention, KV, KV, KV)):
        with pytest.raises(ValueError, match="the limit on v5e is"):
            jax.jit(functools.partial(fn, implementation="pallas", hints=huge)).lower()
    with pytest.raises(TypeError, match="must be a KernelHints, not dict"):
        ja.matmul(X, qw, hints={})


@pytest.mark.parametrize("chip", ["sm_80", "sm_86", "sm_90", "sm_120", "v4", "v6e"])
def test_presets_fit_everywhere(chip):
    for hints in (
        ja.KernelHints(),
        ja.KernelHints.low_latency(),
        ja.KernelHints.balanced(),
        ja.KernelHints.max_throughput(),
    ):
        for format in SERVED:
            for rows in (1, 32, 512):
                assert hints.summary(format, rows=rows, chip=chip).shared_bytes < chips.named(chip).memory


def test_the_summary_flags_high_pressure():
    crowded = ja.KernelHints(tile_rows=64, stages=4, occupancy=8).summary(rows=512, chip="sm_90")
    assert crowded.high_pressure and "High pressure on memory: 8 x" in str(crowded) and "registers" in str(crowded)
    assert not ja.KernelHints().summary(chip="sm_90").high_pressure


@pytest.mark.slow
def test_tiles_come_from_hints_then_from_the_fastest_timing_then_from_the_heuristic(monkeypatch, tmp_path):
    def tiles(**hints):
        summary = ja.KernelHints(**hints).summary("int4", rows=7, inputs=600, outputs=65, chip="v5e")
        return summary.tile_rows, summary.tile_inputs

    qw = weight("int4", 600, 65)[0]
    times = iter([2.0, 1.0, *[3.0] * 9])
    with pytest.raises(ValueError, match="is a CPU"):
        ja.autotune(X, qw)
    monkeypatch.setattr(chips, "present", lambda: chips.named("v5e"))
    monkeypatch.setattr(tuning, "MAX_COPIES", 1)
    monkeypatch.setattr(tuning, "ROUNDS", 1)
    monkeypatch.setattr(tuning.RepeatedCalls, "seconds", lambda calls: next(times))
    assert tiles() == (16, 1024)
    assert ja.autotune(X, qw).tile_rows == 32
    assert (tiles(), tiles(tile_inputs=512), tiles(tile_rows=64)) == ((32, 1024), (32, 512), (64, 1024))
    (file,) = tmp_path.glob("tuning/*")
    file.write_text(json.dumps({"tile_rows": 7}))
    assert tiles() == (16, 1024)
    file.write_text("{")
    with pytest.warns(UserWarning, match="no usable hints"):
        assert tiles() == (16, 1024)
    assert not file.exists()
