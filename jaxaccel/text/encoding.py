"""What classification and embedding share: loading an encoder, and running it on batches of texts."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxaccel.checkpoints.loading import Loader, open_checkpoint
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.formats.sizes import ceil_div, next_power_of_two
from jaxaccel.models.config import EncoderConfig
from jaxaccel.models.encoder import Encoder
from jaxaccel.runtime.executor import Executor
from jaxaccel.text.inputs import Tokenizing, listed, token_ids

DEFAULT_BATCH = 32
# The tokens of a CPU's batch while there are texts enough to fill it, and after that. More would leave its cache.
_CPU_TOKENS = 768, 256

Sequences = Sequence[Sequence[int]]


def open_encoder(model: str | os.PathLike[str], executor: Executor, embeds: bool) -> Checkpoint:
    """Returns the checkpoint of an embedding model or of a classifier, and refuses any other."""
    checkpoint = open_checkpoint(model)
    wanted = "embedding model" if embeds else "classifier"
    if not isinstance(checkpoint.config, EncoderConfig):
        raise ValueError(f"{model} is a language model, and no {wanted} of the BERT family")
    if embeds != (checkpoint.config.sentence_embedding is not None):
        other = "a classifier, for text_classification" if embeds else "an embedding model, for text_embedding"
        raise ValueError(f"{model} is {other}, and no {wanted}")
    if executor.runtime.placement != "device":
        raise ValueError(f"placement={executor.runtime.placement!r} streams a decoder's layers; a {wanted} has none")
    if executor.group:
        raise ValueError(f"mesh divides a decoder's weights; a {wanted} runs on one device, so give device= instead")
    return checkpoint


class Encoding(Tokenizing):
    """A pipeline on an encoder."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, executor: Executor) -> None:
        super().__init__(checkpoint)
        model: Encoder = loader.model(executor.device, None)
        self.report = loader.report
        self._config = model.config
        self._executor = executor
        self._leaves, tree = jax.tree.flatten(model)
        self._run = executor.jit(lambda leaves, *inputs: jax.tree.unflatten(tree, leaves)(*inputs))

    def _tokenize(self, texts: list[Any], truncate: bool) -> Any:
        longest = self._config.longest if truncate else None
        with self._encoding:
            return self.tokenizer(texts, truncation=truncate, max_length=longest, verbose=False)

    def _outputs(self, caller: str, sequences: Sequences, token_types: Sequences | None = None) -> np.ndarray:
        """Returns `float32[len(sequences), outputs]`, from each text's token ids and their segments."""
        given = listed(sequences, "sequences must be a list with the token ids of each text")
        ids = [token_ids(caller, one, self._config.vocabulary) for one in given]
        lengths = np.array([len(one) for one in ids], np.int32)
        longest = self._config.longest
        for number in np.flatnonzero((lengths > longest) | (lengths == 0))[:1]:
            advice = "; ask for truncation to cut it" if lengths[number] else ""
            raise ValueError(
                f"text {number + 1} has {lengths[number]} tokens, and the model takes 1 to {longest}{advice}"
            )
        types = None if token_types is None else self._checked_types(caller, token_types, lengths)
        outputs = np.zeros((len(ids), self._config.outputs), np.float32)
        waiting = np.argsort(lengths).tolist()
        with self._executor.profiled():
            pending = []
            while waiting:  # The longest first, so that a batch is filled up with shorter texts.
                shape = self._batch_shape(int(lengths[waiting[-1]]), len(waiting))
                batch = waiting[-shape[0] :]
                del waiting[-shape[0] :]
                own_lengths = np.pad(lengths[batch], (0, shape[0] - len(batch)))
                own_types = types and _padded(types, batch, shape)
                pending.append((batch, self._run(self._leaves, _padded(ids, batch, shape), own_lengths, own_types)))
            for batch, result in pending:
                outputs[batch] = np.asarray(result)[: len(batch)]
        if not np.isfinite(outputs).all():
            name = "embeddings" if self._config.sentence_embedding else "logits"
            raise FloatingPointError(f"the model's {name} are not finite")
        return outputs

    def _checked_types(self, caller: str, token_types: Sequences, lengths: np.ndarray) -> list[np.ndarray]:
        given = listed(token_types, "token_types must be a list with the segments of each text")
        types = [token_ids(f"{caller}: token_types", one, max(self._config.token_types, 1)) for one in given]
        if [len(one) for one in types] != lengths.tolist():
            raise ValueError("token_types must have a segment for each token of each text")
        return types

    def _batch_shape(self, length: int, waiting: int) -> tuple[int, int]:
        """Returns the rows and tokens of the next batch. There are few such shapes, so new texts seldom compile."""
        step = max(8, next_power_of_two(length) // 8)
        count = ceil_div(length, step) * step
        rows = self._executor.runtime.max_batch or DEFAULT_BATCH
        if self._executor.device.platform == "cpu":
            large, small = (min(rows, max(tokens // count, 1)) for tokens in _CPU_TOKENS)
            rows = large if waiting >= large else small
        return 1 if waiting <= rows // 4 + 1 else rows, count


def _padded(sequences: Sequence[np.ndarray], batch: Sequence[int], shape: tuple[int, int]) -> np.ndarray:
    padded = np.zeros(shape, np.int32)
    for row, number in enumerate(batch):
        padded[row, : len(sequences[number])] = sequences[number]
    return padded
