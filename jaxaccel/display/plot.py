"""Plots. Only this file needs matplotlib."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxaccel.display.terminal import printable
from jaxaccel.display.units import format_count

_STYLES = {"forward": ("#0072b2", "o"), "backward": ("#e69f00", "D"), "other": ("#888888", "s")}


class Bar(NamedTuple):
    """One row of a profile.

    Attributes:
      label: the name of the row.
      seconds: its time.
      by_phase: the seconds of each phase within that time.
      least_seconds: its time on the roofline, or None if that is unknown.
    """

    label: str
    seconds: float
    by_phase: Mapping[str, float]
    least_seconds: float | None


class Point(NamedTuple):
    """One matmul on a roofline. `intensity` is its FLOPs per byte, and `seconds` the time of all its runs."""

    phase: str
    intensity: float
    seconds: float


def times(bars: Sequence[Bar], title: str, axes: Any) -> Any:
    """Draws a profile's bars from the top down, and returns the figure. Time that has no phase is pale."""
    axes = _axes_or_new(axes, height=1.3 + 0.26 * len(bars))
    positions = np.arange(len(bars))
    axes.barh(positions, [1e3 * bar.seconds for bar in bars], color="#d4d4d4")
    left = np.zeros(len(bars))
    for phase, (color, _) in _STYLES.items():
        widths = np.array([1e3 * bar.by_phase.get(phase, 0.0) for bar in bars])
        if widths.any():
            axes.barh(positions, widths, left=left, color=color, label=phase)
            left = left + widths
    if marks := [
        (1e3 * bar.least_seconds, position) for position, bar in enumerate(bars) if bar.least_seconds is not None
    ]:
        axes.scatter(*zip(*marks, strict=True), marker="|", s=130, color="black", zorder=3, label="on the roofline")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", frameon=False)
    axes.set_yticks(positions, [printable(bar.label) for bar in bars], parse_math=False)
    axes.set(xlabel="milliseconds", ylim=(len(bars) - 0.4, -0.6))
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes.figure


def _axes_or_new(axes: Any, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('plots need matplotlib: in a clone of jaxaccel, run pip install ".[plot]"') from error
    if axes is None:
        figure, axes = pyplot.subplots(figsize=(7, height), layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
    return axes


def roofline(points: Sequence[Point], flops: float, bandwidth: float, title: str, axes: Any) -> Any:
    """Draws the roofline of a device with these two rates, marks the points on it, and returns the figure."""
    axes = _axes_or_new(axes, height=4.2)
    from matplotlib import ticker

    ridge = flops / bandwidth
    intensities = [point.intensity for point in points]
    low = min(*intensities, ridge / 8) / 2
    high = max(*intensities, ridge * 8) * 2
    axes.loglog([low, ridge, high], [low * bandwidth, flops, flops], color="black", linewidth=1.2, zorder=1)
    axes.axvspan(low, ridge, color="#f2f2f2", zorder=0)
    for x, text in (
        ((low * ridge) ** 0.5, f"bound by memory\n{format_count(bandwidth, 'B/s')}"),
        ((ridge * high) ** 0.5, f"bound by arithmetic\n{format_count(flops, 'FLOP/s')}"),
    ):
        axes.text(x, 0.96, text, transform=axes.get_xaxis_transform(), ha="center", va="top", color="#444444")
    total = sum(point.seconds for point in points)
    for phase, (color, marker) in reversed(_STYLES.items()):
        if in_phase := [(point.intensity, point.seconds) for point in points if point.phase == phase]:
            x, seconds = np.array(in_phase).T
            label = f"{phase}: {seconds.sum() / total:.0%} of the time"
            style = {"color": color, "marker": marker, "alpha": 0.65, "edgecolors": "white", "label": label}
            axes.scatter(x, np.minimum(x * bandwidth, flops), s=20 + 1500 * seconds / total, zorder=2, **style)
    for handle in axes.legend(loc="lower right", frameon=False, reverse=True, title="area is time").legend_handles:
        handle.set_sizes([50])
    axes.set(xlim=(low, high), ylim=(low * bandwidth, flops * 4), xlabel="FLOPs per byte", ylabel="attainable FLOP/s")
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.yaxis.set_major_formatter(ticker.EngFormatter())
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_title("\n".join(textwrap.fill(line, 75) for line in title.splitlines()), loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes.figure
