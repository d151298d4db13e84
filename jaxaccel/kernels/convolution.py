"""One native CPU call for a 1-D or 2-D convolution, with a program after it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.kernels.assembler import assemble
from jaxaccel.kernels.axes import transposed
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.programs import Program, Step

MAX_ROUNDED_INPUTS = 65536
"""The limit on the inputs of one output. With more, a sum of 8-bit products might not fit an int32."""
_LARGEST_SETTING = 1 << 24
_PRODUCT = (Step("product"),)


@dataclasses.dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution.

    Attributes:
      inputs: the size of the image.
      outputs: the size of the result.
      taps: the size of the filter.
      stride: as `window_strides` of `lax.conv_general_dilated`.
      dilation: as its `rhs_dilation`.
      input_dilation: as its `lhs_dilation`.
      padding: the padding before and after the image.
      reversed: whether the filter's last tap comes first.
      tap_step: the distance between the rows of two taps in the filter's matrix.
    """

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    reversed: bool = False
    tap_step: int = 1

    @property
    def settings(self) -> tuple[int, ...]:
        """The fields that the native call takes, in the order in which `ffi_convolution.cc` reads them."""
        return self.taps, self.stride, self.dilation, self.input_dilation, self.padding[0], self.reversed, self.tap_step

    @property
    def reach(self) -> int:
        """How many inputs the windows span, padding included."""
        return ((self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation) // self.input_dilation + 2


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution of `float32[images, height, width, channels]` with a matrix of a column for each output channel.

    Attributes:
      windows: the height and the width.
      channels: the channels of the images.
      outputs: the channels of the result.
      groups: as `feature_group_count`.
      channel_step: the distance between the rows of two input channels in the matrix.
      format: the format of a packed matrix, or None for one of floats.
      rounds: whether each image is rounded to 8 bits, with one scale.
    """

    windows: tuple[Window, ...]
    channels: int
    outputs: int
    groups: int
    channel_step: int
    format: str | None = None
    rounds: bool = False

    @classmethod
    def of(cls, eqn: Any, steps: Mapping[int, int], reversed_axes: Sequence[int] = ()) -> "Convolution | None":
        """Returns a `conv_general_dilated` in this form, or None if the native call cannot run it.

        Args:
          eqn: the equation.
          steps: the distance between rows of the matrix, for each axis of the filter but that of its outputs.
          reversed_axes: the axes of the filter along which the matrix runs backwards.
        """
        params = eqn.params
        x_axes, filter_axes, out_axes = params["dimension_numbers"]
        x, filter, result = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
        sizes = (*(x.shape[axis] for axis in x_axes[1:]), *filter.shape, *(result.shape[axis] for axis in out_axes[1:]))
        if x.shape[x_axes[0]] == 0:  # The number of images alone may be symbolic.
            return None
        if x.ndim not in (3, 4) or params["batch_group_count"] != 1 or not all(type(n) is int and n for n in sizes):
            return None
        windows = [Window()] * (4 - x.ndim)
        for number, axis in enumerate(filter_axes[2:]):
            before, after = params["padding"][number]
            window = Window(
                inputs=x.shape[x_axes[2 + number]],
                outputs=result.shape[out_axes[2 + number]],
                taps=filter.shape[axis],
                stride=int(params["window_strides"][number]),
                dilation=int(params["rhs_dilation"][number]),
                input_dilation=int(params["lhs_dilation"][number]),
                padding=(int(before), int(after)),
                reversed=axis in reversed_axes,
                tap_step=steps[axis],
            )
            windows.append(window)
        groups = int(params["feature_group_count"])
        convolution = cls(tuple(windows), x.shape[x_axes[1]], result.shape[out_axes[1]], groups, steps[filter_axes[1]])
        settings = [convolution.channel_step, *(abs(setting) for window in windows for setting in window.settings)]
        # A wide dilation over a small image would make the padded copy far larger than the arrays are.
        padded = math.prod(window.reach for window in windows) * convolution.channels
        images = x.shape[x_axes[0]]
        excess = (padded - 4 * ((x.size + result.size) // images)) * (images if type(images) is int else 1)
        return convolution if max(settings) <= _LARGEST_SETTING and excess <= 2**20 else None

    @property
    def inputs(self) -> int:
        """The number of rows of the matrix."""
        return math.prod(window.taps for window in self.windows) * self.channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads one input channel, in a way that the depthwise kernel serves."""
        return 1 < self.groups == self.channels and all(window.input_dilation == 1 for window in self.windows)

    def __call__(self, x: jax.Array, *matrix: jax.Array) -> list[jax.Array]:
        """Returns the plain convolution in a list, as the native code of a fusion does."""
        return [self.run(x, matrix, (), _PRODUCT)]

    def run(self, x: jax.Array, matrix: Sequence[Any], operands: Sequence[jax.Array], after: Program) -> jax.Array:
        """Runs the native convolution, and the program `after` on its output pixels. It has no derivative.

        Args:
          x: the images.
          matrix: one array of floats, or the codes, scales and exponent of a packed stack, and a layer of that.
          operands: what `after` reads, as for `products.multiply`.
          after: computes the result from `Step("product")`.
        """
        groups = self.groups
        if self.is_depthwise and self.outputs > groups:
            x = jnp.repeat(x, self.outputs // groups, axis=3)
            groups = self.outputs
        shape = (x.shape[0], *(window.outputs for window in self.windows), self.outputs)
        code = assemble(after, [operand.shape[1] for operand in operands], self.outputs, after_product=True)
        result: jax.Array = library.call("jaxaccel_convolution", shape)(
            x,
            *operands,
            *matrix,
            format=self.format or "",
            rounds=self.rounds,
            groups=np.int64(groups),
            channel_step=np.int64(self.channel_step),
            windows=np.array([window.settings for window in self.windows], np.int64).reshape(-1),
            code=np.array(code, np.int32),
        )
        return result

    def through_xla(self, x: jax.Array, matrix: jax.Array) -> jax.Array:
        """Returns the convolution with a matrix of floats through XLA, without rounding the images."""
        height, width = self.windows
        axes = [(window.tap_step, window.taps) for window in self.windows]
        axes.append((self.channel_step, self.channels // self.groups))
        order = sorted(range(3), key=axes.__getitem__, reverse=True)
        filter = matrix.reshape(*(axes[axis][1] for axis in order), self.outputs).transpose(*np.argsort(order), 3)
        return lax.conv_general_dilated(
            x,
            lax.rev(filter, [axis for axis, window in enumerate(self.windows) if window.reversed]),
            window_strides=(height.stride, width.stride),
            padding=(height.padding, width.padding),
            lhs_dilation=(height.input_dilation, width.input_dilation),
            rhs_dilation=(height.dilation, width.dilation),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )


def channels_last(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns float32 images from an array with these axes of its batch, its channels and its space."""
    x = transposed(x, (axes[0], *axes[2:], axes[1])).astype(jnp.float32)
    return x if x.ndim == 4 else x[:, None]
