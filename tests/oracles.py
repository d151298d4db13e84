"""Inputs, and answers computed in float64 NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import scipy.linalg

import jaxaccel as ja
from jaxaccel.formats.spec import FITTED

# To save time, these two are left out: they have the fit of int4, and the codes of GGUF's q5_0 and q6_k.
FORMATS = [format for format in FITTED if format not in ("int5", "int6")]


def rounding_bound(format, by_groups):
    """Returns a bound on the error from rounding normal activations, given that for a scale per group.

    The error grows with the largest value under a scale, which is 2.3 among 32 values and 3.5 among 1,000.
    """
    return by_groups * 1.5 if format == "int8_channel" else by_groups


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.cache
def weight(format, *shape):
    """A packed random weight, and its values."""
    qw = ja.quantize(normal(*shape, seed=1), format)
    return qw, np.asarray(ja.dequantize(qw), np.float64)


def rotated_weight(format, inputs, outputs):
    """The same bits as a rotated weight, and its values by the definition in the manual."""
    qw, values = weight(format, inputs, outputs)
    signs = [(-1) ** ((i // 8) & (i % 8)).bit_count() for i in range(64)]
    blocks = [np.diag(signs) @ scipy.linalg.hadamard(64) / 8] * (inputs // 64)
    return dataclasses.replace(qw, rotated=True), scipy.linalg.block_diag(*blocks, np.eye(inputs % 64)) @ values


def error(actual, expected):
    """The norm of the difference, relative to the norm of what was expected."""
    assert actual.shape == expected.shape
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0)


def attention(q, k, v, lengths, causal, scale=None):
    q, k, v = (np.asarray(array).astype(np.float64) for array in (q, k, v))
    out = np.zeros_like(q)
    for row, query, head in np.ndindex(q.shape[:3]):
        seen = lengths[row] - (q.shape[1] - 1 - query if causal else 0)
        if seen > 0:
            kv_head = head // (q.shape[2] // k.shape[2])
            scores = k[row, :seen, kv_head] @ q[row, query, head] * (scale or q.shape[3] ** -0.5)
            weights = np.exp(scores - scores.max())
            out[row, query, head] = weights @ v[row, :seen, kv_head] / weights.sum()
    return out


def rms_norm(x, w, epsilon):
    x = np.asarray(x).astype(np.float64)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * np.asarray(w, np.float64)


def temporary_bytes(fn, *args, **jit_options):
    return jax.jit(fn, **jit_options).lower(*args).compile().memory_analysis().temp_size_in_bytes
