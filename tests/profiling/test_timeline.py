"""From the profiler's events to seconds, on records that are written by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxaccel.profiling import events, timeline
from jaxaccel.profiling.events import Call, Span
from jaxaccel.profiling.hlo import HloProgram

PROGRAM = HloProgram("""HloModule jit_f, is_scheduled=true

%body (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  ROOT %b = f32[4]{0} tanh(%x)
}

ENTRY %main (y: f32[4]) -> f32[4] {
  %y = f32[4]{0} parameter(0)
  %a = f32[4]{0} sine(%y)
  %c = f32[4]{0} cosine(%y)
  %loop = f32[4]{0} while(%a), condition=%body, body=%body
  ROOT %sum = f32[4]{0} all-reduce(%loop), replica_groups={}
}
""")


def nanoseconds(seconds):
    return pytest.approx({name: time * 1e9 for name, time in seconds.items()})


def event(name, start, end, **stats):
    return SimpleNamespace(name=name, start_ns=start, duration_ns=end - start, stats=list(stats.items()))


def plane(name, lines):
    return SimpleNamespace(name=name, lines=[SimpleNamespace(name=x, events=found) for x, found in lines.items()])


def test_overlapping_instructions_share_each_nanosecond():
    random = np.random.default_rng(0)
    spans = [Span("abc"[i % 3], *sorted(random.integers(0, 300, 2))) for i in range(9)]
    expected = dict.fromkeys("abc", 0.0)
    for now in range(300):
        running = [span.name for span in spans if span.start <= now < span.end]
        for name in running:
            expected[name] += 1 / len(running)
    assert nanoseconds(timeline.wall_seconds(spans, PROGRAM)) == expected


def test_a_loop_and_a_collective_get_only_the_time_in_which_nothing_is_computed():
    spans = [Span("loop", 0, 100), Span("b", 10, 40), Span("b", 50, 90), Span("sum", 110, 200), Span("a", 105, 170)]
    assert nanoseconds(timeline.wall_seconds(spans, PROGRAM)) == {"loop": 30, "b": 70, "a": 65, "sum": 30}


def test_an_instruction_is_not_blamed_for_a_pause_in_one_call():
    def call(a, b, c):
        return Call(0, a + b + c + 7, [Span("a", 0, a), Span("b", a, a + b), Span("c", a + b, a + b + c)])

    wall, seconds = timeline.typical_call([call(80, 20, 40), call(10, 90, 40), call(10, 20, 900)], PROGRAM)
    assert wall == pytest.approx(147e-9)
    assert nanoseconds(seconds) == {"a": 20, "b": 40, "c": 80}


def test_a_cpu_instruction_lasts_until_its_end_is_marked_on_any_thread():
    ours = {"hlo_module": "jit_f"}
    lines = {
        "python": [event(events.CALL, 100, 200), event(events.CALL, 300, 400)],
        "first": [event("a", 110, 112, _p=1, **ours), event("a", 120, 130, _p=2, hlo_module="jit_other")],
        "second": [
            event("end: a", 150, 151, _c=1),
            event("c", 210, 220, _p=3, **ours),
            event("Rendezvous", 310, 390),
            event("a", 310, 330, _p=4, **ours),
        ],
    }
    calls = events.read_calls(SimpleNamespace(planes=[plane("/host:CPU", lines)]), PROGRAM)
    assert calls == [Call(100, 200, [Span("a", 110, 150)]), Call(300, 400, [Span("a", 310, 330)])]


@pytest.mark.parametrize(
    "device",
    [
        plane(
            "/device:GPU:0",
            {
                "Stream #13(Compute)": [event("kernel", 10, 20, hlo_op="a", hlo_module="jit_f"), event("set", 30, 40)],
                "XLA Ops": [event("a", 10, 20)],
            },
        ),
        plane(
            "/device:TPU:0",
            {
                "XLA Modules": [event("jit_f(1)", 5, 50)],
                "XLA Ops": [event("%a = f32[4]{0} sine(%y)", 10, 20), event("set", 30, 40)],
            },
        ),
    ],
)
def test_an_accelerator_counts_once_and_the_host_that_launches_its_kernels_not_at_all(device):
    host = plane("/host:CPU", {"python": [event(events.CALL, 0, 100), event("a", 1, 3, hlo_module="jit_f")]})
    (call,) = events.read_calls(SimpleNamespace(planes=[host, device]), PROGRAM)
    assert call.spans == [Span("a", 10, 20), Span("set", 30, 40)]
