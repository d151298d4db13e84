"""Short programs that the native CPU kernel runs before and after a packed product."""

import dataclasses

MAX_STEPS = 96
"""The limit on the steps of one program."""
MAX_OPERANDS = 64
"""The limit on the operands of one call."""
MAX_WEIGHTS = 16
"""The limit on the weights of one call."""
MAX_INPUTS = 65536
"""The limit on the width of an input row."""

_UNARY = "neg abs sign square sqrt rsqrt exp expm1 log log1p tanh logistic erf erfc not to_bfloat16"
_BINARY = "add sub mul div max min lt le gt ge eq ne and or"
ARITIES = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(_BINARY.split(), 2) | {"select_n": 3}
"""How many arguments each elementwise step takes."""

ELEMENTWISE: frozenset[str] = frozenset(ARITIES)
"""JAX's primitives of these names, on float32. Booleans are 0.0 and 1.0, and `select_n` has two cases. `to_bfloat16`
rounds to that precision."""
REDUCTIONS: frozenset[str] = frozenset({"reduce_sum", "reduce_max"})
"""The reductions along the row, to which the argument is broadcast first. They run before the product only."""
SOURCES: frozenset[str] = frozenset({"operand", "constant", "product"})
"""The steps that read no other step."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One value of a program.

    Attributes:
      op: one of `ELEMENTWISE`, `REDUCTIONS` or `SOURCES`.
      args: the numbers of earlier steps. For `"operand"` they are `(n,)`, which reads operand n of the call, or
        `(n, column)`, which reads a wider operand from that column on, such as one half of it.
      constant: the value of a `"constant"`.
    """

    op: str
    args: tuple[int, ...] = ()
    constant: float = 0.0


Program = tuple[Step, ...]
"""A sequence of steps, the last of which is the result."""


def check_program(program: Program, *, after_product: bool) -> None:
    """Raises `ValueError` unless each step is known, may stand on this side of the product, and has its arguments."""
    if not 1 <= len(program) <= MAX_STEPS:
        raise ValueError(f"a program must have from 1 to {MAX_STEPS} steps, not {len(program)}")
    arities = ARITIES | {"constant": 0} | ({"product": 0} if after_product else dict.fromkeys(REDUCTIONS, 1))
    for number, step in enumerate(program):
        if step.op == "operand":
            if len(step.args) not in (1, 2) or min(step.args) < 0:
                raise ValueError(f"step {number} must name an operand, and perhaps a column of it, not {step.args}")
        elif step.op not in arities:
            side = "after" if after_product else "before"
            raise ValueError(f"step {number} is {step.op!r}, which cannot run {side} a product")
        elif len(step.args) != arities[step.op] or not all(0 <= arg < number for arg in step.args):
            raise ValueError(f"step {number}, {step.op}, takes {arities[step.op]} earlier steps, not {step.args}")
