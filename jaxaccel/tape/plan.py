"""What one device of a mesh holds and sends. The mesh may be abstract."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxaccel.display.table import Table
from jaxaccel.display.units import format_bytes
from jaxaccel.tape import memory, shardy, views
from jaxaccel.tape.collectives import Collectives
from jaxaccel.tape.entries import PHASES, Collective, Count, Entry, UpperBound, Value
from jaxaccel.tape.labels import Labels, Path
from jaxaccel.tape.ledger import Ledger, check_choice, cut
from jaxaccel.tracing import jaxprs


class Program(NamedTuple):
    """What was taped.

    Attributes:
      forward: a jaxpr that returns the differentiated floats first, and the residuals last.
      backward: a jaxpr from the residuals and the cotangents to the gradients, or None.
      arguments: the inputs of `forward`.
      trained: those that get a gradient.
      paths: that of each entry.
    """

    forward: Any
    backward: Any
    arguments: Sequence[jax.ShapeDtypeStruct]
    trained: Sequence[jax.ShapeDtypeStruct]
    residual_count: int
    paths: Sequence[Path]
    entries: Sequence[Entry]


class MeshPlan:
    """Finds the collectives when they are first asked for.

    Args:
      program: it is kept only if it is on a mesh.
      parameters: the layer of each, and one device's shard of it.

    Attributes:
      parameters: their bytes by layer.
    """

    def __init__(self, program: Program, parameters: Iterable[tuple[str, Value]]) -> None:
        self.parameters: collections.Counter[str] = collections.Counter()
        for layer, shard in parameters:
            self.parameters[layer] += shard.nbytes
        meshes = (x.mesh for x in memory.named_shardings(program.forward, program.arguments))
        mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        self._sizes: dict[str, int] = {} if mesh is None else dict(mesh.shape)
        self._program = program if mesh is not None and mesh.size > 1 else None
        self._context = jax.sharding.get_abstract_mesh()

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:
        program = self._program
        if program is None:
            return ()
        labels = Labels([x for x in (program.forward, program.backward) if x is not None], program.paths)
        try:
            with jax.sharding.use_abstract_mesh(self._context):
                module = shardy.Module(_both_passes(program, *labels.jaxprs), with_collectives=True)
        except Exception as error:  # such as for another platform's kernel
            reason = str(error).partition("\n")[0]
            note = f"the function cannot be partitioned here: {reason}"
            phases = dict.fromkeys(entry.phase for entry in program.entries)
            return tuple(Collective("unknown", tuple(self._sizes), None, phase=x, note=note) for x in phases)
        return tuple(Collectives(module, labels, program.entries, self._sizes).of_program())

    def sent(self, phase: str | None, axis: str | None) -> tuple[Count, list[str]]:
        """Returns the bytes of some collectives, and a sentence for each cause of an unknown amount."""
        if phase is not None:
            check_choice("phase", phase, PHASES)
        if axis is not None and not self._sizes:
            raise ValueError(f"the function is on no mesh, so it has no axis {axis!r}")
        if axis is not None:
            check_choice("axis", axis, list(self._sizes))
        chosen = [x for x in self.collectives if phase in (None, x.phase) and axis in (None, *x.axes)]
        return _total(chosen), _unknowns(chosen)

    def table(self, ledger: Ledger, depth: int | None) -> Table:
        scopes = [*(key.scope for key in ledger.sums), *self.parameters]
        depth = depth or views.short_depth(scopes)
        parameters: collections.Counter[str] = collections.Counter()
        for layer, count in self.parameters.items():
            parameters[cut(layer, depth)] += count
        kept = ledger.kept_by_scope(depth)
        sent = collections.defaultdict(list)
        for collective in self.collectives:
            sent[cut(collective.scope, depth)].append(collective)
        groups = list(dict.fromkeys(x.axes for x in self.collectives))

        def row(label: str, names: Collection[str]) -> list[str]:
            own = [x for name in names for x in sent[name]]
            residuals = UpperBound(sum(kept[name] for name in names), ledger.residual_bytes.exact)
            counts = [Count(sum(parameters[name] for name in names)), residuals]
            counts += [_total([x for x in own if x.axes == axes]) for axes in groups]
            return [label, *map(_size, counts)]

        names = sorted(dict.fromkeys(cut(scope, depth) for scope in scopes), key=lambda name: not name)
        rows = [cells for name in names if any((cells := row(name or views.NO_SCOPE, [name]))[1:])]
        rows.append(row("total", {*names, *kept, *sent}))
        mesh = " x ".join(f"{axis}={size}" for axis, size in self._sizes.items())
        columns = ["scope", "parameters", "kept", *(f"sent over {', '.join(axes)}" for axes in groups)]
        title = f"On each device of the mesh {mesh}" if mesh else "On one device"
        return Table(title, columns, rows, self._notes(ledger), numbers=range(1, len(columns)), has_total=True)

    def _notes(self, ledger: Ledger) -> list[str]:
        operations = dict.fromkeys(x.operation for x in self.collectives if x.bytes_once)
        totals = (
            f"{name} {_size(_total([x for x in self.collectives if x.operation == name]))}" for name in operations
        )
        notes = [f"Sent: {', '.join(totals)}. XLA may merge these, or choose others."] if operations else []
        unknowns = [f"? {cause}" for cause in _unknowns(self.collectives)]
        return [*notes, *views.memory_notes(ledger), *views.few(unknowns)]


def _both_passes(program: Program, forward: Any, backward: Any = None) -> Any:
    """Traces them as one program, in which each gradient ends up sharded as its parameter is."""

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


def _total(collectives: Sequence[Collective]) -> Count:
    known = sum((x.bytes_once or 0) * (1 if x.repeats is None else x.repeats) for x in collectives)
    return Count(known, exact=all(x.bytes is not None for x in collectives))


def _unknowns(collectives: Sequence[Collective]) -> list[str]:
    unknown = (x for x in collectives if x.bytes is None)
    return list(dict.fromkeys(f"a collective{f' at {x.source}' if x.source else ''}: {x.note}" for x in unknown))


def _size(count: Count) -> str:
    is_nothing = not count and (count.exact or isinstance(count, UpperBound))
    return "" if is_nothing else views.marked(format_bytes(count), count)
