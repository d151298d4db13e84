"""The folder that `jaxaccel quantize` writes. `docs/saving.md` describes it."""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jaxaccel.checkpoints.folder import read_json, read_tokenizer
from jaxaccel.checkpoints.source import Checkpoint, check_pieces, paths_of
from jaxaccel.formats.draft import draft_of
from jaxaccel.formats.file import load_params, save_params
from jaxaccel.formats.trees import is_array
from jaxaccel.models.config import DecoderConfig, EncoderConfig
from jaxaccel.models.layers import ACTIVATIONS

INDEX, VERSION = "jaxaccel.json", 1
_CONFIGS = {"decoder": DecoderConfig, "encoder": EncoderConfig}


def _file_of(path: str) -> str:
    """A file for each layer, so that neither writing nor reading holds more than one."""
    place, number, *_ = path.split("/")
    return f"model-{number if place == 'layers' else place}.safetensors"


def write(target: Path, source: Checkpoint, values: Iterable[tuple[str, Any]]) -> None:
    """From each parameter's path and value, with a layer's together. The folder appears whole or not at all."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{target} exists already; name a new folder or an empty one")
    with draft_of(target) as draft:
        draft.mkdir(parents=True)
        if (tokenizer := source.tokenizer()) is not None:
            tokenizer.save_pretrained(draft)
        for name, some in itertools.groupby(values, lambda item: _file_of(item[0])):
            save_params(draft / name, {path: list(x) if isinstance(x, tuple) else [x] for path, x in some})
        kind = next(name for name, config in _CONFIGS.items() if isinstance(source.config, config))
        index = {"version": VERSION, kind: dataclasses.asdict(source.config), "end_tokens": sorted(source.end_tokens)}
        (draft / INDEX).write_text(json.dumps(index, indent=1))


class PackedFolder(Checkpoint):
    settled = True

    def __init__(self, folder: Path) -> None:
        self._folder, index = folder, read_json(folder / INDEX)
        self._open: tuple[str, Any] = "", {}
        if index.get("version") != VERSION:
            raise ValueError(f"{folder} has format version {index.get('version')}, and this jaxaccel reads {VERSION}")
        try:
            (kind,) = index.keys() & _CONFIGS
            fields: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in index[kind].items()}
            self.config, self.end_tokens = _CONFIGS[kind](**fields), frozenset(index["end_tokens"])
            ACTIVATIONS[self.config.activation]
            missing = next(
                (name for name in map(_file_of, paths_of(self.config)) if not (folder / name).exists()), None
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{folder / INDEX} is damaged: {type(error).__name__}: {error}") from error
        if missing or (folder / _file_of(f"layers/{self.config.layers}")).exists():
            raise ValueError(f"{folder} lacks {missing}" if missing else f"{folder} has more layers than {INDEX} names")

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        if self._open[0] != (name := _file_of(path)):
            with jax.default_device(jax.devices("cpu")[0]):
                self._open = name, load_params(self._folder / name)
        pieces = self._open[1].pop(path, None) if isinstance(self._open[1], dict) else None
        if not isinstance(pieces, list) or not all(map(is_array, pieces)):
            raise ValueError(f"{self._folder / name} lacks {path}")
        check_pieces(shape, {f"{path}/{number}": piece.shape for number, piece in enumerate(pieces)})
        return pieces

    def tokenizer(self) -> Any:
        return read_tokenizer(self._folder)
