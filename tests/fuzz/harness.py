"""Runs seeded cases in a child process, under a memory cap and a time limit.

A target is a function `(random, folder)` that makes one input and gives it to the product. It may return, or raise a
refusal: an error that jaxaccel raised on purpose. Anything else is a finding.
"""

import collections
import dis
import json
import os
import pkgutil
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]
# What one case may add to the address space, and its processor time. By the clock it has ten times as long.
MEMORY = 1 << 30
SECONDS = 20


class Refused(Exception):
    """For a target whose refusals do not come from jaxaccel's Python."""


class Child:
    """One process serves case after case, and is replaced when it dies."""

    def __init__(self, folder, seconds=SECONDS):
        self._folder, self._seconds, self._process = folder, seconds, None

    def campaign(self, target, seeds):
        """How many cases were accepted and refused, and a report for each finding."""
        counts = collections.Counter()
        findings = []
        for seed in seeds:
            outcome = self._run(target, seed)
            if outcome in ("accepted", "refused"):
                counts[outcome] += 1
            else:
                findings.append(f"{target} fails with FUZZ_SEED={seed} FUZZ_CASES=1: {outcome}")
        return counts, findings

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def _run(self, target, seed):
        log = self._folder / "stderr"
        if not self._process:
            code = f"from tests.fuzz.harness import serve; serve({str(self._folder)!r}, {self._seconds})"
            command = [sys.executable, "-X", "faulthandler", "-c", code]
            # An arena for each thread would take address space in proportion to the cores.
            own = {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": "1", "RAYON_NUM_THREADS": "1"}
            with log.open("w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                self._process = subprocess.Popen(command, cwd=ROOT, env=os.environ | own, text=True, **pipes)
        print(target, seed, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        status = self._process.wait()
        self.close()
        if -status in (signal.SIGPROF, signal.SIGALRM):
            return "it hangs"
        return f"it crashes with status {status}\n{log.read_text(errors='replace')[-3000:]}"


def _is_refusal(error):
    cause = error
    while cause:
        if isinstance(cause, MemoryError):
            return False
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, Refused):
        return True
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    ours = Path(code.co_filename).is_relative_to(ROOT / "jaxaccel")
    on_purpose = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    known = isinstance(error, ValueError | TypeError | OSError | FloatingPointError)
    return ours and on_purpose and known


def _limit(seconds):
    used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))
    # Neither signal has a handler, so they end native code too.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, 10 * seconds)


def serve(folder, seconds):
    """The child: a line with a target and a seed comes in, and a line with the outcome goes out."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tempfile.tempdir = folder
    for line in sys.stdin:
        name, seed = line.split()
        target = pkgutil.resolve_name(name)
        with tempfile.TemporaryDirectory() as own:
            _limit(seconds)
            try:
                target(random.Random(int(seed)), Path(own))
                outcome = "accepted"
            except BaseException as error:  # A panic in Rust is no Exception.
                lines = [line[:500] for line in traceback.format_exception(error, limit=-4)]
                outcome = "refused" if _is_refusal(error) else "".join(lines)
        for timer in (signal.ITIMER_PROF, signal.ITIMER_REAL):
            signal.setitimer(timer, 0)
        resource.setrlimit(resource.RLIMIT_AS, (resource.getrlimit(resource.RLIMIT_AS)[1],) * 2)
        print(json.dumps(outcome), file=answers, flush=True)
