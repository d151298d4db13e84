"""`worker_value_and_grad`: each worker's own gradient, before JAX sums them."""

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.tracing import calls, jaxprs
from jaxaccel.tracing.trainable import Slot, Trainable
from jaxaccel.training import combine
from jaxaccel.training.local import drift_in
from jaxaccel.training.workers import Workers


def worker_value_and_grad(
    loss_fn: Callable[..., Any],
    mesh: Mesh,
    *,
    has_aux: bool = False,
    axis_name: str | None = None,
    wrt: Any = nnx.Param,
    replicated: int | str | Iterable[int | str] = (),
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad` or `nnx.value_and_grad`, but the gradients have a leading axis of workers.

    Each worker runs `loss_fn(params, *args, **kwargs)` on its part of the batch. So the batch and random keys must be
    arguments, not closed over. Arrays after `params` are split along their first axis. Scalars and NNX objects go to
    every worker, and each folds its number into keys. Python's numbers are static. Other mesh axes stay sharded.

    The loss and floats in `aux` are averaged, so they should be means over examples, not sums. Integer counts are
    summed, and values for each example are joined. Batch statistics are averaged, and `nnx.metrics` add up.

    With `local_steps`, pass the optimizer's state to each call as `opt_state=`.

    Args:
      axis_name: the workers' axis; by default `"data"`, or the mesh's only one.
      wrt: the filter of an NNX module's variables to differentiate.
      replicated: the numbers or names of arguments that are no batch, and that every worker gets as they are.
    """
    if mesh is None:
        raise TypeError("worker_value_and_grad needs a mesh; inside shard_map or on one device, use jax.value_and_grad")
    workers = Workers.of(mesh, axis_name)
    named = [replicated] if isinstance(replicated, int | str) else list(replicated)
    whole = calls.Statics.of(
        loss_fn, [x for x in named if isinstance(x, int) and x], [x for x in named if isinstance(x, str)]
    )

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(frame: calls.Frame, arrays: list[Any], drift: dict[str, jax.Array]) -> tuple[Any, Any, Any]:
        return _Call(loss_fn, frame, arrays, wrt, whole, workers).run(arrays, drift, has_aux)

    def value_and_grad(params: Any, /, *args: Any, opt_state: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        trees.check_acyclic(params)
        arrays, frame = calls.take_apart((params, *args), kwargs, None)
        value, grads, changes = jitted(frame, arrays, drift_in(opt_state))
        calls.set_variables(((params, *args), kwargs), changes)
        return value, grads

    return value_and_grad


class _Call:
    """Which arrays of a call are trained, split or keys, by their numbers."""

    def __init__(
        self, loss_fn: Any, frame: calls.Frame, arrays: list[Any], wrt: Any, whole: calls.Statics, workers: Workers
    ) -> None:
        self._workers, self._frame = workers, frame
        self._loss = jax.jit(functools.partial(calls.run_pure, loss_fn, frame))
        args, kwargs = frame.unflatten(arrays)
        self._trainable = Trainable(args[0], wrt)
        args, kwargs = frame.unflatten([Slot(number) for number in range(len(arrays))])
        held = set(_numbers([args[0], *filter(_is_nnx, jax.tree.leaves((args, kwargs), _is_nnx))]))
        given: dict[int, str] = {}
        for name, argument in (*enumerate(args), *kwargs.items()):
            if name not in (whole.names if isinstance(name, str) else whole.numbers):
                given |= {n: f"argument {name} {path}".strip() for n, path in _numbers(argument).items()}
        given = {n: name for n, name in given.items() if not trees.is_packed(arrays[n])}
        keys = [n for n in given if combine.is_key(arrays[n]) or _may_be_raw_key(arrays[n])]
        sizes = {n: arrays[n].shape[0] for n in given if n not in held and arrays[n].ndim}
        size = self._batch_size({given[n]: size for n, size in sizes.items() if n not in keys})
        self._split = [n for n in sizes if sizes[n] == size and not _may_be_raw_key(arrays[n])]
        self._keys = [n for n in keys if n not in self._split]
        if not self._split and workers.count > 1:
            warnings.warn(
                "the loss function was given no batch to split; if it closes over one, every worker gathers and "
                "computes all of it, so pass the batch as an argument",
                stacklevel=2,
            )

    def _batch_size(self, sizes: dict[str, int]) -> int | None:
        names = collections.defaultdict(list)
        for name, size in sizes.items():
            names[size].append(name)
        if len(names) > 1:
            found = ", ".join(f"{size} in {names[size][0]}" for size in list(names)[:3])
            raise ValueError(
                f"arrays after the parameters are split along their first axis, but its size is {found}; name the "
                "arguments that are no batch in replicated="
            )
        for size, (name, *_) in names.items():
            if size == 0 or size % self._workers.count:
                raise ValueError(
                    f"{name} has {size} examples, which {self._workers.count} workers cannot share equally"
                )
        return next(iter(names), None)

    def run(self, arrays: list[Any], drift: dict[str, jax.Array], has_aux: bool) -> tuple[Any, Any, Any]:
        trained, workers = self._trainable.numbers, self._workers
        number_of = dict(zip(self._trainable.paths, trained, strict=True))
        if strangers := drift.keys() - number_of.keys():
            raise ValueError(f"opt_state holds a drift for {min(strangers)}, which is not among the trained parameters")
        axes: dict[int, int] = {}
        structure: Any = None

        def on_worker(shared: dict[int, Any], own: tuple[dict[int, Any], dict[int, Any]]) -> tuple[Any, Any]:
            nonlocal structure
            batch, drifts = own
            given = [x for _, x in sorted((shared | batch).items())]
            local = list(given)
            for number in self._keys:
                local[number] = _folded(local[number], workers.index)
            for number, x in drifts.items():
                local[number] = (local[number] + x[0]).astype(local[number].dtype)

            def loss(*leaves: jax.Array) -> tuple[jax.Array, Any]:
                moving = dict(zip(trained, leaves, strict=True))
                result = self._loss(*(moving.get(number, x) for number, x in enumerate(local)))
                if has_aux and not (isinstance(result[0], tuple | list) and len(result[0]) == 2):
                    raise TypeError("with has_aux=True, the loss function must return a pair: (loss, aux)")
                return result[0][0] if has_aux else result[0], result

            (_, result), grads = jax.value_and_grad(lambda xs: loss(*xs), has_aux=True)([local[n] for n in trained])
            leaves, structure = jax.tree.flatten(result)
            doubled = [jnp.concatenate([x, x]) if n in self._split else x for n, x in enumerate(local)]
            axes.update(self._example_axes(doubled, leaves))
            joined = {number: jnp.moveaxis(leaves[number], axis, 0) for number, axis in axes.items()}
            return self._combined(given, local, doubled, drifts, result, axes), (joined, [grad[None] for grad in grads])

        shared = {number: x for number, x in enumerate(arrays) if number not in self._split}
        own = {number: arrays[number] for number in self._split}, {number_of[path]: x for path, x in drift.items()}
        combined, (joined, grads) = workers.run(on_worker, shared, own)
        leaves = combined | {number: jnp.moveaxis(x, 0, axes[number]) for number, x in joined.items()}
        value, changes = jax.tree.unflatten(structure, [x for _, x in sorted(leaves.items())])
        return value, self._trainable.tree(grads), changes

    def _example_axes(self, doubled: list[Any], leaves: list[Any]) -> dict[int, int]:
        """The axis of each result that grows with the batch."""
        if not any(leaf.ndim for leaf in leaves):
            return {}
        axes: dict[int, int] = {}
        for number, (small, large) in enumerate(
            zip(leaves, jax.tree.leaves(jax.eval_shape(self._loss, *doubled)), strict=True)
        ):
            grown = [axis for axis, size in enumerate(small.shape) if large.shape[axis] != size]
            if grown and (len(grown) > 1 or large.shape[grown[0]] != 2 * small.shape[grown[0]]):
                raise ValueError(
                    f"a result of shape {list(small.shape)} relates examples that are on different workers"
                )
            axes |= dict.fromkeys([number], grown[0]) if grown else {}
        return axes

    def _combined(
        self, given: list[Any], local: list[Any], doubled: list[Any], drifts: Any, result: Any, joined: dict[int, int]
    ) -> dict[int, Any]:
        """One value for each leaf of the result that is not joined. What cannot differ between workers is not sent."""
        workers, (value, changes) = self._workers, result
        own, jaxpr = {*self._split, *self._keys, *drifts}, jax.make_jaxpr(self._loss)(*local)
        if any(combine.is_key(v.aval) or _may_be_raw_key(v.aval) for v in jaxprs.constants(jaxpr)):
            warnings.warn("the loss function closes over a key, so all workers draw alike; pass it in", stacklevel=2)
        differs = iter(jaxprs.dependents(jaxpr, [n in own for n, x in enumerate(local) for _ in jax.tree.leaves(x)]))
        larger = functools.cache(lambda: jax.tree.leaves(self._loss(*doubled)))

        def returned(number: int, x: jax.Array, differs: bool) -> jax.Array:
            if differs:
                return combine.returned(x, workers)
            # A count of examples is the same on each worker, and grows with the batch. A step number does not.
            return x + (workers.count - 1) * (larger()[number] - x) if jnp.issubdtype(x.dtype, jnp.integer) else x

        leaves = [(n, x, next(differs)) for n, x in enumerate(jax.tree.leaves(value))]
        found = {n: returned(n, x, differ) for n, x, differ in leaves if n not in joined}
        variables, drifting = calls.variables(self._frame.unflatten(given)), {id(given[n]) for n in drifts}
        places = itertools.count(len(leaves))
        for number in sorted(changes):
            before = jax.tree.leaves(variables[number].get_raw_value())
            for new, old in zip(jax.tree.leaves(changes[number]), before, strict=True):
                place, differ = next(places), next(differs)
                # NNX's transformations set every variable, but a drift must stay apart from its parameter.
                if place not in joined:
                    found[place] = (
                        old if id(old) in drifting else combine.state(variables[number], new, old, differ, workers)
                    )
        return found


def _numbers(tree: Any) -> dict[int, str]:
    pairs = jax.tree.leaves_with_path(tree)
    return {slot.number: trees.spell(keys) for keys, slot in pairs if isinstance(slot, Slot)}


def _is_nnx(node: Any) -> bool:
    return trees.is_module(node) or trees.is_variable(node)


def _may_be_raw_key(x: Any) -> bool:
    """As from `jax.random.PRNGKey`."""
    return bool(x.shape == (2,) and x.dtype == jnp.uint32)


def _folded(keys: jax.Array, worker: jax.Array) -> jax.Array:
    fold: Callable[[jax.Array], jax.Array] = functools.partial(jax.random.fold_in, data=worker)
    for _ in range(keys.ndim if combine.is_key(keys) else 0):
        fold = jax.vmap(fold)
    return fold(keys)
