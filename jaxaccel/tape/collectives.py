"""The collectives of a partitioned program, and the bytes that one device sends in each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from jaxaccel.tape.entries import Collective, Entry
from jaxaccel.tape.labels import Labels, innermost_label
from jaxaccel.tape.shardy import PartitionedModule

# What each of n devices sends, in a ring or by direct messages, as a multiple of its shard of the result.
_BYTES_SENT: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "collective_permute": lambda n: 1 if n > 1 else 0,
    "collective_broadcast": lambda n: 1 if n > 1 else 0,
}
_AXES_ATTRIBUTES = ("reduction_axes", "gathering_axes", "reduce_scatter_axes", "params")
_UNPREDICTABLE = ("sdy.reshard", "stablehlo.send", "stablehlo.async_start")
_LOCAL_CALLS = ("annotate_device_placement", "LayoutConstraint", "AllocateBuffer")
_SHIFTS = {
    f"stablehlo.{name}"
    for name in (
        *("concatenate", "convolution", "dynamic_update_slice", "pad"),
        *("reduce_window", "reverse", "select_and_scatter", "slice"),
    )
}
"""The operations that read from a neighbouring device when they work along a sharded axis."""


class CollectiveFinder:
    """Finds the collectives of a module that was lowered from labelled jaxprs.

    In its methods, `enclosing` holds the calls and loops around an operation, from the outermost, and `manual` holds
    the mesh axes of the `shard_map`s among them.

    Args:
      module: the partitioned program, with explicit collectives.
      labels: the labels of the jaxprs.
      entries: the tape's entries, which the labels lead to.
      axis_sizes: the size of each mesh axis.
    """

    def __init__(
        self, module: PartitionedModule, labels: Labels, entries: Sequence[Entry], axis_sizes: Mapping[str, int]
    ) -> None:
        self._module = module
        self._labels = labels
        self._entries = entries
        self._axis_sizes = axis_sizes

    def find(self) -> list[Collective]:
        """Returns the collectives in the order in which they run. A `cond` counts the branch that sends most."""
        return self._in_region(self._module.functions["main"].regions[0], (), frozenset())

    def _in_region(self, region: Any, enclosing: tuple[Any, ...], manual: frozenset[str]) -> list[Collective]:
        """Returns the collectives in an MLIR region, without those that XLA would merge or that send nothing."""
        found: list[Collective] = []
        first_results: dict[Any, Any] = {}
        merged_into: dict[Any, Any] = {}
        for op in (view.operation for block in region.blocks for view in block.operations):
            dialect, _, name = op.name.partition(".")
            if name not in _BYTES_SENT:
                found += self._in_operation(op, enclosing, manual)
                continue
            collective = self._from_shardy(op, enclosing) if dialect == "sdy" else self._from_shard_map(op, enclosing)
            # Shardy gathers a value once for each reader, and XLA merges those. Each pass gathers its own copy.
            operands = tuple(merged_into.get(x, x) for x in op.operands)
            settings = tuple(str(op.attributes[key]) for key in _attribute_names(op) if key != "channel_handle")
            key = op.name, operands, settings, collective.phase if dialect == "sdy" else op
            if key in first_results:
                merged_into[op.results[0]] = first_results[key]
            elif collective.bytes_once != 0:
                first_results[key] = op.results[0]
                found.append(collective)
        return found

    def _in_operation(self, op: Any, enclosing: tuple[Any, ...], manual: frozenset[str]) -> list[Collective]:
        """Returns the collectives inside an operation that is not a collective itself."""
        name = op.name
        if name == "func.call":
            callee = self._module.functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value]
            return self._in_region(callee.regions[0], (*enclosing, op), manual)
        if name == "sdy.manual_computation":
            axes = self._module.axes(str(op.attributes["manual_axes"]))
            return self._in_region(op.regions[0], (*enclosing, op), manual.union(axes))
        if name in ("stablehlo.case", "stablehlo.if"):
            branches = [self._in_region(region, (*enclosing, op), manual) for region in op.regions]
            largest = max(branches, key=lambda branch: sum(x.bytes or x.bytes_once or 0 for x in branch))
            return largest + [x for branch in branches if branch is not largest for x in branch if x.bytes is None]
        if name == "stablehlo.while":
            inside = [x for region in op.regions for x in self._in_region(region, (*enclosing, op), manual)]
            steps = self._trip_count(op) if inside else None
            return [_repeated(x, steps) for x in inside]
        if self._is_left_to_xla(op, manual):
            return [self._unknown(op, enclosing, f"only XLA knows what {_display_name(op)} needs from other devices")]
        return []

    def _is_left_to_xla(self, op: Any, manual: frozenset[str]) -> bool:
        """Returns whether an operation may need collectives that Shardy does not make explicit."""
        name = op.name
        if name in _SHIFTS:
            return self._module.is_split_along(op, "permutation", manual)
        if name == "stablehlo.reduce" and len(op.results) > 1:
            return self._module.is_split_along(op, "reduction", manual)
        if name == "stablehlo.custom_call" and _display_name(op) == "mhlo.topk":  # XLA may gather its rows
            return self._module.is_split(op.operands[0], manual)
        if name.startswith("chlo.") or name in ("stablehlo.custom_call", "stablehlo.composite"):
            is_split = any(size > 1 and axis not in manual for axis, size in self._axis_sizes.items())
            has_rule = "sdy.sharding_rule" in op.attributes or _display_name(op) in _LOCAL_CALLS
            return (is_split and not has_rule) or _display_name(op) == "ragged_all_to_all"
        return name in _UNPREDICTABLE

    def _from_shardy(self, op: Any, enclosing: tuple[Any, ...]) -> Collective:
        """Describes a collective that Shardy inserted. A sum belongs to its producer, and any other to its reader."""
        name = op.name.partition(".")[2]
        sharding = str(op.attributes["out_sharding"])
        named = [str(op.attributes[key]) for key in _AXES_ATTRIBUTES if key in op.attributes]
        axes = self._module.axes(named[0]) if named else self._axis_sizes
        sent = _BYTES_SENT[name](math.prod(axes.values())) * self._module.shard_bytes(op.results[0], sharding)
        owners = [op, *_readers(op)] if name in ("all_reduce", "reduce_scatter") else [*_readers(op), op]
        collective = Collective(name.replace("_", "-"), self._in_mesh_order(axes), round(sent))
        return self._attributed(collective, [*owners, *reversed(enclosing)])

    def _from_shard_map(self, op: Any, enclosing: tuple[Any, ...]) -> Collective:
        """Describes a collective that the function itself calls in a `shard_map`."""
        name = op.name.partition(".")[2]
        label = innermost_label(str(op.location))
        params = {} if label is None else self._labels.equations[label].params
        named = params.get("axes", params.get("axis_name"))
        if named is None:
            return self._unknown(op, enclosing, f"the axes of an {name} are hidden in another operation")
        axes = self._in_mesh_order(named if isinstance(named, tuple | list) else [named])
        groups = params.get("axis_index_groups")
        count = len(groups[0]) if groups else math.prod(self._axis_sizes[axis] for axis in axes)
        sharding = str(op.attributes["sdy.sharding"]) if "sdy.sharding" in op.attributes else ""
        size = sum(self._module.shard_bytes(result, sharding) for result in op.results)
        collective = Collective(name.replace("_", "-"), axes, round(_BYTES_SENT[name](count) * size))
        return self._attributed(collective, [op, *reversed(enclosing)])

    def _unknown(self, op: Any, enclosing: tuple[Any, ...], note: str) -> Collective:
        return self._attributed(
            Collective("unknown", tuple(self._axis_sizes), None, note=note), [op, *reversed(enclosing)]
        )

    def _attributed(self, collective: Collective, owners: Sequence[Any]) -> Collective:
        """Returns the collective with the phase, scope and line of the first of `owners` that is on the tape."""
        if not self._entries:
            return collective
        for op in owners:
            label = innermost_label(str(op.location))
            ids = self._labels.direct_entries(label) or self._labels.nested_entries(label)
            if ids:
                entry = self._entries[ids[0]]
                return collective._replace(phase=entry.phase, scope=entry.scope, source=entry.source)
        # A collective without a label reshards a result of the program, after the last entry.
        return collective._replace(phase=self._entries[-1].phase)

    def _trip_count(self, loop: Any) -> int | None:
        """Returns how often a lowered loop runs its body, or None unless it is a `scan`."""
        label = innermost_label(str(loop.location))
        eqn = None if label is None else self._labels.equations[label]
        if eqn is None or eqn.primitive.name != "scan":
            return None
        return int(eqn.params["length"] // eqn.params["unroll"])

    def _in_mesh_order(self, axes: Any) -> tuple[str, ...]:
        """Returns those of `axes` that have several devices, in the order of the mesh."""
        return tuple(axis for axis, size in self._axis_sizes.items() if axis in axes and size > 1)


def _display_name(op: Any) -> str:
    """Returns the target of a custom call, and the name of any other operation."""
    if "call_target_name" in op.attributes:
        return str(ir.StringAttr(op.attributes["call_target_name"]).value)
    return str(op.name.partition(".")[2])


def _attribute_names(op: Any) -> list[str]:
    return [op.attributes[number].name for number in range(len(op.attributes))]


def _readers(op: Any) -> Iterator[Any]:
    """Yields the operations that read an operation's result, looking through those that Shardy inserted."""
    for use in op.results[0].uses:
        reader = use.owner.operation
        is_inserted = reader.name.startswith("sdy.") and "out_sharding" in reader.attributes
        yield from _readers(reader) if is_inserted else [reader]


def _repeated(collective: Collective, steps: int | None) -> Collective:
    """Returns a collective as it runs in a loop of `steps` iterations, where None is an unknown number."""
    if steps is None or collective.repeats is None:
        return collective._replace(repeats=None, note=collective.note or "it is in a loop of unknown length")
    return collective._replace(repeats=collective.repeats * steps)
