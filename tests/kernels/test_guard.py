"""The trial of a Pallas kernel on its device, for which the CPU and Pallas's interpreter stand."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

import jaxaccel as ja
from jaxaccel.cli import main
from jaxaccel.command import check
from jaxaccel.formats import cache
from jaxaccel.kernels import attention, matmul, norm, timing
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas import chips, guard, samples, trial
from jaxaccel.kernels.pallas.schedule import SERVED
from tests import oracles
from tests.oracles import error, normal, weight

X = normal(8, 64)
V5E = chips.named("v5e")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fail(y):
    raise NotImplementedError("no such\ninstruction")


def fail_to_compile(y):
    return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct(y.shape, y.dtype))(y)


def exhaust(y):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")


FAULTS = {
    "wrong": (lambda y: y[..., ::-1], "is wrong"),
    "nan": (lambda y: y.at[..., -1].set(jnp.nan), "is wrong, with inf times"),
    "raises": (fail, r"failed \(NotImplementedError: no such instruction\)"),
    "uncompiled": (fail_to_compile, "failed .*no_such_target"),
    "slow": (lambda y: y, "is slower, by 3.00 times"),
}


@pytest.fixture
def chip(monkeypatch, tmp_path):
    """Makes the CPU lower kernels as a TPU does. It returns the trials, and ways to change kernels and their times."""
    state = types.SimpleNamespace(trials=[], seconds=0.5)
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "_warned", set())
    monkeypatch.setattr(guard, "local_device", lambda platform: jax.devices()[0])
    monkeypatch.setattr(library, "why_unavailable", lambda: "a TPU runs no native code")
    judge = trial.judge

    def counted(call, timed):
        state.trials.append(call)
        return judge(call, timed=timed)

    class Clock:
        def __init__(self, fn, copies):
            is_xla = getattr(fn, "func", None) is state.trials[-1].xla
            self.seconds = lambda: 1.0 if is_xla else state.seconds

    def swap(kernel, spoil=lambda y: y, interpreted=False):
        """The new kernel is `spoil` of the interpreted one, or of the reference, which compiles far sooner."""

        def pallas(*operands, chip, hints, interpret, **params):
            with use_abstract_mesh(jax.typeof(operands[0]).sharding.mesh):
                if interpreted:
                    return spoil(originals[kernel](*operands, chip=chip, hints=hints, interpret=True, **params))
                exact = params | {"mode": "float"} if "mode" in params else params
                return spoil(kernel._xla(*operands, **exact))

        monkeypatch.setattr(kernel, "_pallas", pallas)

    def lower_as(platform):
        for kernel in originals:
            mlir.register_lowering(kernel.primitive, functools.partial(kernel._lower, platform), platform="cpu")
            kernel.forget_eager_calls()

    originals = {module.kernel: module.kernel._pallas for module in (matmul, attention, norm)}
    state.swap = swap
    monkeypatch.setattr(trial, "judge", counted)
    monkeypatch.setattr(timing, "RepeatedCalls", Clock)
    for kernel in originals:
        swap(kernel)
    lower_as("tpu")
    yield state
    lower_as("cpu")


def product(x=X, **options):
    """Returns the error of a newly compiled product. XLA's path has 0.5%, and the stand-in kernel's has none."""
    qw, values = weight("int4", 64, 40)
    return error(jax.jit(lambda x, qw: ja.matmul(x, qw, **options))(x, qw), np.asarray(x) @ values)


@pytest.mark.parametrize(
    "fault", ["wrong", *(pytest.param(name, marks=pytest.mark.slow) for name in FAULTS if name != "wrong")]
)
def test_accelerate_is_right_with_a_faulty_kernel(chip, fault):
    spoil, message = FAULTS[fault]
    chip.swap(matmul.kernel, spoil, interpreted=fault in ("wrong", "slow"))
    chip.seconds = 3.0 if fault == "slow" else 0.5
    qw, values = weight("int4", 64, 40)
    with pytest.warns(UserWarning, match=f"matmul.* runs through XLA: on cpu the Pallas kernel {message}") as caught:
        fast, packed = ja.accelerate(lambda p, x: jnp.tanh(x @ p["w"] / 8), {"w": qw}, X, activations="int8")
        y = fast(packed, X)
    assert len(caught) == 1
    assert error(y, np.tanh(X @ values / 8)) < 0.008
    assert error(y, np.tanh(ja.matmul(X, qw, implementation="xla") / 8)) < 1e-6


@pytest.mark.slow
def test_a_text_model_is_right_with_faulty_kernels(chip, tiny_model):
    def logits(implementation):
        generate = ja.text_generation(tiny_model, "int8", 16, implementation=implementation, activations="float")
        return generate.logits([5, 6, 7])

    by_width = {96: "nan", 48: "raises", 160: "slow"}
    chip.swap(matmul.kernel, lambda y: FAULTS[by_width[y.shape[-1]]][0](y))
    chip.swap(attention.kernel, FAULTS["wrong"][0])
    chip.seconds = 3.0
    with pytest.warns(UserWarning, match="runs through XLA") as caught:
        actual = logits(None)
    faults = [re.search(r"(matmul|attention).* kernel (?:is )?(\w+)", str(w.message)).groups() for w in caught]
    assert sorted(faults) == [("attention", "wrong"), ("matmul", "failed"), ("matmul", "slower"), ("matmul", "wrong")]
    assert error(actual, logits("xla")) < 1e-5


def test_a_good_kernel_runs_after_one_trial_that_later_processes_remember(chip, tmp_path):
    assert product() < 1e-6
    (file,) = tmp_path.glob("tuning/*")
    guard._verdicts.clear()
    assert product() < 1e-6
    file.write_text('{"title": "", "outcome": "wrong", "error": "much"}')
    assert product() < 1e-6
    assert len(chip.trials) == 1
    guard._verdicts.clear()
    assert product() < 1e-6
    assert len(chip.trials) == 2


@pytest.mark.slow
def test_another_kernel_or_version_gets_a_trial_of_its_own(chip, monkeypatch):
    product()
    monkeypatch.setattr(guard.jaxlib, "__version__", "99")
    product()
    assert len(chip.trials) == 2
    chip.swap(matmul.kernel, lambda y: -y)
    with pytest.warns(UserWarning, match="is wrong"):
        assert product() < 0.008


def test_a_named_implementation_has_no_trial_and_hints_are_never_timed(chip):
    chip.seconds = 3.0
    assert product(hints=ja.KernelHints.balanced()) < 1e-6
    chip.swap(matmul.kernel, lambda y: -y)
    assert product(implementation="pallas") == pytest.approx(2)
    assert len(chip.trials) == 1
    chip.swap(matmul.kernel, fail)
    with pytest.raises(NotImplementedError):
        product(implementation="pallas")
    with pytest.warns(UserWarning, match="failed"):
        assert product(hints=ja.KernelHints.balanced()) < 0.008


def test_an_export_and_an_absent_chip_have_no_trial(chip, monkeypatch):
    jax.export.export(jax.jit(lambda x: ja.matmul(x, weight("int4", 64, 40)[0])))(X)
    assert not chip.trials
    monkeypatch.undo()
    assert guard.local_device("cuda") is None
    devices = jax.devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    with jax.default_device(devices[2]):
        assert guard.local_device("cuda") is devices[2]
    with use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=AbstractDevice("NVIDIA H100", 1, "cuda"))):
        assert guard.local_device("cuda") is None


@pytest.mark.parametrize("how", ["jit", "explicit", "shard_map"])
def test_the_trial_is_at_the_shapes_of_a_shard(chip, how):
    chip.swap(matmul.kernel, lambda y: -y)
    qw, values = weight("int4", 64, 40)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))

    def layer(x, qw):
        return ja.matmul(x, qw)

    if how == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match="is wrong"):
        y = jax.jit(layer)(jax.device_put(X, jax.P("x")), jax.device_put(qw, jax.P()))
    assert error(y, X @ values) < 0.008
    assert [call.types[0].shape for call in chip.trials] == [(2, 64)]


def test_several_processes_go_by_nothing_that_differs_between_them(chip, monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    chip.seconds = 3.0
    assert product() < 1e-6
    assert not list(tmp_path.glob("tuning/*"))
    chip.swap(matmul.kernel, exhaust)
    with pytest.raises(RuntimeError, match="ran out of memory in its check"):
        product()


def test_the_trial_is_free_of_the_callers_modes(chip):
    cache = normal(1, 5, 1, 8)
    with jax.debug_nans(True), jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        out = ja.attention(cache, cache, cache)
    assert len(chip.trials) == 1
    assert error(out, oracles.attention(cache, cache, cache, [5], False)) < 1e-6


def matmul_call(format, dtype, mode):
    return check._matmul(V5E, format, jax.ShapeDtypeStruct((16, 300), dtype), mode)[1]


def attention_call(dtype, queries=5):
    q, kv = (jax.ShapeDtypeStruct((2, length, heads, 16), dtype) for length, heads in ((queries, 4), (140, 2)))
    lengths = jax.ShapeDtypeStruct((2,), jnp.int32)
    return check._call(attention.kernel, V5E, (q, kv, kv, lengths), causal=True, scale=0.25)


def norm_call(dtype):
    operands = jax.ShapeDtypeStruct((9, 300), dtype), jax.ShapeDtypeStruct((300,), jnp.float32)
    return check._call(norm.kernel, V5E, operands, epsilon=1e-6)


def judge(call, pallas):
    return trial.judge(dataclasses.replace(call, pallas=pallas), timed=False)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(matmul_call("q4_k", jnp.bfloat16, "int8"), id="q4_k"),
        *(
            pytest.param(call, marks=pytest.mark.slow, id=name)
            for name, call in {
                "int8": matmul_call("int8", jnp.float32, "float"),
                "attention": attention_call(jnp.bfloat16),
                "norm": norm_call(jnp.float16),
            }.items()
        ),
    ],
)
def test_the_real_kernels_pass_within_a_limit_that_is_not_loose(call):
    verdict = judge(call, functools.partial(call.pallas, interpret=True))
    assert verdict.outcome == "right"
    # A CPU rounds its sums, so it stays far below the allowance for a chip that truncates them.
    assert verdict.error > (0.01 if call.types[0].dtype == jnp.float32 else 0.25)


@pytest.mark.parametrize(
    ("mode", "spoil"),
    [
        ("int8", lambda y: y * 1.01),
        ("int8", lambda y: y.at[3, 7].add(0.1 * y.std())),
        ("float", lambda y: jax.lax.reduce_precision(y, 8, 10)),
    ],
    ids=["gain", "one element", "tf32"],
)
def test_small_faults_are_caught(mode, spoil):
    call = matmul_call("int8_channel", jnp.float32, mode)
    exact = functools.partial(call.xla, **call.params | {"mode": "float"})
    assert judge(call, lambda *operands: spoil(exact(*operands))).outcome == "wrong"


def test_attention_is_checked_in_pieces_and_on_a_partly_filled_cache(monkeypatch):
    call = attention_call(jnp.float32, queries=7)
    monkeypatch.setattr(samples, "MAX_BYTES", 4 * 2 * 4 * 3 * 140)
    whole = functools.partial(call.xla, **call.params)
    verdict = trial.judge(dataclasses.replace(call, pallas=whole), timed=True)
    assert (verdict.outcome, verdict.seconds) == ("right", None)
    assert judge(call, lambda q, k, v, lengths: whole(q, k, v, lengths) + 0 * v.sum()).outcome == "wrong"


def test_the_reference_of_a_deep_stack_holds_no_dense_weight():
    call = check._matmul(V5E, "int4", jax.ShapeDtypeStruct((2048,), jnp.float32), "int8")[1]
    x, *weight, layer = call.types
    stack = [jax.ShapeDtypeStruct((1000, *like.shape), like.dtype) for like in weight]
    made = samples.MAKERS[call.name](call.xla, (x, *stack, layer), **call.params)
    (operands,) = made.operands
    program = jax.jit(made.expect).lower(*operands).compile()
    expected, _ = program(*operands)
    assert len(operands[1]) == 2
    assert program.memory_analysis().temp_size_in_bytes < 4 * 2048 * 2048 / 2
    assert 0.01 < expected.std() < 10


def test_both_paths_are_timed():
    call = norm_call(jnp.float32)
    verdict = trial.judge(dataclasses.replace(call, pallas=functools.partial(call.xla, **call.params)), timed=True)
    assert min(verdict.seconds, verdict.xla_seconds) > 0


@pytest.mark.parametrize(
    ("name", "kernels"), [("v5e", {"tpu"}), ("sm_90", {"narrow", "wide", "mosaic"} if chips.HAS_MOSAIC else {"triton"})]
)
def test_the_command_covers_each_format_in_each_of_a_chips_kernels(name, kernels):
    found = {(family, call.params.get("format")) for family, call in check._calls(chips.named(name))}
    assert {family for family, _ in found} == kernels
    assert found >= {(family, format) for family in kernels - {"mosaic"} for format in SERVED}


@pytest.mark.slow
def test_the_command_reports_each_kernel_and_fails_if_one_is_wrong(chip, monkeypatch, capsys):
    monkeypatch.setattr("jaxaccel.cli.devices", lambda: "the devices")
    assert main(["devices", "--check"]) == 1
    assert "JAX finds no GPU or TPU" in capsys.readouterr().err
    monkeypatch.setattr(chips, "present", lambda: V5E)
    small = {"WIDTH": 64, "ROWS": (2,), "SLOTS": 8, "SERVED": ("int4",), "HEADS": {"float32": (2, 1, 8)}}
    for name, value in small.items():
        monkeypatch.setattr(check, name, value)
    chip.seconds = 3.0
    assert main(["devices", "--check"]) == 0
    out = capsys.readouterr().out
    assert "on cpu (v5e): 5 of 5 right" in out
    assert f"jax {jax.__version__}" in out
    assert re.search(r"matmul bfloat16\[2, 64\] @ int4\[64, 64\] +tpu +slower +0\.\d+ +3000000.0 +1000000.0", out)
    chip.swap(matmul.kernel, fail)
    chip.swap(norm.kernel, lambda y: -y)
    assert main(["devices", "--check"]) == 1
    out = capsys.readouterr().out
    assert "1 of 5 right" in out
    assert re.search(r"rms_norm \S+ 64\] +tpu +wrong", out)
    assert "NotImplementedError: no such instruction" in out
