"""`text_generation`: a language model on packed weights, from its name."""

import dataclasses
import functools
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxaccel.checkpoints.loading import Loader, open_checkpoint
from jaxaccel.checkpoints.source import Checkpoint
from jaxaccel.display.terminal import warn
from jaxaccel.formats.spec import Activations
from jaxaccel.kernels.checks import Implementation, check_count, check_implementation
from jaxaccel.models.config import DecoderConfig
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.settings import Weights
from jaxaccel.pipeline.stages import Stage
from jaxaccel.runtime.config import Runtime
from jaxaccel.runtime.executor import Executor
from jaxaccel.runtime.offload import OffloadStore
from jaxaccel.text import passes
from jaxaccel.text.chat import Chat, Tool, encode_chat, is_chat, is_continued, template_arguments, turn_ends
from jaxaccel.text.constraints import Constraints
from jaxaccel.text.engine import Engine, TokenChoice
from jaxaccel.text.inputs import Tokenizing, listed, token_ids, valid_text
from jaxaccel.text.sampling import Sampling
from jaxaccel.text.streaming import FinishReason, Generation, TextStream, Writer
from jaxaccel.text.templates import RENDERER

LONGEST_SEQUENCE = 1 << 24
"""Past it, float32 cannot tell positions apart."""
Prompt = str | Chat
_PROMPT = "a prompt is text or a list of messages with 'role' and 'content'"


@dataclasses.dataclass(frozen=True)
class _Request:
    """The options of one call, which all its prompts share. Without `end_tokens`, the model's own hold."""

    choice: TokenChoice
    stops: list[str]
    end_tokens: frozenset[int] | None
    template_arguments: dict[str, Any]

    def end_tokens_or(self, default: frozenset[int]) -> frozenset[int]:
        return default if self.end_tokens is None else self.end_tokens


def text_generation(
    model: str | os.PathLike[str],
    weights: Weights = "auto",
    max_seq_len: int = 2048,
    *,
    runtime: Runtime | None = None,
    implementation: Implementation | None = None,
    progress: bool = False,
    pipeline: Stage | None = None,
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    calibration: Iterable[str] | None = None,
    max_bytes: int | None = None,
    kv_cache: bool | None = None,
) -> "TextGenerator":
    """Loads a language model, packing each weight as it is read.

    Args:
      model: a name on the Hugging Face Hub, which for GGUF ends in a type as in `"owner/repository:Q4_K_M"`; a
        checkpoint folder; a `.gguf` file; or a folder from `jaxaccel quantize`.
      weights: a packed format, `"auto"`, `"float32"`, `"bfloat16"` or `"float16"`. With a format under 8 bits the
        embedding table is int8. `"auto"` keeps the weights of a GGUF file or a packed folder as they are.
      max_seq_len: the most tokens that a prompt and its answer may have together.
      runtime: the device or a mesh of them, and how to run there.
      implementation: as for `matmul`.
      progress: whether to show a bar on standard error while loading.
      pipeline: stages of your own, in place of an `inference_pipeline` of `weights` and the arguments below.
      rules: from a pattern of paths to the format of those weights, or to None to leave them in float.
      exclude: patterns of the paths to leave in float.
      activations: `"int8"` or `"float"` for every packed product. By default the measured error decides.
      calibration: typical texts to round the weights against.
      max_bytes: chooses the formats that give the least error within this size.
      kv_cache: False keeps no keys and values, and reads the whole text again for each token.

    Returns:
      A `TextGenerator`, which needs none of the model's files any more.

    Raises:
      ValueError: if the model is not found, is no language model, or has a setting that is not supported.
      TypeError: if `rules` is not a mapping, a glob is not a string, or `runtime` is not a `Runtime`.
      FileNotFoundError: if `model` is the path of a GGUF file that does not exist.
      ImportError: if the model needs a package of the `text` extra, and it is not installed.
    """
    check_implementation("text_generation", implementation)
    check_count("max_seq_len", max_seq_len, least=1, most=LONGEST_SEQUENCE)
    if pipeline is None:
        pipeline = inference_pipeline(
            weights,
            rules=rules,
            exclude=exclude,
            activations=activations,
            calibration=calibration,
            max_bytes=max_bytes,
            kv_cache=kv_cache,
            max_seq_len=max_seq_len,
        )
    elif (
        weights != "auto"
        or rules
        or exclude
        or any(x is not None for x in (activations, calibration, max_bytes, kv_cache))
    ):
        raise ValueError("with pipeline=, give weights and the other settings to its inference stage")
    executor = Executor(runtime)
    checkpoint = open_checkpoint(model)
    if not isinstance(checkpoint.config, DecoderConfig):
        kind = "an embedding model" if checkpoint.config.sentence_embedding else "a classifier"
        raise ValueError(f"{model} is {kind}, and cannot generate text")
    generator = TextGenerator(checkpoint, Loader(checkpoint, pipeline, progress), executor, max_seq_len, implementation)
    generator.report.warn()
    return generator


class TextGenerator(Tokenizing):
    """Continues plain text, or answers a list of chat messages. Make one with `text_generation`.

    A prompt that starts like the last one, or like that and its answer, is read only from where they differ.

    Attributes:
      max_seq_len: the most tokens that a prompt and its answer may have together.
      graph: the decoder's graph, after the stages.
      report: each weight's format, size and error.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        loader: Loader,
        executor: Executor,
        max_seq_len: int,
        implementation: Implementation | None,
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
        offload = None if placement == "device" else OffloadStore(placement == "disk", executor.device)
        if executor.group:
            model = loader.divided_model(executor.group, implementation)
        else:
            model = loader.model(executor.device, implementation, offload)
        self.graph = loader.graph
        self.report = loader.report
        config = model.config
        limits = {
            "raise max_seq_len or ask for fewer": loader.settings.max_seq_len or max_seq_len,
            "the model has no more positions": config.positions,
            "that is a sliding window, and the checkpoint does not say which layers have it": config.token_limit,
        }
        self.max_seq_len, self._advice = min((limit, advice) for advice, limit in limits.items() if limit)
        run = passes.Streamed(model, executor, offload) if offload else passes.Resident(model, executor)
        self._engine = Engine(model, run, self.max_seq_len, loader.settings.kv_cache is not False, executor)

    @overload
    def __call__(  # type: ignore[overload-overlap]  # A string is an iterable of strings.
        self,
        prompt: Prompt,
        max_new_tokens: int | None = ...,
        *,
        stop: str | Sequence[str] = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        min_p: float | None = ...,
        repetition_penalty: float | None = ...,
        seed: int | None = ...,
        end_tokens: int | Sequence[int] | None = ...,
        tools: Sequence[Tool] | None = ...,
        enable_thinking: bool | None = ...,
        chat_template_kwargs: Mapping[str, Any] | None = ...,
    ) -> Generation: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        max_new_tokens: int | None = ...,
        *,
        stop: str | Sequence[str] = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        min_p: float | None = ...,
        repetition_penalty: float | None = ...,
        seed: int | None = ...,
        end_tokens: int | Sequence[int] | None = ...,
        tools: Sequence[Tool] | None = ...,
        enable_thinking: bool | None = ...,
        chat_template_kwargs: Mapping[str, Any] | None = ...,
    ) -> list[Generation]: ...
    def __call__(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_new_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        end_tokens: int | Sequence[int] | None = None,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generation | list[Generation]:
        """Continues a prompt, or each of a list of prompts, which gets what it would get alone.

        Args:
          prompt: text or a chat, or an iterable of those. A chat whose last message is the assistant's goes on in it.
          max_new_tokens: by default 256, or as many as fit.
          stop: strings at which to stop, beside the checkpoint's own. They are left out of the text.
          temperature: 0 always takes the likeliest token. That is the default, unless one of the next three is given.
          top_k: draws from so many of the likeliest tokens.
          top_p: then from the fewest of those that make up this share of their probability.
          min_p: then from those that are at least this share as likely as the likeliest.
          repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens so far.
            The default is the checkpoint's.
          seed: makes the draws repeatable.
          end_tokens: the ids that end the answer, in place of the model's own.
          tools: for the chat template: JSON schemas, or functions with type hints and docstrings.
          enable_thinking: for the chat template of a model that can reason before it answers.
          chat_template_kwargs: any other variables of the chat template.

        Returns:
          A `Generation`, or a list with one for each prompt.

        Raises:
          ValueError: if a prompt and its answer do not fit `max_seq_len`, or an option is out of its range.
          TypeError: if a prompt or an option has the wrong type.
          FloatingPointError: if the model's logits are not finite.
        """
        request = self._request(
            Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed),
            self._stops(stop),
            end_tokens,
            template_arguments(tools, enable_thinking, chat_template_kwargs),
        )
        given: Any = prompt if isinstance(prompt, str) else listed(prompt, _PROMPT)
        several = not (isinstance(given, str) or is_chat(given))
        prompts = given if several else [given]
        started = [self._start(one, request) for one in prompts]
        writers = [writer for _, writer in started]
        for _ in self._steps([ids for ids, _ in started], writers, max_new_tokens, request.choice):
            pass
        answers = [writer.finish() for writer in writers]
        pairs = zip(prompts, answers, strict=True)
        silent = (prompt for prompt, answer in pairs if answer.finish_reason == "end" and not answer.text)
        if any(isinstance(one, str) for one in silent) and self.tokenizer.chat_template:
            warn(
                "the model added nothing to this plain text; to ask it something, give chat messages such as "
                "[{'role': 'user', 'content': text}]"
            )
        return answers if several else answers[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        end_tokens: int | Sequence[int] | None = None,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> TextStream:
        """Continues one prompt, piece by piece.

        Args:
          prompt: text or a chat.
          max_new_tokens: by default 256, or as many as fit.
          stop: strings at which to stop, beside the checkpoint's own. They are left out of the text.
          temperature: 0 always takes the likeliest token. That is the default, unless one of the next three is given.
          top_k: draws from so many of the likeliest tokens.
          top_p: then from the fewest of those that make up this share of their probability.
          min_p: then from those that are at least this share as likely as the likeliest.
          repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens so far.
            The default is the checkpoint's.
          seed: makes the draws repeatable.
          end_tokens: the ids that end the answer, in place of the model's own.
          tools: for the chat template: JSON schemas, or functions with type hints and docstrings.
          enable_thinking: for the chat template of a model that can reason before it answers.
          chat_template_kwargs: any other variables of the chat template.

        Returns:
          An iterator over the pieces of new text.

        Raises:
          ValueError: if a prompt and its answer do not fit `max_seq_len`, or an option is out of its range.
          TypeError: if a prompt or an option has the wrong type.
          FloatingPointError: if the model's logits are not finite.
        """
        request = self._request(
            Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed),
            self._stops(stop),
            end_tokens,
            template_arguments(tools, enable_thinking, chat_template_kwargs),
        )
        ids, writer = self._start(prompt, request)
        return TextStream(writer, self._steps([ids], [writer], max_new_tokens, request.choice))

    def tokens(
        self,
        ids: Any,
        max_new_tokens: int | None = None,
        ignore_eos: bool = False,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        end_tokens: int | Sequence[int] | None = None,
    ) -> list[Any]:
        """Continues token ids.

        Args:
          ids: one sequence of ids, or several.
          max_new_tokens: by default 256, or as many as fit.
          ignore_eos: whether to go on past end tokens and the checkpoint's stop strings.
          temperature: 0 always takes the likeliest token. That is the default, unless one of the next three is given.
          top_k: draws from so many of the likeliest tokens.
          top_p: then from the fewest of those that make up this share of their probability.
          min_p: then from those that are at least this share as likely as the likeliest.
          repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens so far.
            The default is the checkpoint's.
          seed: makes the draws repeatable.
          end_tokens: the ids that end the answer, in place of the model's own.

        Returns:
          The new ids, up to an end token, which is left out. Several sequences give a list of such lists.

        Raises:
          ValueError: if a prompt and its answer do not fit `max_seq_len`, or an option is out of its range.
          TypeError: if a prompt or an option has the wrong type.
          FloatingPointError: if the model's logits are not finite.
        """
        if ignore_eos and end_tokens is not None:
            raise ValueError("ignore_eos=True goes on past every end token, so it takes no end_tokens")
        stops = [] if ignore_eos else self._stops(())
        request = self._request(
            Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed), stops, end_tokens, {}
        )
        ids = np.asarray(ids) if isinstance(ids, jax.Array) else ids
        ids = listed(ids, "token ids must be a sequence of integers, or several")
        several = len(ids) > 0 and _is_sequence(ids[0])
        prompts = [token_ids("generate", one, self._vocabulary) for one in (ids if several else [ids])]
        ends = () if ignore_eos else request.end_tokens_or(self._end_tokens)
        if stops and self._tokenizer is None:
            raise ValueError(f"the checkpoint's stop_strings need a tokenizer ({self._failure}); pass ignore_eos=True")
        if stops:
            writers = [self._writer(prompt.tolist(), ends, stops) for prompt in prompts]
        else:
            writers = [Writer([], lambda _: "", dict.fromkeys(ends, "end"), ()) for _ in prompts]
        for _ in self._steps(prompts, writers, max_new_tokens, request.choice):
            pass
        return [writer.tokens for writer in writers] if several else writers[0].tokens

    def logits(self, ids: Any) -> jax.Array:
        """Scores the next token at each position of a sequence.

        Args:
          ids: one sequence of token ids.

        Returns:
          `float32[len(ids), vocabulary]`, in which row i scores the token after `ids[i]`.

        Raises:
          ValueError: if the sequence is empty or longer than `max_seq_len`, or an id is not in the vocabulary.
          TypeError: if `ids` is not a sequence of integers.
        """
        return self._engine.logits(self._checked(ids, 0))

    def _request(
        self, sampling: Sampling, stops: list[str], end_tokens: Any, template_arguments: dict[str, Any]
    ) -> _Request:
        if end_tokens is not None:
            given = end_tokens if _is_sequence(end_tokens) else [end_tokens]
            end_tokens = frozenset(token_ids("end_tokens", given, self._vocabulary).tolist())
        constraints = Constraints(
            self._decoding, self._end_tokens if end_tokens is None else end_tokens, self._vocabulary
        )
        penalty_window = 0
        if sampling.repetition_penalty is None:
            sampling = dataclasses.replace(sampling, repetition_penalty=self._decoding.repetition_penalty)
            penalty_window = self._decoding.repetition_window
        return _Request(TokenChoice(sampling, penalty_window, constraints), stops, end_tokens, template_arguments)

    def _stops(self, stop: str | Sequence[str] | None) -> list[str]:
        stop = () if stop is None else stop
        given = [stop] if isinstance(stop, str) else listed(stop, "stop must be text or a list of texts")
        stops = [valid_text(text, "a stop string") for text in given]
        if "" in stops:
            raise ValueError("a stop string must not be empty")
        return stops + self._decoding.stop_strings

    def _start(self, prompt: Prompt, request: _Request) -> tuple[list[int], Writer]:
        if not (isinstance(prompt, str) or is_chat(prompt)):
            raise TypeError(f"{_PROMPT}, not {prompt!r:.80}")
        with self._encoding:
            if isinstance(prompt, str):
                if request.template_arguments:
                    raise ValueError(f"{min(request.template_arguments)} is for a chat, and this prompt is plain text")
                ids = context = list(self.tokenizer(valid_text(prompt, "the prompt"), verbose=False)["input_ids"])
                ends = request.end_tokens_or(self._end_tokens)
            else:
                ids = encode_chat(
                    self.tokenizer, prompt, self._decoding.chat_starts_with_bos, request.template_arguments
                )
                # A new answer is a text of its own, where one that is continued goes on from its last word.
                context = ids if is_continued(prompt) and prompt[-1].get("content") else []
                ends = request.end_tokens_or(self._end_tokens.union(turn_ends(self.tokenizer)))
            # Some models mark a call of a tool with special tokens.
            writer = self._writer(context, ends, request.stops, shows_special="tools" in request.template_arguments)
        if not ids:
            raise ValueError("the prompt is empty, and the model needs a token to go on from")
        return ids, writer

    def _writer(
        self, context: list[int], end_tokens: Iterable[int], stops: list[str], shows_special: bool = False
    ) -> Writer:
        decode = functools.partial(
            self.tokenizer.decode, skip_special_tokens=not shows_special, clean_up_tokenization_spaces=False
        )
        # A special token has no text in which to find a stop string.
        added = self.tokenizer.added_tokens_decoder if stops else {}
        ends: dict[int, FinishReason] = {id: "stop" for id, token in added.items() if token.content in stops}
        ends |= dict.fromkeys(end_tokens, "end")
        return Writer(context, decode, ends, stops)

    def _steps(
        self, prompts: list[Any], writers: list[Writer], max_new_tokens: int | None, choice: TokenChoice
    ) -> Generator[None, None, None]:
        """Checks every prompt now, and returns an iterator that takes one step at a time."""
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


def _is_sequence(ids: Any) -> bool:
    return isinstance(ids, Iterable) and getattr(ids, "ndim", 1) > 0
