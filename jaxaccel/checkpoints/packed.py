"""The folder that `jaxaccel quantize` writes. `docs/file-formats.md` describes it."""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.checkpoints.decoding import Decoding
from jaxaccel.checkpoints.folder import read_json, read_tokenizer
from jaxaccel.checkpoints.names import check_pieces, paths_of
from jaxaccel.checkpoints.source import Checkpoint, as_end_tokens
from jaxaccel.formats.array import Split, is_packed
from jaxaccel.formats.draft import draft_folder
from jaxaccel.formats.file import load_params, save_params
from jaxaccel.models.config import Config, DecoderConfig, EncoderConfig, Experts
from jaxaccel.models.pooling import SentenceEmbedding
from jaxaccel.models.rotary import Rotary

INDEX = "jaxaccel.json"
VERSION = 3
_CONFIGS = {"decoder": DecoderConfig, "encoder": EncoderConfig}
_NESTED = {"rotary": Rotary, "sliding_rotary": Rotary, "experts": Experts, "sentence_embedding": SentenceEmbedding}


def _file_of(path: str) -> str:
    """Returns the name of a parameter's file. Each layer has its own, so that only one is ever in memory."""
    place, number, *_ = path.split("/")
    return f"model-{number if place == 'layers' else place}.safetensors"


def write(target: Path, source: Checkpoint, values: Iterable[tuple[str, Any]]) -> None:
    """Writes a folder, whole or not at all, from each parameter's path and value. A layer's must come together."""
    if target.suffix.lower() == ".gguf":
        raise ValueError(f"a packed model is a folder and no GGUF file; give it a name other than {target.name}")
    with draft_folder(target, source=source.path) as draft:
        if (tokenizer := source.tokenizer()) is not None:
            try:
                tokenizer.save_pretrained(draft)
            except Exception as error:  # tokenizers raises a plain exception for a full disk.
                raise OSError(str(error)) from error
        for name, some in itertools.groupby(values, lambda item: _file_of(item[0])):
            save_params(draft / name, {path: list(x) if isinstance(x, tuple) else [x] for path, x in some})
        kind = next(name for name, config in _CONFIGS.items() if isinstance(source.config, config))
        index = {"version": VERSION, kind: dataclasses.asdict(source.config), "end_tokens": sorted(source.end_tokens)}
        index["decoding"] = dataclasses.asdict(source.decoding)
        (draft / INDEX).write_text(json.dumps(index, indent=1))


def _config(index: dict[str, Any]) -> Config:
    kinds = [kind for kind in _CONFIGS if isinstance(index.get(kind), dict)]
    if len(kinds) != 1:
        raise ValueError("it must describe one decoder or one encoder")
    fields = dict(index[kinds[0]])
    if "rotary_frequencies" in fields:  # as in versions 1 and 2
        fields["rotary"] = {"frequencies": fields.pop("rotary_frequencies")}
        fields["token_limit"] = fields.pop("window", None)  # Those versions do not say which layers slide.
    config: Config = _from_json(_CONFIGS[kinds[0]], fields)
    return config


def _from_json(kind: Any, fields: Any) -> Any:
    """Returns a dataclass, with tuples for JSON's lists."""

    def convert(name: str, value: Any) -> Any:
        if name in _NESTED and (value is not None or name == "rotary"):
            return _from_json(_NESTED[name], value)
        return tuple(value) if isinstance(value, list) else value

    if not isinstance(fields, dict):
        raise ValueError(f"the settings of {kind.__name__} must be an object, not {fields!r:.80}")
    return kind(**{name: convert(name, value) for name, value in fields.items()})


def _is_piece(value: Any) -> bool:
    """Returns whether it is floats, or a matrix or a stack of them that is packed as our layers multiply it."""
    if is_packed(value):
        return bool(value.split == (Split(value.shape, (1,)) if value.ndim == 2 else Split(value.shape, (2,), (0,))))
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


class PackedFolder(Checkpoint):
    """A folder that `jaxaccel quantize` wrote, in any version."""

    settled = True
    version: int

    def __init__(self, folder: Path) -> None:
        self.path = folder
        index = read_json(folder / INDEX)
        self._open: tuple[str, Any] = "", {}
        version = index.get("version")
        if type(version) is not int or not 1 <= version <= VERSION:
            raise ValueError(f"{folder} has format version {version!r:.80}, and this jaxaccel reads 1 to {VERSION}")
        self.version = version
        try:
            self.config = _config(index)
            self.end_tokens = as_end_tokens("end_tokens", index["end_tokens"])
            self.decoding = Decoding() if version == 1 else Decoding(**index["decoding"])
            self.decoding.check(self.config.vocabulary)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{folder / INDEX} is damaged: {reason}") from error
        for name in map(_file_of, paths_of(self.config)):
            if not (folder / name).exists():
                raise ValueError(f"{folder} lacks {name}")
        if (folder / _file_of(f"layers/{self.config.layers}")).exists():
            raise ValueError(f"{folder} has more layers than {INDEX} names")

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        """Returns the stored pieces. The file stays loaded until a parameter of another is asked for."""
        if self._open[0] != (name := _file_of(path)):
            self._open = "", {}  # so that two files are never in memory
            with jax.default_device(jax.devices("cpu")[0]):
                self._open = name, load_params(self.path / name)
        pieces = self._open[1].get(path) if isinstance(self._open[1], dict) else None
        if not isinstance(pieces, list):
            raise ValueError(f"{self.path / name} lacks {path}")
        if not all(map(_is_piece, pieces)) or (len(pieces) > 1 and not path.endswith(("qkv/kernel", "up/kernel"))):
            raise ValueError(f"{self.path / name} is damaged: {path} is not stored as the model uses it")
        check_pieces(shape, {f"{path}/{number}": piece.shape for number, piece in enumerate(pieces)})
        return pieces

    def _read_tokenizer(self) -> Any:
        return read_tokenizer(self.path)
