"""GPU instructions that Pallas has no name for. Each comes with its meaning in JAX, which the interpreter runs.

The lanes of a warp are 8 quads of 4, as in the fragments of the tensor cores. A pair is an int32 that holds two
bfloat16 values.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

# Versions of JAX that refuse a write to a kernel's input assume one unless they are told.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"


def tiled(tiles: Sequence[tuple[int, ...]], warps: Sequence[Any], lanes: Sequence[Any]) -> Any:
    """Returns the layout that spreads these axes of the tiled shape over warps and lanes, with the last in a vector."""
    tiling = plgpu.Tiling(tuple(tiles))
    layout = mgpu.TiledLayout(tiling, tuple(warps), tuple(lanes), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@dataclasses.dataclass(frozen=True)
class Registers:
    """Instructions on arrays of one shape and layout."""

    shape: tuple[int, ...]
    layout: Any
    interpreted: bool

    def iota(self, axis: int) -> jax.Array:
        """Returns each element's index along an axis."""
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def full(self, value: float, dtype: Any) -> jax.Array:
        """Returns an array of one value."""
        return plgpu.layout_cast(jnp.full(self.shape, value, dtype), self.layout)

    def gather(self, ref: Any, index: jax.Array, shifts: Sequence[int] = (0,)) -> list[jax.Array]:
        """Returns `ref[index + shift]` for each shift. A thread loads one vector, whose first index must be aligned."""
        if self.interpreted:
            values = ref[...]
            return [values.at[index + shift].get(mode="fill") for shift in shifts]
        result = plgpu.ShapeDtypeStruct(self.shape, ref.dtype, self.layout)

        @plgpu.inline_mgpu(arg_types=(_READ_ONLY, self.layout), return_type=[result] * len(shifts))
        def load(_: Any, memory: Any, index: Any) -> list[Any]:
            kind = ir.VectorType.get((index.layout.vector_length,), memory.type.element_type)
            size = index.layout.vector_length * ref.dtype.itemsize
            loaded = [llvm.load(kind, address, alignment=size) for address in _addresses(memory, index, shifts)]
            return [_array(_elements(register), result) for register in loaded]

        return load(ref, index)

    def prefetch(self, ref: Any, index: jax.Array, shifts: Sequence[int] = (0,)) -> None:
        """Starts to bring what `gather` would load into the L2 cache."""
        if self.interpreted:
            return

        @plgpu.inline_mgpu(arg_types=(_READ_ONLY, self.layout))
        def start(_: Any, memory: Any, index: Any) -> None:
            nothing = ir.Type.parse("!llvm.void")
            for address in _addresses(memory, index, shifts):
                llvm.inline_asm(nothing, [address], "prefetch.global.L2 [$0];", "l", has_side_effects=True)

        start(ref, index)

    def mask_and_flip(self, x: jax.Array, mask: int, flip: int) -> jax.Array:
        """Returns `(x & mask) ^ flip`. The compiler would take two instructions for it."""
        if self.interpreted:
            return (x & mask) ^ flip
        return self._elementwise(f"lop3.b32 $0, $1, {mask}, {flip}, 0x6A;", x)  # The last is the truth table.

    def swap_middle_bytes(self, x: jax.Array) -> jax.Array:
        """Returns each int32 with its second and third byte swapped."""
        if self.interpreted:
            return (x & ~0xFFFF00) | ((x >> 8) & 0xFF00) | ((x & 0xFF00) << 8)
        return self._elementwise("prmt.b32 $0, $1, 0, 0x3120;", x)

    def pair(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """Returns the pair of two floats, rounded to the nearest."""
        if self.interpreted:
            return lax.bitcast_convert_type(jnp.stack([low, high], -1).astype(jnp.bfloat16), jnp.int32)
        return self._elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", low, high)

    def multiply_add(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        """Returns `a * b + c` for each half of these pairs, rounded once."""
        if self.interpreted:
            result = _halves(a) * _halves(b) + _halves(c)
            return self.pair(result[..., 0], result[..., 1])
        return self._elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)

    def sum_over_quad(self, x: jax.Array) -> jax.Array:
        """Returns in each lane the sum of its quad, whose lanes must be neighbours along the first axis."""
        if self.interpreted:
            return x.reshape(-1, 4, *x.shape[1:]).sum(axis=1).repeat(4, axis=0)
        for distance in (1, 2):
            x += self._elementwise(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", x)
        return x

    def _elementwise(self, ptx: str, *operands: jax.Array) -> jax.Array:
        result = plgpu.ShapeDtypeStruct(self.shape, jnp.dtype(jnp.int32), self.layout)

        @plgpu.inline_mgpu(arg_types=[self.layout] * len(operands), return_type=result)
        def run(_: Any, *arrays: Any) -> Any:
            constraints = ",".join(["=r", *("f" if x.dtype == jnp.float32 else "r" for x in operands)])
            integer = ir.IntegerType.get_signless(32)
            effects = ptx.startswith("shfl")
            each = zip(*map(_values, arrays), strict=True)
            values = [llvm.inline_asm(integer, x, ptx, constraints, has_side_effects=effects) for x in each]
            return _array(values, result)

        return run(*operands)


def warp_products(
    sums: Registers, total: jax.Array, weights: Registers, pairs: Sequence[jax.Array], inputs: Registers, x: jax.Array
) -> jax.Array:
    """Adds to `total[warp, 8 rows, columns]` each warp's product over its four groups.

    Args:
      sums: the shape and layout of `total`.
      total: the float32 sums so far.
      weights: the shape and layout of each of `pairs`.
      pairs: four `int32[16 groups, columns]`, which hold 8 weights of each group.
      inputs: the shape and layout of `x`.
      x: the activations, `bfloat16[8 rows, 16 groups, 8]`.
    """
    if sums.interpreted:
        values = jnp.concatenate([_halves(pair) for pair in pairs], axis=2).reshape(4, 4, -1, 8)
        return total + jnp.einsum("rwgi,wgci->wrc", x.reshape(8, 4, 4, 8).astype(jnp.float32), values)
    result = plgpu.ShapeDtypeStruct(sums.shape, total.dtype, sums.layout)

    @plgpu.inline_mgpu(arg_types=(sums.layout, inputs.layout, *[weights.layout] * 4), return_type=result)
    def run(_: Any, total: Any, x: Any, *pairs: Any) -> Any:
        float32 = ir.F32Type.get()
        values = np.array(_values(total), object).reshape(2, -1)
        left = np.array([_values(pair) for pair in pairs], object)
        words = vector.bitcast(ir.VectorType.get((4,), ir.IntegerType.get_signless(32)), x.registers.item())
        right = _elements(words)
        for pair in (0, 2):
            for column in range(0, values.shape[1], 2):
                # The instruction's left operand has columns of the weight as its rows, and so has its result.
                accumulators = values[:, column : column + 2].T
                operands = [
                    *left[pair : pair + 2, column : column + 2].flat,
                    *right[pair : pair + 2],
                    *accumulators.flat,
                ]
                kind = llvm.StructType.get_literal([float32] * 4)
                new = llvm.inline_asm(kind, operands, _MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f")
                for i in range(4):
                    accumulators.flat[i] = llvm.extractvalue(float32, new, [i])
        return _array(list(values.flat), result)

    return run(total, x, *pairs)


def left_operand(weights: Registers, pairs: Sequence[jax.Array]) -> jax.Array:
    """Returns `bfloat16[columns, 8 * len(pairs)]` in the `WGMMA` layout, from `int32[4 groups, columns]` pairs.

    No value changes its thread, so the columns come out in another order, which `in_column_order` undoes.
    """
    columns = weights.shape[1]
    if weights.interpreted:
        values = _halves(jnp.stack(pairs)).reshape(len(pairs), 4, 4, 8, -1, 2, 2)
        return jnp.einsum("pgwqmhi->mwhqpgi", values).reshape(columns, -1).astype(jnp.bfloat16)
    result = plgpu.ShapeDtypeStruct((columns, 8 * len(pairs)), jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=[weights.layout] * len(pairs), return_type=result)
    def run(_: Any, *pairs: Any) -> Any:
        words = np.array([_values(pair) for pair in pairs], object).reshape(len(pairs), -1, 2).swapaxes(0, 1)
        kind = ir.VectorType.get((2,), ir.BF16Type.get())
        return _array([x for word in words.flat for x in _elements(llvm.bitcast(kind, word))], result)

    return run(*pairs)


def in_column_order(outputs: Registers, sums: jax.Array) -> jax.Array:
    """Returns `[rows, columns]` from the `[columns, rows]` product of a `left_operand`."""
    rows, columns = outputs.shape
    if outputs.interpreted:
        return jnp.einsum("mwhqr->rwqmh", sums.reshape(-1, 4, 2, 8, rows)).reshape(rows, columns)
    result = plgpu.ShapeDtypeStruct(outputs.shape, sums.dtype, outputs.layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def run(_: Any, sums: Any) -> Any:
        values = np.array(_values(sums), object).reshape(-1, rows // 8, 2, 2)
        return _array(list(values.transpose(1, 3, 0, 2).flat), result)

    return run(sums)


def _halves(pairs: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(pairs, jnp.bfloat16).astype(jnp.float32)


def _elements(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def _values(array: Any) -> list[Any]:
    """Returns the scalars that one thread holds."""
    return [value for register in array.registers.flat for value in _elements(register)]


def _array(values: Sequence[Any], like: Any) -> Any:
    """Returns the array in which one thread holds these scalars. It is the inverse of `_values`."""
    layout = like.layout.to_mgpu()
    length = layout.vector_length
    kind = ir.VectorType.get((length,), values[0].type)
    registers = np.empty(layout.registers_shape(like.shape), object)
    for number in range(registers.size):
        registers.flat[number] = vector.from_elements(kind, values[number * length : (number + 1) * length])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu.utils.is_signed(like.dtype))


def _addresses(memory: Any, index: Any, shifts: Sequence[int]) -> list[Any]:
    element = memory.type.element_type
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memory), [_elements(index.registers.item())[0]], element)
    return [mgpu.utils.getelementptr(first, [shift], element) for shift in shifts]
