"""Running a jaxpr so that it pauses at each tap, with float weights and with packed ones side by side.

`tracing/walker.py` cannot pause, so loops and branches that hold a tap run in Python here. The equations between two
taps are one compiled program, which layers that are alike share.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxaccel.tracing import jaxprs, taps
from jaxaccel.tracing.jaxprs import Equation


class Pair(NamedTuple):
    """A value in the float model and in the packed model. Until they differ, it is the same object twice."""

    exact: Any
    packed: Any

    @classmethod
    def same(cls, value: Any) -> "Pair":
        """Returns a pair for a value that is the same in both models."""
        return cls(value, value)


Position = tuple[int, ...]
"""A point in a run: the numbers of the steps, branches and iterations around it. Later points compare greater."""
Run = Generator[tuple[Equation, list[Pair], Position], Pair, list[Pair]]
"""Yields a tap with its operands and its position, is sent the tap's result, and returns the outputs.

The operands of a product end with its residual, if it has one: an earlier value that its result is added to.
"""


def on_both(fn: Callable[..., Any], *operands: Pair) -> Pair:
    """Returns `fn` of the exact operands and of the packed ones. It runs once if they are the same."""
    exact = fn(*(operand.exact for operand in operands))
    if all(operand.exact is operand.packed for operand in operands):
        return Pair.same(exact)
    return Pair(exact, fn(*(operand.packed for operand in operands)))


def is_tap(eqn: Equation) -> bool:
    """Returns whether an equation is a product or a lookup with a tapped weight."""
    return eqn.primitive in (taps.product, taps.lookup)


@dataclasses.dataclass(frozen=True)
class _Step:
    """Either several equations that run as one compiled program, or one that cannot be compiled.

    Attributes:
      inputs: the variables and literals that it reads.
      outputs: the variables that it defines.
      dead: the variables that nothing reads after it.
      eqn: its first equation.
      program: the compiled program, or None if `eqn` runs on its own.
    """

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    dead: Sequence[Any]
    eqn: Equation
    program: Callable[..., list[Any]] | None


class Replayer:
    """Runs jaxprs and caches their compiled steps. Both models follow the float model's loops and branches."""

    def __init__(self) -> None:
        self._steps: dict[Any, list[_Step]] = {}
        self._programs: dict[Any, Callable[..., list[Any]]] = {}

    def run(self, jaxpr: Any, inputs: Sequence[Pair], position: Position = ()) -> Run:
        """Starts a run of a jaxpr, as a generator that pauses at each tap. `position` is that of the enclosing step."""
        constants = map(Pair.same, getattr(jaxpr, "consts", ()))
        jaxpr = jaxprs.opened(jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atoms: Iterable[Any]) -> list[Pair]:
            return [Pair.same(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        if jaxpr not in self._steps:
            self._steps[jaxpr] = self._split_into_steps(jaxpr)
        for number, step in enumerate(self._steps[jaxpr]):
            results = yield from self._step(step, read(step.inputs), (*position, number))
            values.update(zip(step.outputs, results, strict=True))
            del results  # Many runs wait at once, so each holds only what it still needs.
            for variable in step.dead:
                del values[variable]
        return read(jaxpr.outvars)

    def _step(self, step: _Step, inputs: list[Pair], position: Position) -> Run:
        if step.program:
            return list(map(Pair, *on_both(step.program, *inputs)))
        if is_tap(step.eqn):
            return [(yield step.eqn, inputs, position)]
        match jaxprs.control_flow(step.eqn) if _holds_tap(step.eqn) else None:
            case jaxprs.Call(body=body):
                return (yield from self.run(body, inputs, position))
            case jaxprs.Cond(branches=branches):
                branch = int(inputs[0].exact)
                return (yield from self.run(branches[branch], inputs[1:], (*position, branch)))
            case jaxprs.While() as loop:
                return (yield from self._while_loop(loop, inputs, position))
            case jaxprs.Scan() as loop:
                return (yield from self._scan(loop, jaxprs.params(step.eqn)["reverse"], inputs, position))
        # It has effects, such as making or writing a `Ref`, so it must run once for each model.
        exact = jaxprs.bind(step.eqn, [operand.exact for operand in inputs])
        packed = jaxprs.bind(step.eqn, [operand.packed for operand in inputs])
        return list(map(Pair, exact, packed))

    def _while_loop(self, loop: jaxprs.While, inputs: list[Pair], position: Position) -> Run:
        for_condition, for_body, carry = jaxprs.cut(inputs, loop.condition_constants, loop.body_constants)
        for count in itertools.count():
            (continues,) = yield from self.run(loop.condition, for_condition + carry, (*position, count, 0))
            if not continues.exact:
                break
            carry = yield from self.run(loop.body, for_body + carry, (*position, count, 1))
        return carry

    def _scan(self, loop: jaxprs.Scan, reverse: bool, inputs: list[Pair], position: Position) -> Run:
        constants, carry, stacks = jaxprs.cut(inputs, loop.constants, loop.carried)
        direction = -1 if reverse else 1
        results = []
        for count, index in enumerate(range(loop.length)[::direction]):
            slices = [on_both(_slice, stack, Pair.same(index)) for stack in stacks]
            outputs = yield from self.run(loop.body, constants + carry + slices, (*position, count))
            carry = outputs[: loop.carried]
            results.append(outputs[loop.carried :])
        stacked = [on_both(lambda *each: jnp.stack(each), *each) for each in zip(*results[::direction], strict=True)]
        return carry + stacked

    def _split_into_steps(self, jaxpr: Any) -> list[_Step]:
        """Returns the steps of an open jaxpr."""
        groups: list[list[Equation]] = []
        for can_compile, run in itertools.groupby(jaxpr.eqns, _can_compile):
            eqns = list(run)
            groups += [eqns] if can_compile else [[eqn] for eqn in eqns]
        steps = []
        residuals = _residuals(jaxpr)
        needed = set(_variables(jaxpr.outvars))
        for group in reversed(groups):
            made = dict.fromkeys(variable for eqn in group for variable in eqn.outvars)
            read = dict.fromkeys(x for eqn in group for x in _variables(eqn.invars) if x not in made)
            if _can_compile(group[0]):
                inputs = list(read)
                outputs = [variable for variable in made if variable in needed]
                program = self._compiled(group, inputs, outputs)
            else:
                outputs = group[0].outvars
                inputs = [*group[0].invars, *(residual for x in outputs for residual in residuals.get(x, ()))]
                program = None
            dead = [variable for variable in {*read, *outputs} if variable not in needed]
            steps.append(_Step(inputs, outputs, dead, group[0], program))
            needed.update(read)
        return steps[::-1]

    def _compiled(self, eqns: list[Equation], inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Any]]:
        """Returns these equations as a jitted function, which is shared with any others of the same structure."""

        def run(*arrays: Any) -> list[Any]:
            values = dict(zip(inputs, arrays, strict=True))
            for eqn in eqns:
                operands = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
                with eqn.ctx.manager:
                    values.update(zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True))
            return [values[variable] for variable in outputs]

        try:
            return self._programs.setdefault(_structure(eqns, inputs, outputs), jax.jit(run))
        except TypeError:  # Some primitive has a parameter that cannot be hashed.
            return jax.jit(run)


def _structure(eqns: list[Equation], inputs: list[Any], outputs: list[Any]) -> Any:
    """Returns a key that is equal for equations that compute the same."""
    numbers = {x: number for number, x in enumerate([*inputs, *(x for eqn in eqns for x in eqn.outvars)])}

    def name(atom: Any) -> Any:
        return atom.aval, np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else numbers[atom]

    work = tuple((eqn.primitive, tuple(eqn.params.items()), eqn.ctx, tuple(map(name, eqn.invars))) for eqn in eqns)
    return work, tuple(map(name, outputs))


def _residuals(jaxpr: Any) -> dict[Any, list[Any]]:
    """Returns for a product's result the earlier value that it is added to, if nothing else reads that result."""
    readers = collections.defaultdict(list)
    made_at = {variable: number for number, eqn in enumerate(jaxpr.eqns) for variable in eqn.outvars}
    for eqn in jaxpr.eqns:
        for variable in _variables(eqn.invars):
            readers[variable].append(eqn)
    outputs = set(_variables(jaxpr.outvars))

    def find(value: Any) -> list[Any]:
        product = made_at[value]
        size = value.aval.size
        while value not in outputs and len(readers[value]) == 1:
            (eqn,) = readers[value]
            name = eqn.primitive.name
            if name not in ("add", "convert_element_type", "reshape") or eqn.params.get("dimensions"):
                break
            if eqn.outvars[0].aval.size != size or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
                break
            for other in _variables(eqn.invars):
                if other.aval.size == size and made_at.get(other, -1) < product:
                    return [other]
            value = eqn.outvars[0]
        return []

    return {eqn.outvars[0]: find(eqn.outvars[0]) for eqn in jaxpr.eqns if eqn.primitive is taps.product}


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _holds_tap(eqn: Equation) -> bool:
    return any(map(is_tap, jaxprs.within(eqn)))


def _can_compile(eqn: Equation) -> bool:
    returns_arrays = all(isinstance(variable.aval, jax.core.ShapedArray) for variable in eqn.outvars)
    return returns_arrays and not (is_tap(eqn) or jaxprs.has_effects(eqn) or _holds_tap(eqn))


@jax.jit
def _slice(stack: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False)
