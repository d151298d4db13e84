"""The GGUF container. No size in it is believed until the file is seen to be that long."""

import dataclasses
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from jaxaccel.checkpoints.gguf_types import tensor_type
from jaxaccel.display.terminal import printable
from jaxaccel.formats.ggml import TensorType

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
MAX_ENTRIES = 1 << 16
MAX_ITEMS = 1 << 22
MAX_HEADER_BYTES = 1 << 26
_PART_NAME = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_SPLIT_KINDS = dict.fromkeys(("no", "count", "tensors.count"), int)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`shape` is in NumPy's order, and `offset` counts from the start of the data in the tensor's own file."""

    shape: tuple[int, ...]
    kind: TensorType
    offset: int

    @property
    def row_bytes(self) -> int:
        """The bytes of one run along the last axis."""
        return self.shape[-1] // self.kind.block * self.kind.block_bytes

    @property
    def nbytes(self) -> int:
        """The bytes of the tensor in the file."""
        return math.prod(self.shape) // self.kind.block * self.kind.block_bytes


def settings(metadata: dict[str, Any], prefix: str, kinds: dict[str, Any]) -> dict[str, Any]:
    """The settings under `prefix`, without it. Those in `kinds` must have that type; `[str]` is a list of strings."""
    selected = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key, kind in kinds.items():
        if key in selected and not _is_of(selected[key], kind):
            name = f"a list of {kind[0].__name__}" if isinstance(kind, list) else f"one {kind.__name__}"
            raise ValueError(f"{prefix}{key} must be {name}, not {selected[key]!r:.80}")
    return selected


def _is_of(value: Any, kind: Any) -> bool:
    if isinstance(kind, list):  # The items of a list in a file all have one type.
        return isinstance(value, list) and all(_is_of(item, kind[0]) for item in value[:1])
    return type(value) is kind or (kind is float and type(value) is int)


def part_names(name: str) -> list[str]:
    """Returns the names of all parts, in order, from one like `model-00002-of-00003.gguf`. Any other is alone."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


class GGUFFile:
    """A model in one GGUF file, or in the parts of a split one. Only headers are read at first.

    Args:
      path: the file, or any of the parts. The others must lie beside it.

    Attributes:
      paths: those of all parts.
      metadata: the settings, which a split model has in its first part.
      tensors: those of all parts, by name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        parts = _all_parts(_Part(path))
        self.paths = [part.path for part in parts]
        self.metadata = parts[0].metadata
        self.tensors: dict[str, Tensor] = {}
        self._part_of: dict[str, _Part] = {}
        for part in parts:
            self.tensors |= part.tensors
            self._part_of |= dict.fromkeys(part.tensors, part)

    def rows(self, name: str, first: int = 0, count: int | None = None) -> np.ndarray:
        """Returns the bytes of `count` rows of a tensor, or of all, as `uint8[count, row_bytes]`."""
        tensor = self.tensors[name]
        count = math.prod(tensor.shape[:-1]) if count is None else count
        data = self._part_of[name].read(tensor.offset + first * tensor.row_bytes, count * tensor.row_bytes)
        return data.reshape(count, -1)


def _all_parts(named: "_Part") -> list["_Part"]:
    """Returns the parts of the model in order, once it is seen that they belong together."""
    count = named.split.get("count", 0)
    if count in (0, 1):  # Merging leaves a count of 0.
        return [named]
    # The path is not resolved: in the Hub's cache it links to a file that is named by its hash.
    paths = [named.path.with_name(name) for name in part_names(named.path.name)]
    if len(paths) != count:
        raise ValueError(
            f"{named.path} is one of {count} parts of a split model, so its name must end like "
            f"-00001-of-{count:05}.gguf for the others to be found"
        )
    parts: list[_Part] = []
    for index, path in enumerate(paths):
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}, which is part {index + 1} of {count} of a split model")
        parts.append(named if path == named.path else _Part(path))
        _check_place(parts[-1], index, count, parts[0])
    _check_tensors(parts)
    return parts


def _check_place(part: "_Part", index: int, count: int, first: "_Part") -> None:
    """Raises unless `part` is the one at `index` of the `count` parts that begin with `first`."""
    for key in _SPLIT_KINDS:
        if key not in part.split:
            raise ValueError(f"{part.path} is no part of a split model, since it lacks split.{key}")
    if (part.split["no"], part.split["count"]) != (index, count):
        raise ValueError(
            f"{part.path} should be part {index + 1} of {count}, "
            f"and holds part {part.split['no'] + 1} of {part.split['count']}"
        )
    if part.split["tensors.count"] != first.split["tensors.count"]:
        raise ValueError(
            f"{part.path} is part of a model of {part.split['tensors.count']} tensors, "
            f"and {first.path.name} of one of {first.split['tensors.count']}"
        )


def _check_tensors(parts: list["_Part"]) -> None:
    """Raises unless the parts hold each of the model's tensors once."""
    paths: dict[str, Path] = {}
    for part in parts:
        for name in part.tensors:
            if paths.setdefault(name, part.path) != part.path:
                raise ValueError(f"{part.path} holds {printable(name)}, and so does {paths[name].name}")
    expected = parts[0].split["tensors.count"]
    if len(paths) != expected:
        counts = ", ".join(f"{len(part.tensors)} in {part.path.name}" for part in parts)
        raise ValueError(f"{parts[0].path} begins a model of {expected} tensors, and its parts hold {counts}")


class _Part:
    """The header of one file. `split` holds its settings under `split.`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._at = 4
        with path.open("rb") as file:
            if not (start := file.read(24)).startswith(b"GGUF"):
                raise ValueError(
                    f"{path} is no GGUF file, since it begins with {start!r}; if it should be one, download it again. "
                    "Any other model is a folder with config.json in it"
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._bytes:
                try:
                    self._read_header()
                except ValueError as error:
                    raise ValueError(f"{path} cannot be read: {printable(str(error))}") from error

    def read(self, offset: int, size: int) -> np.ndarray:
        """Returns bytes of the tensors' data."""
        data = np.fromfile(self.path, np.uint8, size, offset=self._data + offset)
        if len(data) < size:
            raise ValueError(f"{self.path} was cut short while it was being read")
        return data

    def _read_header(self) -> None:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"it is of version {version}, and only little-endian files of versions 2 and 3 are known")
        tensors, entries = (self._count(what, MAX_ENTRIES) for what in ("tensors", "settings"))
        self.metadata: dict[str, Any] = {self._string(): self._value(self._number("I")) for _ in range(entries)}
        self.tensors: dict[str, Tensor] = dict(self._tensor() for _ in range(tensors))
        if len(self.tensors) < tensors or len(self.metadata) < entries:
            raise ValueError(f"two of its {'tensors' if len(self.tensors) < tensors else 'settings'} have one name")
        self.split = settings(self.metadata, "split.", _SPLIT_KINDS)
        if not isinstance(alignment := self.metadata.get("general.alignment", 32), int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        self._data = end = self._at + -self._at % alignment
        for name, tensor in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            if not 0 <= self._data + tensor.offset - end < alignment:
                raise ValueError(f"{name} does not begin where the tensor before it ends, so a type or size is wrong")
            if (end := self._data + tensor.offset + tensor.nbytes) > len(self._bytes):
                raise ValueError(f"it is cut short: {name} ends at byte {end:,} of {len(self._bytes):,}")

    def _tensor(self) -> tuple[str, Tensor]:
        name = self._string()
        if not 1 <= (axes := self._number("I")) <= 4:
            raise ValueError(f"the tensor {name!r:.80} claims {axes} axes")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        number = self._number("I")
        try:
            kind = tensor_type(number)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from error
        if 0 in shape or shape[-1] % kind.block:
            raise ValueError(f"{name} cannot be {kind.name} of the shape {list(shape)}")
        return name, Tensor(shape, kind, self._number("Q"))

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at = self._at + size
        if self._at > len(self._bytes):
            raise ValueError(f"it is cut short or damaged: its header claims {size:,} bytes at byte {start:,}")
        if self._at > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return self._bytes[start : self._at]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise ValueError(f"its header claims {count:,} {what}, and the limit is {most:,}")
        return int(count)

    def _string(self) -> str:
        return self._take(_LENGTH.unpack(self._take(8))[0]).decode()

    def _strings(self, count: int) -> list[str]:
        """Returns a list of strings. A vocabulary has so many that a call of `_string` for each would be felt."""
        data = self._bytes
        limit = min(len(data), MAX_HEADER_BYTES)
        unpack = _LENGTH.unpack_from
        at = self._at
        strings = []
        for _ in range(count):
            start = at + 8
            if start > limit or (end := start + unpack(data, at)[0]) > limit:
                break
            strings.append(data[start:end].decode())
            at = end
        self._at = at
        # Any string that is left passes the limit, and `_string` says how.
        return strings + [self._string() for _ in range(count - len(strings))]

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind = self._number("I")
            count = self._count("items in a list", MAX_ITEMS)
            if kind == _STRING:
                return self._strings(count)
            if kind in _NUMBERS:
                code = f"<{count}{_NUMBERS[kind]}"
                return list(struct.unpack(code, self._take(struct.calcsize(code))))
        raise ValueError(f"a setting has the unknown or nested type {kind}")
