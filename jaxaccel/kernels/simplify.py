"""A cheaper form of the steps that follow a product."""

from jaxaccel.kernels.programs import Program, Step


def simplified(program: Program) -> Program:
    """Returns the program with each `f * x * erfc(c * x)`, which is JAX's exact GELU, as `f * x * (1 + erf(-c * x))`.

    That takes a third of the time. It differs by under `3e-7 * f * x`, which rounding the product's input far exceeds.
    In the tail that is the whole value, so the exact form stays where a step such as a logarithm would magnify it.
    """
    steps: list[Step] = []
    new_numbers: list[int] = []

    def add(op: str, *args: int, constant: float = 0.0) -> int:
        steps.append(Step(op, args, constant))
        return len(steps) - 1

    for number, step in enumerate(program):
        gelu = _match_gelu(program, step)
        if gelu and _keeps_errors_small(program, number):
            source, factor, slope = gelu
            x = new_numbers[source]
            erf = add("erf", add("mul", x, add("constant", constant=-slope)))
            gated = add("mul", add("add", erf, add("constant", constant=1.0)), x)
            new_numbers.append(add("mul", gated, add("constant", constant=factor)))
        else:
            args = step.args if step.op == "operand" else (new_numbers[arg] for arg in step.args)
            new_numbers.append(add(step.op, *args, constant=step.constant))
    return tuple(steps)


def _match_gelu(program: Program, step: Step) -> tuple[int, float, float] | None:
    """Returns x, f and c if a step is `f * x * erfc(c * x)`."""
    for first, second in (step.args, step.args[::-1]) if step.op == "mul" else ():
        if program[second].op == "erfc":
            x, factor = _multiple(program, first)
            argument, slope = _multiple(program, program[second].args[0])
            if x == argument:
                return x, factor, slope
    return None


def _keeps_errors_small(program: Program, first: int) -> bool:
    """Returns whether the steps that depend on `first` only add to it, or multiply it by constants and operands."""
    affected = {first}
    for number, step in enumerate(program):
        if step.op == "operand" or affected.isdisjoint(step.args):
            continue
        is_scaling = step.op == "mul" and any(program[arg].op in ("constant", "operand") for arg in step.args)
        if not (is_scaling or step.op in ("add", "sub", "neg", "to_bfloat16")):
            return False
        affected.add(number)
    return True


def _multiple(program: Program, number: int) -> tuple[int, float]:
    """Returns the earliest step that a step is a constant multiple of, and that constant."""
    step = program[number]
    if step.op == "neg":
        source, factor = _multiple(program, step.args[0])
        return source, -factor
    for first, second in (step.args, step.args[::-1]) if step.op == "mul" else ():
        if program[second].op == "constant":
            source, factor = _multiple(program, first)
            return source, factor * program[second].constant
    return number, 1.0
