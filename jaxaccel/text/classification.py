"""`text_classification`: a BERT-style classifier on packed weights, from its name."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxaccel.checkpoints.loading import Loader, open_checkpoint
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.sizes import ceil_div, power_of_two_above
from jaxaccel.models.config import EncoderConfig
from jaxaccel.models.encoder import Encoder
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.runtime.config import Executor, Runtime
from jaxaccel.text.inputs import Tokenizing, listed, token_ids, valid_text

DEFAULT_BATCH = 32
# On a CPU, more tokens than this gain nothing, and their activations leave the cache.
_CPU_TOKENS = 256


def text_classification(
    model: str | os.PathLike[str],
    weights: str = "auto",
    *,
    runtime: Runtime | None = None,
    progress: bool = False,
    rules: Mapping[str, str | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: str | None = None,
    calibration: Iterable[str] | None = None,
    max_bytes: int | None = None,
) -> "TextClassifier":
    """Loads a BERT, DistilBERT or RoBERTa classifier of whole texts. The arguments are those of `text_generation`.

    Returns:
      A `TextClassifier`, which needs none of the model's files any more.
    """
    pipeline = inference_pipeline(
        weights,
        calibration=calibration,
        rules=rules or {},
        exclude=exclude,
        activations=activations,
        max_bytes=max_bytes,
    )
    executor = Executor(runtime)
    checkpoint = open_checkpoint(model)
    if not isinstance(checkpoint.config, EncoderConfig):
        raise ValueError(f"{model} is a language model, and no classifier")
    if executor.runtime.placement != "device":
        raise ValueError(f"placement={executor.runtime.placement!r} streams a decoder's layers; a classifier has none")
    if executor.group:
        raise ValueError("mesh divides a decoder's weights; a classifier runs on one device, so give device= instead")
    classifier = TextClassifier(checkpoint, Loader(checkpoint, pipeline, progress), executor)
    classifier.report.warn(stacklevel=2)
    return classifier


@dataclasses.dataclass(frozen=True)
class Label:
    """One of a classifier's labels, and its score for a text."""

    label: str
    score: float


class TextClassifier(Tokenizing):
    """Gives each text all of the model's labels, the best first.

    Attributes:
      labels: the model's own names, in the order of its logits.
      report: each weight's format, size and error.
    """

    def __init__(self, checkpoint: Checkpoint, loader: Loader, executor: Executor) -> None:
        super().__init__(checkpoint)
        model: Encoder = loader.model(executor.device, None)
        self._config, self._executor = model.config, executor
        self.labels, self.report = model.config.labels, loader.report
        self._leaves, tree = jax.tree.flatten(model)
        self._run = executor.jit(lambda leaves, ids, lengths: jax.tree.unflatten(tree, leaves)(ids, lengths))

    def __call__(self, texts: str | Iterable[str], *, truncate: bool = False) -> list[Any]:
        """Scores texts, each by itself. Pairs of texts are not supported.

        Args:
          texts: a string, or an iterable of strings.
          truncate: whether to cut the end off a text that is too long for the model, which is otherwise an error.

        Returns:
          For each text, every `Label`, the best first. A single string gives that one list.
        """
        given = [texts] if isinstance(texts, str) else listed(texts, "texts must be a string or a list of strings")
        if not given:
            return []
        for number, text in enumerate(given, 1):
            if isinstance(text, Mapping | tuple | list):
                raise TypeError(
                    f"text {number} must be text, not {type(text).__name__}; give each text as a string, since pairs "
                    "of texts are not supported"
                )
            valid_text(text, f"text {number}")
        longest = self._config.longest if truncate else None
        with self._encoding:
            ids = self.tokenizer(given, truncation=truncate, max_length=longest, verbose=False)["input_ids"]
        scores = self.logits(ids).astype(np.float64)
        if self._config.scores == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif self._config.scores == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        results = [sorted(map(Label, self.labels, row), key=lambda label: -label.score) for row in scores.tolist()]
        return results[0] if isinstance(texts, str) else results

    def logits(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        """`float32[len(sequences), labels]`, from each text's token ids, with its special tokens."""
        given = listed(sequences, "sequences must be a list with the token ids of each text")
        checked = [token_ids("classify", ids, self._config.vocabulary) for ids in given]
        lengths, longest = np.array([len(ids) for ids in checked], np.int32), self._config.longest
        for number in np.flatnonzero((lengths > longest) | (lengths == 0))[:1]:
            advice = "; ask for truncation to cut it" if lengths[number] else ""
            raise ValueError(
                f"text {number + 1} has {lengths[number]} tokens, and the model takes 1 to {longest}{advice}"
            )
        logits, waiting = np.zeros((len(lengths), len(self.labels)), np.float32), np.argsort(lengths).tolist()
        with self._executor.profiled():
            pending = []
            while waiting:  # The longest first, so that a batch is filled up with shorter texts.
                rows, count = self._shape(int(lengths[waiting[-1]]), len(waiting))
                some, waiting = waiting[-rows:], waiting[:-rows]
                ids, own = np.zeros((rows, count), np.int32), np.zeros(rows, np.int32)
                for row, text in enumerate(some):
                    ids[row, : lengths[text]] = checked[text]
                    own[row] = lengths[text]
                pending.append((some, self._run(self._leaves, ids, own)))
            for some, result in pending:
                logits[some] = np.asarray(result)[: len(some)]
        if not np.isfinite(logits).all():
            raise FloatingPointError("the model's logits are not finite")
        return logits

    def _shape(self, length: int, waiting: int) -> tuple[int, int]:
        """One of few shapes, so that new texts seldom compile."""
        step = max(8, power_of_two_above(length) // 8)
        count, rows = ceil_div(length, step) * step, self._executor.runtime.max_batch or DEFAULT_BATCH
        if self._executor.device.platform == "cpu":
            rows = min(rows, max(_CPU_TOKENS // count, 1))
        return 1 if waiting <= rows // 4 + 1 else rows, count
