"""From a model's name to a model with packed weights, through the same stages and packer as any function."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxaccel.checkpoints import fitting, measuring, packed
from jaxaccel.checkpoints.conversion import Converter, Placer, with_activations
from jaxaccel.checkpoints.dividing import Divider
from jaxaccel.checkpoints.folder import has_safetensors, locate
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.huggingface import HuggingFace
from jaxaccel.checkpoints.planning import Plan, run_pipeline
from jaxaccel.checkpoints.source import Checkpoint, abstract_model
from jaxaccel.display.progress import progress_bar
from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.formats.spec import FITTED, Activations
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.cpu import library
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.decoder import Decoder
from jaxaccel.models.division import Division
from jaxaccel.models.layers import Kernels
from jaxaccel.pipeline import backoff, stages
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import Report, WeightReport
from jaxaccel.pipeline.settings import Weights
from jaxaccel.pipeline.without_kernels import with_floats_if_faster
from jaxaccel.runtime.mesh import AXIS, DeviceGroup
from jaxaccel.runtime.offload import OffloadStore


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Opens a name on the Hub, a checkpoint folder, a GGUF file or a packed folder, and reads no tensor yet."""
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
    """Plans a checkpoint's formats from its shapes, and then packs each parameter as it is read.

    Args:
      checkpoint: the source of the parameters.
      pipeline: the stages that plan the formats.
      progress: whether to show progress bars.

    Attributes:
      graph: the model's graph after the pipeline.
      settings: the settings of its inference stage.
      report: each parameter's format, size and error, once all have been read.
    """

    def __init__(self, checkpoint: Checkpoint, pipeline: stages.Stage, progress: bool) -> None:
        self._checkpoint = checkpoint
        self._progress = progress
        self._model = abstract_model(checkpoint.config)
        self.graph, self.settings = run_pipeline(self._model, pipeline)
        self.report = Report((), None)

    def model(self, device: Any, implementation: Implementation | None, offload: OffloadStore | None = None) -> Any:
        """Returns the model with its parameters on the device, or with those of its layers in `offload`."""
        self._keep_floats_if_faster(device)
        values = dict(self.values(device, Placer(device, offload)))
        self._model.kernels = _kernels(device.platform, implementation)
        return trees.with_arrays(self._model, values)

    def divided_model(self, group: DeviceGroup, implementation: Implementation | None) -> Decoder:
        """Returns a decoder with a part of each weight on each device. Weights are packed and measured on the host."""
        config = self._checkpoint.config
        assert isinstance(config, DecoderConfig)
        if config.experts:
            raise ValueError("a mesh cannot divide a mixture of experts; give device= instead")
        model = Decoder(config, Division(config, group.mesh.size, AXIS))
        platform = group.mesh.devices[0].platform
        model.kernels = _kernels(platform, implementation)
        host = jax.local_devices(backend="cpu")[0]
        self._keep_floats_if_faster(group.mesh.local_devices[0])
        divider = Divider(model.division, group)
        values = {}
        with jax.set_mesh(None), contextlib.closing(self.values(host, Placer(host, None, platform))) as undivided:
            for path, value in undivided:
                values[path] = divider.place(path, value)
        return trees.with_arrays(model, values)

    def _keep_floats_if_faster(self, device: Any) -> None:
        """Takes the `"auto"` weights out of the plan on a CPU without kernels, unless the model is quantized anyway."""
        is_quantized = self._checkpoint.settled or getattr(self._checkpoint.config, "rounded_inputs", False)
        if not is_quantized:
            self.graph = with_floats_if_faster(self.graph, device)

    def values(self, device: Any, placer: Placer | None = None) -> Generator[tuple[str, Any], None, None]:
        """Reads and packs the parameters, and sets `report` at the end.

        Args:
          device: the device to pack and measure on.
          placer: keeps each packed parameter. Without one, a measured weight is packed a second time to be yielded.

        Yields:
          Each parameter's path and value.
        """
        fitted = fitting.fit(self._checkpoint, self.graph, device, self._progress)
        for event in fitted.graph.events[len(self.graph.events) :]:
            warn(event.message)
        self.graph = fitted.graph
        plan = Plan.of(self.graph, self.settings)
        passes = 2 if measuring.paths_to_measure(self._checkpoint, plan) and not placer else 1
        total = passes * sum(math.prod(parameter.shape) for parameter in self.graph.parameters)
        weights: list[WeightReport] = []
        ignored = set()
        with progress_bar(f"Loading {self.settings.weights} weights", total, show=self._progress) as advance:
            converter = Converter(self._checkpoint, self.graph, device, placer, advance, fitted.calibrated)
            converter.preload(plan.formats)
            with jax.default_device(device):
                cache_dtype = _cache_dtype((placer or device).platform)
                changes, error = measuring.measure(
                    self._checkpoint, self._model, plan, converter, cache_dtype, fitted.ids
                )
                if fitted.calibrated:
                    error = fitted.error(lambda path: plan.value(converter, path, changes))
            for path in converter.parameters:
                format, activations = plan.format_and_activations(path, changes)
                value = with_activations(converter.placed(path, format), activations)
                note = backoff.note(plan.auto_choice, changes[path]) if path in changes else ""
                reports = converter.reports[path, format]
                weights += [dataclasses.replace(report, note=note or report.note) for report in reports]
                ignored |= {format for report in reports if format in FITTED and report.format != format}
                converter.release(path)
                yield path, value
        self.report = Report(tuple(weights), error, held_out=len(fitted.held_out) if fitted.calibrated else 0)
        if ignored:
            warn(f"weights that are quantized already stay as they are, and are not made {min(ignored)}")


def _kernels(platform: str, implementation: Implementation | None) -> Kernels:
    is_native = platform == "cpu" and implementation in (None, "cpu") and library.why_unavailable() is None
    return Kernels(implementation, _cache_dtype(platform), is_native)


def _cache_dtype(platform: str) -> str:
    return "bfloat16" if platform == "tpu" else "float16"


def write_packed(
    model: str | os.PathLike[str],
    folder: Path,
    weights: Weights,
    *,
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    calibration: Iterable[str] | None = None,
    max_bytes: int | None = None,
) -> Report:
    """Packs a checkpoint into a folder that the text loaders open directly.

    Args:
      model: a name on the Hugging Face Hub, a checkpoint folder, a GGUF file or a packed folder.
      folder: the folder to write. It appears whole or not at all.
      weights: a packed format, a float dtype, or `"auto"`.
      rules: maps a glob over parameter paths to the format of the matches, or to None to leave them as they are.
      exclude: globs of parameters to leave as they are.
      activations: `"int8"` or `"float"` for every packed weight. By default the measured error decides.
      calibration: typical texts to round the weights against.
      max_bytes: a size for all the parameters, within which the best formats are chosen.

    Returns:
      Each weight's format, size and error.
    """
    pipeline = inference_pipeline(
        weights, rules=rules, exclude=exclude, activations=activations, calibration=calibration, max_bytes=max_bytes
    )
    checkpoint = open_checkpoint(model)
    loader = Loader(checkpoint, pipeline, progress=True)
    # Closing ends the progress bar, which would otherwise be drawn over an error.
    with contextlib.closing(loader.values(jax.devices("cpu")[0])) as values:
        packed.write(folder, checkpoint, values)
    return loader.report
