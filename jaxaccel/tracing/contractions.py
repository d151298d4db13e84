"""Carrying out the products and lookups that `derived.py` plans."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.shards import without_explicit_axes
from jaxaccel.kernels.axes import transposed
from jaxaccel.tracing import derived, experts, filters, jaxprs, packed_ops, uses
from jaxaccel.tracing.derived import Derived, Plan
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.uses import Axes
from jaxaccel.tracing.views import View


@dataclasses.dataclass(frozen=True)
class Contractor:
    """Runs one product or lookup on a derived weight. It is the `derived.Runner` of that equation.

    Attributes:
      eqn: the product or lookup.
      as_floats: returns the array that a value stands for, given its type.
      activations: as for `matmul`.
      explicit_axes: the mesh axes that are explicit outside the product, and automatic inside it.
    """

    eqn: Equation
    as_floats: Callable[[Any, Any], Any]
    activations: str | None
    explicit_axes: tuple[Any, ...] = ()

    def run(self, inputs: Sequence[Any]) -> jax.Array | None:
        """Returns the equation's result, or None if it is no such product or its weights do not serve it."""
        eqn = self.eqn
        product = uses.product_axes(eqn, [x if derived.is_weight(x) else None for x in inputs])
        if product is None:
            return self._rows(inputs) if inputs and isinstance(inputs[0], Derived) else None
        operand, axes = product
        plan = derived.plan(inputs[operand], axes)
        if plan is None or not all(
            uses.serves(view.source.split, view, view_axes.use) for view, view_axes in plan.products
        ):
            return None
        result = eqn.outvars[0].aval.sharding
        if axes.is_convolution or not result.mesh.explicit_axes:
            return self._product(plan, axes, operand, inputs)
        # The steps of a plan say nothing of shardings, so XLA chooses theirs.
        inner = dataclasses.replace(self, explicit_axes=result.mesh.explicit_axes)
        y: jax.Array = without_explicit_axes(lambda: inner._product(plan, axes, operand, inputs), result)()
        return y

    def floats(self, value: Any, aval: Any) -> Any:
        """Returns the array that an input stands for, expanding it if it is a weight."""
        return self._from_outside(lambda: jnp.asarray(self.as_floats(value, aval)))

    def _from_outside(self, read: Callable[[], Any]) -> Any:
        """Calls `read` with the mesh axes explicit again, as they were where its values were made."""
        if not self.explicit_axes:
            return read()
        return jax.sharding.explicit_axes(read, axes=self.explicit_axes, in_sharding=())()

    def _product(self, plan: Plan, axes: Axes, operand: int, inputs: Sequence[Any]) -> jax.Array:
        eqn = self.eqn
        x = self.floats(inputs[1 - operand], eqn.invars[1 - operand].aval)
        if axes.is_convolution:
            y = self._convolution(plan, x)
        elif eqn.primitive is experts.primitive:
            x, gates = (jnp.asarray(a, jnp.float32) for a in (x, self.floats(inputs[2], eqn.invars[2].aval)))
            y = experts.run_gated(eqn.params["labels"], x, gates, functools.partial(plan.run, self))
        elif axes.is_routed:
            y = self._ragged_dot(plan, jnp.asarray(x, jnp.float32), self.floats(inputs[2], eqn.invars[2].aval))
        else:
            y = self._dot(plan, jnp.asarray(x, jnp.float32), operand)
        return y.reshape(eqn.outvars[0].aval.shape).astype(eqn.outvars[0].aval.dtype)

    def multiply(self, view: View, axes: Axes, x: jax.Array, layers: jax.Array | None) -> jax.Array:
        """Multiplies by a view of a packed weight, as `derived.Runner.multiply` describes."""
        use = axes.use
        if isinstance(use, uses.Product):
            return packed_ops.multiply(self._from_outside(lambda: view), axes, x, layers, self.activations)
        y = filters.convolve(self.eqn, view, use, x, self.activations)
        return y.reshape(1, -1, y.shape[-1])

    def _convolution(self, plan: Plan, x: jax.Array) -> jax.Array:
        batch, channels, *spatial = self.eqn.params["dimension_numbers"].out_spec
        order = (batch, *spatial, channels)
        y = plan.run(self, x, None).reshape([self.eqn.outvars[0].aval.shape[axis] for axis in order])
        return transposed(y, np.argsort(order).tolist())

    def _ragged_dot(self, plan: Plan, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        (contracted,), _ = self.eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0]
        x = jnp.moveaxis(x, contracted, 1)
        ends = jnp.cumsum(jnp.asarray(group_sizes, jnp.int32))
        groups = jnp.searchsorted(ends, jnp.arange(len(x), dtype=jnp.int32), side="right", method="compare_all")
        # Rows past the last group give zeros.
        return plan.run(self, x[:, None], jnp.where(groups < len(ends), groups, -1).astype(jnp.int32))

    def _dot(self, plan: Plan, x: jax.Array, operand: int) -> jax.Array:
        contracted, batch = (list(pair[1 - operand]) for pair in self.eqn.params["dimension_numbers"])
        groups = batch, [axis for axis in range(x.ndim) if axis not in batch + contracted], contracted
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        y = plan.run(self, x.transpose([axis for group in groups for axis in group]).reshape(sizes), None)
        return y if operand else y.swapaxes(1, 2)

    def _rows(self, inputs: Sequence[Any]) -> jax.Array | None:
        """Looks up rows of a scaled table, and scales only those. Returns None for any other equation."""
        eqn = self.eqn
        weight, *indices = inputs
        if (table := derived.scaled_table(weight, eqn)) is None:
            return None
        view = table[0]
        use = uses.classify(eqn, [view], 0)
        if not isinstance(use, uses.Rows) or use.axis is None or not uses.serves(view.source.split, view, use):
            return None
        rows = packed_ops.rows(eqn, use.axis, view, indices)
        return derived.scale_rows(weight, rows, lambda array: jaxprs.bind(eqn, [array, *indices])[0], self)
