"""`trace_graph`: from a function to its `Graph`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import shards, trees
from jaxaccel.formats.array import Split, is_packed
from jaxaccel.formats.floats import compute_dtype
from jaxaccel.formats.variables import with_float_weights
from jaxaccel.pipeline.graph import Graph, Node, Parameter, Params, Program
from jaxaccel.pipeline.packed_tree import settled_paths
from jaxaccel.tracing import calls, jaxprs, meshes, rewrite, uses
from jaxaccel.tracing.digest import digest
from jaxaccel.tracing.survey import Source, Step, survey
from jaxaccel.tracing.views import View, axis_factors


def trace_graph(
    fn: Callable[..., Any],
    params: Params,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Graph:
    """Traces `fn(params, *example_args, **kwargs)` to the graph that the stages work on.

    Only shapes are needed, so any array may be a `jax.ShapeDtypeStruct`.

    The function may name the axes of the mesh that is set, or else of the one that its arguments are sharded on. If it
    uses collectives such as `lax.pmean` outside a `shard_map`, it is traced as `per_worker=True` would run it.

    Args:
      fn: a function of the parameters, in plain JAX or any library.
      params: its first argument. Leaves that are not arrays are static.
      *example_args: its other arguments. Strings, booleans and functions among them are static.
      kwargs: its keyword arguments.
      static_argnums: as for `jax.jit`, with `params` as number 0.
      static_argnames: as for `jax.jit`.

    Returns:
      The graph, with no plan and no settings yet.

    Raises:
      TypeError: if an argument is neither an array, a pytree nor static, or `static_argnums` holds no integers.
      ValueError: if the function uses a `jax.Ref`, or has no argument with a name in `static_argnames`.

    Examples:
      >>> graph = trace_graph(lambda p, x: jnp.tanh(x @ p["w"]), {"w": jnp.ones((4, 8))}, jnp.ones(4))
      >>> [(node.kind, node.path) for node in graph.nodes]
      [('matmul', 'w'), ('compute', None)]
    """
    program = Program(fn, example_args, dict(kwargs or {}), calls.Statics.of(fn, static_argnums, static_argnames))
    params = with_float_weights(params)
    by_path = trees.arrays_by_path(params)
    arrays, frame = calls.flatten_call((params, *example_args), program.kwargs, program.statics)
    jaxpr, result = meshes.trace_with_mesh(
        lambda context: rewrite.trace(functools.partial(context.run_pure, fn, frame), arrays), arrays, one_worker=True
    )

    sources = [
        Source(path, tuple(leaf.shape), var.dtype)
        for (path, leaf), var in zip(by_path.items(), jaxpr.in_avals, strict=False)
    ]
    if any(isinstance(x, jax.Ref) for x in (*arrays, *jaxpr.consts)):
        raise ValueError("the function uses a jax.Ref, which running the example would change; use an nnx.Variable")
    outputs = [
        (trees.spell(keys), trees.is_variable(node))
        for keys, node in jax.tree.leaves_with_path(result, trees.is_box)
        for _ in jax.tree.leaves(node)
    ]

    def comes_back_as_parameter(output: int, path: str) -> bool:
        # The result is the function's own, then the changes of state.
        where, in_variable = outputs[output]
        return in_variable or where.startswith("1/") or (where.endswith(f"/{path}") and not path.isdigit())

    other_inputs = [None for _ in arrays[len(sources) :]]
    steps = survey(jaxpr, [*sources, *other_inputs], comes_back_as_parameter)

    steps_of = collections.defaultdict(list)
    for step in steps:
        if step.view:
            steps_of[step.view.source.path].append(step)
    variable_of = dict(zip(trees.paths(params), trees.variables(params), strict=True))
    settled = settled_paths(by_path)
    parameters = tuple(
        _parameter(path, leaf, variable_of[path], steps_of[path], path in settled) for path, leaf in by_path.items()
    )
    packable = {parameter.path for parameter in parameters if parameter.split}
    nodes = tuple(_node(id, step, packable) for id, step in enumerate(steps))
    donated = jaxprs.donated_inputs(jaxpr)
    program = dataclasses.replace(
        program,
        work=[step.work for step in steps],
        donated=tuple(path for number, path in enumerate(by_path) if number in donated),
        nodes=nodes,
        parameters=parameters,
    )
    return Graph(nodes, parameters, digest(jaxpr), program)


def _node(id: int, step: Step, packable: set[str]) -> Node:
    path = step.view.source.path if step.view else None
    return Node(
        id,
        "lookup" if isinstance(step.use, uses.Rows) and path in packable else step.kind,
        path,
        tuple(sorted(step.inputs)),
        tuple(step.input_shapes),
        tuple(step.output_shapes),
        tuple(step.operations),
        step.repeats,
    )


def _parameter(path: str, leaf: Any, variable: Any, steps: Sequence[Step], settled: bool) -> Parameter:
    """Describes one array of the parameters, from the NNX variable that holds it, if any, and from its uses."""
    obstacle = _why_no_weight(leaf, variable)
    is_weight = obstacle is None
    split = None
    if is_weight:
        split, obstacle = _choose_split(leaf, steps)
    sources = [step.view.source for step in steps if step.view]
    rounded = next((source.rounded.format for source in sources if source.rounded), None)
    if split and rounded and not all(_rounds_as_packed(source, rounded, split) for source in sources):
        split = None
        obstacle = f"its uses do not all round it to {rounded} along the axes that they contract"
    dtype = str(compute_dtype(leaf))
    spatial_ranks = (len(step.output_shapes[0]) - 2 for step in steps if step.kind == "convolution")
    return Parameter(
        path=path,
        shape=tuple(leaf.shape),
        dtype=dtype,
        is_weight=is_weight,
        packed=leaf.format if is_packed(leaf) else None,
        split=split,
        obstacle=obstacle,
        rounded=rounded,
        settled=settled,
        cast=None if str(leaf.dtype) == dtype else str(leaf.dtype),
        spatial_rank=max(spatial_ranks, default=0),
        taps=_taps(split, steps) if split else (),
        is_router=getattr(variable, "is_router", False),
    )


def _why_no_weight(leaf: Any, variable: Any) -> str | None:
    """Returns why an array must not be packed however it is used, or None for a weight."""
    if isinstance(variable, nnx.LoRAParam):
        return "it is an adapter, to be trained"
    if variable is not None and not isinstance(variable, nnx.Param):
        return f"it is state ({type(variable).__name__}), not an nnx.Param"
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return f"it holds {leaf.dtype}"
    return None


def _rounds_as_packed(source: Source, format: str, split: Split) -> bool:
    """Whether the function rounds the weight for this use just as packing it in this format and split would."""
    rounding = source.rounded
    return bool(rounding and rounding.format == format and uses.packs_alike(split, source, rounding))


def _taps(split: Split, steps: Sequence[Step]) -> tuple[int, ...]:
    """Returns the input axes of a split that are spatial axes of a convolution's filter."""
    filters = [(step.view, step.use) for step in steps if step.view and isinstance(step.use, uses.Filter)]
    spatial = {factor for view, use in filters for factor in view.factors(use.contracted[1:])}
    factors = axis_factors(split.shape)
    return tuple(axis for axis in split.in_axes if factors[axis] and factors[axis][0] in spatial)


def _with_shards(leaf: Any, split: Split, found: Sequence[tuple[View, uses.Use]]) -> tuple[Split | None, str | None]:
    """Returns the split with a stack axis for each way in which the weight is sharded, or else the reason for none."""
    cuts = sorted({cut for view, _ in found for cut in view.source.cuts}, key=lambda cut: (-cut.devices, cut))
    if is_packed(leaf):
        fits = all(shards.carrier(split, cut) is not None for cut in cuts)
        return (split, None) if fits else (None, "it was not packed for the way in which the function shards it")
    fitted: Split | None = split
    for cut in cuts:
        fitted = fitted and shards.with_shards(fitted, leaf.shape, cut)
    for cut, _ in shards.cuts_of(leaf.shape, shards.sharding_of(leaf)):
        if fitted and not (cuts and shards.carrier(fitted, cut) is not None):
            fitted = shards.with_shards(fitted, leaf.shape, cut)
    if fitted and (fitted == split or all(uses.serves(fitted, *pair) for pair in found)):
        return fitted, None
    return None, uses.SHARDED


def _choose_split(leaf: Any, steps: Sequence[Step]) -> tuple[Split | None, str | None]:
    """Returns a split that suits every use of a weight, or else the reason that there is none."""
    found = [(step.view, step.use) for step in steps if step.view and step.use]
    if not found:
        return None, "the function does not use it"
    if reason := next((use.reason for _, use in found if isinstance(use, uses.Other)), None):
        return None, reason
    # Products come first, because a split may serve one of them only through the slower transposed kernel.
    found.sort(key=lambda pair: not isinstance(pair[1], uses.Product | uses.Filter))
    candidates = [leaf.split] if is_packed(leaf) else dict.fromkeys(uses.suggest(*pair) for pair in found)
    for split in candidates:
        if split and all(uses.serves(split, *pair) for pair in found):
            return _with_shards(leaf, split, found)
    if is_packed(leaf):
        return None, "it was packed along other axes than those that the function contracts"
    return None, "its uses need it packed along different axes" if any(candidates) else "it is read one row at a time"
