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
    """First derivatives are checked while planning, so a user meets this only in a higher one."""

    def __init__(self) -> None:
        super().__init__(
            "fit_memory runs a function with a custom_jvp on slices of the batch, but this higher derivative of it "
            "mixes the examples; take it of the original function"
        )


class _Array(NamedTuple):
    """A value inside a function with a custom rule.

    Attributes:
      array: the slice or the whole, or None while the function is only checked.
      axis: the one that is sliced, if any.
      uniform: the axes along which a whole value is known not to change.
    """

    array: Any
    axis: int | None = None
    uniform: frozenset[int] = frozenset()


def link_for(eqn: Equation, given: Axes) -> Link | None:
    """Returns how the equation runs if its inputs are sliced along these axes, or None if that changes its result.

    The link may ask for slices of further inputs.
    """
    if eqn.primitive.name != "custom_jvp_call":
        matching = (x for x in links(eqn) if all(at in (None, own) for at, own in zip(given, x.inputs, strict=True)))
        return next(matching, None)
    if not may_repeat(eqn) or not all(map(_is_float, eqn.outvars)):
        return None
    shapes = {x.aval.shape: at for x, at in zip(eqn.invars, given, strict=True) if at is not None}
    inputs = [
        _Array(None, shapes.get(x.aval.shape) if at is None else at) for x, at in zip(eqn.invars, given, strict=True)
    ]
    length = math.gcd(*(shape[at] for shape, at in shapes.items()))
    moving = [number for number, x in enumerate(eqn.invars) if _is_float(x)]
    try:
        outputs = tuple(x.axis for x in _Slicer(length, is_run=False).step(eqn, inputs))
        by_rule = _Slicer(length, is_run=False).walk(_trace_jvp(eqn, moving), [*inputs, *(inputs[i] for i in moving)])
    except Exception:  # also from a rule that refuses a tangent for some of its arguments
        return None
    agrees = None not in outputs and tuple(x.axis for x in by_rule) == 2 * outputs
    return Link(tuple(x.axis for x in inputs), outputs) if agrees else None


def links(eqn: Equation) -> Iterator[Link]:
    """Yields a primitive's axes along which each slice of the outputs comes from the same slice of the inputs."""
    atoms = (*eqn.invars, *eqn.outvars)
    is_plain = all(isinstance(x.aval, jax.core.ShapedArray) and x.aval.size for x in atoms)
    if not is_plain or not eqn.outvars or eqn.primitive.name.startswith(_ALWAYS_WHOLE) or not may_repeat(eqn):
        return
    for link in leading_links(eqn):
        found = lengths(eqn, link)
        stays_in_place = eqn.primitive.name == "reshape" or (len(found) == 1 and not any(link.offsets))
        if stays_in_place and None not in link.outputs and math.gcd(*found) > 1:
            yield link


def lengths(eqn: Equation, link: Link) -> set[int]:
    places = zip((*eqn.invars, *eqn.outvars), (*link.inputs, *link.outputs), strict=True)
    return {x.aval.shape[axis] for x, axis in places if axis is not None}


def on_slices(link: Link, count: int) -> jaxprs.Step:
    """Returns a step that runs an equation on one of `count` slices along a link."""

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name != "custom_jvp_call":
            return jaxprs.bind(eqn.replace(params=axes.local_params(eqn, link, count)), inputs)
        return [x.array for x in _Slicer(count, is_run=True).step(eqn, list(map(_Array, inputs, link.inputs)))]

    return step


@dataclasses.dataclass(frozen=True)
class _Slicer:
    """Runs or checks a function with a `custom_jvp`, such as `softmax`, whose jaxprs have the whole shapes."""

    count: int
    is_run: bool

    def walk(self, jaxpr: Any, inputs: Sequence[_Array]) -> list[_Array]:
        return jaxprs.walk(jaxpr, inputs, self.step, _Array)

    def step(self, eqn: Equation, inputs: list[_Array]) -> Sequence[_Array]:
        flow = jaxprs.control_flow(eqn)
        is_custom = eqn.primitive.name == "custom_jvp_call"
        if isinstance(flow, jaxprs.Call) and (is_custom or (flow.kind == "jit" and not jaxprs.is_placed(eqn))):
            return (
                self._with_rule(eqn, flow.body, inputs) if is_custom and self.is_run else self.walk(flow.body, inputs)
            )
        if all(x.axis is None for x in inputs):
            return self._whole(eqn, inputs)
        link = link_for(eqn, tuple(x.axis for x in inputs))
        if link is None or any(length % self.count for length in lengths(eqn, link)):
            raise _NotSliceable
        operands = list(map(self._slice_of, inputs, link.inputs))
        outputs = on_slices(link, self.count)(eqn, operands) if self.is_run else [None] * len(eqn.outvars)
        return list(map(_Array, outputs, link.outputs))

    def _whole(self, eqn: Equation, inputs: list[_Array]) -> list[_Array]:
        outputs = jaxprs.bind(eqn, [x.array for x in inputs]) if self.is_run else [None] * len(eqn.outvars)
        # A uniform axis that a reshape merges with the next one is only periodic.
        intact = (x for x in links(eqn) if len(lengths(eqn, x)) == 1)
        uniform = [x for x in intact if all(at in (None, *y.uniform) for y, at in zip(inputs, x.inputs, strict=True))]
        kept = ({link.outputs[number] for link in uniform} for number in range(len(outputs)))
        return [
            _Array(x, None, frozenset(at for at in own if at is not None)) for x, own in zip(outputs, kept, strict=True)
        ]

    def _slice_of(self, value: _Array, axis: int | None) -> Any:
        if value.axis == axis:
            return value.array
        if axis is None or axis not in value.uniform:
            raise _NotSliceable
        return (
            lax.slice_in_dim(value.array, 0, value.array.shape[axis] // self.count, axis=axis) if self.is_run else None
        )

    def _with_rule(self, eqn: Equation, body: Any, inputs: list[_Array]) -> list[_Array]:
        results = _Slicer(self.count, is_run=False).walk(body, inputs)

        def like(values: Sequence[_Array], arrays: Sequence[Any]) -> list[_Array]:
            return [value._replace(array=x) for value, x in zip(values, arrays, strict=True)]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            moving = [number for number, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
            moved = [_Array(tangents[number], inputs[number].axis) for number in moving]
            outputs = self.walk(_trace_jvp(eqn, moving), [*like(inputs, primals), *moved])
            arrays = [self._slice_of(x, result.axis) for x, result in zip(outputs, 2 * results, strict=True)]
            return arrays[: len(results)], arrays[len(results) :]

        function = jax.custom_jvp(lambda *arrays: [x.array for x in self.walk(body, like(inputs, arrays))])
        function.defjvp(rule, symbolic_zeros=True)
        return like(results, function(*(x.array for x in inputs)))


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _trace_jvp(eqn: Equation, moving: Sequence[int]) -> Any:
    """Returns the jaxpr from an equation's inputs and the tangents of some of them to its outputs and theirs."""

    def jvp(inputs: list[Any], tangents: list[Any]) -> Any:
        def call(*given: Any) -> list[Any]:
            replaced = dict(zip(moving, given, strict=True))
            return jaxprs.bind(eqn, [replaced.get(number, x) for number, x in enumerate(inputs)])

        return jax.jvp(call, [inputs[number] for number in moving], tangents)

    avals = [x.aval for x in eqn.invars]
    with eqn.ctx.manager:
        return jax.make_jaxpr(jvp)(avals, [avals[number] for number in moving])
