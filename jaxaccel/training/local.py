"""`local_steps`: workers train apart, and now and then average how far they have drifted."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.kernels.checks import check_count
from jaxaccel.training import chains, optimizer, periods, rates, relocation
from jaxaccel.training.compressor import Round
from jaxaccel.training.exchange import Budget, Method, Values
from jaxaccel.training.periods import LocalState
from jaxaccel.training.sites import Site
from jaxaccel.training.wire import phases
from jaxaccel.training.workers import STATIC, Workers, select

chains.EXCHANGES.append(LocalState)

InnerUpdate = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
"""From the arrays that it needs besides, the gradients, the state and the parameters to the updates and the state."""


def local_steps(
    inner: optax.GradientTransformation,
    steps: int,
    ratio: float | None = None,
    method: Method = "ternary",
    *,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    outer: optax.GradientTransformation | None = None,
    seed: int = 0,
    warmup_steps: int = 0,
    dense: str | Iterable[str] = (),
    catch_up: bool = False,
) -> optax.GradientTransformation:
    """A whole optimizer in the manner of DiLoCo (Douillard et al., 2023), which exchanges once in `steps` steps.

    Each worker runs `inner` on its own gradients, and adds the result to its drift. The updates are zeros until the
    last step of a period. Then `outer` takes the compressed mean of the drifts as a negative gradient, and each
    worker keeps as its drift only what compression lost. Call `end_period` when the run ends.

    Gradients are taken at the parameters plus the drift, so pass the state to the function from
    `worker_value_and_grad` as `opt_state=`. If any worker's gradient holds NaN or Inf, all skip the step.

    Args:
      inner: the optimizer that you would use anyway.
      steps: the length of a period.
      ratio: the share of the float32 gradient's bytes that a worker may send per step, on average over a period.
        The default, `1 / steps`, leaves the drifts uncompressed.
      method: as for `compress_gradients`.
      mesh: as for `compress_gradients`.
      axis_name: as for `compress_gradients`. Inside your own `shard_map`, add `state.drift[path]` to each parameter
        before you differentiate.
      outer: by default SGD, with more Nesterov momentum for longer periods. It gets a dictionary of leaves by path.
      seed: as for `compress_gradients`.
      warmup_steps: how many steps at the start are plain data parallelism with `inner`.
      dense: as for `compress_gradients`.
      catch_up: whether to scale the updates of an optimizer like Adam or Muon, which moves less on one worker's noisy
        gradients than on their mean. The factor grows over the first 400 steps. SGD's updates are never scaled.

    Returns:
      An optax transformation, whose `update` needs the parameters.
    """
    if isinstance(steps, jax.Array):
        raise TypeError(f"steps shapes the program, so it must be a static number and no array; {STATIC}")
    check_count("steps", steps, least=1)
    optimizer.check_schedule(seed, warmup_steps)
    budget = Budget(1 / steps if ratio is None else ratio, method, trees.as_globs(dense), steps)
    workers = Workers.of(mesh, axis_name)
    if workers.axis is None and steps > 1:
        raise ValueError(
            "local_steps needs mesh=, so that worker_value_and_grad can take gradients at the drifted parameters, "
            "with opt_state=; for one device, pass jax.make_mesh((1,), ('data',))"
        )
    if catch_up and outer is not None:
        raise ValueError("catch_up is fitted to the default outer optimizer, so it cannot be given with outer=")
    outer = rates.default_outer(steps) if outer is None else outer

    def init(params: Any) -> LocalState:
        if optimizer.is_placeholder(params):
            return LocalState._make([optimizer.OTHER] * 6)._replace(inner=inner.init(params))
        zeros, plan = optimizer.start(params, budget, workers)
        periods.forget_gradients(zeros)
        shared = jnp.int32(0), jnp.int32(0), plan.init(seed), outer.init(optimizer.by_path(_widened(params)))
        own = inner.init(_widened(params)), zeros
        return LocalState(*jax.tree.map(workers.replicated, shared), *jax.tree.map(workers.copies, own))

    def on_worker(
        inner_update: InnerUpdate, shared: tuple[LocalState, Any, Any], own: tuple[Any, Any, Values]
    ) -> tuple[Any, Any]:
        (state, params, arrays), (grads, inner_state, drift) = shared, own
        grads, params, count = _widened(grads), _widened(params), workers.agreed(state.step)
        floats = optimizer.by_path(params)
        plan = budget.fit(floats, Site.of(workers), workers.count)
        before = state._replace(inner=workers.own(inner_state), drift=workers.own(drift))
        nothing = jax.tree.map(jnp.zeros_like, floats)
        good = optimizer.finite_everywhere(grads, workers)

        def inner_step(grads: Any, params: Any) -> tuple[Values, LocalState]:
            updates, new = inner_update(arrays, grads, inner_state, params)
            kept = select(good, workers.like(new, before.inner), before.inner)
            return select(good, optimizer.by_path(updates), nothing), before._replace(inner=kept)

        def together() -> tuple[Values, LocalState]:
            updates, after = inner_step(workers.mean(grads), params)
            return workers.like(
                {p: workers.mean(x) if workers.varies(x) else x for p, x in updates.items()}, nothing
            ), after

        def apart() -> tuple[Values, LocalState]:
            updates, after = inner_step(grads, trees.with_arrays(params, {p: x + drift[p] for p, x in floats.items()}))
            probe = functools.partial(inner_update, arrays, grads, inner_state, params)
            if catch_up and rates.normalizes(probe, optimizer.shapes_of(floats).values()):
                updates = optax.tree.scale(rates.catch_up_factor(count, steps, workers.count), updates)
            moved = workers.like({path: x + updates[path] for path, x in drift.items()}, before.drift)
            period, step = jnp.divmod(count - warmup_steps, steps)
            stay = nothing, state.shared, state.outer, moved

            def meet() -> Any:
                round = Round(workers, period, jax.random.fold_in(jax.random.key(seed), period), feedback=1.0)
                mean, lost, shared = plan.mean(moved, state.shared, round)
                updates, outer_state = outer.update(jax.tree.map(jnp.negative, mean), state.outer, floats)
                return workers.like((updates, shared, outer_state, nothing | lost), stay)

            updates, shared, outer_state, kept = phases(good & (step == steps - 1), local=lambda: stay, exchange=meet)
            return updates, after._replace(shared=shared, outer=outer_state, drift=kept)

        if isinstance(warmup_steps, int) and warmup_steps == 0:
            updates, after = apart()
        else:
            updates, after = phases(count >= warmup_steps, warmup=together, apart=apart)
        new = after._replace(step=state.step + good, skipped=state.skipped + ~good, inner=None, drift={})
        return (updates, new), (after.inner, after.drift)

    @optimizer.compiled
    def step(extras: optimizer.Extras, arrays: Any, grads: Any, state: LocalState, params: Any) -> tuple[Any, Any]:
        optimizer.check_unsummed(optimizer.by_path(grads), optimizer.shapes_of(optimizer.by_path(params)), workers)
        own = grads, _for_each_worker(state.inner, inner, params, workers), state.drift

        def inner_update(arrays: Any, *arguments: Any) -> Any:
            with relocation.tracing_inside(workers):
                return optax.with_extra_args_support(inner).update(*arguments, **extras.join(arrays))

        def run(inner_update: InnerUpdate, arrays: Any) -> Any:
            shared = state._replace(inner=None, drift={}), params, arrays
            return workers.each(functools.partial(on_worker, inner_update), shared, own)

        try:
            (updates, new), (inner_state, drift) = run(inner_update, arrays)
        except relocation.NeedsWholeMesh:
            (updates, new), (inner_state, drift) = run(
                *_traced_outside(inner, extras.join(arrays), own, params, workers)
            )
        return optimizer.as_tree(grads, updates, workers), new._replace(inner=inner_state, drift=drift)

    def update(updates: Any, state: LocalState, params: Any = None, **extra: Any) -> Any:
        if params is None:
            raise ValueError("local_steps needs the parameters: call update(grads, state, params)")
        optimizer.links_after("local_steps", workers)
        if mesh is not None and steps > 1:
            periods.check_taken_at_drift(updates)
        return step(updates, optimizer.resized(state, workers, "inner", "drift"), params, extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _for_each_worker(state: Any, inner: optax.GradientTransformation, params: Any, workers: Workers) -> Any:
    """Returns the inner state with a worker axis also on what `optax.tree.set` replaced, such as a learning rate."""
    if workers.mesh is None:
        return state
    single = jax.tree.leaves(jax.eval_shape(lambda: inner.init(_widened(params))))
    leaves, structure = jax.tree.flatten(state)
    pairs = zip(leaves, single, strict=True)
    return jax.tree.unflatten(structure, [workers.copies(x) if jnp.ndim(x) == one.ndim else x for x, one in pairs])


def _traced_outside(
    inner: optax.GradientTransformation, extra: dict[str, Any], own: tuple[Any, ...], params: Any, workers: Workers
) -> tuple[InnerUpdate, list[Any]]:
    """Returns the inner update for a worker, and the arrays that it closed over, such as an injected learning rate."""
    grads, state = jax.tree.map(workers.type_of_one, own[:2])

    def update(grads: Any, state: Any, params: Any) -> Any:
        return optax.with_extra_args_support(inner).update(grads, state, params, **extra)

    with relocation.tracing_outside(workers):
        jaxpr, shapes = jax.make_jaxpr(update, return_shape=True)(
            jax.eval_shape(_widened, grads), state, _widened(params)
        )

    def on_worker(closure: list[Any], *arguments: Any) -> Any:
        results = relocation.replay(jaxpr, workers, closure, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return on_worker, relocation.closure_of(jaxpr)


def _widened(tree: Any) -> Any:
    """In 32 bits or more, or a parameter plus its far smaller drift would lose the drift.

    NNX variables are opened, because their sharding annotations would not fit a state with a worker axis.
    """
    bare = jax.tree.map(lambda x: x.get_raw_value() if trees.is_variable(x) else x, tree, is_leaf=trees.is_variable)
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.promote_types(jnp.result_type(x), jnp.float32)), bare)
