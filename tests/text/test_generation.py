import concurrent.futures
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.text.streaming import TextStream, Writer
from tests.make_reference import CHAT, PATH, POSITION_STEP, VOCABULARY_STEP
from tests.oracles import error
from tests.tiny_llama import IDS, VARIANTS, write_checkpoint

REFERENCE = dict(np.load(PATH))


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return ja.text_generation(tiny_model, "float32", 332)


@pytest.fixture(scope="module")
def real(hub_model):
    return ja.text_generation(hub_model, "float32", 256)


def streamed(ids, decode, stop=(), prompt=()):
    writer = Writer(list(prompt), decode, {}, stop)
    return TextStream(writer, (None for _ in itertools.takewhile(lambda id: writer.add(id, 0.0), ids)))


def assert_matches(logits, expected):
    assert logits.dtype == np.float32 and np.abs(logits - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize(("variant", "implementation"), [*((name, None) for name in VARIANTS), ("tied", "xla")])
def test_float32_matches_transformers_on_small_models(tmp_path, variant, implementation):
    generate = ja.text_generation(write_checkpoint(tmp_path, variant), "float32", 332, implementation=implementation)
    assert_matches(generate.logits(IDS)[::POSITION_STEP], REFERENCE[f"{variant}_logits"])
    assert generate.tokens(IDS, 32, ignore_eos=True) == REFERENCE[f"{variant}_tokens"].tolist()


def test_float32_matches_transformers_on_a_real_model(real):
    assert_matches(real.logits(REFERENCE["hub_ids"])[:, ::VOCABULARY_STEP], REFERENCE["hub_logits"])
    answer = real(CHAT, max_new_tokens=32)
    assert (answer.tokens, answer.text) == (REFERENCE["hub_tokens"].tolist(), REFERENCE["hub_text"])


@pytest.mark.parametrize(
    ("weights", "bound"),
    [("auto", 0.05), ("int8_channel", 0.1), ("bfloat16", 0.05), ("float16", 0.01), ("int4", 0.5), ("q4_k", 0.5)],
)
@pytest.mark.slow
def test_other_formats_stay_near_float32(tiny_model, weights, bound):
    logits = ja.text_generation(tiny_model, weights).logits(IDS)[::POSITION_STEP]
    assert bound / 20 < error(logits, REFERENCE["tied_logits"]) < bound


@pytest.mark.slow
def test_a_real_model_in_int4_is_small_and_still_answers(hub_model):
    generate = ja.text_generation(hub_model, "int4")
    assert generate.report.bytes_after <= 95e6
    assert "Paris" in generate([{"role": "user", "content": "What is the capital of France?"}], 12).text


def test_ternary_warns_with_the_error_unless_nothing_is_lost(tiny_model, tmp_path, recwarn):
    with pytest.warns(UserWarning, match=r"ternary.* 4\d%"):
        rounded = ja.text_generation(tiny_model, "ternary")

    def make_ternary(weights):
        weights |= {name: np.sign(w) * np.float32(0.1) for name, w in weights.items() if "proj" in name}

    recwarn.clear()
    assert (
        ja.text_generation(write_checkpoint(tmp_path, "tied", make_ternary)).report.bytes_after
        == rounded.report.bytes_after
    )
    assert not recwarn


def test_generation_stops_at_any_end_token(tmp_path):
    tokens = REFERENCE["tied_tokens"].tolist()
    end = next(token for token in tokens if token != tokens[0])
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [95, {end}]}}')
    generate = ja.text_generation(write_checkpoint(tmp_path, "tied"), "float32")
    assert generate.tokens(IDS, 32) == tokens[: tokens.index(end)]
    assert generate.tokens(IDS, 32, ignore_eos=True) == tokens


def test_decoding_agrees_with_logits_for_prompts_of_any_length(tiny):
    for length in (1, 16, 17, 256, 257):
        new = tiny.tokens(IDS[:length], 5, ignore_eos=True)
        assert tiny.logits([*IDS[:length], *new[:-1]])[length - 1 :].argmax(-1).tolist() == new


def test_calls_from_several_threads_do_not_mix(tiny):
    def run(length):
        return tiny.tokens(IDS[:length], 20, ignore_eos=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(1, 13))) == list(map(run, range(1, 13)))


def test_a_list_gives_a_list_and_a_stream_joins_to_the_same_text(real):
    first, second = real(["Once", "1, 2, 3,"], max_new_tokens=6)
    abandoned = real.stream("Twice", 6)
    next(abandoned)
    abandoned.close()
    assert list(abandoned) == [] and abandoned.result is None
    assert second.text == " 4, 5," and "".join(real.stream("Once", 6)) == first.text
    assert real("Once", max_new_tokens=0).text == "" and real([]) == []


def test_characters_that_span_tokens_are_streamed_whole(real):
    text = " a \N{LLAMA} and \N{CJK UNIFIED IDEOGRAPH-9F8D} !"
    ids = real.tokenizer(text)["input_ids"]
    pieces = list(streamed(ids, real.tokenizer.decode))
    assert "".join(pieces) == text and 3 < len(pieces) < len(ids)


def test_a_prompt_that_outgrows_the_cache_gives_the_three_numbers(tiny_model):
    generate = ja.text_generation(tiny_model, "float32", max_seq_len=8)
    with pytest.raises(ValueError, match="prompt of 6 tokens and 4 new ones do not fit a cache of 8"):
        generate.tokens(IDS[:6], max_new_tokens=4)
    assert len(generate.tokens(IDS[:6], ignore_eos=True)) == 2


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda g: g.tokens([]), ValueError, "not empty"),
        (lambda g: g.tokens([[[1, 2]]]), ValueError, "one sequence"),
        (lambda g: g.tokens([96]), ValueError, "from 0 to 95, and 96"),
        (lambda g: g.logits([1.5]), TypeError, "integers"),
        (lambda g: g.tokens([1], -1), ValueError, "max_new_tokens"),
        (lambda g: g.tokens([1], temperature=-1), ValueError, "temperature must be"),
        (lambda g: g.tokens([1], top_p=0), ValueError, "top_p must be"),
        (lambda g: g.tokens([1], top_k=1.5), ValueError, "top_k must be"),
        (lambda g: g("Once", stop=""), ValueError, "must not be empty"),
        (lambda g: g.tokens([1], max_tokens=3), TypeError, "unexpected keyword argument 'max_tokens'"),
        (lambda g: g(7), TypeError, "a prompt is text"),
        (lambda g: g("Once"), ValueError, "no tokenizer"),
    ],
)
def test_bad_prompts_are_named(tiny, call, kind, message):
    with pytest.raises(kind, match=message):
        call(tiny)


def test_logits_that_overflow_are_an_error_and_no_token(tmp_path):
    folder = write_checkpoint(tmp_path, "tied", lambda weights: weights["model.norm.weight"].fill(3e38))
    with pytest.raises(FloatingPointError, match="not finite"):
        ja.text_generation(folder, "float32").tokens([1, 2], 3)


def test_a_stream_that_ends_inside_a_character_spoils_only_that_one():
    def decode(ids):  # as SentencePiece does with a run of byte tokens
        text = bytes(ids).decode(errors="replace")
        return "\N{REPLACEMENT CHARACTER}" * len(ids) if "\N{REPLACEMENT CHARACTER}" in text else text

    pieces = streamed("\N{LLAMA}\N{LLAMA}".encode()[:6], decode)
    assert list(pieces) == ["\N{LLAMA}", "\N{REPLACEMENT CHARACTER}" * 2]
    assert list(streamed(b"\na", decode, prompt="\u9f98\u9f98\u9f98".encode())) == ["\n", "a"]


def test_a_question_as_plain_text_that_gets_no_answer_points_to_chat_messages(real):
    with pytest.warns(UserWarning, match="give chat messages"):
        assert real("Why is the sky blue?", 4).text == ""


def test_text_that_is_no_text_is_named(real):
    with pytest.raises(ValueError, match="the prompt is empty"):
        real("")
    with pytest.raises(ValueError, match="not valid Unicode at character 3"):
        real("caf\udce9")
    with pytest.raises(TypeError, match="content must be text"):
        real([{"role": "user", "content": None}])


def test_without_a_kv_cache_none_is_made_and_the_tokens_are_the_same(tiny_model, monkeypatch):
    monkeypatch.setattr(ja.KVCache, "empty", None)
    generate = ja.text_generation(tiny_model, "float32", kv_cache=False)
    assert generate.tokens(IDS, 8, ignore_eos=True) == REFERENCE["tied_tokens"][:8].tolist()
    assert_matches(generate.logits(IDS)[::POSITION_STEP], REFERENCE["tied_logits"])


def test_the_plan_and_the_cache_come_from_the_stages(tiny_model):
    pipeline = ja.inference_pipeline("int4", rules={"*/down/*": "q4_k"}, exclude="layers/0/*", max_seq_len=8)
    generate = ja.text_generation(tiny_model, pipeline=pipeline)
    formats = {weight.path.removesuffix("/kernel"): weight.format for weight in generate.report.weights}
    assert [formats[path] for path in ("embedding", "layers/0/down", "layers/1/down", "layers/1/qkv")] == [
        "int8",
        "float32",
        "q4_k",
        "int4",
    ]
    with pytest.raises(ValueError, match="cache of 8"):
        generate.tokens(IDS[:9])
    with pytest.raises(ValueError, match="batch_size applies only to a function of your own"):
        ja.text_generation(tiny_model, pipeline=ja.inference_pipeline(batch_size=4))


def test_float_activations_reach_the_decoder(tiny_model):
    rounded, kept = (ja.text_generation(tiny_model, "int8", activations=name).logits(IDS) for name in ("int8", "float"))
    assert error(kept[::POSITION_STEP], REFERENCE["tied_logits"]) < 0.9 * error(
        rounded[::POSITION_STEP], REFERENCE["tied_logits"]
    )


@pytest.mark.parametrize("weights", [pytest.param("float32", marks=pytest.mark.slow), "int8"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_k": 20, "repetition_penalty": 1.3, "seed": 4}])
def test_a_batch_gives_each_prompt_what_it_gets_alone(tiny_model, weights, sampling):
    generate = ja.text_generation(tiny_model, weights, 128, runtime=ja.Runtime(max_batch=4))
    # 2 is the end token, and 0 pads a chunk. The last prompt has room for fewer tokens than the others.
    prompts = [[5], [7, 2, 0, 2], IDS[:70], IDS[9:26], [3, 3], IDS[:121], IDS[:100]]
    assert generate.tokens(prompts, **sampling) == [generate.tokens(prompt, **sampling) for prompt in prompts]


def test_new_prompt_lengths_compile_nothing(tiny):
    for length in (1, 60, 250):
        tiny.tokens(IDS[:length], 3, top_p=0.5)
    with jax.no_tracing():
        assert all(len(tiny.tokens(IDS[:n], 3, ignore_eos=True, top_p=n / 301)) == 3 for n in range(1, 300, 23))


def test_the_penalty_matches_transformers(tiny):
    assert tiny.tokens(IDS[:20], 32, True, repetition_penalty=1.5) == REFERENCE["penalized_tokens"].tolist()


def test_the_result_has_log_probabilities_and_its_reason(real):
    ids = real.tokenizer("1, 2, 3,")["input_ids"]
    answer = real("1, 2, 3,", 9)
    expected = jax.nn.log_softmax(real.logits(ids + answer.tokens))[
        np.arange(9) + len(ids) - 1, np.array(answer.tokens)
    ]
    assert (answer.text, answer.finish_reason) == (" 4, 5, 6,", "length")
    np.testing.assert_allclose(answer.logprobs, expected, atol=1e-4)
    stopped, other = real(["1, 2, 3,", "a, b, c,"], 9, stop=["x", ", 6"])
    assert (stopped.text, stopped.finish_reason, len(stopped.tokens)) == (" 4, 5", "stop", 8)
    assert other.finish_reason == "length"
    assert real("<|im_start|>user\nHi<|im_end|>\n", 3, stop="<|im_start|>").finish_reason == "stop"
    assert real([{"role": "user", "content": "What is the capital of France?"}], 30).finish_reason == "end"


@given(st.text("ab\N{LLAMA}", max_size=12), st.lists(st.text("ab\N{LLAMA}", min_size=1, max_size=3), max_size=2))
def test_a_stream_ends_where_a_stop_string_is_first_complete(text, stops):
    stream = streamed(text.encode(), lambda ids: bytes(ids).decode(errors="replace"), stops)
    seen = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), text)
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))]
    assert "".join(stream) == expected == stream.result.text and bytes(stream.tokens) == seen.encode()
