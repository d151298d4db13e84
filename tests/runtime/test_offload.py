import os
import stat
import tempfile

import jax
import numpy as np
import pytest

from jaxaccel.runtime.offload import OffloadStore


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXACCEL_CACHE_DIR", str(tmp_path))
    return tmp_path / "layers"


def test_layers_on_disk_are_in_a_private_folder(folder):
    OffloadStore(on_disk=True, device=jax.devices()[0])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's device that is always full")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("size", [4, 1 << 20], ids=["buffered", "direct"])
def test_a_full_disk_is_named_at_once_and_only_once(folder, monkeypatch, size):
    with open("/dev/full", "r+b") as full, monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda dir: full)
        offload = OffloadStore(on_disk=True, device=jax.devices()[0])
        with pytest.raises(OSError, match=f"{folder}: No space left on device; set JAXACCEL_CACHE_DIR"):
            offload.store(np.ones(size, np.float32))
        del offload
        assert full.closed
