"""`trace_tape`: from a function to its `Tape`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxaccel.kernels.checks import check_count
from jaxaccel.tape import blame, memory, passes
from jaxaccel.tape.entries import Entry, Residual
from jaxaccel.tape.labels import Labels
from jaxaccel.tape.ledger import Ledger
from jaxaccel.tape.passes import Passes, Results
from jaxaccel.tape.plan import MeshPlan, Program
from jaxaccel.tape.record import EveryBranchRecorder, Recorder, Slot
from jaxaccel.tape.scopes import layer_of
from jaxaccel.tape.tape import Tape
from jaxaccel.tracing import calls, jaxprs, meshes


def trace_tape(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool | None = None,
    wrt: Any = nnx.Param,
    backward: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    max_entries: int | None = None,
) -> Tape:
    """Counts the FLOPs and bytes of `jax.vjp` of `fn(*args, **kwargs)`. It runs nothing, so shapes will do for arrays.

    Args:
      fn: any function of arrays, pytrees and NNX modules.
      *args: examples of its arguments. Their shardings may be on an `AbstractMesh`.
      argnums: the arguments to differentiate. Their paths, and those of the first argument, name the layers.
      has_aux: True if `fn` returns `(loss, aux)`, of which only the loss is differentiated, as for `jax.grad`. False
        differentiates every float of the result. So does the default, but it refuses a loss with metrics beside it.
      wrt: an NNX filter for the parameters to differentiate, as for `nnx.grad`. It sees a plain array as an
        `nnx.Param`. It applies to the first of `argnums`, and to any other that holds NNX variables.
      backward: False tapes `fn` as it stands, such as a whole training step, and reads the phases from JAX's names.
        True adds a backward pass. So does the default, but it refuses a function that holds one already, unless that
        is a part of its scalar loss.
      kwargs: examples of its keyword arguments.
      static_argnums: as for `trace_graph`.
      static_argnames: as for `trace_graph`.
      donate_argnums: for `peak_bytes`. With `backward=False`, those of a jitted `fn` count too.
      max_entries: how many entries to keep, from the first. The totals are of all.

    Returns:
      The tape, which prints as a table by layer.

    >>> import jax.numpy as jnp
    >>> tape = trace_tape(lambda w, x: jnp.tanh(x @ w).sum(), jnp.ones((100, 100)), jnp.ones((3, 100)))
    >>> tape.flops(phase="forward", kind="matmul"), tape.flops(kind="matmul")
    (60000, 120000)
    """
    if not args:
        raise TypeError("trace_tape needs example arguments for the function")
    if max_entries is not None:
        check_count("max_entries", max_entries, least=0)
    statics = calls.Statics.of(fn, static_argnums, static_argnames)
    numbers = argument_numbers("argnums", argnums, len(args))
    donated = argument_numbers("donate_argnums", donate_argnums, len(args))

    def trace(context: meshes.MeshContext) -> Tape:
        both = Passes(fn, args, kwargs or {}, statics, numbers, donated, wrt, bool(has_aux), context)
        if (backward is None or backward) and not both.differentiated:
            raise ValueError(
                f"argnums={argnums} holds no floats to differentiate; choose others, or give backward=False"
            )
        return _tape(both, has_aux, backward, max_entries)

    return meshes.with_mesh_in_reach(trace, (args, kwargs))


def record_labelled(both: Passes) -> tuple[list[Entry], Labels]:
    """Returns the entries of the function as it stands, with all its branches, and labels that lead to them."""
    recorder = EveryBranchRecorder()
    jaxpr = jax.make_jaxpr(both.plain)(both.shapes)
    if any("_prim" in eqn.params and jaxprs.control_flow(eqn) for eqn in jaxprs.equations(jaxpr)):
        # No label can be put into the body of a high-level primitive, such as those of `jax_remat3`.
        traced: Any = jax.jit(both.plain).trace(both.shapes)
        jaxpr = traced.lojax.jaxpr
    recorded = _record_plain(both, jaxpr, recorder, *_inputs(both, recorder))
    return recorder.entries({}), Labels([recorded.jaxpr], recorder.paths)


def _inputs(both: Passes, recorder: Recorder) -> tuple[list[Slot], list[int]]:
    """Returns a slot for each input of the jaxpr, and the number of the array that it is a leaf of."""
    owners = [number for number, x in enumerate(both.shapes) for _ in jax.tree.leaves(x)]
    inputs = [
        recorder.slot(x, None if x.sharding else (i,), layer=layer_of(both.paths.get(owner, "")), is_argument=True)
        for i, (owner, x) in enumerate(zip(owners, jax.tree.leaves(both.shapes), strict=True))
    ]
    return inputs, owners


def _tape(both: Passes, has_aux: bool | None, backward: bool | None, max_entries: int | None) -> Tape:
    has_backward = backward is None or backward
    recorder = Recorder()
    shapes = jax.tree.leaves(both.shapes)
    inputs, owners = _inputs(both, recorder)
    if has_backward:
        recorded = _record_both(both, recorder, inputs, owners, has_aux is None, backward is None)
    else:
        recorded = _record_plain(both, jax.make_jaxpr(both.plain)(both.shapes), recorder, inputs, owners)
    layers = (layer_of(both.paths.get(number, "")) for number in both.differentiated) if has_backward else ()
    entries = recorder.entries({x.origin: layer for x, layer in zip(recorded.gradients, layers, strict=True)})
    storages, unknown_shards = memory.completed(recorded.jaxpr, shapes, list(map(recorder.storage_of, recorded.kept)))
    residuals = [_residual(slot, storage, entries) for slot, storage in zip(recorded.kept, storages, strict=True)]
    stored = [(x, recorder.storage_of(x)) for x, n in zip(inputs, owners, strict=True) if n in both.parameters]
    parameters = [(x.layer or "", storage.shard_of(x.value)) for x, storage in stored if not storage.on_host]
    trained = [both.shapes[number] for number in both.differentiated] if has_backward else []
    program = Program(recorded.jaxpr, recorded.transposed, shapes, trained, len(residuals), recorder.paths, entries)
    return Tape(
        entries=tuple(entries[:max_entries]),
        residuals=tuple(residuals),
        inputs=tuple(x.value for x in inputs + recorded.cotangents),
        outputs=tuple(x.value for x in recorded.outputs),
        gradients=tuple(x.value for x in recorded.gradients),
        _ledger=Ledger(entries, residuals, unknown_shards),
        _passes=both,
        _has_backward=has_backward,
        _plan=MeshPlan(program, parameters),
    )


class _Recorded(NamedTuple):
    """The ends of a tape. `jaxpr` is the one that makes the `kept` values, and `transposed` the one that reads them."""

    jaxpr: Any
    outputs: list[Slot]
    kept: list[Slot]
    cotangents: list[Slot]
    gradients: list[Slot]
    transposed: Any = None


def _record_plain(both: Passes, jaxpr: Any, recorder: Recorder, inputs: list[Slot], owners: list[int]) -> _Recorded:
    both.donated |= {owners[number] for number in jaxprs.donated_inputs(jaxpr)}
    recorder.convolutions.learn(jaxpr)
    jaxpr = jaxprs.without_dead_code(jaxpr)
    outputs = recorder.record(jaxpr, inputs, None)
    return _Recorded(jaxpr, outputs, list(recorder.crossing.values()), [], [])


def _record_both(
    both: Passes, recorder: Recorder, inputs: list[Slot], owners: list[int], refuse_metrics: bool, refuse_step: bool
) -> _Recorded:
    try:
        forward, (results, pullback) = jax.make_jaxpr(both.forward, return_shape=True)(both.shapes)
        transposed = jax.make_jaxpr(passes.backward)(pullback, results.floats)
    except Exception as error:
        differentiated = set(both.differentiated)
        found = blame.culprit(jax.make_jaxpr(both.plain)(both.shapes), [n in differentiated for n in owners])
        if found is None:
            raise
        raise TypeError(
            f"{found[0]}{f' at {found[1]}' if found[1] else ''} cannot be differentiated in reverse mode; give "
            "backward=False to tape the function as it stands, or, if it is in a metric, put jax.lax.stop_gradient on "
            f"its inputs. JAX says: {error}"
        ) from error
    recorder.convolutions.learn(forward)
    forward = jaxprs.without_dead_code(forward)
    slots = recorder.record(forward, inputs, "forward")
    count = len(jax.tree.leaves(results))
    outputs = slots[:count]
    kept = slots[count:]
    if refuse_step:
        _check_is_no_training_step(results, outputs)
    if refuse_metrics:
        _check_has_no_metrics(results, transposed)
    cotangents = [recorder.slot(x) for x in results.floats]
    transposed = jaxprs.without_dead_code(transposed)
    gradients = recorder.record(transposed, kept + cotangents, "backward")
    return _Recorded(forward, outputs, kept, cotangents, gradients, transposed)


def _check_is_no_training_step(results: Results, outputs: Sequence[Slot]) -> None:
    """Raises if the function holds a backward pass, unless a scalar loss needs it, as with a gradient penalty."""
    floats, _, changes = jaxprs.cut(outputs, len(results.floats), len(results.others))
    is_loss = len(floats) == 1 and not floats[0].value.shape and floats[0].follows_pullback
    if any(x.follows_pullback for x in (changes if is_loss else outputs)):
        raise ValueError(
            "the function holds a backward pass already, which would be counted again; give backward=False to tape "
            "a training step as it stands, or backward=True to differentiate through its gradients"
        )


def _check_has_no_metrics(results: Results, transposed: Any) -> None:
    """Raises if the result is a scalar loss with other floats, whose cotangents would reach the gradients."""
    losses = {id(x) for x in _leading_leaves(results.unflatten(results.floats, results.others))}
    needed = jaxprs.needed_inputs(transposed, [True] * len(jaxprs.outputs(transposed)))
    differentiated = list(itertools.compress(results.floats, needed[len(needed) - len(results.floats) :]))
    if len(differentiated) > 1 and any(id(x) in losses and x.size == 1 for x in differentiated):
        raise ValueError(
            "the function returns a scalar loss and other floats; give has_aux=True, with a result of (loss, aux), to "
            "differentiate only the loss, or has_aux=False to differentiate all of them"
        )


def _leading_leaves(result: Any) -> list[Any]:
    """Returns the leaves that stand where a loss does: first in a sequence, or anywhere in a dict or a dataclass."""
    if isinstance(result, tuple | list) and result:
        return _leading_leaves(result[0])
    return jax.tree.leaves(result)


def _residual(slot: Slot, storage: memory.Storage, entries: Sequence[Entry]) -> Residual:
    maker = None if slot.maker is None else entries[slot.maker]
    return Residual(
        value=storage.shard_of(slot.value),
        scope=maker.scope if maker else slot.layer or "",
        source=maker.source if maker else None,
        is_argument=slot.is_argument,
        is_offloaded=storage.on_host,
    )


def argument_numbers(name: str, given: int | Sequence[int], count: int) -> list[int]:
    """Returns the numbers that the option `name` gives, from 0, among `count` arguments."""
    if isinstance(given, nnx.DiffState):
        raise TypeError(f"{name} takes numbers; give the filter of an nnx.DiffState as wrt=")
    numbers = [given] if isinstance(given, int) else list(given)
    found = [number % count for number in numbers if isinstance(number, int) and -count <= number < count]
    if len(set(found)) != len(numbers):
        raise ValueError(f"{name}={given} must name distinct arguments, of which there are {count}")
    return found
