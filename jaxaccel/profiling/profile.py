"""`profile`: from a function to its `Profile`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.kernels.checks import check_count
from jaxaccel.pipeline.accelerated import Accelerated, prepare_for_tracing
from jaxaccel.profiling import attribution, bounds, timings
from jaxaccel.profiling.result import Profile
from jaxaccel.profiling.runs import Runner
from jaxaccel.runtime.peak import Peak, measure_rates
from jaxaccel.tape import trace
from jaxaccel.tape.checks import normalize_argnums
from jaxaccel.tape.entries import Entry
from jaxaccel.tape.labels import Labels
from jaxaccel.tape.passes import Passes
from jaxaccel.tracing import calls, meshes


def profile(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    runs: int | None = None,
    peak: Peak | tuple[float, float] | None = None,
) -> Profile:
    """Runs `fn(*args, **kwargs)` as one jitted program under JAX's profiler, and finds which layers take the time.

    The arguments stay as they are, including those that `fn` donates and the NNX state that it sets.

    Args:
      fn: any function that can be jitted, whether it is or not: a model, an accelerated one, a gradient or a training
        step.
      *args: its arguments. The paths in the first one name the layers, and so do those in `fn` if it is a module.
      argnums: the positions of further arguments whose paths name layers.
      kwargs: its keyword arguments.
      static_argnums: the positions of static arguments, as for `jax.jit`. An argument without arrays is static anyway.
      static_argnames: the names of static arguments, as for `jax.jit`.
      donate_argnums: the positions of donated arguments, as for `jax.jit`. The donations of a jitted `fn` count too.
      runs: how many calls to time. The default is as many as fit in a second, from 3 to 20.
      peak: one device's `(FLOP/s, bytes/s)` for the roofline. The default is what one large matmul and one large read
        reach through JAX, as described under `Peak`. That is measured once in each process.

    Returns:
      The profile, which prints as a table by layer.

    Raises:
      TypeError: if `fn` cannot be traced, an argument has no values, or the call is under `jit`, `grad` or `vmap`.
      ValueError: if an option is out of range, `static_argnames` holds an unknown name, or the function uses a
        `jax.Ref` that was made outside it.
      RuntimeError: if JAX's profiler records nothing on this platform.

    Examples:
      >>> import jax.numpy as jnp
      >>> params = {"wide": jnp.ones((64, 512)), "narrow": jnp.ones((512, 8))}
      >>> result = profile(lambda p, x: x @ p["wide"] @ p["narrow"], params, jnp.ones((4, 64)), peak=(1e11, 1e10))
      >>> result.statistics()["wide"].flops, result.statistics()["wide"].seconds > 0
      (262144, True)
    """
    if runs is not None:
        check_count("runs", runs, least=1)
    if peak is not None and not (len(peak) == 2 and min(peak) > 0):
        raise ValueError(f"peak must be the FLOP/s and the bytes/s, both above 0, not {peak!r}")
    taped = tape_for_profile(fn, args, kwargs or {}, argnums, static_argnums, static_argnames, donate_argnums)
    runner = Runner(taped.labels, taped.inputs, taped.donated)
    measured = runner.measure(runs)
    # The tape counts the work of all devices. Those of a CPU share its cores.
    chips = sum(device.platform != "cpu" for device in runner.devices) or 1
    rates = Peak(*(rate * chips for rate in peak or measure_rates()))
    charges = attribution.attribute(runner.program, taped.labels, taped.entries)
    least = bounds.least_seconds(taped.entries, rates)
    sums = timings.sum_timings(
        taped.entries, least, taped.labels.branches(), runner.program, charges, measured.instructions
    )
    return Profile(measured.wall, measured.unprofiled, measured.runs, rates, sums)


class TapedCall(NamedTuple):
    """A call that is ready to be compiled and run.

    Attributes:
      entries: the entries of its tape.
      labels: its labelled jaxpr.
      inputs: the arguments of that jaxpr.
      donated: the indices of the donated `inputs`.
    """

    entries: list[Entry]
    labels: Labels
    inputs: list[Any]
    donated: list[int]


def tape_for_profile(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: int | Sequence[int] = (),
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> TapedCall:
    """Traces and labels a call. The arguments are those of `profile`."""
    if not callable(fn) or isinstance(fn, jax.stages.Compiled):
        raise TypeError(f"profile needs a function that it can trace, not a {type(fn).__name__}")
    statics = _find_statics(fn, args, kwargs, static_argnums, static_argnames)
    named = normalize_argnums("argnums", argnums, len(args))
    donated = normalize_argnums("donate_argnums", donate_argnums, len(args))
    if isinstance(fn, Accelerated) and args:
        prepare_for_tracing(fn, args[0], tuple(args[1:]), dict(kwargs))
    # The first argument is for the parameters. It must be there, and may not be static.
    unbound = _split_off_parameters(fn)
    if unbound is None and (not args or 0 in statics.numbers):
        unbound = functools.partial(_without_first, fn), None
    if unbound is not None:
        fn, first = unbound
        args = first, *args
        statics = calls.Statics(frozenset(number + 1 for number in statics.numbers), statics.names)
        named = [number + 1 for number in named]
        donated = [number + 1 for number in donated]

    def record(context: meshes.MeshContext) -> TapedCall:
        passes = Passes(fn, args, kwargs, statics, named, donated, nnx.Param, False, context)
        arrays = passes.checked_arrays(args, kwargs)
        entries, labels = trace.record_labelled(passes)
        _check_can_run([*jax.tree.leaves(arrays), *labels.jaxprs[0].consts])
        owners = [number for number, x in enumerate(arrays) for _ in jax.tree.leaves(x)]
        donated_inputs = [number for number, owner in enumerate(owners) if owner in passes.donated]
        return TapedCall(entries, labels, jax.tree.leaves(arrays), donated_inputs)

    return meshes.trace_with_mesh(record, (args, kwargs))


def _find_statics(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    numbers: int | Iterable[int],
    names: str | Iterable[str],
) -> calls.Statics:
    """Returns the arguments that are declared static, and those without arrays, which a jitted `fn` may need so."""
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    given = calls.Statics.of(fn, normalize_argnums("static_argnums", numbers, len(args)), names)
    return calls.Statics(
        given.numbers | {number for number, x in enumerate(args) if _may_be_static(x)},
        given.names | {name for name, x in kwargs.items() if _may_be_static(x)},
    )


def _may_be_static(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not _holds_arrays(value)


def _holds_arrays(value: Any) -> bool:
    trees.check_acyclic(value)
    return any(map(trees.is_array, jax.tree.leaves(value)))


def _split_off_parameters(fn: Any) -> tuple[Callable[..., Any], Any] | None:
    """Splits a module, its method or a `partial` into a function that takes parameters first, and the parameters."""
    if hasattr(fn, "__func__") and _holds_arrays(getattr(fn, "__self__", None)):
        return fn.__func__, fn.__self__
    if isinstance(fn, functools.partial) and fn.args and _holds_arrays(fn.args[0]):
        return functools.partial(_with_first_replaced, fn), fn.args[0]
    if _holds_arrays(fn):
        return _call, fn
    return None


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _with_first_replaced(fn: functools.partial[Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn.func(first, *fn.args[1:], *args, **fn.keywords | kwargs)


def _without_first(fn: Callable[..., Any], _: None, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _check_can_run(inputs: Sequence[Any]) -> None:
    if any(isinstance(x, jax.Ref) for x in inputs):
        raise ValueError("the function uses a jax.Ref, which each run would change; make it inside the function")
    if any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise TypeError("profile runs the function, so it cannot be called under jit, grad or vmap")
