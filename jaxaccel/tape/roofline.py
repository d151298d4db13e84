"""The roofline of a tape's matmuls: whether they wait for arithmetic or for memory (Williams et al., 2009)."""

from typing import Any

from jaxaccel.display import plot
from jaxaccel.display.units import format_count
from jaxaccel.runtime.peak import Peak
from jaxaccel.tape.aggregates import Aggregates, Matmul

_BYTES_PER_WEIGHT = {"int8": 8.5 / 8, "int4": 4.5 / 8}
"""The size of a packed weight, with its share of the scales."""

_WORTHWHILE_SPEEDUP = 1.2


class Roofline:
    """A tape's matmuls under the roofline model. `Tape.roofline` returns one, and it prints its verdict.

    In that model, a matmul takes the longer of two times: its FLOPs at the rate `peak.flops`, and its bytes at the rate
    `peak.bandwidth`.

    Attributes:
      peak: the two rates. Unless you passed them, they were measured through JAX, and are not the hardware's limits.
      memory_bound: the share of the forward matmuls' time that is spent in memory-bound ones, from 0 to 1.
      speedups: for `"int8"` and `"int4"`, how many times faster the forward matmuls could be from reading smaller
        weights.
      verdict: `memory_bound` and `speedups` in words.
    """

    def __init__(self, aggregates: Aggregates, peak: Peak) -> None:
        if not (peak.flops > 0 and peak.bandwidth > 0):
            raise ValueError(f"the peak FLOP/s and bandwidth must be above 0, not {tuple(peak)}")
        self.peak = peak
        self._matmuls = aggregates.matmuls
        forward = {matmul: count for matmul, count in aggregates.matmuls.items() if matmul.phase == "forward"}
        if not forward:
            raise ValueError("the tape has no matmul in its forward pass, so there is nothing to put on a roofline")

        times = {matmul: count * self._seconds(matmul) for matmul, count in forward.items()}
        total = sum(times.values())
        ridge = peak.flops / peak.bandwidth
        self.memory_bound = sum(time for matmul, time in times.items() if matmul.flops / matmul.bytes < ridge) / total
        self.speedups = {
            format: total / sum(count * self._seconds(matmul, size) for matmul, count in forward.items())
            for format, size in _BYTES_PER_WEIGHT.items()
        }

        if self.speedups["int4"] >= _WORTHWHILE_SPEEDUP:
            gains = " and ".join(f"{gain:.1f}x as {format}" for format, gain in self.speedups.items())
            advice = f"Packed weights would help: up to {gains}"
        else:
            advice = "Reading fewer bytes of weights would not help"
        unknown = " Some costs are unknown." if aggregates.unknown_notes else ""
        self.verdict = f"{self.memory_bound:.0%} of the forward matmul time waits for memory.\n{advice}.{unknown}"

    def plot(self, axes: Any = None) -> Any:
        """Draws the roofline, with a marker for each distinct matmul. A marker's area shows that matmul's time.

        Args:
          axes: the matplotlib axes to draw on. By default a new figure is made.

        Returns:
          The matplotlib figure.

        Raises:
          ModuleNotFoundError: if matplotlib is not installed.
        """
        points = [
            plot.Point(matmul.phase, matmul.flops / matmul.bytes, count * self._seconds(matmul))
            for matmul, count in self._matmuls.items()
        ]
        return plot.roofline(points, self.peak.flops, self.peak.bandwidth, self.verdict, axes)

    def __repr__(self) -> str:
        flops = format_count(self.peak.flops, "FLOP/s")
        bandwidth = format_count(self.peak.bandwidth, "B/s")
        return f"At {flops} and {bandwidth}, {self.verdict}"

    def _seconds(self, matmul: Matmul, bytes_per_weight: float | None = None) -> float:
        """Returns a matmul's time on the roofline, with its weights packed to `bytes_per_weight` if that is given."""
        saved = max(matmul.weight_bytes - matmul.weight_count * bytes_per_weight, 0) if bytes_per_weight else 0
        return max(matmul.flops / self.peak.flops, (matmul.bytes - saved) / self.peak.bandwidth)
