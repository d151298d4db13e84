"""A label on each equation, which survives lowering and compiling, and leads back to the tape's entries."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

EquationPath = tuple[int, ...]
"""The Python `id` of each equation that encloses an operation, from the outermost, and then that of the operation."""

_PREFIX = "ja_eqn_"
_LABEL = re.compile(rf"{_PREFIX}(\d+)")


def innermost_label(text: str) -> int | None:
    """Returns the innermost label in an operation's name or location."""
    return max(map(int, _LABEL.findall(text)), default=None)


class Labels:
    """Numbers the equations of some jaxprs. A body that is called from several places gets new numbers for each.

    Args:
      recorded: the jaxprs that a `Recorder` walked.
      paths: the path of each of the recorder's entries.

    Attributes:
      jaxprs: copies of the jaxprs, with each equation's label as a named scope. They compile to the same code.
      equations: the original equations, indexed by label.
    """

    def __init__(self, recorded: Sequence[Any], paths: Sequence[EquationPath]) -> None:
        self.equations: list[Equation] = []
        self._labels: dict[EquationPath, int] = {}
        self._branches: list[range] = []
        self.jaxprs = [self._labelled(jaxpr, ()) for jaxpr in recorded]
        self._direct = collections.defaultdict(list)
        self._nested = collections.defaultdict(list)
        for entry, path in enumerate(paths):
            prefixes = (path[: end + 1] for end in range(len(path)))
            enclosing = [self._labels[prefix] for prefix in prefixes if prefix in self._labels]
            self._direct[enclosing[-1]].append(entry)
            for label in enclosing:
                self._nested[label].append(entry)

    def direct_entries(self, label: int | None) -> list[int]:
        """Returns the ids of the entries for an equation itself. A call has none, and a loop has one."""
        return [] if label is None else self._direct.get(label, [])

    def nested_entries(self, label: int | None) -> list[int]:
        """Returns the ids of the entries for an equation and for all the equations in its bodies."""
        return [] if label is None else self._nested.get(label, [])

    def branches(self) -> list[set[int]]:
        """Returns the ids of the entries in each branch of each `cond`."""
        return [{id for label in branch for id in self.direct_entries(label)} for branch in self._branches]

    def _labelled(self, jaxpr: Any, outer: EquationPath) -> Any:
        if not isinstance(jaxpr, Jaxpr):  # closed, before jax 0.11
            return jaxpr.replace(jaxpr=self._labelled(jaxpr.jaxpr, outer))
        return jaxpr.replace(eqns=[self._with_label(eqn, (*outer, id(eqn))) for eqn in jaxpr.eqns])

    def _with_label(self, eqn: Equation, path: EquationPath) -> Equation:
        label = len(self.equations)
        self._labels[path] = label
        self.equations.append(eqn)
        bodies = {name: x for name, x in eqn.params.items() if _holds_jaxprs(x)}
        params = eqn.params
        if bodies and jaxprs.executed_flow(eqn):
            params = {**params, **{name: self._labelled_bodies(x, path) for name, x in bodies.items()}}
        names = eqn.source_info.name_stack.extend(f"{_PREFIX}{label}")
        return eqn.replace(params=params, source_info=eqn.source_info.replace(name_stack=names))

    def _labelled_bodies(self, bodies: Any, path: EquationPath) -> Any:
        if not isinstance(bodies, tuple):
            return self._labelled(bodies, path)
        branches = []
        for body in bodies:
            first = len(self.equations)
            branches.append(self._labelled(body, path))
            self._branches.append(range(first, len(self.equations)))
        return tuple(branches)


def _holds_jaxprs(param: Any) -> bool:
    first = param[0] if type(param) is tuple and param else param
    return isinstance(first, Jaxpr | ClosedJaxpr)
