"""A small Qwen2 as the `gguf` package writes it, whole or in parts."""

import gguf

from benchmarks import gguf_files
from tests import families


def write(path, tensors_per_part=0, empty_first_part=False, more=lambda writer: None):
    """Returns the files that were written, in order. Parts have their number before the suffix of `path`."""

    def split(writer):
        writer.split_max_tensors = tensors_per_part
        writer.use_temp_file = False  # With one, the writer puts all data in the first part.
        if empty_first_part:
            writer.tensors.append({})
        more(writer)

    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = families.tensors("qwen2").items()
    gguf_files.write(path, families.SETTINGS["qwen2"], tensors, lambda _: gguf.GGMLQuantizationType.Q8_0, split)
    return sorted(path.parent.glob(f"{path.stem}-0*.gguf")) if tensors_per_part else [path]
