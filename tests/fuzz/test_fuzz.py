"""Seeded fuzzing. FUZZ_SEED sets each target's first seed, and FUZZ_CASES how many follow it."""

import contextlib
import os
import random
import sys

import pytest

from tests.fuzz.harness import Child

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")]

CASES = {
    "loaders:saved_params": 300,
    "loaders:checkpoint_folder": 200,
    "loaders:packed_folder": 150,
    "loaders:gguf_file": 300,
    "native:native_call": 600,
}


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    with contextlib.closing(Child(tmp_path_factory.mktemp("fuzz"))) as child:
        yield child


@pytest.mark.parametrize("target", CASES)
def test_damaged_input_works_or_is_refused(child, target):
    first = int(os.environ.get("FUZZ_SEED", 0))
    count = int(os.environ.get("FUZZ_CASES", CASES[target]))
    counts, findings = child.campaign(f"tests.fuzz.{target}", range(first, first + count))
    assert not findings, "\n\n".join(findings)
    # Or the cases do not get past the first check, or do no damage.
    assert min(counts["accepted"], counts["refused"]) >= count // 50, counts


@pytest.mark.parametrize(
    ("fault", "report"),
    [("hangs", "it hangs"), ("allocates", "MemoryError"), ("trips", "KeyError"), ("lets_a_library_speak", "seven")],
)
def test_the_harness_notices(tmp_path, fault, report):
    with contextlib.closing(Child(tmp_path, seconds=1)) as child:
        counts, (finding,) = child.campaign(f"tests.fuzz.faults:{fault}", [7])
    assert not counts and "FUZZ_SEED=7 " in finding and report in finding


def test_the_harness_names_the_seeds_that_crash_and_goes_on(tmp_path):
    crashing = [seed for seed in range(6) if random.Random(seed).random() < 0.5]
    with contextlib.closing(Child(tmp_path)) as child:
        counts, findings = child.campaign("tests.fuzz.faults:crashes_on_some_seeds", range(6))
    assert counts == {"accepted": 6 - len(crashing)} and crashing
    for seed, finding in zip(crashing, findings, strict=True):
        assert f"FUZZ_SEED={seed} " in finding and "Segmentation fault" in finding
