"""What the TPU kernels share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from jaxaccel.kernels.pallas import unpack
from jaxaccel.kernels.pallas.chips import MIB, Chip


def compiler_params(chip: Chip, buffers: int, *, parallel: int, sequential: int = 0) -> pltpu.CompilerParams:
    """Returns the parameters of a kernel whose blocks take `buffers` bytes, with VMEM to spare for temporaries."""
    semantics: Any = ("parallel",) * parallel + ("arbitrary",) * sequential
    return pltpu.CompilerParams(
        dimension_semantics=semantics, vmem_limit_bytes=min(2 * buffers + 16 * MIB, chip.memory)
    )


def dot(left: Sequence[jax.Array], right: Sequence[jax.Array], right_axis: int = 0) -> Any:
    """Returns the float32 product of two matrices that are split into bfloat16 terms."""
    numbers = (((1,), (right_axis,)), ((), ()))
    first, *others = (
        lax.dot_general(a, b, numbers, lax.Precision.DEFAULT, jnp.float32) for a, b in unpack.pairs(left, right)
    )
    return sum(others, first)
