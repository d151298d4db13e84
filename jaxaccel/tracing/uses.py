"""What an equation does with a view, which split of the weight suits that, and whether a given split serves it.

The planner and the rewriter both use these functions, so what the report promises is what runs.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxaccel.formats import rounding
from jaxaccel.formats.array import Split
from jaxaccel.formats.spec import FORMATS, Scales
from jaxaccel.kernels.checks import FLOAT_DTYPES
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.views import Factor, Factors, View, axis_factors, digits, extent, nominal


@dataclasses.dataclass(frozen=True)
class Product:
    """Operand number `operand` is the weight of a contraction. `batch` axes pair with axes of the other operand."""

    operand: int
    contracted: tuple[int, ...]
    batch: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Filter:
    """The weight is the filter of a convolution.

    Attributes:
      contracted: the axis of its input channels, and then its spatial axes.
      outputs: the axis of its output channels.
      reversed: the spatial axes that are read backwards.
    """

    contracted: tuple[int, ...]
    outputs: int
    reversed: tuple[int, ...] = ()


class Axes(NamedTuple):
    """A weight as a batch of matrices: which of its axes make each dimension, from the most significant on.

    Attributes:
      batch: the axes that index the matrices.
      contracted: the axes that the product sums over.
      free: the axes of the product's outputs.
      is_routed: whether the activations say which matrix each of them takes, as tokens pick experts.
      is_convolution: whether the weight is a filter. `contracted` is then ordered as for a `Filter`.
      reversed: the spatial axes of a filter that are read backwards.
    """

    batch: tuple[int, ...]
    contracted: tuple[int, ...]
    free: tuple[int, ...]
    is_routed: bool = False
    is_convolution: bool = False
    reversed: tuple[int, ...] = ()

    def renamed(self, rename: Callable[[tuple[int, ...]], tuple[int, ...]]) -> "Axes":
        """Returns the same roles with `rename` applied to each group of axes."""
        batch, contracted, free = map(rename, (self.batch, self.contracted, self.free))
        return Axes(batch, contracted, free, self.is_routed, self.is_convolution, rename(self.reversed))

    @property
    def use(self) -> "Product | Filter":
        """The use of a view that has these axes."""
        if self.is_convolution:
            return Filter(self.contracted, self.free[0], self.reversed)
        return Product(1, self.contracted, self.batch)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A lookup: some entries along `axis` are read, or with None, those that the view has picked already."""

    axis: int | None


@dataclasses.dataclass(frozen=True)
class Other:
    """The weight is needed as floats."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The function rounds a weight to a format, with these factors as its inputs."""

    format: str
    inputs: Factors


Use = Product | Filter | Rows | Other
_MIN_PIXELS = 32
PRODUCTS = ("dot_general", "ragged_dot_general", "gated_product", "conv_general_dilated")
SHARDED = "its shards cut across the parts that it would be packed in"


def classify(eqn: Equation, views: Sequence[View | None], operand: int) -> Use:
    """Returns how an equation that `views.follow` cannot pass uses the view at input `operand`."""
    name = eqn.primitive.name
    params = eqn.params
    view = views[operand]
    assert view is not None
    if 0 in eqn.invars[operand].aval.shape:
        return Other("it is empty")
    if name in PRODUCTS and eqn.outvars[0].aval.dtype.name not in FLOAT_DTYPES:
        return Other(f"its product is computed in {eqn.outvars[0].aval.dtype}")
    if name == "dot_general":
        sizes = [-1 if other is None else extent(other.factors(range(len(other.axes)))) for other in views]
        larger = 1 if sizes[1] >= sizes[0] else 0
        if operand == larger:
            contracted, batch = params["dimension_numbers"]
            return Product(operand, tuple(contracted[operand]), tuple(batch[operand]))
        return as_floats(view, "it is multiplied by another parameter, and only one side can be packed")
    if name == "conv_general_dilated" and operand == 1 and _covers_patches(eqn):
        return Product(1, tuple(params["dimension_numbers"].rhs_spec[1:]))
    if operand == 0 and not view.summed and (axis := _indexed_axis(eqn)) is not None:
        return Rows(axis)
    return as_floats(view, f"it is used by {name}")


def product_axes(eqn: Equation, weights: Sequence[Any]) -> tuple[int, Axes] | None:
    """Returns which operand is the weight and its axes, for a product that `classify` does not know.

    That is a `ragged_dot`, an einsum with gates, a convolution that is no matmul, or any product with a weight that
    is no `View`.

    Args:
      eqn: any equation.
      weights: for each input the weight that it is, or None.
    """
    name = eqn.primitive.name
    if name not in PRODUCTS or eqn.outvars[0].aval.dtype.name not in FLOAT_DTYPES:
        return None
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if any(0 in aval.shape for aval in avals):
        return None
    sizes = [-1 if weight is None else aval.size for weight, aval in zip(weights[:2], avals, strict=False)]
    operand = int(sizes[1] >= sizes[0]) if name == "dot_general" else 1
    if weights[operand] is None:
        return None
    is_view = isinstance(weights[operand], View)
    if name == "conv_general_dilated":
        outputs, *contracted = eqn.params["dimension_numbers"].rhs_spec
        is_product = is_view and _covers_patches(eqn) and not _suits_the_convolution_kernel(eqn, weights[1])
        return None if is_product else (1, Axes((), tuple(contracted), (outputs,), is_convolution=True))
    if name == "gated_product":
        labels = eqn.params["labels"]
        batch = (0,)
        contracted = (labels.weight.index(labels.input),)
    elif name == "dot_general":
        contracted, batch = (tuple(pair[operand]) for pair in eqn.params["dimension_numbers"])
    else:
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        (x_contracted, contracted), (paired, _) = numbers.dot_dimension_numbers
        batch = tuple(numbers.rhs_group_dimensions)
        is_by_rows = avals[0].ndim == 2 and avals[2].ndim == len(x_contracted) == len(batch) == 1 and not paired
        if not is_by_rows or eqn.params["group_offset"] is not None:
            return None
    free = tuple(axis for axis in range(avals[operand].ndim) if axis not in (*contracted, *batch))
    axes = Axes(batch, tuple(contracted), free, is_routed=name != "dot_general")
    return None if is_view and name == "dot_general" else (operand, axes)


def rounding_of(eqn: Equation, view: View | None) -> Rounding | None:
    """Returns how the equation rounds this view of a weight's own values, if it does."""
    if eqn.primitive is not rounding.primitive or view is None or view.summed or view.dtype != view.source.dtype:
        return None
    return Rounding(eqn.params["format"], view.factors(eqn.params["axes"]))


def as_floats(view: View, reason: str) -> Use:
    """Returns the use by something that needs the view's floats. For a few rows of a table, that is only a lookup."""
    table = [factors[0] for factors in axis_factors(view.source.shape) if factors]
    shards = {span for cut in getattr(view.source, "cuts", ()) for span in cut.within}
    picked = [factor for factor in view.picked if (factor.stride, factor.top) not in shards]
    if len(table) == 2 and picked and all(factor.stride >= table[0].stride for factor in picked):
        return Rows(None)
    return Other(reason)


def _suits_the_convolution_kernel(eqn: Equation, view: View) -> bool:
    """Whether a convolution that is also a matmul runs faster as a convolution. Both need the same packing."""
    taps = [eqn.invars[1].aval.shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[2:]]
    pixels = [eqn.outvars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"].out_spec[2:]]
    is_large = all(type(size) is int for size in pixels) and math.prod(pixels) >= _MIN_PIXELS
    return (
        taps == [1, 1]
        and is_large
        and getattr(view.source, "format", None) == "int8_channel"
        and not view.source.rotated
    )


def _covers_patches(eqn: Equation) -> bool:
    """Whether a convolution's windows do not overlap, as in a 1x1 or a patch embedding, so that it is a matmul."""
    params = eqn.params
    window = [eqn.invars[1].aval.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    plain = {
        *params["lhs_dilation"],
        *params["rhs_dilation"],
        params["feature_group_count"],
        params["batch_group_count"],
    }
    tiles = all(size in (1, stride) for size, stride in zip(window, params["window_strides"], strict=True))
    return plain == {1} and tiles and eqn.outvars[0].aval.size > 0


def _indexed_axis(eqn: Equation) -> int | None:
    """Returns the axis of a matrix along which a gather or a slice takes whole vectors, or None."""
    name = eqn.primitive.name
    params = eqn.params
    shape = eqn.invars[0].aval.shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if name not in ("gather", "slice", "dynamic_slice") or len(long_axes) != 2:
        return None
    sizes = params["slice_sizes"] if name == "gather" else eqn.outvars[0].aval.shape
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if name != "gather":
        return cut[0] if cut == long_axes[:1] else None
    numbers = params["dimension_numbers"]
    by_index = len(cut) == 1 and sizes[cut[0]] == 1 and cut[0] in numbers.start_index_map
    return cut[0] if by_index and not numbers.operand_batching_dims else None


def suggest(view: View, use: Use) -> Split | None:
    """Returns the split that serves this use best, or None if the weight is better left in floats."""
    everything = view.factors(range(len(view.axes)))
    if isinstance(use, Product):
        return _split(view, view.factors(use.contracted), view.picked + view.factors(use.batch))
    if isinstance(use, Filter):
        return _split(view, view.factors(use.contracted), view.picked)
    if isinstance(use, Rows) and use.axis is not None:
        return _split(view, tuple(set(everything) - set(view.axes[use.axis])), view.picked)
    if isinstance(use, Rows):
        # One row at a time is also how stacked biases are read, which are better left alone.
        row = next(factors for factors in reversed(axis_factors(view.source.shape)) if factors)
        return _split(view, row, ()) if extent(everything) > extent(row) else None
    return None


def _split(view: View, inputs: Factors, stack: Factors) -> Split:
    """Returns the split that has these factors as its inputs and its stack, and all others as its outputs."""
    shape = view.source.shape

    def role(stride: int) -> str:
        if any(factor.stride <= stride < factor.top for factor in inputs):
            return "in"
        return "stack" if any(factor.stride <= stride < factor.top for factor in stack) else "out"

    total = extent([factor for factors in axis_factors(shape) for factor in factors])
    edges = {edge for factor in inputs + stack for edge in (factor.stride, factor.top) if 1 < edge < total}
    cuts = {edge for edge in edges if role(edge) != role(edge - 1)}
    if not cuts <= {factors[0].stride for factors in axis_factors(shape) if factors} and shape == nominal(shape):
        # The program treats part of an axis differently from the rest, so the weight is packed in another shape.
        shape = tuple(high // low for high, low in itertools.pairwise(sorted({1, total, *cuts}, reverse=True)))
    roles = [role(factors[0].stride) if factors else "out" for factors in axis_factors(shape)]
    in_axes = tuple(axis for axis, found in enumerate(roles) if found == "in")
    stack_axes = tuple(axis for axis, found in enumerate(roles) if found == "stack")
    return Split(shape, in_axes, stack_axes)


def align(view: View, split: Split) -> tuple[View, dict[Factor, str]] | None:
    """Cuts the view's factors at the split's axes. Returns that view, and each factor's role: "in", "out" or "stack".

    It returns None if a factor straddles an axis that it does not divide.
    """
    bounds = [(axis, factors[0]) for axis, factors in enumerate(axis_factors(split.shape)) if factors]
    pieces: dict[Factor, Factors] = {}
    roles: dict[Factor, str] = {}
    for factor in (*view.factors(range(len(view.axes))), *view.picked, *view.summed):
        pieces[factor] = ()
        for axis, bound in bounds:
            low = max(factor.stride, bound.stride)
            high = min(factor.top, bound.top)
            if low < high:
                if high % low:
                    return None
                piece = Factor(low, high // low)
                pieces[factor] += (piece,)
                roles[piece] = "in" if axis in split.in_axes else "out" if axis in split.out_axes else "stack"

    def refine(factors: Factors) -> Factors:
        return tuple(piece for factor in factors for piece in pieces[factor])

    pairs = zip(view.picked, view.indices, strict=True)
    indices: tuple[Any, ...] = tuple(digit for factor, index in pairs for digit in digits(index, pieces[factor]))
    axes = tuple(map(refine, view.axes))
    return View(view.source, indices, axes, refine(view.picked), refine(view.summed), view.dtype), roles


def contracted_role(view: View, roles: dict[Factor, str], use: Product) -> str | None:
    """Returns "in" if the kernel can run this product on an aligned view, "out" if its transpose can, or else None.

    Stack axes may be contracted too, as the shards of rows are. Their products are summed.
    """
    if any(roles[factor] != "stack" for factor in view.picked + view.factors(use.batch)):
        return None
    contracted = {factor for factor in view.factors(use.contracted) if roles[factor] != "stack"}
    return next((role for role in ("in", "out") if contracted == {f for f in roles if roles[f] == role}), None)


def serves(split: Split, view: View, use: Use) -> bool:
    """Whether a weight that is packed this way serves the use without being expanded."""
    aligned = align(view, split)
    if aligned is None or isinstance(use, Other):
        return False
    view, roles = aligned
    if isinstance(use, Product):
        return contracted_role(view, roles, use) is not None
    if isinstance(use, Filter):
        return contracted_role(view, roles, Product(1, use.contracted)) is not None
    found = {roles[factor] for factor in view.picked + (() if use.axis is None else view.axes[use.axis])}
    return "out" in found and "in" not in found


def packs_alike(split: Split, source: Any, rounding: Rounding) -> bool:
    """Whether the split contracts exactly the rounding's inputs, and puts them in the same groups."""
    inputs = rounding.inputs
    spec = FORMATS[rounding.format]
    is_in_order = spec.scales is Scales.COLUMN or list(inputs) == sorted(inputs, reverse=True)
    if not (is_in_order and split.keeps_groups(spec)):
        return False
    split = split.joined
    aligned = align(View(source, (), (inputs,), (), (), source.dtype), split)
    if aligned is None:
        return False
    _, roles = aligned
    return set(roles.values()) <= {"in"} and extent(inputs) == split.matrices[1]
