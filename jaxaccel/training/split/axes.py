"""For each primitive, the axes along which it can run on shards of its operands without communication."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxaccel.kernels.primitive import ROW_AXES
from jaxaccel.tracing.jaxprs import ELEMENTWISE, Equation
from jaxaccel.training.split import draws

Axes = tuple[int | None, ...]

_REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_prod": "prod",
    "reduce_and": "all",
    "reduce_or": "any",
    "psum": "sum",
    "pmax": "max",
    "pmin": "min",
}
_SCATTER_REDUCTIONS = {"scatter-add": "sum", "scatter-sub": "sum", "scatter-max": "max", "scatter-min": "min"}
_ON_MATRICES = [
    "cholesky",
    "eig",
    "eigh",
    "geqp3",
    "geqrf",
    "householder_product",
    "lu",
    "qr",
    "svd",
    "triangular_solve",
]


@dataclasses.dataclass(frozen=True)
class Link:
    """One axis that runs through an equation, and whose entries do not affect each other.

    Attributes:
      inputs: its position in each input, or None for an input that is needed whole.
      outputs: its position in each output, or None if it is reduced.
      reduction: if the outputs lack the axis, the function of `jax.numpy` that combines the workers' results.
      stretch: how many entries of the outputs each entry of the inputs becomes.
      offsets: how far entries move along the axis, as in a slice or a pad.
      column: for a gather or scatter, the column of the indices that holds 0, 1, 2... along the axis.
    """

    inputs: Axes
    outputs: Axes
    reduction: str | None = None
    stretch: Fraction = Fraction(1)
    offsets: tuple[int, ...] = ()
    column: int | None = None

    def fits(self, eqn: Equation, block: Fraction, workers: int) -> bool:
        """Whether entries stay on their worker if the inputs are split in blocks of this size."""
        sides = ((eqn.invars, self.inputs, block), (eqn.outvars, self.outputs, block * self.stretch))
        for variables, axes, size in sides:
            lengths = [x.aval.shape[axis] for x, axis in zip(variables, axes, strict=True) if axis is not None]
            if size.denominator != 1 or any(length % (size * workers) for length in lengths):
                return False
        return not any(offset % (block * workers) for offset in self.offsets)


def links(eqn: Equation, counting: Mapping[int, int]) -> Iterator[Link]:
    """Yields the links of an equation. A primitive that is not known here has none.

    Args:
      eqn: an equation at the shapes of the whole batch.
      counting: for a gather or scatter, maps an axis of the indices to the column that holds 0, 1, 2... along it.
    """
    name = eqn.primitive.name
    if draws.shares_one_stream(eqn):
        return iter(())
    if name in ELEMENTWISE:
        return _aligned(eqn, range(eqn.outvars[0].aval.ndim))
    if name == "gather":
        return _gather(eqn, counting)
    if name.startswith("scatter"):
        return _scatter(eqn, counting)
    if name in ROW_AXES:
        return _kernel(eqn)
    return _RULES[name](eqn) if name in _RULES else iter(())


def local_params(eqn: Equation, link: Link, workers: int) -> dict[str, Any]:
    """Returns the parameters with which an equation runs on one worker's shard along a link."""
    params = dict(eqn.params)
    axis = link.outputs[0]
    if axis is None:
        return params
    size = eqn.outvars[0].aval.shape[axis] // workers
    match eqn.primitive.name:
        case "broadcast_in_dim":
            params["shape"] = _replaced(params["shape"], axis, size)
        case "reshape":
            params["new_sizes"] = _replaced(params["new_sizes"], axis, size)
        case "dynamic_slice":
            params["slice_sizes"] = _replaced(params["slice_sizes"], axis, size)
        case "gather" if link.inputs[0] is not None and link.inputs[1] is None:
            params["slice_sizes"] = _replaced(params["slice_sizes"], link.inputs[0], size)
        case "split" if axis == params["axis"]:
            params["sizes"] = tuple(length // workers for length in params["sizes"])
        case "slice":
            stride = link.stretch.denominator
            start = params["start_indices"][axis]
            if stride == 1:
                start //= workers
            params["start_indices"] = _replaced(params["start_indices"], axis, start)
            params["limit_indices"] = _replaced(params["limit_indices"], axis, start + (size - 1) * stride + 1)
        case "pad" if link.stretch == 1:
            low, high, _ = params["padding_config"][axis]
            params["padding_config"] = _replaced(params["padding_config"], axis, (low // workers, high // workers, 0))
    return params


def _replaced(entries: Sequence[Any], position: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:position], entry, *entries[position + 1 :])


def _shape(eqn: Equation, number: int = 0) -> tuple[int, ...]:
    return tuple(eqn.invars[number].aval.shape)


def _other_axes(rank: int, excluded: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in excluded]


def _aligned(eqn: Equation, axes: Sequence[int]) -> Iterator[Link]:
    """Yields links for axes that have the same position and size in each operand that is not broadcast along them."""
    for axis in axes:
        size = eqn.outvars[0].aval.shape[axis]
        inputs = tuple(axis if x.aval.shape[axis : axis + 1] == (size,) else None for x in eqn.invars)
        yield Link(inputs, (axis,) * len(eqn.outvars))


def _across(key: str) -> Callable[[Equation], Iterator[Link]]:
    """Returns the rule for a primitive that works along the axis or axes in its parameter `key`."""

    def rule(eqn: Equation) -> Iterator[Link]:
        rank = len(_shape(eqn))
        along = eqn.params.get(key, -1)
        along = along if isinstance(along, Sequence) else [along]
        return _aligned(eqn, _other_axes(rank, [axis % rank for axis in along]))

    return rule


def _leading(eqn: Equation) -> Iterator[Link]:
    """Links the leading axes of a primitive that adds or removes trailing ones."""
    return _aligned(eqn, range(min(len(_shape(eqn)), eqn.outvars[0].aval.ndim)))


def _every_axis(eqn: Equation) -> Iterator[Link]:
    """Links every axis. Concatenating or splitting keeps the blocks if each piece has as many for every worker."""
    for axis in range(len(_shape(eqn))):
        yield Link((axis,) * len(eqn.invars), (axis,) * len(eqn.outvars))


def _reduce(eqn: Equation) -> Iterator[Link]:
    reduced = eqn.params.get("axes", eqn.params.get("dimensions"))
    kept = _other_axes(len(_shape(eqn)), reduced)
    for axis in range(len(_shape(eqn))):
        inputs = tuple(axis if x.aval.ndim else None for x in eqn.invars)
        if axis in kept:
            yield Link(inputs, (kept.index(axis),) * len(eqn.outvars))
        elif eqn.primitive.name in _REDUCTIONS:
            yield Link(inputs, (None,) * len(eqn.outvars), _REDUCTIONS[eqn.primitive.name])


def _broadcast(eqn: Equation) -> Iterator[Link]:
    source = {out: axis for axis, out in enumerate(eqn.params["broadcast_dimensions"]) if _shape(eqn)[axis] != 1}
    return (Link((source.get(out),), (out,)) for out in range(eqn.outvars[0].aval.ndim))


def _transpose(eqn: Equation) -> Iterator[Link]:
    return (Link((axis,), (out,)) for out, axis in enumerate(eqn.params["permutation"]))


def _drop_axes(eqn: Equation) -> Iterator[Link]:
    dropped = eqn.params["dimensions"] if "dimensions" in eqn.params else [eqn.params["axis"]]
    kept = _other_axes(len(_shape(eqn)), dropped)
    return (Link((axis,), (out,) * len(eqn.outvars)) for out, axis in enumerate(kept))


def _stack(eqn: Equation) -> Iterator[Link]:
    kept = _other_axes(eqn.outvars[0].aval.ndim, [eqn.params["axis"]])
    return (Link((axis,) * len(eqn.invars), (out,)) for axis, out in enumerate(kept))


def _reshape(eqn: Equation) -> Iterator[Link]:
    """Links every pair of an old and a new axis. The size of the blocks decides which pair fits."""
    order = eqn.params["dimensions"] or range(len(_shape(eqn)))
    old = [_shape(eqn)[axis] for axis in order]
    new = eqn.outvars[0].aval.shape
    for position, out in itertools.product(range(len(old)), range(len(new))):
        stretch = Fraction(math.prod(filter(None, old[position + 1 :])), math.prod(filter(None, new[out + 1 :])))
        yield Link((order[position],), (out,), stretch=stretch)


def _slice(eqn: Equation) -> Iterator[Link]:
    strides = eqn.params["strides"] or [1] * len(_shape(eqn))
    for axis, (start, stride) in enumerate(zip(eqn.params["start_indices"], strides, strict=True)):
        if stride == 1:
            yield Link((axis,), (axis,), offsets=(start,))
        elif start < stride and eqn.outvars[0].aval.shape[axis] * stride == _shape(eqn)[axis]:
            yield Link((axis,), (axis,), stretch=Fraction(1, stride))


def _pad(eqn: Equation) -> Iterator[Link]:
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if interior == 0:
            yield Link((axis, None), (axis,), offsets=(low, high))
        elif min(low, high) >= 0 and low + high == interior:
            yield Link((axis, None), (axis,), stretch=Fraction(interior + 1))


def _dynamic_slice(eqn: Equation) -> Iterator[Link]:
    """Links the axes that are taken whole, since along those every start is clamped to zero."""
    window = eqn.params.get("slice_sizes") or _shape(eqn, 1)
    return _aligned(eqn, [axis for axis, size in enumerate(_shape(eqn)) if window[axis] == size])


def _window(eqn: Equation) -> Iterator[Link]:
    params = eqn.params
    settings = zip(params["window_dimensions"], params["window_strides"], map(tuple, params["padding"]), strict=True)
    untouched = [axis for axis, setting in enumerate(settings) if setting == (1, 1, (0, 0))]
    return _aligned(eqn, [axis for axis in untouched if eqn.outvars[0].aval.shape[axis] == _shape(eqn)[axis]])


def _dot(eqn: Equation) -> Iterator[Link]:
    contracted, batch = eqn.params["dimension_numbers"]
    left, right = (_other_axes(len(_shape(eqn, side)), [*contracted[side], *batch[side]]) for side in (0, 1))
    kept = [*zip(*batch, strict=True), *((axis, None) for axis in left), *((None, axis) for axis in right)]
    yield from (Link(inputs, (out,)) for out, inputs in enumerate(kept))
    yield from (Link(inputs, (None,), "sum") for inputs in zip(*contracted, strict=True))


def _convolution(eqn: Equation) -> Iterator[Link]:
    image, kernel, out = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Link((image[0], None), (out[0],))
    if eqn.params["feature_group_count"] == 1:
        # In the gradient of a kernel, the examples take the place of the input features.
        yield Link((image[1], kernel[1]), (None,), "sum")


def _on_matrices(eqn: Equation) -> Iterator[Link]:
    rank = len(_shape(eqn))
    yield from _aligned(eqn, range(rank - 2))
    if eqn.primitive.name == "triangular_solve":
        free = rank - 1 if eqn.params["left_side"] else rank - 2
        yield Link((None, free), (free,))


def _kernel(eqn: Equation) -> Iterator[Link]:
    """Links the row axes of one of jaxaccel's own primitives."""
    rows = ROW_AXES[eqn.primitive.name](*(x.aval.ndim for x in eqn.invars))
    return (Link(tuple(axis if axis < count else None for count in rows), (axis,)) for axis in range(rows[0]))


def _gather(eqn: Equation, counting: Mapping[int, int]) -> Iterator[Link]:
    dims = eqn.params["dimension_numbers"]
    batched = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for axis, out in enumerate(_other_axes(eqn.outvars[0].aval.ndim, dims.offset_dims)):
        yield Link((batched.get(axis), axis), (out,))
        if axis in counting and axis not in batched:
            rows = dims.start_index_map[counting[axis]]
            if eqn.params["slice_sizes"][rows] == 1 and _shape(eqn)[rows] == _shape(eqn, 1)[axis]:
                yield Link((rows, axis), (out,), column=counting[axis])
    windows = _other_axes(len(_shape(eqn)), [*dims.collapsed_slice_dims, *dims.operand_batching_dims])
    for axis, out in zip(windows, dims.offset_dims, strict=True):
        if eqn.params["slice_sizes"][axis] == _shape(eqn)[axis]:
            yield Link((axis, None), (out,))


def _scatter(eqn: Equation, counting: Mapping[int, int]) -> Iterator[Link]:
    dims = eqn.params["dimension_numbers"]
    operand, indices, updates = (_shape(eqn, number) for number in range(3))
    batched = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for axis, update in enumerate(_other_axes(len(updates), dims.update_window_dims)):
        if axis in batched:
            yield Link((batched[axis], axis, update), (batched[axis],))
            continue
        if axis in counting:
            rows = dims.scatter_dims_to_operand_dims[counting[axis]]
            if rows in dims.inserted_window_dims and operand[rows] == indices[axis]:
                yield Link((rows, axis, update), (rows,), column=counting[axis])
        if eqn.primitive.name in _SCATTER_REDUCTIONS:
            yield Link((None, axis, update), (None,), _SCATTER_REDUCTIONS[eqn.primitive.name])
    windows = _other_axes(len(operand), [*dims.inserted_window_dims, *dims.operand_batching_dims])
    for axis, update in zip(windows, dims.update_window_dims, strict=True):
        if operand[axis] == updates[update]:
            yield Link((axis, None, update), (axis,))


_RULES: dict[str, Callable[[Equation], Iterator[Link]]] = {
    **dict.fromkeys([*_REDUCTIONS, "argmax", "argmin", "reduce", "reduce_xor"], _reduce),
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"], _across("axis")),
    **dict.fromkeys(["bitcast_convert_type", "random_bits", "random_split", "random_unwrap", "random_wrap"], _leading),
    **dict.fromkeys(["concatenate", "split", "tile"], _every_axis),
    **dict.fromkeys(["squeeze", "unstack"], _drop_axes),
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice"], _dynamic_slice),
    **dict.fromkeys(["reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"], _window),
    **dict.fromkeys(["select_and_gather_add", "select_and_scatter_add"], _window),
    **dict.fromkeys(_ON_MATRICES, _on_matrices),
    "approx_top_k": _across("reduction_dimension"),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": lambda eqn: _aligned(eqn, range(len(_shape(eqn)) - len(eqn.params["fft_lengths"]))),
    "lu_pivots_to_permutation": _across("axis"),
    "pad": _pad,
    "random_gamma": _leading,
    "reshape": _reshape,
    "rev": _across("dimensions"),
    "slice": _slice,
    "sort": _across("dimension"),
    "stack": _stack,
    "transpose": _transpose,
}
