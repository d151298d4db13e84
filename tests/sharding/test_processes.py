import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxaccel as ja
from tests.oracles import error
from tests.sharding.meshes import transformer, transformer_params
from tests.sharding.worker import IDS, SIZES


@pytest.mark.slow
@pytest.mark.parametrize("count", [int(x) for x in os.environ.get("COUNTS", "2")])
def test_eight_devices_in_two_processes_give_the_result_of_one(tmp_path, count):
    fast, packed = ja.accelerate(transformer, transformer_params(**SIZES)[0], IDS, weights="int4")
    ja.save_params(tmp_path / "whole", packed)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.sharding.worker", address, str(count)]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(8 // count)}
    workers = [subprocess.Popen([*command, str(rank), tmp_path], env=env) for rank in range(count)]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    expected = fast(packed, IDS)
    for rank in range(count):
        result = json.loads((tmp_path / str(rank)).read_text())
        print(
            result["held"],
            fast.report.bytes_after,
            result["sent"],
            [error(np.array(logits), expected) for logits in result["logits"]],
        )
        assert all(error(np.array(logits), expected) < 1e-5 for logits in result["logits"])
        assert max(result["held"]) <= 1.1 / 8 * fast.report.bytes_after and result["sent"][0] <= result["sent"][1]
    assert error(fast(ja.load_params(tmp_path / "saved0"), IDS), expected) < 1e-5
