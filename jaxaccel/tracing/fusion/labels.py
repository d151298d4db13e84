"""Following axes through transposes, reshapes and broadcasts, by giving each a letter as `einsum` does.

An axis of size 1 has no letter, and one that a reshape has merged has several.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxaccel.kernels.axes import transposed
from jaxaccel.tracing.fusion.flat import Node

Label = tuple[int, ...]
"""The letters of one axis, the most significant first."""
Labels = tuple[Label, ...]
"""The label of each axis of an array."""


class Letters:
    """The letters of one match, as numbers. A reshape that cuts through a letter splits it in two everywhere."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._halves: dict[int, Label] = {}
        self._whole: set[int] = set()

    def size(self, letter: int) -> int:
        """Returns the size of the axis that a letter stands for."""
        return self._sizes[letter]

    def sizes(self, letters: Iterable[int]) -> list[int]:
        """Returns the size of each of these letters."""
        return [self._sizes[letter] for letter in letters]

    def agree(self, several: Iterable[Labels]) -> bool:
        """Whether several arrays have the same letters in each axis."""
        return len({tuple(tuple(self.flatten([label])) for label in labels) for labels in several}) == 1

    def keep_whole(self, *letters: int) -> None:
        """Forbids later reshapes to split these letters."""
        self._whole.update(letters)

    def flatten(self, labels: Iterable[Label]) -> list[int]:
        """Returns the letters of some axes in row-major order, with those that were split replaced by their parts."""
        letters = []
        for letter in itertools.chain.from_iterable(labels):
            if letter in self._halves:
                letters += self.flatten([self._halves[letter]])
            else:
                letters.append(letter)
        return letters

    def of_product(self, node: Node, given: Mapping[int, Labels] | None = None) -> tuple[Labels, Labels, Labels]:
        """Returns the labels of a `dot_general`'s two operands and its result. `given` holds those of one operand."""
        first = next(iter(given or {}), 0)
        second = 1 - first
        labels = {first: given[first] if given else tuple(map(self.new, node.inputs[first].shape))}
        contracted, batch = node.params["dimension_numbers"]
        partners = dict(zip([*contracted[second], *batch[second]], [*contracted[first], *batch[first]], strict=True))
        labels[second] = tuple(
            labels[first][partners[axis]] if axis in partners else self.new(size)
            for axis, size in enumerate(node.inputs[second].shape)
        )
        result = [labels[0][axis] for axis in batch[0]]
        for side in (0, 1):
            result += [x for axis, x in enumerate(labels[side]) if axis not in (*contracted[side], *batch[side])]
        return labels[0], labels[1], tuple(result)

    def forward(self, node: Node, labels: Labels) -> Labels | None:
        """Returns the labels of the result of a transpose, a reshape or a broadcast, whose new axes have no letters."""
        shape = node.outputs[0].shape
        if node.name == "transpose":
            return tuple(labels[axis] for axis in node.params["permutation"])
        if node.name == "broadcast_in_dim":
            placed = dict(zip(node.params["broadcast_dimensions"], labels, strict=True))
            return tuple(placed.get(axis, ()) for axis in range(len(shape)))
        return labels if shape == node.inputs[0].shape else self.regrouped(labels, shape)

    def backward(self, node: Node, labels: Labels) -> Labels | None:
        """Returns the labels of the input of a transpose, a reshape or a broadcast, or None for any other node."""
        if node.name == "transpose":
            return tuple(labels[position] for position in np.argsort(node.params["permutation"]))
        if node.name == "broadcast_in_dim":
            positions = zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True)
            return tuple(labels[position] if size != 1 else () for position, size in positions)
        return self.regrouped(labels, node.inputs[0].shape) if node.keeps_order else None

    def permuted(self, array: Any, order: Sequence[int], wanted: Sequence[int]) -> Any:
        """Returns an array with its letters in another row-major order, in any shape."""
        if list(order) == list(wanted):
            return array
        return transposed(lax.reshape(array, self.sizes(order)), [order.index(letter) for letter in wanted])

    def new(self, size: int) -> Label:
        """Returns the label of a new axis, which is unrelated to the others."""
        if size == 1:
            return ()
        self._sizes.append(size)
        return (len(self._sizes) - 1,)

    def regrouped(self, labels: Labels, shape: Sequence[int]) -> Labels | None:
        """Returns the same letters in the axes of another shape, or None if its axes cut across them."""
        remaining = self.flatten(labels)[::-1]
        regrouped = []
        for size in shape:
            label = []
            while size > 1:
                if not remaining:
                    return None
                letter = remaining.pop()
                if size % self._sizes[letter]:
                    if self._sizes[letter] % size or letter in self._whole:
                        return None
                    self._halves[letter] = self.new(size) + self.new(self._sizes[letter] // size)
                    letter, rest = self._halves[letter]
                    remaining.append(rest)
                label.append(letter)
                size //= self._sizes[letter]
            regrouped.append(tuple(label))
        return tuple(regrouped)
