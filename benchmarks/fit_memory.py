"""`fit_memory` against XLA's own peak and against a checkpoint around each block, and the time that it plans for."""

import functools
import re
import time

import jax
import jax.numpy as jnp

import jaxaccel as ja
from benchmarks import harness, tape
from tests.memory import networks
from tests.memory.networks import recomputed_flops, xla_peak

SHARES = (0.75, 0.5, 0.3)


def fit(network, max_bytes: int, plain_peak: int) -> dict:
    loss, *arguments = network
    start = time.perf_counter()
    try:
        fitted = ja.fit_memory(loss, *arguments, max_bytes=max_bytes)
    except ValueError as error:
        return {"peak / plain": f"at least {int(re.search(r'([0-9]+) bytes', str(error))[1]) / plain_peak:.3f}"}
    seconds = time.perf_counter() - start
    return {
        "peak / plain": xla_peak(fitted, *arguments) / plain_peak,
        "extra GFLOP": recomputed_flops(fitted, loss, *arguments) / 1e9,
        "seconds": seconds,
    }


def budgets(name: str, make, shares=SHARES) -> list[dict]:
    network = make()
    by_block = make(wrap=jax.checkpoint)
    plain_peak = xla_peak(*network)
    block_peak = xla_peak(*by_block)
    block_flops = recomputed_flops(by_block[0], *network) / 1e9
    rows = []
    for budget in (*(int(share * plain_peak) for share in shares), block_peak):
        row = {"model": name, "plain MB": plain_peak / 1e6, "budget / plain": budget / plain_peak}
        row |= fit(network, budget, plain_peak)
        if "extra GFLOP" in row:
            row["of a checkpoint per block"] = row["extra GFLOP"] / block_flops
        rows.append(row)
    return rows


def planning(layers: int) -> dict:
    params = tape.shapes(layers)
    fixed = 2 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    start = time.perf_counter()
    fitted = ja.fit_memory(tape.llama, params, jax.ShapeDtypeStruct((tape.TOKENS,), jnp.int32), max_bytes=fixed + 60e9)
    seconds = time.perf_counter() - start
    report = fitted.report
    return {
        "model": f"Llama 70B, {layers} layers",
        "plain MB": report.plain_bytes / 1e6,
        "budget / plain": report.max_bytes / report.plain_bytes,
        "peak / plain": report.peak_bytes / report.plain_bytes,
        "extra GFLOP": report.recomputed_flops / 1e9,
        "seconds": seconds,
    }


def main() -> None:
    args = harness.parser(__doc__, timed=False).parse_args()
    jax.config.update("jax_disable_most_optimizations", True)  # LLVM's passes change no buffer, and nothing is run
    rows = budgets("unrolled, 256 tokens", functools.partial(networks.transformer, tokens=256))
    rows += budgets("scanned, 256 tokens", functools.partial(networks.transformer, scanned=True, tokens=256))
    rows += budgets("scanned, 128 tokens", functools.partial(networks.transformer, scanned=True), shares=())
    rows += budgets("ResNet-14", networks.resnet)
    rows += map(planning, (20, 40, 80))
    harness.report("fit_memory", rows, args.json)


if __name__ == "__main__":
    main()
