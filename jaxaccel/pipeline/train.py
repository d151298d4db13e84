"""Building a data-parallel training step from a graph."""

import functools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jaxaccel.formats import trees
from jaxaccel.memory.contexts import worker_shapes
from jaxaccel.memory.fit import fit_memory
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.settings import Training
from jaxaccel.tracing import calls
from jaxaccel.tracing.trainable import Trainable
from jaxaccel.training.compress import CompressionState, compress_gradients
from jaxaccel.training.gradients import value_and_grad_of_arrays
from jaxaccel.training.local import local_steps
from jaxaccel.training.periods import LocalState
from jaxaccel.training.precision import mixed_precision
from jaxaccel.training.workers import Workers

DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True}
"""XLA's programs for CPUs and TPUs repeat their bits anyway."""

_PROGRAMS = 8
"""For how many ways to shard the parameters and the state a step keeps its compiled programs."""

Shardings = tuple[NamedSharding | None, ...]


class TrainStep:
    """`params, state, loss = step(params, state, *batch)`, jitted.

    Unless they are donated, the `params` and `state` that it is given stay as they are. NNX objects among the other
    arguments, such as `nnx.Rngs`, advance.
    """

    def __init__(
        self, step: Callable[..., Any], statics: calls.Statics, workers: Workers, options: Any, donate: bool
    ) -> None:
        def train_step(frame: calls.Frame, params: list[Any], others: list[Any], state: Any) -> Any:
            return step(frame, params + others, state)

        @functools.lru_cache(_PROGRAMS)
        def jitted(of_params: Shardings | None, of_state: tuple[Shardings, Any] | None) -> Any:
            state = None if of_state is None else jax.tree.unflatten(of_state[1], of_state[0])
            return jax.jit(
                train_step,
                static_argnums=0,
                donate_argnums=(1, 3) if donate else (),
                out_shardings=(None if of_params is None else list(of_params), state, None, None),
                compiler_options=options,
            )

        self._jitted = jitted
        self._donate = donate
        self._statics = statics
        self._workers = workers

    def __call__(self, params: Any, state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        frame, arrays, others = self._take_apart(params, args, kwargs)
        if self._donate:
            arrays = _unshared(arrays, others)
        new, state, value, changes = self._program(arrays, state)(frame, arrays, others, state)
        calls.set_variables(((params, *args), kwargs), changes)
        return frame.unflatten([*new, *others])[0][0], state, value

    def lower(self, params: Any, state: Any, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        frame, arrays, others = self._take_apart(params, args, kwargs)
        lowered: jax.stages.Lowered = self._program(arrays, state).lower(frame, arrays, others, state)
        return lowered

    def _program(self, params: list[Any], state: Any) -> Any:
        """Returns the step that keeps these shardings. XLA would choose others, for which it compiles again."""
        workers = self._workers
        # Explicit axes are kept by the arrays' types.
        if workers.mesh is None or not set(workers.mesh.auto_axes) - {workers.axis}:
            return self._jitted(None, None)

        def sharding(x: Any) -> NamedSharding | None:
            own = None if isinstance(x, jax.core.Tracer) or trees.is_packed(x) else getattr(x, "sharding", None)
            return own if isinstance(own, NamedSharding) and own.mesh == workers.mesh else None

        leaves, structure = jax.tree.flatten(state)
        of_state = (tuple(map(sharding, leaves)), structure) if _is_spread(state, workers) else None
        return self._jitted(tuple(map(sharding, params)), of_state)

    def _take_apart(self, params: Any, args: Any, kwargs: Any) -> tuple[calls.Frame, list[Any], list[Any]]:
        """Returns the frame, the arrays of the parameters, and those of the other arguments."""
        arrays, frame = calls.take_apart((params, *args), kwargs, self._statics)
        count = sum(map(trees.is_array, trees.flatten(params)[0]))
        return frame, list(map(self._workers.placed, arrays[:count])), arrays[count:]


def _is_spread(state: Any, workers: Workers) -> bool:
    """Whether each worker holds only its own part. A restored state may be replicated, and must not stay so."""
    if not isinstance(state, CompressionState | LocalState):
        return False
    own = (state.inner, state.drift) if isinstance(state, LocalState) else state.memory
    return workers.count == 1 or all(map(workers.splits, jax.tree.leaves(own)))


def _unshared(params: list[Any], others: list[Any]) -> list[Any]:
    """Returns the parameters, with a copy of each array that the call gets twice and so cannot donate."""
    seen = set(map(id, jax.tree.leaves(others)))

    def unshared(x: Any) -> Any:
        if id(x) in seen:
            return jnp.copy(x)
        seen.add(id(x))
        return x

    return [jax.tree.map(unshared, x) for x in params]


def build_train_step(
    graph: Graph,
    inner: optax.GradientTransformation,
    mesh: Mesh,
    *,
    has_aux: bool = False,
    axis_name: str | None = None,
    wrt: Any = nnx.Param,
    replicated: int | str | Iterable[int | str] = (),
    per_worker: bool = False,
    donate: bool = False,
) -> tuple[Callable[[Any], Any], TrainStep]:
    """Builds a data-parallel training step. If any worker's gradient holds NaN or Inf, all skip the step.

    Args:
      graph: that of a loss function, after the stages for training.
      inner: the optimizer.
      mesh: the devices.
      has_aux: as for `worker_value_and_grad`.
      axis_name: as for `worker_value_and_grad`.
      wrt: as for `worker_value_and_grad`.
      replicated: as for `worker_value_and_grad`.
      per_worker: as for `worker_value_and_grad`.
      donate: whether `step` writes its results over the `params` and `state` that it is given, which saves a copy of
        both. Those must then not be used again.

    Returns:
      `init` and `step`. Call `state = init(params)`, then `params, state, loss = step(params, state, *batch)` for each
      batch, and `params, state = end_period(params, state)` at the end.

    >>> import jaxaccel as ja
    >>> params, x = {"w": jnp.ones((64, 64))}, jnp.ones((8, 64))
    >>> graph = ja.stages.training(0.1)(ja.trace_graph(lambda p, x: jnp.mean((x @ p["w"]) ** 2), params, x))
    >>> init, step = build_train_step(graph, optax.adam(1e-2), jax.make_mesh((1,), ("data",)))
    >>> params, state, loss = step(params, init(params), x)
    >>> float(loss), float(step(params, state, x)[2]) < 4096
    (4096.0, True)
    """
    settings, loss_fn = stages.training_settings(graph), graph.program.fn
    if settings.mixed_precision:
        loss_fn = mixed_precision(loss_fn, settings.mixed_precision)
    replicated = [replicated] if isinstance(replicated, int | str) else list(replicated)
    options = mesh, has_aux, axis_name, wrt, replicated, per_worker
    plain_value_and_grad = value_and_grad_of_arrays(loss_fn, *options)
    workers = Workers.of(mesh, axis_name)
    tx = _optimizer(settings, inner, workers)

    def value_and_grad_for(frame: calls.Frame, arrays: list[Any]) -> Callable[..., tuple[Any, Any]]:
        if settings.max_bytes is None:
            return plain_value_and_grad
        args, kwargs = frame.unflatten(worker_shapes(loss_fn, frame, arrays, workers, replicated))
        statics = graph.program.statics
        fitted = fit_memory(
            loss_fn,
            *args,
            max_bytes=settings.max_bytes,
            has_aux=has_aux,
            wrt=wrt,
            kwargs=kwargs,
            static_argnums=statics.numbers,
            static_argnames=statics.names,
        )
        return value_and_grad_of_arrays(fitted, *options)

    def trained(params: Any) -> tuple[list[Any], Trainable, Any]:
        arrays, trainable = list(trees.arrays_by_path(params).values()), Trainable(params, wrt)
        return arrays, trainable, trainable.tree([arrays[number] for number in trainable.numbers])

    def init(params: Any) -> Any:
        expected = {parameter.path: parameter for parameter in graph.parameters}
        trees.check_shapes("the params do not fit the graph", trees.arrays_by_path(params), expected)
        state = tx.init(jax.tree.map(workers.placed, trained(params)[2]))
        state = jax.tree.map(workers.placed, state)
        # Some optimizers keep the parameters themselves, or one array twice, and a buffer can be donated only once.
        return jax.tree.map(jnp.copy, state) if donate else state

    def step(frame: calls.Frame, arrays: list[Any], state: Any) -> tuple[Any, ...]:
        args, kwargs = frame.unflatten(arrays)
        before = calls.variable_values((args, kwargs))
        value, grads = value_and_grad_for(frame, arrays)(*args, opt_state=state, **kwargs)
        changed, trainable, params = trained(args[0])
        updates, new_state = tx.update(grads, state, params)
        good = new_state.skipped == state.skipped
        for number, x in zip(trainable.numbers, trees.flatten(optax.apply_updates(params, updates))[0], strict=True):
            changed[number] = x
        # Random counters go on, and batch statistics that may hold the NaN do not.
        kept = [
            jnp.where(good, new, old) if new is not old and jnp.issubdtype(new.dtype, jnp.inexact) else new
            for new, old in zip(changed, arrays, strict=False)
        ]
        others = list(enumerate(calls.variable_values((args, kwargs))))[len(calls.variables(args[0])) :]
        return kept, new_state, value, {number: x for number, x in others if x is not before[number]}

    on_gpu = mesh.devices.flat[0].platform == "gpu"
    compiler_options = DETERMINISTIC if settings.deterministic and on_gpu else None
    return init, TrainStep(step, graph.program.statics, workers, compiler_options, donate)


def _optimizer(
    settings: Training, inner: optax.GradientTransformation, workers: Workers
) -> optax.GradientTransformation:
    seed = settings.seed
    if seed is None:
        seed = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
    common: dict[str, Any] = {"mesh": workers.mesh, "axis_name": workers.axis, "seed": seed, "dense": settings.dense}
    common |= {"ratio": settings.ratio, "method": settings.method, "warmup_steps": settings.warmup_steps}
    if settings.local_steps is None:
        return compress_gradients(inner=inner, **common)
    return local_steps(inner, settings.local_steps, catch_up=settings.catch_up, **common)
