"""The sums over all entries of a tape. They stay exact when `max_entries` drops the entries themselves."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxaccel.tape.checks import check_choice
from jaxaccel.tape.entries import KINDS, PHASES, Entry, Residual, Source, Totals, UpperBound, entry_totals


class GroupKey(NamedTuple):
    """The finest group of entries. Every table and total is a sum over such groups."""

    phase: str
    kind: str
    primitive: str
    scope: str


class Matmul(NamedTuple):
    """The costs of one run of a matmul. `weight_count` is the number of elements in its float parameter."""

    phase: str
    flops: int
    bytes: int
    weight_bytes: int
    weight_count: int


def truncate_scope(scope: str, depth: int | None) -> str:
    """Returns the first `depth` components of a scope such as `blocks/0/up`, or all of them for None."""
    return "/".join(scope.split("/")[:depth])


def describe(what: str, source: Source | None) -> str:
    """Returns `what`, followed by the user's file and line if those are known."""
    return f"{what} at {source}" if source else what


class Aggregates:
    """The totals of a tape, in groups.

    Args:
      entries: all of the tape's entries.
      residuals: all of its residuals.
      unknown_shards: why the sharding of some residuals is unknown, or an empty string.

    Attributes:
      entry_count: the number of entries.
      sums: the totals of each group.
      matmuls: how often each distinct matmul runs.
      unknown_notes: a sentence for each cause of an unknown cost.
      branch_notes: a sentence for each `cond`, which says what branch was counted.
      shard_note: a sentence on why `residual_bytes` may be too high, or an empty string.
      residual_bytes: the size of the residuals on one device.
      offloaded_bytes: the size of the residuals on the host, which `residual_bytes` and `kept` leave out.
      kept: by scope, the size of the residuals that are not arguments.
    """

    def __init__(self, entries: Sequence[Entry], residuals: Sequence[Residual], unknown_shards: str) -> None:
        self.entry_count = len(entries)
        self.sums: dict[GroupKey, Totals] = collections.defaultdict(Totals)
        self.matmuls: collections.Counter[Matmul] = collections.Counter()
        for entry in entries:
            self.sums[GroupKey(entry.phase, entry.kind, entry.primitive, entry.scope)] += entry_totals(entry)
            if entry.kind == "matmul" and entry.flops_once and entry.repeats != 0:
                key = Matmul(entry.phase, entry.flops_once, entry.bytes_once, entry.weight_bytes, _weight_count(entry))
                self.matmuls[key] += entry.repeats or 1

        self.unknown_notes = _notes([x for x in entries if x.flops_once is None])
        self.branch_notes = _notes([x for x in entries if x.primitive == "cond" and x.flops_once is not None])
        self.shard_note = f"The residuals may be smaller: {unknown_shards}" if unknown_shards else ""

        on_device = sum(residual.value.nbytes for residual in residuals if not residual.is_offloaded)
        on_host = sum(residual.value.nbytes for residual in residuals if residual.is_offloaded)
        self.residual_bytes = UpperBound(on_device, exact=not unknown_shards)
        self.offloaded_bytes = UpperBound(on_host, exact=not (unknown_shards and on_host))
        self.kept: collections.Counter[str] = collections.Counter()
        for residual in residuals:
            if not (residual.is_argument or residual.is_offloaded):
                self.kept[residual.scope] += residual.value.nbytes

    def total(self, phase: str | None = None, kind: str | None = None) -> Totals:
        """Returns the totals of the entries of one phase and kind. None stands for all."""
        return sum(self.grouped("phase", phase, kind).values(), Totals())

    def grouped(
        self, by: str, phase: str | None = None, kind: str | None = None, depth: int | None = None
    ) -> dict[str, Totals]:
        """Returns the totals for each value of the `GroupKey` field `by`, in the order of first appearance."""
        if phase is not None:
            check_choice("phase", phase, PHASES)
        if kind is not None:
            check_choice("kind", kind, KINDS)
        groups: dict[str, Totals] = collections.defaultdict(Totals)
        for key, totals in self.sums.items():
            if phase not in (None, key.phase):
                continue
            name = truncate_scope(key.scope, depth) if by == "scope" else getattr(key, by)
            if kind in (None, key.kind):
                groups[name] += totals
            elif totals.unknown and key.kind in ("custom", "control"):
                # An opaque operation may hide work of any kind.
                groups[name] += Totals(unknown=totals.unknown)
        return dict(groups)

    def kept_by_scope(self, depth: int | None) -> collections.Counter[str]:
        """Returns `kept`, with the scopes truncated to `depth`."""
        sizes: collections.Counter[str] = collections.Counter()
        for scope, size in self.kept.items():
            sizes[truncate_scope(scope, depth)] += size
        return sizes


def _weight_count(entry: Entry) -> int:
    return next((math.prod(value.shape) for value in entry.inputs if value.nbytes == entry.weight_bytes), 0)


def _notes(entries: Sequence[Entry]) -> list[str]:
    """Returns each entry's note with its primitive and line, without duplicates."""
    return list(dict.fromkeys(f"{describe(entry.primitive, entry.source)}: {entry.note}" for entry in entries))
