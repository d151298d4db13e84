import shutil
import struct

import gguf
import numpy as np
import pytest

from jaxaccel.checkpoints import gguf_file
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.gguf_file import GGUFFile
from jaxaccel.checkpoints.loading import open_checkpoint
from tests import gguf_parts, raw_gguf


@pytest.fixture
def parts(tmp_path):
    files = gguf_parts.write(tmp_path / "split" / "m.gguf", 10)
    assert len(files) == 3
    return files


@pytest.mark.parametrize("empty_first_part", [False, True])
def test_any_part_opens_the_whole_model(tmp_path, empty_first_part):
    (whole,) = gguf_parts.write(tmp_path / "whole.gguf")
    expected = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(whole).tensors}
    files = gguf_parts.write(tmp_path / "m.gguf", 10, empty_first_part)
    assert len(files) == 3 + empty_first_part
    for part in files:
        file = GGUFFile(part)
        assert {name: file.rows(name).tobytes() for name in file.tensors} == expected
        assert open_checkpoint(part).config == GGUF(whole).config


def test_parts_may_link_to_files_of_other_names(tmp_path, parts):
    expected = GGUFFile(parts[0]).rows("output_norm.weight")
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    np.testing.assert_array_equal(GGUFFile(parts[1]).rows("output_norm.weight"), expected)


def test_a_folder_of_parts_names_the_first(parts):
    with pytest.raises(ValueError, match=r"such as .*m-00001-of-00003\.gguf"):
        open_checkpoint(parts[0].parent)


@pytest.mark.parametrize("index", [0, 2])
def test_a_missing_part_is_named(parts, index):
    parts[index].unlink()
    with pytest.raises(FileNotFoundError, match=f"{parts[index].name}, which is part {index + 1} of 3"):
        GGUFFile(parts[1])


def test_a_part_that_is_cut_short_is_named(parts):
    parts[2].write_bytes(parts[2].read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{parts[2].name} cannot be read: it is cut short"):
        GGUFFile(parts[0])


def test_a_copy_of_another_part_is_named(parts):
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ValueError, match=f"{parts[2].name} should be part 3 of 3, and holds part 2 of 3"):
        GGUFFile(parts[0])


def test_a_renamed_part_says_what_name_it_needs(parts):
    with pytest.raises(ValueError, match=r"m\.gguf is one of 3 parts .* must end like -00001-of-00003\.gguf"):
        GGUFFile(parts[0].rename(parts[0].with_name("m.gguf")))


def one_more_tensor(writer):
    writer.add_tensor("rope_freqs.weight", np.ones(8, np.float32))


@pytest.mark.parametrize(
    ("tensors_per_part", "more", "message"),
    [
        (0, lambda writer: None, "00002-of-00003.gguf is no part of a split model"),
        (5, lambda writer: None, "00002-of-00003.gguf should be part 2 of 3, and holds part 2 of 6"),
        (10, one_more_tensor, r"00002-of-00003.gguf is part of a model of \d+ tensors, and m-00001"),
        (9, lambda writer: None, "00002-of-00003.gguf holds blk.*, and so does m-00001-of-00003.gguf"),
    ],
)
def test_a_foreign_part_is_named(tmp_path, parts, tensors_per_part, more, message):
    others = gguf_parts.write(tmp_path / "other.gguf", tensors_per_part, more=more)
    shutil.copy(others[1] if tensors_per_part else others[0], parts[1])
    with pytest.raises(ValueError, match=message):
        GGUFFile(parts[0])


def test_parts_that_hold_too_few_tensors_are_listed(tmp_path):
    files = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, file in enumerate(files):
        settings = {"split.no": index, "split.count": 2, "split.tensors.count": 3}
        raw_gguf.write(file, settings.items(), [[f"tensor{index}", [8], 0]])
    with pytest.raises(ValueError, match=r"model of 3 tensors, and its parts hold 1 in m-00001.*, 1 in m-00002"):
        GGUFFile(files[1])


def test_a_list_of_strings_stays_within_the_file_and_the_limit(tmp_path, monkeypatch):
    file = tmp_path / "m.gguf"
    words = ["", "caf\xe9", "last word"]
    length = raw_gguf.write(file, [("words", words)], [])
    data = file.read_bytes()[:length]
    assert GGUFFile(file).metadata == {"words": words}
    for damaged in (data[:-1], data[:-12], data.replace(struct.pack("<Q", 9), struct.pack("<Q", 1 << 63))):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut short or damaged"):
            GGUFFile(file)
    file.write_bytes(data)
    monkeypatch.setattr(gguf_file, "MAX_HEADER_BYTES", length - 1)
    with pytest.raises(ValueError, match="longer than the limit"):
        GGUFFile(file)
