"""Weights that are scaled, sliced, concatenated, reversed or gathered before they are used.

No `View` can follow such a step, so it is deferred. When a product comes, the step moves to the activations or to the
result, and the product reads the packed weight. For any other use it runs on floats after all. The survey and the
rewriter both use these rules.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.kernels.checks import FLOAT_DTYPES
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.uses import Axes
from jaxaccel.tracing.views import View, clamp

_MIN_SLICE_FRACTION = 1 / 16
"""A product with a slice computes with the whole weight, so a smaller slice is left to floats."""


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    """Output number `output` of a deferred equation. At least one of its `inputs` is a weight."""

    eqn: Equation
    inputs: Sequence[Any]
    output: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this output."""
        return tuple(self.eqn.outvars[self.output].aval.shape)

    def input_shape(self, number: int) -> tuple[int, ...]:
        """Returns the shape of one of the equation's inputs."""
        return tuple(self.eqn.invars[number].aval.shape)


def is_weight(value: Any) -> bool:
    """Whether a value stands for a parameter whose floats have not been computed."""
    return isinstance(value, View | Derived)


def defer(eqn: Equation, inputs: Sequence[Any]) -> list[Derived] | None:
    """Returns stand-ins for an equation's outputs if a later product might do without them, and else None."""
    name = eqn.primitive.name
    if name not in _RULES or not any(map(is_weight, inputs)):
        return None
    avals = [atom.aval for atom in eqn.outvars]
    if not all(aval.dtype.name in FLOAT_DTYPES and _is_plain_matrix(aval) for aval in avals):
        return None
    if name in ("mul", "div"):
        fits = _scaled_operand(eqn, inputs) is not None
    elif name in ("concatenate", "stack"):
        fits = True
    elif name == "gather":
        fits = is_weight(inputs[0]) and _gathered_axis(eqn) is not None
    elif name == "slice":
        fits = set(eqn.params["strides"] or ()) <= {1}
    else:
        fits = isinstance(inputs[0], Derived) or name in ("split", "rev")
    return [Derived(eqn, tuple(inputs), number) for number in range(len(avals))] if fits else None


def _is_plain_matrix(aval: Any) -> bool:
    has_sizes = all(type(size) is int and size for size in aval.shape)
    return has_sizes and sum(size > 1 for size in aval.shape) > 1


class Runner(Protocol):
    """What a `Plan` needs from whoever runs it."""

    def floats(self, value: Any, aval: Any) -> jax.Array:
        """Returns an input of a deferred equation as an array."""

    def multiply(self, view: View, axes: Axes, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        """Multiplies by a view of a packed weight. `x`, `layers` and the result are as for `Plan.run`."""


class Plan(NamedTuple):
    """How to compute a product with a weight.

    Attributes:
      products: the views that are multiplied, and how.
      needed: the other values that are read, each with the name of the primitive that would have read it.
      run: takes a `Runner`, `x[batch, rows, contracted]` and, where `axes.is_routed`, the flat index along the batch
        axes for each entry of that batch. It returns `float32[batch, rows, free]`, with zeros for an index of -1.
    """

    products: list[tuple[View, Axes]]
    needed: list[tuple[Any, str]]
    run: Callable[[Runner, jax.Array, jax.Array | None], jax.Array]


def plan(weight: View | Derived, axes: Axes) -> Plan | None:
    """Returns how to multiply by a weight along these axes, or None if the product needs the weight's floats."""
    if isinstance(weight, View):
        return Plan([(weight, axes)], [], lambda runner, x, layers: runner.multiply(weight, axes, x, layers))
    name = weight.eqn.primitive.name
    return None if axes.is_convolution and name not in _FILTER_STEPS else _RULES[name](weight, axes)


def _sizes(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [shape[axis] for axis in axes]


def _same(weight: Derived, axes: Axes) -> Plan | None:
    return plan(weight.inputs[0], axes)


def _transpose(weight: Derived, axes: Axes) -> Plan | None:
    order = weight.eqn.params["permutation"]
    return plan(weight.inputs[0], axes.renamed(lambda group: tuple(order[axis] for axis in group)))


def _reverse(weight: Derived, axes: Axes) -> Plan | None:
    """Plans a filter that is flipped along its spatial axes, as in a transposed convolution."""
    flipped = {axis for axis in weight.eqn.params["dimensions"] if weight.shape[axis] > 1}
    if not axes.is_convolution or not flipped <= set(axes.contracted[1:]):
        return None
    return plan(weight.inputs[0], axes._replace(reversed=tuple(flipped ^ set(axes.reversed))))


def _reshape(weight: Derived, axes: Axes) -> Plan | None:
    """Plans through a reshape. Axes that it splits or merges must have one role, and stay in their order."""
    params = weight.eqn.params
    old = weight.input_shape(0)
    new = weight.shape
    placed = list(params.get("broadcast_dimensions", ()))
    is_transposed = weight.eqn.primitive.name == "reshape" and params["dimensions"] is not None
    if math.prod(old) != math.prod(new) or is_transposed or placed != sorted(placed):
        return None
    old_ends, new_ends = (list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (old, new))
    cuts = sorted(set(old_ends) & set(new_ends))

    def run_of(shape: Sequence[int], ends: Sequence[int], low: int, high: int) -> tuple[int, ...]:
        return tuple(axis for axis, end in enumerate(ends) if low < end <= high and shape[axis] > 1)

    runs = {run_of(new, new_ends, *bounds): run_of(old, old_ends, *bounds) for bounds in itertools.pairwise([1, *cuts])}

    def in_old_axes(group: Sequence[int]) -> tuple[int, ...]:
        nontrivial = tuple(axis for axis in group if new[axis] > 1)
        starts = range(len(nontrivial))
        return tuple(
            axis
            for start in starts
            for run in runs
            if run and nontrivial[start : start + len(run)] == run
            for axis in runs[run]
        )

    inner = axes.renamed(in_old_axes)
    found = {*inner.batch, *inner.contracted, *inner.free}
    if any(size > 1 and axis not in found for axis, size in enumerate(old)):
        return None
    single = tuple(axis for axis in range(len(old)) if axis not in found)
    return plan(weight.inputs[0], inner._replace(free=inner.free + single))


def _scaled_operand(eqn: Equation, inputs: Sequence[Any]) -> int | None:
    """Returns which input of a `mul` or `div` is a weight that the other is broadcast against."""
    sizes = [atom.aval.size for atom in eqn.invars]
    number = int(sizes[1] > sizes[0] and eqn.primitive.name == "mul")
    other_is_broadcast = sizes[1 - number] < sizes[number] == eqn.outvars[0].aval.size
    return number if is_weight(inputs[number]) and other_is_broadcast else None


def _weight_operand(weight: Derived) -> int:
    """Returns which input of a deferred `mul`, `div` or cast is the weight."""
    return int(len(weight.inputs) > 1 and _scaled_operand(weight.eqn, weight.inputs) == 1)


def _scale(weight: Derived, axes: Axes) -> Plan | None:
    """Moves a factor to the activations if it varies along contracted axes, and else to the result."""
    number = _weight_operand(weight)
    other = weight.inputs[1 - number]
    aval = weight.eqn.invars[1 - number].aval
    varying = {axis for axis, size in enumerate(aval.shape) if size > 1}
    scales_inputs = not varying.isdisjoint(axes.contracted)
    inner = plan(weight.inputs[number], axes)
    if inner is None or (scales_inputs and (axes.is_convolution or not varying.isdisjoint(axes.free))):
        return None
    side = axes.contracted if scales_inputs else axes.free
    batch = () if varying.isdisjoint(axes.batch) else axes.batch
    apply = jnp.multiply if weight.eqn.primitive.name == "mul" else jnp.divide

    def run(runner: Runner, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        factor = jnp.asarray(runner.floats(other, aval), jnp.float32)
        if varying:
            shape = [size if axis in batch + side else 1 for axis, size in enumerate(weight.shape)]
            factor = jnp.moveaxis(jnp.broadcast_to(factor, shape), batch + side, range(len(batch + side)))
            factor = factor.reshape(math.prod(_sizes(shape, batch)), 1, -1)
            factor = factor[layers] if batch and layers is not None else factor
        else:
            factor = factor.reshape(())
        if scales_inputs:
            return inner.run(runner, apply(x, factor), layers)
        return apply(inner.run(runner, x, layers), factor)

    return Plan(inner.products, [*inner.needed, (other, weight.eqn.primitive.name)], run)


def _slice(weight: Derived, axes: Axes) -> Plan | None:
    """Multiplies by the whole weight: it pads the activations with zeros, and slices the result."""
    params = weight.eqn.params
    whole = weight.input_shape(0)
    sliced = weight.shape
    if weight.eqn.primitive.name == "slice":
        starts = list(params["start_indices"])
    else:
        starts = [0] * len(sliced)
        starts[params["axis"]] = int(sum(params["sizes"][: weight.output]))
    cuts_batch = _sizes(whole, axes.batch) != _sizes(sliced, axes.batch)
    matrix = axes.contracted + axes.free
    inner = plan(weight.inputs[0], axes._replace(is_routed=axes.is_routed or cuts_batch))
    if inner is None or math.prod(_sizes(sliced, matrix)) < _MIN_SLICE_FRACTION * math.prod(_sizes(whole, matrix)):
        return None
    cuts_inputs = _sizes(whole, axes.contracted) != _sizes(sliced, axes.contracted)
    if cuts_inputs and inner.needed:  # A factor for the inputs that are cut off need not be finite.
        return None
    kept = [slice(start, start + size) for start, size in zip(starts, sliced, strict=True)]

    def run(runner: Runner, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        if cuts_batch:
            numbers = np.arange(math.prod(_sizes(whole, axes.batch)), dtype=np.int32).reshape(_sizes(whole, axes.batch))
            kept_layers = jnp.asarray(numbers[tuple(kept[axis] for axis in axes.batch)].reshape(-1))
            layers = kept_layers if layers is None else jnp.where(layers < 0, -1, kept_layers[layers])
        lead = x.shape[:2]
        if cuts_inputs:
            padding = [(starts[axis], whole[axis] - kept[axis].stop) for axis in axes.contracted]
            x = jnp.pad(x.reshape(*lead, *_sizes(sliced, axes.contracted)), [(0, 0), (0, 0), *padding]).reshape(
                *lead, -1
            )
        y = inner.run(runner, x, layers).reshape(*lead, *_sizes(whole, axes.free))
        return y[(..., *(kept[axis] for axis in axes.free))].reshape(*lead, -1)

    return inner._replace(run=run)


def _concatenate(weight: Derived, axes: Axes) -> Plan | None:
    """Plans a `concatenate` or a `stack` as one product for each of its inputs."""
    eqn = weight.eqn
    is_stack = eqn.primitive.name == "stack"
    joined = eqn.params["axis" if is_stack else "dimension"]
    if axes.is_routed and joined in axes.batch:
        return None
    inner = axes.renamed(lambda group: tuple(a - (a > joined) for a in group if a != joined)) if is_stack else axes
    attempts = [
        plan(value, inner) if is_weight(value) else _in_floats(value, atom.aval, inner)
        for value, atom in zip(weight.inputs, eqn.invars, strict=True)
    ]
    plans = [piece_plan for piece_plan in attempts if piece_plan]
    if len(plans) < len(attempts):
        return None
    lengths = [1 if is_stack else atom.aval.shape[joined] for atom in eqn.invars]

    def run(runner: Runner, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        def unfolded(array: jax.Array, place: int, group: Sequence[int]) -> jax.Array:
            """Returns the array with the axis at `place` in three: before the joined one, it, and after it."""
            sizes = _sizes(weight.shape, group)
            position = group.index(joined)
            return array.reshape(
                *array.shape[:place],
                math.prod(sizes[:position]),
                -1,
                math.prod(sizes[position + 1 :]),
                *array.shape[place + 1 :],
            )

        if joined in axes.free:
            results = [unfolded(piece_plan.run(runner, x, layers), 2, axes.free) for piece_plan in plans]
            return lax.collapse(jnp.concatenate(results, axis=3), 2, 5)
        place, group = (0, axes.batch) if joined in axes.batch else (2, axes.contracted)
        pieces = lax.split(unfolded(x, place, group), lengths, place + 1)
        results = [
            piece_plan.run(runner, lax.collapse(piece, place, place + 3), layers)
            for piece_plan, piece in zip(plans, pieces, strict=True)
        ]
        if joined in axes.contracted:
            return sum(results[1:], results[0])
        return lax.collapse(jnp.concatenate([unfolded(y, 0, group) for y in results], axis=1), 0, 3)

    return Plan(
        [x for piece_plan in plans for x in piece_plan.products],
        [x for piece_plan in plans for x in piece_plan.needed],
        run,
    )


def _in_floats(value: Any, aval: Any, axes: Axes) -> Plan:
    """Plans an ordinary float product, for an input of a concatenation that is not a packed weight."""

    def run(runner: Runner, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        groups = axes.batch, axes.contracted, axes.free
        w = jnp.asarray(runner.floats(value, aval), jnp.float32).transpose(sum(groups, ()))
        w = w.reshape([math.prod(_sizes(aval.shape, group)) for group in groups])
        return x @ (w if layers is None else w.at[layers].get(mode="fill", fill_value=0, wrap_negative_indices=False))

    return Plan([], [(value, "concatenate")], run)


def _gathered_axis(eqn: Equation) -> int | None:
    """Returns the axis of a stack from which a gather takes whole matrices."""
    shape = eqn.invars[0].aval.shape
    sizes = eqn.params["slice_sizes"]
    numbers = eqn.params["dimension_numbers"]
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map or numbers.operand_batching_dims:
        return None
    return cut[0] if sum(size > 1 for size in sizes) > 1 and _fills_with_nan(eqn) else None


def _fills_with_nan(eqn: Equation) -> bool:
    """Whether a gather clips an index that is out of range or returns NaN for it, which survives any later step."""
    return eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or bool(np.isnan(eqn.params["fill_value"]))


def _gather(weight: Derived, axes: Axes) -> Plan | None:
    """Plans a gather of experts. Each index becomes an entry of the batch, which is routed to its own matrix."""
    eqn = weight.eqn
    shape = weight.shape
    numbers = eqn.params["dimension_numbers"]
    stack = weight.input_shape(0)
    picked = _gathered_axis(eqn)
    assert picked is not None
    kept = [axis for axis in range(len(stack)) if axis not in numbers.collapsed_slice_dims]
    source = {place: axis for place, axis in zip(numbers.offset_dims, kept, strict=True) if axis != picked}
    indexed = [place for place in range(len(shape)) if place not in source]
    others = axes.renamed(lambda group: tuple(place for place in group if place in source))
    inner_axes = others.renamed(lambda group: tuple(source[place] for place in group))
    single = tuple(axis for axis in numbers.collapsed_slice_dims if axis != picked)
    inner_axes = Axes((picked, *inner_axes.batch), inner_axes.contracted, inner_axes.free + single, is_routed=True)
    inner = None if axes.is_routed else plan(weight.inputs[0], inner_axes)
    if inner is None:
        return None

    def run(runner: Runner, x: jax.Array, _: jax.Array | None) -> jax.Array:
        indices = runner.floats(weight.inputs[1], eqn.invars[1].aval)
        starts = {axis: indices[..., number] for number, axis in enumerate(numbers.start_index_map)}
        matrices = math.prod(_sizes(shape, others.batch))
        layers = (
            clamp(starts[picked], stack[picked] - 1).reshape(-1, 1) * matrices
            + np.arange(matrices, dtype=np.int32)[None]
        )
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            for axis, start in starts.items():
                inside = clamp(start, stack[axis] - eqn.params["slice_sizes"][axis]).astype(start.dtype) == start
                layers = jnp.where(inside.reshape(-1, 1), layers, -1)

        # The axis of rows is labelled with the first number after the weight's own axes.
        rows = len(shape)
        sizes = (*shape, x.shape[1])
        input_order = [*axes.batch, rows, *axes.contracted]
        product_order = [*indexed, *others.batch, rows, *others.contracted]
        x = x.reshape(_sizes(sizes, input_order)).transpose(
            [input_order.index(axis) for axis in product_order if axis in input_order]
        )
        x = lax.broadcast_in_dim(
            x,
            _sizes(sizes, product_order),
            [position for position, axis in enumerate(product_order) if axis in input_order],
        )
        y = inner.run(runner, x.reshape(layers.size, sizes[rows], -1), layers.reshape(-1))
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            y = jnp.where(layers.reshape(-1, 1, 1) < 0, jnp.nan, y)
        result_order = [*indexed, *others.batch, rows, *others.free]
        summed = [axis for axis in indexed if axis in axes.contracted]
        y = y.reshape(_sizes(sizes, result_order)).transpose(
            [result_order.index(axis) for axis in (*summed, *axes.batch, rows, *axes.free)]
        )
        return y.sum(range(len(summed))).reshape(math.prod(_sizes(shape, axes.batch)), sizes[rows], -1)

    return Plan(inner.products, [*inner.needed, (weight.inputs[1], "gather")], run)


_RULES: dict[str, Callable[[Derived, Axes], Plan | None]] = {
    **dict.fromkeys(("copy", "name", "convert_element_type"), _same),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    **dict.fromkeys(("mul", "div"), _scale),
    **dict.fromkeys(("slice", "split"), _slice),
    **dict.fromkeys(("concatenate", "stack"), _concatenate),
    "transpose": _transpose,
    "rev": _reverse,
    "gather": _gather,
}
_FILTER_STEPS = ("copy", "name", "convert_element_type", "mul", "div", "transpose", "rev")
"""The primitives that may be deferred across a convolution."""


def scaled_table(weight: Derived, reader: Equation) -> tuple[View, list[tuple[Any, str]]] | None:
    """Returns the view that a weight is a multiple of, and the factors, if the lookup `reader` may run before them."""
    name = weight.eqn.primitive.name
    is_lookup = reader.primitive.name in ("gather", "slice", "dynamic_slice")
    if name not in ("mul", "div", "convert_element_type") or not is_lookup:
        return None
    if reader.primitive.name == "gather" and not _fills_with_nan(reader):
        return None
    number = _weight_operand(weight)
    inner = weight.inputs[number]
    found = (inner, []) if isinstance(inner, View) else scaled_table(inner, reader)
    if found is None:
        return None
    view, needed = found
    return view, [*needed, *((x, name) for place, x in enumerate(weight.inputs) if place != number)]


def scale_rows(
    weight: View | Derived, rows: jax.Array, read: Callable[[jax.Array], jax.Array], runner: Runner
) -> jax.Array:
    """Returns some rows of a `scaled_table`, from those of its view. `read` takes the same rows of any array."""
    if isinstance(weight, View):
        return rows
    number = _weight_operand(weight)
    operands = [
        scale_rows(x, rows, read, runner)
        if place == number
        else read(jnp.broadcast_to(runner.floats(x, atom.aval), weight.shape).astype(atom.aval.dtype))
        for place, (x, atom) in enumerate(zip(weight.inputs, weight.eqn.invars, strict=True))
    ]
    result: jax.Array = jaxprs.bind(weight.eqn, operands)[0]
    return result
