"""The rewrites of a lowered program that XLA makes before it runs Shardy, as far as they change the shardings.

The program is only partitioned, and never run. So an operation may be replaced by any that is sharded as it is.
"""

import math
from typing import Any

from jax.extend.mlir import ir


def normalize(module: Any) -> list[str]:
    """Rewrites a module in place, under its context. Returns the names of the operations that Shardy cannot follow."""
    candidates = []

    def collect(op: Any) -> Any:
        if op.name.startswith("chlo.") or op.name in ("stablehlo.broadcast_in_dim", "stablehlo.composite"):
            candidates.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    opaque = []
    for op in candidates:
        operands = list(op.operands)
        if op.name == "stablehlo.broadcast_in_dim":
            # Shardy follows reshapes before broadcasts. That decides how a `scan` stacks its residuals.
            if _only_adds_axes(op):
                _replace(op, "stablehlo.reshape", operands)
        elif op.name == "chlo.top_k":
            _replace(op, "stablehlo.custom_call", operands, call_target_name=ir.StringAttr.get("mhlo.topk"))
        elif _is_elementwise(op):
            _replace(op, "stablehlo.multiply", [operands[0], operands[-1]])
        else:
            opaque.append(op.name)
    return opaque


def _only_adds_axes(broadcast: Any) -> bool:
    order = list(ir.DenseI64ArrayAttr(broadcast.attributes["broadcast_dimensions"]))
    sizes = {math.prod(value.type.shape) for value in (*broadcast.operands, *broadcast.results)}
    return len(sizes) == 1 and order == sorted(order)


def _is_elementwise(op: Any) -> bool:
    """Returns whether it is like `chlo.square` or `chlo.erf`. Types alone cannot rule out a product or a scan."""
    is_plain = op.name.startswith("chlo.") and "dot" not in op.name and not len(op.regions)
    return is_plain and len(op.results) == 1 and all(x.type == op.results[0].type for x in op.operands)


def _replace(op: Any, name: str, operands: list[Any], **attributes: Any) -> None:
    types = [result.type for result in op.results]
    new = ir.Operation.create(name, types, operands, attributes, loc=op.location, ip=ir.InsertionPoint(op))
    for old_result, new_result in zip(op.results, new.results, strict=True):
        old_result.replace_all_uses_with(new_result)
    op.erase()
