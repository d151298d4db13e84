"""What the derivative of one operation needs from the forward pass. JAX is asked, so custom rules count too."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jaxaccel.memory import work
from jaxaccel.memory.program import Operation, is_ref
from jaxaccel.memory.shards import total_bytes
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_UNREPEATABLE = frozenset({"pure_callback", "rng_bit_generator", "rng_uniform"})
"""Primitives that declare no effect, though a second call need not return the same result."""


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The residuals of one operation, and whether it may run again. Bytes are those of all devices together.

    Attributes:
      flops: the work of the operation itself.
      inputs: the indices of the inputs that are residuals.
      outputs: the indices of the outputs that are residuals.
      extra_bytes: the size of the other residuals, such as the cosine for a sine.
      extra_reads: the indices of the inputs that those other residuals are computed from.
      extra_flops: the work of computing them.
      scratch_bytes: the memory that a call or a loop needs while it runs, in either pass.
      has_effects: whether either pass has a side effect.
      is_repeatable: whether a second run is sure to return the same result.
    """

    flops: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    extra_bytes: int = 0
    extra_reads: tuple[int, ...] = ()
    extra_flops: int = 0
    scratch_bytes: int = 0
    has_effects: bool = False
    is_repeatable: bool = True


class Derivatives:
    """A cache that traces the derivative once for each kind of operation, so that repeated layers cost little."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Derivative] = {}

    def of(self, operation: Operation) -> Derivative:
        """Returns the derivative of an operation whose values have been marked as active or not."""
        types = tuple((x.aval, x.is_active, x.constant is None) for x in operation.inputs)
        key = operation.name, types, tuple(operation.eqn.params.items()), tuple(x.is_active for x in operation.outputs)
        try:
            hash(key)
        except TypeError:
            return _derivative(operation)
        if key not in self._cache:
            self._cache[key] = _derivative(operation)
        return self._cache[key]


def may_repeat(eqn: Equation) -> bool:
    """Returns whether running an equation twice is as good as running it once."""
    return all(_is_repeatable(x) and not _has_effects(x) for x in (eqn, *jaxprs.within(eqn)))


def _derivative(operation: Operation) -> Derivative:
    eqn = operation.eqn
    primal = _with_effects_of(Derivative(work.flops([eqn])), [eqn, *jaxprs.within(eqn)])
    primal = dataclasses.replace(primal, scratch_bytes=_scratch_bytes(eqn))
    if not operation.is_active or any(map(is_ref, (*operation.inputs, *operation.outputs))):
        return primal
    try:
        forward, backward = _trace_passes(operation)
    except Exception:  # A collective cannot be traced outside its `shard_map`. Real faults show in the whole gradient.
        return dataclasses.replace(primal, inputs=() if work.is_collective(eqn) else tuple(range(len(eqn.invars))))

    inputs = {id(x): number for number, x in enumerate(jaxprs.opened(forward).invars)}
    results = jaxprs.outputs(forward)
    outputs = {id(x): number for number, x in enumerate(results[: len(eqn.outvars)])}
    residuals = {id(x): x for x in results[len(eqn.outvars) :]}
    extras = {key: x for key, x in residuals.items() if key not in inputs and key not in outputs}
    extra_eqns, reads = _dependencies(forward, extras.values())
    inside = [*jaxprs.equations(forward), *jaxprs.equations(backward)]
    return dataclasses.replace(
        _with_effects_of(primal, inside),
        inputs=tuple(inputs[key] for key in residuals if key in inputs),
        outputs=tuple(outputs[key] for key in residuals if key in outputs and key not in inputs),
        extra_bytes=sum(total_bytes(x.aval) for x in extras.values()) if reads else 0,
        extra_reads=reads,
        extra_flops=work.flops(extra_eqns),
        scratch_bytes=max([primal.scratch_bytes, *map(_scratch_bytes, jaxprs.opened(backward).eqns)]),
    )


def _trace_passes(operation: Operation) -> tuple[Any, Any]:
    """Returns the jaxpr that computes an operation's outputs and then its residuals, and the jaxpr of its pullback."""
    active = [number for number, x in enumerate(operation.inputs) if x.is_active]
    has_cotangent = [x.is_active for x in operation.outputs]
    pullbacks = []

    def forward(*inputs: Any) -> tuple[list[Any], Any]:
        def call(*active_inputs: Any) -> tuple[list[Any], list[Any]]:
            replaced = dict(zip(active, active_inputs, strict=True))
            outputs = jaxprs.bind(operation.eqn, [replaced.get(number, x) for number, x in enumerate(inputs)])
            return list(itertools.compress(outputs, has_cotangent)), outputs

        active_outputs, pullback, outputs = jax.vjp(call, *(inputs[number] for number in active), has_aux=True)
        pullbacks.append(jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents))(pullback, active_outputs))
        return outputs, pullback

    with operation.eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(forward)(*(x.aval for x in operation.eqn.invars))
    return jaxpr, pullbacks[0]


def _dependencies(jaxpr: Any, wanted: Iterable[Any]) -> tuple[Sequence[Equation], tuple[int, ...]]:
    """Returns the equations that some of a jaxpr's outputs need, and the indices of the inputs that those read."""
    ids = set(map(id, wanted))
    is_wanted = [id(x) in ids for x in jaxprs.outputs(jaxpr)]
    pruned, is_read = partial_eval.dce_jaxpr(jaxprs.opened(jaxpr), is_wanted)
    return pruned.eqns, tuple(number for number, read in enumerate(is_read) if read)


def _scratch_bytes(eqn: Equation) -> int:
    """Returns the most bytes that are live at once in the bodies of an equation, if nothing is fused."""
    most = 0
    for body in jaxprs_in_params(eqn.params):
        last_use = {id(x): number for number, inner in enumerate(body.eqns) for x in inner.invars}
        last_use |= dict.fromkeys(map(id, body.outvars), len(body.eqns))
        live = 0
        freed: collections.Counter[int] = collections.Counter()
        for number, inner in enumerate(body.eqns):
            for x in inner.outvars:
                live += total_bytes(x.aval)
                freed[last_use.get(id(x), number)] += total_bytes(x.aval)
            most = max(most, live + _scratch_bytes(inner))
            live -= freed[number]
    return most


def _with_effects_of(derivative: Derivative, eqns: Sequence[Equation]) -> Derivative:
    """Returns a derivative whose `has_effects` and `is_repeatable` also account for these equations."""
    return dataclasses.replace(
        derivative,
        has_effects=derivative.has_effects or any(map(_has_effects, eqns)),
        is_repeatable=derivative.is_repeatable and all(map(_is_repeatable, eqns)),
    )


def _has_effects(eqn: Equation) -> bool:
    """Returns whether an equation has a side effect. JAX lists the use of a named axis as one, which does not count."""
    return jaxprs.hides_effects(eqn) or any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _is_repeatable(eqn: Equation) -> bool:
    """Returns whether a second run of an equation is sure to return the same result.

    Threefry is arithmetic on its key. The bits of an `rbg` key come from XLA, which may vary them with the layout.
    """
    name = eqn.primitive.name
    draws_with_rbg = name.startswith("random_") and any("rbg" in str(x.aval) for x in eqn.invars)
    return name not in _UNREPEATABLE and not (draws_with_rbg and name not in ("random_unwrap", "random_clone"))
