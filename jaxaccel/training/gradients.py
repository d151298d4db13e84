"""`worker_value_and_grad`: each worker's share of the gradient, before JAX sums them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.tracing import calls
from jaxaccel.training import periods, resizing
from jaxaccel.training.scalars import ChangingNumbers, with_floats_as_arrays
from jaxaccel.training.split.loss import Options, run_loss
from jaxaccel.training.workers import Workers

_MAX_PROGRAMS = 32
"""How many compiled programs a function keeps for calls that differ in what is static."""


def worker_value_and_grad(
    loss_fn: Callable[..., Any],
    mesh: Mesh,
    *,
    has_aux: bool = False,
    axis_name: str | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    replicated: int | str | Iterable[int | str] = (),
    per_worker: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad` or `nnx.value_and_grad`, but the gradients have a leading worker axis.

    The loss, `aux` and random numbers are those of the whole batch, and the mean of the gradients over their leading
    axis is its gradient. Arrays after the parameters are split over the workers along their first axis. Where the
    function reduces the batch, as in a sum, a masked mean or a maximum, the workers combine their results. Any other
    mixing of examples is refused. Only batch statistics, as of `BatchNorm`, are each worker's own.

    Args:
      loss_fn: takes the parameters, and then the batch and any other arguments. Changes to NNX variables are kept.
      mesh: the devices. Axes other than the workers' stay sharded.
      has_aux: whether `loss_fn` returns `(loss, aux)`.
      axis_name: the workers' axis. The default is `"data"`, or the mesh's only axis.
      wrt: the NNX filter of the parameters to differentiate.
      replicated: the positions or names of arguments that are not part of the batch. Every worker gets them whole.
      per_worker: whether each worker calls `loss_fn` on its own examples, with random numbers of its own. They may then
        be mixed in any way. The loss and floats in `aux` are averaged over the workers, and integers are summed.

    Returns:
      A function with the arguments of `loss_fn`, which returns the value and the gradients. With `local_steps`, also
      pass it the optimizer's state as `opt_state=`.

    Raises:
      TypeError: if `mesh` is not a `Mesh`. The returned function raises it if the loss is not one scalar.
      ValueError: if the mesh lacks the axis, or `replicated` holds an unknown name. The returned function raises it if
        `loss_fn` mixes examples, if the workers cannot share the batch equally, or if `wrt` picks no parameter.

    Examples:
      >>> import jax.numpy as jnp
      >>> def loss_fn(w, x, mask):
      ...     return ((x @ w) * mask).sum() / mask.sum()
      >>> value_and_grad = worker_value_and_grad(loss_fn, jax.make_mesh((1,), ("data",)))
      >>> loss, grads = value_and_grad(jnp.ones(3), jnp.ones((4, 3)), jnp.array([1.0, 1, 1, 0]))
      >>> float(loss), grads.shape
      (3.0, (1, 3))
    """
    replicated_args = replicated_arguments(loss_fn, replicated)
    of_arrays = value_and_grad_of_arrays(loss_fn, mesh, has_aux, axis_name, wrt, replicated_args, per_worker)

    def value_and_grad(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        trees.check_acyclic(params)
        return of_arrays(with_floats_as_arrays(params), *args, **kwargs)

    return value_and_grad


def replicated_arguments(loss_fn: Callable[..., Any], replicated: int | str | Iterable[int | str]) -> calls.Statics:
    """Returns the arguments of the user's function that `replicated=` names, by position and by keyword."""
    named = [replicated] if isinstance(replicated, int | str) else list(replicated)
    # Argument 0 holds the parameters, which are never split.
    positions = [x for x in named if isinstance(x, int) and x != 0]
    return calls.Statics.of(loss_fn, positions, [x for x in named if isinstance(x, str)])


def value_and_grad_of_arrays(
    loss_fn: Callable[..., Any],
    mesh: Mesh,
    has_aux: bool,
    axis_name: str | None,
    wrt: Any,
    replicated: calls.Statics,
    per_worker: bool,
) -> Callable[..., tuple[Any, Any]]:
    """Like `worker_value_and_grad`, but a Python float among the parameters is a constant, as it is in a `Graph`."""
    if mesh is None:
        raise TypeError("worker_value_and_grad needs a mesh; inside shard_map or on one device, use jax.value_and_grad")
    workers = Workers.of(mesh, axis_name)
    options = Options(loss_fn, workers, has_aux, wrt, replicated, per_worker)
    numbers = ChangingNumbers()

    @functools.lru_cache(_MAX_PROGRAMS)
    def program(frame: calls.Frame) -> Callable[..., tuple[Any, Any, Any]]:
        return jax.jit(functools.partial(run_loss, options, frame))

    def value_and_grad(params: Any, /, *args: Any, opt_state: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        drift = resizing.resize_worker_axis(periods.drift_in(opt_state), workers)

        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
            arrays, frame = calls.flatten_call((params, *args), kwargs, None)
            return program(frame)(arrays, drift)

        value, grads, changes = numbers.call(call, args, kwargs)
        calls.set_variables(((params, *args), kwargs), changes)
        periods.note_gradients(grads, with_drift=bool(drift))
        return value, grads

    return value_and_grad
