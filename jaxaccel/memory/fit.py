"""`fit_memory`, and the function that it returns."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.kernels.checks import check_count
from jaxaccel.memory import contexts, search, shards
from jaxaccel.memory.call import LossSpec, TracedLoss
from jaxaccel.memory.report import MemoryReport, make_report
from jaxaccel.memory.search import Plan
from jaxaccel.memory.segment import suits_workers
from jaxaccel.tracing import calls


def fit_memory(
    loss_fn: Callable[..., Any],
    params: chex.ArrayTree | nnx.Module,
    *args: Any,
    max_bytes: int,
    argnums: int | Sequence[int] = 0,
    has_aux: bool | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    verify: bool | None = None,
) -> "FittedFunction":
    """Adds to `loss_fn` the checkpoints that make its gradient fit in memory for the least extra work.

    The function is not run, so any array may be a `jax.ShapeDtypeStruct`. Checkpoints that it has already are replaced.

    Args:
      loss_fn: any function of arrays, pytrees and NNX modules.
      params: an example of its first argument.
      *args: examples of its other arguments.
      max_bytes: the most that `jax.jit(jax.value_and_grad(f))` may hold on one device: its arguments, its results with
        the gradients, and its temporary buffers. That is the sum of the three in XLA's `memory_analysis()`.
      argnums: the positions of the arguments that will be differentiated.
      has_aux: whether the result is `(loss, aux)`. By default, a pair that starts with a scalar is taken to be that.
      wrt: an NNX filter for the parameters that will be differentiated, as for `trace_tape`.
      kwargs: examples of the function's keyword arguments.
      static_argnums: the positions of the arguments that are not traced, as for `trace_graph`.
      static_argnames: the names of the arguments that are not traced, as for `trace_graph`.
      verify: whether to compile a few plans, so that the peak memory is XLA's own figure and not an estimate. By
        default that is done if the function could run on the devices here and has at most 6,000 operations.

    Returns:
      A function with the arguments, values and gradients of `loss_fn`, which prints as a table of what was chosen.
      When it is traced for other shapes, it plans again for the same budget.

    Raises:
      ValueError: if no plan fits, with the smallest possible budget in the message. Also if `max_bytes` or `argnums` is
        out of range, if `static_argnames` holds an unknown name, or if `verify` is True and XLA cannot compile the
        function here.
      TypeError: if an option has the wrong type, the function returns no floats, or `has_aux` is True and the result is
        not a pair.

    Examples:
      >>> import jax.numpy as jnp
      >>> def loss(weights, x):
      ...     return jax.lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, weights)[0].sum()
      >>> weights = jnp.ones((8, 32, 32))
      >>> fitted = fit_memory(loss, weights, jnp.ones((1024, 32)), max_bytes=4_000_000)
      >>> fitted.report.peak_bytes <= 4_000_000 < fitted.report.plain_bytes
      True
    """
    if not callable(loss_fn):
        raise TypeError(f"fit_memory takes a loss function first, not a {type(loss_fn).__name__}")
    if isinstance(max_bytes, float | np.floating) and math.isfinite(max_bytes) and max_bytes >= 1:
        max_bytes = int(max_bytes)  # as for 16e9, or a share of a peak
    check_count("max_bytes", max_bytes, least=1)
    for name, value in (("has_aux", has_aux), ("verify", verify)):
        if not isinstance(value, bool | None):
            raise TypeError(f"{name} must be True, False or None, not {value!r}")
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not numbers or not all(isinstance(number, int) for number in numbers):
        raise TypeError(f"argnums takes numbers of arguments, not {argnums!r}; an NNX filter goes in wrt=")
    params = jnp.asarray(params) if isinstance(params, float) else params
    trees.check_acyclic((params, *args))
    statics = calls.Statics.of(loss_fn, static_argnums, static_argnames)
    arrays, frame = calls.flatten_call((params, *args), kwargs or {}, statics)
    return FittedFunction(LossSpec(loss_fn, numbers, has_aux, wrt), statics, frame, arrays, int(max_bytes), verify)


@dataclasses.dataclass(frozen=True)
class _CachedPlan:
    """A plan, with the `dataflow` and `sizes` of the `TracedLoss` and the input `shapes` that it was made for."""

    dataflow: tuple[Any, ...]
    sizes: list[Any]
    shapes: list[jax.ShapeDtypeStruct]
    plan: Plan


class FittedFunction:
    """A loss function with checkpoints, which `fit_memory` returns. Call and transform it as you would the original.

    It prints as its `report`.

    Attributes:
      report: the plan for the example. It prints as a table, and has the fields `peak_bytes`, `temporary_bytes`,
        `plain_bytes`, `forward_flops`, `recomputed_flops` and `is_verified`.
    """

    def __init__(
        self,
        loss: LossSpec,
        statics: calls.Statics,
        frame: calls.Frame,
        arrays: Sequence[Any],
        max_bytes: int,
        verify: bool | None,
    ) -> None:
        functools.update_wrapper(self, loss.fn, updated=())
        self._loss = loss
        self._statics = statics
        self._max_bytes = max_bytes
        self._verify = verify
        self._cached_plans: list[_CachedPlan] = []
        self._jitted = jax.jit(self._run, static_argnums=0)

        shapes = jax.tree.map(contexts.shape_of, list(arrays))
        call = TracedLoss(loss, frame, shapes)
        leaves = jax.tree.leaves(shapes)
        plan = self._new_plan(call, leaves, [shards.split_of(x.sharding) for x in leaves], verify)
        self.report: MemoryReport = make_report(call.program, plan, max_bytes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the loss function. Outside every JAX transformation, the call goes straight to the original.

        Args:
          *args: the arguments of the loss function, starting with the parameters.
          **kwargs: its keyword arguments.

        Returns:
          What the loss function returns.

        Raises:
          TypeError: if there is no positional argument.
          ValueError: if the call differs from the example, and no plan for it fits the budget.
        """
        if not args:
            raise TypeError("the parameters must be the first positional argument")
        arrays, frame = calls.flatten_call(args, kwargs, self._statics)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
            return self._loss.fn(*args, **kwargs)  # no backward pass can follow
        result, changes = self._jitted(frame, arrays)
        calls.set_variables((args, kwargs), changes)
        return result

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _run(self, frame: calls.Frame, arrays: list[Any]) -> tuple[Any, dict[int, Any]]:
        call = TracedLoss(self._loss, frame, arrays)
        leaves = jax.tree.leaves(arrays)
        avals = list(map(jax.typeof, leaves))
        outputs = call.run(self._plan_for(call, avals).segments, leaves, contexts.worker_count(avals))
        result, changes = jax.tree.unflatten(call.structure, outputs)
        return result, calls.changed(changes, frame.unflatten(arrays))

    def _plan_for(self, call: TracedLoss, avals: Sequence[Any]) -> Plan:
        """Returns a cached plan if one was made for this very program, and else a new one."""
        example = self._cached_plans[0]
        workers = contexts.worker_count(avals)
        is_whole_batch = contexts.is_whole_batch(avals, example.shapes)
        if is_whole_batch and call.dataflow == example.dataflow:
            return example.plan
        for known in self._cached_plans:
            is_same = known.dataflow == call.dataflow and known.sizes == call.sizes
            is_sharded_alike = is_same and contexts.is_split_as_much(avals, known.shapes)
            if is_sharded_alike and suits_workers(known.plan.segments or (), workers):
                return known.plan

        examples = example.shapes if len(avals) == len(example.shapes) else [None] * len(avals)
        shapes = list(map(contexts.sharded_like, avals, examples))
        splits = [shards.split_of(x.sharding) for x in shapes]
        if is_whole_batch:
            for split, aval, like in zip(splits, avals, example.shapes, strict=True):
                if aval.shape != like.shape:
                    split["workers", workers] = 0
        # Only the example has to be verified, since a call inside another trace may be impossible to compile.
        verify = False if self._verify is False else None
        try:
            return self._new_plan(call, shapes, splits, verify, workers)
        except search.BudgetError as error:
            if workers == 1 or call.dataflow != example.dataflow:
                error.add_note("The function from fit_memory planned again, since this call differs from its example.")
                raise
        warn(
            "fit_memory cannot tell how many of these examples one device gets, and all of them do not fit in "
            "max_bytes, so it keeps the plan for its example; give it one worker's share of the batch as the example"
        )
        return example.plan

    def _new_plan(
        self,
        call: TracedLoss,
        shapes: list[jax.ShapeDtypeStruct],
        splits: Sequence[shards.Split],
        verify: bool | None,
        workers: int = 1,
    ) -> Plan:
        shards.mark_splits(call.program, splits)
        scale = max(self._cached_plans[0].plan.scale, 1.0) if self._cached_plans else search.MARGIN
        plan = search.find_plan(call, shapes, self._max_bytes, verify, scale, workers)
        if not self._cached_plans or not jax.sharding.get_abstract_mesh().manual_axes:
            self._cached_plans.append(_CachedPlan(call.dataflow, call.sizes, shapes, plan))
        return plan
