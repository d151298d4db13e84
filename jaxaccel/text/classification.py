"""`text_classification`: a BERT-style classifier on packed weights, from its name."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxaccel.checkpoints.loading import Loader
from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.settings import Weights
from jaxaccel.runtime.config import Runtime
from jaxaccel.runtime.executor import Executor
from jaxaccel.text.encoding import Encoding, Sequences, open_encoder
from jaxaccel.text.inputs import listed, valid_text

Pair = tuple[str, str]


def text_classification(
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
) -> "TextClassifier":
    """Loads a BERT, DistilBERT or RoBERTa classifier of texts or of pairs of texts, such as a cross-encoder.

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
      A `TextClassifier`, which needs none of the model's files any more.

    Raises:
      ValueError: if the model is not found, is no classifier, or has a setting that is not supported.
      TypeError: if `rules` is not a mapping, a glob is not a string, or `runtime` is not a `Runtime`.
      FileNotFoundError: if `model` is the path of a GGUF file that does not exist.
      ImportError: if the model needs a package of the `text` extra, and it is not installed.
    """
    pipeline = inference_pipeline(
        weights, rules=rules, exclude=exclude, activations=activations, calibration=calibration, max_bytes=max_bytes
    )
    executor = Executor(runtime)
    checkpoint = open_encoder(model, executor, embeds=False)
    classifier = TextClassifier(checkpoint, Loader(checkpoint, pipeline, progress), executor)
    classifier.report.warn()
    return classifier


@dataclasses.dataclass(frozen=True)
class Label:
    """One of a classifier's labels, with its score for a text.

    Attributes:
      label: the model's own name for it.
      score: a probability, or for a regression the raw value.
    """

    label: str
    score: float


class TextClassifier(Encoding):
    """Scores each text with all of the model's labels, the best first. Make one with `text_classification`.

    Attributes:
      report: each weight's format, size and error.
    """

    @property
    def labels(self) -> tuple[str, ...]:
        """The model's own names, in the order of its logits."""
        return self._config.labels

    def __call__(self, texts: str | Iterable[str | Pair], *, truncate: bool = False) -> list[Any]:
        """Scores texts, or pairs of texts.

        Args:
          texts: a string, or an iterable of strings or of pairs. A pair is a tuple or list of two strings, or a dict
            with `"text"` and `"text_pair"`.
          truncate: whether to cut the end off a text that is too long for the model, which is otherwise an error. Of
            a pair, the longer text is cut.

        Returns:
          For each item, every `Label`, the best first. A single string gives that one list.

        Raises:
          TypeError: if an item is neither a string nor a pair.
          ValueError: if a text is too long.
          FloatingPointError: if the model's logits are not finite.
        """
        given = (
            [texts] if isinstance(texts, str) else listed(texts, "texts must be a string or a list of strings or pairs")
        )
        if not given:
            return []
        items = [_text_or_pair(item, f"text {number}") for number, item in enumerate(given, 1)]
        encoded = self._tokenize(items, truncate)
        has_segments = self._config.token_types and any(isinstance(item, tuple) for item in items)
        logits = self.logits(encoded["input_ids"], encoded.get("token_type_ids") if has_segments else None)
        scores = logits.astype(np.float64)
        if self._config.scores == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif self._config.scores == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        results = [sorted(map(Label, self.labels, row), key=lambda label: -label.score) for row in scores.tolist()]
        return results[0] if isinstance(texts, str) else results

    def logits(self, sequences: Sequences, token_types: Sequences | None = None) -> np.ndarray:
        """Runs the model on token ids.

        Args:
          sequences: each text's ids, with its special tokens.
          token_types: for pairs, the tokenizer's `token_type_ids`.

        Returns:
          `float32[len(sequences), labels]`.

        Raises:
          ValueError: if a sequence is empty or too long, an id is not in the vocabulary, or `token_types` does not
            have the lengths of `sequences`.
          TypeError: if either is not a list of sequences of integers.
          FloatingPointError: if the model's logits are not finite.
        """
        return self._outputs("classify", sequences, token_types)


def _text_or_pair(item: Any, name: str) -> str | Pair:
    if isinstance(item, Mapping):
        if item.keys() != {"text", "text_pair"}:
            raise TypeError(f"{name} is a dict, so its keys must be 'text' and 'text_pair', not {list(item)!r:.80}")
        item = item["text"], item["text_pair"]
    if not isinstance(item, tuple | list | np.ndarray):
        return valid_text(item, name)
    if np.shape(np.asarray(item, object)) != (2,):
        raise TypeError(f"{name} must be a string or a pair of strings, not {item!r:.80}")
    return valid_text(item[0], f"the first of {name}"), valid_text(item[1], f"the second of {name}")
