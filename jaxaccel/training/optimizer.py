"""What `compress_gradients` and `local_steps` share as optax transformations: checks, jitting and flattening trees."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxaccel.display.terminal import printable, warn
from jaxaccel.formats import trees
from jaxaccel.kernels.checks import check_count
from jaxaccel.training import chains, sites
from jaxaccel.training.compressor import Shape
from jaxaccel.training.exchange import Budget, Exchange, Values, full_precision
from jaxaccel.training.workers import Workers, all_finite

MAX_SEED = 2**32 - 1
"""By default, `jax.random.key` drops the bits above these."""
MAX_WARMUP_STEPS = 2**31 - 1
"""Steps are counted in an int32."""
NOT_PARAMS: Any = 0
"""For `optax.tree.map_params`, stands for a part of a state that does not have the parameters' structure."""


def check_schedule(seed: Any, warmup_steps: Any) -> None:
    """Checks `seed` and `warmup_steps`. Either may be an array, as `optax.inject_hyperparams` makes them."""
    for name, value, most in (("seed", seed, MAX_SEED), ("warmup_steps", warmup_steps, MAX_WARMUP_STEPS)):
        if not isinstance(value, jax.Array):
            check_count(name, value, least=0, most=most)


def check_optimizer(name: str, optimizer: Any) -> None:
    """Raises `TypeError` unless `optimizer` has the two functions of an optax transformation."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"{name} must be an optax transformation, such as optax.adamw(1e-3), not {optimizer!r:.80}")


def by_path(tree: Any) -> Values:
    """Returns the leaves that are not empty, by path. Such a state has no boxes or empty arrays to trouble Orbax."""
    values = {}
    for path, leaf in zip(trees.paths(tree), trees.flatten(tree)[0], strict=True):
        leaf = jnp.asarray(leaf) if isinstance(leaf, float | complex) else leaf
        if trees.is_packed(leaf) or not trees.is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            kind = "packed" if trees.is_packed(leaf) else getattr(leaf, "dtype", f"a {type(leaf).__name__}")
            raise TypeError(f"{printable(path)} is {kind}, and only arrays of floats can be averaged; leave it out")
        if path in values:
            raise ValueError(f"two parameters have the path {path!r}; rename one of their keys")
        if math.prod(jnp.shape(leaf)):
            values[path] = leaf
    return dict(sorted(values.items()))


def finite_everywhere(tree: Any, workers: Workers) -> jax.Array:
    """Returns whether no worker's tree holds NaN or Inf. Each worker sends one word."""
    return workers.sum(workers.as_varying(1 - all_finite(tree).astype(jnp.float32))) == 0


def check_unsummed(grads: Values, shapes: Mapping[str, Shape], workers: Workers) -> None:
    """Raises for gradients that were summed over the workers already. `shapes` holds the known parameters' shapes."""
    for path, grad in grads.items():
        name = printable(path)
        if workers.mesh is not None:
            expected = (workers.count, *shapes.get(path, grad.shape[1:]))
            if grad.shape != expected:
                raise ValueError(
                    f"the gradient of {name} is {list(grad.shape)}, not {list(expected)} with one for each worker, so "
                    "it was summed already and nothing would be saved. Take it with worker_value_and_grad, and put "
                    "optax.MultiSteps after this transformation, not around it."
                )
        elif workers.axis is not None and workers.varies(workers.index) and not workers.varies(grad):
            raise ValueError(
                f"the gradient of {name} does not vary over {workers.axis!r}, so it was summed already and nothing "
                f"would be saved. Differentiate at jax.lax.pcast(params, {workers.axis!r}, to='varying')."
            )
        elif grad.shape != shapes.get(path, grad.shape):
            raise ValueError(
                f"the gradient of {name} is {list(grad.shape)}, not {list(shapes[path])}; for those of "
                "worker_value_and_grad, give mesh="
            )


def zeros_and_plan(params: Any, budget: Budget, workers: Workers) -> tuple[Values, Exchange]:
    """Warns of setups that save nothing, and returns float32 zeros like each leaf and the plan, for `init`."""
    if workers.axis is None and jax.device_count() > 1:
        warn(
            "with neither mesh nor axis_name, gradients are compressed after JAX has summed them over the devices, "
            "so nothing is saved"
        )
    leaves = by_path(params)
    if split := next((path for path, x in leaves.items() if workers.splits(x)), None):
        warn(f"{split} is sharded over the workers, so each step gathers it, uncompressed")
    if gathered := next((path for path, x in leaves.items() if workers.would_gather(x)), None):
        warn(
            f"{gathered} is sharded over an explicit axis of a mesh that also has automatic ones, so JAX gathers it "
            "inside each worker in each step; give all axes the same type"
        )
    sites.note_shardings(workers, leaves)
    zeros = {path: jnp.zeros_like(x, full_precision(x)) for path, x in leaves.items()}
    # Outside the caller's shard_map the number of workers is not known yet, and one needs the least.
    return zeros, budget.fit(zeros, sites.Site.of(workers), 1 if workers.mesh is None else workers.count)


def is_placeholder(params: Any) -> bool:
    """Whether `optax.tree.map_params` is calling `init`, to learn where a state holds copies of the parameters."""
    given: list[Any] = []
    optax.tree.map_params(given.append, None, None)
    return isinstance(params, type(given[0]))


def links_after(name: str, workers: Workers) -> list[chains.Link]:
    """Returns the links that follow the running transformation in its chains. Raises if any comes before it."""
    before, after = chains.neighbours()
    if before and workers.axis is not None and workers.count > 1:
        raise ValueError(
            f"{name} must come first in its optax.chain: a transformation before it, such as clipping, would get each "
            "worker's own gradient and not their mean. Move that after it, or into its inner optimizer"
        )
    return after


@dataclasses.dataclass(frozen=True)
class ExtraArgs:
    """The static part of an update's extra arguments.

    Attributes:
      structure: the tree structure of all the extra arguments.
      static_leaves: their leaves, with None in place of each array and number.
    """

    structure: Any
    static_leaves: tuple[Any, ...]

    @classmethod
    def split(cls, extra: Mapping[str, Any]) -> tuple["ExtraArgs", dict[int, Any]]:
        """Returns the static part, and the arrays and numbers by their indices among the leaves."""
        leaves, structure = jax.tree.flatten(dict(extra))
        arrays = {n: x for n, x in enumerate(leaves) if trees.is_array(x) or type(x) in (int, float, complex)}
        return cls(structure, tuple(None if n in arrays else x for n, x in enumerate(leaves))), arrays

    def merge(self, arrays: Mapping[int, Any]) -> dict[str, Any]:
        """Undoes `split`, and returns the extra arguments."""
        return dict(jax.tree.unflatten(self.structure, [arrays.get(n, x) for n, x in enumerate(self.static_leaves)]))

    @property
    def is_cacheable(self) -> bool:
        """Whether a program that was compiled for these may be reused. A function may close over changing values."""
        return all(x is None or isinstance(x, str | bool | enum.Enum) for x in self.static_leaves)


def jit_update(step: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `step(extras, arrays, grads, state, params)`, whose `shard_map` would otherwise compile on each call.

    Returns:
      A function of the gradients, the state, the parameters and a dictionary of extra arguments.
    """
    jitted = jax.jit(step, static_argnums=0)

    def update(grads: Any, state: Any, params: Any, extra: Mapping[str, Any]) -> Any:
        params = jax.tree.map(lambda x: None if callable(x) else x, params)  # An Equinox model holds functions.
        extras, arrays = ExtraArgs.split(extra)
        bound = functools.partial(jitted, extras) if extras.is_cacheable else jax.jit(functools.partial(step, extras))
        return bound(arrays, grads, state, params)

    return update


def shapes_of(values: Values) -> dict[str, Shape]:
    """Returns the shape of each leaf, by path."""
    return {path: jnp.shape(x) for path, x in values.items()}


def as_tree(like: Any, values: Values, workers: Workers) -> Any:
    """Undoes `by_path`: returns `values` in the structure and dtypes of the gradients `like`."""
    leaves, structure = trees.flatten(like)
    worker_axes = 0 if workers.mesh is None else 1
    return structure.unflatten(
        [
            values[path].astype(x.dtype) if path in values else jnp.zeros(x.shape[worker_axes:], x.dtype)
            for path, x in zip(trees.paths(like), leaves, strict=True)
        ]
    )
