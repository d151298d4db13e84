"""Two processes, one core each, joined by a slow link: the time to the dense run's final loss on Shakespeare.

It makes two network namespaces, so it needs Linux, root and iproute2. The clock leaves out compiling and validating.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja
from benchmarks import harness, shakespeare

ADDRESSES = ("10.231.0.1", "10.231.0.2")


@contextlib.contextmanager
def link(megabits: int) -> Iterator[list[str]]:
    names = [f"jaxaccel{os.getpid()}-{rank}" for rank in range(2)]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"ip -n {name} {step}" for step in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
        commands.append(f"tc -n {name} qdisc add dev wire root tbf rate {megabits}mbit burst 32kb latency 400ms")
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def counters() -> np.ndarray:
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.split(":")[0].strip() == "wire")
    fields = line.split(":")[1].split()
    return np.array([int(fields[8]), int(fields[0])])


def run(task: shakespeare.Task, ratio: float, target: float | None) -> dict:
    """Trains to the end, or until a check in the last quarter finds the target reached."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    loss = jax.jit(shakespeare.loss)

    def placed(tree, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree)

    params = placed(task.init(0))
    graph = ja.training_pipeline(ratio)(ja.trace_graph(shakespeare.loss, params, task.batch(0, 0)))
    init, step = ja.build_train_step(graph, task.optimizer(), mesh)
    state = init(params)
    each = shakespeare.mean_sent(graph, ja.wire_bytes(step, params, state, placed(task.batch(0, 0), "data")))
    jax.block_until_ready(step(params, state, placed(task.batch(0, 0), "data")))
    seconds = 0.0
    before = counters()
    for done in range(1, task.steps + 1):
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, placed(task.batch(0, done), "data")))
        seconds += time.perf_counter() - start
        if done == task.steps or (target and done % 40 == 0 and done > 0.75 * task.steps):
            reached = task.validate(loss, jax.device_get(params))
            if target and reached <= target:
                break
    sent, received = (counters() - before) / (each * done)
    return {
        "ratio": ratio,
        "steps": done,
        "loss": reached,
        "seconds": seconds,
        "wire_bytes MB": each * done / 1e6,
        "sent / that": sent,
        "received / that": received,
    }


def worker(args) -> None:
    jax.distributed.initialize(f"{ADDRESSES[0]}:12355", 2, args.rank, cluster_detection_method="deactivate")
    dense = run(shakespeare.Task.read(args.text, steps=args.dense_steps), 1, None)
    compressed = run(shakespeare.Task.read(args.text, steps=args.steps), args.ratio, dense["loss"])
    sooner = dense["seconds"] / compressed["seconds"] if compressed["loss"] <= dense["loss"] else "not reached"
    print(json.dumps([dense, compressed | {"sooner": sooner}]))


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--ratio", type=float, default=0.01)
    parser.add_argument("--dense-steps", type=int, default=800)
    parser.add_argument("--steps", type=int, default=1040, help="the length of the compressed run's schedule")
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--rank", type=int, help="set for the two workers")
    args = parser.parse_args()
    if args.rank is not None:
        return worker(args)
    cores = sorted(os.sched_getaffinity(0))
    with link(args.megabits) as names:
        processes = []
        for rank, name in enumerate(names):
            # Gloo announces the address of the host's name, so each worker is named by its own end of the link.
            inside = [
                "ip",
                "netns",
                "exec",
                name,
                "unshare",
                "--uts",
                "sh",
                "-c",
                f'hostname {ADDRESSES[rank]}; exec "$@"',
                "sh",
            ]
            command = [
                "taskset",
                "-c",
                str(cores[rank % len(cores)]),
                sys.executable,
                "-m",
                __spec__.name,
                *sys.argv[1:],
            ]
            env = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": ADDRESSES[0]}
            processes.append(
                subprocess.Popen([*inside, *command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True, env=env)
            )
        try:
            output = processes[0].communicate()[0]
        finally:
            for process in processes:
                process.kill()
    if processes[0].returncode:
        raise SystemExit("a worker failed")
    harness.report(f"Two processes at {args.megabits} Mbit/s", json.loads(output.splitlines()[-1]), args.json)


if __name__ == "__main__":
    main()
