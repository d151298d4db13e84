"""Running a function with fusions and without."""

import collections

import chex
import jax
import numpy as np

import jaxaccel as ja
from jaxaccel.tracing.jaxprs import equations
from tests.oracles import error

ROUNDED_ONCE = 2e-3
"""A last bit may move an activation to the next of 255 codes. A wrong axis, factor or mask costs far more."""


def count_fusions(fn, *args):
    found = [eqn.params["name"] for eqn in equations(jax.make_jaxpr(fn)(*args)) if eqn.primitive.name == "fusion"]
    return collections.Counter(found)


def assert_alike(got, expected, tolerance):
    chex.assert_trees_all_equal_structs(got, expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a = np.asarray(a)
        b = np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        finite = np.isfinite(b.astype(float))
        np.testing.assert_array_equal(a[~finite], b[~finite])
        assert not finite.any() or np.array_equal(a, b) or error(a[finite], b[finite]) < tolerance


def compare(fn, args, tolerance, around=lambda fn: fn):
    """Asserts that fusing changes nothing, inside `around`. Returns the fusions of the function itself."""
    fused, plain = (ja.with_packed_weights(fn, fuse=fuse) for fuse in (True, False))
    assert_alike(jax.jit(around(fused))(*args), jax.jit(around(plain))(*args), tolerance)
    return count_fusions(fused, *args)
