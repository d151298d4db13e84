"""Following a parameter through transposes, reshapes, casts and slices, without touching its values.

An element's position in the flattened parameter is a number of mixed radix. A `Factor` is one digit of it, and a
`View` says where each digit has gone: into an axis of the present value, to a fixed index, or into a sum.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaccel.tracing.jaxprs import Equation


class Factor(NamedTuple):
    """One digit of an element's flat position: it takes `size` values, which are `stride` elements apart."""

    stride: int
    size: int

    @property
    def top(self) -> int:
        """The stride of the next more significant digit."""
        return self.stride * self.size


Factors = tuple[Factor, ...]
_IDENTITIES = {"copy", "name", "pvary", "stop_gradient"}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
REARRANGEMENTS = _IDENTITIES | _RESHAPES | {"transpose", "convert_element_type", "sharding_constraint", "reshard"}


def nominal(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns a shape with 2 in place of each 0. An empty axis has no digit, so it is followed as if it had two."""
    return tuple(size or 2 for size in shape)


def axis_factors(shape: Sequence[int]) -> tuple[Factors, ...]:
    """Returns the factors of each axis of a row-major array: one for each axis, or none for an axis of size 1."""
    shape = nominal(shape)
    return tuple((Factor(math.prod(shape[axis + 1 :]), size),) if size > 1 else () for axis, size in enumerate(shape))


def extent(factors: Sequence[Factor]) -> int:
    """Returns the size of an axis that is made of these factors."""
    return math.prod(factor.size for factor in factors)


def digits(index: Any, factors: Sequence[Factor]) -> tuple[Any, ...]:
    """Splits an index along an axis that is made of these factors into one index for each."""
    if len(factors) == 1:
        return (index,)
    return tuple(index // extent(factors[i + 1 :]) % factor.size for i, factor in enumerate(factors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A value that is a rearrangement of `source`, or of a part of it.

    Attributes:
      source: the packed weight, or anything that stands for a parameter.
      indices: the index at which each of `picked` is fixed.
      axes: the factors of each axis, the most significant first.
      picked: the factors that indexing has fixed.
      summed: the factors that were summed over.
      dtype: the value's dtype, after any casts.
    """

    source: Any
    indices: tuple[Any, ...]
    axes: tuple[Factors, ...] = dataclasses.field(metadata={"static": True})
    picked: Factors = dataclasses.field(metadata={"static": True})
    summed: Factors = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, source: Any) -> "View":
        """Returns the view that is the whole source, unchanged."""
        return cls(source, (), axis_factors(source.shape), (), (), source.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The value's shape, with 2 for an empty axis."""
        return tuple(map(extent, self.axes))

    @property
    def is_whole(self) -> bool:
        """Whether the value is the source itself, in its own shape and dtype."""
        return self.axes == axis_factors(self.source.shape) and self.dtype == self.source.dtype

    def factors(self, axes: Sequence[int]) -> Factors:
        """Returns the factors of these axes, in one tuple."""
        return tuple(factor for axis in axes for factor in self.axes[axis])

    def without(self, axes: Sequence[int]) -> tuple[Factors, ...]:
        """Returns the factors of each axis but these."""
        return tuple(factors for axis, factors in enumerate(self.axes) if axis not in axes)

    def transpose(self, order: Sequence[int]) -> "View":
        """Returns the view with its axes in this order."""
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """Returns the reshaped view, or None if the size differs or a new axis does not divide its factors."""
        runs: list[Factor] = []
        for factor in self.factors(range(len(self.axes))):
            if runs and runs[-1].stride == factor.top:
                factor = Factor(factor.stride, factor.size * runs.pop().size)
            runs.append(factor)
        axes = []
        for size in reversed(nominal(shape)):
            factors: list[Factor] = []
            while size > 1:
                if not runs or max(size, runs[-1].size) % min(size, runs[-1].size):
                    return None
                run = runs.pop()
                factors.insert(0, Factor(run.stride, min(size, run.size)))
                if run.size > size:
                    runs.append(Factor(run.stride * size, run.size // size))
                size //= factors[0].size
            axes.append(tuple(factors))
        return None if runs else dataclasses.replace(self, axes=tuple(reversed(axes)))

    def pick(self, axis: int, index: Any) -> "View":
        """Returns the view at one index of `axis`, without that axis."""
        factors = self.axes[axis]
        indices = self.indices + digits(index, factors)
        return dataclasses.replace(self, axes=self.without([axis]), picked=self.picked + factors, indices=indices)

    def part(self, axis: int, index: Any, size: int) -> "View | None":
        """Returns piece number `index` of `axis` cut into equal pieces of this size, or None if there is none."""
        shape = self.shape
        if size == shape[axis]:
            return self
        if size == 0 or shape[axis] % size:
            return None
        parts = self.reshape((*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]))
        return parts and parts.pick(axis, index)


def follow(eqn: Equation, view: View, others: Sequence[Any]) -> list[View] | None:
    """Returns the outputs of an equation on `view` and `others` if they are views too, and else None.

    Among `others`, None stands for an input whose value is not known.
    """
    name = eqn.primitive.name
    params = eqn.params
    outputs: list[View | None] = [None]
    if name in _IDENTITIES:
        outputs = [view]
    elif name == "convert_element_type":
        # What a cast between these loses is small beside the error of any packed format.
        if all(dtype.name in ("float32", "bfloat16", "float16") for dtype in (view.dtype, params["new_dtype"])):
            outputs = [dataclasses.replace(view, dtype=params["new_dtype"])]
    elif name == "transpose":
        outputs = [view.transpose(params["permutation"])]
    elif name in _RESHAPES:
        if name == "reshape" and params["dimensions"] is not None:
            view = view.transpose(params["dimensions"])
        order = params.get("broadcast_dimensions", ())
        if list(order) == sorted(order) and eqn.outvars[0].aval.size == eqn.invars[0].aval.size:
            outputs = [view.reshape(eqn.outvars[0].aval.shape)]
    elif 0 in eqn.invars[0].aval.shape:
        pass
    elif name == "reduce_sum" and len(params["axes"]) < len(view.axes):
        summed = view.summed + view.factors(params["axes"])
        outputs = [dataclasses.replace(view, axes=view.without(params["axes"]), summed=summed)]
    elif name == "slice" and set(params["strides"] or ()) <= {1}:
        outputs = [_block(view, params["start_indices"], eqn.outvars[0].aval.shape)]
    elif name == "dynamic_slice":
        outputs = [_block(view, others, params["slice_sizes"])]
    elif name == "split" and len(set(params["sizes"])) == 1:
        outputs = [view.part(params["axis"], i, int(size)) for i, size in enumerate(params["sizes"])]
    elif name == "unstack":
        outputs = [view.pick(params["axis"], i) for i in range(len(eqn.outvars))]
    return None if None in outputs else [output for output in outputs if output]


def _block(view: View | None, starts: Sequence[Any], sizes: Sequence[int]) -> View | None:
    """Returns a slice as a view, if along each axis it is one index or one of several equal pieces."""
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if view is None or size == view.shape[axis]:
            continue
        if start is None or isinstance(start, jax.Array):
            index = 0 if start is None else clamp(start, view.shape[axis] - 1)
            view = view.part(axis, index, 1) if size == 1 else None
        else:
            start = min(max(int(start), 0), view.shape[axis] - size)
            view = view.part(axis, start // size, size) if size and start % size == 0 else None
    return view


def clamp(index: Any, highest: int) -> jax.Array:
    """Returns an index as int32, clipped to the range from 0 to `highest` as `dynamic_slice` does."""
    return jnp.clip(index, 0, min(highest, jnp.iinfo(jnp.result_type(index)).max)).astype(jnp.int32)
