"""What one device of a mesh holds and sends. The mesh may be abstract."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxaccel.display.table import Table
from jaxaccel.display.units import format_bytes
from jaxaccel.tape import views
from jaxaccel.tape.aggregates import Aggregates, describe, truncate_scope
from jaxaccel.tape.checks import check_choice
from jaxaccel.tape.collectives import CollectiveFinder
from jaxaccel.tape.entries import PHASES, Collective, Count, Entry, UpperBound, Value
from jaxaccel.tape.labels import EquationPath, Labels
from jaxaccel.tape.shardy import PartitionedModule
from jaxaccel.tape.storage import named_shardings
from jaxaccel.tracing import jaxprs


class TapedProgram(NamedTuple):
    """The jaxprs that a tape was recorded from.

    Attributes:
      forward: a jaxpr that returns the differentiated floats first, and the residuals last.
      backward: a jaxpr from the residuals and the cotangents to the gradients, or None.
      arguments: the inputs of `forward`.
      trained: the arguments that get a gradient.
      residual_count: the number of residuals.
      paths: the path of each entry's equation.
      entries: all of the tape's entries.
    """

    forward: Any
    backward: Any
    arguments: Sequence[jax.ShapeDtypeStruct]
    trained: Sequence[jax.ShapeDtypeStruct]
    residual_count: int
    paths: Sequence[EquationPath]
    entries: Sequence[Entry]


class MeshPlan:
    """The parameters and the collectives of one device.

    Args:
      program: the taped function. It is kept only if it is on a mesh of several devices.
      parameters: the layer of each parameter, and one device's shard of it.

    Attributes:
      parameters: the bytes of those shards, by layer.
    """

    def __init__(self, program: TapedProgram, parameters: Iterable[tuple[str, Value]]) -> None:
        self.parameters: collections.Counter[str] = collections.Counter()
        for layer, shard in parameters:
            self.parameters[layer] += shard.nbytes
        meshes = (x.mesh for x in named_shardings(program.forward, program.arguments))
        mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        self._axis_sizes: dict[str, int] = {} if mesh is None else dict(mesh.shape)
        self._program = program if mesh is not None and mesh.size > 1 else None
        self._context = jax.sharding.get_abstract_mesh()

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:
        """The collectives of both passes. The first access lowers and partitions the program."""
        program = self._program
        if program is None:
            return ()
        labels = Labels([x for x in (program.forward, program.backward) if x is not None], program.paths)
        try:
            with jax.sharding.use_abstract_mesh(self._context):
                module = PartitionedModule(_trace_both_passes(program, *labels.jaxprs), with_collectives=True)
        except Exception as error:  # such as for another platform's kernel
            reason = str(error).partition("\n")[0]
            note = f"the function cannot be partitioned here: {reason}"
            phases = dict.fromkeys(entry.phase for entry in program.entries)
            return tuple(Collective("unknown", tuple(self._axis_sizes), None, phase=x, note=note) for x in phases)
        return tuple(CollectiveFinder(module, labels, program.entries, self._axis_sizes).find())

    def sent(self, phase: str | None, axis: str | None) -> tuple[Count, list[str]]:
        """Returns the bytes that a device sends in one phase and along one axis, and a note for each unknown amount."""
        if phase is not None:
            check_choice("phase", phase, PHASES)
        if axis is not None and not self._axis_sizes:
            raise ValueError(f"the function is on no mesh, so it has no axis {axis!r}")
        if axis is not None:
            check_choice("axis", axis, list(self._axis_sizes))
        chosen = [x for x in self.collectives if phase in (None, x.phase) and axis in (None, *x.axes)]
        return _total_bytes(chosen), _unknown_notes(chosen)

    def table(self, aggregates: Aggregates, depth: int | None) -> Table:
        """Returns the table of `Tape.mesh_table`."""
        scopes = [*(key.scope for key in aggregates.sums), *self.parameters]
        depth = depth or views.short_depth(scopes)
        parameters: collections.Counter[str] = collections.Counter()
        for layer, size in self.parameters.items():
            parameters[truncate_scope(layer, depth)] += size
        kept = aggregates.kept_by_scope(depth)
        sent = collections.defaultdict(list)
        for collective in self.collectives:
            sent[truncate_scope(collective.scope, depth)].append(collective)
        groups = list(dict.fromkeys(x.axes for x in self.collectives))

        def row(label: str, names: Collection[str]) -> list[str]:
            collectives = [x for name in names for x in sent[name]]
            residuals = UpperBound(sum(kept[name] for name in names), aggregates.residual_bytes.exact)
            counts = [Count(sum(parameters[name] for name in names)), residuals]
            counts += [_total_bytes([x for x in collectives if x.axes == axes]) for axes in groups]
            return [label, *map(_format_size, counts)]

        names = sorted(dict.fromkeys(truncate_scope(scope, depth) for scope in scopes), key=lambda name: not name)
        rows = [row(name or views.NO_SCOPE, [name]) for name in names]
        rows = [cells for cells in rows if any(cells[1:])]
        rows.append(row("total", {*names, *kept, *sent}))
        mesh = " x ".join(f"{axis}={size}" for axis, size in self._axis_sizes.items())
        columns = ["scope", "parameters", "kept", *(f"sent over {', '.join(axes)}" for axes in groups)]
        title = f"On each device of the mesh {mesh}" if mesh else "On one device"
        return Table(title, columns, rows, self._notes(aggregates), numbers=range(1, len(columns)), has_total=True)

    def _notes(self, aggregates: Aggregates) -> list[str]:
        totals = []
        for operation in dict.fromkeys(x.operation for x in self.collectives if x.bytes_once):
            total = _total_bytes([x for x in self.collectives if x.operation == operation])
            totals.append(f"{operation} {_format_size(total)}")
        notes = [f"Sent: {', '.join(totals)}. XLA may merge these, or choose others."] if totals else []
        unknowns = [f"? {cause}" for cause in _unknown_notes(self.collectives)]
        return [*notes, *views.memory_notes(aggregates), *views.first_few(unknowns)]


def _trace_both_passes(program: TapedProgram, forward: Any, backward: Any = None) -> Any:
    """Traces both passes as one program, in which each gradient ends up sharded as its parameter is."""

    def run(*inputs: Any) -> tuple[list[Any], list[Any]]:
        outputs = jaxpr_as_fun(forward)(*inputs)
        if backward is None:
            return outputs, []
        results = outputs[: len(outputs) - program.residual_count]
        # The results stand in for their cotangents, which are sharded alike.
        cotangents = results[: len(jaxprs.opened(backward).invars) - program.residual_count]
        return results, jaxpr_as_fun(backward)(*outputs[len(results) :], *cotangents)

    wanted = [x.sharding if x.sharding is not None and _is_automatic(x.sharding) else None for x in program.trained]
    return jax.jit(run, out_shardings=(None, wanted), keep_unused=True).trace(*program.arguments)


def _is_automatic(sharding: Any) -> bool:
    return isinstance(sharding, jax.NamedSharding) and not sharding.mesh.are_all_axes_explicit


def _total_bytes(collectives: Sequence[Collective]) -> Count:
    known = sum((x.bytes_once or 0) * (1 if x.repeats is None else x.repeats) for x in collectives)
    return Count(known, exact=all(x.bytes is not None for x in collectives))


def _unknown_notes(collectives: Sequence[Collective]) -> list[str]:
    unknown = (x for x in collectives if x.bytes is None)
    return list(dict.fromkeys(f"{describe('a collective', x.source)}: {x.note}" for x in unknown))


def _format_size(count: Count) -> str:
    is_nothing = not count and (count.exact or isinstance(count, UpperBound))
    return "" if is_nothing else views.mark_inexact(format_bytes(count), count)
