"""Data with structure to exploit, and matrices of one shape, so that the tests share compiled programs."""

import warnings

import jax
import numpy as np

import jaxaccel as ja
from tests.oracles import error, normal

WIDTH = 128
ROWS = 256
_MIXING = normal(WIDTH, WIDTH, seed=99) / np.arange(1, WIDTH + 1, dtype=np.float32)[:, None]


def correlated(seed, rows=ROWS):
    return normal(rows, WIDTH, seed=seed) @ _MIXING


def matrix(seed, *stack):
    return normal(*stack, WIDTH, WIDTH, seed=100 + seed) / np.float32(WIDTH**0.5)


DATA = [(correlated(seed),) for seed in range(5)]
UNSEEN = correlated(50)


def float64(fn, params, *args):
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: np.float64(x) if x.dtype == np.float32 else x, (params, *args))
        return np.asarray(jax.jit(fn)(*wide))


def against_plain(fn, params, data=DATA, unseen=(UNSEEN,), weights="int4", **settings):
    """Returns the error on unseen inputs over that of plain rounding, and the calibrated function and tree."""
    expected = float64(fn, params, *unseen)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is off by")
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), unseen)
        plain, plainly_packed = ja.accelerate(fn, params, *shapes, weights=weights, **settings)
        fast, packed = ja.accelerate(fn, params, *shapes, weights=weights, calibration=data, **settings)
    ratio = error(fast(packed, *unseen), expected) / error(plain(plainly_packed, *unseen), expected)
    return ratio, fast, packed
