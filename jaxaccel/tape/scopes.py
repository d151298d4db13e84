"""Finding the layer of an operation that has no named scope, as in NNX and in plain JAX.

An operation that uses a parameter belongs to that parameter's layer. One between two such uses belongs to the layer
whose call it is nearer to on the Python stack, or else to what the two layers share. A derivative has the Python
frames of its operation, and the backward pass meets the operations in reverse, which tells repeated calls apart.
"""

import bisect
import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxaccel.tape.places import Place

_PARTS = {"kernel", "bias", "scale", "embedding", "weight", "offset", "gamma", "beta", "mean", "var", "w", "b", "W"}


class Clue(NamedTuple):
    """What is known of an entry. `layer` is that of a parameter that it reads."""

    phase: str
    place: Place
    layer: str | None
    is_matmul: bool
    is_sum_of_gradients: bool


def layer_of(path: str) -> str:
    """`blocks/0/up` for `blocks/0/up/kernel`. A parameter with a name of its own is its own layer."""
    # Haiku puts a `~` in the path of a layer that a constructor made, but not in its named scope.
    layer, _, last = path.replace("/~/", "/").rpartition("/")
    return layer if layer and last in _PARTS else path


def scopes(clues: Sequence[Clue]) -> list[str]:
    found = [""] * len(clues)
    forward = [i for i, clue in enumerate(clues) if clue.phase == "forward"]
    _between_uses(clues, forward, found)
    visits = _Visits(clues, forward)
    _recomputed(clues, visits, found)
    _custom_rules(clues, _mirror(clues, visits, found), found)
    own = ((clue.layer or "") if clue.is_matmul else "" for clue in clues)
    return ["/".join(clue.place.scopes) or scope or layer for clue, scope, layer in zip(clues, found, own, strict=True)]


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _between_uses(clues: Sequence[Clue], numbers: Sequence[int], found: list[str]) -> None:
    uses = [i for i in numbers if clues[i].layer]
    if not uses:
        return
    # Before the first use and after the last, an operation must lie inside the call of the model.
    model = _shared(clues[uses[0]].place.stack, clues[uses[-1]].place.stack)
    for number in numbers:
        at, stack = bisect.bisect_right(uses, number), clues[number].place.stack
        near = [clues[use] for use in uses[max(at - 1, 0) : at + 1]]
        depths = [_shared(stack, use.place.stack) for use in near]
        if own := clues[number].layer:
            found[number] = own
        elif len(near) == 1:
            found[number] = (near[0].layer or "") if depths[0] >= min(model + 1, len(near[0].place.stack) - 1) else ""
        else:
            before, after = ((use.layer or "").split("/") for use in near)
            common = _shared(before, after)
            is_list = common == 0 or before[min(common, len(before) - 1)].isdigit()
            parts = before[: common + is_list] if depths[0] == depths[1] else before if depths[0] > depths[1] else after
            found[number] = "/".join(parts)


class _Visits:
    """The forward entries by their site, and further by whether they are matmuls, and by their layer."""

    def __init__(self, clues: Sequence[Clue], forward: Sequence[int]) -> None:
        self._numbers = collections.defaultdict(list)
        for number in forward:
            clue = clues[number]
            for key in ((), (clue.is_matmul,), (clue.is_matmul, clue.layer)):
                self._numbers[clue.place.site, *key].append(number)

    def latest(self, limit: int, *key: object) -> int | None:
        numbers = self._numbers.get(key)
        return numbers[max(bisect.bisect_right(numbers, limit) - 1, 0)] if numbers else None

    def earliest(self, limit: int, *key: object) -> int | None:
        numbers = self._numbers.get(key)
        return numbers[min(bisect.bisect_left(numbers, limit), len(numbers) - 1)] if numbers else None


def _recomputed(clues: Sequence[Clue], visits: _Visits, found: list[str]) -> None:
    """Each takes the scope of its first run, which lies as it does beside the nearest use of a parameter."""
    again = [i for i, clue in enumerate(clues) if "recomputed" in clue.place.transforms]
    uses = [i for i in again if clues[i].layer]
    for number in again:
        at, site = bisect.bisect(uses, number), clues[number].place.site
        use = min(uses[max(at - 1, 0) : at + 1], key=lambda use: abs(use - number), default=number)
        anchor = visits.latest(number, clues[use].place.site, clues[use].is_matmul, clues[use].layer) or 0
        match = visits.latest(anchor, site) if number < use else visits.earliest(anchor, site)
        found[number] = clues[number].layer or ("" if match is None else found[match])


def _mirror(clues: Sequence[Clue], visits: _Visits, found: list[str]) -> list[int]:
    """Gives the backward entries that have no forward one."""
    unmatched = []
    at, scope, spent = len(clues), "", -1
    for number, clue in enumerate(clues):
        if clue.phase == "forward":
            at = number
        if clue.phase != "backward" or "recomputed" in clue.place.transforms:
            continue
        site, match = clue.place.site, None
        if clue.layer:
            match = visits.latest(at, site, clue.is_matmul, clue.layer)
        elif clue.is_matmul:
            # A weight's gradient comes first among the two of its matmul, and comes once.
            match = visits.latest(at - (at == spent), site, True)
        elif not clue.is_sum_of_gradients:
            match = visits.latest(at, site)
        if match is not None:
            at, scope = match, found[match]
            spent = match if clue.is_matmul and clues[match].layer else spent
        elif not clue.is_sum_of_gradients:
            unmatched.append(number)
        found[number] = clue.layer or scope
    return unmatched


def _custom_rules(clues: Sequence[Clue], numbers: Sequence[int], found: list[str]) -> None:
    """The entries of one call of a `custom_vjp` rule share the layer whose parameter it uses.

    Sites are numbered as they are first met, so within a call they count up.
    """
    calls: list[list[int]] = []
    for before, number in itertools.pairwise([-2, *numbers]):
        if number > before + 1 or clues[number].place.site < clues[before].place.site:
            calls.append([])
        calls[-1].append(number)
    for call in calls:
        layer = next(filter(None, (clues[number].layer for number in call)), "")
        for number in call:
            found[number] = clues[number].layer or layer or ("" if clues[number].is_matmul else found[number])
