"""From a model's name to a model with packed weights, through the same stages and packer as any function."""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.checkpoints import packed
from jaxaccel.checkpoints.folder import has_safetensors, locate
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.huggingface import HuggingFace
from jaxaccel.checkpoints.source import Checkpoint, abstract_model
from jaxaccel.display.progress import progress_bar
from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.cache import cache_folder
from jaxaccel.formats.convert import dequantize
from jaxaccel.formats.spec import FITTED, FORMATS
from jaxaccel.kernels.cpu import library
from jaxaccel.models.layers import Kernels
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import Parameter
from jaxaccel.pipeline.packing import pack, reasons
from jaxaccel.pipeline.planning import decide
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import Report, WeightReport
from jaxaccel.pipeline.settings import CASTS, DECODER
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.runtime.arena import Arena
from jaxaccel.runtime.shelf import Shelf


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    path = locate(model)
    if not path.is_dir():
        return GGUF(path)
    if (path / packed.INDEX).exists():
        return packed.PackedFolder(path)
    if not has_safetensors(path) and (files := sorted(file.name for file in path.glob("*.gguf"))):
        raise ValueError(f"{model} is a folder; name one GGUF file in it, such as {path / files[0]}")
    if not (path / "config.json").is_file():
        raise ValueError(f"{model} has no config.json")
    return HuggingFace(path)


class Loader:
    """Plans a checkpoint's formats from its shapes, and then packs each parameter as it is read."""

    def __init__(self, checkpoint: Checkpoint, pipeline: stages.Stage, progress: bool) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._model = abstract_model(checkpoint.config)
        graph = trace_graph(lambda model, ids: model(ids), self._model, jax.ShapeDtypeStruct((1, 2), jnp.int32))
        self.graph = pipeline(graph.replace(settings={DECODER: dataclasses.asdict(checkpoint.config)}))
        self.settings = stages.inference_settings(self.graph)
        self._weights: list[WeightReport] = []

    @property
    def report(self) -> Report:
        return Report(tuple(self._weights), None)

    def model(self, device: Any, implementation: str | None, shelf: Shelf | None = None) -> Any:
        """With a shelf, the layers are on that."""
        arena, values = Arena(), {}
        for path, value in self.values(device):
            if shelf and path.startswith("layers/"):
                values[path] = shelf.store(value)
            else:
                values[path] = jax.device_put(
                    jax.tree.map(arena.copy, value) if device.platform == "cpu" else value, device
                )
        self._model.kernels = self._kernels(device.platform, implementation)
        return trees.with_arrays(self._model, values)

    def _kernels(self, platform: str, implementation: str | None) -> Kernels:
        activations = self.settings.activations or "int8"
        if activations != "int8" or not any(
            w.format in FORMATS and not FORMATS[w.format].floats for w in self._weights
        ):
            return Kernels(implementation, activations)
        fused = platform == "cpu" and implementation in (None, "cpu") and library.why_unavailable() is None
        # What a 16-bit cache loses is small beside what rounding the activations does.
        return Kernels(implementation, activations, "bfloat16" if platform == "tpu" else "float16", fused)

    def _plan(self) -> dict[str, str]:
        """The graph's plan, with the casts to float32 that it leaves out since it takes every weight to be that."""
        narrow = tuple(dataclasses.replace(parameter, dtype="float16") for parameter in self.graph.parameters)
        decisions = decide(self.graph.replace(parameters=narrow), self.settings)
        return {path: "float32" for path, own in decisions.items() if own.format == "float32"} | dict(self.graph.plan)

    def values(self, device: Any) -> Iterator[tuple[str, Any]]:
        plan, notes, parameters = self._plan(), reasons(self.graph), self.graph.parameters
        total, ignored = sum(math.prod(parameter.shape) for parameter in parameters), set()
        with progress_bar(f"Loading {self.settings.weights} weights", total, show=self._progress) as advance:
            for parameter in parameters:
                path, format = parameter.path, plan.get(parameter.path)
                with jax.default_device(device):
                    results = self._pack(parameter, format, notes[path], device)
                self._weights += [report for _, report in results]
                ignored |= {format for _, report in results if format in FITTED and report.format != format}
                advance(math.prod(parameter.shape))
                yield path, results[0][0] if len(results) == 1 else tuple(value for value, _ in results)
        if ignored:
            warnings.warn(
                f"weights that are quantized already stay as they are, and are not made {min(ignored)}", stacklevel=4
            )

    def _pack(self, parameter: Parameter, format: str | None, note: str, device: Any) -> list[tuple[Any, WeightReport]]:
        pieces = self._checkpoint.read(parameter.path, parameter.shape)
        quantized = any(is_packed(piece) and not piece.spec.floats for piece in pieces)
        stays = self._checkpoint.settled and len(parameter.shape) > 1 and format in (None, "auto")
        if not (stays or (quantized and format not in CASTS)):
            floats = [np.asarray(dequantize(piece)) if is_packed(piece) else piece for piece in pieces]
            whole = floats[0] if len(floats) == 1 else np.concatenate(floats)
            value, report = pack(parameter, whole, format or "float32", "" if format else note)
            return [(value, dataclasses.replace(report, bytes_before=sum(piece.nbytes for piece in pieces)))]
        if device.platform != "cpu":  # where XLA multiplies plain floats well
            pieces = [dequantize(x).astype(x.spec.floats) if is_packed(x) and x.spec.floats else x for x in pieces]
        note = "" if quantized else note  # It says why a weight is left in float.
        return [pack(dataclasses.replace(parameter, shape=piece.shape), piece, None, note) for piece in pieces]


def write_packed(model: str | os.PathLike[str], folder: Path, weights: str) -> Report:
    checkpoint = open_checkpoint(model)
    loader = Loader(checkpoint, inference_pipeline(weights), progress=True)
    packed.write(folder, checkpoint, loader.values(jax.devices("cpu")[0]))
    return loader.report


def packed_once(model: str, weights: str) -> tuple[str | Path, str]:
    """What to load for these arguments: for a Hub name, a copy that is packed the first time and then kept."""
    # Casting is quick, and rounding to ternary has a warning to give.
    if os.path.exists(os.path.expanduser(model)) or weights in (*CASTS, "ternary"):
        return model, weights
    snapshot = locate(model)  # named by its commit
    folder = cache_folder("models") / f"{model.replace('/', '--')}-{snapshot.name[:12]}-{weights}-{packed.VERSION}"
    if not folder.exists():
        try:
            write_packed(snapshot, folder, weights)
        except OSError as error:
            warnings.warn(f"the packed model could not be kept: {error}", stacklevel=2)
            return snapshot, weights
    return folder, "auto"
