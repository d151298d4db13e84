"""Exported programs store the names of native calls, so what a name means never changes.

If one of these fails after a change to the native code, give the call a new name in `library.TARGETS`, pin it here,
and add a file from `tests/make_export.py`.
"""

import json
import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import jaxaccel as ja
from jaxaccel.kernels.assembler import OPCODES
from jaxaccel.kernels.cpu import library
from tests.oracles import error, normal

FILES = sorted((Path(__file__).parents[1] / "data").glob("export_*.safetensors"))
SIGNATURES = {
    "jaxaccel_matmul_v1": "Arg Arg Arg Arg Arg Ret format mode",
    "jaxaccel_attention_v1": "Arg Arg Arg Arg Ret causal scale",
    "jaxaccel_strided_attention_v1": "Arg Arg Arg Arg Arg Arg Arg Arg Arg Ret "
    "axes k_shape v_shape biased masked capped bias_after_mask rounded",
    "jaxaccel_rms_norm_v1": "Arg Arg Ret epsilon",
    "jaxaccel_products_v1": "RemainingArgs RemainingRets format inputs keep_input rotated code",
    "jaxaccel_convolution_v1": "Arg RemainingArgs Ret format rounds groups channel_step windows code",
    "jaxaccel_cached_attention_v1": "Arg Arg Arg Arg Arg Ret Ret Ret window",
}
FIRST_OPCODES = """
    end load product store gather_sum gather_max fold_sum fold_max add sub sub_from mul div div_into max min lt le gt ge
    eq ne or select_n neg abs sign square sqrt rsqrt not exp expm1 log log1p tanh logistic erf erfc to_bfloat16
""".split()  # noqa: SIM905


def manifest(file):
    return json.loads(load_file(file)["jaxaccel.manifest"].tobytes())


def test_each_name_keeps_its_operands_and_attributes():
    sources = "".join(file.read_text() for file in Path(library.__file__).parent.glob("ffi*.cc"))
    found = {}
    for function, binding in re.findall(r"XLA_FFI_DEFINE_HANDLER_SYMBOL\((\w+),([^;]*);", sources):
        parts = re.findall(r'\.(Arg|Ret|Remaining\w+)\b|"(\w+)"', binding)
        found[library.TARGETS[function]] = " ".join(map("".join, parts))
    assert found == SIGNATURES


def test_new_opcodes_come_after_those_that_programs_store():
    assert list(OPCODES)[: len(FIRST_OPCODES)] == FIRST_OPCODES


def test_a_kept_file_makes_each_call():
    assert {name for file in FILES for name in manifest(file)["native_calls"]} >= set(library.TARGETS.values())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_weights_of_a_kept_file_open_in_any_version(file):
    assert error(ja.dequantize(ja.load_params(file)["matrices"]["int8"]), normal(64, 8, seed=1)) < 0.01


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_kept_file_gives_its_results_on_each_instruction_set(file):
    try:
        model = ja.load(file)
    except ValueError as refusal:
        # Only JAX's window, or a name that was retired, may end a file's program.
        is_retired = not set(manifest(file)["native_calls"]) <= set(library.TARGETS.values())
        cause = "which this jaxaccel lacks" if is_retired else f"which jax {manifest(file)['jax']} wrote"
        assert cause in str(refusal) and "load_params still opens the weights" in str(refusal)
        pytest.skip(f"add a newer file with tests/make_export.py: {refusal}")
    saved = ja.load_params(file)
    before = library.active_isa()
    try:
        for isa in library.supported_isas():
            library.select_isa(isa)
            results = model(saved["input"])
            errors = {name: error(results[name], expected) for name, expected in saved["results"].items()}
            assert not [name for name, value in errors.items() if not value < 1e-3], (isa, errors)
    finally:
        library.select_isa(before)
