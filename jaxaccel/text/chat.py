"""From chat messages to token ids."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxaccel.checkpoints.end_texts import end_texts
from jaxaccel.checkpoints.source import require
from jaxaccel.display.terminal import warn
from jaxaccel.text.inputs import listed, valid_text
from jaxaccel.text.templates import RENDERER

Chat = Sequence[Mapping[str, Any]]
Tool = Mapping[str, Any] | Callable[..., Any]


def is_chat(prompt: object) -> bool:
    """Returns whether `prompt` is a list of messages."""
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    )


def is_continued(chat: Chat) -> bool:
    """Returns whether the last message is the start of the answer. A turn that has called tools is complete."""
    return bool(chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls"))


def template_arguments(
    tools: Sequence[Tool] | None, enable_thinking: bool | None, others: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns the variables for a chat template as plain data, with a JSON schema for each tool that is a function."""
    if not isinstance(others, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, not {type(others).__name__}")
    if not isinstance(enable_thinking, bool | None):
        raise TypeError(f"enable_thinking must be True or False, not {enable_thinking!r:.80}")
    arguments = dict(others or {})
    if enable_thinking is not None:
        arguments["enable_thinking"] = enable_thinking
    if tools is not None:
        arguments["tools"] = tools
    if arguments.get("tools") is not None:
        arguments["tools"] = [_schema(tool) for tool in listed(arguments["tools"], "tools must be a list")] or None
    plain: dict[str, Any] = json.loads(_as_json(arguments, "a template argument"))
    return {name: value for name, value in plain.items() if value is not None}


def encode_chat(tokenizer: Any, chat: Chat, starts_with_bos: bool, arguments: Mapping[str, Any]) -> list[int]:
    """Returns the ids that transformers' pipeline would, after a BOS token if that is asked for and they have none."""
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template, so its prompts must be plain text")
    messages = _as_json(list(map(_checked, chat)), "a message")
    template = tokenizer.get_chat_template(tools=arguments.get("tools"))
    _check_arguments(tokenizer, template, arguments)
    options = {
        **arguments,
        "continue_final_message": is_continued(chat),
        "add_generation_prompt": not is_continued(chat),
    }
    if getattr(tokenizer, "sanitize_control_tokens", False):  # Then rendering and tokenizing are one step.
        ids = RENDERER.render(tokenizer, messages, options | {"return_dict": False})
    else:
        options = {**tokenizer.special_tokens_map, **options, "chat_template": template, "tokenize": False}
        text = valid_text(RENDERER.render(None, messages, options), "what the model's chat template writes")
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if starts_with_bos and ids[:1] != [tokenizer.bos_token_id]:
        return [tokenizer.bos_token_id, *ids]
    return list(ids)


def turn_ends(tokenizer: Any) -> list[int]:
    """Returns the known end tokens that the template writes. A fine-tuned model often names only its base model's."""
    template = tokenizer.get_chat_template()
    added = tokenizer.get_added_vocab()
    return [added[text] for text in end_texts(added) if text in template]


def _check_arguments(tokenizer: Any, template: str, arguments: Mapping[str, Any]) -> None:
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
    for name in arguments:
        if name in reserved:
            raise ValueError(f"{name!r} is an option of transformers, and no variable for a chat template")
        if not re.search(rf"(?<![\w.'\"]){re.escape(name)}\b", template):  # not as a message's key
            warn(f"the model's chat template does not read {name!r}, so that has no effect")


def _schema(tool: object) -> Any:
    if isinstance(tool, Mapping):
        return tool
    if not callable(tool):
        raise TypeError(f"a tool must be a JSON schema or a function, not {type(tool).__name__}")
    describe = require("transformers.utils").get_json_schema
    try:
        return describe(tool)
    except Exception as error:  # transformers raises types of its own.
        raise ValueError(f"a function needs type hints and a Google-style docstring to be a tool: {error}") from error


def _checked(message: Mapping[str, Any]) -> dict[str, Any]:
    role = valid_text(message["role"], "a message's role")
    content = message.get("content")
    # An assistant's turn that only calls tools has none, which many templates would write as "None".
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(map(_text_of_part, content))
    return {**message, "content": valid_text(content, "a message's content")}


def _text_of_part(part: object) -> str:
    if not isinstance(part, Mapping):
        raise TypeError(f"a part of a message's content must be a dict with 'type' and 'text', not {part!r:.80}")
    if part.get("type") != "text":
        raise ValueError(
            f"a part of a message's content has the type {part.get('type')!r:.80}; only 'text' is supported"
        )
    return valid_text(part.get("text"), "the 'text' of a part of a message's content")


def _as_json(data: Any, name: str) -> str:
    def convert(value: Any) -> Any:
        """Converts the objects that transformers takes inside a message, such as a client library's tool calls."""
        if isinstance(value, Mapping):
            return dict(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.asdict(value)
        for method in ("model_dump", "tolist"):
            if hasattr(value, method):
                return getattr(value, method)()
        raise TypeError(f"{name} may hold only text, numbers, lists and dicts, not {type(value).__name__}")

    return valid_text(json.dumps(data, ensure_ascii=False, default=convert), name)
