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
from jaxaccel.memory.shards import whole_bytes
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_UNREPEATABLE = frozenset({"pure_callback", "rng_bit_generator", "rng_uniform"})
"""They declare no effect, but a second call need not give the same result."""


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The residuals of one operation, and whether it may run again. Bytes are those of all devices together.

    Attributes:
      flops: the work of the operation itself.
      inputs: the numbers of the inputs that are residuals.
      outputs: those of the outputs that are.
      extra_bytes: the size of the other residuals, such as the cosine for a sine.
      extra_reads: the inputs that those are made from.
      extra_flops: the work of making them.
      scratch_bytes: what a call or a loop needs while it runs, in either pass.
      has_effects: whether either pass has a side effect.
      is_repeatable: whether a second run is sure to give the same result.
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
    """Traces the derivative once for each kind of operation, so repeated layers cost little."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Derivative] = {}

    def of(self, operation: Operation) -> Derivative:
        types = tuple((x.aval, x.is_active, x.constant is None) for x in operation.inputs)
        key = operation.name, types, tuple(operation.eqn.params.items()), tuple(x.is_active for x in operation.outputs)
        try:
            hash(key)
        except TypeError:
            return _derivative(operation)
        if key not in self._known:
            self._known[key] = _derivative(operation)
        return self._known[key]


def may_repeat(eqn: Equation) -> bool:
    """Returns whether running an equation twice is as good as running it once."""
    return all(_is_repeatable(x) and not _has_effects(x) for x in (eqn, *jaxprs.within(eqn)))


def _derivative(operation: Operation) -> Derivative:
    eqn = operation.eqn
    own = _with_safety(Derivative(work.flops([eqn])), [eqn, *jaxprs.within(eqn)])
    own = dataclasses.replace(own, scratch_bytes=_scratch_bytes(eqn))
    if not operation.is_active or any(map(is_ref, (*operation.inputs, *operation.outputs))):
        return own
    try:
        forward, backward = _trace_passes(operation)
    except Exception:  # A collective cannot be traced outside its `shard_map`. Real faults show in the whole gradient.
        return dataclasses.replace(own, inputs=() if work.is_collective(eqn) else tuple(range(len(eqn.invars))))

    inputs = {id(x): number for number, x in enumerate(jaxprs.opened(forward).invars)}
    results = jaxprs.outputs(forward)
    outputs = {id(x): number for number, x in enumerate(results[: len(eqn.outvars)])}
    residuals = {id(x): x for x in results[len(eqn.outvars) :]}
    extras = {key: x for key, x in residuals.items() if key not in inputs and key not in outputs}
    making, reads = _making(forward, extras.values())
    inside = [*jaxprs.equations(forward), *jaxprs.equations(backward)]
    return dataclasses.replace(
        _with_safety(own, inside),
        inputs=tuple(inputs[key] for key in residuals if key in inputs),
        outputs=tuple(outputs[key] for key in residuals if key in outputs and key not in inputs),
        extra_bytes=sum(whole_bytes(x.aval) for x in extras.values()) if reads else 0,
        extra_reads=reads,
        extra_flops=work.flops(making),
        scratch_bytes=max([own.scratch_bytes, *map(_scratch_bytes, jaxprs.opened(backward).eqns)]),
    )


def _trace_passes(operation: Operation) -> tuple[Any, Any]:
    """Returns the jaxpr of the outputs and then the residuals, and that of the pullback."""
    active = [number for number, x in enumerate(operation.inputs) if x.is_active]
    is_pulled = [x.is_active for x in operation.outputs]
    pullbacks = []

    def forward(*inputs: Any) -> tuple[list[Any], Any]:
        def call(*given: Any) -> tuple[list[Any], list[Any]]:
            replaced = dict(zip(active, given, strict=True))
            outputs = jaxprs.bind(operation.eqn, [replaced.get(number, x) for number, x in enumerate(inputs)])
            return list(itertools.compress(outputs, is_pulled)), outputs

        pulled, pullback, outputs = jax.vjp(call, *(inputs[number] for number in active), has_aux=True)
        pullbacks.append(jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents))(pullback, pulled))
        return outputs, pullback

    with operation.eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(forward)(*(x.aval for x in operation.eqn.invars))
    return jaxpr, pullbacks[0]


def _making(jaxpr: Any, wanted: Iterable[Any]) -> tuple[Sequence[Equation], tuple[int, ...]]:
    """Returns the equations that some of a jaxpr's outputs need, and the numbers of the inputs that those read."""
    ids = set(map(id, wanted))
    is_wanted = [id(x) in ids for x in jaxprs.outputs(jaxpr)]
    pruned, is_read = partial_eval.dce_jaxpr(jaxprs.opened(jaxpr), is_wanted)
    return pruned.eqns, tuple(number for number, read in enumerate(is_read) if read)


def _scratch_bytes(eqn: Equation) -> int:
    """Returns the most that is alive at once in the bodies of an equation, if nothing is fused."""
    most = 0
    for body in jaxprs_in_params(eqn.params):
        last_use = {id(x): number for number, inner in enumerate(body.eqns) for x in inner.invars}
        last_use |= dict.fromkeys(map(id, body.outvars), len(body.eqns))
        alive = 0
        freed: collections.Counter[int] = collections.Counter()
        for number, inner in enumerate(body.eqns):
            for x in inner.outvars:
                alive += whole_bytes(x.aval)
                freed[last_use.get(id(x), number)] += whole_bytes(x.aval)
            most = max(most, alive + _scratch_bytes(inner))
            alive -= freed[number]
    return most


def _with_safety(derivative: Derivative, eqns: Sequence[Equation]) -> Derivative:
    return dataclasses.replace(
        derivative,
        has_effects=derivative.has_effects or any(map(_has_effects, eqns)),
        is_repeatable=derivative.is_repeatable and all(map(_is_repeatable, eqns)),
    )


def _has_effects(eqn: Equation) -> bool:
    """The use of a named axis is an effect only in JAX's books."""
    return jaxprs.hides_effects(eqn) or any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _is_repeatable(eqn: Equation) -> bool:
    """Threefry is arithmetic on its key. An `rbg` key's bits come from XLA, which may vary them with the layout."""
    name = eqn.primitive.name
    draws_with_rbg = name.startswith("random_") and any("rbg" in str(x.aval) for x in eqn.invars)
    return name not in _UNREPEATABLE and not (draws_with_rbg and name not in ("random_unwrap", "random_clone"))
