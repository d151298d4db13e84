"""Finding a Hugging Face checkpoint, and reading its tensors one at a time."""

import importlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors

# Weights in subfolders and other files, such as ONNX exports, are copies that we do not need.
_DOWNLOADS = ["model*.safetensors", "*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"text models need {error.name}; in a clone of jaxaccel, run: pip install '.[text]'"
        ) from error


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder of a checkpoint, downloaded first if `model` is a name on the Hub."""
    path = Path(model).expanduser()
    if path.is_file():
        raise ValueError(f"{model} is a file; give the folder that holds config.json and the .safetensors files")
    if not path.is_dir():
        hub = require("huggingface_hub")
        try:
            path = Path(hub.snapshot_download(os.fspath(model), allow_patterns=_DOWNLOADS, ignore_patterns="*/*"))
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"unknown model {str(model)!r}: it is no folder, and the Hub gave: {reason}") from error
    if not (path / "config.json").is_file():
        raise ValueError(f"{model} has no config.json")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Tensors:
    """The tensors of a folder's `model.safetensors`, or of the shards that its index names."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        self._folder = folder
        self._files: dict[str, tuple[Path, str]] = {}
        for name in names:
            with self._open(folder / name) as file:
                self._files |= {key: (folder / name, key) for key in file.keys()}  # noqa: SIM118 (it is no dict)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def rename(self, old: str, new: str) -> None:
        self._files[new] = self._files.pop(old)

    def check_names(self, needed: Iterable[str], is_spare: Callable[[str], bool]) -> None:
        """Raises if a tensor is missing, or if one that is not spare would be left out of the model."""
        left = set(self._files)
        for name in needed:
            if name not in left:
                raise ValueError(f"{self._folder} lacks the tensor {name}")
            left.remove(name)
        if unused := sorted(name for name in left if not is_spare(name)):
            raise ValueError(
                f"config.json has no place for {len(unused)} tensors of the checkpoint, such as {unused[0]}"
            )

    def read(self, name: str) -> np.ndarray:
        # Opened anew for each tensor, since the pages of a mapped file count as our memory until it is closed.
        path, name = self._files[name]
        with self._open(path) as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in ("F32", "F16", "BF16"):
                raise ValueError(f"the tensor {name} is {dtype}; only F32, F16 and BF16 can be loaded")
            return np.asarray(file.get_tensor(name))

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise ValueError(f"{path} cannot be read as safetensors: {error}") from error
