"""`trace_tape`: from a function to its `Tape`."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxaccel.kernels.checks import check_count
from jaxaccel.tape import blame, passes
from jaxaccel.tape.ledger import Ledger
from jaxaccel.tape.passes import Passes
from jaxaccel.tape.record import Recorder, Slot
from jaxaccel.tape.scopes import layer_of
from jaxaccel.tape.tape import Tape
from jaxaccel.tracing import calls, jaxprs


def trace_tape(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    backward: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    max_entries: int | None = None,
) -> Tape:
    """Counts the FLOPs and bytes of `jax.vjp` of `fn(*args, **kwargs)`. It runs nothing, so shapes will do for arrays.

    Args:
      argnums: the arguments to differentiate: their floats, and of an NNX module its `nnx.Param`s. Their paths, and
        those of the first argument, name the layers.
      backward: False tapes `fn` as it stands, such as a whole training step, and reads the phases from JAX's names.
      static_argnums: as for `trace_graph`, and so is `static_argnames`.
      donate_argnums: for `peak_bytes`. With `backward=False`, those of a jitted `fn` count too.
      max_entries: how many entries to keep, from the first. The totals are of all.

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
    numbers, donated = _numbers("argnums", argnums, len(args)), _numbers("donate_argnums", donate_argnums, len(args))
    both = Passes(fn, args, kwargs or {}, statics, numbers, donated)
    if backward and not both.moving:
        raise ValueError(f"argnums={argnums} holds no floats to differentiate; choose others, or give backward=False")

    recorder = Recorder()
    owners = [number for number, x in enumerate(both.shapes) for _ in jax.tree.leaves(x)]
    inputs = [
        recorder.slot(x, layer=layer_of(both.paths.get(n, "")), is_argument=True)
        for n, x in zip(owners, jax.tree.leaves(both.shapes), strict=True)
    ]
    if backward:
        outputs, kept, cotangents, grads = _record_both(both, recorder, inputs, owners)
    else:
        jaxpr = jax.make_jaxpr(both.plain)(both.shapes)
        both.donated |= {owners[number] for number in jaxprs.donated_inputs(jaxpr)}
        outputs = recorder.record(jaxprs.without_dead_code(jaxpr), inputs, None)
        kept, cotangents, grads = list(recorder.crossing.values()), [], []
    entries, residuals = recorder.finish(kept)
    given, results, gradients = (tuple(x.value for x in slots) for slots in (inputs + cotangents, outputs, grads))
    ledger = Ledger(entries, residuals)
    return Tape(tuple(entries[:max_entries]), tuple(residuals), given, results, gradients, ledger, both, backward)


def _record_both(both: Passes, recorder: Recorder, inputs: list[Slot], owners: list[int]) -> tuple[list[Slot], ...]:
    try:
        forward, ((floats, rest), pullback) = jax.make_jaxpr(both.forward, return_shape=True)(both.shapes)
        transposed = jax.make_jaxpr(passes.backward)(pullback, floats)
    except Exception as error:
        moving = set(both.moving)
        found = blame.culprit(jax.make_jaxpr(both.plain)(both.shapes), [n in moving for n in owners])
        if found is None:
            raise
        raise TypeError(
            f"{found[0]}{f' at {found[1]}' if found[1] else ''} cannot be differentiated in reverse mode; "
            f"give backward=False to tape the function as it stands. JAX says: {error}"
        ) from error
    results = recorder.record(jaxprs.without_dead_code(forward), inputs, "forward")
    if recorder.holds_backward_pass:
        warnings.warn(
            "the function holds a backward pass already, and this tape differentiates it again; give backward=False "
            "to tape a training step as it stands",
            stacklevel=3,
        )
    outputs, kept = results[: len(floats) + len(rest)], results[len(floats) + len(rest) :]
    cotangents = [recorder.slot(x) for x in floats]
    return (
        outputs,
        kept,
        cotangents,
        recorder.record(jaxprs.without_dead_code(transposed), kept + cotangents, "backward"),
    )


def _numbers(name: str, given: int | Sequence[int], count: int) -> list[int]:
    numbers = [given] if isinstance(given, int) else list(given)
    found = [number % count for number in numbers if isinstance(number, int) and -count <= number < count]
    if len(set(found)) != len(numbers):
        raise ValueError(f"{name}={given} must name distinct arguments, of which there are {count}")
    return found
