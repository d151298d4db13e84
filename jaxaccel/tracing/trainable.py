"""Which leaves of an argument are differentiated."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import trees


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for the array with this number."""

    number: int


class Trainable:
    """The leaves of some parameters that are trained: floats, and in an NNX module only those that `wrt` picks.

    Attributes:
      numbers: their places among the arrays of the parameters, in the order of the leaves of `tree`.
      paths: theirs, in the same order.
    """

    def __init__(self, params: Any, wrt: Any) -> None:
        leaves, structure = trees.flatten(params)
        counter = iter(range(len(leaves)))
        numbers = [next(counter) if trees.is_array(leaf) else -1 for leaf in leaves]
        slots = structure.unflatten(
            [Slot(n) if n >= 0 and is_float(leaf) else None for n, leaf in zip(numbers, leaves, strict=True)]
        )
        slots = jax.tree.map(lambda x: nnx.state(x, wrt) if trees.is_module(x) else x, slots, is_leaf=trees.is_module)
        found, self._structure = trees.flatten(slots)
        self.numbers, self.paths = [slot.number for slot in found], trees.paths(slots)

    def tree(self, leaves: Sequence[Any]) -> Any:
        """As gradients are: with an `nnx.State` for a module, and None for what is not trained."""
        return self._structure.unflatten(leaves)


def is_float(leaf: Any) -> bool:
    return not trees.is_packed(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
