"""Stand-ins for weights, whose uses the rewriter turns into equations that name them and hold no values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.shards import stack_sharding

product = Primitive("tapped_product")
"""Takes `x` and `layer` as the packed matmul does. Its parameters are `path`, `transposed` and `width`."""
lookup = Primitive("tapped_lookup")
"""Takes `columns` and `layers` as `take_columns` does. Its parameters are `path` and `width`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TappedWeight(QuantizedArray):
    """Stands for the weight at `path`. It has the static data of a packed one, and neither codes nor scales."""

    path: str = dataclasses.field(default="", metadata={"static": True})

    @classmethod
    def of(cls, path: str, shape: tuple[int, ...], dtype: Any, split: Split, sharding: Any = None) -> "TappedWeight":
        """Returns the stand-in for a weight of this shape and dtype that will be packed with this split."""
        like = split.abstract("f32", dtype, shape)
        exponent: Any = np.zeros(like.stack_shape, np.int32)
        if sharding:  # The function is traced with the sharding that this leaf shows.
            exponent = jax.device_put(exponent, stack_sharding(split, shape, sharding))
        leaves: dict[str, Any] = {"codes": None, "scales": None, "exponent": exponent}
        return cls(**vars(like) | leaves, path=path)

    def multiply(self, x: jax.Array, layer: jax.Array, transposed: bool) -> jax.Array:
        """Emits the tap for a product of `x` with one layer of the weight, or with its transpose."""
        _, inputs, outputs = self.split.matrices
        return product.bind(x, layer, path=self.path, transposed=transposed, width=inputs if transposed else outputs)

    def take_columns(self, layers: jax.Array, columns: jax.Array) -> jax.Array:
        """Emits the tap for a lookup of these columns, each in its layer."""
        return lookup.bind(columns, layers, path=self.path, width=self.split.matrices[1])

    def dequantize(self) -> jax.Array:
        """Returns the whole weight in floats, as a lookup of all its columns."""
        layers, _, outputs = self.split.matrices
        columns = self.take_columns(*jnp.indices((layers, outputs), jnp.int32))
        return self.split.from_matrices(columns.swapaxes(1, 2)).reshape(self.shape)


def _result(operand: Any, leading_axes: int, width: int) -> Any:
    spec = jax.P(*tuple(operand.sharding.spec)[:leading_axes], None)
    shape = (*operand.shape[:leading_axes], width)
    return operand.update(
        shape=shape, dtype=np.dtype(np.float32), weak_type=False, sharding=operand.sharding.update(spec=spec)
    )


product.def_abstract_eval(lambda x, layer, *, path, transposed, width: _result(x, x.ndim - 1, width))
lookup.def_abstract_eval(lambda columns, layers, *, path, width: _result(columns, columns.ndim, width))
