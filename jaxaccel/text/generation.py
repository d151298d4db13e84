"""`text_generation`: a language model on packed weights, from its name."""

import dataclasses
import functools
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxaccel.checkpoints.loading import Loader, open_checkpoint
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.display.terminal import warn
from jaxaccel.kernels.checks import check_count, check_implementation
from jaxaccel.models.config import DecoderConfig
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.stages import Stage
from jaxaccel.runtime.config import Executor, Runtime
from jaxaccel.runtime.shelf import Shelf
from jaxaccel.text import passes
from jaxaccel.text.chat import Chat, encode_chat, is_chat, is_continued, turn_ends
from jaxaccel.text.constraints import Constraints
from jaxaccel.text.engine import Choice, Engine
from jaxaccel.text.inputs import Tokenizing, listed, token_ids, valid_text
from jaxaccel.text.sampling import Sampling
from jaxaccel.text.streaming import Generation, TextStream, Writer
from jaxaccel.text.templates import RENDERER

LONGEST_SEQUENCE = 1 << 24
"""Past it, float32 cannot tell positions apart."""
Prompt = str | Chat
_PROMPT = "a prompt is text or a list of messages with 'role' and 'content'"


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
      runtime: the device or a mesh of them, and how to run there.
      implementation: as for `matmul`.
      progress: whether to show a bar on standard error while loading.
      pipeline: stages of your own, in place of `inference_pipeline(weights, max_seq_len=max_seq_len, **settings)`.
      **settings: `rules`, `exclude`, `activations`, `max_bytes` and `kv_cache`, as for `stages.inference`, and
        `calibration`, which is a list of texts to round the weights against.

    Returns:
      A `TextGenerator`, which needs none of the model's files any more.
    """
    check_implementation("text_generation", implementation)
    check_count("max_seq_len", max_seq_len, least=1, most=LONGEST_SEQUENCE)
    if pipeline is None:
        pipeline = inference_pipeline(weights, max_seq_len=max_seq_len, **settings)
    elif settings or weights != "auto":
        raise ValueError("with pipeline=, give weights and the other settings to its inference stage")
    executor = Executor(runtime)
    checkpoint = open_checkpoint(model)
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
        self._decoding = checkpoint.decoding
        self._vocabulary = checkpoint.config.vocabulary
        self._end_tokens = checkpoint.end_tokens
        if self._tokenizer is not None:
            self._end_tokens |= {self._tokenizer.eos_token_id} - {None}
            if self._tokenizer.chat_template:
                RENDERER.start()  # It gets ready while the weights load.
        placement = executor.runtime.placement
        shelf = None if placement == "device" else Shelf(placement == "disk", executor.device)
        if executor.group:
            model = loader.divided_model(executor.group, implementation)
        else:
            model = loader.model(executor.device, implementation, shelf)
        self.graph = loader.graph
        self.report = loader.report
        config = model.config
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
          prompt: text or a chat, or an iterable of those. A chat whose last message is the assistant's goes on in it.
          max_new_tokens: by default 256, or as many as fit.
          stop: strings at which to stop, beside the checkpoint's own. They are left out of the text.
          temperature: 0 always takes the likeliest token. That is the default, unless `top_k` or `top_p` is given.
          top_k: draws from so many of the likeliest tokens.
          top_p: then from the fewest of those that make up this share of their probability.
          repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens so far.
            The default is the checkpoint's.
          seed: makes the draws repeatable.

        Returns:
          A `Generation`, or a list with one for each prompt.
        """
        if not isinstance(prompt, str):
            prompt = listed(prompt, _PROMPT)
        several = not (isinstance(prompt, str) or is_chat(prompt))
        prompts = prompt if several else [prompt]
        stops = self._stops(stop)
        started = [self._start(one, stops) for one in prompts]
        writers = [writer for _, writer in started]
        for _ in self._steps([ids for ids, _ in started], writers, max_new_tokens, sampling):
            pass
        answers = [writer.finish() for writer in writers]
        silent = (one for one, own in zip(prompts, answers, strict=True) if own.finish_reason == "end" and not own.text)
        if any(isinstance(one, str) for one in silent) and self.tokenizer.chat_template:
            warn(
                "the model added nothing to this plain text; to ask it something, give chat messages such as "
                "[{'role': 'user', 'content': text}]",
                stacklevel=2,
            )
        return answers if several else answers[0]

    def stream(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, stop: str | Sequence[str] = (), **sampling: Any
    ) -> TextStream:
        """Returns the new text of one prompt, piece by piece. The arguments are those of a call."""
        ids, writer = self._start(prompt, self._stops(stop))
        return TextStream(writer, self._steps([ids], [writer], max_new_tokens, sampling))

    def tokens(
        self, ids: Any, max_new_tokens: int | None = None, ignore_eos: bool = False, **sampling: Any
    ) -> list[Any]:
        """Continues token ids. The other arguments are those of a call.

        Args:
          ids: one sequence of ids, or several.
          max_new_tokens: by default 256, or as many as fit.
          ignore_eos: whether to go on past end tokens and the checkpoint's stop strings.

        Returns:
          The new ids, up to an end token, which is left out. Several sequences give a list of such lists.
        """
        ids = np.asarray(ids) if isinstance(ids, jax.Array) else ids
        ids = listed(ids, "token ids must be a sequence of integers, or several")
        several = len(ids) > 0 and isinstance(ids[0], Iterable) and getattr(ids[0], "ndim", 1) > 0
        prompts = [token_ids("generate", one, self._vocabulary) for one in (ids if several else [ids])]
        ends = () if ignore_eos else self._end_tokens
        stops = [] if ignore_eos else self._stops(())
        if stops and self._tokenizer is None:
            raise ValueError(f"the checkpoint's stop_strings need a tokenizer ({self._failure}); pass ignore_eos=True")
        if stops:
            writers = [self._writer(prompt.tolist(), ends, stops) for prompt in prompts]
        else:
            writers = [Writer([], lambda _: "", dict.fromkeys(ends, "end"), ()) for _ in prompts]
        for _ in self._steps(prompts, writers, max_new_tokens, sampling):
            pass
        return [writer.tokens for writer in writers] if several else writers[0].tokens

    def logits(self, ids: Any) -> jax.Array:
        """Returns `float32[len(ids), vocabulary]`, in which row i scores the token after `ids[i]`."""
        return self._engine.logits(self._checked(ids, 0))

    def _stops(self, stop: str | Sequence[str] | None) -> list[str]:
        stop = () if stop is None else stop
        given = [stop] if isinstance(stop, str) else listed(stop, "stop must be text or a list of texts")
        stops = [valid_text(text, "a stop string") for text in given]
        if "" in stops:
            raise ValueError("a stop string must not be empty")
        return stops + self._decoding.stop_strings

    def _start(self, prompt: Prompt, stops: list[str]) -> tuple[list[int], Writer]:
        if not (isinstance(prompt, str) or is_chat(prompt)):
            raise TypeError(f"{_PROMPT}, not {prompt!r:.80}")
        with self._encoding:
            if isinstance(prompt, str):
                ids = list(self.tokenizer(valid_text(prompt, "the prompt"), verbose=False)["input_ids"])
                writer = self._writer(ids, self._end_tokens, stops)
            else:
                ids = encode_chat(self.tokenizer, prompt, self._decoding.chat_starts_with_bos)
                # A new answer is a text of its own, where one that is continued goes on from its last word.
                context = ids if is_continued(prompt) and prompt[-1].get("content") else []
                writer = self._writer(context, self._end_tokens.union(turn_ends(self.tokenizer)), stops)
        if not ids:
            raise ValueError("the prompt is empty, and the model needs a token to go on from")
        return ids, writer

    def _writer(self, context: list[int], end_tokens: Iterable[int], stops: list[str]) -> Writer:
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # A special token has no text in which to find a stop string.
        added = self.tokenizer.added_tokens_decoder if stops else {}
        ends = {id: "stop" for id, token in added.items() if token.content in stops}
        return Writer(context, decode, ends | dict.fromkeys(end_tokens, "end"), stops)

    def _choice(self, options: dict[str, Any]) -> Choice:
        sampling = Sampling.of(options)
        constraints = Constraints(self._decoding, self._end_tokens, self._vocabulary)
        if sampling.repetition_penalty is not None:
            return Choice(sampling, 0, constraints)
        sampling = dataclasses.replace(sampling, repetition_penalty=self._decoding.repetition_penalty)
        return Choice(sampling, self._decoding.repetition_window, constraints)

    def _steps(
        self, prompts: list[Any], writers: list[Writer], max_new_tokens: int | None, options: dict[str, Any]
    ) -> Generator[None, None, None]:
        """Checks every prompt at once, and computes as it is iterated."""
        choice = self._choice(options)
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens, least=0)
        room = (min(256, max(self.max_seq_len - len(ids), 1)) for ids in prompts)
        counts = [fits if max_new_tokens is None else max_new_tokens for fits in room]
        prompts = list(map(self._checked, prompts, counts))
        size = self._engine.max_batch

        def batches() -> Generator[None, None, None]:
            for first in range(0, len(prompts), size):
                some = slice(first, first + size)
                receivers = [writer.add for writer in writers[some]]
                yield from self._engine.decode(prompts[some], counts[some], choice, receivers)

        return batches()

    def _checked(self, ids: Any, new_tokens: int) -> np.ndarray:
        prompt = token_ids("generate", ids, self._vocabulary)
        if prompt.size == 0:
            raise ValueError("a prompt must be a sequence that is not empty")
        if len(prompt) + new_tokens > self.max_seq_len:
            raise ValueError(
                f"a prompt of {len(prompt)} tokens and {new_tokens} new ones do not fit a cache of "
                f"{self.max_seq_len}; {self._advice}"
            )
        return prompt
