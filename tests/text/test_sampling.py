import jax
import numpy as np
import pytest

from jaxaccel.text.sampling import Sampling, choose
from tests.oracles import normal

LOGITS = normal(50) * 2
DRAWS = 4000


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.8, "temperature": 2.0},
        {"top_k": 9, "top_p": 0.6, "temperature": 3.0},
        {"top_k": 1, "top_p": 0.5},
        {"top_k": 10**12, "top_p": 1e-9},
        {"temperature": 1e-40},
        {"min_p": 0.1},
        {"min_p": 0.3, "top_p": 0.9, "temperature": 2.0},
        {"min_p": 1},
    ],
    ids=str,
)
def test_even_draws_give_the_distribution_that_sorting_does(options):
    order = np.argsort(-LOGITS)[: options.get("top_k")]
    p = np.exp(np.float64(LOGITS[order] - LOGITS.max()) / options.get("temperature", 1))
    p *= np.cumsum(p) - p < options.get("top_p", 1) * p.sum()
    p *= p >= options.get("min_p", 0) * p.max()
    expected = np.bincount(order, p / p.sum(), 50)

    sampling = Sampling(**options)
    draws = np.linspace(0, 1 - 2**-24, DRAWS, dtype=np.float32)
    logits = np.broadcast_to(LOGITS, (DRAWS, 1, 50))
    tokens, logprobs, _ = jax.jit(choose, static_argnums=0)(sampling.steps, logits, None, sampling.numbers, draws)
    found = np.bincount(tokens[:, 0], minlength=50) / DRAWS
    assert np.abs(found - expected).max() < 2 / DRAWS and not found[expected == 0].any()
    np.testing.assert_allclose(logprobs, LOGITS[tokens] - np.logaddexp.reduce(LOGITS), atol=1e-5)


def test_a_seed_repeats_the_draws_and_no_seed_does_not():
    assert np.array_equal(Sampling(seed=1).draws(9, 1)[:4, 0], Sampling(seed=1).draws(4, 2)[:, 1])
    assert len({Sampling(seed=seed).draws(4, 1).tobytes() for seed in (1, 2, None, None)}) == 4
