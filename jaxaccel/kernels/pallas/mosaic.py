"""What the Mosaic GPU kernels share: register layouts, loads, and the synchronous tensor-core instruction."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from jaxaccel.kernels.pallas.chips import Chip

SUMS = plgpu.Layout.WGMMA
"""The layout of both tensor-core instructions' results, and of the left operand of `wgmma`."""
LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)
# `SUMS` and `RIGHT` with one value in a register, where they have two.
_SUMS_ONE_BY_ONE = plgpu.Layout.TILED(plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), (-8,), (-4, -3), -1)
_RIGHT_ONE_BY_ONE = plgpu.Layout.TILED(plgpu.Tiling(((16, 8), (8, 8), (2, 1))), (plgpu.Replicated(4),), (-3, -4), -1)


def kernel(
    body: Callable[..., None],
    name: str,
    out: Any,
    interpret: Any,
    blocks: int,
    warpgroups: int = 1,
    scratch: Sequence[Any] = (),
    reduces_across_warps: bool = False,
) -> Any:
    """Returns a function that launches `body`, whose axes are `"block"` and, if there are several, `"warpgroup"`."""
    # The other semantics infer layouts, and know no step between those of `load`.
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    if not reduces_across_warps:
        params = params.replace(reduction_scratch_bytes=0)
    body.__name__ = name
    threads: dict[str, Any] = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=params,
        interpret=interpret or None,
        **threads,
    )


def swizzle_for(chip: Chip, rows: int, columns: int, dtype: Any, most: int) -> int:
    """Returns the widest swizzle that cuts a block into whole tiles of 8 rows. Before Hopper, four warps copy them."""
    width = columns * jnp.dtype(dtype).itemsize
    warps = 1 if chip.has_copy_engine else 4
    return max(n for n in (32, 64, 128) if n <= most and width % n == 0 and rows // 8 * (width // n) % warps == 0)


def block(
    rows: int, columns: int, dtype: Any, swizzle: int, origin: Callable[..., tuple[Any, Any]], held_stages: int = 0
) -> plgpu.BlockSpec:
    """Returns the spec of a tile. `origin` returns its first row, a multiple of 8, and its block of columns."""

    def index(*step: jax.Array) -> tuple[Any, Any]:
        row, column = origin(*step)
        return pl.multiple_of(row, 8), column

    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.BlockSpec(
        (pl.Element(rows), columns),
        index,
        transforms=(tiling, swizzling),
        delay_release=held_stages,
        oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
    )


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    """The steps that differ between chips, or that the interpreter has no rule for."""

    chip: Chip
    interpreted: bool

    def release(self) -> None:
        """Ends a pipeline step, so that the copy engine overwrites nothing that is still being read."""
        if self.interpreted or self.chip.has_copy_engine:
            plgpu.commit_smem()

    def load_across(self, ref: Any, layout: Any, rows: jax.Array | None = None) -> jax.Array:
        """Loads a matrix whose memory does not run the way that the layout pairs values, one value at a time.

        Past so many `rows` it returns zeros.
        """
        single = _RIGHT_ONE_BY_ONE if layout is RIGHT else _SUMS_ONE_BY_ONE
        x = plgpu.load(ref, layout=single, optimized=False)
        if rows is not None:
            # Not in `RIGHT`, where Mosaic's iota gives both rows of a pair the same number.
            x = jnp.where(
                plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=single) < rows, x, jnp.zeros((), x.dtype)
            )
        return self.regroup(x, single, layout)

    def regroup(self, x: jax.Array, old: Any, new: Any) -> jax.Array:
        """Converts between layouts that give each thread the same values in the same order, at no cost."""
        if self.interpreted:
            return x

        @plgpu.inline_mgpu(arg_types=(old,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, new))
        def regrouped(_: Any, array: Any) -> Any:
            layout = new.to_mgpu()
            values = [
                vector.extract(r, [], [i]) for r in array.registers.flat for i in range(array.layout.vector_length)
            ]
            kind = ir.VectorType.get((layout.vector_length,), array.mlir_dtype)
            length = layout.vector_length
            registers = np.empty(layout.registers_shape(x.shape), object)
            for number in range(registers.size):
                registers.flat[number] = vector.from_elements(kind, values[number * length : (number + 1) * length])
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=array.is_signed)

        return regrouped(x)

    def mma(self, total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        """Returns `total + left @ right`, from arrays in the layouts `SUMS`, `SUMS` and `RIGHT`."""
        if self.interpreted:
            return total + lax.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, self.regroup(left, SUMS, LEFT), right)


def store(ref: Any, value: jax.Array) -> None:
    """Writes to global memory in pieces of any size. Newer versions of JAX refuse parts of a cache line by default."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def filled(shape: tuple[int, ...], value: float, layout: Any = SUMS) -> jax.Array:
    """Returns a float32 array of one value, in this layout."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def divide(x: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """Returns `divmod(x, n)` for an index, without the steps that a negative one would need."""
    return lax.div(x, jnp.int32(n)), lax.rem(x, jnp.int32(n))
