"""`compress_gradients`: the workers' mean gradient, for a fraction of its bytes."""

import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.training import chains, optimizer, resizing
from jaxaccel.training.compressor import Round
from jaxaccel.training.exchange import Budget, Exchange, Method, Values, check_fraction, compressor_for
from jaxaccel.training.sites import Site
from jaxaccel.training.wire import phases
from jaxaccel.training.workers import Workers, all_finite, select


class CompressionState(NamedTuple):
    """The state of `compress_gradients`.

    Attributes:
      step: the number of steps taken.
      skipped: the number of steps that were skipped, because some worker's gradient held NaN or Inf.
      shared: the compressor's state, which is the same on all workers.
      inner: the state of the inner optimizer, if there is one.
      memory: each worker's compression error for error feedback, by path.
    """

    step: jax.Array
    skipped: jax.Array
    shared: tuple[jax.Array, ...]
    inner: Any
    memory: Values


chains.EXCHANGES.append(CompressionState)


class _OnNaN(enum.Enum):
    """What a gradient with NaN or Inf leads to. It depends on what follows in the chain."""

    SKIP = "all workers skip the step and return zeros, on which nothing moves"
    PASS_ON = "all workers skip the step and return NaN, so that optax.apply_if_finite skips it too"
    LEAVE_OUT = "the optimizer that follows cannot be stopped, so the step is taken without that worker's gradient"

    @classmethod
    def before(cls, links: list[chains.Link]) -> "_OnNaN":
        """Returns the policy for a transformation that these links follow."""
        first_updating = next((link for link in links if link.may_update_on_zeros()), None)
        if first_updating is None:
            return cls.SKIP
        return cls.PASS_ON if isinstance(first_updating.state, optax.ApplyIfFiniteState) else cls.LEAVE_OUT


def compress_gradients(
    ratio: float,
    method: Method = "powersgd",
    *,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    seed: int = 0,
    warmup_steps: int = 0,
    dense: str | Iterable[str] = (),
    error_feedback: float | None = None,
    inner: optax.GradientTransformation | None = None,
) -> optax.GradientTransformation:
    """Averages the workers' gradients through compressed messages. Give it your optimizer as `inner`.

    Each worker sends `C(g + error_feedback * e)`, where `C` is the compressor and `g` its gradient, and keeps the
    compression error as its next `e`. If any worker's gradient holds NaN or Inf, all return zeros, count the step in
    the state's `skipped`, and change nothing else.

    It can also be the first link of an `optax.chain`. A later link with momentum or weight decay cannot be made to
    skip a step, so there a gradient with NaN or Inf counts as zeros, and the step is taken on those of the others.

    Args:
      ratio: the fraction of the float32 gradient's bytes that a worker may send, indices and scales included.
      method: the name of a built-in method, or a subclass of `Compressor`.
      mesh: the devices of a jitted step. Gradients then have a leading worker axis, as from `worker_value_and_grad`,
        and updates have none.
      axis_name: the workers' axis. With a mesh, the default is `"data"` or the mesh's only axis. Without a mesh, the
        transformation runs inside your own `shard_map`, and its state differs between workers, so it must leave
        the map with a worker axis. With neither, it shows what compression does to training, and saves nothing.
      seed: the seed of the method's random choices. Every process must pass the same.
      warmup_steps: how many steps at the start send the gradient uncompressed.
      dense: globs for the paths of parameters that are always sent uncompressed, out of the same budget.
      error_feedback: the fraction of the compression error that is added to the next gradient, from 0 to 1. The
        default is the method's best for SGD and Adam together.
      inner: the optimizer to run on the mean, with any clipping.

    Returns:
      An optax transformation.

    Raises:
      ValueError: if an argument is out of range, the method is unknown, or the mesh lacks the axis. `init` raises it
        if the parameters cannot fit `ratio`. `update` raises it if the gradients were summed already, or if another
        link comes first in the chain.
      TypeError: if `ratio`, `error_feedback` or `mesh` is not static, a glob is not a string, or `inner` is not an
        optax transformation. `init` raises it for a leaf that is not a float.

    Examples:
      >>> import jaxaccel as ja
      >>> mesh = jax.make_mesh((1,), ("data",))
      >>> params = {"w": jnp.zeros((64, 64))}
      >>> tx = ja.compress_gradients(0.1, mesh=mesh, inner=optax.sgd(1.0))
      >>> value_and_grad = ja.worker_value_and_grad(lambda p, x: (x @ p["w"]).mean(), mesh)
      >>> loss, grads = value_and_grad(params, jnp.ones((8, 64)))
      >>> updates, state = tx.update(grads, tx.init(params), params)
      >>> grads["w"].shape, updates["w"].shape, round(float(updates["w"].sum()), 2)
      ((1, 64, 64), (64, 64), -64.0)
    """
    budget = Budget(ratio, method, trees.as_globs("dense", dense))
    workers = Workers.of(mesh, axis_name)
    optimizer.check_schedule(seed, warmup_steps)
    if inner is not None:
        optimizer.check_optimizer("inner", inner)
    feedback = compressor_for(method).default_feedback(float(ratio)) if error_feedback is None else error_feedback
    check_fraction("error_feedback", feedback, zero=True)

    def init(params: Any) -> CompressionState:
        if optimizer.is_placeholder(params):
            return CompressionState._make([optimizer.NOT_PARAMS] * 5)._replace(
                inner=inner.init(params) if inner else None
            )
        zeros, plan = optimizer.zeros_and_plan(params, budget, workers)
        memory = jax.tree.map(workers.copy_per_worker, zeros) if feedback and plan.groups else {}
        count, skipped, shared = jax.tree.map(workers.replicated, (jnp.int32(0), jnp.int32(0), plan.init(seed)))
        inner_state = jax.tree.map(workers.placed, inner.init(params)) if inner else None
        return CompressionState(count, skipped, shared, inner_state, memory)

    def on_worker(on_nan: _OnNaN, state: CompressionState, per_worker: tuple[Values, Values]) -> tuple[Any, Values]:
        grads, memory = per_worker
        if on_nan is _OnNaN.LEAVE_OUT:
            grads = select(all_finite(grads), grads, optax.tree.zeros_like(grads))
        plan = budget.fit(grads, Site.of(workers), workers.count)
        count = workers.as_invariant(state.step)
        round = Round(workers, count, jax.random.fold_in(jax.random.key(seed), count), feedback)

        def exchange(plan: Exchange, values: Values, default_memory: Values) -> tuple[Values, Values, Any]:
            mean, errors, shared = plan.mean(values, state.shared, round)
            mean = {path: mean[path].astype(grad.dtype) for path, grad in grads.items()}
            new_memory = default_memory | {path: errors[path] for path in memory if path in errors}
            return mean, workers.as_varying(new_memory), workers.cast_like(shared, state.shared)

        def compressed() -> tuple[Values, Values, Any]:
            # An uncompressed leaf has a memory too, if the state was saved with other shards or another budget.
            values = grads | {path: grads[path] + feedback * memory[path] for path in grads if path in memory}
            return exchange(plan, values, optax.tree.zeros_like(memory))

        if not plan.groups or (isinstance(warmup_steps, int) and warmup_steps == 0):
            mean, errors, shared = compressed()
        else:
            mean, errors, shared = phases(
                count >= warmup_steps, warmup=lambda: exchange(Exchange(), grads, memory), compressed=compressed
            )

        # A plain sum shows every worker's NaN, but a compressed message may hide it.
        is_finite = optimizer.finite_everywhere((mean, errors or grads), workers) if plan.groups else all_finite(mean)
        mean = {path: jnp.where(is_finite, x, 0) for path, x in mean.items()}
        is_taken = is_finite | (on_nan is _OnNaN.LEAVE_OUT)
        new_state = state._replace(
            step=state.step + is_taken,
            skipped=state.skipped + ~is_taken,
            shared=select(is_finite, shared, state.shared),
        )
        return (mean, is_finite, new_state), select(is_finite, errors, memory)

    def step(
        on_nan: _OnNaN, extras: optimizer.ExtraArgs, arrays: Any, grads: Any, state: CompressionState, params: Any
    ) -> tuple[Any, CompressionState]:
        values = optimizer.by_path(grads)
        worker_axes = 0 if mesh is None else 1
        memory_shapes = {path: x.shape[worker_axes:] for path, x in state.memory.items()}
        optimizer.check_unsummed(values, memory_shapes | optimizer.shapes_of(trees.arrays_by_path(params)), workers)
        shared = state._replace(inner=None, memory={})
        per_worker = values, state.memory
        average = functools.partial(on_worker, on_nan)
        (mean, is_finite, new_state), memory = workers.run_unstacked(average, shared, per_worker)
        updates = optimizer.as_tree(grads, mean, workers)
        inner_state = None
        if inner:
            extra = extras.merge(arrays)
            updates, inner_state = optax.with_extra_args_support(inner).update(updates, state.inner, params, **extra)
            inner_state = workers.cast_like(inner_state, state.inner)
            updates = select(is_finite, updates, optax.tree.zeros_like(updates))
            inner_state = select(is_finite, inner_state, state.inner)
        if on_nan is _OnNaN.PASS_ON:
            updates = jax.tree.map(lambda x: jnp.where(is_finite, x, jnp.nan), updates)
        return updates, new_state._replace(inner=inner_state, memory=memory)

    steps = {on_nan: optimizer.jit_update(functools.partial(step, on_nan)) for on_nan in _OnNaN}

    def update(updates: Any, state: CompressionState, params: Any = None, **extra: Any) -> Any:
        on_nan = _OnNaN.before(optimizer.links_after("compress_gradients", workers))
        state = resizing.resize_state(state, workers, "memory")
        return steps[on_nan](updates, state, params, extra if inner else {})

    return optax.GradientTransformationExtraArgs(init, update)
