"""Which operands of a primitive may be partial sums, because the primitive is linear in them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaccel.tracing.jaxprs import Equation

_LINEAR_IN_ALL_FLOATS = frozenset(
    """
    add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice fft gather imag layout_constraint name neg pad psum real reduce_precision reduce_sum
    reduce_window_sum reshape reshard rev scatter scatter-add scatter-sub select_n sharding_constraint slice split
    squeeze stack stage stop_gradient sub tile transpose unstack with_memory_space_constraint
    """.split()  # noqa: SIM905
)

_LINEAR_IN_ONE_OF = {
    "conv_general_dilated": (0, 1),
    "div": (0,),
    "dot_general": (0, 1),
    "mul": (0, 1),
    "select_and_gather_add": (0,),
    "select_and_scatter_add": (0,),
    "triangular_solve": (1,),
}


def is_inexact(x: Any) -> bool:
    """Whether an array or a type holds floats or complex numbers."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def linear_operands(eqn: Equation, partial: Sequence[int]) -> list[int]:
    """Returns the operands to pass as partial sums, so that the outputs are partial sums. The rest must be summed.

    Args:
      eqn: an equation.
      partial: the operands that are partial sums now, the most expensive to all-reduce first.
    """
    name = eqn.primitive.name
    if not all(is_inexact(x.aval) for x in eqn.outvars):
        return []
    if name == "gather" and eqn.params["fill_value"] not in (None, 0) and not np.isnan(eqn.params["fill_value"]):
        return []
    if name in _LINEAR_IN_ALL_FLOATS:
        return [number for number, x in enumerate(eqn.invars) if is_inexact(x.aval)]
    return [number for number in partial if number in _LINEAR_IN_ONE_OF.get(name, ())][:1]
