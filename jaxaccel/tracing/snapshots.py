"""Flattening a call without flattening its NNX module again.

Flattening a large module runs Python for each of its parts, and takes as long as a small model's step. Checking that
nothing in it has changed is quicker.
"""

import itertools
import operator
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.tracing import calls
from jaxaccel.tracing.calls import Frame, Statics

Variables = Sequence[nnx.Variable[Any]]


def applies_to(params: Any) -> bool:
    """Whether a first argument is worth a snapshot: an NNX module or state."""
    return trees.is_module(params) or isinstance(params, nnx.State)


class _Snapshot:
    """One tree, with live views of everything in it that can be changed, apart from its variables' values."""

    def __init__(self, root: Any) -> None:
        self.variables = calls.variables(root)
        self.frames: dict[Frame, Frame] = {}
        self._views: list[Collection[Any]] = []
        is_watched = self._watch(root)
        self._lengths = list(map(len, self._views))
        self._contents = list(itertools.chain.from_iterable(self._views))
        self._metadata = [dict(variable.get_metadata()) for variable in self.variables]
        leaves = zip(trees.flatten(root)[0], trees.variables(root), strict=True)
        holders = [(leaf, variable) for leaf, variable in leaves if trees.is_array(leaf)]
        self._plain_arrays = {number: leaf for number, (leaf, variable) in enumerate(holders) if variable is None}
        self.is_usable = is_watched and len(holders) == len(self._plain_arrays) + len(self.variables)

    def arrays(self) -> list[Any] | None:
        """Returns the arrays that the tree holds now, or None if anything else in it has changed."""
        values = [variable.get_raw_value() for variable in self.variables]
        if not (
            self.is_usable
            and list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._contents))
            and [variable.get_metadata() for variable in self.variables] == self._metadata
            and all(map(trees.is_array, values))
        ):
            return None
        for number, array in self._plain_arrays.items():
            values.insert(number, array)
        return values

    def _watch(self, node: Any) -> bool:
        """Adds the views of a node and of those in it. Returns False if one has a form that cannot be watched."""
        if trees.is_variable(node) or trees.is_array(node) or node is None or jax.tree_util.all_leaves([node]):
            return True
        if isinstance(node, list | tuple):
            self._views.append(node)
            return all(map(self._watch, node))
        fields = node if isinstance(node, dict) else getattr(node, "__dict__", None)
        if fields is None:
            return not jax.tree.leaves(node)  # NNX keeps its own bookkeeping in such nodes.
        # A module lists the names of its attributes in one of them.
        self._views += [fields.values()] if trees.is_module(node) else [fields.keys(), fields.values()]
        return all(map(self._watch, fields.values()))


class Snapshots:
    """Flattens calls, with a snapshot of the last first argument for as long as that argument lives."""

    def __init__(self, statics: Statics | None) -> None:
        self._statics = statics
        self._last: list[Any] = []
        self._frames: dict[Frame, Frame] = {}

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Frame, Variables | None]:
        """Returns what `calls.flatten_call` does, and the call's variables if they are known."""
        if not (args and applies_to(args[0])):
            return *calls.flatten_call(args, kwargs, self._statics), None
        reference, snapshot = tuple(self._last) or (None, None)  # Another thread may clear the list.
        is_same = reference is not None and reference() is args[0]
        other_arrays, other_frame = calls.flatten_call((None, *args[1:]), kwargs, self._statics)
        module_arrays = snapshot.arrays() if is_same and snapshot else None
        if snapshot and module_arrays is not None and (known_frame := snapshot.frames.get(other_frame)):
            return module_arrays + other_arrays, known_frame, snapshot.variables

        arrays, frame = calls.flatten_call(args, kwargs, self._statics)
        # `jit` finds its program quickest by the very frame that it first saw.
        frame = self._frames.setdefault(frame, frame)
        is_unwatchable = is_same and snapshot and not snapshot.is_usable
        if module_arrays is None and not is_unwatchable:
            # A module that is built anew for each call would never use its snapshot.
            snapshot = _Snapshot(args[0]) if is_same else None
            last: list[Any] = []
            self._last = last
            last += [weakref.ref(args[0], lambda _: last.clear()), snapshot]
        if snapshot and not calls.variables((args[1:], kwargs)):
            snapshot.frames[other_frame] = frame
        return arrays, frame, None
