"""`text_generation`: a language model on packed weights, from its name."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxaccel.checkpoints.llama import Checkpoint
from jaxaccel.checkpoints.loading import load_decoder
from jaxaccel.kernels.checks import as_indices, check_count, check_implementation
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import Report
from jaxaccel.pipeline.stages import Stage
from jaxaccel.text.engine import Engine
from jaxaccel.text.streaming import TextStream

Prompt = str | Sequence[Mapping[str, str]]


def text_generation(
    model: str | os.PathLike[str],
    weights: str = "auto",
    max_seq_len: int = 2048,
    *,
    implementation: str | None = None,
    progress: bool = False,
    pipeline: Stage | None = None,
    **settings: Any,
) -> "TextGenerator":
    """Loads a Llama-style model, packing each weight as it is read.

    Args:
      model: a name on the Hugging Face Hub, or a checkpoint folder.
      weights: a packed format, `"auto"`, `"float32"`, `"bfloat16"` or `"float16"`. With a format under 8 bits the
        embedding table is int8.
      max_seq_len: the most tokens that a prompt and its answer may have together.
      implementation: as for `matmul`.
      progress: whether to show a bar on standard error while loading.
      pipeline: stages of your own, in place of `inference_pipeline(weights, max_seq_len=max_seq_len, **settings)`.
      **settings: `rules`, `exclude`, `activations` and `kv_cache`, as for `stages.inference`.
    """
    check_implementation("text_generation", implementation)
    check_count("max_seq_len", max_seq_len, least=1)
    if pipeline is None:
        pipeline = inference_pipeline(weights, max_seq_len=max_seq_len, **settings)
    elif settings or weights != "auto":
        raise ValueError("with pipeline=, give weights and the other settings to its inference stage")
    checkpoint = Checkpoint(model)
    decoder, graph, report = load_decoder(checkpoint, pipeline, implementation, progress)
    report.warn(stacklevel=2)
    chosen = graph.settings["inference"]
    engine = Engine(decoder, chosen["max_seq_len"] or max_seq_len, kv_cache=chosen["kv_cache"] is not False)
    return TextGenerator(checkpoint, engine, graph, report)


@dataclasses.dataclass(frozen=True)
class Generation:
    """The new text, and the ids that it was decoded from, without the end token."""

    text: str
    tokens: list[int]


class TextGenerator:
    """Greedy generation. A prompt is plain text, or a list of chat messages with `role` and `content`.

    Attributes:
      max_seq_len: the most tokens that a prompt and its answer may have together.
      graph: the decoder's graph, after the stages.
      report: each weight's format, size and error.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine, graph: Graph, report: Report) -> None:
        self._checkpoint, self._engine = checkpoint, engine
        self.max_seq_len, self.graph, self.report = engine.max_seq_len, graph, report

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        return self._checkpoint.tokenizer()

    @overload
    def __call__(self, prompt: Prompt, max_new_tokens: int | None = None) -> Generation: ...
    @overload
    def __call__(self, prompt: list[Prompt], max_new_tokens: int | None = None) -> list[Generation]: ...
    def __call__(self, prompt: Any, max_new_tokens: int | None = None) -> Generation | list[Generation]:
        """Continues a prompt, or each of a list of prompts.

        Without `max_new_tokens` it stops after 256 tokens, or sooner if the cache is full.
        """
        if isinstance(prompt, list | tuple) and not _is_chat(prompt):
            return [_finish(stream) for stream in [self.stream(one, max_new_tokens) for one in prompt]]
        return _finish(self.stream(prompt, max_new_tokens))

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None) -> TextStream:
        """The new text, piece by piece."""
        ids = self._encode(prompt)
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # An answer in a chat is a text of its own, where plain text goes on from the prompt's last word.
        context = ids if isinstance(prompt, str) else []
        return TextStream(context, self._continue(ids, max_new_tokens, ignore_eos=False), decode)

    def tokens(self, ids: Any, max_new_tokens: int | None = None, ignore_eos: bool = False) -> list[int]:
        """The ids that follow `ids`, up to the model's end token, which is left out."""
        return list(self._continue(ids, max_new_tokens, ignore_eos))

    def logits(self, ids: Any) -> jax.Array:
        """`float32[len(ids), vocabulary]`: row i scores the token after `ids[i]`."""
        return self._engine.logits(self._checked(ids, 0))

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(_valid(prompt), verbose=False)["input_ids"])
        if not _is_chat(prompt):
            raise TypeError(f"a prompt is text or a list of messages with 'role' and 'content', not {prompt!r:.80}")
        if not self.tokenizer.chat_template:
            raise ValueError("this model has no chat template, so its prompts must be plain text")
        messages = [{**message, "content": _valid(message["content"])} for message in prompt]
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def _continue(self, ids: Any, max_new_tokens: int | None, ignore_eos: bool) -> Iterator[int]:
        if max_new_tokens is None:
            max_new_tokens = min(256, max(self.max_seq_len - np.size(ids), 1))
        check_count("max_new_tokens", max_new_tokens, least=0)
        tokens = self._engine.decode(self._checked(ids, max_new_tokens), max_new_tokens)
        return itertools.takewhile(lambda token: ignore_eos or token not in self._checkpoint.end_tokens, tokens)

    def _checked(self, ids: Any, new_tokens: int) -> np.ndarray:
        prompt = np.asarray(as_indices("generate", "token ids", ids, 0, self._checkpoint.config.vocabulary - 1))
        if prompt.ndim != 1 or prompt.size == 0:
            raise ValueError(f"a prompt must be one sequence that is not empty, and its shape is {list(prompt.shape)}")
        if len(prompt) + new_tokens > self.max_seq_len:
            raise ValueError(
                f"a prompt of {len(prompt)} tokens and {new_tokens} new ones do not fit a cache of "
                f"{self.max_seq_len}; raise max_seq_len or ask for fewer"
            )
        return prompt


def _is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt)
    )


def _valid(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a message's content must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    return text


def _finish(stream: TextStream) -> Generation:
    return Generation("".join(stream), stream.tokens)
