"""An input whose items are not its contents, such as a dict, is refused and never iterated."""

import shutil

import numpy as np
import pytest

import jaxaccel as ja
from tests import families, one_word

MESSAGE = {"role": "user", "content": "yes"}


class Table:
    """As a data frame does, it yields the names of its columns."""

    columns = ("text",)

    def __iter__(self):
        return iter(self.columns)


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    """Its folder is gone before it first sees a text."""
    folder = families.write(tmp_path_factory.mktemp("classifier"), "bert")
    one_word.tokenizer().save_pretrained(folder)
    classifier = ja.text_classification(folder, "float32")
    shutil.rmtree(folder)
    return classifier


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    return ja.text_generation(one_word.write(tmp_path_factory.mktemp("generator"), "yes"), "float32", 64)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"text": "yes"}, "a string or a list of strings or pairs, not dict"),
        ({"text": "yes", "text_pair": "no"}, "not dict"),
        (Table(), "not Table"),
        (b"yes", "not bytes"),
        (None, "not NoneType"),
        ([{"text": "yes"}], "text 1 is a dict, so its keys must be"),
        (["yes", ("yes", "no", "no")], "text 2 must be a string or a pair"),
        ([b"yes"], "text 1 must be text, not bytes; decode it"),
    ],
)
def test_what_is_no_text_is_not_classified(classify, texts, message):
    with pytest.raises(TypeError, match=message):
        classify(texts)


@pytest.mark.parametrize("collect", [tuple, iter, np.array, lambda texts: dict(enumerate(texts)).values()])
def test_any_iterable_of_texts_is_classified_as_a_list_is(classify, collect):
    first, second = classify(collect(["yes", "no"]))
    assert [first, second] == classify(["yes", "no"]) and first != second


@pytest.mark.parametrize("ids", [{"input_ids": [[7]]}, [{7: 8}], [b"\x07"], ["7"], [7]])
def test_what_are_no_sequences_of_ids_get_no_logits(classify, ids):
    with pytest.raises(TypeError, match="token ids"):
        classify.logits(ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g(MESSAGE), "a prompt is text or a list of messages.*not dict"),
        (lambda g: g({"messages": [MESSAGE]}), "not dict"),
        (lambda g: g([{"text": "yes"}]), "a prompt is text"),
        (lambda g: g([MESSAGE, "yes"]), "a prompt is text"),
        (lambda g: g(Table()), "not Table"),
        (lambda g: g(b"yes"), "not bytes"),
        (lambda g: g([MESSAGE | {"content": ["yes"]}]), "content must be a dict with 'type' and 'text'"),
        (lambda g: g([MESSAGE | {"role": None}]), "role must be text"),
        (lambda g: g("yes", stop={"text": "no"}), "stop must be text or a list of texts, not dict"),
        (lambda g: g.stream(["yes", "no"]), "a prompt is text"),
        (lambda g: g.tokens(g.tokenizer("yes")), "token ids must be .* not BatchEncoding"),
        (lambda g: g.tokens(b"\x07"), "not bytes"),
        (lambda g: g.logits({7: 8}), "not dict"),
    ],
)
def test_what_is_no_prompt_is_not_continued(generate, call, message):
    with pytest.raises(TypeError, match=message):
        call(generate)


def test_an_iterator_of_prompts_gives_a_list(generate):
    assert [answer.text for answer in generate(iter(["no"]), 2)] == [" yes yes"]
