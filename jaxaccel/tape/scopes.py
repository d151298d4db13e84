"""Finding the layer of an operation that has no named scope, as in NNX and in plain JAX.

An operation that uses a parameter belongs to that parameter's layer. One between two such uses belongs to the layer
whose call it is nearer to on the Python stack, or else to what the two layers share. A derivative has the Python
frames of its operation, and the backward pass meets the operations in reverse, which tells repeated calls apart. The
gradient of a matmul is also known by the operand that the two share, and by the parameter whose gradient it becomes.
"""

import bisect
import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxaccel.tape.entries import Phase
from jaxaccel.tape.locations import Location

_LEAVES = {"kernel", "bias", "scale", "embedding", "weight", "offset", "gamma", "beta", "mean", "var", "w", "b", "W"}
"""The usual names of the parameters within one layer."""


class ScopeHint(NamedTuple):
    """The facts about one entry from which its scope is inferred.

    Attributes:
      phase: the entry's phase.
      location: where its equation is in the user's program.
      layer: the layer of a parameter that it reads, or None if it reads none.
      kind: the entry's kind.
      is_sum_of_gradients: whether it adds up the cotangents of a value that has several uses.
      operands: for each operand, the id of the entry that produced it, or a negative number for an input.
      flops: the FLOPs of one run.
    """

    phase: Phase
    location: Location
    layer: str | None
    kind: str
    is_sum_of_gradients: bool
    operands: tuple[int, ...]
    flops: int | None

    @property
    def is_matmul(self) -> bool:
        """Whether the entry is a matmul or a convolution."""
        return self.kind == "matmul"


def layer_of(path: str) -> str:
    """Returns `blocks/0/up` for `blocks/0/up/kernel`. A parameter with an unusual name is a layer of its own."""
    # Haiku puts a `~` in the path of a layer that a constructor made, but not in its named scope.
    layer, _, last = path.replace("/~/", "/").rpartition("/")
    return layer if layer and last in _LEAVES else path


def infer_scopes(hints: Sequence[ScopeHint], gradients: Mapping[int, str]) -> list[str]:
    """Returns the scope of each entry.

    Args:
      hints: one for each entry.
      gradients: for each entry that produces the gradient of a parameter, the layer of that parameter.
    """
    scopes = [""] * len(hints)
    forward = [i for i, hint in enumerate(hints) if hint.phase == "forward"]
    _assign_forward_scopes(hints, forward, scopes)
    index = _ForwardIndex(hints, forward, scopes)
    unmatched = _assign_recomputed_scopes(hints, index, scopes)
    unmatched += _assign_backward_scopes(hints, index, _weight_gradients(hints, gradients), scopes)
    _assign_custom_rule_scopes(hints, sorted(unmatched), scopes)
    for number, hint in enumerate(hints):
        weight_layer = hint.layer if hint.is_matmul else None
        scopes[number] = "/".join(hint.location.scopes) or scopes[number] or weight_layer or ""
    return scopes


def _common_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _assign_forward_scopes(hints: Sequence[ScopeHint], forward: Sequence[int], scopes: list[str]) -> None:
    """Sets the scope of each forward entry, from the uses of parameters just before and after it."""
    uses = [i for i in forward if hints[i].layer]
    if not uses:
        return
    model_depth = _common_prefix_length(hints[uses[0]].location.stack, hints[uses[-1]].location.stack)
    for number in forward:
        hint = hints[number]
        following = bisect.bisect_right(uses, number)
        neighbours = [hints[use] for use in uses[max(following - 1, 0) : following + 1]]
        if hint.layer:
            scopes[number] = hint.layer
        elif len(neighbours) == 2:
            scopes[number] = _scope_between(hint, neighbours[0], neighbours[1])
        else:
            # Before the first use and after the last, an operation must lie inside the call of the model.
            (use,) = neighbours
            depth = _common_prefix_length(hint.location.stack, use.location.stack)
            if depth >= min(model_depth + 1, len(use.location.stack) - 1):
                scopes[number] = use.layer or ""


def _scope_between(hint: ScopeHint, before: ScopeHint, after: ScopeHint) -> str:
    """Returns the layer of the neighbour that is nearer on the Python stack, or for a tie the block around both."""
    depth_before = _common_prefix_length(hint.location.stack, before.location.stack)
    depth_after = _common_prefix_length(hint.location.stack, after.location.stack)
    if depth_before != depth_after:
        nearer = before if depth_before > depth_after else after
        return nearer.layer or ""
    components = (before.layer or "").split("/")
    common = _common_prefix_length(components, (after.layer or "").split("/"))
    # Between top-level layers, or between the items of a list, the work goes to the earlier one.
    is_sequence = common == 0 or components[min(common, len(components) - 1)].isdigit()
    return "/".join(components[: common + 1 if is_sequence else common])


class _ForwardIndex:
    """Looks up forward entries by a key, which starts with their call site.

    The key may go on with whether the entry is a matmul, and then with its layer. For a matmul it may instead go on
    with `"scope"`, `"flops"` or `"operand"`, and a value of that.
    """

    def __init__(self, hints: Sequence[ScopeHint], forward: Sequence[int], scopes: Sequence[str]) -> None:
        self._numbers = collections.defaultdict(list)
        for number in forward:
            hint = hints[number]
            keys: list[tuple[object, ...]] = [(), (hint.is_matmul,), (hint.is_matmul, hint.layer)]
            if hint.is_matmul:
                keys += [("scope", scopes[number]), ("flops", hint.flops)]
                keys += [("operand", operand) for operand in hint.operands]
            for key in keys:
                self._numbers[hint.location.call_site, *key].append(number)

    def latest(self, limit: int, *key: object) -> int | None:
        """Returns the last entry with this key up to the entry `limit`, or else the first with this key, or None."""
        numbers = self._numbers.get(key)
        return numbers[max(bisect.bisect_right(numbers, limit) - 1, 0)] if numbers else None

    def earliest(self, limit: int, *key: object) -> int | None:
        """Returns the first entry with this key from the entry `limit` on, or else the last with this key, or None."""
        numbers = self._numbers.get(key)
        return numbers[min(bisect.bisect_left(numbers, limit), len(numbers) - 1)] if numbers else None


def _assign_recomputed_scopes(hints: Sequence[ScopeHint], index: _ForwardIndex, scopes: list[str]) -> list[int]:
    """Sets the scope of each recomputed entry to that of its first run. Returns the entries that have no first run.

    The first run has the same operands. Failing that, it has the same call site, on the same side of the nearest use
    of a parameter.
    """
    recomputed = [i for i, hint in enumerate(hints) if "recomputed" in hint.location.transforms]
    uses = [i for i in recomputed if hints[i].layer]
    first_runs = _first_runs(hints) if recomputed else {}
    unmatched = []
    for number in recomputed:
        match = first_runs.get(number)
        if match is None:
            call_site = hints[number].location.call_site
            after = bisect.bisect(uses, number)
            use = min(uses[max(after - 1, 0) : after + 1], key=lambda use: abs(use - number), default=number)
            anchor = index.latest(number, hints[use].location.call_site, hints[use].is_matmul, hints[use].layer) or 0
            match = index.latest(anchor, call_site) if number < use else index.earliest(anchor, call_site)
        scopes[number] = hints[number].layer or ("" if match is None else scopes[match])
        if match is None:
            unmatched.append(number)
    return unmatched


def _first_runs(hints: Sequence[ScopeHint]) -> dict[int, int]:
    """Maps each entry to the forward entry that computes the same value, if just one does, by value numbering."""
    numbering: dict[object, int] = {}
    values: list[int] = []
    runs = collections.defaultdict(list)
    for number, hint in enumerate(hints):
        operands = tuple(values[operand] if operand >= 0 else operand for operand in hint.operands)
        values.append(numbering.setdefault((hint.location.call_site, hint.kind, hint.flops, operands), len(numbering)))
        if hint.phase == "forward":
            runs[values[-1]].append(number)
    return {number: runs[value][0] for number, value in enumerate(values) if len(runs[value]) == 1}


def _weight_gradients(hints: Sequence[ScopeHint], gradients: Mapping[int, str]) -> dict[int, str]:
    """Returns a layer for each entry whose result goes only into that layer's gradient, through no further matmul."""
    layers = dict(gradients)
    for number in reversed(range(len(hints))):
        hint = hints[number]
        if hint.phase == "backward" and (number in layers or hint.is_matmul):
            layer = "" if hint.is_matmul else layers[number]
            for operand in hint.operands:
                layers[operand] = layer if layers.get(operand, layer) == layer else ""
    return layers


class _MatmulGradients:
    """Finds the forward matmul of each backward one. The two gradients of a matmul come together, in either order."""

    def __init__(self, hints: Sequence[ScopeHint], index: _ForwardIndex) -> None:
        self._hints = hints
        self._index = index
        self._last_match = len(hints)
        self._first_gradient: ScopeHint | None = None

    def match(self, hint: ScopeHint, weight_of: str | None, limit: int) -> int | None:
        """Returns the last forward matmul that fits, up to the entry `limit`. `weight_of` is the gradient's layer."""
        is_second = self._is_second_gradient(hint)
        limit = min(limit, self._last_match if is_second else self._last_match - 1)
        keys: list[tuple[object, ...]] = [("scope", layer) for layer in (hint.layer, weight_of) if layer]
        keys += [*(("operand", operand) for operand in hint.operands), ("flops", hint.flops), (True,)]
        for key in keys:
            match = self._index.latest(limit, hint.location.call_site, *key)
            if match is not None:
                if match > limit:  # a pullback that is called again starts from the end
                    match = self._index.latest(len(self._hints), hint.location.call_site, *key) or match
                self._first_gradient = None if is_second and match == self._last_match else hint
                self._last_match = match
                return match
        return None

    def _is_second_gradient(self, hint: ScopeHint) -> bool:
        first = self._first_gradient
        if first is None or first.location.call_site != hint.location.call_site:
            return False
        forward = self._hints[self._last_match]
        shares_cotangent = bool(set(first.operands).intersection(hint.operands).difference(forward.operands))
        # Matmuls whose results are summed share a cotangent too, but only one gradient of each reads the weight.
        return shares_cotangent and (not forward.layer or (first.layer or "") != (hint.layer or ""))


def _assign_backward_scopes(
    hints: Sequence[ScopeHint], index: _ForwardIndex, weight_gradients: Mapping[int, str], scopes: list[str]
) -> list[int]:
    """Sets the scope of each backward entry to that of its forward one. Returns the entries that have none."""
    unmatched = []
    position = len(hints)
    scope = ""
    matmuls = None
    for number, hint in enumerate(hints):
        if hint.phase == "forward":
            position = number
            matmuls = None
        if hint.phase != "backward" or "recomputed" in hint.location.transforms:
            continue
        match = None
        if hint.is_matmul:
            matmuls = matmuls or _MatmulGradients(hints, index)
            match = matmuls.match(hint, weight_gradients.get(number), position)
        elif hint.layer:
            match = index.latest(position, hint.location.call_site, False, hint.layer)
        elif not hint.is_sum_of_gradients:
            match = index.latest(position, hint.location.call_site)
        if match is not None:
            position = match
            scope = scopes[match]
        elif not hint.is_sum_of_gradients:
            unmatched.append(number)
        scopes[number] = scope if hint.is_matmul and match is not None else hint.layer or scope
    return unmatched


def _assign_custom_rule_scopes(hints: Sequence[ScopeHint], numbers: Sequence[int], scopes: list[str]) -> None:
    """Sets the scope of the entries in each call of a custom derivative rule to the layer whose parameter it uses.

    A rule without a parameter, such as that of attention, gets the scope of the last forward matmul that shares an
    operand with it. Call sites are numbered as they are first met, so within one call of a rule they count up.
    """
    calls: list[list[int]] = []
    for before, number in itertools.pairwise([-2, *numbers]):
        if number > before + 1 or hints[number].location.call_site < hints[before].location.call_site:
            calls.append([])
        calls[-1].append(number)
    readers = {
        operand: number
        for number, hint in enumerate(hints)
        if hint.phase == "forward" and hint.is_matmul and not hint.layer
        for operand in hint.operands
    }
    # A rule that takes a vjp of its own counts down too, and so falls into several calls, which read each other.
    for call in calls:
        layer = next(filter(None, (hints[number].layer for number in call)), "")
        sharing = [readers[operand] for number in call for operand in hints[number].operands if operand in readers]
        if sharing and not layer:
            layer = scopes[max(sharing)]
            readers |= dict.fromkeys(call, max(sharing))
        for number in call:
            scopes[number] = hints[number].layer or layer or ("" if hints[number].is_matmul else scopes[number])
