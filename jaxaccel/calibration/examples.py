"""Calibration examples: checking them against the function's main example, and holding some out."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.display.terminal import printable
from jaxaccel.formats import trees
from jaxaccel.tracing.calls import Statics

T = TypeVar("T")

HELD_OUT_PERIOD = 8
"""One example in this many is held out."""


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """The arguments of one call, after the parameters. `name` is what errors call it."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Examples:
    """All the calls that are known when a function is built.

    Attributes:
      main: the example that the function was traced with, which may have only shapes.
      fit: the calibration examples to round the weights against.
      held_out: the calibration examples to measure the error on.
      has_weights: whether the parameters have values.
    """

    main: Example
    fit: Sequence[Example]
    held_out: Sequence[Example]
    has_weights: bool = True

    @classmethod
    def of(cls, main: Example, items: Sequence[Any], statics: Statics) -> "Examples":
        """Checks that each tuple of arguments has the structure of the main example, and holds some out."""
        fit, held_out = hold_out([_checked(name_of(number), item, main, statics) for number, item in enumerate(items)])
        return cls(main, fit, held_out)

    @property
    def runnable(self) -> list[Example]:
        """The main example if it and the parameters have values, and otherwise nothing."""
        leaves = jax.tree.leaves((self.main.args, self.main.kwargs))
        has_values = self.has_weights and not any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        return [self.main] if has_values else []

    @property
    def measured(self) -> list[Sequence[Example]]:
        """The groups of examples on which the error is measured. The worst group's error counts."""
        if self.held_out:
            return [self.held_out]
        return [group for group in (self.runnable, self.fit) if group]

    @property
    def timed(self) -> Example:
        """The example on which the speedup is measured."""
        return [*self.runnable, *self.held_out, *self.fit, self.main][0]


def name_of(number: int) -> str:
    """Returns what error messages call the calibration example with this number."""
    return f"calibration example {number} (counted from 0)"


def as_items(data: Any) -> tuple[Any, ...]:
    """Returns the items of calibration data. NumPy arrays are copied, since a loader may fill one buffer again."""
    # These can be iterated, but would yield characters, keys, rows or the names of columns.
    is_single_value = isinstance(data, str | bytes | Mapping) or trees.is_array(data) or hasattr(data, "columns")
    is_texts = getattr(getattr(data, "dtype", None), "kind", None) in ("U", "O", "T")
    if (is_single_value and not is_texts) or not isinstance(data, Iterable):
        raise TypeError(
            "calibration must be an iterable of argument tuples, or for a text model of strings, not "
            f"{type(data).__name__}"
        )
    items = tuple(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, item) for item in data)
    if not items:
        raise ValueError("calibration has no examples")
    return items


def hold_out(items: Sequence[T]) -> tuple[list[T], list[T]]:
    """Returns the items to round against and those to measure on: every eighth from the last, but never the first."""
    held = range(len(items) - 1, 0, -HELD_OUT_PERIOD)
    return [item for number, item in enumerate(items) if number not in held], [items[number] for number in held]


def _checked(name: str, item: Any, like: Example, statics: Statics) -> Example:
    """Returns a calibration item as an `Example`, if it has the structure of `like` and valid values."""
    count = len(like.args)
    if not isinstance(item, tuple | list):
        raise TypeError(
            f"{name} must be a tuple of the arguments after the parameters, such as (x,), not {type(item).__name__}"
        )
    has_kwargs = bool(like.kwargs) and len(item) == count + 1 and isinstance(item[-1], Mapping)
    if len(item) != count + has_kwargs:
        raise ValueError(f"{name} has {len(item)} arguments, and the function's example has {count}")
    example = Example(name, tuple(item[:count]), {**like.kwargs, **(item[-1] if has_kwargs else {})})
    leaves, structure = _flatten(example, statics)
    expected_leaves, expected = _flatten(like, statics)
    if structure != expected:
        raise ValueError(printable(f"{name} has the structure {structure}, and the function's example has {expected}"))
    for (keys, leaf), (_, expected_leaf) in zip(leaves, expected_leaves, strict=True):
        label = printable(f"{name}: argument {trees.spell(keys[1:])}")
        if _kind(leaf) != _kind(expected_leaf):
            raise ValueError(f"{label} is {_kind(leaf)}, and in the function's example {_kind(expected_leaf)}")
        _check_values(label, leaf)
    return example


def _flatten(example: Example, statics: Statics) -> tuple[list[Any], Any]:
    # The parameters are argument 0, as for `static_argnums`.
    return jax.tree.flatten_with_path(statics.mark((None, *example.args), example.kwargs), trees.is_stored)


def _kind(leaf: Any) -> str:
    """Returns, in words, what must be the same in every example. Sizes may differ."""
    if not (trees.is_array(leaf) or type(leaf) in (int, float, complex)):
        return f"a {type(leaf).__name__}"
    dtype = leaf.dtype if trees.is_array(leaf) else np.dtype(type(leaf))
    kinds = {"floats": jnp.floating, "integers": jnp.integer}
    holds = next((word for word, kind in kinds.items() if jnp.issubdtype(dtype, kind)), str(dtype))
    return f"an array of {holds} with {getattr(leaf, 'ndim', 0)} axes"


def _check_values(label: str, leaf: Any) -> None:
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise ValueError(f"{label} has a shape but no values")
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    has_floats = isinstance(leaf, float) or (is_array and jnp.issubdtype(leaf.dtype, jnp.floating))
    if has_floats and not np.all(np.asarray(leaf) < np.inf):  # A mask may hold -Inf.
        raise ValueError(f"{label} holds NaN or Inf")
