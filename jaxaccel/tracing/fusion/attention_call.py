"""Calling the attention kernel for what the pattern has found."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaccel.kernels import strided_attention
from jaxaccel.tracing.fusion import flat
from jaxaccel.tracing.fusion.flat import Graph, Value
from jaxaccel.tracing.fusion.labels import Labels, Letters
from jaxaccel.tracing.fusion.operands import Source
from jaxaccel.tracing.views import clamp


@dataclasses.dataclass(frozen=True)
class Change:
    """One step from the product to the logits.

    Attributes:
      op: "mul" or "div" by a scalar, "tanh", "add" or "sub" of a bias, or "keep" or "hide" where a mask is true.
      labels: the letters of the scores' axes at this step.
      origins: where the operands come from, so that a step that is written twice compares equal to itself.
      operands: the scalar, the bias, or the mask and the scalar that it fills in.
    """

    op: str
    labels: Labels
    origins: tuple[Any, ...]
    operands: tuple[Value, ...] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Call:
    """The native call for one match of attention.

    Attributes:
      graph: the graph that holds the match.
      letters: the letters of the match's axes.
      names: the kernel's name for each letter that is not picked.
      sources: the arrays that hold the queries, the keys and the values.
      changes: the changes to the scores, in their order.
      out: the result.
      out_labels: the letters of the result's axes.
      zeroes_hidden_rows: whether a query that sees no key returns zeros.
      rounded: whether the products may be computed in 16-bit integers.
    """

    graph: Graph
    letters: Letters
    names: dict[int, str]
    sources: Sequence[Source]
    changes: Sequence[Change]
    out: Value
    out_labels: Labels
    zeroes_hidden_rows: bool
    rounded: bool

    @property
    def operands(self) -> list[Value]:
        """The values that the call reads, each once."""
        values = [x for change in self.changes for x in change.operands]
        for source in self.sources:
            values += [source.value, *(x for x in source.picks.values() if isinstance(x, Value))]
        return list(dict.fromkeys(values))

    def __call__(self, *given: Any, partitioned: bool = False) -> list[Any]:
        """Runs the kernel on the arrays of `operands`, and returns a list of the one result."""
        arrays = dict(zip(self.operands, given, strict=True))
        bias, mask, options = self._terms(arrays)
        orders = [self.letters.flatten(source.labels) for source in self.sources]
        q, k, v = (arrays[source.value] for source in self.sources)
        q_shape, *shapes = map(self.letters.sizes, orders)
        picks: list[Any] = []
        for source, order in zip(self.sources, orders, strict=True):
            for letter in order:
                index = source.picks.get(letter)
                if isinstance(index, Value):
                    picks.append(clamp(arrays[index], self.letters.size(letter) - 1))
                elif index is not None:
                    picks.append(index)
        out = self.letters.flatten(self.out_labels)
        written = sorted(out, key=lambda letter: self.names[letter] == "e")
        axes = strided_attention.Axes(*map(self._spell, [*orders, self._varying(bias), self._varying(mask), written]))
        terms = (None if x is None else x.squeeze() for x in (bias, mask))
        q = q.reshape(q_shape).astype(jnp.float32)
        options |= {"picks": picks, "shapes": shapes, "rounded": self.rounded, "partitioned": partitioned}
        result = strided_attention.attend(q, k, v, *terms, axes=axes, **options)
        if self.zeroes_hidden_rows:
            places = [self._score_letters.index(letter) for letter in written[:-1]]
            result = jnp.where(mask.any(axis=-1, keepdims=True).transpose([*places, -1]), result, np.float32(0))
        return [self.letters.permuted(result, written, out).reshape(self.out.shape).astype(self.out.dtype)]

    def _terms(self, arrays: dict[Value, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Folds the changes into one bias and one mask. Returns those, and the kernel's other options."""
        scale: Any = np.float32(1)
        cap: Any = None
        bias = None
        mask = None
        fill = None
        bias_after_mask = False
        for change in self.changes:
            operands = [flat.without_broadcasts(arrays[x], self.graph.varying_axes(x)) for x in change.operands]
            operands = [x if x.dtype == bool else x.astype(jnp.float32) for x in operands]
            if change.op in ("mul", "div"):
                apply = jnp.multiply if change.op == "mul" else jnp.divide
                factor = operands[0].reshape(())
                scale = apply(scale, factor) if cap is None else scale
                cap, bias, fill = (None if x is None else apply(x, factor) for x in (cap, bias, fill))
            elif change.op == "tanh":
                cap = np.float32(1)
            elif change.op in ("add", "sub"):
                term = self._aligned(operands[0] if change.op == "add" else -operands[0], change.labels)
                bias = term if bias is None else bias + term
                bias_after_mask = mask is not None
            else:
                visible = self._aligned(operands[0] if change.op == "keep" else ~operands[0], change.labels)
                mask = visible if mask is None else mask & visible
                fill = operands[1].reshape(())
        return bias, mask, {"scale": scale, "cap": cap, "fill": fill, "bias_after_mask": bias_after_mask}

    @property
    def _score_letters(self) -> list[int]:
        """The letters of the scores: the outer axes, then the queries, then the keys."""
        named = [letter for letter, name in self.names.items() if name not in "de"]
        return sorted(named, key=lambda letter: "qk".find(self.names[letter]))

    def _spell(self, order: Sequence[int]) -> str:
        return "".join(self.names.get(letter, "-") for letter in order)

    def _aligned(self, array: Any, labels: Labels) -> Any:
        """Returns a bias or a mask with an axis for each letter of the scores, of size 1 where it does not vary."""
        varying = self.letters.flatten(label for label, size in zip(labels, array.shape, strict=False) if size != 1)
        array = self.letters.permuted(array, varying, [letter for letter in self._score_letters if letter in varying])
        return array.reshape([self.letters.size(letter) if letter in varying else 1 for letter in self._score_letters])

    def _varying(self, aligned: Any) -> list[int]:
        if aligned is None:
            return []
        return [letter for letter, size in zip(self._score_letters, aligned.shape, strict=True) if size != 1]
