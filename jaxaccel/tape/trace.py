"""`trace_tape`: from a function to its `Tape`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxaccel.kernels.checks import check_count
from jaxaccel.tape import blame, xla_shards
from jaxaccel.tape.aggregates import Aggregates, describe
from jaxaccel.tape.checks import normalize_argnums
from jaxaccel.tape.entries import Entry, Residual
from jaxaccel.tape.labels import Labels
from jaxaccel.tape.passes import Passes, Results, apply_pullback
from jaxaccel.tape.plan import MeshPlan, TapedProgram
from jaxaccel.tape.record import EveryBranchRecorder, RecordedValue, Recorder
from jaxaccel.tape.scopes import layer_of
from jaxaccel.tape.storage import Storage
from jaxaccel.tape.tape import Tape
from jaxaccel.tracing import calls, jaxprs, meshes


def trace_tape(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    backward: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    max_entries: int | None = None,
) -> Tape:
    """Counts the FLOPs, bytes and residuals of `fn(*args, **kwargs)` and of its backward pass.

    The function is only traced, so any array may be a `jax.ShapeDtypeStruct`.

    Args:
      fn: any function of arrays, pytrees and NNX modules.
      *args: examples of its arguments. Their shardings may be on a `jax.sharding.AbstractMesh`.
      argnums: the positions of the arguments to differentiate. The paths of their parameters name the layers, as do
        those in the first argument.
      has_aux: True if `fn` returns `(loss, aux)`, of which only the loss is differentiated, as for `jax.grad`. False
        differentiates every float of the result. So does the default, but it refuses a loss with metrics beside it.
      wrt: an NNX filter for the parameters to differentiate, as for `nnx.grad`. It sees a plain array as an
        `nnx.Param`. It applies to the first of `argnums`, and to any other that holds NNX variables.
      backward: False tapes `fn` as it stands, such as a whole training step, and reads the phases from JAX's names.
        True adds a backward pass. So does the default, but it refuses a function that holds one already, unless that
        is a part of its scalar loss.
      kwargs: examples of its keyword arguments.
      static_argnums: the positions of the arguments that are not traced, as for `trace_graph`.
      static_argnames: the names of the arguments that are not traced, as for `trace_graph`.
      donate_argnums: the positions of the arguments whose buffers XLA may reuse, which lowers `Tape.peak_bytes`. With
        `backward=False`, the donations of a jitted `fn` count too.
      max_entries: how many entries to keep, from the first. Totals and tables still count all of them.

    Returns:
      The tape, which prints as a table by layer.

    Raises:
      TypeError: if there are no example arguments, if an operation cannot be differentiated in reverse mode, or if
        `has_aux` is True and the result is not a pair.
      ValueError: if `argnums` is out of range or holds no floats, if `static_argnames` holds an unknown name, or if the
        default of `has_aux` or `backward` refuses the function.

    Examples:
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
    numbers = normalize_argnums("argnums", argnums, len(args))
    donated = normalize_argnums("donate_argnums", donate_argnums, len(args))

    def trace(context: meshes.MeshContext) -> Tape:
        passes = Passes(fn, args, kwargs or {}, statics, numbers, donated, wrt, bool(has_aux), context)
        if (backward is None or backward) and not passes.differentiated:
            raise ValueError(
                f"argnums={argnums} holds no floats to differentiate; choose others, or give backward=False"
            )
        return _make_tape(passes, has_aux, backward, max_entries)

    return meshes.trace_with_mesh(trace, (args, kwargs))


def record_labelled(passes: Passes) -> tuple[list[Entry], Labels]:
    """Returns the entries of the function as it stands, with all its branches, and labels that lead to them."""
    recorder = EveryBranchRecorder()
    jaxpr = jax.make_jaxpr(passes.plain)(passes.shapes)
    if any("_prim" in eqn.params and jaxprs.control_flow(eqn) for eqn in jaxprs.equations(jaxpr)):
        # No label can be put into the body of a high-level primitive, such as those of `jax_remat3`.
        traced: Any = jax.jit(passes.plain).trace(passes.shapes)
        jaxpr = traced.lojax.jaxpr
    recorded = _record_plain(passes, jaxpr, recorder, *_record_inputs(passes, recorder))
    return recorder.entries({}), Labels([recorded.jaxpr], recorder.paths)


def _record_inputs(passes: Passes, recorder: Recorder) -> tuple[list[RecordedValue], list[int]]:
    """Returns a value for each input of the jaxpr, and the index in `passes.shapes` of the array that owns each.

    A packed weight is one array there, and several inputs of the jaxpr.
    """
    owners = [number for number, x in enumerate(passes.shapes) for _ in jax.tree.leaves(x)]
    inputs = []
    for number, (owner, x) in enumerate(zip(owners, jax.tree.leaves(passes.shapes), strict=True)):
        address = None if x.sharding else (number,)
        layer = layer_of(passes.paths.get(owner, ""))
        inputs.append(recorder.new_value(x, address, layer=layer, is_argument=True))
    return inputs, owners


def _make_tape(passes: Passes, has_aux: bool | None, backward: bool | None, max_entries: int | None) -> Tape:
    has_backward = backward is None or backward
    recorder = Recorder()
    shapes = jax.tree.leaves(passes.shapes)
    inputs, owners = _record_inputs(passes, recorder)
    if has_backward:
        recorded = _record_both(
            passes, recorder, inputs, owners, refuse_metrics=has_aux is None, refuse_step=backward is None
        )
    else:
        recorded = _record_plain(passes, jax.make_jaxpr(passes.plain)(passes.shapes), recorder, inputs, owners)

    trained = passes.differentiated if has_backward else []
    layers = (layer_of(passes.paths.get(number, "")) for number in trained)
    entries = recorder.entries({x.origin: layer for x, layer in zip(recorded.gradients, layers, strict=True)})

    storages = [recorder.storage_of(x) for x in recorded.kept]
    storages, unknown_shards = xla_shards.add_xla_splits(recorded.jaxpr, shapes, storages)
    residuals = [_residual(x, storage, entries) for x, storage in zip(recorded.kept, storages, strict=True)]

    parameters = []
    for x, owner in zip(inputs, owners, strict=True):
        storage = recorder.storage_of(x)
        if owner in passes.parameters and not storage.on_host:
            parameters.append((x.layer or "", storage.shard_of(x.value)))
    program = TapedProgram(
        forward=recorded.jaxpr,
        backward=recorded.transposed,
        arguments=shapes,
        trained=[passes.shapes[number] for number in trained],
        residual_count=len(residuals),
        paths=recorder.paths,
        entries=entries,
    )
    return Tape(
        entries=tuple(entries[:max_entries]),
        residuals=tuple(residuals),
        inputs=tuple(x.value for x in inputs + recorded.cotangents),
        outputs=tuple(x.value for x in recorded.outputs),
        gradients=tuple(x.value for x in recorded.gradients),
        _aggregates=Aggregates(entries, residuals, unknown_shards),
        _passes=passes,
        _has_backward=has_backward,
        _plan=MeshPlan(program, parameters),
    )


class _Recorded(NamedTuple):
    """The values that enter and leave the recorded passes.

    Attributes:
      jaxpr: the forward pass, or the function as it stands.
      outputs: the arrays that the function returns.
      kept: the residuals, which `jaxpr` produces.
      cotangents: the other inputs of the backward pass.
      gradients: its results.
      transposed: the jaxpr of the backward pass, or None for a function that is taped as it stands.
    """

    jaxpr: Any
    outputs: list[RecordedValue]
    kept: list[RecordedValue]
    cotangents: list[RecordedValue]
    gradients: list[RecordedValue]
    transposed: Any = None


def _record_plain(
    passes: Passes, jaxpr: Any, recorder: Recorder, inputs: list[RecordedValue], owners: list[int]
) -> _Recorded:
    """Records a function as it stands. Its residuals are what its own backward pass reads from earlier phases."""
    passes.donated |= {owners[number] for number in jaxprs.donated_inputs(jaxpr)}
    recorder.convolutions.register(jaxpr)
    jaxpr = jaxprs.without_dead_code(jaxpr)
    outputs = recorder.record(jaxpr, inputs, None)
    return _Recorded(jaxpr, outputs, list(recorder.read_by_backward.values()), [], [])


def _record_both(
    passes: Passes,
    recorder: Recorder,
    inputs: list[RecordedValue],
    owners: list[int],
    refuse_metrics: bool,
    refuse_step: bool,
) -> _Recorded:
    """Records the forward pass, and then the backward pass."""
    try:
        forward, (results, pullback) = jax.make_jaxpr(passes.forward, return_shape=True)(passes.shapes)
        transposed = jax.make_jaxpr(apply_pullback)(pullback, results.floats)
    except Exception as error:
        differentiated = set(passes.differentiated)
        found = blame.find_undifferentiable(
            jax.make_jaxpr(passes.plain)(passes.shapes), [n in differentiated for n in owners]
        )
        if found is None:
            raise
        raise TypeError(
            f"{describe(*found)} cannot be differentiated in reverse mode; give "
            "backward=False to tape the function as it stands, or, if it is in a metric, put jax.lax.stop_gradient on "
            f"its inputs. JAX says: {error}"
        ) from error
    recorder.convolutions.register(forward)
    forward = jaxprs.without_dead_code(forward)
    values = recorder.record(forward, inputs, "forward")
    count = len(jax.tree.leaves(results))
    outputs = values[:count]
    kept = values[count:]
    if refuse_step:
        _check_is_no_training_step(results, outputs)
    if refuse_metrics:
        _check_has_no_metrics(results, transposed)
    cotangents = [recorder.new_value(x) for x in results.floats]
    transposed = jaxprs.without_dead_code(transposed)
    gradients = recorder.record(transposed, kept + cotangents, "backward")
    return _Recorded(forward, outputs, kept, cotangents, gradients, transposed)


def _check_is_no_training_step(results: Results, outputs: Sequence[RecordedValue]) -> None:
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


def _residual(kept: RecordedValue, storage: Storage, entries: Sequence[Entry]) -> Residual:
    producer = None if kept.producer is None else entries[kept.producer]
    return Residual(
        value=storage.shard_of(kept.value),
        scope=producer.scope if producer else kept.layer or "",
        source=producer.source if producer else None,
        is_argument=kept.is_argument,
        is_offloaded=storage.on_host,
    )
