"""Random convolutions, and their results in float64."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from jax import lax


@dataclasses.dataclass(frozen=True)
class Case:
    """Images are `[batch, channels, *space]` and filters `[outputs, channels, *taps]`, before the orders move them."""

    images: tuple
    filter: tuple
    strides: tuple
    padding: tuple
    input_dilation: tuple
    dilation: tuple
    groups: int = 1
    reversed: tuple = ()
    orders: tuple | None = None

    def stored(self, array, which):
        """Returns the images (0), the filter (1) or the result (2) with its axes in the case's order."""
        return array.transpose(np.argsort(self.orders[which])) if self.orders else array

    def __call__(self, w, x):
        numbers = lax.ConvDimensionNumbers(*self.orders) if self.orders else None
        flipped = [(self.orders[1] if self.orders else range(w.ndim))[2 + axis] for axis in self.reversed]
        w = jnp.flip(w, flipped) if flipped else w
        settings = self.strides, self.padding, self.input_dilation, self.dilation
        return lax.conv_general_dilated(x, w, *settings, numbers, self.groups)

    @property
    def counts(self):
        sizes = zip(self.images[2:], self.input_dilation, self.padding, self.filter[2:], self.dilation, strict=True)
        spans = [(size - 1) * step + sum(padding) - (taps - 1) * gap for size, step, padding, taps, gap in sizes]
        return [span // stride + 1 if span >= 0 else 0 for span, stride in zip(spans, self.strides, strict=True)]

    def in_float64(self, w, x):
        """Adds up one tap at a time, for arrays in the first orders."""
        w = np.flip(np.float64(w), [2 + axis for axis in self.reversed])
        x = np.float64(x).reshape(len(x), self.groups, -1, *x.shape[2:])
        out = np.zeros((len(x), len(w), *self.counts))
        for taps in itertools.product(*map(range, w.shape[2:])):
            values = x
            for axis, tap in enumerate(taps):
                place = (
                    np.arange(self.counts[axis]) * self.strides[axis]
                    + tap * self.dilation[axis]
                    - self.padding[axis][0]
                )
                index, between = divmod(place, self.input_dilation[axis])
                exists = (between == 0) & (index >= 0) & (index < x.shape[3 + axis])
                values = np.take(values, np.where(exists, index, 0), 3 + axis)
                values = values * exists.reshape(-1, *[1] * (len(taps) - 1 - axis))
            weights = w[(..., *taps)].reshape(self.groups, -1, w.shape[1])
            out += np.einsum("bgc...,goc->bgo...", values, weights).reshape(out.shape)
        return out


def simple(channels, outputs, taps=3, size=9, groups=1, batch=1, stride=1, input_dilation=1):
    """Returns a 2-D case with its channels last."""
    settings = ((x, x) for x in (stride, (taps // 2, taps // 2), input_dilation, 1))
    shapes = (batch, channels, size, size), (outputs, channels // groups, taps, taps)
    return Case(*shapes, *settings, groups, orders=((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)))


@st.composite
def cases(draw):
    rank = draw(st.sampled_from([2, 2, 1]))

    def each(values):
        return tuple(draw(values) for _ in range(rank))

    groups, depth, width = draw(
        st.tuples(
            st.sampled_from([1, 1, 1, 2, 5]),
            st.sampled_from([16, 3, 1, 8, 21]),
            st.sampled_from([24, 1, 7, 64, 150, 290]),
        )
        | st.tuples(st.sampled_from([3, 20, 40, 270]), st.just(1), st.sampled_from([1, 1, 2]))
    )
    case = Case(
        images=(draw(st.integers(1, 3)), groups * depth, *each(st.integers(3, 14))),
        filter=(groups * width, depth, *each(st.sampled_from([3, 1, 2, 5]))),
        strides=each(st.sampled_from([1, 1, 2, 3])),
        padding=each(st.tuples(st.integers(-1, 4), st.integers(-1, 4))),
        input_dilation=each(st.sampled_from([1, 1, 2, 3])),
        dilation=each(st.sampled_from([1, 1, 2])),
        groups=groups,
        reversed=tuple(axis for axis in range(rank) if draw(st.booleans())),
        orders=tuple(tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)),
    )
    assume(all(case.counts))
    return case


def exact_images(shape, seed, kind):
    """Returns whole numbers that span just the range of an 8-bit code in each image, so that rounding loses nothing."""
    low, high = {"signed": (-100, 154), "gelu": (-9, 245)}.get(kind, (0, 255))
    random = np.random.default_rng(seed)
    x = random.integers(low, high + 1, shape).astype(np.float32)
    if kind in ("relu", "gelu"):  # Few values are large.
        x = np.where(random.random(shape) < 0.02, x, x // 3)
    flat = x.reshape(len(x), -1)
    flat[:, 0], flat[:, -1] = low, high
    return x
