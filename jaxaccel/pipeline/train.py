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
from jaxaccel.pipeline.graph import Graph, Params
from jaxaccel.pipeline.settings import Training
from jaxaccel.tracing import calls
from jaxaccel.tracing.trainable import Trainable
from jaxaccel.training.compress import CompressionState, compress_gradients
from jaxaccel.training.gradients import replicated_arguments, value_and_grad_of_arrays
from jaxaccel.training.local import local_steps
from jaxaccel.training.optimizer import check_optimizer
from jaxaccel.training.periods import LocalState
from jaxaccel.training.precision import mixed_precision
from jaxaccel.training.workers import Workers

DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True}
"""The compiler options of a deterministic step on a GPU. Programs for CPUs and TPUs are deterministic anyway."""

_CACHED_SHARDINGS = 8
"""A step keeps its compiled programs for this many different shardings of the parameters and the state."""

Shardings = tuple[NamedSharding | None, ...]


class TrainStep:
    """A jitted training step from `build_train_step`, called as `params, state, loss = step(params, state, *batch)`."""

    def __init__(
        self, step: Callable[..., Any], statics: calls.Statics, workers: Workers, options: Any, donate: bool
    ) -> None:
        def train_step(frame: calls.Frame, params: list[Any], others: list[Any], state: Any) -> Any:
            return step(frame, params + others, state)

        @functools.lru_cache(_CACHED_SHARDINGS)
        def jitted(param_shardings: Shardings | None, state_shardings: tuple[Shardings, Any] | None) -> Any:
            state = None
            if state_shardings is not None:
                leaves, structure = state_shardings
                state = jax.tree.unflatten(structure, leaves)
            return jax.jit(
                train_step,
                static_argnums=0,
                donate_argnums=(1, 3) if donate else (),
                out_shardings=(None if param_shardings is None else list(param_shardings), state, None, None),
                compiler_options=options,
            )

        self._jitted = jitted
        self._donate = donate
        self._statics = statics
        self._workers = workers

    def __call__(self, params: Params, state: optax.OptState, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """Takes one step.

        Args:
          params: the parameters. They are not modified, unless the step was built with `donate=True`.
          state: the optimizer's state, from `init` or from the last step. It is donated if `params` is.
          *args: the loss function's other arguments. NNX objects among them, such as `nnx.Rngs`, advance in place.
          **kwargs: its keyword arguments.

        Returns:
          The new parameters, the new state, and the loss. With `has_aux`, the last is `(loss, aux)`.

        Raises:
          TypeError: if an argument holds a leaf that is neither an array nor hashable.
          ValueError: on a mesh, if the batch cannot be divided among the workers, or the loss mixes its examples.
        """
        frame, arrays, others = self._take_apart(params, args, kwargs)
        if self._donate:
            arrays = _unshared(arrays, others)
        new_arrays, state, value, changes = self._program(arrays, state)(frame, arrays, others, state)
        calls.set_variables(((params, *args), kwargs), changes)
        new_args, _ = frame.unflatten([*new_arrays, *others])
        return new_args[0], state, value

    def lower(self, params: Params, state: optax.OptState, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers a step, as `jax.jit(...).lower` does.

        Args:
          params: the parameters.
          state: the optimizer's state.
          *args: the loss function's other arguments.
          **kwargs: its keyword arguments.

        Returns:
          The lowered step, for inspecting its text, its cost and its memory.
        """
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
            found = None if isinstance(x, jax.core.Tracer) or trees.is_packed(x) else getattr(x, "sharding", None)
            return found if isinstance(found, NamedSharding) and found.mesh == workers.mesh else None

        leaves, structure = jax.tree.flatten(state)
        state_shardings = (tuple(map(sharding, leaves)), structure) if _is_sharded_by_worker(state, workers) else None
        return self._jitted(tuple(map(sharding, params)), state_shardings)

    def _take_apart(self, params: Any, args: Any, kwargs: Any) -> tuple[calls.Frame, list[Any], list[Any]]:
        """Returns the frame, the arrays of the parameters, and those of the other arguments."""
        arrays, frame = calls.flatten_call((params, *args), kwargs, self._statics)
        count = sum(map(trees.is_array, trees.flatten(params)[0]))
        return frame, list(map(self._workers.placed, arrays[:count])), arrays[count:]


def _is_sharded_by_worker(state: Any, workers: Workers) -> bool:
    """Whether each worker holds only its own state. A restored state may be replicated, and must not stay so."""
    if not isinstance(state, CompressionState | LocalState):
        return False
    per_worker = (state.inner, state.drift) if isinstance(state, LocalState) else state.memory
    return workers.count == 1 or all(map(workers.splits, jax.tree.leaves(per_worker)))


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
) -> tuple[Callable[[Params], optax.OptState], TrainStep]:
    """Builds a data-parallel training step. If any worker's gradient holds NaN or Inf, all skip the step.

    Args:
      graph: the graph of a loss function, after `training_pipeline` or `stages.training`.
      inner: the optimizer.
      mesh: the devices. Axes other than the workers' stay sharded.
      has_aux: whether the loss function returns `(loss, aux)`.
      axis_name: the mesh axis of the workers. By default it is `"data"`, or the mesh's only axis.
      wrt: the NNX filter of the parameters to train.
      replicated: the numbers or names of the arguments that are not a batch, and that every worker gets whole.
      per_worker: whether each worker calls the loss function on its own examples, as for `worker_value_and_grad`.
      donate: whether `step` writes its results over the `params` and `state` that it is given, which saves a copy of
        both. Those must then not be used again.

    Returns:
      `(init, step)`. Call `state = init(params)`, then `params, state, loss = step(params, state, *batch)` for each
      batch, and `params, state = end_period(params, state)` at the end.

    Raises:
      ValueError: if the graph has no settings for training or is invalid, or `replicated` holds an unknown name.
      TypeError: if `inner` is not an optax transformation, or `mesh` is not a `Mesh`.

    Examples:
      >>> import jaxaccel as ja
      >>> params = {"w": jnp.ones((64, 64))}
      >>> x = jnp.ones((8, 64))
      >>> graph = ja.stages.training(0.1)(ja.trace_graph(lambda p, x: jnp.mean((x @ p["w"]) ** 2), params, x))
      >>> init, step = build_train_step(graph, optax.adam(1e-2), jax.make_mesh((1,), ("data",)))
      >>> params, state, loss = step(params, init(params), x)
      >>> float(loss), float(step(params, state, x)[2]) < 4096
      (4096.0, True)
    """
    settings = stages.training_settings(graph)
    check_optimizer("inner", inner)
    loss_fn = graph.program.fn
    replicated_args = replicated_arguments(loss_fn, replicated)
    if settings.mixed_precision:
        loss_fn = mixed_precision(loss_fn, settings.mixed_precision)
    options = mesh, has_aux, axis_name, wrt, replicated_args, per_worker
    plain_value_and_grad = value_and_grad_of_arrays(loss_fn, *options)
    workers = Workers.of(mesh, axis_name)
    tx = _optimizer(settings, inner, workers)

    def value_and_grad_for(frame: calls.Frame, arrays: list[Any]) -> Callable[..., tuple[Any, Any]]:
        """Returns the gradient function for a call, with checkpoints for its shapes if there is a `max_bytes`."""
        if settings.max_bytes is None:
            return plain_value_and_grad
        args, kwargs = frame.unflatten(worker_shapes(frame, arrays, workers, replicated_args))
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
        """Returns all the arrays of the parameters, which of them are trained, and the optimizer's tree of those."""
        arrays = list(trees.arrays_by_path(params).values())
        trainable = Trainable(params, wrt)
        return arrays, trainable, trainable.tree([arrays[number] for number in trainable.numbers])

    def init(params: Any) -> Any:
        expected = {parameter.path: parameter for parameter in graph.parameters}
        trees.check_shapes("the params do not fit the graph", trees.arrays_by_path(params), expected)
        _, _, trained_params = trained(params)
        state = tx.init(jax.tree.map(workers.placed, trained_params))
        state = jax.tree.map(workers.placed, state)
        # Some optimizers keep the parameters themselves, or one array twice, and a buffer can be donated only once.
        return jax.tree.map(jnp.copy, state) if donate else state

    def step(frame: calls.Frame, arrays: list[Any], state: Any) -> tuple[Any, ...]:
        """Returns the parameters' new arrays, the new state, the loss, and the other NNX variables that changed."""
        args, kwargs = frame.unflatten(arrays)
        before = calls.variable_values((args, kwargs))
        value, grads = value_and_grad_for(frame, arrays)(*args, opt_state=state, **kwargs)
        changed, trainable, params = trained(args[0])
        updates, new_state = tx.update(grads, state, params)
        is_finite = new_state.skipped == state.skipped
        for number, x in zip(trainable.numbers, trees.flatten(optax.apply_updates(params, updates))[0], strict=True):
            changed[number] = x
        # In a skipped step, random counters still advance. Batch statistics may hold the NaN, so they are restored.
        kept = [
            jnp.where(is_finite, new, old) if new is not old and jnp.issubdtype(new.dtype, jnp.inexact) else new
            for new, old in zip(changed, arrays, strict=False)
        ]
        after = calls.variable_values((args, kwargs))
        others = range(len(calls.variables(args[0])), len(after))
        changes = {number: after[number] for number in others if after[number] is not before[number]}
        return kept, new_state, value, changes

    on_gpu = mesh.devices.flat[0].platform == "gpu"
    compiler_options = DETERMINISTIC if settings.deterministic and on_gpu else None
    return init, TrainStep(step, graph.program.statics, workers, compiler_options, donate)


def _optimizer(
    settings: Training, inner: optax.GradientTransformation, workers: Workers
) -> optax.GradientTransformation:
    """Returns `inner` wrapped in the exchange of gradients or updates that the settings ask for."""
    seed = settings.seed
    if seed is None:
        seed = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
    common: dict[str, Any] = {
        "ratio": settings.ratio,
        "method": settings.method,
        "mesh": workers.mesh,
        "axis_name": workers.axis,
        "seed": seed,
        "dense": settings.dense,
        "warmup_steps": settings.warmup_steps,
    }
    if settings.local_steps is None:
        return compress_gradients(inner=inner, **common)
    return local_steps(inner, settings.local_steps, catch_up=settings.catch_up, **common)
