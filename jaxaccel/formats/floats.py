"""`FloatWeight`: a weight in plain floats that carries settings, as a `QuantizedArray` does."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.settings import TreeSettings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FloatWeight:
    """A weight that `accelerate` cast, or left in float in a tree with no packed weight to carry the settings.

    NumPy and `jax.numpy` take it as the array `values`, and it has that array's operators, methods and attributes.

    Attributes:
      values: the weight as it is stored.
      compute_dtype: the dtype that the function was written for, to which the weight is cast for each call.
      settings: the settings of the `accelerate` call that made the tree.
    """

    values: jax.Array
    compute_dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})
    settings: TreeSettings = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        """The number of axes of `values`."""
        return self.values.ndim

    @property
    def size(self) -> int:
        """The number of elements of `values`."""
        return self.values.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in which the weight is stored."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that `values` takes."""
        return self.size * self.dtype.itemsize

    __array_priority__ = 100  # As for a JAX array, so that NumPy's operators defer to it.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values":
            raise AttributeError(f"a FloatWeight has no attribute {name!r}")
        return getattr(self.values, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.values)

    def __repr__(self) -> str:
        return f"FloatWeight({self.values!r}, compute_dtype={self.compute_dtype})"


def _forward_to_values(name: str) -> Callable[..., Any]:
    """Returns a special method that calls that of `values`. Python does not ask `__getattr__` for these."""

    def method(*operands: Any) -> Any:
        first, *others = (x.values if isinstance(x, FloatWeight) else x for x in operands)
        return getattr(first, name)(*others)

    return method


_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_OTHER = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "len", "iter", "getitem")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER):
    setattr(FloatWeight, f"__{_name}__", _forward_to_values(f"__{_name}__"))


def as_computed(leaf: Any) -> Any:
    """Returns the array that a function gets for a `FloatWeight`, and any other leaf as it is."""
    return leaf.values.astype(leaf.compute_dtype) if isinstance(leaf, FloatWeight) else leaf


def compute_dtype(leaf: Any) -> Any:
    """Returns the dtype in which a function sees an array or a weight of any kind."""
    return leaf.compute_dtype if isinstance(leaf, FloatWeight) else leaf.dtype
