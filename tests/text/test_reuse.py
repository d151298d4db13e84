"""A prompt that starts like the last one reuses its cache, and gets what a fresh generator would give it."""

import concurrent.futures
import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.text.passes import Resident
from jaxaccel.text.sampling import Sampling
from tests import families
from tests.families import LONG_IDS

IDS = LONG_IDS.tolist()


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    @functools.cache
    def load(name):
        return ja.text_generation(families.write(tmp_path_factory.mktemp(name), name), "int8", max_seq_len=1024)

    return load


@pytest.fixture
def starts(monkeypatch):
    """The first position of each chunk that is read."""
    seen = []
    read = Resident.read
    monkeypatch.setattr(Resident, "read", lambda *args: seen.append(int(args[3][0])) or read(*args))
    return seen


def answer(generate, prompt, count=12):
    """Log-probabilities show any change in the last bit, which tokens would hide."""
    pairs = []
    choice = generate._request(Sampling(), [], None, {}).choice
    for _ in generate._engine.decode([np.int32(prompt)], [count], choice, [lambda *pair: not pairs.append(pair)]):
        pass
    return pairs


def fresh_answer(generate, prompt, count=12):
    answer(generate, [(prompt[0] + 1) % 96], 1)
    return answer(generate, prompt, count)


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "qwen3_moe"])
def test_a_second_turn_reads_only_what_is_new_and_gives_the_same_bits(generator, starts, name):
    generate = generator(name)
    second = IDS[:500] + [token for token, _ in fresh_answer(generate, IDS[:500], 40)] + IDS[:10]
    starts.clear()
    reused = answer(generate, second)
    assert starts == [539]
    assert reused == fresh_answer(generate, second)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe_mixed", "longrope", "dynamic"])
@given(turns=st.lists(st.tuples(st.integers(0, 400), st.sampled_from([1, 5, 30, 200, 400])), min_size=2, max_size=4))
def test_any_edits_of_a_conversation_give_what_a_fresh_generator_does(generator, name, turns):
    generate = generator(name)
    text = []
    seen = []
    for dropped, added in turns:
        prompt = (text[: max(len(text) - dropped, 0)] + IDS[dropped % 7 :][:added])[:1000]
        seen.append((prompt, answer(generate, prompt)))
        text = prompt + [token for token, _ in seen[-1][1]]
    assert [fresh_answer(generate, prompt) for prompt, _ in seen] == [pairs for _, pairs in seen]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe"])
def test_the_place_where_two_prompts_part_changes_no_bit(generator, name):
    generate = generator(name)
    for shared in range(460, 505):
        prompt = [*IDS[:shared], IDS[shared] ^ 1]
        answer(generate, IDS[:505], 1)
        assert answer(generate, prompt, 1) == fresh_answer(generate, prompt, 1), shared


def test_a_prefix_whose_window_has_been_overwritten_is_read_again(generator, starts):
    generate = generator("gemma3")
    for shared, first in ((600, 600), (300, 0)):
        fresh_answer(generate, IDS)
        starts.clear()
        answer(generate, [*IDS[:shared], IDS[shared] ^ 1])
        assert starts[0] == first


def test_threads_and_answers_that_end_early_keep_their_own_conversations(generator):
    generate = generator("qwen2")

    def converse(seed, respond):
        text = IDS[: 100 + seed]
        for turn in range(5):
            text = text + [token for token, _ in respond(generate, text)] + [seed, turn]
        return text

    expected = [converse(seed, fresh_answer) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(converse, range(4), [answer] * 4)) == expected
    end = generate.tokens(IDS[:100], 30, ignore_eos=True)[3]
    early = generate.tokens(IDS[:100], 30, end_tokens=end)  # Later tokens were being computed when it ended.
    assert answer(generate, IDS[:100] + early + IDS[:9]) == fresh_answer(generate, IDS[:100] + early + IDS[:9])


def test_the_prompts_of_a_batch_share_their_start(generator, starts):
    generate = generator("qwen2")
    prompts = [[*IDS[:64], last] for last in (1, 2)]
    expected = [[token for token, _ in fresh_answer(generate, prompt, 5)] for prompt in prompts]
    starts.clear()
    assert generate.tokens(prompts, 5, ignore_eos=True) == expected
    assert starts == [64, 64]
