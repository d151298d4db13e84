"""`Tape`: the entries of a traced function, and the questions that they answer."""

import collections
import dataclasses
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.terminal import warn
from jaxaccel.kernels.checks import check_count
from jaxaccel.runtime.peak import Peak, measure_peak
from jaxaccel.tape import export, views
from jaxaccel.tape.entries import Collective, Count, Entry, Residual, Totals, Value
from jaxaccel.tape.ledger import Ledger, check_choice
from jaxaccel.tape.passes import Passes, XlaCost
from jaxaccel.tape.plan import MeshPlan
from jaxaccel.tape.roofline import Roofline


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tape(Tabular):
    """Made by `trace_tape`. It prints as a table by layer, and `tape[id]`, `len` and `reversed` reach its entries.

    Attributes:
      entries: in the order in which they run. A loop's body stands once, before an entry for the loop.
      residuals: what the backward pass keeps: the leaves of the pullback, or one device's shard of each.
      inputs: the arrays of the arguments, then the cotangents.
      outputs: the floats of the result that are differentiated, then its other arrays.
      gradients: what the backward pass gives.
      seconds: after `measure`, the time of each pass.
    """

    entries: tuple[Entry, ...]
    residuals: tuple[Residual, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    gradients: tuple[Value, ...]
    _ledger: Ledger
    _passes: Passes
    _has_backward: bool
    _plan: MeshPlan
    seconds: Mapping[str, float] | None = None

    def flops(self, phase: str | None = None, kind: str | None = None) -> Count:
        """An exact int. If something on the tape has no known cost, it warns, and the result is not `.exact`."""
        return self._total(phase, kind).flops

    def bytes(self, phase: str | None = None, kind: str | None = None) -> Count:
        """What the operations read and write if none is fused, which XLA will often beat."""
        return self._total(phase, kind).bytes

    def statistics(
        self, by: str = "scope", *, phase: str | None = None, kind: str | None = None, depth: int | None = None
    ) -> dict[str, Totals]:
        """Totals by "scope", "kind", "primitive" or "phase". `depth` cuts scopes to their first parts."""
        check_choice("by", by, ("scope", "kind", "primitive", "phase"))
        return self._ledger.grouped(by, phase, kind, checked_depth(depth))

    @property
    def residual_bytes(self) -> Count:
        """What the backward pass keeps in the memory of one device.

        If XLA cannot say how it shards a residual, this counts all of that one, warns, and is not `.exact`.
        """
        if self._ledger.unknown_shards:
            warn(self._ledger.unknown_shards)
        return self._ledger.residual_bytes

    @property
    def offloaded_bytes(self) -> Count:
        """What the backward pass keeps in the host's memory, for one device."""
        return self._ledger.offloaded_bytes

    @property
    def parameter_bytes(self) -> Count:
        """What one device holds of the floats and packed weights in the arguments that `argnums` names."""
        return Count(self._plan.parameters.total())

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """The exchanges between devices, as XLA's partitioner plans them. It lowers the function, without devices."""
        return self._plan.collectives

    def collective_bytes(self, phase: str | None = None, axis: str | None = None) -> Count:
        """Adds up `collectives`.

        Args:
          phase: count only those of this phase.
          axis: count only those whose devices lie along this mesh axis, alone or with others.

        Returns:
          The bytes that one device sends. If some are unknown, it warns, and the result is not `.exact`.
        """
        total, unknowns = self._plan.sent(phase, axis)
        if unknowns:
            warn(f"this total is not exact: {unknowns[0]}")
        return total

    @functools.cached_property
    def xla(self) -> Mapping[str, XlaCost]:
        """XLA's own figures for "forward" and "backward", or for "all" with `backward=False`. It compiles them."""
        if not self._has_backward:
            return types.MappingProxyType({"all": self._passes.compiled("plain")})
        return types.MappingProxyType({phase: self._passes.compiled(phase) for phase in ("forward", "backward")})

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The memory that XLA plans on one device for both passes in one program. It compiles that."""
        peak = (self._passes.compiled("both") if self._has_backward else self.xla["all"]).peak_bytes
        if peak is None:
            raise ValueError("this platform does not say how much memory a program needs")
        return peak

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __reversed__(self) -> Iterator[Entry]:
        return reversed(self.entries)

    def __getitem__(self, id: int) -> Entry:
        if isinstance(id, int) and not 0 <= id < len(self.entries):
            self._require_whole(IndexError)
        return self.entries[id]

    def producer(self, value: Value | int) -> Entry | None:
        """The entry that made a value, or None for an input or a constant."""
        found = self._links[0].get(self._id(value))
        return None if found is None else self.entries[found]

    def dependents(self, value: Value | int) -> tuple[Entry, ...]:
        """The entries that read a value."""
        return tuple(self.entries[id] for id in self._links[1].get(self._id(value), ()))

    def path(self, value: Value | int | None = None) -> tuple[Entry, ...]:
        """Every entry that a value, by default the first output, is computed through, in order."""
        if value is None and not self.outputs:
            raise ValueError("the function returns no array")
        found: dict[int, Entry] = {}
        waiting = [self.outputs[0] if value is None else value]
        while waiting:
            if (entry := self.producer(waiting.pop())) and entry.id not in found:
                found[entry.id] = entry
                waiting += entry.inputs
        return tuple(found[id] for id in sorted(found))

    def validate(self) -> None:
        """Raises `ValueError` unless ids count up, each value is made once and before it is read, and totals agree."""
        made, read = {value.id for value in self.inputs}, set[int]()
        for id, entry in enumerate(self.entries):
            if entry.id != id:
                raise ValueError(f"entry {entry.id} stands at place {id}")
            read.update(value.id for value in entry.inputs)
            for value in entry.outputs:
                if value.id in made or value.id in read:
                    raise ValueError(
                        f"entry {id} makes {value}, which was {'made' if value.id in made else 'read'} before"
                    )
                made.add(value.id)
        if self._is_whole and sum(map(Totals.of, self.entries), Totals()) != self._ledger.total():
            raise ValueError("the entries do not add up to the totals")

    def diff(self, after: "Tape", *, depth: int | None = None) -> views.Difference:
        """What changes from this tape to another, as with `jax.checkpoint` or `accelerate`."""
        if not isinstance(after, Tape):
            raise TypeError(f"diff needs another Tape, not a {type(after).__name__}")
        return views.Difference(self._ledger, after._ledger, checked_depth(depth))

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the function, as `jax.vjp` does.

        Returns:
          The result and its pullback, which returns a gradient for each of `argnums`. With `has_aux`, a third is `aux`.
        """
        return self._passes.vjp(args, kwargs)

    def measure(self, /, *args: Any, **kwargs: Any) -> "Tape":
        """A copy with `seconds`: the median of 7 runs of each jitted pass. The arguments are left as they are."""
        seconds = self._passes.seconds(self._passes.checked(args, kwargs), self._has_backward, rounds=7)
        copy = dataclasses.replace(self, seconds=types.MappingProxyType(seconds))
        vars(copy).update({name: value for name, value in vars(self).items() if name in ("xla", "peak_bytes")})
        return copy

    def roofline(self, peak: Peak | tuple[float, float] | None = None) -> Roofline:
        """The matmuls against `(FLOP/s, bytes/s)`, by default those of this device, which are measured once."""
        return Roofline(self._ledger, Peak(*peak) if peak else measure_peak())

    def table(self, by: str = "scope", *, depth: int | None = None) -> Table:
        """By "scope", "kind" or "primitive". By default scopes are cut to the depth that gives a short table."""
        check_choice("by", by, ("scope", "kind", "primitive"))
        known = vars(self)
        extras = views.extras(self._ledger, self.seconds or {}, known.get("xla", {}), known.get("peak_bytes"))
        return views.summary(self._ledger, by, checked_depth(depth), extras)

    def residual_table(self, *, depth: int | None = None) -> Table:
        """What the backward pass keeps, by scope and source line, from the largest."""
        return views.residuals(self.residuals, self._ledger, checked_depth(depth))

    def mesh_table(self, *, depth: int | None = None) -> Table:
        """Shows what one device of the mesh holds and sends.

        Args:
          depth: cuts scopes to their first parts. By default it is the one that gives a short table.

        Returns:
          The parameters, residuals and collective bytes of each scope.
        """
        return self._plan.table(self._ledger, checked_depth(depth))

    def to_text(self) -> str:
        """One line for each entry."""
        return export.text(self.entries, self._ledger)

    def to_json(self) -> str:
        ends = {"inputs": self.inputs, "outputs": self.outputs, "gradients": self.gradients}
        return export.as_json(self.entries, self.residuals, self._ledger, ends, self.seconds)

    def to_dot(self) -> str:
        """Graphviz source, in which the backward pass is filled."""
        return export.as_dot(self.entries)

    def _total(self, phase: str | None, kind: str | None) -> Totals:
        total = self._ledger.total(phase, kind)
        if total.unknown:
            warn(f"this total is not exact: {self._ledger.unknowns[0]}")
        return total

    @property
    def _is_whole(self) -> bool:
        return len(self.entries) == self._ledger.entries

    def _require_whole(self, error: type[Exception]) -> None:
        if not self._is_whole:
            raise error(f"max_entries kept only {len(self.entries)} of {self._ledger.entries} entries")

    def _id(self, value: Value | int) -> int:
        id = value.id if isinstance(value, Value) else value
        if not isinstance(id, int) or not 0 <= id <= self._last_value:
            raise KeyError(f"the tape has no value {value!r}")
        return id

    @functools.cached_property
    def _last_value(self) -> int:
        ends = (*self.inputs, *self.outputs, *self.gradients, *(residual.value for residual in self.residuals))
        return max((*self._links[0], *self._links[1], *(value.id for value in ends)), default=-1)

    @functools.cached_property
    def _links(self) -> tuple[dict[int, int], dict[int, list[int]]]:
        self._require_whole(LookupError)
        readers = collections.defaultdict(list)
        for entry in self.entries:
            for id in {value.id for value in entry.inputs}:
                readers[id].append(entry.id)
        return {value.id: entry.id for entry in self.entries for value in entry.outputs}, dict(readers)


def checked_depth(depth: int | None) -> int | None:
    if depth is not None:
        check_count("depth", depth, least=1)
    return depth
