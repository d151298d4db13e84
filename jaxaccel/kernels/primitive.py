"""What every kernel shares: one primitive that picks its code by platform, and runs on each device's own shard."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxaccel.display.terminal import warn
from jaxaccel.formats.shards import without_explicit_axes
from jaxaccel.kernels import partitioning
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.exporting import allows_native
from jaxaccel.kernels.pallas import chips, guard
from jaxaccel.kernels.pallas.limits import ScheduleError
from jaxaccel.kernels.partitioning import Placement, Signature, is_left_to_xla, row_names

KernelFn = Callable[..., jax.Array]

ROW_AXES: dict[str, Callable[..., tuple[int, ...]]] = {}
"""The `row_axes` of each kernel, by the name of its primitive."""


class Kernel:
    """An operation whose result has the dtype and leading axes of its first operand.

    Args:
      name: the name of the primitive.
      xla: the reference, which runs on any platform.
      cpu: the same through native code.
      pallas: for a GPU or TPU. It takes `chip`, `hints` and `interpret` too, and may raise `UnsupportedKernel`.
      prefers_pallas: whether that is the default there.
      row_axes: from the operands' ranks, how many leading axes each shares with the result. Work on different
        rows is independent, so these axes may be sharded.

    A `width` parameter, where there is one, is the size of the result's last axis. A `pairing` parameter concerns
    only sharding, and no implementation gets it.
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
        self._xla = xla
        self._cpu = cpu
        self._row_axes = row_axes
        self._pallas = pallas
        self._prefers_pallas = prefers_pallas
        self.primitive.def_abstract_eval(self._abstract_eval)
        self.primitive.def_impl(self._run_eagerly)
        self._jitted = functools.lru_cache(1024)(lambda items: jax.jit(functools.partial(self, **dict(items))))
        mlir.register_lowering(self.primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda", "tpu"):
            mlir.register_lowering(self.primitive, functools.partial(self._lower, platform), platform=platform)

    def __call__(self, *operands: jax.Array, implementation: str | None, partitioned: Any = None, **params: Any) -> Any:
        """Binds the primitive. Rules may pass on all their parameters: `partitioned` is made anew for the operands."""
        operands = _vary_alike(operands)
        partitioned = partitioning.marker(operands)
        return self.primitive.bind(*operands, implementation=implementation, partitioned=partitioned, **params)

    def differentiate_through_xla(self) -> None:
        """Registers the derivative of the XLA reference as the primitive's own."""

        def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
            xla_params = {
                key: value for key, value in params.items() if key not in ("implementation", "partitioned", "hints")
            }
            differentiated = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
            reference = with_other_inputs_fixed(functools.partial(self._xla, **xla_params), primals, differentiated)

            # The backward pass computes the reference, so the forward pass runs the kernel alone and keeps its inputs.
            _, tangent = jax.jvp(
                jax.checkpoint(reference), [primals[i] for i in differentiated], [tangents[i] for i in differentiated]
            )
            return self(*primals, **params), tangent

        ad.primitive_jvps[self.primitive] = jvp

    def signature(self, avals: Sequence[Any], **params: Any) -> Signature:
        """Returns which axes may be sharded. A subclass may name more than the rows."""
        ranks = [aval.ndim for aval in avals]
        names = list(map(row_names, ranks, self._row_axes(*ranks)))
        return Signature(names, names[:1])

    def on_one_device(
        self, signature: Signature, fn: KernelFn, placement: Placement, *operands: jax.Array
    ) -> list[Any]:
        """Returns the results of an implementation for one device's part of the operands."""
        return [fn(*operands)]

    def partitionable_reference(self, **params: Any) -> KernelFn | None:
        """Returns code that XLA can partition by itself, if gathering the operands would be worse than running that."""
        return None

    def forget_eager_calls(self) -> None:
        """Clears the cache of eager calls, so that the next ones are lowered again."""
        self._jitted.cache_clear()

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):  # a kernel exists only as a lowering
            return self._jitted(tuple(params.items()))(*operands)

    def _abstract_eval(self, *avals: Any, **params: Any) -> Any:
        first = avals[0]
        sharding = next((aval.sharding for aval in avals if not aval.sharding.mesh.empty), first.sharding)
        signature = self.signature(avals, **params)
        spec = partitioning.spec(signature.results[0], signature.placement(sharding.mesh, avals))
        shape = (*first.shape[:-1], params.get("width", first.shape[-1]))
        return first.update(shape=shape, weak_type=False, sharding=sharding.update(spec=spec))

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
        out_sharding = ctx.avals_out[0].sharding
        is_split = is_left_to_xla(ctx.module_context.axis_context)
        by_types = is_split and out_sharding.mesh.are_all_axes_explicit
        can_split = by_types or partitioning.can_ask_xla(ctx, partitioned)
        if is_split and not can_split and (reference := self.partitionable_reference(**params)):
            return mlir.lower_fun(without_explicit_axes(reference, out_sharding), multiple_results=False)(
                ctx, *operands
            )

        signature = self.signature(ctx.avals_in, **params)
        params = {name: value for name, value in params.items() if name != "pairing"}
        fn = None
        if implementation == "cpu" and platform != "cpu":
            raise ValueError(
                f"{self.primitive.name}: implementation='cpu' cannot run on {ctx.module_context.platforms}"
            )
        if implementation == "pallas" or (implementation is None and platform != "cpu" and self._prefers_pallas):
            try:
                ctx = unvarying(ctx)
                fn = self._pallas_fn(platform, ctx, can_split, implementation, hints=hints, **params)
            except chips.UnsupportedKernel as reason:
                _warn_once(f"{self.primitive.name} runs through XLA, which is slower: {reason}")
        elif implementation is None and platform == "cpu" and (missing := library.why_unavailable()):
            _warn_once(f"{missing}. Until then XLA does their work, and packed weights can be slower than float32.")
        elif platform == "cpu" and implementation != "xla" and (implementation or allows_native(ctx.module_context)):
            fn = functools.partial(self._cpu, **params)
        local = functools.partial(self.on_one_device, signature, fn or functools.partial(self._xla, **params))
        if by_types:
            mapped = functools.partial(partitioning.by_types, local, signature, out_sharding.mesh)
            return mlir.lower_fun(mapped)(ctx, *operands)
        run = functools.partial(partitioning.by_xla, local, signature) if can_split else functools.partial(local, {})
        return mlir.lower_fun(without_explicit_axes(lambda *x: list(run(*x)), [out_sharding]))(ctx, *operands)

    def _pallas_fn(
        self, platform: str, ctx: Any, can_split: bool, implementation: str | None, **params: Any
    ) -> Callable[..., jax.Array]:
        """Returns the Pallas kernel for a lowering, guarded if there is a device to check it on."""
        if platform == "tpu" and not can_split and is_left_to_xla(ctx.module_context.axis_context):
            raise chips.UnsupportedKernel(
                "a TPU kernel cannot be partitioned in an export or a partly manual shard_map"
            )
        if any(jax.export.is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape):
            raise chips.UnsupportedKernel("a Pallas kernel needs sizes that are not symbolic")
        chip = chips.for_platform(platform)
        if platform == "cuda" and ctx.module_context.lowering_parameters.for_export:
            if chip.family == "triton":
                raise chips.UnsupportedKernel("JAX cannot export a Triton kernel")
            if jax.default_backend() != "gpu":
                _warn_once(f"without a GPU at hand, kernels are exported for {chip.name}, and run on no other chip")
        pallas = functools.partial(self._pallas, chip=chip, interpret=platform == "cpu", **params)

        def run_pallas(*operands: jax.Array) -> jax.Array:
            # Mosaic has no 64-bit indices, and the kernels broadcast scalars freely.
            with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), _without_mesh(platform, operands[0]):
                return pallas(*operands)

        is_checked = implementation is None and not ctx.module_context.lowering_parameters.for_export
        device = guard.local_device(platform) if is_checked else None
        try:
            jax.eval_shape(run_pallas, *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in))
        except ScheduleError as error:
            if params["hints"] is None:
                raise chips.UnsupportedKernel(f"no schedule of these shapes fits {chip.name}") from error
            raise
        except Exception as error:
            if device is None or isinstance(
                error, chips.UnsupportedKernel
            ):  # The guard meets any other again, and reports it.
                raise
        if device is None:
            return run_pallas
        hints = params.pop("hints")
        return guard.Guarded(self.primitive.name, run_pallas, self._xla, params, device, timed=hints is None)


def with_other_inputs_fixed(
    fn: Callable[..., Any], inputs: Sequence[Any], positions: Sequence[int]
) -> Callable[..., Any]:
    """Returns `fn(*inputs)` as a function of only the inputs at `positions`."""

    def run(*values: Any) -> Any:
        given = dict(zip(positions, values, strict=True))
        return fn(*(given.get(position, x) for position, x in enumerate(inputs)))

    return run


def _vary_alike(operands: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, makes each operand vary over the axes that any of them does."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return tuple(
        lax.pcast(operand, tuple(sorted(union - axes, key=str)), to="varying") if union - axes else operand
        for operand, axes in zip(operands, varying, strict=True)
    )


def unvarying(ctx: Any) -> Any:
    """Returns a lowering context without varying axes, which Pallas's interpreter cannot mix with its own values."""
    plain = jax.typeof(0).manual_axis_type
    avals_in = [aval.update(manual_axis_type=plain) for aval in ctx.avals_in]
    avals_out = [aval.update(manual_axis_type=plain) for aval in ctx.avals_out]
    return ctx.replace(avals_in=avals_in, avals_out=avals_out)


def _without_mesh(platform: str, x: jax.Array) -> Any:
    """Returns a context that hides the caller's mesh, under which XLA traces a shard whose operands have none."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if platform == "cpu" and mesh.empty else contextlib.nullcontext()


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)
