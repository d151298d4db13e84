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
from jaxaccel.training import chains, optimizer
from jaxaccel.training.compressor import Round
from jaxaccel.training.exchange import Budget, Exchange, Method, Values, check_share, compressor_for
from jaxaccel.training.sites import Site
from jaxaccel.training.wire import phases
from jaxaccel.training.workers import Workers, all_finite, select


class CompressionState(NamedTuple):
    """The state of `compress_gradients`.

    Attributes:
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


chains.EXCHANGES.append(CompressionState)


class _OnNaN(enum.Enum):
    """What a gradient with NaN or Inf leads to. It depends on what follows in the chain."""

    SKIP = "all workers skip the step and return zeros, on which nothing moves"
    PASS_ON = "all workers skip the step and return NaN, so that optax.apply_if_finite skips it too"
    LEAVE_OUT = "the optimizer that follows cannot be stopped, so the step is taken without that worker's gradient"

    @classmethod
    def before(cls, links: list[chains.Link]) -> "_OnNaN":
        moving = next((link for link in links if link.may_move_on_zeros()), None)
        if moving is None:
            return cls.SKIP
        return cls.PASS_ON if isinstance(moving.state, optax.ApplyIfFiniteState) else cls.LEAVE_OUT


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

    Each worker sends `C(g + error_feedback * e)`, and keeps what that loses as its next `e`. If any worker's
    gradient holds NaN or Inf, all return zeros, count the step in the state's `skipped`, and change nothing else.

    It can also be the first link of an `optax.chain`. A later link with momentum or weight decay cannot be made to
    skip a step, so there a gradient with NaN or Inf counts as zeros, and the step is taken on those of the others.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send, indices and scales included.
      method: `"powersgd"`, `"topk"`, `"ternary"`, `"rotated"`, `"vsa"`, or a subclass of `Compressor`.
      mesh: for a jitted step. Gradients have a leading worker axis, as from `worker_value_and_grad`, and updates
        have none.
      axis_name: the workers' axis; with a mesh, by default `"data"` or its only one. Without a mesh, the
        transformation runs inside your own `shard_map`, and its state differs between workers, so it must leave
        the map with a worker axis. With neither, it shows what compression does to training, and saves nothing.
      seed: for the method's random choices. Every process must give the same.
      warmup_steps: how many steps at the start send the gradient whole.
      dense: globs over the paths of parameters that are always sent whole, out of the same budget.
      error_feedback: in [0, 1]. The default is the method's best for SGD and Adam together.
      inner: the optimizer to run on the mean, with any clipping.

    Returns:
      An optax transformation.

    >>> import jaxaccel as ja
    >>> mesh = jax.make_mesh((1,), ("data",))
    >>> params, batch = {"w": jnp.zeros((64, 64))}, jnp.ones((8, 64))
    >>> tx = compress_gradients(0.1, mesh=mesh, inner=optax.sgd(1.0))
    >>> loss, grads = ja.worker_value_and_grad(lambda p, x: (x @ p["w"]).mean(), mesh)(params, batch)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> grads["w"].shape, updates["w"].shape, round(float(updates["w"].sum()), 2)
    ((1, 64, 64), (64, 64), -64.0)
    """
    budget, workers = Budget(ratio, method, trees.as_globs(dense)), Workers.of(mesh, axis_name)
    optimizer.check_schedule(seed, warmup_steps)
    feedback = compressor_for(method).default_feedback(float(ratio)) if error_feedback is None else error_feedback
    check_share("error_feedback", feedback, zero=True)

    def init(params: Any) -> CompressionState:
        if optimizer.is_placeholder(params):
            return CompressionState._make([optimizer.OTHER] * 5)._replace(inner=inner.init(params) if inner else None)
        zeros, plan = optimizer.start(params, budget, workers)
        memory = jax.tree.map(workers.copies, zeros) if feedback and plan.groups else {}
        count, skipped, shared = jax.tree.map(workers.replicated, (jnp.int32(0), jnp.int32(0), plan.init(seed)))
        inner_state = jax.tree.map(workers.placed, inner.init(params)) if inner else None
        return CompressionState(count, skipped, shared, inner_state, memory)

    def on_worker(on_nan: _OnNaN, state: CompressionState, own: tuple[Values, Values]) -> tuple[Any, Values]:
        grads, memory = own
        if on_nan is _OnNaN.LEAVE_OUT:
            grads = select(all_finite(grads), grads, optax.tree.zeros_like(grads))
        plan = budget.fit(grads, Site.of(workers), workers.count)
        count = workers.agreed(state.step)
        round = Round(workers, count, jax.random.fold_in(jax.random.key(seed), count), feedback)

        def through(plan: Exchange, values: Values, kept: Values) -> tuple[Values, Values, Any]:
            mean, lost, shared = plan.mean(values, state.shared, round)
            mean = {path: mean[path].astype(grad.dtype) for path, grad in grads.items()}
            return (
                mean,
                workers.own(kept | {p: lost[p] for p in memory if p in lost}),
                workers.like(shared, state.shared),
            )

        def compressed() -> tuple[Values, Values, Any]:
            # A leaf that goes whole has a memory too, if the state was saved with other shards or another budget.
            values = grads | {path: grads[path] + feedback * memory[path] for path in grads if path in memory}
            return through(plan, values, optax.tree.zeros_like(memory))

        if not plan.groups or (isinstance(warmup_steps, int) and warmup_steps == 0):
            mean, lost, shared = compressed()
        else:
            whole = Exchange()
            mean, lost, shared = phases(
                count >= warmup_steps, warmup=lambda: through(whole, grads, memory), compressed=compressed
            )

        # A sum shows every worker's NaN, but a code need not.
        good = optimizer.finite_everywhere((mean, lost or grads), workers) if plan.groups else all_finite(mean)
        mean = {path: jnp.where(good, x, 0) for path, x in mean.items()}
        taken = good | (on_nan is _OnNaN.LEAVE_OUT)
        new = state._replace(
            step=state.step + taken, skipped=state.skipped + ~taken, shared=select(good, shared, state.shared)
        )
        return (mean, good, new), select(good, lost, memory)

    def step(
        on_nan: _OnNaN, extras: optimizer.Extras, arrays: Any, grads: Any, state: CompressionState, params: Any
    ) -> tuple[Any, CompressionState]:
        values = optimizer.by_path(grads)
        known = {path: x.shape[mesh is not None :] for path, x in state.memory.items()}
        optimizer.check_unsummed(values, known | optimizer.shapes_of(trees.arrays_by_path(params)), workers)
        shared, own = state._replace(inner=None, memory={}), (values, state.memory)
        (mean, good, new), memory = workers.each(functools.partial(on_worker, on_nan), shared, own)
        updates, inner_state = optimizer.as_tree(grads, mean, workers), None
        if inner:
            extra = extras.join(arrays)
            updates, inner_state = optax.with_extra_args_support(inner).update(updates, state.inner, params, **extra)
            inner_state = workers.like(inner_state, state.inner)
            updates, inner_state = select(good, (updates, inner_state), (optax.tree.zeros_like(updates), state.inner))
        if on_nan is _OnNaN.PASS_ON:
            updates = jax.tree.map(lambda x: jnp.where(good, x, jnp.nan), updates)
        return updates, new._replace(inner=inner_state, memory=memory)

    steps = {on_nan: optimizer.compiled(functools.partial(step, on_nan)) for on_nan in _OnNaN}

    def update(updates: Any, state: CompressionState, params: Any = None, **extra: Any) -> Any:
        on_nan = _OnNaN.before(optimizer.links_after("compress_gradients", workers))
        state = optimizer.resized(state, workers, "memory")
        return steps[on_nan](updates, state, params, extra if inner else {})

    return optax.GradientTransformationExtraArgs(init, update)
