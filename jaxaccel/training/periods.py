"""The state of `local_steps`, `end_period`, and the check that gradients were taken at the workers' drifts."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.training.compressor import Shape
from jaxaccel.training.exchange import Values
from jaxaccel.training.workers import auto_sharded

Params = TypeVar("Params", bound=optax.Params | nnx.Module)
OptState = TypeVar("OptState", bound=optax.OptState | nnx.Optimizer[Any])


class LocalState(NamedTuple):
    """The state of `local_steps`.

    Attributes:
      step: the number of steps taken.
      skipped: the number of steps that were skipped, because a gradient held NaN or Inf.
      shared: the compressor's state, which is the same on all workers.
      outer: the state of the outer optimizer.
      inner: each worker's optimizer state.
      drift: each worker's offset from the shared parameters, by path.
    """

    step: jax.Array
    skipped: jax.Array
    shared: tuple[jax.Array, ...]
    outer: Any
    inner: Any
    drift: Values


def _is_local(node: Any) -> bool:
    return isinstance(node, LocalState)


def drift_in(opt_state: Any) -> Values:
    """Returns the drifts of every `local_steps` in an optax state or an `nnx.Optimizer`, by path."""
    states = filter(_is_local, jax.tree.leaves(opt_state, _is_local))
    return {path: jax.tree.leaves(x)[0] for state in states for path, x in state.drift.items()}


def end_period(params: Params, opt_state: OptState) -> tuple[Params, OptState]:
    """Moves the parameters by what the workers of `local_steps` have learned since they last communicated.

    Call it at the end of a run, and before the parameters are evaluated or saved without the state. It sends the drifts
    uncompressed. Training can go on from its results. A state without local steps is returned as it is.

    Args:
      params: the parameters, or an NNX module.
      opt_state: the state of an optimizer that was given a mesh, or an `nnx.Optimizer`.

    Returns:
      A tuple of the parameters plus the mean of the workers' drifts, and the state with drifts of zero. NNX modules
      and optimizers are also changed in place, as by their own updates.

    Raises:
      ValueError: if the state holds a drift that matches no parameter in its path and shape.

    Examples:
      >>> import jaxaccel as ja
      >>> tx = ja.local_steps(optax.sgd(1.0), 8, mesh=jax.make_mesh((1,), ("data",)))
      >>> params = {"w": jnp.zeros(2)}
      >>> updates, state = tx.update({"w": jnp.ones((1, 2))}, tx.init(params), params)
      >>> updates["w"].tolist(), end_period(params, state)[0]["w"].tolist()
      ([0.0, 0.0], [-1.0, -1.0])
    """
    drift = drift_in(opt_state)
    arrays = trees.arrays_by_path(params)
    for path, x in drift.items():
        if path not in arrays or x.shape[1:] != arrays[path].shape:
            raise ValueError(
                f"opt_state holds a drift of shape {list(x.shape)} for {path!r}, and the parameters have no array of "
                "that path and shape, less the axis of workers"
            )
    if not drift:
        return params, opt_state
    moved, zeros = _apply_mean_drift({path: arrays[path] for path in drift}, drift)

    def without_drift(node: Any) -> Any:
        if not _is_local(node):
            return node
        return node._replace(
            drift={path: jax.tree.map(lambda _, p=path: zeros[p], x) for path, x in node.drift.items()}
        )

    new_params = _in_place(params, trees.with_arrays(params, moved))
    new_state = _in_place(opt_state, jax.tree.map(without_drift, opt_state, is_leaf=_is_local))
    return new_params, new_state


@jax.jit
def _apply_mean_drift(params: Values, drift: Values) -> tuple[Values, Values]:
    """Returns the parameters plus their mean drift, and zeros in place of the drifts."""

    def moved(params: Values, drift: Values) -> Values:
        return {path: (x + drift[path].mean(axis=0)).astype(x.dtype) for path, x in params.items()}

    # Unlike new zeros, these are sharded as the drifts are. A drift is always finite.
    return auto_sharded(moved, like=params)(params, drift), {path: jnp.subtract(x, x) for path, x in drift.items()}


def _in_place(old: Any, new: Any) -> Any:
    """Returns `new`, or `old` with the values of `new` if it is an NNX object."""
    if not trees.is_module(old):
        return new
    for variable, source in zip(*(jax.tree.leaves(x, trees.is_variable) for x in (old, new)), strict=True):
        if trees.is_variable(variable):
            variable.set_raw_value(source.get_raw_value())
    return old


_WITH_DRIFT: dict[tuple[str, Shape], bool] = {}
"""For each gradient that was taken since its optimizer's `init`, by path and shape, whether one was taken at a drift.

Gradients do not show where they were taken, so this is noted as a step is traced or run.
"""


def note_gradients(grads: Any, with_drift: bool) -> None:
    """Records whether `worker_value_and_grad` took these gradients at the drifted parameters."""
    for path, grad in trees.arrays_by_path(grads).items():
        _WITH_DRIFT[path, grad.shape[1:]] = with_drift or _WITH_DRIFT.get((path, grad.shape[1:]), False)


def forget_gradients(params: Values) -> None:
    """Drops the records for these parameters, when a new optimizer state is made for them."""
    for path, x in params.items():
        _WITH_DRIFT.pop((path, x.shape), None)


def check_taken_at_drift(grads: Any) -> None:
    """Raises if `worker_value_and_grad` has made such gradients, and was never given the drifts."""
    if not all(_WITH_DRIFT.get((path, x.shape[1:]), True) for path, x in trees.arrays_by_path(grads).items()):
        raise ValueError(
            "local_steps needs gradients at each worker's own parameters, and these were taken at the shared ones; "
            "pass the optimizer's state to the function from worker_value_and_grad: grad_fn(params, batch, "
            "opt_state=state)"
        )
