"""Which arrays of a call are the batch, and what to tell a user whose function mixes its examples."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxaccel.display.terminal import printable, warn
from jaxaccel.formats import trees
from jaxaccel.tracing import calls
from jaxaccel.tracing.trainable import Slot
from jaxaccel.training.split.draws import is_key
from jaxaccel.training.split.values import SMALL, TRAINED, MixesExamples, Split, sources_of

PER_WORKER = "to compute the loss on each worker's own examples and average that, pass per_worker=True"


def find_batch(frame: calls.Frame, arrays: list[Any], replicated: calls.Statics, workers: int) -> dict[int, str]:
    """Returns the arrays that are split over the workers, by index, each with a name for messages.

    Args:
      frame: the static part of the call.
      arrays: the arrays of the call.
      replicated: the arguments that the user named in `replicated=`.
      workers: the number of workers.
    """
    args, kwargs = frame.unflatten([Slot(number) for number in range(len(arrays))])
    params_and_state = _slots([args[0], *filter(_is_nnx, jax.tree.leaves((args, kwargs), _is_nnx))])
    names: dict[int, str] = {}
    for name, argument in (*enumerate(args), *kwargs.items()):
        if name not in (replicated.names if isinstance(name, str) else replicated.numbers):
            names |= {n: printable(f"argument {name} {path}".strip()) for n, path in _slots(argument).items()}
    sizes = {n: arrays[n].shape[0] for n in names if n not in params_and_state and _may_hold_examples(arrays[n])}
    size = _common_size({names[n]: size for n, size in sizes.items() if not is_key(arrays[n])}, workers)
    batch = {number: names[number] for number in sizes if sizes[number] == size}
    if not batch and workers > 1:
        warn(
            "the loss function was given no batch to split; if it closes over one, every worker gathers and "
            "computes all of it, so pass the batch as an argument"
        )
    return batch


def tables_among(mixing: MixesExamples, arrays: list[Any], batch: Collection[int]) -> set[int]:
    """Returns the arrays behind a conflict that only happen to have the batch's length, such as class weights.

    Such a table is small and does not depend on the parameters. Either it disagrees with other arguments about the
    examples' axis, or it is a vector whose entries are mixed with each other, as those of a noise schedule are.
    """
    split = [value for value in mixing.inputs if isinstance(value.layout, Split)]
    if _multiplies_pairs(mixing):
        return set()
    # A gather looks things up in its first operand. Otherwise the batch usually comes first.
    if mixing.eqn.primitive.name != "gather":
        split.sort(key=lambda value: -min(value.sources - {TRAINED}, default=0))
    for value in split:
        others = sources_of(other for other in split if other is not value)
        if TRAINED in value.sources or value.sources & others or not value.sources < set(batch):
            continue
        are_vectors = all(arrays[number].ndim == 1 for number in value.sources)
        if len(split) == 1 and not (are_vectors or is_key(value.array)):
            continue
        if sum(arrays[number].size for number in value.sources) <= SMALL:
            return set(value.sources)
    return set()


def mixing_error(mixing: MixesExamples, batch: Mapping[int, str]) -> ValueError:
    """Returns the error that tells a user where their function mixes examples, and what to do about it."""
    names = [batch[number] for number in sorted(sources_of(mixing.inputs)) if number in batch]
    listed = ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")
    line = printable(source_info_util.summarize(mixing.eqn.source_info))
    location = f", at {line}" if line else ""
    return ValueError(
        f"the loss function mixes examples that are on different workers: {mixing.eqn.primitive.name} {mixing}"
        f"{location}. The examples are along the first axis of {listed}. If an argument is no "
        f"batch, name it in replicated=; {PER_WORKER}"
    )


def _multiplies_pairs(mixing: MixesExamples) -> bool:
    """Whether a matrix product would have an entry for each pair of examples, as in a contrastive loss."""
    if mixing.eqn.primitive.name != "dot_general" or len(mixing.inputs) != 2:
        return False
    contracted, _ = mixing.eqn.params["dimension_numbers"]
    sides = zip(mixing.inputs, contracted, strict=True)
    return all(isinstance(value.layout, Split) and value.layout.axis not in axes for value, axes in sides)


def _common_size(sizes: Mapping[str, int], workers: int) -> int | None:
    """Returns the batch size, or None without arrays. Raises if sizes differ or the workers cannot share it."""
    names = collections.defaultdict(list)
    for name, size in sizes.items():
        names[size].append(name)
    if len(names) > 1:
        found = ", ".join(f"{size} in {names[size][0]}" for size in list(names)[:3])
        raise ValueError(
            f"arrays after the parameters are split along their first axis, but its size is {found}; name the "
            "arguments that are no batch in replicated="
        )
    for size, (name, *_) in names.items():
        if size == 0 or size % workers:
            raise ValueError(f"{name} has {size} examples, which {workers} workers cannot share equally")
    return next(iter(names), None)


def _slots(tree: Any) -> dict[int, str]:
    """Returns the path of each `Slot` in a tree, by its number."""
    pairs = jax.tree.leaves_with_path(tree)
    return {slot.number: trees.spell(keys) for keys, slot in pairs if isinstance(slot, Slot)}


def _is_nnx(node: Any) -> bool:
    return trees.is_module(node) or trees.is_variable(node)


def _may_hold_examples(x: Any) -> bool:
    if trees.is_packed(x) or not x.ndim:
        return False
    return bool(x.shape != (2,) or x.dtype != jnp.uint32)  # as from jax.random.PRNGKey
