"""Finding a checkpoint, and reading a folder's files."""

import difflib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxaccel.checkpoints.hub import GGUF_HINT, download_folder, download_gguf, no_safetensors
from jaxaccel.checkpoints.source import require
from jaxaccel.display.terminal import printable

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
MAX_JSON_BYTES = 1 << 26


def locate(model: str | os.PathLike[str]) -> Path:
    """Returns the file or folder of a checkpoint, downloaded first if `model` is a name on the Hub."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if path.exists():
        return path.absolute()
    is_local = path.is_absolute() or name.startswith(".")
    if ":" in name and not is_local:
        return download_gguf(name)
    if path.suffix.lower() == ".gguf":
        hint = _nearest(path) if path.parent.is_dir() else f"; {GGUF_HINT}"
        raise FileNotFoundError(f"there is no file {name}{hint}")
    if is_local:
        raise ValueError(f"unknown model {name!r}: there is no such file or folder{_nearest(path)}")
    folder = download_folder(name)
    if not has_safetensors(folder):
        raise no_safetensors(name)
    return folder


def _nearest(path: Path) -> str:
    names = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
    return f"; the nearest name is {printable(names[0])}" if names else ""


def has_safetensors(folder: Path) -> bool:
    """Returns whether the folder holds a model's safetensors, or an index of them."""
    return any(folder.glob("model*.safetensors*"))


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, and raises `ValueError` for anything else."""
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_tokenizer(folder: Path) -> Any:
    """Returns the folder's tokenizer from transformers, or None if it has none."""
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")):
        return None
    automatic = require("transformers").AutoTokenizer
    try:
        return automatic.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain exceptions.
        raise ValueError(f"the tokenizer of {folder} cannot be read: {printable(str(error))}") from error


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _shards(folder: Path, named: object) -> dict[str, str]:
    """Returns the file of each tensor, or one file under any key. As in transformers, one file wins over an index."""
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} has an adapter_config.json, and adapters are not applied; merge it into the model")
    if named is None:
        named = next((name for name in _WEIGHTS if (folder / name).is_file()), None)
    if named is None:
        raise ValueError(f"{folder} has no model.safetensors; weights in .bin, .h5 or .msgpack files are not read")
    if not (isinstance(named, str) and _stays_inside(named) and (folder / named).is_file()):
        raise ValueError(f"transformers_weights must name a file in {folder}, not {named!r:.80}")
    if not named.endswith(".index.json"):
        return {"": named}
    shards = read_json(folder / named).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_stays_inside, shards.values())):
        raise ValueError(f"{folder / named} must have a weight_map from tensors to files in its own folder")
    return shards


class Tensors(Collection[str]):
    """A folder's tensors, without `prefix`. `named` is the file or index to read, if the configuration names one."""

    def __init__(self, folder: Path, prefix: str, named: object = None) -> None:
        shards = _shards(folder, named)
        self._folder = folder
        self._files: dict[str, tuple[Path, str]] = {}
        for shard in sorted(set(shards.values())):
            with self._open(folder / shard) as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    name = next((key.replace(*names) for names in _OLD_NAMES.items() if key.endswith(names[0])), key)
                    name = name.removeprefix(prefix)
                    if name not in self._files or shards.get(key) == shard:  # The index decides between two copies.
                        self._files[name] = folder / shard, key

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def rename(self, old: str, new: str) -> None:
        """Makes a tensor go by another name. The file does not change."""
        self._files[new] = self._files.pop(old)

    def read(self, name: str, also: str = "") -> np.ndarray:
        """Returns a tensor, which must hold floats or the safetensors dtype `also`."""
        if name not in self._files:
            raise ValueError(f"{self._folder} lacks the tensor {name}")
        # Opened anew for each tensor, since the pages of a mapped file count as our memory until it is closed.
        path, name = self._files[name]
        with self._open(path) as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in ("F32", "F16", "BF16", also):
                raise ValueError(f"the tensor {name} is {dtype}; only F32, F16 and BF16 can be loaded")
            return np.asarray(file.get_tensor(name))

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise ValueError(printable(f"{path} cannot be read as safetensors: {error}")) from error
