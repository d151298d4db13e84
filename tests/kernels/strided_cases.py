"""Random calls of attention in any layout, and their results in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxaccel.kernels.strided_attention import Axes

DTYPES = [np.float32, jnp.bfloat16, np.float16]
LOWEST = np.finfo(np.float32).min
HIDING = [-1e4, -1e9, LOWEST, -np.inf]


def _spread(array, letters, order):
    """`array` with the axes `order`, of size 1 where it lacks them."""
    array = np.einsum(f"{letters}->{''.join(letter for letter in order if letter in letters)}", array)
    return np.expand_dims(array, [i for i, letter in enumerate(order) if letter not in letters])


def reference(q, k, v, bias, mask, *, axes, scale, cap=None, fill=-np.inf, bias_after_mask=False):
    outer = axes.out.replace("e", "")
    q, k, v = (np.asarray(array).astype(np.float64) for array in (q, k, v))
    with np.errstate(all="ignore"):
        logits = scale * np.einsum("...d,...d", _spread(q, axes.q, outer + "kd"), _spread(k, axes.k, outer + "kd"))
        if cap is not None:
            logits = cap * np.tanh(logits)

        def add_bias(logits):
            """A huge bias swallows the score in float32."""
            if bias is None:
                return logits
            total = logits + _spread(bias, axes.bias, outer + "k")
            return np.where(np.abs(total) > 1e3, total.astype(np.float32), total)

        def apply_mask(logits):
            return logits if mask is None else np.where(_spread(mask, axes.mask, outer + "k"), logits, fill)

        logits = add_bias(apply_mask(logits)) if bias_after_mask else apply_mask(add_bias(logits))
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        out = np.einsum("...k,...ke->...e", weights, _spread(v, axes.v, outer + "ke"))
    return np.einsum(f"{outer}e->{axes.out}", out)


def _visible(random, letters, sizes):
    """A mask that is causal, a window, padding at either end or noise, with some rows that see nothing."""
    place = dict(zip(letters, np.indices([sizes[letter] for letter in letters]), strict=True))
    rows = [1 if letter == "k" else sizes[letter] for letter in letters]
    key = place.get("k", 0)
    keys = sizes["k"]
    diagonal = place.get("q", 0) + random.integers(keys)
    kinds = [
        key <= diagonal,
        (key <= diagonal) & (key > diagonal - 20) | (key == 0),
        key <= random.integers(keys, size=rows),
        key >= random.integers(keys, size=rows),
        random.random([sizes[letter] for letter in letters]) < 0.5,
    ]
    seen = kinds[random.integers(len(kinds))] & (random.random(rows) >= random.choice([0, 0, 0.2]))
    return np.broadcast_to(seen, [sizes[letter] for letter in letters]).copy()


def random_call(seed):
    """Returns the arrays and the options of a call."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def some(letters, share=0.6):
        return "".join(letter for letter in letters if random.random() < share)

    def shuffled(letters, last):
        if random.random() < 0.25:
            return "".join(random.permutation(list(letters + last)))
        return "".join(random.permutation(list(letters))) + last

    sizes = {letter: pick(1, 2, 3) for letter in "bhg"}
    sizes |= {"q": pick(1, 3, 17, 70, 150), "k": pick(1, 7, 64, 130, 300)}
    sizes |= {"d": pick(1, 13, 32, 48), "e": pick(1, 16, 21, 64)}
    outer = some("bhg", 0.75)
    query = pick("q", "q", "q", "")
    bias_axes, mask_axes = (shuffled(some(outer) + some(query), some("k", 0.9)) for _ in range(2))
    axes = Axes(
        shuffled(outer + query, "d"),
        shuffled(some(outer) + "k", "d"),
        shuffled(some(outer) + "k", "e"),
        bias_axes,
        mask_axes,
        shuffled(outer + query, "e"),
    )
    q, k, v, bias = (
        random.standard_normal([sizes[letter] for letter in letters], np.float32)
        for letters in dataclasses.astuple(axes)[:4]
    )
    hiding = np.where(_visible(random, axes.bias, sizes), bias, np.float32(pick(*HIDING)))
    arrays = (
        q,
        k.astype(pick(*DTYPES)),
        v.astype(pick(*DTYPES)),
        pick(None, bias, hiding, hiding),
        pick(None, *[_visible(random, axes.mask, sizes)] * 2),
    )
    options = {
        "axes": axes,
        "scale": np.float32(pick(1, -2) / sizes["d"] ** 0.5),
        "cap": pick(None, None, np.float32(5)),
        "fill": np.float32(pick(-5, *HIDING)),
        "bias_after_mask": pick(False, True),
    }
    return arrays, options


def assert_close(actual, expected, arrays, rounded=False):
    """The same NaNs, and every element close, for values of about 1."""
    bias = arrays[3]
    # Float32 has steps of 1e-3 at -1e4, which shows in a row that sees nothing else.
    coarse = rounded or (bias is not None and (bias == -1e4).any())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 if coarse else 1e-5)
