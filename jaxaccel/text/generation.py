"""`text_generation`: a language model on packed weights, from its name."""

import functools
import os
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxaccel.checkpoints.loading import Loader, open_checkpoint
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.kernels.checks import check_count, check_implementation, known_indices
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.decoder import Decoder
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.stages import Stage
from jaxaccel.runtime.config import Executor, Runtime
from jaxaccel.runtime.shelf import Shelf
from jaxaccel.text import passes
from jaxaccel.text.engine import Engine
from jaxaccel.text.inputs import Tokenizing, valid_text
from jaxaccel.text.sampling import Sampling
from jaxaccel.text.streaming import Generation, TextStream, Writer

LONGEST_SEQUENCE = 1 << 24
"""Past it, float32 cannot tell positions apart."""
Prompt = str | Sequence[Mapping[str, Any]]


def text_generation(
    model: str | os.PathLike[str],
    weights: str = "auto",
    max_seq_len: int = 2048,
    *,
    runtime: Runtime | None = None,
    implementation: str | None = None,
    progress: bool = False,
    pipeline: Stage | None = None,
    **settings: Any,
) -> "TextGenerator":
    """Loads a language model, packing each weight as it is read.

    Args:
      model: a name on the Hugging Face Hub, a checkpoint folder, a `.gguf` file or a folder from `jaxaccel quantize`.
      weights: a packed format, `"auto"`, `"float32"`, `"bfloat16"` or `"float16"`. With a format under 8 bits the
        embedding table is int8. `"auto"` keeps the weights of a GGUF file or a packed folder as they are.
      max_seq_len: the most tokens that a prompt and its answer may have together.
      runtime: the device, and how to run on it.
      implementation: as for `matmul`.
      progress: whether to show a bar on standard error while loading.
      pipeline: stages of your own, in place of `inference_pipeline(weights, max_seq_len=max_seq_len, **settings)`.
      **settings: `rules`, `exclude`, `activations` and `kv_cache`, as for `stages.inference`.
    """
    check_implementation("text_generation", implementation)
    check_count("max_seq_len", max_seq_len, least=1, most=LONGEST_SEQUENCE)
    if pipeline is None:
        pipeline = inference_pipeline(weights, max_seq_len=max_seq_len, **settings)
    elif settings or weights != "auto":
        raise ValueError("with pipeline=, give weights and the other settings to its inference stage")
    executor, checkpoint = Executor(runtime), open_checkpoint(model)
    if not isinstance(checkpoint.config, DecoderConfig):
        raise ValueError(f"{model} is a classifier, and cannot generate text")
    generator = TextGenerator(checkpoint, Loader(checkpoint, pipeline, progress), executor, max_seq_len, implementation)
    generator.report.warn(stacklevel=2)
    return generator


class TextGenerator(Tokenizing):
    """A prompt is plain text, or a list of chat messages with `role` and `content`.

    Attributes:
      max_seq_len: the most tokens that a prompt and its answer may have together.
      graph: the decoder's graph, after the stages.
      report: each weight's format, size and error.
    """

    def __init__(
        self, checkpoint: Checkpoint, loader: Loader, executor: Executor, max_seq_len: int, implementation: str | None
    ) -> None:
        super().__init__(checkpoint)
        placement = executor.runtime.placement
        shelf = None if placement == "device" else Shelf(placement == "disk", executor.device)
        model: Decoder = loader.model(executor.device, implementation, shelf)
        self.graph, self.report, config = loader.graph, loader.report, model.config
        limits = {
            "raise max_seq_len or ask for fewer": loader.settings.max_seq_len or max_seq_len,
            "the model has no more positions": config.positions,
            "that is the model's sliding window, past which it is not supported": config.window,
        }
        self.max_seq_len, self._advice = min((limit, advice) for advice, limit in limits.items() if limit)
        new_cache = None if loader.settings.kv_cache is False else model.empty_cache
        run = passes.Streamed(model, executor, shelf) if shelf else passes.Resident(model, executor)
        self._engine = Engine(run, new_cache, self.max_seq_len, executor)

    @overload
    def __call__(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Generation: ...
    @overload
    def __call__(self, prompt: list[Prompt], max_new_tokens: int | None = None, **options: Any) -> list[Generation]: ...
    def __call__(
        self, prompt: Any, max_new_tokens: int | None = None, *, stop: str | Sequence[str] = (), **sampling: Any
    ) -> Generation | list[Generation]:
        """Continues a prompt, or each of a list of prompts, which gets what it would get alone.

        Args:
          max_new_tokens: by default 256, or as many as fit.
          stop: strings at which to stop. They are left out of the text.
          temperature: 0 always takes the likeliest token. That is the default, unless `top_k` or `top_p` is given.
          top_k: draws from so many of the likeliest tokens.
          top_p: then from the fewest of those that make up this share of their probability.
          repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens so far.
          seed: makes the draws repeatable.
        """
        several = isinstance(prompt, list | tuple) and not _is_chat(prompt)
        prompts = prompt if several else [prompt]
        started = [self._start(one, stop) for one in prompts]
        writers = [writer for _, writer in started]
        for _ in self._steps([ids for ids, _ in started], writers, max_new_tokens, Sampling.of(sampling)):
            pass
        answers = [writer.finish() for writer in writers]
        silent = (one for one, own in zip(prompts, answers, strict=True) if own.finish_reason == "end" and not own.text)
        if any(isinstance(one, str) for one in silent) and self.tokenizer.chat_template:
            warnings.warn(
                "the model added nothing to this plain text; to ask it something, give chat messages such as "
                "[{'role': 'user', 'content': text}]",
                stacklevel=2,
            )
        return answers if several else answers[0]

    def stream(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, stop: str | Sequence[str] = (), **sampling: Any
    ) -> TextStream:
        """The new text, piece by piece."""
        ids, writer = self._start(prompt, stop)
        return TextStream(writer, self._steps([ids], [writer], max_new_tokens, Sampling.of(sampling)))

    def tokens(
        self, ids: Any, max_new_tokens: int | None = None, ignore_eos: bool = False, **sampling: Any
    ) -> list[Any]:
        """The ids that follow `ids`, up to an end token, which is left out. A list of lists gives a list of lists."""
        several = isinstance(ids, list | tuple | np.ndarray | jax.Array) and len(ids) > 0 and np.ndim(ids[0]) > 0
        prompts = list(ids) if several else [ids]
        ends = dict.fromkeys(() if ignore_eos else self._checkpoint.end_tokens, "end")
        writers = [Writer([], lambda _: "", ends, ()) for _ in prompts]
        for _ in self._steps(prompts, writers, max_new_tokens, Sampling.of(sampling)):
            pass
        return [writer.tokens for writer in writers] if several else writers[0].tokens

    def logits(self, ids: Any) -> jax.Array:
        """`float32[len(ids), vocabulary]`: row i scores the token after `ids[i]`."""
        return self._engine.logits(self._checked(ids, 0))

    def _start(self, prompt: Prompt, stop: str | Sequence[str] | None) -> tuple[list[int], Writer]:
        stops = [valid_text(text, "a stop string") for text in ([stop] if isinstance(stop, str) else stop or ())]
        if "" in stops:
            raise ValueError("a stop string must not be empty")
        with self._encoding:
            ids = self._encode(prompt)
        if not ids:
            raise ValueError("the prompt is empty, and the model needs a token to go on from")
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # A special token has no text in which to find a stop string.
        added = self.tokenizer.added_tokens_decoder if stops else {}
        ends = {id: "stop" for id, token in added.items() if token.content in stops}
        ends |= dict.fromkeys(self._checkpoint.end_tokens or [self.tokenizer.eos_token_id], "end")
        # An answer in a chat is a text of its own, where plain text goes on from the prompt's last word.
        return ids, Writer(ids if isinstance(prompt, str) else [], decode, ends, stops)

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(valid_text(prompt, "the prompt"), verbose=False)["input_ids"])
        if not _is_chat(prompt):
            raise TypeError(f"a prompt is text or a list of messages with 'role' and 'content', not {prompt!r:.80}")
        if not self.tokenizer.chat_template:
            raise ValueError("this model has no chat template, so its prompts must be plain text")
        messages = [{**message, "content": _content(message)} for message in prompt]
        try:
            return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error

    def _steps(
        self, prompts: list[Any], writers: list[Writer], max_new_tokens: int | None, sampling: Sampling
    ) -> Generator[None, None, None]:
        """Checks every prompt at once, and computes as it is iterated."""
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens, least=0)
        room = (min(256, max(self.max_seq_len - np.size(ids), 1)) for ids in prompts)
        counts = [fits if max_new_tokens is None else max_new_tokens for fits in room]
        prompts, size = list(map(self._checked, prompts, counts)), self._engine.max_batch

        def batches() -> Generator[None, None, None]:
            for first in range(0, len(prompts), size):
                some, own = slice(first, first + size), writers[first : first + size]
                yield from self._engine.decode(prompts[some], counts[some], sampling, [writer.add for writer in own])

        return batches()

    def _checked(self, ids: Any, new_tokens: int) -> np.ndarray:
        prompt = known_indices("generate", "token ids", ids, 0, self._checkpoint.config.vocabulary - 1)
        if prompt.ndim != 1 or prompt.size == 0:
            raise ValueError(f"a prompt must be one sequence that is not empty, and its shape is {list(prompt.shape)}")
        if len(prompt) + new_tokens > self.max_seq_len:
            raise ValueError(
                f"a prompt of {len(prompt)} tokens and {new_tokens} new ones do not fit a cache of "
                f"{self.max_seq_len}; {self._advice}"
            )
        return prompt


def _is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    )


def _content(message: Mapping[str, Any]) -> str:
    # An assistant's turn that only calls tools has none, which many templates would write as "None".
    if message.get("content") is None and message["role"] == "assistant":
        return ""
    return valid_text(message.get("content"), "a message's content")
