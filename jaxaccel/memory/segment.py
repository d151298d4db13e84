"""The unit that plans are made of."""

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Segment:
    """One way to run some consecutive operations. Bytes are estimates for one device.

    Attributes:
      length: the number of operations.
      kept_bytes: what it leaves in memory from its forward pass until its backward pass.
      peak_bytes: the most that it needs at once, besides what earlier segments keep.
      flops: what its backward pass recomputes.
      saved: for a checkpoint, the values that its policy saves, each as the numbers of an operation and of its output.
        None stands for no checkpoint.
      body: for a single `scan` or `shard_map`, the segments of its body.
      chunk: for a `scan`, how many iterations share one more checkpoint, or 0.
      slices: for a checkpoint, on how many slices of its input it runs in turn.
      axis: the axis of those slices.
      most_slices: how many that axis would allow.
      overhead: what slices cost besides, counted as FLOPs.
    """

    length: int
    kept_bytes: int
    peak_bytes: int
    flops: int = 0
    saved: tuple[tuple[int, int], ...] | None = None
    body: "tuple[Segment, ...] | None" = None
    chunk: int = 0
    slices: int = 1
    axis: int = 0
    most_slices: int = 1
    overhead: int = 0

    @property
    def work(self) -> int:
        return self.flops + self.overhead


def can_be_shared(plan: Iterable[Segment], workers: int) -> bool:
    """Returns whether each slice of a plan can hold examples of every worker."""
    return all(
        (x.slices == 1 or x.most_slices % workers or x.most_slices % (workers * x.slices) == 0)
        and can_be_shared(x.body or (), workers)
        for x in plan
    )


def best(segments: Iterable[Segment]) -> list[Segment]:
    """Returns those that no other beats in memory and in work at once, from the one that keeps least."""
    found: list[Segment] = []
    for x in sorted(segments, key=lambda x: (x.kept_bytes, x.work, x.peak_bytes)):
        if not any(y.work <= x.work and y.peak_bytes <= x.peak_bytes for y in reversed(found)):
            found.append(x)
    return found
