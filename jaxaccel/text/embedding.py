"""`text_embedding`: a sentence-transformers model on packed weights, from its name."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from jaxaccel.checkpoints.loading import Loader
from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.settings import Weights
from jaxaccel.runtime.config import Runtime
from jaxaccel.runtime.executor import Executor
from jaxaccel.text.encoding import Encoding, open_encoder
from jaxaccel.text.inputs import listed, valid_text


def text_embedding(
    model: str | os.PathLike[str],
    weights: Weights = "auto",
    *,
    runtime: Runtime | None = None,
    progress: bool = False,
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    calibration: Iterable[str] | None = None,
    max_bytes: int | None = None,
) -> "TextEmbedder":
    """Loads a BERT, DistilBERT or RoBERTa model with the pooling and normalization that sentence-transformers saved.

    Args:
      model: a name on the Hugging Face Hub, a checkpoint folder, or a folder from `jaxaccel quantize`.
      weights: a packed format, `"auto"`, or a float dtype, as for `text_generation`.
      runtime: the device, and how to run there.
      progress: whether to show a bar on standard error while loading.
      rules: from a pattern of paths to the format of those weights, or to None to leave them in float.
      exclude: patterns of the paths to leave in float.
      activations: `"int8"` or `"float"` for every packed product. By default the measured error decides.
      calibration: typical texts to round the weights against.
      max_bytes: chooses the formats that give the least error within this size.

    Returns:
      A `TextEmbedder`, which needs none of the model's files any more.

    Raises:
      ValueError: if the model is not found, is no embedding model, or has a module that is not supported.
      TypeError: if `rules` is not a mapping, a glob is not a string, or `runtime` is not a `Runtime`.
      FileNotFoundError: if `model` is the path of a GGUF file that does not exist.
      ImportError: if the model needs a package of the `text` extra, and it is not installed.
    """
    pipeline = inference_pipeline(
        weights, rules=rules, exclude=exclude, activations=activations, calibration=calibration, max_bytes=max_bytes
    )
    executor = Executor(runtime)
    checkpoint = open_encoder(model, executor, embeds=True)
    embedder = TextEmbedder(checkpoint, Loader(checkpoint, pipeline, progress), executor)
    embedder.report.warn()
    return embedder


class TextEmbedder(Encoding):
    """Turns each text into a vector. Make one with `text_embedding`.

    Attributes:
      report: each weight's format, size and error.
    """

    @property
    def width(self) -> int:
        """The features of a vector."""
        return self._config.outputs

    def __call__(self, texts: str | Iterable[str], *, truncate: bool = False) -> np.ndarray:
        """Embeds texts.

        Args:
          texts: an iterable of strings, or one string.
          truncate: whether to cut the end off a text that is too long for the model, which is otherwise an error.

        Returns:
          `float32[len(texts), width]`, or for one string `float32[width]`.

        Raises:
          TypeError: if an item is no string.
          ValueError: if a text is too long.
          FloatingPointError: if the model's embeddings are not finite.
        """
        settings = self._config.sentence_embedding
        assert settings is not None
        given = [texts] if isinstance(texts, str) else listed(texts, "texts must be a string or a list of strings")
        prompted = [settings.prompt + valid_text(text, f"text {number}") for number, text in enumerate(given, 1)]
        if settings.lowercase:
            prompted = [text.lower() for text in prompted]
        vectors = self._outputs("embed", self._tokenize(prompted, truncate)["input_ids"] if prompted else [])
        return vectors[0] if isinstance(texts, str) else vectors
