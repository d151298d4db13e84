import json
import struct

import gguf
import numpy as np
import pytest

import jaxaccel as ja
from benchmarks import gguf_files
from benchmarks.gguf_files import Type
from jaxaccel.checkpoints import gguf_tokenizer
from jaxaccel.checkpoints.folder import locate, read_tokenizer
from jaxaccel.checkpoints.gguf import GGUF
from jaxaccel.checkpoints.gguf_file import MAX_HEADER_BYTES
from jaxaccel.cli import main
from tests import families, raw_gguf, tiny_llama
from tests.make_reference import CHAT, PATH, POSITION_STEP
from tests.oracles import error
from tests.tiny_llama import IDS

REFERENCE = dict(np.load(PATH))
QWEN = families.SETTINGS["qwen2"]


def qwen(path, kind=lambda name: Type.F32, more=lambda writer: None):
    return gguf_files.write(path, QWEN, families.tensors("qwen2").items(), kind, more)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_qwen_gives_the_logits_of_its_source(tmp_path, name):
    file = gguf_files.write(tmp_path / "m", families.SETTINGS[name], families.tensors(name).items(), lambda _: Type.F32)
    np.testing.assert_allclose(ja.text_generation(file).logits(IDS[:40]), REFERENCE[f"family_{name}"][0], atol=1e-3)


@pytest.mark.parametrize("variant", tiny_llama.VARIANTS)
def test_llama_gives_the_logits_of_its_source(tmp_path, variant):
    def scaling(writer):
        if variant == "biased":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(2.0)
        if variant == "llama3":
            turns = 64 * 500.0 ** (-np.arange(6) / 6) / (2 * np.pi)
            smooth = np.clip((turns - 1) / 3, 0, 1)
            writer.add_tensor("rope_freqs.weight", np.float32(1 / ((1 - smooth) / 8 + smooth)))

    config = tiny_llama.BASE | tiny_llama.VARIANTS[variant]
    file = gguf_files.write(tmp_path / "m", config, tiny_llama.tensors(config).items(), lambda _: Type.F32, scaling)
    logits = ja.text_generation(file).logits(IDS)[::POSITION_STEP]
    np.testing.assert_allclose(logits, REFERENCE[f"{variant}_logits"], atol=1e-3)


def test_the_parallel_residual_that_early_qwen2_files_claim_changes_nothing(tmp_path):
    early = qwen(tmp_path / "early.gguf", more=lambda writer: writer.add_parallel_residual(True))
    assert GGUF(early).config == GGUF(qwen(tmp_path / "m.gguf")).config


def test_mixed_types_keep_their_values_through_a_request_and_a_packed_folder(tmp_path):
    kinds = {"attn_v": Type.Q8_0, "ffn_up": Type.F16, "ffn_down": Type.BF16, "attn_output": Type.Q4_1}
    file = qwen(tmp_path / "m.gguf", lambda name: kinds.get(name.split(".")[-2], Type.Q5_0))
    exact = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
    expected = ja.text_generation(gguf_files.write(tmp_path / "f32", QWEN, exact.items(), lambda _: Type.F32)).logits(
        IDS[:9]
    )
    generate = ja.text_generation(file, activations="float")
    assert {w.format for w in generate.report.weights} == {"q5_0", "int8", "f16", "bf16", "q4_1", "float32"}
    assert error(generate.logits(IDS[:9]), expected) < 1e-5
    assert error(ja.text_generation(file, "float32").logits(IDS[:9]), expected) < 1e-5
    with pytest.warns(UserWarning, match="stay as they are, and are not made int4"):
        formats = {w.path: w.format for w in ja.text_generation(file, "int4").report.weights}
    assert (formats["layers/0/out/kernel"], formats["layers/0/down/kernel"]) == ("q4_1", "int4")
    assert main(["quantize", str(file), str(tmp_path / "out")]) == 0
    again = ja.text_generation(tmp_path / "out", activations="float")
    np.testing.assert_array_equal(again.logits(IDS[:9]), generate.logits(IDS[:9]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[:-40], "cut short: .* ends at byte"),
        (lambda data: data[:200], "cut short or damaged"),
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"<!doctype html>", "begins with b'<!doctype html>'.*download it again"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "claims 1,152,.* tensors"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 40) + data[32:], "claims 1,099,511,627,776 bytes"),
        (lambda data: data.replace(b"qwen2", b"gemma"), "'gemma' is not supported"),
        (lambda data: data.replace(b"qwen2.block_count", b"other.block_count"), "lacks 'block_count'"),
        (lambda data: data.replace(struct.pack("<QQI", 64, 96, 0), struct.pack("<QQI", 64, 96, 15), 1), "type Q8_K"),
        (lambda data: data.replace(struct.pack("<QQI", 64, 96, 0), struct.pack("<QQI", 64, 96, 1), 1), "type or size"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, edit, message):
    file = qwen(tmp_path / "m.gguf")
    file.write_bytes(edit(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ja.text_generation(file)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda writer: writer.add_expert_count(8), "expert_count=8"),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "short_factor must be 8 numbers"),
        (lambda writer: writer.add_rope_dimension_count(8), "rotating 8 of a head's 16"),
        (lambda writer: writer.add_uint16("split.count", 3), "split model"),
        (lambda writer: writer.add_logit_scale(0.5), "'logit_scale' is unknown"),
        (lambda writer: writer.add_clamp_kqv(8.0), "clamp_kqv=8.0"),
        (lambda writer: writer.add_remove_extra_whitespaces(True), "remove_extra_whitespaces=True"),
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.LAST), "pooling_type .* another task"),
        (lambda writer: writer.add_type("adapter"), "no whole model"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(tmp_path, more, message):
    with pytest.raises(ValueError, match=message):
        ja.text_generation(qwen(tmp_path / "m.gguf", more=more))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"llama.attention.sliding_window": "x"}, "sliding_window must be one int, not 'x'"),
        ({"llama.attention.sliding_window": -1}, "sliding_window must be above 0"),
        ({"llama.attention.head_count": 0}, "heads must be a whole number"),
        ({"llama.attention.head_count_kv": [1, 1]}, "head_count_kv must be one int"),
        ({"llama.rope.scaling.factor": np.nan}, "factor must be finite"),
        ({"llama.rope.scaling.factor": -2.0}, "factor must be finite and above 0"),
        ({"llama.rope.freq_base": np.inf}, "with a base of inf"),
        ({"tokenizer.chat_template": ["x"]}, "chat_template must be one str"),
        ({"tokenizer.chat_template": "{{ 1 // 0 }}"}, "chat template refuses.*by zero"),
        ({"tokenizer.ggml.add_bos_token": 2**40}, "add_bos_token must be one bool"),
        ({"tokenizer.ggml.eos_token_id": "2"}, "eos_token_id must be one int"),
        ({"tokenizer.ggml.bos_token_id": -1}, "bos_token_id is -1, and it has 14 tokens"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "tokens must be a list of str"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_named(tmp_path, changes, message):
    settings, tokenizer, tensors = raw_gguf.parts("llama")
    raw_gguf.write(tmp_path / "m.gguf", (settings | tokenizer | changes).items(), tensors)
    with pytest.raises(ValueError, match=message):
        ja.text_generation(tmp_path / "m.gguf")(CHAT, 1)


def test_a_setting_that_stands_twice_and_a_header_past_the_limit_are_refused(tmp_path):
    settings, _, tensors = raw_gguf.parts("llama")
    file = tmp_path / "m.gguf"
    raw_gguf.write(file, [*settings.items(), ("llama.rope.freq_base", 5.0)], tensors)
    with pytest.raises(ValueError, match="two of its settings have one name"):
        GGUF(file)
    raw_gguf.write(file, [*settings.items(), *((key, "x" * (MAX_HEADER_BYTES // 2)) for key in "ab")], tensors)
    with pytest.raises(ValueError, match="header is longer than the limit"):
        GGUF(file)


def test_the_report_of_expanded_weights_starts_from_their_packed_size(tmp_path):
    settings, tokenizer, tensors = raw_gguf.parts("llama")
    raw_gguf.write(tmp_path / "m.gguf", (settings | tokenizer).items(), tensors)
    kept, expanded = (ja.text_generation(tmp_path / "m.gguf", weights).report for weights in ("auto", "float32"))
    assert kept.bytes_before == expanded.bytes_before != expanded.bytes_after
    assert {w.note for w in (*kept.weights, *expanded.weights) if w.format == "int4" or "already" in w.note} == {""}


def test_an_assistants_message_may_have_no_content(tmp_path):
    settings, tokenizer, tensors = raw_gguf.parts("llama")
    raw_gguf.write(tmp_path / "m.gguf", (settings | tokenizer).items(), tensors)
    generate = ja.text_generation(tmp_path / "m.gguf")
    user = {"role": "user", "content": "ab"}
    # The template writes only the contents, and the error gives the prompt's length.
    call = {"role": "assistant", "tool_calls": []}
    for messages in ([user], [user, call], [user, call | {"content": None}]):
        with pytest.raises(ValueError, match="a prompt of 3 tokens"):
            generate(messages, 10**6)


def test_the_tokenizer_and_chat_template_are_those_of_the_source(hub_model, tmp_path):
    source = locate(hub_model)
    file = qwen(tmp_path / "m.gguf", more=gguf_files.byte_pair_tokenizer(source, "smollm"))
    ours = GGUF(file).tokenizer()
    theirs = read_tokenizer(source)
    text = " It's 12345  caf\xe9s\r\n\n\t\N{LLAMA}<|im_end|> \u4f60\u597d" + json.dumps(QWEN)
    assert ours(text)["input_ids"] == theirs(text)["input_ids"] and ours.decode(ours(text)["input_ids"]) == text
    chat = ours.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert chat == REFERENCE["hub_ids"].tolist()
    assert ours.convert_ids_to_tokens(sorted(GGUF(file).end_tokens)) == ["<|endoftext|>", "<|im_end|>", "<reponame>"]


def tokenizer(**own):
    return gguf_tokenizer.build("m.gguf", {f"tokenizer.ggml.{key}": value for key, value in own.items()})


@pytest.mark.parametrize(("pre", "expected"), [("qwen2", [0, 1, 2, 0, 6]), ("llama-bpe", [5, 4, 0, 6])])
def test_digits_are_cut_as_the_file_says_and_a_user_defined_token_is_one_id(pre, expected):
    tokens = ["1", "2", "3", "12", "123", "<s>", "<think>"]
    own = tokenizer(model="gpt2", pre=pre, tokens=tokens, token_type=[1] * 5 + [3, 4], merges=["1 2"], bos_token_id=5)
    assert own("1231<think>")["input_ids"] == expected
    assert own.decode(expected, skip_special_tokens=True) == "1231<think>"
    with pytest.raises(ValueError, match="cuts words as 'other'"):
        tokenizer(model="gpt2", pre="other", tokens=tokens)


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581a"]
    own = tokenizer(model="llama", tokens=tokens, scores=[0] * 9 + [-3, -1, -2], token_type=[2, 3, 3, 6, 6] + [1] * 7)
    assert own("abc \xe9")["input_ids"] == [1, 11, 10, 5, 3, 4]
    assert own.decode([1, 11, 10, 5, 3, 4], skip_special_tokens=True) == "abc \xe9"
