"""The collectives of a partitioned program, and the bytes that one device sends in each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from jaxaccel.tape.entries import Collective, Entry
from jaxaccel.tape.labels import Labels, label_in
from jaxaccel.tape.shardy import Module

# What each of n devices sends, in a ring or by direct messages, as a multiple of its own part of the result.
_SENT: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "collective_permute": lambda n: n > 1,
    "collective_broadcast": lambda n: n > 1,
}
_AXES_ATTRIBUTES = ("reduction_axes", "gathering_axes", "reduce_scatter_axes", "params")
_UNFORESEEN = ("sdy.reshard", "stablehlo.send", "stablehlo.async_start")
_LOCAL_CALLS = ("annotate_device_placement", "LayoutConstraint", "AllocateBuffer")
_SHIFTS = {
    f"stablehlo.{name}"
    for name in (
        *("concatenate", "convolution", "dynamic_update_slice", "pad"),
        *("reduce_window", "reverse", "select_and_scatter", "slice"),
    )
}
"""Along a split axis these read from a neighbouring device."""


class Collectives:
    """Finds the collectives of a module that was lowered from labelled jaxprs.

    Args:
      module: with its collectives spelled out.
      labels: those of the jaxprs.
      entries: those that the labels lead to.
      sizes: those of the mesh's axes.
    """

    def __init__(self, module: Module, labels: Labels, entries: Sequence[Entry], sizes: Mapping[str, int]) -> None:
        self._module = module
        self._labels = labels
        self._entries = entries
        self._sizes = sizes

    def of_program(self) -> list[Collective]:
        """Returns them in the order in which they run. Of a `cond`, the branch that sends most counts."""
        return self._of_region(self._module.functions["main"].regions[0], (), frozenset())

    def _of_region(self, region: Any, around: tuple[Any, ...], manual: frozenset[str]) -> list[Collective]:
        """`around` has the calls and loops that hold it, and `manual` the axes of the `shard_map`s among them."""
        found: list[Collective] = []
        first_results: dict[Any, Any] = {}
        same: dict[Any, Any] = {}
        for op in (view.operation for block in region.blocks for view in block.operations):
            dialect, _, name = op.name.partition(".")
            if name not in _SENT:
                found += self._inside(op, around, manual)
                continue
            collective = self._inserted(op, around) if dialect == "sdy" else self._written(op, around)
            # Shardy gathers a value once for each reader, and XLA merges those. Each pass gathers its own copy.
            operands = tuple(same.get(x, x) for x in op.operands)
            settings = tuple(str(op.attributes[key]) for key in _names(op) if key != "channel_handle")
            key = op.name, operands, settings, collective.phase if dialect == "sdy" else op
            if key in first_results:
                same[op.results[0]] = first_results[key]
            elif collective.bytes_once != 0:
                first_results[key] = op.results[0]
                found.append(collective)
        return found

    def _inside(self, op: Any, around: tuple[Any, ...], manual: frozenset[str]) -> list[Collective]:
        """Returns the collectives of an operation that is none itself."""
        name = op.name
        if name == "func.call":
            callee = self._module.functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value]
            return self._of_region(callee.regions[0], (*around, op), manual)
        if name == "sdy.manual_computation":
            axes = self._module.axes(str(op.attributes["manual_axes"]))
            return self._of_region(op.regions[0], (*around, op), manual.union(axes))
        if name in ("stablehlo.case", "stablehlo.if"):
            branches = [self._of_region(region, (*around, op), manual) for region in op.regions]
            most = max(branches, key=lambda branch: sum(x.bytes or x.bytes_once or 0 for x in branch))
            return most + [x for branch in branches if branch is not most for x in branch if x.bytes is None]
        if name == "stablehlo.while":
            inside = [x for region in op.regions for x in self._of_region(region, (*around, op), manual)]
            steps = self._steps(op) if inside else None
            return [_repeated(x, steps) for x in inside]
        if self._is_left_to_xla(op, manual):
            return [self._unknown(op, around, f"only XLA knows what {_shown(op)} needs from other devices")]
        return []

    def _is_left_to_xla(self, op: Any, manual: frozenset[str]) -> bool:
        """Returns whether an operation may need collectives that Shardy does not spell out."""
        name = op.name
        if name in _SHIFTS:
            return self._module.is_split_along(op, "permutation", manual)
        if name == "stablehlo.reduce" and len(op.results) > 1:
            return self._module.is_split_along(op, "reduction", manual)
        if name == "stablehlo.custom_call" and _shown(op) == "mhlo.topk":  # XLA may gather its rows
            return self._module.is_split(op.operands[0], manual)
        if name.startswith("chlo.") or name in ("stablehlo.custom_call", "stablehlo.composite"):
            is_split = any(size > 1 and axis not in manual for axis, size in self._sizes.items())
            has_rule = "sdy.sharding_rule" in op.attributes or _shown(op) in _LOCAL_CALLS
            return (is_split and not has_rule) or _shown(op) == "ragged_all_to_all"
        return name in _UNFORESEEN

    def _inserted(self, op: Any, around: tuple[Any, ...]) -> Collective:
        """Returns one that Shardy put in. A sum belongs to the operation before it, and any other to its reader."""
        name = op.name.partition(".")[2]
        sharding = str(op.attributes["out_sharding"])
        named = [str(op.attributes[key]) for key in _AXES_ATTRIBUTES if key in op.attributes]
        axes = self._module.axes(named[0]) if named else self._sizes
        sent = _SENT[name](math.prod(axes.values())) * self._module.shard_bytes(op.results[0], sharding)
        owners = [op, *_readers(op)] if name in ("all_reduce", "reduce_scatter") else [*_readers(op), op]
        collective = Collective(name.replace("_", "-"), self._in_order(axes), round(sent))
        return self._placed(collective, [*owners, *reversed(around)])

    def _written(self, op: Any, around: tuple[Any, ...]) -> Collective:
        """Returns one that the function has in a `shard_map`."""
        name = op.name.partition(".")[2]
        label = label_in(str(op.location))
        params = {} if label is None else self._labels.equations[label].params
        named = params.get("axes", params.get("axis_name"))
        if named is None:
            return self._unknown(op, around, f"the axes of an {name} are hidden in another operation")
        axes = self._in_order(named if isinstance(named, tuple | list) else [named])
        groups = params.get("axis_index_groups")
        count = len(groups[0]) if groups else math.prod(self._sizes[axis] for axis in axes)
        sharding = str(op.attributes["sdy.sharding"]) if "sdy.sharding" in op.attributes else ""
        size = sum(self._module.shard_bytes(result, sharding) for result in op.results)
        collective = Collective(name.replace("_", "-"), axes, round(_SENT[name](count) * size))
        return self._placed(collective, [op, *reversed(around)])

    def _unknown(self, op: Any, around: tuple[Any, ...], note: str) -> Collective:
        return self._placed(Collective("unknown", tuple(self._sizes), None, note=note), [op, *reversed(around)])

    def _placed(self, collective: Collective, owners: Sequence[Any]) -> Collective:
        """Returns it with the phase, scope and line of the first of these operations that is on the tape."""
        labels = (label_in(str(op.location)) for op in owners)
        ids = next(filter(None, (self._labels.own(label) or self._labels.within(label) for label in labels)), None)
        if not self._entries:
            return collective
        # What has no label moves a result to where it is wanted, after the last entry.
        entry = self._entries[ids[0] if ids else -1]
        placed = collective._replace(phase=entry.phase)
        return placed._replace(scope=entry.scope, source=entry.source) if ids else placed

    def _steps(self, loop: Any) -> int | None:
        label = label_in(str(loop.location))
        eqn = None if label is None else self._labels.equations[label]
        if eqn is None or eqn.primitive.name != "scan":
            return None
        return int(eqn.params["length"] // eqn.params["unroll"])

    def _in_order(self, axes: Any) -> tuple[str, ...]:
        return tuple(axis for axis, size in self._sizes.items() if axis in axes and size > 1)


def _shown(op: Any) -> str:
    """Returns the target of a custom call, and the name of any other operation."""
    if "call_target_name" in op.attributes:
        return str(ir.StringAttr(op.attributes["call_target_name"]).value)
    return str(op.name.partition(".")[2])


def _names(op: Any) -> list[str]:
    return [op.attributes[number].name for number in range(len(op.attributes))]


def _readers(op: Any) -> Iterator[Any]:
    """Yields the operations that read a result, past Shardy's own."""
    for use in op.results[0].uses:
        reader = use.owner.operation
        is_inserted = reader.name.startswith("sdy.") and "out_sharding" in reader.attributes
        yield from _readers(reader) if is_inserted else [reader]


def _repeated(collective: Collective, steps: int | None) -> Collective:
    if steps is None or collective.repeats is None:
        return collective._replace(repeats=None, note=collective.note or "it is in a loop of unknown length")
    return collective._replace(repeats=collective.repeats * steps)
