import pytest

from jaxaccel.command import model_cache
from tests.command.models import write_generator

pytestmark = pytest.mark.slow


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder that the Hub gives for any name."""
    folder = tmp_path / "snapshot"
    folder.mkdir()
    monkeypatch.setenv("JAXACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(model_cache, "locate", lambda name: folder)
    return write_generator(folder)


def contents(folder):
    """A safetensors header lists its metadata in any order."""
    return {file.name: sorted(file.read_bytes()) for file in folder.iterdir() if file.name != "checksums.json"}


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: flip_a_bit(entry / "model-0.safetensors"),
        lambda entry: (entry / "jaxaccel.json").write_text(""),
        lambda entry: (entry / "tokenizer_config.json").unlink(),
        lambda entry: (entry / "checksums.json").write_text("{"),
    ],
)
def test_a_kept_model_is_packed_again_only_when_it_is_damaged(snapshot, damage):
    entry, weights = model_cache.packed_once("somebody/model", "int8")
    whole = contents(entry)
    written = entry.stat()
    assert model_cache.packed_once("somebody/model", "int8") == (entry, weights) and weights == "auto"
    assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    damage(entry)
    assert model_cache.packed_once("somebody/model", "int8") == (entry, weights)
    assert contents(entry) == whole and list(entry.parent.iterdir()) == [entry]


def test_without_a_cache_the_model_is_loaded_from_its_source(snapshot, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not be kept.*set JAXACCEL_CACHE_DIR"):
        assert model_cache.packed_once("somebody/model", "int8") == (snapshot, "int8")
