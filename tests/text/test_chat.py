import concurrent.futures
import dataclasses
import shutil
import sys

import pytest

import jaxaccel as ja
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.loading import open_checkpoint, write_packed
from jaxaccel.text.chat import encode_chat, template_arguments
from jaxaccel.text.templates import RENDERER
from tests import one_word, raw_gguf
from tests.one_word import WORDS

QUESTION = {"role": "user", "content": "yes no"}
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def words(chat, template=one_word.TEMPLATE, arguments=None, **options):
    ids = encode_chat(one_word.tokenizer(template, **options), chat, False, arguments or {})
    return " ".join(WORDS[id] for id in ids)


def gguf(folder, architecture="llama", **changes):
    settings, tokenizer, tensors = raw_gguf.parts(architecture)
    given = settings | tokenizer | {f"tokenizer.{key}": value for key, value in changes.items()}
    raw_gguf.write(folder / "m.gguf", [item for item in given.items() if item[1] is not None], tensors)
    return folder / "m.gguf"


def chat_ids(model):
    checkpoint = open_checkpoint(model)
    chat = [{"role": "user", "content": "c"}]
    return encode_chat(checkpoint.tokenizer(), chat, checkpoint.decoding.chat_starts_with_bos, {})


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (QUESTION, "user yes no <|im_end|> assistant"),
        ({"role": "assistant", "content": "no yes"}, "assistant no yes"),
        ({"role": "assistant", "content": ""}, "assistant"),
        ({"role": "assistant", "content": None}, "assistant"),
        ({"role": "assistant", "tool_calls": [{"name": "f"}]}, "assistant <|im_end|> assistant"),
    ],
)
def test_a_last_turn_of_the_assistant_is_continued_unless_it_called_tools(last, expected):
    assert words([QUESTION, last]) == f"user yes no <|im_end|> {expected}"


@pytest.mark.slow
def test_a_continued_answer_is_that_of_transformers_ids_and_keeps_its_first_space(hub_model):
    generate = ja.text_generation(hub_model, "float32", 128)
    chat = [{"role": "user", "content": "Where is the Louvre?"}, {"role": "assistant", "content": "It is in"}]
    ids = generate.tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)
    answer = generate(chat, 4)
    assert answer.tokens == generate.tokens(ids, 4) and answer.text.startswith(" ")


def test_a_template_gets_special_tokens_and_the_objects_in_a_message():
    call = dataclasses.make_dataclass("Call", ["name"])("yes")
    chat = [QUESTION | {"calls": (call,)}]
    assert words(chat, "{{ bos_token }} {{ messages[0].calls[0].name }}") == "<s> yes"
    with pytest.raises(TypeError, match="only text, numbers, lists and dicts, not object"):
        words([QUESTION | {"calls": object()}])


def test_a_template_gets_tools_and_its_other_variables():
    def yes(city: str):
        """Finds the weather.

        Args:
            city: where.
        """

    template = "{% for t in tools %}{{ t.function.name }} {% endfor %}{{ 'user' if enable_thinking else mood }}"
    tools = [yes, {"type": "function", "function": {"name": "no"}}]
    assert words([QUESTION], template, template_arguments(tools, True, None)) == "yes no user"
    assert words([QUESTION], template, template_arguments(tools[:1], False, {"mood": "no"})) == "yes no"
    assert words([QUESTION], {"default": "user", "tool_use": template}, template_arguments(tools, None, {})) == "yes no"
    with pytest.warns(UserWarning, match="does not read 'tools'"):
        words([QUESTION], "{{ messages[0]['tools'] }}{{ messages[0].tools }}", template_arguments(tools, None, None))
    with pytest.raises(ValueError, match="'tokenize' is an option of transformers"):
        words([QUESTION], arguments={"tokenize": True})
    with pytest.raises(ValueError, match="needs type hints and a Google-style docstring"):
        template_arguments([lambda city: None], None, None)
    with pytest.raises(TypeError, match="tools must be a list, not dict"):
        template_arguments(tools[1], None, None)


def test_content_may_be_a_list_of_text_parts():
    parts = [{"type": "text", "text": "yes n"}, {"type": "text", "text": "o"}]
    assert words([QUESTION | {"content": parts}]) == words([QUESTION])
    with pytest.raises(ValueError, match="the type 'image_url'; only 'text'"):
        words([QUESTION | {"content": [*parts, {"type": "image_url", "image_url": "cat.png"}]}])


def test_a_call_takes_template_arguments_and_end_tokens_of_its_own(tmp_path):
    template = "{{ raise_exception('thinks') if enable_thinking and not tools }}" + one_word.TEMPLATE
    generate = ja.text_generation(one_word.write(tmp_path, "<|im_end|>", template=template), "float32")
    assert generate([QUESTION], 2, enable_thinking=False).finish_reason == "end"
    assert generate([QUESTION], 2, end_tokens=[WORDS.index("no")]).tokens == [3, 3] == generate.tokens([1], 2)
    assert generate.tokens([1], 2, end_tokens=3) == []
    texts = [generate([QUESTION], 1, end_tokens=(), tools=tools).text for tools in (None, [{"name": "f"}])]
    assert texts == ["", "<|im_end|>"]
    with pytest.raises(ValueError, match="thinks"):
        generate.stream([QUESTION], enable_thinking=True)
    with pytest.raises(ValueError, match="enable_thinking is for a chat"):
        generate("yes", enable_thinking=False)
    with pytest.raises(ValueError, match="end_tokens: token ids must lie from 0 to 8"):
        generate("yes", end_tokens=9)


def test_a_tokenizer_that_sanitizes_messages_still_does():
    if not hasattr(one_word.tokenizer(), "sanitize_control_tokens"):
        pytest.skip("this version of transformers cannot sanitize")
    chat = [{"role": "user", "content": "yes <control>"}]
    for sanitizes, expected in [(False, [7, len(WORDS)]), (True, [7, 0])]:
        tokenizer = one_word.tokenizer(CONTENTS, sanitize_control_tokens=sanitizes)
        tokenizer.add_tokens(["<control>"], special_tokens=True)
        assert encode_chat(tokenizer, chat, False, {}) == expected


@pytest.mark.parametrize(
    ("architecture", "template", "adds", "count"),
    [
        ("llama", CONTENTS, True, 1),
        ("llama", "{{ bos_token }}" + CONTENTS, True, 1),
        ("llama", CONTENTS, None, 1),
        ("llama", CONTENTS, False, 0),
        ("qwen2", CONTENTS, True, 1),
        ("qwen2", CONTENTS, None, 0),
    ],
)
def test_a_gguf_chat_has_one_bos_if_the_file_asks_for_it(tmp_path, architecture, template, adds, count):
    ids = chat_ids(gguf(tmp_path, architecture, chat_template=template, **{"ggml.add_bos_token": adds}))
    assert ids[:count] == [1] * count and 1 not in ids[count:]


@pytest.mark.slow
def test_a_packed_gguf_file_keeps_its_bos_and_its_end_tokens(tmp_path):
    file = gguf(tmp_path, chat_template=CONTENTS, **{"ggml.eot_token_id": 9})
    write_packed(file, tmp_path / "packed", "auto")
    assert chat_ids(tmp_path / "packed") == chat_ids(file) == [1, 5, 9]
    assert open_checkpoint(tmp_path / "packed").end_tokens == {2, 9}


@pytest.mark.parametrize(
    ("texts", "named", "ends"),
    [
        (["<end_of_turn>", "<EOT>", "<|file_sep|>", "<start_of_turn>"], {}, {0, 1, 2}),
        (["<|fim_pad|>", "<|repo_name|>", "x", "y"], {"fim_pad_token_id": 2, "eom_token_id": 3}, {1, 2, 3}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {1, 2}),
        (["<|end|>", "x", "y"], {"eos_token_ids": [2]}, {0, 2}),
    ],
)
def test_a_gguf_file_ends_on_the_tokens_that_it_names_and_those_known_by_text(tmp_path, texts, named, ends):
    own = {"tokens": texts, "eos_token_id": None} | named
    assert GGUF(gguf(tmp_path, "qwen2", **{f"ggml.{key}": value for key, value in own.items()})).end_tokens == ends


def test_an_end_token_that_a_file_marks_as_plain_text_is_still_one_id(tmp_path):
    tokens = raw_gguf.parts("qwen2")[1]["tokenizer.ggml.tokens"]
    file = gguf(tmp_path, "qwen2", **{"ggml.tokens": [*tokens[:7], "<|im_end|>", *tokens[7:]]})
    assert GGUF(file).tokenizer()("<|im_end|>")["input_ids"] == [1, 7]


@pytest.mark.parametrize(
    ("says", "options", "reasons"),
    [
        pytest.param("<|eot_id|>", {"eos_token": "<|eot_id|>"}, ["end", "end"], id="the tokenizer's"),
        pytest.param("<|im_end|>", {}, ["end", "length"], id="the template's", marks=pytest.mark.slow),
        pytest.param("<|eot_id|>", {}, ["length", "length"], id="nobody's", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:the model added nothing")
def test_an_end_token_counts_although_the_configuration_names_another(tmp_path, says, options, reasons):
    generate = ja.text_generation(one_word.write(tmp_path, says, **options), "float32", 64)
    assert [generate(prompt, 3).finish_reason for prompt in ([QUESTION], "yes")] == reasons


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must \x1b alternate') }}", r"refuses these messages: roles must \\x1b alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "refuses these messages: maximum recursion"),
        ("{{ 'yes ' * 300000 }}", "adds more than the limit of 1,048,576 characters"),
        pytest.param(
            "{{ (messages[0].content * 10**8) | length }}",
            "needs more memory than the limit of 256 MiB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory needs Linux"),
        ),
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "runs for longer than the limit of 5 seconds",
            marks=pytest.mark.slow,
        ),
        pytest.param("{{ 7 ** (10 ** 8) > 0 }}", "runs for longer than the limit of 5 seconds", marks=pytest.mark.slow),
    ],
)
def test_a_template_past_a_limit_is_refused_and_the_next_one_works(template, message):
    with pytest.raises(ValueError, match=f"the model's chat template {message}"):
        words([QUESTION], template)
    assert words([QUESTION], CONTENTS) == "yes no"


def test_chats_from_several_threads_do_not_mix():
    texts = [" ".join(["yes"] * count) for count in range(1, 13)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: words([QUESTION | {"content": text}], CONTENTS), texts)) == texts


@pytest.mark.slow
def test_where_no_process_can_start_only_chats_fail(tmp_path, monkeypatch):
    RENDERER.stop()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    generate = ja.text_generation(one_word.write(tmp_path, "yes"), "float32", 64)
    assert generate("no", 1).text == " yes"
    with pytest.raises(OSError, match="no-python"):
        generate([QUESTION], 1)


@pytest.mark.slow
def test_templates_run_after_the_working_folder_is_gone(tmp_path, monkeypatch):
    tokenizer = one_word.tokenizer(CONTENTS)
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    shutil.rmtree(tmp_path / "gone")
    RENDERER.stop()
    assert encode_chat(tokenizer, [QUESTION], False, {}) == [7, 8]
