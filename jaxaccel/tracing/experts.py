"""Finding an einsum of rows, gates and a stack of experts, such as `"td,te,edh->th"` with one-hot gates.

It is traced as two `dot_general`s, in any of three orders. They are joined into one equation, which multiplies each row
only by the experts whose gates are not zero.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

primitive = Primitive("gated_product")
"""Takes rows, experts and gates. It is never bound: its `parts` are the two equations, and its `labels` a `Labels`."""

_MIN_OUTPUTS = 32
"""With fewer outputs, copying each row for each expert would cost more than the product."""


class Labels(NamedTuple):
    """A number for each axis, like the letters of an einsum.

    Attributes:
      x: the labels of the rows' axes.
      weight: the labels of the experts' axes.
      gates: the labels of the gates' axes.
      result: the labels of the result's axes.
      expert: the label that counts the experts.
      input: the label of the contracted features.
      output: the label of the result's features.
    """

    x: tuple[int, ...]
    weight: tuple[int, ...]
    gates: tuple[int, ...]
    result: tuple[int, ...]
    expert: int
    input: int
    output: int


def joined(jaxpr: Any) -> list[Equation]:
    """Returns a jaxpr's equations, with each pair of products that is such an einsum as one equation."""
    eqns = jaxprs.opened(jaxpr).eqns
    dots = {eqn.outvars[0]: eqn for eqn in eqns if eqn.primitive.name == "dot_general"}
    atoms = itertools.chain(jaxprs.outputs(jaxpr), *(eqn.invars for eqn in eqns)) if len(dots) > 1 else ()
    reads = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
    changes: dict[int, Equation | None] = {}
    for second, side in itertools.product(dots.values(), (0, 1)):
        atom = second.invars[side]
        first = None if isinstance(atom, Literal) or reads[atom] != 1 else dots.get(atom)
        if not first or id(first) in changes or id(second) in changes:
            continue
        if both := _as_one(first, second, side):
            changes |= {id(first): None, id(second): both}
    return [new for eqn in eqns if (new := changes.get(id(eqn), eqn)) is not None]


def _as_one(first: Equation, second: Equation, side: int) -> Equation | None:
    """Returns the gated product that two products make, or None. Operand `side` of the second is the first's result."""
    numbers = itertools.count()
    left = tuple(next(numbers) for _ in first.invars[0].aval.shape)
    right, middle = _labels_of(first, 0, left, numbers)
    third, result = _labels_of(second, side, middle, numbers)
    operands = list(zip((*first.invars, second.invars[1 - side]), (left, right, third), strict=True))
    if not all(type(size) is int and size for atom, _ in operands for size in atom.aval.shape):
        return None
    for (x, x_labels), (weight, weight_labels), (gates, gate_labels) in itertools.permutations(operands):
        if len(weight_labels) != 3:
            continue
        expert, *matrix = weight_labels
        input, output = matrix if matrix[1] in result else matrix[::-1]
        rows = set(result) - {output}
        fits = output in result and set(gate_labels) == rows | {expert} and set(x_labels) - {expert} == rows | {input}
        if fits and rows.isdisjoint(weight_labels) and weight.aval.shape[weight_labels.index(output)] >= _MIN_OUTPUTS:
            labels = Labels(x_labels, weight_labels, gate_labels, result, expert, input, output)
            params = {"parts": (first, second), "labels": labels}
            return second.replace(primitive=primitive, invars=[x, weight, gates], params=params)
    return None


def _labels_of(
    dot: Equation, side: int, given: tuple[int, ...], numbers: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the labels of a product's other operand and of its result, given those of operand `side`."""
    contracted, batch = dot.params["dimension_numbers"]
    partners = dict(zip((*contracted[1 - side], *batch[1 - side]), (*contracted[side], *batch[side]), strict=True))
    axes = range(dot.invars[1 - side].aval.ndim)
    other = tuple(given[partners[axis]] if axis in partners else next(numbers) for axis in axes)
    both = (other, given) if side else (given, other)
    free = (
        x
        for operand in (0, 1)
        for axis, x in enumerate(both[operand])
        if axis not in (*contracted[operand], *batch[operand])
    )
    return other, (*(both[0][axis] for axis in batch[0]), *free)


def run_apart(
    eqn: Equation, inputs: Sequence[Any], step: Callable[[Equation, list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """Runs the two equations that were joined, through `step`."""
    values = dict(zip(map(id, eqn.invars), inputs, strict=True))
    for part in eqn.params["parts"]:
        (values[id(part.outvars[0])],) = step(part, [values[id(atom)] for atom in part.invars])
    return [values[id(eqn.outvars[0])]]


def run_gated(labels: Labels, x: jax.Array, gates: jax.Array, multiply: Callable[..., jax.Array]) -> jax.Array:
    """Computes the einsum. `multiply` takes `[entries, 1, inputs]` and each entry's expert, or -1 for zeros."""
    rows = [label for label in labels.result if label != labels.output]
    gates = gates.transpose([labels.gates.index(label) for label in (*rows, labels.expert)])
    wanted = (*rows, labels.expert, labels.input)
    places = [place for place, label in enumerate(wanted) if label in labels.x]
    x = x.transpose([labels.x.index(wanted[place]) for place in places])
    x = lax.broadcast_in_dim(x, (*gates.shape, x.shape[-1]), places)
    experts = jnp.where(_is_open(gates) > 0, lax.broadcasted_iota(jnp.int32, gates.shape, len(rows)), -1)
    y = multiply(x.reshape(math.prod(gates.shape), 1, -1), experts.reshape(-1)).reshape(*gates.shape, -1)
    total = (y * gates[..., None]).sum(axis=-2)
    return total.transpose([(*rows, labels.output).index(label) for label in labels.result])


@jax.custom_jvp
def _is_open(gates: jax.Array) -> jax.Array:
    return (gates != 0).astype(gates.dtype)


@_is_open.defjvp
def _every_gate_is_open(primals: tuple[jax.Array], _: Any) -> tuple[jax.Array, jax.Array]:
    """Opens all gates under differentiation, since the derivative for a gate of zero needs its expert's result."""
    return jnp.ones_like(primals[0]), jnp.zeros_like(primals[0])
