"""`compress_gradients`: the workers' mean gradient, for a fraction of its bytes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.training import optimizer
from jaxaccel.training.compressor import Round
from jaxaccel.training.exchange import METHODS, Budget, Exchange, Values, check_share
from jaxaccel.training.wire import phases
from jaxaccel.training.workers import Workers, all_finite, select


class CompressionState(NamedTuple):
    """Attributes:
    step: the steps taken.
    skipped: the steps that were not, because some worker's gradient held NaN or Inf.
    shared: the method's own state.
    inner: the state of the inner optimizer, if there is one.
    memory: by path, what each worker has not sent yet.
    """

    step: jax.Array
    skipped: jax.Array
    shared: tuple[jax.Array, ...]
    inner: Any
    memory: Values


def compress_gradients(
    ratio: float,
    method: str = "powersgd",
    *,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    seed: int = 0,
    warmup_steps: int = 0,
    dense: str | Iterable[str] = (),
    error_feedback: float | None = None,
    inner: optax.GradientTransformation | None = None,
) -> optax.GradientTransformation:
    """Averages the workers' gradients through compressed messages. Put it first in the chain.

    Each worker sends `C(g + error_feedback * e)`, and keeps what that loses as its next `e`. If any worker's
    gradient holds NaN or Inf, all give zeros, count the step in the state's `skipped`, and change nothing else.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send, indices and scales included.
      method: `"powersgd"`, `"topk"`, `"ternary"` or `"vsa"`.
      mesh: for a jitted step. Gradients have a leading worker axis, as from `worker_value_and_grad`, and updates
        have none.
      axis_name: the workers' axis; with a mesh, by default `"data"` or its only one. Without a mesh, the
        transformation runs inside your own `shard_map`, and its state differs between workers, so it must leave
        the map with a worker axis. With neither, it shows what compression does to training, and saves nothing.
      seed: for the method's random choices. Every process must give the same.
      warmup_steps: how many steps at the start send the gradient whole.
      dense: globs over the paths of parameters that are always sent whole, out of the same budget.
      error_feedback: in [0, 1]. The default is the method's best for SGD and Adam together.
      inner: an optimizer to run on the mean. Unlike one that follows in a chain and gets zeros, it sits a bad step out.

    >>> import jaxaccel as ja
    >>> mesh = jax.make_mesh((1,), ("data",))
    >>> params, batch = {"w": jnp.zeros((64, 64))}, jnp.ones((8, 64))
    >>> tx = optax.chain(compress_gradients(0.1, mesh=mesh), optax.sgd(1.0))
    >>> loss, grads = ja.worker_value_and_grad(lambda p, x: (x @ p["w"]).mean(), mesh)(params, batch)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> grads["w"].shape, updates["w"].shape, round(float(updates["w"].sum()), 2)
    ((1, 64, 64), (64, 64), -64.0)
    """
    budget, workers = Budget(ratio, method, trees.as_globs(dense)), Workers.of(mesh, axis_name)
    optimizer.check_schedule(seed, warmup_steps)
    feedback = METHODS[method].feedback if error_feedback is None else error_feedback
    check_share("error_feedback", feedback, zero=True)

    def init(params: Any) -> CompressionState:
        zeros, plan = optimizer.start(params, budget, workers)
        memory = jax.tree.map(workers.copies, zeros) if feedback and plan.compressor else {}
        count, skipped, shared = jax.tree.map(workers.replicated, (jnp.int32(0), jnp.int32(0), plan.init(seed)))
        return CompressionState(count, skipped, shared, inner.init(params) if inner else None, memory)

    def on_worker(state: CompressionState, own: tuple[Values, Values]) -> tuple[Any, Values]:
        grads, memory = own
        plan, count = budget.fit(optimizer.shapes_of(grads), workers.count), workers.agreed(state.step)
        round = Round(workers, count, jax.random.fold_in(jax.random.key(seed), count), feedback)

        def through(plan: Exchange, values: Values) -> tuple[Values, Values, Any]:
            mean, lost, shared = plan.mean(values, state.shared, round)
            mean = {path: mean[path].astype(grad.dtype) for path, grad in grads.items()}
            return (
                mean,
                workers.own(memory | {p: lost[p] for p in memory if p in lost}),
                workers.like(shared, state.shared),
            )

        def compressed() -> tuple[Values, Values, Any]:
            return through(plan, grads | {p: grads[p] + feedback * memory[p] for p in plan.paths if p in memory})

        if plan.compressor is None or (isinstance(warmup_steps, int) and warmup_steps == 0):
            mean, lost, shared = compressed()
        else:
            whole = Exchange((), None)
            mean, lost, shared = phases(
                count >= warmup_steps, warmup=lambda: through(whole, grads), compressed=compressed
            )

        # A sum shows every worker's NaN, but a code need not.
        good = (
            all_finite(mean) if plan.compressor is None else optimizer.finite_everywhere((mean, lost or grads), workers)
        )
        mean = {path: jnp.where(good, x, 0) for path, x in mean.items()}
        new = state._replace(
            step=state.step + good, skipped=state.skipped + ~good, shared=select(good, shared, state.shared)
        )
        return (mean, good, new), select(good, lost, memory)

    def update(grads: Any, state: CompressionState, params: Any, **extra: Any) -> tuple[Any, CompressionState]:
        values = optimizer.by_path(grads)
        known = {path: x.shape[mesh is not None :] for path, x in state.memory.items()}
        optimizer.check_unsummed(values, known | optimizer.shapes_of(trees.arrays_by_path(params)), workers)
        shared, own = state._replace(inner=None, memory={}), (values, state.memory)
        (mean, good, new), memory = workers.each(on_worker, shared, own)
        updates, inner_state = optimizer.as_tree(grads, mean, workers), None
        if inner:
            updates, inner_state = optax.with_extra_args_support(inner).update(updates, state.inner, params, **extra)
            inner_state = workers.like(inner_state, state.inner)
            updates, inner_state = select(good, (updates, inner_state), (optax.tree.zeros_like(updates), state.inner))
        return updates, new._replace(inner=inner_state, memory=memory)

    return optimizer.transformation(init, update)
