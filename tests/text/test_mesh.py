"""A decoder that is divided among the devices of a mesh, against transformers and against one device."""

import concurrent.futures
import json
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxaccel as ja
from benchmarks import gguf_files
from benchmarks.gguf_files import Type
from jaxaccel.checkpoints.dividing import Divider
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.division import Division
from jaxaccel.models.rotary import Rotary
from jaxaccel.runtime.mesh import AXIS, DeviceGroup
from tests import families, generation_settings
from tests.generation_settings import CASES, NEW_TOKENS, PROMPTS
from tests.make_reference import PATH
from tests.oracles import error
from tests.processes import in_two_processes
from tests.text import mesh_worker
from tests.tiny_llama import IDS
from tests.training.setups import mesh_of

REFERENCE = dict(np.load(PATH))


def on(*sizes, kind=AxisType.Auto):
    return ja.Runtime(mesh=mesh_of(*sizes, kind=kind))


def config_of(heads, kv_heads):
    return DecoderConfig(50, 16, 43, 1, heads, kv_heads, 2, Rotary(), 1e-5, True)


def test_packed_weights_give_the_bits_and_the_draws_of_one_device(tiny_model):
    def run(runtime):
        generate = ja.text_generation(tiny_model, "int4", runtime=runtime)
        tokens = generate.tokens([IDS[:20], IDS[:3]], 11, True, top_k=9, repetition_penalty=1.5, seed=0)
        return generate.logits(IDS[:30]), tokens

    expected_logits, expected_tokens = run(None)
    runtime = on(3, kind=AxisType.Explicit)
    with jax.set_mesh(runtime.mesh):
        logits, tokens = run(runtime)
    np.testing.assert_array_equal(logits, expected_logits)
    assert tokens == expected_tokens
    assert logits.sharding == jax.NamedSharding(runtime.mesh, jax.P())


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (14, 2), (32, 32), (64, 8), (5, 1)])
def test_each_query_is_on_one_device_with_its_keys_and_values(heads, kv_heads):
    for devices in range(1, 18):
        division = Division(config_of(heads, kv_heads), devices, AXIS)
        queries, keys, values = (outputs[:, ::2] // 2 for outputs in division.outputs("qkv"))
        is_real = queries >= 0
        assert queries[is_real].tolist() == list(range(heads))
        for own, first in ((keys, heads), (values, heads + kv_heads)):
            attended = own.repeat(division.heads // division.kv_heads, axis=1)
            np.testing.assert_array_equal(attended[is_real], first + queries[is_real] // (heads // kv_heads))
        if heads % devices == 0 and (kv_heads % devices == 0 or devices % kv_heads == 0):
            assert is_real.all()


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        (lambda mesh: {"mesh": mesh, "device": "cpu"}, ValueError, "either mesh or device='cpu'"),
        (lambda mesh: {"mesh": mesh, "placement": "disk"}, ValueError, "takes no placement='disk'"),
        (lambda mesh: {"mesh": mesh.abstract_mesh}, TypeError, "an AbstractMesh, which has no devices"),
        (lambda mesh: {"mesh": jax.devices()}, TypeError, "must be a jax.sharding.Mesh, not list"),
    ],
)
def test_what_cannot_go_with_a_mesh_is_named(settings, kind, message):
    with pytest.raises(kind, match=message):
        ja.Runtime(**settings(mesh_of(2)))


def test_a_classifier_refuses_a_mesh(tmp_path):
    with pytest.raises(ValueError, match="a classifier runs on one device"):
        ja.text_classification(families.write(tmp_path, "bert"), runtime=on(2))


def test_pieces_that_end_inside_a_projection_are_refused():
    divider = Divider(Division(config_of(4, 2), 2, AXIS), DeviceGroup(mesh_of(2)))
    with pytest.raises(ValueError, match="layers/0/up/kernel changes its format inside a projection"):
        divider.place("layers/0/up/kernel", (np.zeros((50, 16), np.float32), np.zeros((36, 16), np.float16)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("mistral", [3]), ("qwen2", [2, 2]), ("qwen3", [2]), ("phi", [3]), ("gpt2", [4]), ("online", [3])],
    ids=str,
)
def test_each_family_matches_transformers(tmp_path, name, sizes):
    generate = ja.text_generation(families.write(tmp_path, name), "float32", runtime=on(*sizes))
    np.testing.assert_allclose(generate.logits(IDS[:40]), REFERENCE[f"family_{name}"][0], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_gguf_file_of_mixed_types_gives_the_logits_of_one_device(tmp_path):
    kinds = {"attn_v": Type.Q8_0, "ffn_up": Type.F16, "ffn_down": Type.BF16, "attn_output": Type.Q4_1}
    tensors = families.tensors("qwen2").items()
    file = gguf_files.write(
        tmp_path / "m.gguf", families.SETTINGS["qwen2"], tensors, lambda name: kinds.get(name.split(".")[-2], Type.Q5_0)
    )
    expected, actual = (
        ja.text_generation(file, activations="float", runtime=runtime).logits(IDS[:9]) for runtime in (None, on(3))
    )
    assert error(actual, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache", [True, False])
def test_constraints_hold_in_calls_from_several_threads(tmp_path, kv_cache):
    folder = generation_settings.write(tmp_path, CASES["several"])
    generate = ja.text_generation(folder, "float32", 64, runtime=on(4), kv_cache=kv_cache)
    expected = json.loads(str(REFERENCE["generated_with_settings"]))["several"]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate.tokens, [PROMPTS] * 2, [NEW_TOKENS] * 2)) == [expected] * 2


@pytest.mark.slow
def test_a_device_holds_its_share_and_a_step_moves_only_activations(tmp_path, monkeypatch):
    programs = []
    jit = jax.jit

    def recording(fn, **options):
        def call(*args):
            programs.append(jitted.lower(*args).compile().as_text())
            return jitted(*args)

        jitted = jit(fn, **options)
        return call if options.get("donate_argnums") == (2,) else jitted

    folder = families.write(tmp_path, "phi")
    ja.text_generation(folder, "int8", runtime=on(4))  # The packer's first trace leaves constants on a device.
    before = jax.live_arrays()
    monkeypatch.setattr(jax, "jit", recording)
    generate = ja.text_generation(folder, "int8", runtime=on(4))
    arrays = [x for x in jax.live_arrays() if not any(x is old for old in before)]
    for device in jax.devices():
        shards = {
            x.data.unsafe_buffer_pointer(): x.data for y in arrays for x in y.addressable_shards if x.device == device
        }
        share = sum(x.nbytes for x in shards.values()) / sum(w.bytes_after for w in generate.report.weights)
        assert 0.9 / 4 < share < 1.1 / 4

    generate.tokens([1], 2, True)
    (step,) = programs
    moved = re.findall(r"= (.+?) (?:all-gather|all-reduce|all-to-all|collective-permute)[\w-]*\(", step)
    sizes = [math.prod(json.loads(shape)) for result in moved for shape in re.findall(r"\[[\d,]*\]", result)]
    # The embedding and the logits; in each layer the heads, two outputs of the model's width, and the hidden features.
    assert sum(sizes) == 64 + 96 + 2 * (3 * 64 + 96)
    assert "jaxaccel_cached_attention" in step


@pytest.mark.slow
def test_two_processes_give_what_one_device_does_and_draw_alike(tiny_model, tmp_path):
    first, second, expected = in_two_processes(
        "tests.text.mesh_worker", [tiny_model], tmp_path, lambda: mesh_worker.run(tiny_model, None)
    )
    assert first == second
    assert (first["logits"], first["seeded"]) == (expected["logits"], expected["seeded"])
