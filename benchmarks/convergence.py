"""Validation loss on the Shakespeare task: dense, the presets, each method, and ternary layers."""

import statistics
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxaccel as ja
from benchmarks import harness, shakespeare
from jaxaccel.training.exchange import METHODS
from jaxaccel.training.wire import WireBytes


def train(task: shakespeare.Task, seed: int, init, step) -> tuple[dict, WireBytes]:
    params = jax.device_put(task.init(seed), jax.NamedSharding(workers(), jax.P()))
    state = init(params)
    for number in range(task.steps):
        params, state, _ = jax.block_until_ready(step(params, state, task.batch(seed, number)))
    wire = ja.wire_bytes(step, params, state, task.batch(seed, 0))
    return jax.device_get(ja.end_period(params, state)[0]), wire


def workers() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.devices()), ("data",))


def with_stage(task: shakespeare.Task, seed: int, optimizer: str, stage, loss=shakespeare.loss) -> tuple[dict, float]:
    """The trained parameters, and the mean bytes that a worker sends in a step."""
    graph = stage(ja.trace_graph(loss, task.init(seed), task.batch(seed, 0)))
    params, wire = train(task, seed, *ja.build_train_step(graph, task.optimizer(optimizer), workers()))
    return params, shakespeare.mean_sent(graph, wire)


def with_feedback(task: shakespeare.Task, seed: int, optimizer: str, ratio: float, method: str, share: float):
    tx = ja.compress_gradients(ratio, method, mesh=workers(), error_feedback=share, inner=task.optimizer(optimizer))

    @jax.jit
    def step(params, state, batch):
        loss, grads = ja.worker_value_and_grad(shakespeare.loss, workers())(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, wire = train(task, seed, tx.init, step)
    return params, wire.sent


def recipes(part: str, task: shakespeare.Task, optimizer: str, ratios: list[float], methods: list[str]):
    """Names, and functions from a seed to the result of `with_stage`."""

    def staged(make, *args, **settings):
        return lambda seed: with_stage(task, seed, optimizer, make(*args, seed=seed, **settings))

    if part == "dense":
        yield "dense", staged(ja.stages.training, 1)
    for ratio in ratios:
        if part == "presets":
            yield f"preset {ratio}", staged(ja.training_pipeline, ratio)
        for method in methods:
            if part == "methods":
                yield f"{method} {ratio}", staged(ja.stages.training, ratio, method=method)
            for share in (0, 0.8, 1) if part == "feedback" and ratio == ratios[0] else ():
                settings = optimizer, ratio, method, share
                yield f"{method} {ratio}, feedback {share}", lambda seed, s=settings: with_feedback(task, seed, *s)


def ternary(task: shakespeare.Task, seed: int, optimizer: str) -> dict:
    aware = ja.ternary_aware(shakespeare.loss, exclude="head/*")
    params, _ = with_stage(task, seed, optimizer, ja.stages.training(1), aware)
    fast, packed = ja.accelerate(aware, params, task.batch(seed, 0), exclude=["head/*", "tokens", "positions"])
    return {
        "recipe": "ternary layers",
        "loss": task.validate(aware, params),
        "packed loss": task.validate(fast, packed),
        "smaller": fast.report.bytes_before / fast.report.bytes_after,
    }


def main() -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("parts", nargs="+", choices=["dense", "presets", "methods", "feedback", "ternary"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--optimizer", choices=["adamw", "muon", "sgd"], default="adamw")
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--peak-rate", type=float, default=3e-3, help="of AdamW and Muon")
    parser.add_argument("--workers", type=int, choices=[2, 4, 8, 16], default=4, help="they share a batch of 16")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.1, 0.01])
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.workers)
    task = shakespeare.Task.read(args.text, width=args.width, steps=args.steps, peak_rate=args.peak_rate)
    dense_bytes = sum(x.nbytes for x in jax.tree.leaves(task.init(0))) * 2 * (args.workers - 1) / args.workers
    rows = []
    loss = jax.jit(shakespeare.loss)
    for part in args.parts:
        for name, run in recipes(part, task, args.optimizer, args.ratios, args.methods):
            results = [run(seed) for seed in args.seeds]
            losses = [task.validate(loss, params) for params, _ in results]
            each = " ".join(f"{x:.3f}" for x in losses)
            rows.append(
                {
                    "recipe": name,
                    "fewer bytes": dense_bytes / results[0][1],
                    "loss": statistics.mean(losses),
                    "seeds": each,
                }
            )
            print(rows[-1], file=sys.stderr, flush=True)
        rows += [ternary(task, seed, args.optimizer) for seed in args.seeds if part == "ternary"]
    harness.report(f"Shakespeare, {args.optimizer}", rows, args.json)


if __name__ == "__main__":
    main()
