"""Reading the profiler's record: when each call ran, and each instruction in it."""

import bisect
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxaccel.profiling.hlo import HloProgram

CALL = "jaxaccel.profile"
"""The name of the annotation around each call."""

_HOST = "/host:CPU"
_TPU_LINE = "XLA Ops"


class Span(NamedTuple):
    """One run of an instruction, or of a kernel that belongs to none. Times are in nanoseconds."""

    name: str
    start: float
    end: float


class Call(NamedTuple):
    """One call of the program, with the spans in it. Times are in nanoseconds."""

    start: float
    end: float
    spans: list[Span]


def read_calls(data: Any, program: HloProgram) -> list[Call]:
    """Returns the annotated calls in a `jax.profiler.ProfileData`, each with the spans that begin during it."""
    with warnings.catch_warnings():
        # jaxlib's own iterator types give this one.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        host = [event for plane in data.planes if plane.name == _HOST for x in plane.lines for event in x.events]
        devices = [plane for plane in data.planes if plane.name.startswith("/device:")]
        spans = [span for plane in devices for span in _device_spans(plane, program)] or _host_spans(host, program)
    calls = sorted(Call(x.start_ns, x.start_ns + x.duration_ns, []) for x in host if x.name == CALL)
    starts = [call.start for call in calls]
    for span in spans:
        number = bisect.bisect_right(starts, span.start) - 1
        if number >= 0 and span.start < calls[number].end:
            calls[number].spans.append(span._replace(end=min(span.end, calls[number].end)))
    return calls


def _host_spans(events: list[Any], program: HloProgram) -> list[Span]:
    """Returns the spans of a program that ran on the CPU.

    An instruction that hands its work to the thread pool returns at once. A second event then marks its end.
    """
    ends = {}
    for event in events:
        if event.name.startswith("end: "):
            ends[event.name.removeprefix("end: "), dict(event.stats).get("_c")] = event.start_ns
    spans = []
    for event in events:
        if event.name in program.instructions and (stats := dict(event.stats)).get("hlo_module") == program.name:
            returned_at = event.start_ns + event.duration_ns
            end = ends.get((event.name, stats["_p"]), returned_at) if "_p" in stats else returned_at
            spans.append(Span(event.name, event.start_ns, max(returned_at, end)))
    return spans


def _device_spans(plane: Any, program: HloProgram) -> Iterator[Span]:
    """Yields the spans of one accelerator.

    A GPU has a line of kernels for each stream. A TPU has one line, and names each event by its HLO text.
    """
    lines = list(plane.lines)
    streams = [line for line in lines if line.name.startswith("Stream")]
    for line in streams or [line for line in lines if line.name == _TPU_LINE]:
        for event in line.events:
            stats = dict(event.stats)
            if stats.get("hlo_module", program.name) == program.name:
                name = stats.get("hlo_op") or re.sub(r"^%| = .*", "", event.name)
                yield Span(name, event.start_ns, event.start_ns + event.duration_ns)
