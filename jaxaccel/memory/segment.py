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
      flops: the work that its backward pass recomputes.
      saved: for a checkpoint, the values that its policy saves, each as the indices of an operation and of its output.
        None stands for no checkpoint.
      body: for a single `scan` or `shard_map`, the segments of its body.
      chunk: for a `scan`, how many iterations share one more checkpoint, or 0.
      slices: for a checkpoint, on how many slices of its input it runs in turn.
      axis: the axis of those slices.
      max_slices: the largest number of slices that this axis would allow.
      overhead: the further cost of running in slices, counted as FLOPs.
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
    max_slices: int = 1
    overhead: int = 0

    @property
    def work(self) -> int:
        """The extra cost that the planner minimizes, in FLOPs."""
        return self.flops + self.overhead


def suits_workers(plan: Iterable[Segment], workers: int) -> bool:
    """Returns whether each slice of a plan can hold examples of every worker."""
    for segment in plan:
        is_split_among_workers = segment.slices != 1 and segment.max_slices % workers == 0
        if is_split_among_workers and segment.max_slices % (workers * segment.slices) != 0:
            return False
        if not suits_workers(segment.body or (), workers):
            return False
    return True


def pareto_optimal(segments: Iterable[Segment]) -> list[Segment]:
    """Returns the segments that no other beats in kept bytes, peak bytes and work at once, by rising kept bytes."""
    optimal: list[Segment] = []
    for x in sorted(segments, key=lambda x: (x.kept_bytes, x.work, x.peak_bytes)):
        if not any(y.work <= x.work and y.peak_bytes <= x.peak_bytes for y in reversed(optimal)):
            optimal.append(x)
    return optimal
