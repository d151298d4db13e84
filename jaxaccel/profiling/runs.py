"""Compiling a labelled jaxpr, and running it with and without the profiler."""

import hashlib
import pathlib
import statistics
import tempfile
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaccel.profiling import events, timeline
from jaxaccel.profiling.hlo import HloProgram
from jaxaccel.tape.labels import Labels
from jaxaccel.tracing import jaxprs

_SECONDS_OF_RUNS = 1.0
_MIN_RUNS = 3
_MAX_RUNS = 20


class Measurement(NamedTuple):
    """The seconds of a typical call. Wall times are means over the faster half of the runs.

    Attributes:
      instructions: the seconds of each instruction, by name. They add up to the time during which any ran.
      wall: the wall time under the profiler.
      unprofiled: the wall time without it.
      runs: how many calls were timed each way.
    """

    instructions: dict[str, float]
    wall: float
    unprofiled: float
    runs: int


class Runner:
    """Compiles a labelled jaxpr and calls it, leaving its arguments as they are.

    Args:
      labels: the labels of a single jaxpr.
      inputs: the jaxpr's arguments.
      donated: the indices of the inputs that the program may overwrite. Each run gets copies of them.

    Attributes:
      program: the compiled program.
      devices: the devices that it runs on.
    """

    def __init__(self, labels: Labels, inputs: Sequence[Any], donated: Collection[int]) -> None:
        (jaxpr,) = labels.jaxprs
        # Arrays in a closure become arguments, or XLA would do the work on them while it compiles.
        closure = [x for x in jaxpr.consts if isinstance(x, jax.Array)]
        count = len(inputs)
        inputs = [*inputs, *closure]

        def run(*inputs: Any) -> list[Any]:
            replaced = dict(zip(map(id, closure), inputs[count:], strict=True))
            return jaxprs.walk(jaxpr, inputs[:count], jaxprs.in_context(jaxprs.bind), lambda x: replaced.get(id(x), x))

        # The persistent cache ignores labels, and would return a program with those of other equations.
        primitives = " ".join(eqn.primitive.name for eqn in labels.equations)
        run.__name__ = f"profiled_{hashlib.sha256(primitives.encode()).hexdigest()[:16]}"
        # The profiler cannot tell the instructions in a CUDA graph apart.
        options = {"xla_gpu_enable_command_buffer": ""} if jax.default_backend() == "gpu" else None
        jitted = jax.jit(run, donate_argnums=tuple(donated), keep_unused=True, compiler_options=options)
        self._compiled = jitted.lower(*inputs).compile()
        text = self._compiled.as_text()
        if not text:
            raise ValueError("this platform does not show its compiled programs")
        self.program = HloProgram(text)
        shardings = self._compiled.input_shardings[0]
        self.devices = {device for sharding in shardings for device in sharding.device_set}
        self._inputs = [_placed(x, sharding) for x, sharding in zip(inputs, shardings, strict=True)]
        self._donated = donated

    def measure(self, runs: int | None) -> Measurement:
        """Times `runs` calls without the profiler and as many with it. None takes as many as fit in a second."""
        self._time_one_call()
        if runs is None:
            runs = min(max(int(_SECONDS_OF_RUNS / self._time_one_call()), _MIN_RUNS), _MAX_RUNS)
        unprofiled = sorted(self._time_one_call() for _ in range(runs))[: (runs + 1) // 2]
        calls = self._record(runs)
        if not calls:
            raise RuntimeError("JAX's profiler recorded nothing on this platform")
        wall, instructions = timeline.typical_call(calls, self.program)
        return Measurement(instructions, wall, statistics.fmean(unprofiled), runs)

    def _record(self, runs: int) -> list[events.Call]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        options.host_tracer_level = 1
        options.enable_hlo_proto = False
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for _ in range(runs):
                    self._time_one_call()
            files = [jax.profiler.ProfileData.from_file(str(x)) for x in pathlib.Path(folder).rglob("*.xplane.pb")]
        return [call for data in files for call in events.read_calls(data, self.program)]

    def _time_one_call(self) -> float:
        inputs = [jnp.copy(x) if number in self._donated else x for number, x in enumerate(self._inputs)]
        jax.block_until_ready(inputs)
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(events.CALL):
            results = jax.block_until_ready(self._compiled(*inputs))
        seconds = time.perf_counter() - start
        del results  # only now, since freeing them takes time too
        return seconds


def _placed(x: Any, sharding: Any) -> Any:
    """Returns an argument where the program wants it, so that no run has to move it."""
    is_there = isinstance(x, jax.Array) and x.sharding.device_set == sharding.device_set
    return x if is_there else jax.device_put(x, sharding)
