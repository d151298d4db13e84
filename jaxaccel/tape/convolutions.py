"""The FLOPs of convolutions and of their gradients.

JAX writes both gradients of a convolution as convolutions, padded and dilated with zeros that do no work. Their own
shapes do not tell those zeros from the padding that published figures count. So a gradient is recognised by the
convolution that it stems from, and costs what that one does.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jaxaccel.tape.locations import read_name_stack
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

PRIMITIVE = "conv_general_dilated"


class _Axis(NamedTuple):
    """One spatial axis of a convolution. `padding` is the padding before the first input."""

    inputs: int
    input_dilation: int
    window: int
    window_dilation: int
    outputs: int
    stride: int
    padding: int

    def for_input_gradient(self) -> "_Axis":
        return self._replace(
            inputs=self.outputs,
            input_dilation=self.stride,
            outputs=self.inputs,
            stride=self.input_dilation,
            padding=(self.window - 1) * self.window_dilation - self.padding,
        )

    def for_kernel_gradient(self) -> "_Axis":
        return self._replace(
            window=self.outputs, window_dilation=self.stride, outputs=self.window, stride=self.window_dilation
        )

    def taps(self) -> int:
        """Returns the multiply-adds along this axis: the window times the outputs, or times the inputs if transposed.

        A transposed convolution has a dilated input, or full padding. It never costs more than a dense one of its
        shape, and its window counts as no wider than its output.
        """
        dense = self.outputs * self.window
        is_fully_padded = self.outputs == self.inputs + (self.window - 1) * self.window_dilation
        if self.input_dilation == 1 and not (is_fully_padded and self.stride == 1):
            return dense
        return min(sum(map(self._inputs_at_tap, range(self.window))), self.inputs * self.outputs, dense)

    def _inputs_at_tap(self, tap: int) -> int:
        """Returns how many inputs one tap of the window meets. A stride skips some, in a pattern of that period."""
        offset = self.padding - tap * self.window_dilation
        firsts = (i for i in range(self.stride) if (i * self.input_dilation + offset) % self.stride == 0)
        return sum(len(range(first, self.inputs, self.stride)) for first in firsts)


class ConvolutionCounter:
    """Counts the FLOPs of one program's convolutions, and remembers the shapes that their gradients will have."""

    def __init__(self) -> None:
        # The key holds the positions of the input's batch and feature axes, which the kernel's gradient swaps, and
        # then the spatial axes.
        self._taps_of_gradients: dict[tuple[tuple[int, ...], tuple[_Axis, ...]], int] = {}

    def register(self, jaxpr: Any, outer: frozenset[str] = frozenset()) -> None:
        """Remembers the gradients of all convolutions in a jaxpr, since a gradient may outlive a dead convolution."""
        for eqn in jaxprs.opened(jaxpr).eqns:
            bodies = list(jaxprs_in_params(eqn.params))
            if bodies or eqn.primitive.name == PRIMITIVE:
                transforms = outer | read_name_stack(eqn.source_info.name_stack)[1]
                if not bodies:
                    self.flops(eqn, transforms)
                for body in bodies:
                    self.register(body, transforms)

    def flops(self, eqn: Equation, transforms: frozenset[str]) -> int:
        """Returns a convolution's FLOPs, and remembers its gradients. `transforms` is as in `Location`."""
        params = eqn.params
        layout = params["dimension_numbers"]
        _, _, *inputs = _sizes(eqn.invars[0], layout.lhs_spec)
        _, input_features, *window = _sizes(eqn.invars[1], layout.rhs_spec)
        batch, output_features, *outputs = _sizes(eqn.outvars[0], layout.out_spec)
        paddings = [before for before, _ in params["padding"]]
        columns = inputs, params["lhs_dilation"], window, params["rhs_dilation"], outputs, params["window_strides"]
        axes = tuple(_Axis(*map(int, row)) for row in zip(*columns, paddings, strict=True))

        taps = math.prod(axis.taps() for axis in axes)
        if "transpose" in transforms and "recomputed" not in transforms:
            taps = self._taps_of_gradients.get((tuple(layout.lhs_spec[:2]), axes), taps)

        input_gradient = tuple(layout.out_spec[:2]), tuple(axis.for_input_gradient() for axis in axes)
        kernel_gradient = tuple(layout.lhs_spec[1::-1]), tuple(axis.for_kernel_gradient() for axis in axes)
        self._taps_of_gradients.setdefault(input_gradient, taps)
        self._taps_of_gradients.setdefault(kernel_gradient, taps)
        return 2 * batch * output_features * input_features * taps


def _sizes(atom: Any, order: Sequence[int]) -> list[int]:
    return [atom.aval.shape[axis] for axis in order]
