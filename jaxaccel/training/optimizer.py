"""What `compress_gradients` and `local_steps` share as optax transformations: from trees to values by path and back."""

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

LARGEST_SEED = 2**32 - 1
"""By default, `jax.random.key` drops the higher bits."""
LONGEST_WARMUP = 2**31 - 1
"""Steps are counted in an int32."""
OTHER: Any = 0
"""For `optax.tree.map_params`, stands for a part of a state that does not have the parameters' structure."""


def check_schedule(seed: Any, warmup_steps: Any) -> None:
    """Either may be an array, as `optax.inject_hyperparams` makes them."""
    for name, value, most in (("seed", seed, LARGEST_SEED), ("warmup_steps", warmup_steps, LONGEST_WARMUP)):
        if not isinstance(value, jax.Array):
            check_count(name, value, least=0, most=most)


def by_path(tree: Any) -> Values:
    """The leaves that have values. A state that is kept like this has no boxes and nothing empty to trouble Orbax."""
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
    return workers.sum(workers.own(1 - all_finite(tree).astype(jnp.float32))) == 0


def check_unsummed(grads: Values, shapes: Mapping[str, Shape], workers: Workers) -> None:
    """Raises for gradients that are not each worker's own. `shapes` holds those of the parameters that are known."""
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


def start(params: Any, budget: Budget, workers: Workers) -> tuple[Values, Exchange]:
    """For `init`: float32 zeros in the shape of each leaf, and the plan."""
    if workers.axis is None and jax.device_count() > 1:
        warn(
            "with neither mesh nor axis_name, gradients are compressed after JAX has summed them over the devices, "
            "so nothing is saved"
        )
    leaves = by_path(params)
    if split := next((path for path, x in leaves.items() if workers.splits(x)), None):
        warn(f"{split} is sharded over the workers, so each step gathers it, uncompressed")
    if gathered := next((path for path, x in leaves.items() if workers.gathers(x)), None):
        warn(
            f"{gathered} is sharded over an explicit axis of a mesh that also has automatic ones, so JAX gathers it "
            "inside each worker in each step; give all axes the same type"
        )
    sites.note_shardings(workers, leaves)
    zeros = {path: jnp.zeros_like(x, full_precision(x)) for path, x in leaves.items()}
    # Outside the caller's shard_map the number of workers is not known yet, and one needs the least.
    return zeros, budget.fit(zeros, sites.Site.of(workers), 1 if workers.mesh is None else workers.count)


def resized(state: Any, workers: Workers, *fields: str) -> Any:
    """Returns a state of any number of workers as that of these. The last of their own `fields` shows the number."""
    if workers.mesh is None:
        return state
    fits = all(len(x) == workers.count for x in jax.tree.leaves(getattr(state, fields[-1])))
    # Without error feedback, only the mesh that a state is on shows the number.
    if fits and not workers.were_others(state.step):
        return state
    state = jax.tree.map(workers.brought, state)
    return state._replace(**{field: workers.resized(getattr(state, field)) for field in fields})


def is_placeholder(params: Any) -> bool:
    """Whether `optax.tree.map_params` is calling `init`, to learn where a state holds copies of the parameters."""
    given: list[Any] = []
    optax.tree.map_params(given.append, None, None)
    return isinstance(params, type(given[0]))


def links_after(name: str, workers: Workers) -> list[chains.Link]:
    """Returns what follows the running transformation in its chains. Raises if anything comes before it."""
    before, after = chains.neighbours()
    if before and workers.axis is not None and workers.count > 1:
        raise ValueError(
            f"{name} must come first in its optax.chain: a transformation before it, such as clipping, would get each "
            "worker's own gradient and not their mean. Move that after it, or into its inner optimizer"
        )
    return after


@dataclasses.dataclass(frozen=True)
class Extras:
    """The extra arguments of an update, without their arrays and numbers."""

    structure: Any
    others: tuple[Any, ...]

    @classmethod
    def split(cls, extra: Mapping[str, Any]) -> tuple["Extras", dict[int, Any]]:
        """Also returns the arrays and numbers, by their places among the leaves."""
        leaves, structure = jax.tree.flatten(dict(extra))
        arrays = {n: x for n, x in enumerate(leaves) if trees.is_array(x) or type(x) in (int, float, complex)}
        return cls(structure, tuple(None if n in arrays else x for n, x in enumerate(leaves))), arrays

    def join(self, arrays: Mapping[int, Any]) -> dict[str, Any]:
        return dict(jax.tree.unflatten(self.structure, [arrays.get(n, x) for n, x in enumerate(self.others)]))

    @property
    def never_change(self) -> bool:
        """Whether a compiled program may be used again for them. A function may read what has changed since."""
        return all(x is None or isinstance(x, str | bool | enum.Enum) for x in self.others)


def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `step(extras, arrays, grads, state, params)` jitted, as a `shard_map` would compile on each call."""
    jitted = jax.jit(step, static_argnums=0)

    def update(grads: Any, state: Any, params: Any, extra: Mapping[str, Any]) -> Any:
        params = jax.tree.map(lambda x: None if callable(x) else x, params)  # An Equinox model holds functions.
        extras, arrays = Extras.split(extra)
        bound = functools.partial(jitted, extras) if extras.never_change else jax.jit(functools.partial(step, extras))
        return bound(arrays, grads, state, params)

    return update


def shapes_of(values: Values) -> dict[str, Shape]:
    return {path: jnp.shape(x) for path, x in values.items()}


def as_tree(like: Any, values: Values, workers: Workers) -> Any:
    """`values` in the structure and dtypes of the gradients `like`."""
    leaves, structure = trees.flatten(like)
    lead = workers.mesh is not None
    return structure.unflatten(
        [
            values[path].astype(x.dtype) if path in values else jnp.zeros(x.shape[lead:], x.dtype)
            for path, x in zip(trees.paths(like), leaves, strict=True)
        ]
    )
