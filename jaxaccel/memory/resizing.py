"""Running one equation on a slice of its operands, along an axis that runs through it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxaccel.memory.derivatives import may_repeat
from jaxaccel.memory.shards import leading_links
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.training.split import axes
from jaxaccel.training.split.axes import Axes, Link

_ALWAYS_WHOLE = ("random_", "sharding_constraint", "reshard", "layout_constraint")


class _NotSliceable(ValueError):
    """Raised where slices would mix examples. Planning checks first derivatives, so users meet it in higher ones."""

    def __init__(self) -> None:
        super().__init__(
            "fit_memory runs a function with a custom_jvp on slices of the batch, but this higher derivative of it "
            "mixes the examples; take it of the original function"
        )


class _SlicedValue(NamedTuple):
    """A value inside a function with a custom rule.

    Attributes:
      array: the slice or the whole array, or None while the function is only being checked.
      axis: the axis that is sliced, or None for a whole array.
      uniform: the axes along which a whole array is known to be constant.
    """

    array: Any
    axis: int | None = None
    uniform: frozenset[int] = frozenset()


def link_for(eqn: Equation, sliced_axes: Axes) -> Link | None:
    """Returns how an equation runs with its inputs sliced along these axes, or None if that changes its result.

    The link may ask for slices of further inputs.
    """
    if eqn.primitive.name == "custom_jvp_call":
        return _custom_jvp_link(eqn, sliced_axes)
    for link in links(eqn):
        if all(axis in (None, linked) for axis, linked in zip(sliced_axes, link.inputs, strict=True)):
            return link
    return None


def _custom_jvp_link(eqn: Equation, sliced_axes: Axes) -> Link | None:
    """Returns the link of a `custom_jvp` call, if the function and its rule both keep the slices apart."""
    if not may_repeat(eqn) or not all(map(_is_float, eqn.outvars)):
        return None
    operands = list(zip(eqn.invars, sliced_axes, strict=True))
    # An input with the shape of a sliced one is sliced too.
    axis_by_shape = {x.aval.shape: axis for x, axis in operands if axis is not None}
    inputs = [_SlicedValue(None, axis_by_shape.get(x.aval.shape) if axis is None else axis) for x, axis in operands]
    length = math.gcd(*(shape[axis] for shape, axis in axis_by_shape.items()))
    differentiated = [number for number, x in enumerate(eqn.invars) if _is_float(x)]
    tangents = [inputs[number] for number in differentiated]
    checker = _Slicer(length, computes=False)
    try:
        outputs = tuple(x.axis for x in checker.step(eqn, inputs))
        by_rule = checker.walk(_trace_jvp(eqn, differentiated), [*inputs, *tangents])
    except Exception:  # also from a rule that refuses a tangent for some of its arguments
        return None
    agrees = None not in outputs and tuple(x.axis for x in by_rule) == (*outputs, *outputs)
    return Link(tuple(x.axis for x in inputs), outputs) if agrees else None


def links(eqn: Equation) -> Iterator[Link]:
    """Yields a primitive's axes along which each slice of the outputs comes from the same slice of the inputs."""
    atoms = (*eqn.invars, *eqn.outvars)
    is_plain = all(isinstance(x.aval, jax.core.ShapedArray) and x.aval.size for x in atoms)
    if not is_plain or not eqn.outvars or eqn.primitive.name.startswith(_ALWAYS_WHOLE) or not may_repeat(eqn):
        return
    for link in leading_links(eqn):
        axis_lengths = lengths(eqn, link)
        stays_in_place = eqn.primitive.name == "reshape" or (len(axis_lengths) == 1 and not any(link.offsets))
        if stays_in_place and None not in link.outputs and math.gcd(*axis_lengths) > 1:
            yield link


def lengths(eqn: Equation, link: Link) -> set[int]:
    """Returns the distinct lengths of the axes that a link connects. Only a reshape may have several."""
    pairs = zip((*eqn.invars, *eqn.outvars), (*link.inputs, *link.outputs), strict=True)
    return {x.aval.shape[axis] for x, axis in pairs if axis is not None}


def on_slices(link: Link, count: int) -> jaxprs.Step:
    """Returns a step that runs an equation on one of `count` slices along a link."""

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name != "custom_jvp_call":
            return jaxprs.bind(eqn.replace(params=axes.local_params(eqn, link, count)), inputs)
        return [x.array for x in _Slicer(count, computes=True).step(eqn, list(map(_SlicedValue, inputs, link.inputs)))]

    return step


@dataclasses.dataclass(frozen=True)
class _Slicer:
    """Runs a function with a `custom_jvp`, such as `softmax`, on slices, though its jaxprs have the whole shapes.

    Attributes:
      count: the number of slices.
      computes: False only checks that the function can be sliced, and follows the axes without any arrays.
    """

    count: int
    computes: bool

    def walk(self, jaxpr: Any, inputs: Sequence[_SlicedValue]) -> list[_SlicedValue]:
        return jaxprs.walk(jaxpr, inputs, self.step, _SlicedValue)

    def step(self, eqn: Equation, inputs: list[_SlicedValue]) -> Sequence[_SlicedValue]:
        flow = jaxprs.control_flow(eqn)
        is_custom = eqn.primitive.name == "custom_jvp_call"
        if isinstance(flow, jaxprs.Call) and (is_custom or (flow.kind == "jit" and not jaxprs.is_sharded_jit(eqn))):
            if is_custom and self.computes:
                return self._with_rule(eqn, flow.body, inputs)
            return self.walk(flow.body, inputs)
        if all(x.axis is None for x in inputs):
            return self._step_unsliced(eqn, inputs)
        link = link_for(eqn, tuple(x.axis for x in inputs))
        if link is None or any(length % self.count for length in lengths(eqn, link)):
            raise _NotSliceable
        operands = list(map(self._slice_of, inputs, link.inputs))
        outputs = on_slices(link, self.count)(eqn, operands) if self.computes else [None] * len(eqn.outvars)
        return list(map(_SlicedValue, outputs, link.outputs))

    def _step_unsliced(self, eqn: Equation, inputs: list[_SlicedValue]) -> list[_SlicedValue]:
        """Runs an equation that reads no slice, and finds the axes along which its outputs are constant."""
        outputs = jaxprs.bind(eqn, [x.array for x in inputs]) if self.computes else [None] * len(eqn.outvars)
        uniform_links = [
            link
            for link in links(eqn)
            # A uniform axis that a reshape merges with the next one is only periodic.
            if len(lengths(eqn, link)) == 1
            and all(axis in (None, *x.uniform) for x, axis in zip(inputs, link.inputs, strict=True))
        ]
        values = []
        for number, array in enumerate(outputs):
            linked_axes = (link.outputs[number] for link in uniform_links)
            values.append(_SlicedValue(array, None, frozenset(axis for axis in linked_axes if axis is not None)))
        return values

    def _slice_of(self, value: _SlicedValue, axis: int | None) -> Any:
        """Returns a value as sliced along `axis`. A whole one must be constant along it, so that any slice will do."""
        if value.axis == axis:
            return value.array
        if axis is None or axis not in value.uniform:
            raise _NotSliceable
        if not self.computes:
            return None
        return lax.slice_in_dim(value.array, 0, value.array.shape[axis] // self.count, axis=axis)

    def _with_rule(self, eqn: Equation, body: Any, inputs: list[_SlicedValue]) -> list[_SlicedValue]:
        """Calls a new `custom_jvp` function, whose body and rule are those of the equation on slices."""
        results = _Slicer(self.count, computes=False).walk(body, inputs)

        def with_arrays(values: Sequence[_SlicedValue], arrays: Sequence[Any]) -> list[_SlicedValue]:
            return [value._replace(array=x) for value, x in zip(values, arrays, strict=True)]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            differentiated = [number for number, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
            sliced_tangents = [_SlicedValue(tangents[number], inputs[number].axis) for number in differentiated]
            outputs = self.walk(_trace_jvp(eqn, differentiated), [*with_arrays(inputs, primals), *sliced_tangents])
            arrays = [self._slice_of(x, result.axis) for x, result in zip(outputs, 2 * results, strict=True)]
            return arrays[: len(results)], arrays[len(results) :]

        function = jax.custom_jvp(lambda *arrays: [x.array for x in self.walk(body, with_arrays(inputs, arrays))])
        function.defjvp(rule, symbolic_zeros=True)
        return with_arrays(results, function(*(x.array for x in inputs)))


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _trace_jvp(eqn: Equation, differentiated: Sequence[int]) -> Any:
    """Returns a jaxpr from an equation's inputs and some of their tangents to its outputs and all their tangents."""

    def jvp(inputs: list[Any], tangents: list[Any]) -> Any:
        def call(*primals: Any) -> list[Any]:
            replaced = dict(zip(differentiated, primals, strict=True))
            return jaxprs.bind(eqn, [replaced.get(number, x) for number, x in enumerate(inputs)])

        return jax.jvp(call, [inputs[number] for number in differentiated], tangents)

    avals = [x.aval for x in eqn.invars]
    with eqn.ctx.manager:
        return jax.make_jaxpr(jvp)(avals, [avals[number] for number in differentiated])
