"""`local_steps`: workers train independently, and periodically average how far they have drifted."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxaccel.formats import trees
from jaxaccel.kernels.checks import check_count
from jaxaccel.training import chains, optimizer, periods, rates, relocation, resizing
from jaxaccel.training.compressor import Round
from jaxaccel.training.exchange import Budget, Method, Values
from jaxaccel.training.periods import LocalState
from jaxaccel.training.sites import Site
from jaxaccel.training.wire import phases
from jaxaccel.training.workers import STATIC_ARGS_HINT, Workers, select

chains.EXCHANGES.append(LocalState)

InnerUpdate = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
"""The inner optimizer's update: `(extra_arrays, grads, state, params) -> (updates, state)`."""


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
    """A whole optimizer in the manner of DiLoCo (Douillard et al., 2023), which communicates once in `steps` steps.

    Each worker runs `inner` on its own gradients, and adds the result to its drift, which is its offset from the
    shared parameters. The updates are zeros until the last step of a period. Then `outer` takes the compressed mean
    of the drifts as a negative gradient, and each worker keeps only its compression error as its drift. Call
    `end_period` when the run ends.

    Gradients are taken at the parameters plus the drift, so pass the state to the function from
    `worker_value_and_grad` as `opt_state=`. If any worker's gradient holds NaN or Inf, all skip the step.

    Args:
      inner: the optimizer that each worker runs, such as `optax.adamw`.
      steps: the number of steps in a period.
      ratio: the fraction of the float32 gradient's bytes that a worker may send per step, on average over a period.
        The default, `1 / steps`, leaves the drifts uncompressed.
      method: the name of a built-in compression method, or a subclass of `Compressor`.
      mesh: the devices of a jitted step. Gradients then have a leading worker axis, and updates have none.
      axis_name: the workers' axis, as for `compress_gradients`. Inside your own `shard_map`, add `state.drift[path]`
        to each parameter before you differentiate.
      outer: the optimizer for the mean drift, which gets a dictionary of leaves by path. The default is SGD, with
        more Nesterov momentum for longer periods.
      seed: the seed of the method's random choices. Every process must pass the same.
      warmup_steps: how many steps at the start are plain data parallelism with `inner`.
      dense: globs for the paths of parameters that are always sent uncompressed, out of the same budget.
      catch_up: whether to scale the updates of an optimizer like Adam or Muon, which moves less on one worker's noisy
        gradients than on their mean. The factor grows over the first 400 steps. SGD's updates are never scaled.

    Returns:
      An optax transformation, whose `update` needs the parameters.

    Raises:
      ValueError: as for `compress_gradients`; if `steps` is over 1 with neither `mesh` nor `axis_name`; or if
        `catch_up` comes with `outer`. `update` raises it without the parameters, and for gradients that were taken
        without `opt_state=`.
      TypeError: if `steps`, `ratio` or `mesh` is not static, a glob is not a string, or an optimizer is not an optax
        transformation.

    Examples:
      >>> tx = local_steps(optax.sgd(1.0), steps=2, mesh=jax.make_mesh((1,), ("data",)))
      >>> params = {"w": jnp.zeros(2)}
      >>> state = tx.init(params)
      >>> for _ in range(2):
      ...     updates, state = tx.update({"w": jnp.ones((1, 2))}, state, params)
      ...     print(updates["w"].tolist())
      [0.0, 0.0]
      [-2.0, -2.0]
    """
    if isinstance(steps, jax.Array):
        raise TypeError(f"steps shapes the program, so it must be a static number and no array; {STATIC_ARGS_HINT}")
    check_count("steps", steps, least=1)
    optimizer.check_schedule(seed, warmup_steps)
    budget = Budget(1 / steps if ratio is None else ratio, method, trees.as_globs("dense", dense), steps)
    workers = Workers.of(mesh, axis_name)
    if workers.axis is None and steps > 1:
        raise ValueError(
            "local_steps needs mesh=, so that worker_value_and_grad can take gradients at the drifted parameters, "
            "with opt_state=; for one device, pass jax.make_mesh((1,), ('data',))"
        )
    if catch_up and outer is not None:
        raise ValueError("catch_up is fitted to the default outer optimizer, so it cannot be given with outer=")
    outer = rates.default_outer(steps) if outer is None else outer
    optimizer.check_optimizer("inner", inner)
    optimizer.check_optimizer("outer", outer)

    def init(params: Any) -> LocalState:
        if optimizer.is_placeholder(params):
            return LocalState._make([optimizer.NOT_PARAMS] * 6)._replace(inner=inner.init(params))
        zeros, plan = optimizer.zeros_and_plan(params, budget, workers)
        periods.forget_gradients(zeros)
        outer_state = outer.init(optimizer.by_path(_in_full_precision(params)))
        shared = jnp.int32(0), jnp.int32(0), plan.init(seed), outer_state
        per_worker = inner.init(_in_full_precision(params)), zeros
        return LocalState(*jax.tree.map(workers.replicated, shared), *jax.tree.map(workers.copy_per_worker, per_worker))

    def on_worker(
        inner_update: InnerUpdate, shared: tuple[LocalState, Any, Any], per_worker: tuple[Any, Any, Values]
    ) -> tuple[Any, Any]:
        state, params, arrays = shared
        grads, inner_state, drift = per_worker
        grads = _in_full_precision(grads)
        params = _in_full_precision(params)
        count = workers.as_invariant(state.step)
        param_values = optimizer.by_path(params)
        plan = budget.fit(param_values, Site.of(workers), workers.count)
        before = state._replace(inner=workers.as_varying(inner_state), drift=workers.as_varying(drift))
        zeros = jax.tree.map(jnp.zeros_like, param_values)
        is_finite = optimizer.finite_everywhere(grads, workers)

        def inner_step(grads: Any, params: Any) -> tuple[Values, LocalState]:
            updates, new = inner_update(arrays, grads, inner_state, params)
            new_inner = select(is_finite, workers.cast_like(new, before.inner), before.inner)
            return select(is_finite, optimizer.by_path(updates), zeros), before._replace(inner=new_inner)

        def warmup_step() -> tuple[Values, LocalState]:
            updates, after = inner_step(workers.mean(grads), params)
            updates = {path: workers.mean(x) if workers.varies(x) else x for path, x in updates.items()}
            return workers.cast_like(updates, zeros), after

        def local_step() -> tuple[Values, LocalState]:
            drifted = trees.with_arrays(params, {path: x + drift[path] for path, x in param_values.items()})
            updates, after = inner_step(grads, drifted)
            probe = functools.partial(inner_update, arrays, grads, inner_state, params)
            if catch_up and rates.is_adaptive(probe, optimizer.shapes_of(param_values).values()):
                updates = optax.tree.scale(rates.catch_up_factor(count, steps, workers.count), updates)
            new_drift = workers.cast_like({path: x + updates[path] for path, x in drift.items()}, before.drift)
            period, step = jnp.divmod(count - warmup_steps, steps)
            without_exchange = zeros, state.shared, state.outer, new_drift

            def exchange() -> Any:
                round = Round(workers, period, jax.random.fold_in(jax.random.key(seed), period), feedback=1.0)
                mean, errors, shared = plan.mean(new_drift, state.shared, round)
                updates, outer_state = outer.update(jax.tree.map(jnp.negative, mean), state.outer, param_values)
                return workers.cast_like((updates, shared, outer_state, zeros | errors), without_exchange)

            ends_period = is_finite & (step == steps - 1)
            updates, shared, outer_state, next_drift = phases(
                ends_period, local=lambda: without_exchange, exchange=exchange
            )
            return updates, after._replace(shared=shared, outer=outer_state, drift=next_drift)

        if isinstance(warmup_steps, int) and warmup_steps == 0:
            updates, after = local_step()
        else:
            updates, after = phases(count >= warmup_steps, warmup=warmup_step, apart=local_step)
        new = after._replace(step=state.step + is_finite, skipped=state.skipped + ~is_finite, inner=None, drift={})
        return (updates, new), (after.inner, after.drift)

    @optimizer.jit_update
    def step(extras: optimizer.ExtraArgs, arrays: Any, grads: Any, state: LocalState, params: Any) -> tuple[Any, Any]:
        optimizer.check_unsummed(optimizer.by_path(grads), optimizer.shapes_of(optimizer.by_path(params)), workers)
        per_worker = grads, _with_worker_axis(state.inner, inner, params, workers), state.drift

        def inner_update(arrays: Any, *arguments: Any) -> Any:
            with relocation.tracing_inside(workers):
                return optax.with_extra_args_support(inner).update(*arguments, **extras.merge(arrays))

        def run(inner_update: InnerUpdate, arrays: Any) -> Any:
            shared = state._replace(inner=None, drift={}), params, arrays
            return workers.run_unstacked(functools.partial(on_worker, inner_update), shared, per_worker)

        try:
            (updates, new), (inner_state, drift) = run(inner_update, arrays)
        except relocation.NeedsWholeMesh:
            replayed_update, closure = _traced_outside(inner, extras.merge(arrays), per_worker, params, workers)
            (updates, new), (inner_state, drift) = run(replayed_update, closure)
        return optimizer.as_tree(grads, updates, workers), new._replace(inner=inner_state, drift=drift)

    def update(updates: Any, state: LocalState, params: Any = None, **extra: Any) -> Any:
        if params is None:
            raise ValueError("local_steps needs the parameters: call update(grads, state, params)")
        optimizer.links_after("local_steps", workers)
        if mesh is not None and steps > 1:
            periods.check_taken_at_drift(updates)
        return step(updates, resizing.resize_state(state, workers, "inner", "drift"), params, extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _with_worker_axis(state: Any, inner: optax.GradientTransformation, params: Any, workers: Workers) -> Any:
    """Adds a worker axis to the leaves of the inner state that `optax.tree.set` replaced, such as a learning rate."""
    if workers.mesh is None:
        return state
    single = jax.tree.leaves(jax.eval_shape(lambda: inner.init(_in_full_precision(params))))
    leaves, structure = jax.tree.flatten(state)
    pairs = zip(leaves, single, strict=True)
    leaves = [workers.copy_per_worker(x) if jnp.ndim(x) == like.ndim else x for x, like in pairs]
    return jax.tree.unflatten(structure, leaves)


def _traced_outside(
    inner: optax.GradientTransformation,
    extra: dict[str, Any],
    per_worker: tuple[Any, ...],
    params: Any,
    workers: Workers,
) -> tuple[InnerUpdate, list[Any]]:
    """Traces the inner update outside the `shard_map`. Returns its replay, and the arrays that it closed over."""
    grads, state = jax.tree.map(workers.type_per_worker, per_worker[:2])

    def update(grads: Any, state: Any, params: Any) -> Any:
        return optax.with_extra_args_support(inner).update(grads, state, params, **extra)

    with relocation.tracing_outside(workers):
        jaxpr, shapes = jax.make_jaxpr(update, return_shape=True)(
            jax.eval_shape(_in_full_precision, grads), state, _in_full_precision(params)
        )

    def on_worker(closure: list[Any], *arguments: Any) -> Any:
        results = relocation.replay(jaxpr, workers, closure, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return on_worker, relocation.closure_of(jaxpr)


def _in_full_precision(tree: Any) -> Any:
    """Returns the tree in 32 bits or more. Otherwise a parameter plus its far smaller drift would lose the drift.

    NNX variables are unwrapped, because their sharding annotations would not fit a state with a worker axis.
    """
    bare = jax.tree.map(lambda x: x.get_raw_value() if trees.is_variable(x) else x, tree, is_leaf=trees.is_variable)
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.promote_types(jnp.result_type(x), jnp.float32)), bare)
