"""Rounding a convolution's filter so that the errors of its taps cancel.

Neighbouring pixels are much alike, so what reaches the output is mostly the sum of a channel's errors over its taps.
"""

import numpy as np

from jaxaccel.formats.array import Split
from jaxaccel.formats.spec import FORMATS


def balanced(w: np.ndarray, split: Split, taps: tuple[int, ...]) -> np.ndarray:
    """Returns the filter, rounded to float32 values that `int8_channel` stores exactly.

    Args:
      w: a finite filter.
      split: the roles of its axes.
      taps: the spatial axes of `split.shape`.
    """
    values = w.reshape(split.shape).astype(np.float32)
    scale = np.abs(values).max(axis=split.in_axes, keepdims=True) / (FORMATS["int8_channel"].offset - 1)
    steps = np.moveaxis(values / np.where(scale > 0, scale, 1), taps, range(len(taps)))
    by_tap = steps.reshape(int(np.prod(split.sizes(taps))), -1)
    codes = np.round(by_tap)
    excess = np.round((codes - by_tap).sum(axis=0))
    # The tap that was rounded furthest in the direction of the sum is rounded the other way.
    while (filters := np.flatnonzero(excess)).size:
        direction = np.sign(excess[filters])
        tap = ((codes[:, filters] - by_tap[:, filters]) * direction).argmax(axis=0)
        codes[tap, filters] -= direction
        excess[filters] -= direction
    result: np.ndarray = np.moveaxis(codes.reshape(steps.shape), range(len(taps)), taps) * scale
    return result.reshape(w.shape)
