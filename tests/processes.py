"""Two processes of one device each, joined by `jax.distributed` on loopback."""

import json
import os
import socket
import subprocess
import sys


def in_two_processes(module, arguments, folder, meanwhile):
    """Runs `python -m module ADDRESS *arguments RANK FILE` for both ranks.

    Returns the JSON that each wrote to its file, and the result of `meanwhile()`, which runs here as they work.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", module, address, *arguments]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [subprocess.Popen([*command, rank, folder / rank], env=env) for rank in "01"]
    try:
        result = meanwhile()
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    first, second = (json.loads((folder / rank).read_text()) for rank in "01")
    return first, second, result
