"""Views of a packed weight under a sharding constraint, and inside `shard_map`.

The survey notes what the function asks for as `Cut`s, so that the weight is packed with a stack axis for each. The
rewriter then puts the sharding on those axes of its leaves.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxaccel.formats import shards
from jaxaccel.formats.shards import Cut, Span
from jaxaccel.tracing import uses
from jaxaccel.tracing.taps import TappedWeight
from jaxaccel.tracing.views import Factor, Factors, View


def _cut_axes(view: View, mesh: Any, spec: Any) -> Iterator[tuple[int, Any, int]]:
    """Yields each axis that a spec shards, with its entry in the spec and the number of shards."""
    for axis, entry in enumerate(spec):
        if shards.mesh_axes(entry):
            yield axis, entry, shards.device_count(mesh, entry)


def _spans(factors: Factors) -> tuple[Span, ...]:
    return tuple((factor.stride, factor.top) for factor in factors)


def _merged(view: View) -> View:
    """Returns the view with neighbouring factors of an axis as one."""
    return view.reshape(view.shape) or view


def _with_cuts(view: View, cuts: Sequence[Cut]) -> View:
    return dataclasses.replace(view, source=dataclasses.replace(view.source, cuts=(*view.source.cuts, *cuts)))


def surveyed_under(view: View, sharding: Any) -> View | None:
    """Returns a surveyed view after a constraint, or None if no packed weight could follow that."""
    if not isinstance(sharding, jax.NamedSharding):
        return view if sharding.is_fully_replicated else None
    axes = _merged(view).axes
    cut = _cut_axes(view, sharding.mesh, sharding.spec)
    return _with_cuts(view, [Cut(_spans(axes[axis]), count) for axis, _, count in cut if count > 1])


def surveyed_block(view: View, mesh: Any, spec: Sequence[Any]) -> View | None:
    """Returns the shard of a surveyed view that one device has inside `shard_map`, or None if that is not a view."""
    for axis, _, count in _cut_axes(view, mesh, spec):
        block = view.part(axis, 0, view.shape[axis] // count)
        if block is None or len(block.picked) > len(view.picked) + 1:
            return None
        cuts = [Cut(_spans(block.picked[-1:]), count)] if count > 1 else []
        view = _with_cuts(block, cuts)
    return view


def constrained(view: View, sharding: Any, *, explicit: bool = True, automatic: bool = True) -> View | None:
    """Returns the view with a constraint put on its leaves, or None if it was not packed for that.

    `explicit` and `automatic` are as for `shards.with_sharding`.
    """
    if not isinstance(sharding, jax.NamedSharding):
        return view if sharding.is_fully_replicated else None
    weight = view.source
    split = weight.split
    axes = _merged(view).axes
    cut = _cut_axes(view, sharding.mesh, sharding.spec)
    entry_of_axis = {
        shards.carrier(split, Cut(_spans(axes[axis]), count)): entry for axis, entry, count in cut if count > 1
    }
    if None in entry_of_axis:
        return None
    if isinstance(weight, TappedWeight) or not split.stack_axes:
        return view

    # To gather one layer, all would have to be gathered. So a stack's shards stay, and the activations come to them.
    entries = [*sharding.spec, *[None] * (len(axes) - len(sharding.spec))]
    unsharded = [
        f for factors, entry in zip(axes, entries, strict=True) for f in factors if entry is None and not view.picked
    ]
    tops = [top for _, top in shards.spans(split.shape)]
    for axis in split.stack_axes:
        if any(factor.stride < tops[axis] <= factor.top for factor in unsharded):
            entry_of_axis.setdefault(axis, None)
    leaf_sharding = sharding.update(
        spec=jax.P(*(entry_of_axis.get(axis, jax.P.UNCONSTRAINED) for axis in split.stack_axes))
    )
    leaves: dict[str, Any] = {
        name: shards.with_sharding(getattr(weight, name), leaf_sharding, explicit=explicit, automatic=automatic)
        for name in ("codes", "scales", "exponent")
    }
    return dataclasses.replace(view, source=dataclasses.replace(weight, **leaves))


class Block(NamedTuple):
    """How a view passes into `shard_map`.

    Attributes:
      operand: the value to pass.
      spec: its entry in `in_specs`.
      inside: turns what arrives on a device into the view of that device's shard.
    """

    operand: Any
    spec: Any
    inside: Callable[[Any], Any]


def block(view: View, mesh: Any, spec: Sequence[Any]) -> Block | None:
    """Returns how to pass a view into a `shard_map`, or None if the weight was not packed for this spec."""
    weight = view.source
    split = weight.split
    aligned = uses.align(_merged(view), split)
    if aligned is None or isinstance(weight, TappedWeight):
        return None
    view, roles = aligned
    tops = [shards.spans(split.shape)[axis][1] if split.shape[axis] > 1 else None for axis in split.stack_axes]
    entries: list[Any] = [None] * len(tops)
    counts: dict[Factor, int] = {}
    for axis, entry, count in _cut_axes(view, mesh, spec):
        first = view.axes[axis][0] if view.axes[axis] else None
        if count == 1:
            # It cuts nothing, but `shard_map` must find it wherever the leaves' types have it.
            for number, typed in enumerate(jax.typeof(weight.exponent).sharding.spec):
                names = tuple(name for name in shards.mesh_axes(typed) if name in shards.mesh_axes(entry))
                entries[number] = entries[number] or names or None
        elif first and roles[first] == "stack" and first.top in tops and first.size % count == 0:
            entries[tops.index(first.top)] = entry
            counts[first] = count
        else:
            return None

    def local(factors: Factors) -> Factors:
        strides = (f.stride // math.prod(n for cut, n in counts.items() if cut.top <= f.stride) for f in factors)
        shrunk = (Factor(stride, f.size // counts.get(f, 1)) for f, stride in zip(factors, strides, strict=True))
        return tuple(factor for factor in shrunk if factor.size > 1)

    def inside(arrived: View) -> View:
        axes = tuple(map(local, arrived.axes))
        return dataclasses.replace(arrived, axes=axes, picked=local(arrived.picked), summed=local(arrived.summed))

    replicated = jax.tree.map(lambda _: jax.P(), view)
    leaf_specs = dict.fromkeys(("codes", "scales", "exponent"), jax.P(*entries))
    return Block(
        view, dataclasses.replace(replicated, source=dataclasses.replace(replicated.source, **leaf_specs)), inside
    )
