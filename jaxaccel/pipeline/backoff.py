"""Giving the most sensitive weights finer formats until the output's error is within a tolerance."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxaccel.formats.array import is_packed
from jaxaccel.formats.convert import dequantize
from jaxaccel.pipeline.graph import Parameter
from jaxaccel.pipeline.packing import pack
from jaxaccel.pipeline.planning import growth
from jaxaccel.pipeline.report import WeightReport

_FINER = {"ternary": "int4", "int4": "int8", "q4_k": "int8"}

Packed = dict[str, tuple[Any, WeightReport]]


def back_off(
    packed: Packed,
    floats: Mapping[str, Any],
    parameters: Mapping[str, Parameter],
    measure: Callable[[Mapping[str, Any]], float],
    tolerance: float,
) -> Packed:
    """`packed`, with formats refined. `measure` gives the output's error when some paths hold other arrays.

    A weight's sensitivity is the error that it causes alone. It is measured with the weight's rounded values as
    floats, so that one compiled program serves for all of them.
    """
    packed = dict(packed)

    def sensitivity(path: str) -> float:
        value = packed[path][0]
        if value is floats[path]:
            return 0.0
        return measure({path: (dequantize(value) if is_packed(value) else value).astype(floats[path].dtype)}) ** 2

    squares: dict[str, float] = {}
    at_least = 1
    while (error := measure({path: value for path, (value, _) in packed.items()})) > tolerance:
        changed = {path for path in packed if packed[path][0] is not floats[path]}
        if not changed:
            raise ValueError(f"with every weight in float the output still varies by {error:.3g}, over the tolerance")
        squares = squares or {path: sensitivity(path) for path in sorted(changed)}
        # Independent errors add as squares. Each measurement compiles, so rounds that fall short grow.
        goal = sum(squares.values()) * (tolerance / error) ** 2
        refined = 0
        while squares and (refined < at_least or sum(squares.values()) > goal):
            path = max(squares, key=squares.__getitem__)
            report = packed[path][1]
            finer = _FINER.get(report.format) if report.error else None
            if finer and growth(parameters[path], finer) >= 0:  # Floats are exact, and then no larger.
                finer = None
            packed[path] = pack(parameters[path], floats[path], finer, "backed off to meet the tolerance")
            if finer:
                squares[path] = sensitivity(path)
            else:
                del squares[path]
            refined += 1
        at_least *= 2
    return packed
