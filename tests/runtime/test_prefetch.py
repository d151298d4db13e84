import itertools
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jaxaccel as ja


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "jaxaccel-prefetch"]


def test_batches_arrive_in_order_on_the_device_though_the_source_reuses_its_array():
    def batches():
        x = np.zeros(1 << 16, np.float32)
        for number in range(9):
            x[:] = number
            yield {"x": x, "name": f"batch {number}", "words": np.array(["a"])}

    got = list(ja.prefetch(batches(), "cpu:1", depth=3))
    assert [(float(batch["x"].mean()), batch["name"]) for batch in got] == [(n, f"batch {n}") for n in range(9)]
    assert got[0]["x"].devices() == {jax.devices()[1]} and not threads()


def test_it_reads_ahead_by_its_depth_and_stopping_leaves_no_thread():
    source = itertools.count()
    batches = ja.prefetch(source, depth=3)
    assert next(batches) == 0
    for thread in threads():
        thread.join(10)
    assert not threads() and next(source) == 4
    assert next(batches) == 1
    batches.close()
    assert not threads()


def test_an_error_reaches_the_caller_in_its_turn_and_nothing_is_read_after_it():
    source = iter([4, 2, 0, 1])
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(ja.prefetch(map(lambda n: 4 // n, source), depth=4))
    assert got == [1, 2] and list(source) == [1] and not threads()


def test_mistakes_are_named_at_once():
    with pytest.raises(ValueError, match="depth must be"):
        ja.prefetch([], depth=0)
    with pytest.raises(ValueError, match="no device 'tpu:9'"):
        ja.prefetch([], "tpu:9")


def test_the_callers_64_bit_mode_holds():
    with jax.enable_x64(True):
        assert next(ja.prefetch([np.array(2**40 + 1)])).item() == 2**40 + 1


def test_a_process_that_fails_in_the_middle_exits():
    code = "import time, jaxaccel as ja\ndef f():\n it = ja.prefetch(map(time.sleep, [0, 999])); next(it); 1 / 0\nf()"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stderr
    assert stderr.splitlines()[-1].startswith("ZeroDivisionError")
