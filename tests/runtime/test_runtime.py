import dataclasses
import os
import types
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.runtime import devices
from jaxaccel.runtime.executor import Executor
from jaxaccel.runtime.offload import OffloadStore
from tests.oracles import normal, weight
from tests.tiny_llama import IDS


def test_a_cpu_tells_what_it_has():
    cpu = next(device for device in ja.devices() if device.name == "cpu")
    assert cpu.compute_units == len(os.sched_getaffinity(0)) and cpu.kernels.startswith("native")
    assert {"float32", "int8"} <= set(cpu.dtypes) and "tf32" not in cpu.dtypes


def test_the_model_runs_on_the_device_that_is_named(tiny_model):
    generate = ja.text_generation(tiny_model, runtime=ja.Runtime("cpu:2"))
    assert len(generate.tokens([[1], [4, 5]], 3, True, top_k=2, repetition_penalty=2)[1]) == 3
    assert generate.logits([1]).devices() == {jax.devices()[2]}


def test_layers_from_disk_give_the_same_tokens_and_are_not_kept(tiny_model):
    def load(runtime):
        before = len(jax.live_arrays())
        return ja.text_generation(tiny_model, "int4", runtime=runtime), len(jax.live_arrays()) - before

    resident, many = load(None)
    streamed, few = load(dataclasses.replace(ja.Runtime.low_memory(), max_batch=2))
    prompts = [IDS[:70], IDS[:3]]
    assert streamed.tokens(prompts, 9, True) == resident.tokens(prompts, 9, True) and few < many / 4


def test_a_tree_in_host_memory_comes_back_unchanged():
    offload = OffloadStore(False, jax.devices()[1])
    tree = weight("int4", 33, 7)[0], np.float32(2)
    stored = offload.store(tree)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(stored))
    fetched = offload.fetch(stored)
    chex.assert_trees_all_equal_shapes(fetched, tree)
    chex.assert_trees_all_equal(fetched, tree)


def test_fast_math_and_the_optimization_level_reach_the_compiler(monkeypatch):
    def sums(**settings):
        return Executor(ja.Runtime(**settings)).jit(lambda x, y: (x + y) - y)(normal(64), np.float32(1e9))

    assert not sums().any() and np.array_equal(sums(fast_math=True), normal(64))
    jit = mock.Mock(wraps=jax.jit)
    monkeypatch.setattr(jax, "jit", jit)
    assert not sums(optimization_level=0).any()
    assert jit.call_args.kwargs["compiler_options"] == {"xla_backend_optimization_level": 0}


def test_the_preset_for_a_mac_runs_on_the_cpu():
    assert Executor(ja.Runtime.apple_silicon()).device == jax.devices("cpu")[0]


def test_a_profile_directory_gets_a_trace(tiny_model, tmp_path):
    runtime = dataclasses.replace(ja.Runtime.max_performance(), profile_dir=tmp_path / "traces")
    ja.text_generation(tiny_model, "float32", runtime=runtime).tokens([1, 2], 2)
    assert list(tmp_path.glob("traces/**/*.xplane.pb"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ja.Runtime("gpu"), "a device is 'auto'"),
        (lambda: ja.Runtime("metal"), "no device 'metal'.*jax-mps"),
        (ja.Runtime.discrete_gpu, "no device 'cuda:0'"),
        (lambda: ja.Runtime("cpu", placement="host"), "no memory apart"),
        (lambda: ja.Runtime(optimization_level=4), "optimization_level must be"),
        (lambda: ja.Runtime(max_batch=0), "max_batch must be"),
    ],
)
def test_what_this_machine_lacks_is_an_error(make, message):
    with pytest.raises(ValueError, match=message):
        ja.text_generation("never read", runtime=make())


def test_a_control_that_a_tpu_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "find", lambda name: types.SimpleNamespace(platform="tpu"))
    with pytest.raises(ValueError, match="not for tpu"):
        Executor(ja.Runtime(fast_math=True))
    assert not Executor(ja.Runtime.max_performance()).runtime.fast_math
