"""Timing candidates in turn, the machine's read bandwidth, and the report that every benchmark prints."""

import argparse
import concurrent.futures
import functools
import itertools
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

from jaxaccel.kernels.cpu import library

Key = TypeVar("Key")
_PROMPTS = itertools.count()


def parser(description: str | None, timed: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--json", type=Path, help="write the JSON here instead of after the table")
    if timed:
        result.add_argument("--rounds", type=int, default=15, help="timed rounds for each candidate")
    return result


def time_in_turn(candidates: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, float]:
    """Median seconds for each candidate. They take turns, so that a slow spell of the machine hits them alike."""

    def timed(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    return medians_in_turn({name: functools.partial(timed, run) for name, run in candidates.items()}, rounds)


def medians_in_turn(candidates: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """For candidates that time themselves."""
    results = [{name: run() for name, run in candidates.items()} for _ in range(rounds + 1)][1:]  # the first compiles
    return {name: statistics.median(result[name] for result in results) for name in candidates}


def unseen(ids: Sequence[int]) -> list[int]:
    """Returns a prompt with another first token than the last one had, so that no cache of that one serves it."""
    return [1000 + next(_PROMPTS) % 1000, *ids[1:]]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_reader() -> Callable[[], float]:
    """Returns a candidate that reads 1 GiB of memory on all cores together, and gives its seconds per byte."""
    data = np.ones(1 << 28, np.uint32)
    parts = np.array_split(data, cores())
    pool = concurrent.futures.ThreadPoolExecutor(len(parts))
    return lambda: time_in_turn({"read": lambda: list(pool.map(np.max, parts))}, 3)["read"] / data.nbytes


def read_bandwidth() -> float:
    """Returns the bytes per second that all cores together read."""
    return 1 / medians_in_turn({"read": memory_reader()}, 3)["read"]


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": cores(),
        "kernels": library.active_isa(),
        "jax": jax.__version__,
        "read GB/s": round(read_bandwidth() / 1e9, 1),
    }


def report(title: str, rows: Sequence[Mapping[str, Any]], json_path: Path | None, about: Any = None) -> None:
    about = about or machine()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=title, caption=", ".join(f"{key}: {value}" for key, value in about.items()))
    for row in rows:
        values = (row.get(column, "") for column in columns)
        table.add_row(*(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values))
    Console(width=140, markup=False).print(table)
    document = json.dumps({"benchmark": title, "machine": about, "rows": rows})
    if json_path:
        json_path.write_text(document + "\n")
    else:
        print(document)
