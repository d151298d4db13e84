import json

import pytest

from jaxaccel.checkpoints import gguf_tokenizer
from jaxaccel.checkpoints.folder import read_tokenizer
from jaxaccel.checkpoints.pre_tokenizers import PRE_TOKENIZERS
from tests.make_token_reference import PATH, SENTENCE_PIECES, SPACE, checksum, metadata, texts

CHECKSUMS = json.loads(PATH.read_text())


def build(name, changes=None):
    """A change to None removes the setting."""
    settings = metadata(name) | (changes or {})
    return gguf_tokenizer.build("m.gguf", {key: value for key, value in settings.items() if value is not None})


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, *SENTENCE_PIECES])
def test_the_ids_are_those_of_llama_cpp(name):
    assert checksum(build(name)(texts())["input_ids"]) == CHECKSUMS[name]


def test_the_texts_tell_all_pre_tokenizers_apart():
    kinds = {(kind.patterns, kind.ignore_merges, kind.adds_bos) for kind in PRE_TOKENIZERS.values()}
    assert len({CHECKSUMS[name] for name in PRE_TOKENIZERS}) == len(kinds)


@pytest.mark.parametrize("name", ["default", "tekken", "deepseek-llm", "deepseek-v3", "gemma3"])
def test_decoding_returns_the_text(name):
    tokenizer = build(name)
    ids = tokenizer(texts(), add_special_tokens=False)["input_ids"]
    assert tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False) == texts()


@pytest.mark.parametrize("name", ["tekken", "phi3"])
def test_a_saved_tokenizer_keeps_its_ids_roles_and_template(tmp_path, name):
    build(name, {"tokenizer.chat_template": "{{ bos_token }}"}).save_pretrained(tmp_path)
    saved = read_tokenizer(tmp_path)
    assert checksum(saved(texts())["input_ids"]) == CHECKSUMS[name]
    assert (saved.bos_token_id, saved.eos_token_id, saved.chat_template) == (1, 2, "{{ bos_token }}")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"general.name": "Tuned"}, "phi3"),
        ({"general.name": "Phi-3-mini", "general.architecture": "llama"}, "phi3"),
        ({"general.name": "Tuned", "general.architecture": "llama"}, "llama"),
    ],
)
def test_phi3_is_known_by_its_architecture_or_its_name(changes, expected):
    assert checksum(build("phi3", changes)(texts())["input_ids"]) == CHECKSUMS[expected]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dbrx", {"general.architecture": "phi3"}),
        ("qwen2", {"general.architecture": "qwen3moe", "tokenizer.ggml.pre": None}),
    ],
)
def test_phi4_keeps_its_spaces_and_qwen3moe_cuts_as_qwen2(name, changes):
    assert checksum(build(name, changes)(texts())["input_ids"]) == CHECKSUMS[name]


def test_a_run_of_spaces_is_joined_from_the_left():
    runs = [SPACE * length for length in (2, 4, 3, 1)]
    own = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", *runs], "scores": [0.0] * 3 + [-1e9] * 4}
    tokenizer = gguf_tokenizer.build("m.gguf", {f"tokenizer.ggml.{key}": value for key, value in own.items()})
    assert tokenizer.tokenize(" " * 6) == [SPACE * 4, SPACE * 3]  # with the space that begins every text


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_a_capital_of_any_script_begins_a_word(name):
    words = build(name).backend_tokenizer.pre_tokenizer.pre_tokenize_str("caf\xe9\xc9cole")
    assert [span for _, span in words] == [(0, 4), (4, 9)]


def test_gemmas_answer_does_not_end_at_an_html_tag():
    own = {"model": "llama", "tokens": ["<pad>", "<eos>", "<end_of_turn>", "</s>"], "eos_token_id": 1}
    assert gguf_tokenizer.end_tokens({f"tokenizer.ggml.{key}": value for key, value in own.items()}) == {1, 2}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("falcon", {}, "cuts words as 'falcon', and the supported are default, gpt-2, .*tekken"),
        ("default", {"tokenizer.ggml.pre": None}, "too old to say how words are cut"),
        ("tekken", {"tokenizer.ggml.bos_token_id": None}, "it lacks 'bos_token_id'"),
        ("gemma3", {"tokenizer.ggml.scores": [0.0]}, "it has 1 scores for .* tokens"),
    ],
)
def test_an_unsupported_or_damaged_tokenizer_is_refused_with_the_cause(name, changes, message):
    with pytest.raises(ValueError, match=message):
        build(name, changes)
