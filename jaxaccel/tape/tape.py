"""`Tape`: the entries of a traced function, and the questions that they answer."""

import collections
import dataclasses
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.terminal import warn
from jaxaccel.runtime.peak import Peak, measure_rates
from jaxaccel.tape import export, views
from jaxaccel.tape.aggregates import Aggregates
from jaxaccel.tape.checks import check_choice, check_depth
from jaxaccel.tape.difference import Difference
from jaxaccel.tape.entries import Collective, Count, Entry, OperationKind, Phase, Residual, Totals, Value, sum_entries
from jaxaccel.tape.passes import Passes, XlaCost
from jaxaccel.tape.plan import MeshPlan
from jaxaccel.tape.roofline import Roofline

TableGrouping = Literal["scope", "kind", "primitive"]
Grouping = Literal[TableGrouping, "phase"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tape(Tabular):
    """The operations of a function and of its backward pass, with their costs. `trace_tape` returns one.

    It prints as a table by layer. It is also a sequence of its entries, so `tape[id]`, `len` and `reversed` work.

    Attributes:
      entries: the operations, in the order in which they run. A loop's body appears once, before an entry for the loop.
      residuals: the arrays that are kept for the backward pass: one device's shard of each leaf of the pullback.
      inputs: the arrays of the arguments, and then the cotangents.
      outputs: the floats of the result that are differentiated, and then its other arrays.
      gradients: the results of the backward pass.
      seconds: the time of each pass on a tape that `measure` returned, and else None.
    """

    entries: tuple[Entry, ...]
    residuals: tuple[Residual, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    gradients: tuple[Value, ...]
    _aggregates: Aggregates
    _passes: Passes
    _has_backward: bool
    _plan: MeshPlan
    seconds: Mapping[str, float] | None = None

    def flops(self, phase: Phase | None = None, kind: OperationKind | None = None) -> Count:
        """Counts the floating-point operations of all devices together. A multiply-add is two.

        Args:
          phase: count only the operations of this phase.
          kind: count only the operations of this kind.

        Returns:
          The count, which is an `int`. If some cost is unknown, there is a warning, and its `exact` is False.

        Raises:
          ValueError: if there is no such phase or kind.
        """
        return self._total(phase, kind).flops

    def bytes(self, phase: Phase | None = None, kind: OperationKind | None = None) -> Count:
        """Counts the bytes that the operations read and write if none is fused. XLA often moves fewer.

        Args:
          phase: count only the operations of this phase.
          kind: count only the operations of this kind.

        Returns:
          The count, which is an `int`. If some cost is unknown, there is a warning, and its `exact` is False.

        Raises:
          ValueError: if there is no such phase or kind.
        """
        return self._total(phase, kind).bytes

    def statistics(
        self,
        by: Grouping = "scope",
        *,
        phase: Phase | None = None,
        kind: OperationKind | None = None,
        depth: int | None = None,
    ) -> dict[str, Totals]:
        """Adds up the costs in groups.

        Args:
          by: the attribute of `Entry` to group by.
          phase: count only the operations of this phase.
          kind: count only the operations of this kind.
          depth: how many components of each scope to keep. At 2, `blocks/0/up` counts as `blocks/0`. None keeps all.

        Returns:
          The totals of each group by its name, in the order in which the groups first appear.

        Raises:
          ValueError: if `by`, `phase` or `kind` is none of its choices, or `depth` is below 1.
        """
        check_choice("by", by, get_args(Grouping))
        check_depth(depth)
        return self._aggregates.grouped(by, phase, kind, depth)

    @property
    def residual_bytes(self) -> Count:
        """The bytes that one device keeps in its memory for the backward pass.

        If XLA cannot say how it shards a residual, all of that one counts, there is a warning, and `exact` is False.
        """
        if self._aggregates.shard_note:
            warn(self._aggregates.shard_note)
        return self._aggregates.residual_bytes

    @property
    def offloaded_bytes(self) -> Count:
        """The bytes that one device keeps in the host's memory for the backward pass."""
        return self._aggregates.offloaded_bytes

    @property
    def parameter_bytes(self) -> Count:
        """The bytes that one device holds of the floats and packed weights in the arguments that `argnums` names."""
        return Count(self._plan.parameters.total())

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """The exchanges between devices, as XLA's partitioner plans them. The first access lowers the function."""
        return self._plan.collectives

    def collective_bytes(self, phase: Phase | None = None, axis: str | None = None) -> Count:
        """Adds up `collectives`.

        Args:
          phase: count only the collectives of this phase.
          axis: count only the collectives whose devices lie along this mesh axis, alone or with others.

        Returns:
          The bytes that one device sends. If some are unknown, there is a warning, and the count's `exact` is False.

        Raises:
          ValueError: if there is no such phase or mesh axis.
        """
        total, unknown_notes = self._plan.sent(phase, axis)
        if unknown_notes:
            warn(f"this total is not exact: {unknown_notes[0]}")
        return total

    @functools.cached_property
    def xla(self) -> Mapping[str, XlaCost]:
        """XLA's own figures for `"forward"` and `"backward"`, or for `"all"` on a tape with `backward=False`.

        The first access compiles the passes, which raises `ValueError` on an `AbstractMesh`.
        """
        if not self._has_backward:
            return types.MappingProxyType({"all": self._passes.xla_cost("plain")})
        costs = {"forward": self._passes.xla_cost("forward"), "backward": self._passes.xla_cost("backward")}
        return types.MappingProxyType(costs)

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The memory that XLA plans on one device for both passes in one program.

        The first access compiles that program. It raises `ValueError` on an `AbstractMesh`, and on a platform that does
        not report memory.
        """
        cost = self._passes.xla_cost("both") if self._has_backward else self.xla["all"]
        if cost.peak_bytes is None:
            raise ValueError("this platform does not say how much memory a program needs")
        return cost.peak_bytes

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __reversed__(self) -> Iterator[Entry]:
        return reversed(self.entries)

    def __getitem__(self, id: int) -> Entry:
        if isinstance(id, int) and not 0 <= id < len(self.entries):
            self._require_all_entries(IndexError)
        return self.entries[id]

    def producer(self, value: Value | int) -> Entry | None:
        """Finds the operation that computed a value.

        Args:
          value: a value on this tape, or its id.

        Returns:
          The entry that has it as an output, or None for an input or a constant.

        Raises:
          KeyError: if the tape has no such value.
          LookupError: if `max_entries` dropped some entries.
        """
        id = self._producers.get(self._value_id(value))
        return None if id is None else self.entries[id]

    def dependents(self, value: Value | int) -> tuple[Entry, ...]:
        """Finds the operations that read a value.

        Args:
          value: a value on this tape, or its id.

        Returns:
          The entries that have it as an input, in order.

        Raises:
          KeyError: if the tape has no such value.
          LookupError: if `max_entries` dropped some entries.
        """
        return tuple(self.entries[id] for id in self._readers.get(self._value_id(value), ()))

    def path(self, value: Value | int | None = None) -> tuple[Entry, ...]:
        """Finds all the operations that a value depends on.

        Args:
          value: a value on this tape, or its id. The default is the first of `outputs`.

        Returns:
          The entries from the inputs up to the value's producer, in order.

        Raises:
          KeyError: if the tape has no such value.
          LookupError: if `max_entries` dropped some entries.
          ValueError: if no value is given and the function returns no array.
        """
        if value is None and not self.outputs:
            raise ValueError("the function returns no array")
        ancestors: dict[int, Entry] = {}
        pending = [self.outputs[0] if value is None else value]
        while pending:
            entry = self.producer(pending.pop())
            if entry and entry.id not in ancestors:
                ancestors[entry.id] = entry
                pending += entry.inputs
        return tuple(ancestors[id] for id in sorted(ancestors))

    def validate(self) -> None:
        """Checks that the tape is consistent.

        Raises:
          ValueError: if the ids do not count up, if a value is produced twice or after it is read, or if the entries do
            not add up to the totals.
        """
        produced = {value.id for value in self.inputs}
        read: set[int] = set()
        for id, entry in enumerate(self.entries):
            if entry.id != id:
                raise ValueError(f"entry {entry.id} stands at place {id}")
            read.update(value.id for value in entry.inputs)
            for value in entry.outputs:
                if value.id in produced:
                    raise ValueError(f"entry {id} makes {value}, which was made before")
                if value.id in read:
                    raise ValueError(f"entry {id} makes {value}, which was read before")
                produced.add(value.id)
        if self._has_all_entries and sum_entries(self.entries) != self._aggregates.total():
            raise ValueError("the entries do not add up to the totals")

    def diff(self, after: "Tape", *, depth: int | None = None) -> Difference:
        """Compares this tape with another, such as that of the same function under `jax.checkpoint` or `accelerate`.

        Args:
          after: the other tape.
          depth: how many components of each scope the table keeps. The default makes a short table.

        Returns:
          The change from this tape to `after`, which prints as a table.

        Raises:
          TypeError: if `after` is not a `Tape`.
          ValueError: if `depth` is below 1.
        """
        if not isinstance(after, Tape):
            raise TypeError(f"diff needs another Tape, not a {type(after).__name__}")
        check_depth(depth)
        return Difference(self._aggregates, after._aggregates, depth)

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the function, as `jax.vjp` does.

        Args:
          *args: its arguments, with the structure, shapes and dtypes of those that were taped.
          **kwargs: its keyword arguments, likewise.

        Returns:
          `(result, pullback)`, or `(result, pullback, aux)` on a tape with `has_aux=True`. The pullback takes the
          cotangent of the result, and returns a gradient for each of `argnums`.

        Raises:
          TypeError: if an argument has only a shape and no values.
          ValueError: if the arguments differ from those that were taped.
        """
        return self._passes.vjp(args, kwargs)

    def measure(self, /, *args: Any, **kwargs: Any) -> "Tape":
        """Jits each pass, and times it. The arguments are left as they are.

        Args:
          *args: the function's arguments, with the structure, shapes and dtypes of those that were taped.
          **kwargs: its keyword arguments, likewise.

        Returns:
          A copy of the tape whose `seconds` has the median of 7 runs, under the same keys as `xla`.

        Raises:
          TypeError: if an argument has only a shape and no values.
          ValueError: if the arguments differ from those that were taped.
        """
        arrays = self._passes.checked_arrays(args, kwargs)
        seconds = self._passes.time_passes(arrays, self._has_backward, rounds=7)
        copy = dataclasses.replace(self, seconds=types.MappingProxyType(seconds))
        vars(copy).update({name: value for name, value in vars(self).items() if name in ("xla", "peak_bytes")})
        return copy

    def roofline(self, peak: Peak | tuple[float, float] | None = None) -> Roofline:
        """Finds whether the matmuls are bound by arithmetic or by memory.

        Args:
          peak: the `(FLOP/s, bytes/s)` to compare with. The default is what one large matmul and one large read reach
            through JAX on the default device, as described under `Peak`. That is measured once in each process.

        Returns:
          The roofline, which prints its verdict and can be plotted.

        Raises:
          ValueError: if a rate is not positive, or the forward pass has no matmul.
        """
        return Roofline(self._aggregates, Peak(*peak) if peak else measure_rates())

    def table(self, by: TableGrouping = "scope", *, depth: int | None = None) -> Table:
        """Shows the FLOPs, the bytes moved and the residuals in groups.

        Args:
          by: the attribute of `Entry` to group by.
          depth: how many components of each scope to keep. The default makes a short table, in which the cheapest
            rows may be folded into one.

        Returns:
          The table. Its notes show `seconds`, `xla` and `peak_bytes` once those have been computed.

        Raises:
          ValueError: if `by` is none of its choices, or `depth` is below 1.
        """
        check_choice("by", by, get_args(TableGrouping))
        check_depth(depth)
        cached = vars(self)
        seconds = self.seconds or {}
        notes = views.measurement_notes(self._aggregates, seconds, cached.get("xla", {}), cached.get("peak_bytes"))
        return views.cost_table(self._aggregates, by, depth, notes)

    def residual_table(self, *, depth: int | None = None) -> Table:
        """Shows what is kept for the backward pass.

        Args:
          depth: how many components of each scope to keep. None keeps all.

        Returns:
          A table of the residuals by scope and source line, from the largest.

        Raises:
          ValueError: if `depth` is below 1.
        """
        check_depth(depth)
        return views.residual_table(self.residuals, self._aggregates, depth)

    def mesh_table(self, *, depth: int | None = None) -> Table:
        """Shows what one device of the mesh holds and sends.

        Args:
          depth: how many components of each scope to keep. The default makes a short table.

        Returns:
          A table of the parameters, residuals and collective bytes of each scope.

        Raises:
          ValueError: if `depth` is below 1.
        """
        check_depth(depth)
        return self._plan.table(self._aggregates, depth)

    def to_text(self) -> str:
        """Lists the entries as text.

        Returns:
          A line for each entry, and a last one for the totals.
        """
        return export.to_text(self.entries, self._aggregates)

    def to_json(self) -> str:
        """Exports the tape as JSON.

        Returns:
          An object with the totals, inputs, outputs, gradients, residuals and entries. Unknown costs are null.
        """
        values = {"inputs": self.inputs, "outputs": self.outputs, "gradients": self.gradients}
        return export.to_json(self.entries, self.residuals, self._aggregates, values, self.seconds)

    def to_dot(self) -> str:
        """Exports the dataflow for Graphviz.

        Returns:
          DOT source with a node for each entry. The nodes of the backward pass are filled.
        """
        return export.to_dot(self.entries)

    def _total(self, phase: Phase | None, kind: OperationKind | None) -> Totals:
        total = self._aggregates.total(phase, kind)
        if total.unknown:
            warn(f"this total is not exact: {self._aggregates.unknown_notes[0]}")
        return total

    @property
    def _has_all_entries(self) -> bool:
        return len(self.entries) == self._aggregates.entry_count

    def _require_all_entries(self, error: type[Exception]) -> None:
        if not self._has_all_entries:
            raise error(f"max_entries kept only {len(self.entries)} of {self._aggregates.entry_count} entries")

    def _value_id(self, value: Value | int) -> int:
        id = value.id if isinstance(value, Value) else value
        if not isinstance(id, int) or not 0 <= id <= self._last_value_id:
            raise KeyError(f"the tape has no value {value!r}")
        return id

    @functools.cached_property
    def _last_value_id(self) -> int:
        values = (*self.inputs, *self.outputs, *self.gradients, *(residual.value for residual in self.residuals))
        return max((*self._producers, *self._readers, *(value.id for value in values)), default=-1)

    @functools.cached_property
    def _producers(self) -> dict[int, int]:
        """The id of the entry that produces each value, by the value's id."""
        self._require_all_entries(LookupError)
        return {value.id: entry.id for entry in self.entries for value in entry.outputs}

    @functools.cached_property
    def _readers(self) -> dict[int, list[int]]:
        """The ids of the entries that read each value, by the value's id."""
        self._require_all_entries(LookupError)
        readers = collections.defaultdict(list)
        for entry in self.entries:
            for id in {value.id for value in entry.inputs}:
                readers[id].append(entry.id)
        return dict(readers)
