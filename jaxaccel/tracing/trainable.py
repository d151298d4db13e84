"""Which leaves of an argument are differentiated."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import trees

_Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A placeholder for the array with this index among those of a call."""

    number: int


class Trainable:
    """The leaves of some parameters that are trained: the floats that the NNX filter `wrt` picks.

    The filter sees each variable with its path from the root of the parameters. Outside an NNX module, it sees a plain
    array as an `nnx.Param`, so the default picks every such array, as `jax.grad` does.

    Attributes:
      numbers: their indices among the arrays of the parameters, in the order of the leaves of `tree`.
      paths: their paths, in the same order.

    Raises:
      ValueError: if that leaves nothing to train.
    """

    def __init__(self, params: Any, wrt: Any) -> None:
        leaves, structure = trees.flatten(params)
        arrays = list(filter(trees.is_array, leaves))
        counter = itertools.count()
        slots = structure.unflatten([Slot(next(counter)) if trees.is_array(leaf) else None for leaf in leaves])
        predicate = nnx.filterlib.to_predicate(wrt)

        def picks(path: _Path, node: Any) -> bool:
            return predicate(path, jax.tree.map(lambda slot: arrays[slot.number], node))

        picked, structure = trees.flatten(_filter_tree(slots, picks))
        trained = structure.unflatten([slot if is_float(arrays[slot.number]) else None for slot in picked])
        found, self._structure = trees.flatten(trained)
        if not found:
            raise ValueError(_why_nothing_is_trained(params, wrt))
        self.numbers = [slot.number for slot in found]
        self.paths = trees.paths(trained)

    def tree(self, leaves: Sequence[Any]) -> Any:
        """Returns the leaves in the structure that gradients have.

        That is a filtered `nnx.State` for a module or a state. Any other tree has None for what is not trained.
        """
        return self._structure.unflatten(leaves)


def is_float(leaf: Any) -> bool:
    """Whether a leaf can be differentiated: it holds floats or complex numbers, and is not packed."""
    return not trees.is_packed(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _filter_tree(tree: Any, picks: Callable[[_Path, Any], bool], prefix: _Path = ()) -> Any:
    """Returns a tree of slots without those that `picks` rejects. `prefix` is the path of the tree itself."""

    def is_node(node: Any) -> bool:
        return trees.is_module(node) or trees.is_box(node) or (isinstance(node, nnx.State) and node is not tree)

    def filter_node(keys: _Path, node: Any) -> Any:
        path = (*prefix, *map(trees.key_of, keys))
        if trees.is_module(node):
            return nnx.state(node, lambda inner_path, variable: picks((*path, *inner_path), variable))
        if isinstance(node, nnx.State):
            return _filter_tree(node, picks, path)
        if trees.is_variable(node):
            return node if picks(path, node) else None
        # A plain array, or one in Linen's box for a partitioned parameter.
        return jax.tree.map(lambda slot: slot if picks(path, nnx.Param(slot)) else None, node)

    filtered = jax.tree.map_with_path(filter_node, tree, is_leaf=is_node)
    structure: Any = jax.tree.structure(tree)
    if isinstance(tree, nnx.State) and structure != jax.tree.structure(filtered):
        return nnx.filter_state(filtered, lambda _, node: node is not None)
    return filtered


def _why_nothing_is_trained(params: Any, wrt: Any) -> str:
    leaves = zip(trees.flatten(params)[0], trees.paths(params), trees.variables(params), strict=True)
    floats = [(path, variable) for leaf, path, variable in leaves if trees.is_array(leaf) and is_float(leaf)]
    if not floats:
        return "the parameters hold no floats to differentiate; integers and packed weights are not trained"
    kinds = sorted({"plain arrays" if variable is None else type(variable).__name__ for _, variable in floats})
    name = wrt.__name__ if isinstance(wrt, type) else repr(wrt)
    return (
        f"wrt={name} picks none of the {len(floats)} float parameters, which are {', '.join(kinds)} with paths such as "
        f"{floats[0][0]!r}; give a filter of their type or their path, such as nnx.PathContains"
    )
