"""An `nnx.Cache` is not saved with the weights, since a file would pin its size and keep what was last decoded."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.formats import placement, trees

_ZEROED_BY_FLAX = ("cached_key", "cached_value", "cache_index")
"""The caches that `nnx.MultiHeadAttention.init_cache` fills with zeros. Any other may start with other values."""


def cache_paths(tree: Any) -> set[str]:
    """Returns the paths of the leaves that are not saved. A tree of nothing but caches is saved on purpose."""
    trees.check_acyclic(tree)
    holders = dict(zip(trees.paths(tree), trees.variables(tree), strict=True))
    paths = {path for path, variable in holders.items() if isinstance(variable, nnx.Cache)}
    return paths if len(paths) < len(holders) else set()


def without_caches(tree: Any) -> Any:
    """Returns the tree with None for each cache that is not saved."""
    if not cache_paths(tree):
        return tree

    def is_leaf(node: Any) -> bool:
        return trees.is_variable(node) or trees.is_stored(node)

    return jax.tree.map(lambda node: None if isinstance(node, nnx.Cache) else node, tree, is_leaf=is_leaf)


def empty_caches(tree: Any, paths: Collection[str]) -> dict[str, jax.Array]:
    """Returns arrays for those of Flax's attention caches at these paths that have only a shape."""
    return {
        path: jnp.zeros(x.shape, x.dtype, device=placement.requested_sharding(x))
        for path, x in trees.arrays_by_path(tree).items()
        if path in paths and isinstance(x, jax.ShapeDtypeStruct) and path.rpartition("/")[2] in _ZEROED_BY_FLAX
    }
