"""The roofline of a tape's matmuls: whether they wait for arithmetic or for memory (Williams et al., 2009)."""

from typing import Any

from jaxaccel.display import plot
from jaxaccel.display.units import format_count
from jaxaccel.runtime.peak import Peak
from jaxaccel.tape.ledger import Ledger, Matmul

_BYTES_PER_WEIGHT = {"int8": 8.5 / 8, "int4": 4.5 / 8}


class Roofline:
    """A matmul takes at least its FLOPs at the peak rate, and at least its bytes at the peak bandwidth.

    Attributes:
      memory_bound: the share of the forward matmuls' time that is in those that wait for memory.
      speedups: by format, how much faster the forward matmuls could be for reading fewer bytes of weights.
      verdict: the two in words.
    """

    def __init__(self, ledger: Ledger, peak: Peak) -> None:
        if not (peak.flops > 0 and peak.bandwidth > 0):
            raise ValueError(f"the peak FLOP/s and bandwidth must be above 0, not {tuple(peak)}")
        self.peak, self._matmuls = peak, ledger.matmuls
        forward = {matmul: count for matmul, count in ledger.matmuls.items() if matmul.phase == "forward"}
        if not forward:
            raise ValueError("the tape has no matmul in its forward pass, so there is nothing to put on a roofline")
        times = {matmul: count * self._seconds(matmul) for matmul, count in forward.items()}
        waiting = (time for m, time in times.items() if m.flops / m.bytes < peak.flops / peak.bandwidth)
        self.memory_bound = sum(waiting) / sum(times.values())
        self.speedups = {
            format: sum(times.values()) / sum(count * self._seconds(m, size) for m, count in forward.items())
            for format, size in _BYTES_PER_WEIGHT.items()
        }
        if self.speedups["int4"] >= 1.2:
            gains = " and ".join(f"{gain:.1f}x as {format}" for format, gain in self.speedups.items())
            advice = f"Packed weights would help: up to {gains}"
        else:
            advice = "Reading fewer bytes of weights would not help"
        unknown = " Some costs are unknown." if ledger.unknowns else ""
        self.verdict = f"{self.memory_bound:.0%} of the forward matmul time waits for memory.\n{advice}.{unknown}"

    def plot(self, axes: Any = None) -> Any:
        """Draws it, with a dot for each distinct matmul whose area is its time, and gives the matplotlib figure."""
        points = [(m.phase, m.flops / m.bytes, count * self._seconds(m)) for m, count in self._matmuls.items()]
        return plot.roofline(points, self.peak.flops, self.peak.bandwidth, self.verdict, axes)

    def __repr__(self) -> str:
        rates = format_count(self.peak.flops, "FLOP/s"), format_count(self.peak.bandwidth, "B/s")
        return f"At {rates[0]} and {rates[1]}, {self.verdict}"

    def _seconds(self, matmul: Matmul, bytes_per_weight: float | None = None) -> float:
        saved = max(matmul.weight_bytes - matmul.weights * bytes_per_weight, 0) if bytes_per_weight else 0
        return max(matmul.flops / self.peak.flops, (matmul.bytes - saved) / self.peak.bandwidth)
