"""The pattern of attention: a product, changes to its scores, a softmax, and a product with the values.

The scores are followed forward from each product, through any transposes and reshapes. Every node that reads them must
be understood, so a step that is not attention's, or a value that is used elsewhere, leaves the equations as they are.
"""

import dataclasses
import enum
import functools
import heapq
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxaccel.formats.spec import FORMATS
from jaxaccel.kernels import strided_attention
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.fusion import operands
from jaxaccel.tracing.fusion.attention_call import Call, Change
from jaxaccel.tracing.fusion.flat import Graph, Match, NearMiss, Node, Value
from jaxaccel.tracing.fusion.labels import Labels, Letters
from jaxaccel.tracing.fusion.operands import DTYPES, Source

ANCHORS = ("dot_general",)

_MASKED_LOGIT = -1e9
"""Beside a product of queries and keys, a logit as low as this has no weight."""

_MAX_NODES = 64
"""How far the result of one product is followed. Along a residual stream it would otherwise be followed to the end."""


class _Stage(enum.Enum):
    """How far through the softmax a value between the two products is."""

    LOGITS = enum.auto()
    MAXIMUM = enum.auto()
    SHIFTED = enum.auto()
    EXPONENTIALS = enum.auto()
    SUM = enum.auto()
    WEIGHTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Scores:
    """What a value between the two products holds. Weights may be masked again, as by `softmax(where=)`."""

    stage: _Stage
    labels: Labels
    changes: tuple[Change, ...] = ()
    is_masked_again: bool = False


class _NotAttention(Exception):
    """Raised for a node that does not fit attention. Its message is the reason of the near miss."""


def find(graph: Graph) -> Iterator[Match | NearMiss]:
    """Yields a match or a near miss for each product whose result goes into a softmax."""
    rounded = any(
        node.name == "packed_matmul" and node.params["mode"] == "int8" and not FORMATS[node.params["format"]].floats
        for node in graph.nodes
    )
    for node in graph.nodes:
        if node.name != "dot_general" or node in graph.taken or not node.outputs[0].size:
            continue
        if found := _Matcher(graph, node).match(rounded):
            yield found


class _Matcher:
    """Follows the result of one product, in program order, until it reaches the product with the values."""

    def __init__(self, graph: Graph, first: Node) -> None:
        self._graph = graph
        self._first = first
        self._letters = Letters()
        self._left, self._right, labels = self._letters.of_product(first)
        self._scores = {first.outputs[0]: _Scores(_Stage.LOGITS, labels)}
        self._nodes = {first}
        self._key: int | None = None
        # Beside operands of 16 bits, steps of 16 bits are computed in float32.
        self._dtypes = {"float32", *(x.dtype for x in first.inputs)}

    def match(self, rounded: bool) -> Match | NearMiss | None:
        reasons = []
        last = None
        waiting = [(user.number, user) for user in set(self._first.outputs[0].users)]
        heapq.heapify(waiting)
        seen = {node for _, node in waiting}
        while waiting and len(seen) <= _MAX_NODES:
            _, node = heapq.heappop(waiting)
            if node.name == "dot_general" and last is None and self._weights_among(node.inputs):
                last = node
                continue
            try:
                self._scores[node.outputs[0]] = self._step(node)
            except _NotAttention as unfit:
                reasons.append(f"{unfit}{node.location}")
                continue
            self._nodes.add(node)
            for user in set(node.outputs[0].users) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.number, user))
        if not any(scores.stage is _Stage.WEIGHTS for scores in self._scores.values()):
            return NearMiss(reasons[0]) if reasons and self._resembles_attention() else None
        if any(value.is_needed for value in self._scores):
            reasons.append("its scores or weights are also returned")
        if last is None or waiting or reasons:
            # A softmax that no product follows may just be a classifier's.
            is_attention = last is not None or self._is_near_a_product()
            return NearMiss(reasons[0] if reasons else "it has too many steps") if is_attention else None
        try:
            return self._with_values(last, rounded)
        except _NotAttention as unfit:
            return NearMiss(f"{unfit}{last.location}")

    def _weights_among(self, values: Sequence[Value]) -> bool:
        return [self._scores[x].stage for x in values if x in self._scores] == [_Stage.WEIGHTS]

    def _is_near_a_product(self) -> bool:
        """Whether the weights reach a product after a step or two, such as dropout or a cast."""
        values = [value for value, scores in self._scores.items() if scores.stage is _Stage.WEIGHTS]
        for _ in range(3):
            users = [user for value in values for user in value.users]
            if any(user.name == "dot_general" for user in users):
                return True
            values = [value for user in users for value in user.outputs]
        return False

    def _resembles_attention(self) -> bool:
        """Whether any steps that keep the scores' size lead to exponentials that are summed, and on to a product."""
        exponentials = (x for x in _following(self._first.outputs[0]) if x.producer and x.producer.name == "exp")
        summed = (x for x in exponentials if _is_read_by(x, "reduce_sum"))
        return any(_is_read_by(weights, "dot_general") for x in summed for weights in _following(x))

    def _step(self, node: Node) -> _Scores:
        """Returns what a node's output holds, or raises `_NotAttention`."""
        known = [self._scores[x] for x in node.inputs if x in self._scores]
        scores = known[0]
        if len(node.outputs) != 1:
            raise _NotAttention(f"{node.name} takes the scores apart")
        if node.outputs[0].dtype not in (DTYPES if scores.stage is _Stage.WEIGHTS else self._dtypes):
            raise _NotAttention(f"{node.name} makes the scores {node.outputs[0].dtype}")
        if node.outputs[0].size > self._first.outputs[0].size:
            raise _NotAttention(f"{node.name} repeats the scores")
        if len(known) == 2:
            return self._normalized(node, *known)
        if len(known) > 2:
            raise _NotAttention(f"{node.name} combines the scores with themselves")
        if node.name == "convert_element_type":
            return scores
        if node.is_view or node.name == "broadcast_in_dim":
            is_statistic = scores.stage in (_Stage.MAXIMUM, _Stage.SUM)
            labels = self._letters.forward(node, scores.labels)
            if labels is None or not (is_statistic or node.outputs[0].size == node.inputs[0].size):
                raise _NotAttention(f"{node.name} rearranges the scores")
            return dataclasses.replace(scores, labels=labels)
        if (scores.stage, node.name) in ((_Stage.LOGITS, "reduce_max"), (_Stage.EXPONENTIALS, "reduce_sum")):
            return self._reduced(node, scores)
        if (scores.stage, node.name) == (_Stage.SHIFTED, "exp"):
            return dataclasses.replace(scores, stage=_Stage.EXPONENTIALS)
        others = [x for x in node.inputs if x not in self._scores]
        if (scores.stage, node.name) == (_Stage.MAXIMUM, "max") and others[0].literal == -np.inf:
            return scores
        if scores.stage is _Stage.LOGITS:
            changes = *scores.changes, self._change(node, scores, others)
            _check_order(changes)
            return dataclasses.replace(scores, changes=changes)
        if scores.stage in (_Stage.EXPONENTIALS, _Stage.WEIGHTS) and self._zeroes_hidden_keys(node, scores, others):
            return dataclasses.replace(scores, is_masked_again=scores.stage is _Stage.WEIGHTS)
        raise _NotAttention(f"{node.name} changes the softmax or its result")

    def _zeroes_hidden_keys(self, node: Node, scores: _Scores, others: list[Value]) -> bool:
        """Whether a node only sets to zero what the logits' one mask has made vanish, unless it hides a whole row."""
        masks = [change for change in scores.changes if change.op in ("keep", "hide")]
        if node.name != "select_n" or len(masks) != 1 or masks[0] is not scores.changes[-1]:
            return False
        fill = masks[0].origins[1][0]
        has_bias = any(change.op in ("add", "sub") for change in scores.changes)
        highest = _MASKED_LOGIT if scores.stage is _Stage.WEIGHTS and not has_bias else -np.inf
        zeroing = dataclasses.replace(masks[0], origins=(masks[0].origins[0], (0.0,)))
        return isinstance(fill, float) and fill <= highest and self._change(node, scores, others) == zeroing

    def _reduced(self, node: Node, scores: _Scores) -> _Scores:
        """Follows the maximum or the sum of the softmax, whose axis is that of the keys."""
        axes = node.params["axes"]
        reduced = self._letters.flatten(scores.labels[axis] for axis in axes)
        if len(reduced) != 1 or self._key not in (None, reduced[0]):
            raise _NotAttention("the softmax is not along one axis")
        self._key = reduced[0]
        self._letters.keep_whole(self._key)
        labels = tuple(label for axis, label in enumerate(scores.labels) if axis not in axes)
        return _Scores(_Stage.MAXIMUM if node.name == "reduce_max" else _Stage.SUM, labels, scores.changes)

    def _normalized(self, node: Node, full: _Scores, statistic: _Scores) -> _Scores:
        """Follows the subtraction of the maximum, or the division by the sum."""
        stages = {
            ("sub", _Stage.LOGITS, _Stage.MAXIMUM): _Stage.SHIFTED,
            ("div", _Stage.EXPONENTIALS, _Stage.SUM): _Stage.WEIGHTS,
        }
        stage = stages.get((node.name, full.stage, statistic.stage))
        without_key = [[x for x in self._letters.flatten([label]) if x != self._key] for label in full.labels]
        given = [self._letters.flatten([label]) for label in statistic.labels] or [[]] * len(without_key)
        if stage is None or full.changes != statistic.changes or given != without_key:
            raise _NotAttention(f"{node.name} combines the scores with themselves")
        return dataclasses.replace(full, stage=stage)

    def _change(self, node: Node, scores: _Scores, others: list[Value]) -> Change:
        """Describes a scale, a cap, a bias or a mask on the logits."""
        done = {change.op for change in scores.changes}
        is_first = node.inputs[0] in self._scores
        is_scalar = bool(others) and not self._graph.varying_axes(others[-1])
        op = None
        if (node.name == "mul" or (node.name == "div" and is_first)) and is_scalar:
            op = node.name
        elif node.name == "tanh" and done <= {"mul", "div"}:
            op = "tanh"
        elif node.name == "add" or (node.name == "sub" and is_first):
            op = node.name
        elif node.name == "select_n" and len(others) == 2 and others[0].aval.dtype == bool and is_scalar:
            op = "hide" if node.inputs[1] in self._scores else "keep"
        if op is None:
            raise _NotAttention(f"{node.name} changes the scores")
        return Change(op, scores.labels, tuple(map(_origin, others)), tuple(others))

    def _with_values(self, last: Node, rounded: bool) -> Match:
        """Checks the product with the values, and returns the whole match."""
        letters = self._letters
        key = self._key
        assert key is not None
        side = 0 if last.inputs[0] in self._scores else 1
        weights = self._scores[last.inputs[side]]
        v = last.inputs[1 - side]
        dtypes = self._dtypes | {v.dtype}
        if not dtypes <= set(DTYPES) or any(x.dtype not in dtypes for x in (*self._scores, *last.outputs)):
            raise _NotAttention("it has 64 bits or integers, or rounds its weights more coarsely than its operands")
        *labels, out_labels = letters.of_product(last, {side: weights.labels})
        value_labels = labels[1 - side]
        sides = list(zip(self._first.inputs, (self._left, self._right), strict=True))
        if key not in letters.flatten(self._right):
            sides.reverse()
        (q, q_labels), (k, k_labels) = sides
        scores = set(letters.flatten(weights.labels))
        features = set(letters.flatten(q_labels)) - scores
        value_features = set(letters.flatten(value_labels)) - scores
        if key in letters.flatten(q_labels) or scores - set(letters.flatten(out_labels)) != {key}:
            raise _NotAttention("the softmax is not along the keys")
        if len(features) != 1 or len(value_features) != 1 or not (q.size and last.outputs[0].size):
            raise _NotAttention("its features are not along one axis")
        (feature,) = features
        (value_feature,) = value_features
        letters.keep_whole(feature, value_feature)

        earliest = functools.partial(operands.earliest, self._graph, letters)
        sources = [
            earliest(Source(q, q_labels), feature, may_scale=True),
            earliest(Source(k, k_labels), feature, repeated=letters.flatten(q_labels), may_scale=True),
            earliest(Source(v, value_labels), value_feature, repeated=letters.flatten(q_labels)),
        ]
        scalings = [Change(op, (), (), (factor,)) for source in sources for op, factor in source.scalings]
        nodes = self._nodes | {last}
        out = last.outputs[0]
        while len(out.users) == 1 and out.users[0].name == "transpose" and not out.is_needed:
            if out.users[0].outputs[0].is_hidden:
                break
            nodes.add(out.users[0])
            out_labels = tuple(out_labels[axis] for axis in out.users[0].params["permutation"])
            out = out.users[0].outputs[0]

        names = _names(letters, {key: "k", feature: "d", value_feature: "e"}, sources, out_labels)
        changes = [*scalings, *weights.changes]
        call = Call(self._graph, letters, names, sources, changes, out, out_labels, weights.is_masked_again, rounded)
        return Match(_summary(changes), frozenset(nodes), call.operands, [out], call, takes_shards=True)


def _following(start: Value) -> list[Value]:
    """Returns a value and the nearest ones of its size that are computed from it without a product."""
    found = [start]
    for value in found:
        steps = (user for user in value.users if user.name in jaxprs.ELEMENTWISE or user.is_view)
        results = dict.fromkeys(step.outputs[0] for step in steps)
        found += [x for x in results if x.size == start.size and x not in found and len(found) < _MAX_NODES]
    return found


def _is_read_by(value: Value, name: str) -> bool:
    return any(user.name == name for user in value.users)


def _names(letters: Letters, known: dict[int, str], sources: Sequence[Source], out_labels: Labels) -> dict[int, str]:
    """Returns the kernel's name for each letter. The queries are the longest axis that keys and values lack."""
    q, k, v = (letters.flatten(source.labels) for source in sources)
    out = letters.flatten(out_labels)
    if queries := [letter for letter in out if letter in q and letter not in k and letter not in v]:
        known = known | {max(queries, key=letters.size): "q"}
    outer = [letter for letter in out if letter not in known]
    if len(outer) > strided_attention.MAX_OUTER_AXES:
        raise _NotAttention("it has too many axes")
    return known | dict(zip(outer, string.ascii_uppercase, strict=False))


def _check_order(changes: Sequence[Change]) -> None:
    """Raises unless the kernel can run these changes: it has one fill, and adds its bias before or after all masks."""
    masks = [number for number, change in enumerate(changes) if change.op in ("keep", "hide")]
    biases = [number for number, change in enumerate(changes) if change.op in ("add", "sub")]
    if len(masks) > 1:
        fills = [changes[number].origins[1][0] for number in masks]
        if masks[-1] - masks[0] >= len(masks) or any(fill != fills[0] for fill in fills):
            raise _NotAttention("its masks fill in different values")
    if masks and biases and biases[0] < masks[0] < biases[-1]:
        raise _NotAttention("it has biases both before and after its mask")


def _origin(value: Value) -> tuple[Any, ...]:
    """Returns something that is equal for values that are the same broadcast of one array, or the same number."""
    broadcasts = []
    while (node := value.producer) and node.name in ("broadcast_in_dim", "convert_element_type"):
        if node.name == "broadcast_in_dim":
            broadcasts.append(tuple(node.params["broadcast_dimensions"]))
        elif value.dtype not in ("float32", node.inputs[0].dtype):
            break
        value = node.inputs[0]
    return (value.literal,) if value.literal is not None else (value, *broadcasts)


def _summary(changes: Sequence[Change]) -> str:
    words = {"tanh": "soft cap", "add": "bias", "sub": "bias", "keep": "mask", "hide": "mask"}
    extras = dict.fromkeys(words[change.op] for change in changes if change.op in words)
    return ", ".join(["softmax", *extras])
