"""What every kernel shares: one primitive that picks its code by platform, and keeps the sharding of its rows."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxaccel.display.terminal import warn
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas import chips, guard
from jaxaccel.kernels.pallas.hints import Unfit

ROW_AXES: dict[str, Callable[..., tuple[int, ...]]] = {}
"""The `row_axes` of each kernel, by the name of its primitive."""


class Kernel:
    """An operation whose result has the dtype and leading axes of its first operand.

    Args:
      name: of the primitive.
      xla: the reference, which runs on any platform.
      cpu: the same through native code.
      pallas: the same on a GPU or TPU. It also takes `chip`, `hints` and `interpret`, and may raise `Unserved`.
      prefers_pallas: whether that is the default there.
      row_axes: from the operands' ranks, how many leading axes each shares with the result. Work on different
        rows is independent, so these axes may be sharded.

    A `width` parameter, where there is one, is the size of the result's last axis.
    """

    def __init__(
        self,
        name: str,
        *,
        xla: Callable[..., jax.Array],
        cpu: Callable[..., jax.Array],
        pallas: Callable[..., jax.Array],
        row_axes: Callable[..., tuple[int, ...]],
        prefers_pallas: bool = True,
    ) -> None:
        self.primitive = Primitive(name)
        ROW_AXES[name] = row_axes
        self._xla, self._cpu, self._row_axes = xla, cpu, row_axes
        self._pallas, self._prefers_pallas = pallas, prefers_pallas
        self.primitive.def_abstract_eval(self._abstract_eval)
        self.primitive.def_impl(self._run_eagerly)
        self._jitted = functools.lru_cache(1024)(lambda items: jax.jit(functools.partial(self, **dict(items))))
        mlir.register_lowering(self.primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda", "tpu"):
            mlir.register_lowering(self.primitive, functools.partial(self._lower, platform), platform=platform)

    def __call__(self, *operands: jax.Array, implementation: str | None, partitioned: Any = None, **params: Any) -> Any:
        """Binds the primitive. Rules may pass on all their parameters: `partitioned` is made anew for the operands."""
        operands = _vary_alike(operands)
        avals = tuple(jax.typeof(operand) for operand in operands)
        partitioned = None
        if implementation != "xla" and _may_be_split(avals[0]):
            partitioned = _partitioning_marker()
        return self.primitive.bind(*operands, implementation=implementation, partitioned=partitioned, **params)

    def differentiate_through_xla(self) -> None:
        """Gives the primitive the derivative of its reference."""

        def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
            own = {key: value for key, value in params.items() if key not in ("implementation", "partitioned", "hints")}
            moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
            reference = of_only(functools.partial(self._xla, **own), primals, moving)

            # The backward pass computes the reference, so the forward pass runs the kernel alone and keeps its inputs.
            _, tangent = jax.jvp(jax.checkpoint(reference), [primals[i] for i in moving], [tangents[i] for i in moving])
            return self(*primals, **params), tangent

        ad.primitive_jvps[self.primitive] = jvp

    def forget_eager_calls(self) -> None:
        """So that the next ones are lowered again."""
        self._jitted.cache_clear()

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):  # a kernel exists only as a lowering
            return self._jitted(tuple(params.items()))(*operands)

    def _abstract_eval(self, *avals: Any, **params: Any) -> Any:
        first = avals[0]
        rows = self._row_axes(*(aval.ndim for aval in avals))[0]
        spec = PartitionSpec(*tuple(first.sharding.spec)[:rows], *[None] * (first.ndim - rows))
        shape = (*first.shape[:-1], params.get("width", first.shape[-1]))
        return first.update(shape=shape, weak_type=False, sharding=first.sharding.update(spec=spec))

    def _lower(
        self,
        platform: str,
        ctx: Any,
        *operands: Any,
        implementation: str | None,
        partitioned: Any,
        hints: Any,
        **params: Any,
    ) -> Any:
        can_split = partitioned is not None and not ctx.module_context.lowering_parameters.for_export
        code = None
        if implementation == "cpu" and platform != "cpu":
            raise ValueError(
                f"{self.primitive.name}: implementation='cpu' cannot run on {ctx.module_context.platforms}"
            )
        if implementation == "pallas" or (implementation is None and platform != "cpu" and self._prefers_pallas):
            try:
                ctx = unvarying(ctx)
                code = self._pallas_code(platform, ctx, can_split, implementation, hints=hints, **params)
            except chips.Unserved as reason:
                _warn_once(f"{self.primitive.name} runs through XLA, which is slower: {reason}")
        elif implementation is None and platform == "cpu" and (missing := library.why_unavailable()):
            _warn_once(f"{missing}. Until then XLA does their work, and packed weights can be slower than float32.")
        elif implementation != "xla" and platform == "cpu":
            code = functools.partial(self._cpu, **params)
        if code and can_split:
            code = self._with_partitioning(code, [aval.ndim for aval in ctx.avals_in])
        code = without_explicit_axes(code or functools.partial(self._xla, **params), ctx.avals_out[0].sharding)
        return mlir.lower_fun(code, multiple_results=False)(ctx, *operands)

    def _pallas_code(
        self, platform: str, ctx: Any, can_split: bool, implementation: str | None, **params: Any
    ) -> Callable[..., jax.Array]:
        if platform == "tpu" and not can_split and is_left_to_xla(ctx.module_context.axis_context):
            raise chips.Unserved("a TPU kernel cannot be partitioned in an export or a partly manual shard_map")
        if any(jax.export.is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape):
            raise chips.Unserved("a Pallas kernel needs sizes that are not symbolic")
        chip = chips.for_platform(platform)
        if platform == "cuda" and ctx.module_context.lowering_parameters.for_export:
            if chip.family == "triton":
                raise chips.Unserved("JAX cannot export a Triton kernel")
            if jax.default_backend() != "gpu":
                _warn_once(f"without a GPU at hand, kernels are exported for {chip.name}, and run on no other chip")
        pallas = functools.partial(self._pallas, chip=chip, interpret=platform == "cpu", **params)

        def code(*operands: jax.Array) -> jax.Array:
            # Mosaic has no 64-bit indices, and the kernels broadcast scalars freely.
            with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), _without_mesh(platform, operands[0]):
                return pallas(*operands)

        is_checked = implementation is None and not ctx.module_context.lowering_parameters.for_export
        device = guard.device_at_hand(platform) if is_checked else None
        try:
            jax.eval_shape(code, *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in))
        except Unfit as error:
            if params["hints"] is None:
                raise chips.Unserved(f"no schedule of these shapes fits {chip.name}") from error
            raise
        except Exception as error:
            if device is None or isinstance(error, chips.Unserved):  # The guard meets any other again, and reports it.
                raise
        if device is None:
            return code
        hints = params.pop("hints")
        return guard.Guarded(self.primitive.name, code, self._xla, params, device, timed=hints is None)

    def _with_partitioning(self, code: Callable[..., jax.Array], ranks: list[int]) -> Callable[..., jax.Array]:
        """Tells XLA that `code` can run on each shard of the rows. It gathers all operands of an unknown call."""
        row_axes = self._row_axes(*ranks)

        def partition(mesh: Any, operands: Any, result: Any) -> Any:
            rows = [*getattr(result.sharding, "spec", ()), *[None] * ranks[0]]
            shardings = tuple(NamedSharding(mesh, PartitionSpec(*rows[:count])) for count in row_axes)
            return mesh, code, shardings[0], shardings

        factors = [
            [f"row{axis}" if axis < count else f"whole{index}_{axis}" for axis in range(rank)]
            for index, (rank, count) in enumerate(zip([*ranks, ranks[0]], [*row_axes, row_axes[0]], strict=True))
        ]
        terms = [" ".join(names) for names in factors]
        wrapped = custom_partitioning(lambda *operands: code(*operands))
        wrapped.def_partition(
            partition,
            sharding_rule=f"{', '.join(terms[:-1])} -> {terms[-1]}",
            need_replication_factors=tuple(name for names in factors for name in names if name.startswith("whole")),
        )
        return wrapped


def of_only(fn: Callable[..., Any], inputs: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
    """Returns `fn(*inputs)` as a function of the inputs at `places`."""

    def run(*values: Any) -> Any:
        given = dict(zip(places, values, strict=True))
        return fn(*(given.get(place, x) for place, x in enumerate(inputs)))

    return run


def _vary_alike(operands: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, makes each operand vary over the axes that any of them does."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return tuple(
        lax.pcast(operand, tuple(sorted(union - own, key=str)), to="varying") if union - own else operand
        for operand, own in zip(operands, varying, strict=True)
    )


def _may_be_split(aval: Any) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.abstract_device and mesh.abstract_device.device_kind != jax.devices()[0].device_kind:
        return False  # There are no devices to hand to a lowering for an absent chip.
    # `jit(in_shardings=...)` leaves no mesh on the value, so several devices are reason enough.
    return not aval.sharding.mesh.manual_axes and jax.device_count() > 1


@functools.cache
def _partitioning_marker() -> Any:
    """JAX hands the devices to a lowering only if it finds `custom_partitioning` among the program's jaxprs."""
    nothing = custom_partitioning(lambda x: x)
    nothing.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(nothing)(jax.ShapeDtypeStruct((1,), "float32"))


def unvarying(ctx: Any) -> Any:
    """Inside `shard_map`, Pallas's interpreter cannot mix values that vary between devices with its own."""
    plain = jax.typeof(0).manual_axis_type
    avals_in, avals_out = ([a.update(manual_axis_type=plain) for a in avals] for avals in (ctx.avals_in, ctx.avals_out))
    return ctx.replace(avals_in=avals_in, avals_out=avals_out)


def _without_mesh(platform: str, x: jax.Array) -> Any:
    """XLA asks for the code of one shard under the caller's mesh, with operands that have none."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if platform == "cpu" and mesh.empty else contextlib.nullcontext()


def is_left_to_xla(axis_context: Any) -> bool:
    """Whether XLA will cut this program up for several devices."""
    if hasattr(axis_context, "manual_axes"):
        return not {*axis_context.manual_axes, *axis_context.mesh.manual_axes} >= set(axis_context.mesh.axis_names)
    return bool(getattr(axis_context, "num_devices", 1) > 1)


def without_explicit_axes(code: Callable[..., jax.Array], result: NamedSharding) -> Callable[..., jax.Array]:
    """Leaves the sharding of `code`'s own steps to XLA. Only its result has a sharding to keep."""
    if not result.mesh.explicit_axes:
        return code
    return jax.sharding.auto_axes(code, axes=result.mesh.explicit_axes, out_sharding=result)


@functools.cache
def _warn_once(message: str) -> None:
    warn(message, stacklevel=2)
