"""Running code that was written for the whole mesh on one worker, inside the `shard_map` over the workers' axis.

In there, JAX refuses a sharding that names that axis, and an array from a closure that is typed for the mesh outside.
So such code is traced outside, and replayed inside with the axis taken out of every sharding.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.rebuilder import Rebuilder
from jaxaccel.tracing.walker import Body, Site
from jaxaccel.training.workers import Workers, without_axis


class NeedsWholeMesh(Exception):
    """Raised where code cannot be traced inside the `shard_map`."""


@contextlib.contextmanager
def tracing_inside(workers: Workers) -> Iterator[None]:
    """Turns JAX's errors about the workers' axis into `NeedsWholeMesh`. They have many types, so their text decides."""
    try:
        yield
    except Exception as error:
        if workers.mesh is None or not (str(workers.axis) in str(error) or "Manual" in str(error)):
            raise
        raise NeedsWholeMesh from error


def tracing_outside(workers: Workers) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that traces on the whole mesh, with the workers' axis not manual."""
    assert workers.mesh is not None
    return jax.sharding.use_abstract_mesh(workers.mesh.abstract_mesh)


def has_outside_sharding(jaxpr: Any, workers: Workers) -> bool:
    """Whether a jaxpr that was traced inside holds a sharding that JAX would refuse only when it is lowered."""
    parameters = jax.tree.leaves([list(eqn.params.values()) for eqn in jaxprs.equations(jaxpr)])
    meshes = [x.mesh for x in parameters if isinstance(x, NamedSharding)]
    return any(workers.axis in mesh.axis_names and workers.axis not in mesh.manual_axes for mesh in meshes)


def closure_of(jaxpr: Any) -> list[Any]:
    """Returns the arrays that a traced function closed over. They must be passed into the `shard_map`."""
    return [x for x in getattr(jaxpr, "consts", []) if isinstance(x, jax.Array)]


def replay(jaxpr: Any, workers: Workers, closure: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Runs a jaxpr that was traced outside the `shard_map` inside it, and returns its outputs.

    Args:
      jaxpr: the closed jaxpr.
      workers: the workers that the `shard_map` maps over.
      closure: the arrays from `closure_of`, as they arrived inside.
      inputs: the jaxpr's inputs.
    """
    arrived = dict(zip(map(id, closure_of(jaxpr)), closure, strict=True))
    return _Relocator(str(workers.axis), arrived).walk(jaxpr, inputs)


def behind_barrier(eqn: Equation, arrays: Sequence[Any]) -> list[Any]:
    """Returns the operands of an inlined call. Those of a `checkpoint` pass a barrier, so that XLA does recompute."""
    prevent_cse = eqn.params["prevent_cse"] if eqn.params.get("differentiated") else False
    prevent_cse = prevent_cse if isinstance(prevent_cse, tuple) else (prevent_cse,) * len(arrays)
    chosen = {index: x for index, x in enumerate(arrays) if prevent_cse[index] and isinstance(x, jax.core.Tracer)}
    guarded = lax.optimization_barrier(chosen) if chosen else {}
    return [guarded.get(index, x) for index, x in enumerate(arrays)]


class _Relocator(Rebuilder):
    """Replays a jaxpr with one mesh axis made manual. It inlines all calls, so never differentiate the result."""

    def __init__(self, axis: str, closure: dict[int, Any]) -> None:
        self._axis = axis
        self._closure = closure
        self._mesh = jax.sharding.get_abstract_mesh()

    def constant(self, value: Any) -> Any:
        return self._closure.get(id(value), value)

    def step(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        step = super().step

        def on_worker(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
            eqn_mesh = jax.sharding.get_abstract_mesh()
            with jax.sharding.use_abstract_mesh(self._mesh if eqn_mesh.empty else self._as_inside(eqn_mesh)):
                return step(eqn, inputs)

        return jaxprs.in_context(on_worker)(eqn, inputs)

    def flow(self, eqn: Equation) -> Any:
        if mapped := jaxprs.shard_map(eqn):
            if self._axis in mapped.options["axis_names"]:
                raise ValueError(
                    f"a shard_map over the workers' axis {self._axis!r} cannot run on one worker; leave that axis out "
                    "of its axis_names and its specs"
                )
            return dataclasses.replace(
                mapped, options={**mapped.options, "mesh": self._as_inside(mapped.options["mesh"])}
            )
        return jaxprs.control_flow(eqn) if jaxprs.is_sharded_jit(eqn) else jaxprs.executed_flow(eqn)

    def call(self, site: Site[Any], body: Body[Any], operands: list[Any]) -> Sequence[Any]:
        return body(behind_barrier(site.eqn, operands))

    def sharded(self, value: Any, aval: Any, sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return value
        inner_sharding = self._as_inside(sharding)
        is_explicit = inner_sharding.mesh.explicit_axes and not inner_sharding.mesh.auto_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(value, inner_sharding)

    def primitive(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name == "device_put":
            return [self.sharded(x, None, target) for x, target in zip(inputs, eqn.params["devices"], strict=True)]
        return jaxprs.bind(eqn.replace(params={key: self._as_inside(x) for key, x in eqn.params.items()}), inputs)

    def _as_inside(self, parameter: Any) -> Any:
        """Returns a mesh or a sharding as it is inside the `shard_map`, and anything else as it is."""
        if isinstance(parameter, NamedSharding) and self._axis in parameter.mesh.axis_names:
            return NamedSharding(self._as_inside(parameter.mesh), without_axis(parameter.spec, self._axis))
        if isinstance(parameter, jax.sharding.Mesh | AbstractMesh) and self._axis in parameter.axis_names:
            return parameter.abstract_mesh.update_axis_types({self._axis: AxisType.Manual})
        return parameter
