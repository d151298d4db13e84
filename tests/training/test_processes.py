import json
import os
import socket
import subprocess
import sys

import numpy as np

from tests.oracles import error
from tests.training.setups import mesh_of
from tests.training.worker import train


def test_two_processes_learn_what_two_devices_do(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.training.worker", address]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [subprocess.Popen([*command, rank, tmp_path / rank], env=env) for rank in "01"]
    try:
        expected = train(mesh_of(2))
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == second
    for name, values in expected.items():
        assert any(values) and error(np.array(first[name]), np.array(values)) < 1e-4, name
