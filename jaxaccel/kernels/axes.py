"""Moving axes in a way that XLA can cancel."""

import math
from collections.abc import Sequence

import jax
from jax import lax


def transposed(x: jax.Array, order: Sequence[int]) -> jax.Array:
    """Returns `x.transpose(order)`. Axes that stay together move as one, so that XLA sees when another undoes it."""
    wanted = [axis for axis in order if x.shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in sorted(wanted):
        if runs and wanted.index(axis) == wanted.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    shape = [x.shape[axis] for axis in order]
    if len(runs) > 1:
        x = lax.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in runs])
        x = lax.transpose(x, sorted(range(len(runs)), key=lambda number: wanted.index(runs[number][0])))
    return lax.reshape(x, shape)
