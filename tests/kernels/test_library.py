import concurrent.futures
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.kernels.cpu import library
from tests.oracles import normal, weight

PRODUCT = "import jaxaccel as ja, numpy as np; w = ja.quantize(np.ones((64, 1)), 'int4'); x = np.ones(64); "


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_environment_can_force_an_instruction_set():
    code = "from jaxaccel.kernels.cpu import library; print(library.active_isa())"
    assert python(code, JAXACCEL_CPU_ISA="portable").stdout == "portable\n"
    assert "JAXACCEL_CPU_ISA: this CPU cannot run 'mmx'" in python(code, JAXACCEL_CPU_ISA="mmx").stderr


def test_without_the_library_xla_runs_and_warns_once():
    hide = "import sys; sys.modules['jaxaccel.kernels.cpu._native'] = None; "
    result = python(hide + PRODUCT + "print(ja.matmul(x, w).item(), ja.matmul(x[None], w).item())")
    assert [float(word) for word in result.stdout.split()] == pytest.approx([64, 64])
    assert result.stderr.count("JaxaccelWarning: jaxaccel was installed without its native kernels") == 1


def test_calls_from_many_threads_give_the_same_bits():
    x = normal(203, 1000)
    qw, _ = weight("int4", 1000, 257)
    expected = ja.matmul(x, qw)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: np.array_equal(ja.matmul(x, qw), expected), range(64)))


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def ints(*shape):
    return zeros(*shape, dtype="int32")


CALLS = {
    "matmul": (
        {
            "x": zeros(2, 64),
            "codes": ints(1, 8, 128),
            "scales": zeros(1, 2, 128, dtype="uint16"),
            "e": ints(),
            "i": ints(),
        },
        {"out": (2, 5), "format": "int4", "mode": "int8"},
    ),
    "attention": (
        {"q": zeros(1, 2, 4, 8), "k": zeros(1, 5, 2, 8), "v": zeros(1, 5, 2, 8), "lengths": ints(1)},
        {"out": (1, 2, 4, 8), "causal": True, "scale": np.float32(1)},
    ),
    "rms_norm": ({"x": zeros(2, 8), "weight": zeros(8)}, {"out": (2, 8), "epsilon": np.float32(1)}),
}


def call_native(name, changes):
    operands, attributes = ({key: changes.get(key, value) for key, value in part.items()} for part in CALLS[name])
    return np.asarray(library.call(f"jaxaccel_{name}", attributes.pop("out"))(*operands.values(), **attributes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("matmul", {"x": zeros(2, 65)}, "codes and scales"),
        ("matmul", {"x": zeros()}, "leading axes"),
        ("matmul", {"x": zeros(2, 64, dtype="float16")}, "dtype"),
        ("matmul", {"out": (2, 129)}, "codes and scales"),
        ("matmul", {"out": (3, 5)}, "rows of x"),
        ("matmul", {"out": ()}, "rows of x"),
        ("matmul", {"scales": zeros(1, 1, 128, dtype="uint16")}, "codes and scales"),
        ("matmul", {"e": ints(2)}, "codes and scales"),
        ("matmul", {"i": ints(3)}, "leading axes"),
        ("matmul", {"i": ints() - 1}, "outside the stack"),
        ("matmul", {"format": "int8"}, "codes and scales"),
        ("matmul", {"format": "int9"}, "unknown format"),
        ("matmul", {"mode": "fast"}, "unknown mode"),
        ("attention", {"v": zeros(1, 4, 2, 8)}, "do not agree"),
        ("attention", {"k": zeros(1, 5, 0, 8), "v": zeros(1, 5, 0, 8)}, "do not agree"),
        ("attention", {"k": zeros(5)}, "do not agree"),
        ("attention", {"k": zeros(1, 5, 2, 8, dtype="int8")}, "both be float32"),
        ("attention", {"lengths": ints(2)}, "do not agree"),
        ("attention", {"lengths": ints(1) - 1}, "length of -1"),
        ("attention", {"out": (1, 1, 4, 8)}, "do not agree"),
        ("rms_norm", {"weight": zeros(7)}, "do not agree"),
        ("rms_norm", {"out": (1, 8)}, "do not agree"),
    ],
)
def test_native_code_checks_its_own_buffers(name, changes, message):
    assert not call_native(name, {}).any()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_native(name, changes)
