"""A language model in a GGUF file."""

import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.checkpoints import gguf_fields, gguf_tokenizer
from jaxaccel.checkpoints.gguf_families import ARCHITECTURES, ROTARY_TENSORS, decoder_config, tensor_names
from jaxaccel.checkpoints.gguf_file import GGUFFile
from jaxaccel.checkpoints.gguf_types import read_matrix
from jaxaccel.checkpoints.names import check_pieces, is_in_layer_with_experts
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.ggml import TensorType
from jaxaccel.formats.spec import FORMATS
from jaxaccel.models.config import DecoderConfig
from jaxaccel.runtime.arena import Arena


class GGUF(Checkpoint):
    """A decoder in a GGUF file, or in the parts of a split one."""

    config: DecoderConfig
    settled = True
    is_thread_safe = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = file = GGUFFile(path)
        self.files = file.paths
        self._architecture = architecture = file.metadata.get("general.architecture")
        if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
            raise ValueError(
                f"the architecture {architecture!r} is not supported in GGUF; {', '.join(ARCHITECTURES)} are"
            )
        try:
            gguf_fields.check_metadata(file.metadata, architecture)
            self.config = decoder_config(file, gguf_fields.model_settings(file.metadata, architecture), self._vector)
            self.end_tokens = gguf_tokenizer.end_tokens(file.metadata)
            self.decoding = gguf_fields.decoding(file.metadata)
            self.decoding.check(self.config.vocabulary)
        except (KeyError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be used: {reason}") from error
        self._arena = Arena()
        self._names = tensor_names(file)
        self._names.check(path, self.config, file.tensors, ROTARY_TENSORS.__contains__)

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        """Returns one piece for each run of tensors that have the same type."""
        names = self._names_of(path)
        tensors = self._file.tensors
        check_pieces(shape, {name: tensors[name].shape for name in names})
        if len(shape) == 1:
            return [self._in_our_order(name, self._vector(name)) for name in names]
        runs = itertools.groupby(names, lambda name: tensors[name].kind)
        return [self._packed(list(run), kind) for kind, run in runs]

    def note(self, path: str) -> str:
        """Returns the names of the types that were converted to int8, if there are any."""
        kinds = (self._file.tensors[name].kind for name in self._names_of(path))
        converted = sorted({kind.name for kind in kinds if not kind.is_exact})
        return f"converted from {' and '.join(converted)}" if converted else ""

    def _names_of(self, path: str) -> list[str]:
        return self._names.of(path, is_in_layer_with_experts(self.config, path))

    def _packed(self, names: list[str], kind: TensorType) -> QuantizedArray:
        """Returns tensors of one type, joined along their outputs."""
        *stack, _, _ = self._file.tensors[names[0]].shape
        try:
            if not stack:
                return read_matrix(self._matrix(names, 0), kind, self._arena.zeros)
            experts = [read_matrix(self._matrix(names, expert), kind) for expert in range(stack[0])]
        except ValueError as error:
            raise ValueError(f"{' or '.join(names)} of {self.path} cannot be used: {error}") from error
        stacked: QuantizedArray = jax.tree.map(lambda *leaves: np.stack(leaves), *experts)
        return stacked

    def _matrix(self, names: list[str], expert: int) -> "_FileRows":
        orders = {}
        for name in names:
            outputs = self._file.tensors[name].shape[-2]
            orders[name] = expert * outputs + self._in_our_order(name, np.arange(outputs))
        return _FileRows(self._file, orders)

    def _vector(self, name: str) -> np.ndarray:
        kind = self._file.tensors[name].kind
        if not (dtype := FORMATS[kind.format].floats):
            raise ValueError(f"the vector {name} is {kind.name}, and must be floats")
        return self._file.rows(name).view(jnp.dtype(dtype)).reshape(-1).astype(np.float32)

    def _in_our_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Returns `rows` in our order. A Llama file has the two features that rotate together side by side."""
        if self._architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        if len(rows) % self.config.head_size:
            raise ValueError(f"{name} has {len(rows)} rows, which are no whole heads of {self.config.head_size}")
        return rows[np.arange(len(rows)).reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).ravel()]

    def _read_tokenizer(self) -> Any:
        return gguf_tokenizer.build(self.path, self._file.metadata)


class _FileRows:
    """Rows of several tensors as one matrix, which are read as they are asked for.

    Args:
      file: holds the tensors.
      orders: by a tensor's name, the numbers of the rows to take from it.
    """

    def __init__(self, file: GGUFFile, orders: dict[str, np.ndarray]) -> None:
        self._file = file
        self._orders = orders
        self.shape = sum(map(len, orders.values())), file.tensors[next(iter(orders))].row_bytes

    def __getitem__(self, rows: slice) -> np.ndarray:
        parts = []
        offset = 0
        for name, order in self._orders.items():
            wanted = order[max(rows.start - offset, 0) : max(rows.stop - offset, 0)]
            offset += len(order)
            if wanted.size:
                first = int(wanted.min())
                parts.append(self._file.rows(name, first, int(wanted.max()) + 1 - first)[wanted - first])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
