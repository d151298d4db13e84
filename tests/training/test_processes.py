import json
import os
import socket
import subprocess
import sys

import numpy as np

from tests.oracles import error
from tests.training.setups import mesh_of
from tests.training.worker import train


def test_two_processes_learn_what_two_devices_do():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.training.worker", address]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=env) for rank in "01"]
    try:
        expected = train(mesh_of(2))
        first, second = (json.loads(worker.communicate(timeout=240)[0].splitlines()[-1]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first == second
    for name, values in expected.items():
        assert any(values) and error(np.array(first[name]), np.array(values)) < 1e-4, name
