import json
import os
import socket
import subprocess
import sys

import pytest

import jaxaccel as ja
from tests.sharding.meshes import assert_same_logits, transformer, transformer_params
from tests.sharding.worker import IDS, SIZES


@pytest.mark.slow
def test_eight_devices_in_two_processes_give_the_result_of_one(tmp_path):
    fast, packed = ja.accelerate(transformer, transformer_params(**SIZES)[0], IDS, weights="int4")
    ja.save_params(tmp_path / "whole", packed)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.sharding.worker", address]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    workers = [subprocess.Popen([*command, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    expected = fast(packed, IDS)
    for rank in range(2):
        result = json.loads((tmp_path / str(rank)).read_text())
        for logits in result["logits"]:
            assert_same_logits(logits, expected)
        assert max(result["held"]) <= 1.1 / 8 * fast.report.bytes_after and result["sent"][0] <= result["sent"][1]
    assert_same_logits(fast(ja.load_params(tmp_path / "saved0"), IDS), expected)
