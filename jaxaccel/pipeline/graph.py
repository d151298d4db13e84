"""`Graph`: what stages know about a function. It is immutable, and holds no weights."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import chex
import jax
from flax.core import FrozenDict

from jaxaccel.display.dot import dot
from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.terminal import printable
from jaxaccel.display.units import format_count
from jaxaccel.formats.array import Split
from jaxaccel.tracing.calls import Statics
from jaxaccel.training.compressor import Compressor

Params: TypeAlias = chex.ArrayTree | Any
"""A function's parameters. `Any` admits modules of NNX or Equinox, which type checkers do not take for trees."""
Level = Literal["debug", "info", "warning", "error"]

# The keys that stages write in a node's metadata.
FORMAT = "accel.format"
REASON = "accel.reason"
FLOPS = "cost.flops"
BYTES = "cost.bytes"
EXACT = "cost.exact"
LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

logger = logging.getLogger("jaxaccel")
logger.addHandler(logging.NullHandler())


@dataclasses.dataclass(frozen=True)
class Parameter:
    """An array among the function's parameters.

    Attributes:
      path: the keys from the root of the parameters, joined by slashes.
      shape: its shape as the function sees it.
      dtype: the dtype that the function computes with.
      is_weight: whether it holds floats, and is neither a module's state nor an adapter.
      packed: its format if it was given packed, or None.
      split: a division of its axes into inputs, outputs and stack axes that suits all its uses. Without one it cannot
        be packed.
      obstacle: why there is no such split.
      rounded: the format that the function rounds it to before it is used, as `quantization_aware` does, or None.
      settled: whether an earlier `accelerate` chose how it is stored and multiplied, so that `"auto"` keeps that.
      cast: the dtype that it is stored in, if that is not `dtype`.
      spatial_rank: the number of spatial axes of the convolution whose filter it is, or 0.
      taps: the spatial axes of `split`, unless the convolution is a plain matmul.
      is_router: whether its NNX variable says that it chooses experts. It then keeps 8 bits, as an embedding does.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    is_weight: bool
    packed: str | None
    split: Split | None
    obstacle: str | None
    rounded: str | None = None
    settled: bool = False
    cast: str | None = None
    spatial_rank: int = 0
    taps: tuple[int, ...] = ()
    is_router: bool = False

    @property
    def default_format(self) -> str:
        """The format that `"auto"` means for it, unless its values are ternary.

        A filter has one scale per output channel, since only then can its taps be summed in integers.
        """
        return "int8_channel" if self.spatial_rank else "int8"


@dataclasses.dataclass(frozen=True)
class Node:
    """One use of a parameter, or the computation between such uses.

    Attributes:
      id: its number, in program order.
      kind: `"matmul"`, `"convolution"`, `"lookup"` or `"other"` for a use, and `"compute"` for the rest.
      path: the path of the parameter that it uses, or None.
      inputs: the ids of the nodes whose results it reads.
      input_shapes: the shapes of the arrays that it reads.
      output_shapes: the shapes of its results.
      operations: the names of its JAX primitives.
      repeats: how often the scans around it run it.
      metadata: what stages decided. `"accel.format"` is the format that its parameter will have, and `"accel.reason"`
        says why it will have none.
    """

    id: int
    kind: str
    path: str | None = None
    inputs: tuple[int, ...] = ()
    input_shapes: tuple[tuple[int, ...], ...] = ()
    output_shapes: tuple[tuple[int, ...], ...] = ()
    operations: tuple[str, ...] = ()
    repeats: int = 1
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "metadata", FrozenDict(self.metadata))

    def replace(self, **changes: Any) -> "Node":
        """Copies the node with some fields changed.

        Args:
          **changes: the new value of each field, by name.

        Returns:
          The copy.
        """
        return dataclasses.replace(self, **changes)

    def with_metadata(self, changes: Mapping[str, Any]) -> "Node":
        """Copies the node with some entries of its metadata changed.

        Args:
          changes: the entries to set. A value of None removes one.

        Returns:
          The copy.
        """
        return self.replace(metadata={k: v for k, v in {**self.metadata, **changes}.items() if v is not None})


@dataclasses.dataclass(frozen=True)
class Event:
    """A message from a stage.

    Attributes:
      id: the kind of event, such as `"audit.summary"`.
      level: its severity. `build_inference` issues a Python warning for `"warning"` and `"error"`.
      message: the text.
    """

    id: str
    level: Level
    message: str


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The function, its example, and what tracing found.

    Attributes:
      fn: the function of the parameters.
      args: the example's positional arguments after the parameters.
      kwargs: the example's keyword arguments.
      statics: which arguments are static.
      work: the equations of each node, by its id.
      donated: the paths of the parameters that the function donates.
      nodes: the nodes as they were traced, so that validation can detect edits that no builder could follow.
      parameters: the parameters as they were traced, for the same purpose.
      extra_settings: the names in `settings.OPT_IN` that this graph's builder follows. The others are refused.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    statics: Statics
    work: Sequence[Sequence[Any]] = ()
    donated: tuple[str, ...] = ()
    nodes: tuple[Node, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    extra_settings: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """The data of `stages.calibrate`: tuples of arguments, or for a text model strings."""

    items: tuple[Any, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Graph(Tabular):
    """A function's uses of its parameters, and what the stages have decided about them. Make one with `trace_graph`.

    It is immutable and holds no weights. As a pytree it is all static data, with no leaves.

    Attributes:
      nodes: each use of a parameter and the computation between uses, in program order.
      parameters: each array of the parameters, with how it can be packed.
      digest: a hash of the traced equations.
      program: the function itself, which is in neither the JSON nor the fingerprint.
      settings: what the stages have set, such as `settings["inference"]["weights"]`.
      events: the stages' messages, oldest first.
      fingerprint: None until the stage of that name has run, and again once the nodes or settings change.
      planned_for: the `weights`, `rules` and `exclude` from which `stages.inference` last wrote the formats.
      calibration: the data of `stages.calibrate`, which is in neither the JSON nor the fingerprint.
    """

    nodes: tuple[Node, ...]
    parameters: tuple[Parameter, ...]
    digest: str
    program: Program
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    events: tuple[Event, ...] = ()
    fingerprint: str | None = None
    planned_for: tuple[Any, ...] | None = None
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(self.nodes))
        object.__setattr__(self, "settings", FrozenDict(self.settings))

    @property
    def edges(self) -> tuple[tuple[int, int], ...]:
        """The data flow, as `(source, target)` ids. It only describes the function: no builder reads it."""
        return tuple((source, node.id) for node in self.nodes for source in node.inputs)

    @property
    def plan(self) -> dict[str, str]:
        """The format of each parameter that will be packed or cast, by path."""
        return {
            node.path: node.metadata[FORMAT] for node in self.nodes if node.path is not None and FORMAT in node.metadata
        }

    def replace(self, **changes: Any) -> "Graph":
        """Copies the graph with some fields changed.

        Args:
          **changes: the new value of each field, by name.

        Returns:
          The copy. A change to the nodes, the parameters or the settings clears its fingerprint.
        """
        if changes.keys() & {"nodes", "parameters", "settings"}:
            changes.setdefault("fingerprint", None)
        return dataclasses.replace(self, **changes)

    def with_event(self, id: str, level: Level, message: str) -> "Graph":
        """Copies the graph with an event appended, and sends the event to the logger `"jaxaccel"`.

        Args:
          id: the kind of event, such as `"tables.kept"`.
          level: its severity.
          message: the text.

        Returns:
          The copy.

        Raises:
          ValueError: if the level is unknown.
        """
        return with_events(self, [Event(id, level, message)])

    def to_json(self) -> str:
        """Exports the graph as JSON.

        Returns:
          An object with the nodes, parameters, digest, settings, events and fingerprint.

        Raises:
          TypeError: if a stage left a value in the metadata or the settings that JSON cannot hold.
        """
        names = "nodes", "parameters", "digest", "settings", "events", "fingerprint"
        return as_json({name: getattr(self, name) for name in names})

    def to_dot(self) -> str:
        """Returns Graphviz source, in which the accelerated nodes are filled."""
        boxes = []
        for node in self.nodes:
            heading = f"{node.kind} {node.metadata.get(FORMAT, '')}".strip()
            boxes.append((node.id, [heading, _subject(node)], FORMAT in node.metadata))
        return dot(boxes, self.edges)

    def table(self) -> Table:
        """Returns the table that the graph prints as: a row for each node, and then the events."""
        has_costs = any(FLOPS in node.metadata for node in self.nodes)
        columns: tuple[str, ...] = ("id", "kind", "parameter or work", "result", "reads", "format")
        if has_costs:
            columns += ("FLOPs",)
        rows = []
        for node in self.nodes:
            kind = node.kind if node.repeats == 1 else f"{node.kind} x{node.repeats}"
            shapes = " ".join(str(list(shape)) for shape in node.output_shapes[:2])
            row = (node.id, kind, _subject(node), shapes, abbreviated(node.inputs, 6), node.metadata.get(FORMAT, ""))
            rows.append((*row, _cost(node)) if has_costs else row)
        notes = [f"{event.level}: {event.message}" for event in self.events if event.level != "debug"]
        title = f"Graph of {len(self.nodes)} nodes and {len(self.parameters)} parameters"
        return Table(title, columns, rows, notes)


def with_events(graph: Graph, events: Sequence[Event]) -> Graph:
    """Does what `Graph.with_event` does for many events, in linear time."""
    for event in events:
        if event.level not in LEVELS:
            raise ValueError(f"an event's level must be one of {', '.join(LEVELS)}, not {event.level!r}")
        logger.log(LEVELS[event.level], "%s: %s", printable(event.id), printable(event.message))
    return graph.replace(events=(*graph.events, *events))


def abbreviated(items: Sequence[object], limit: int) -> str:
    """Returns the first `limit` items separated by commas, with an ellipsis if there are more."""
    text = ", ".join(map(str, items[:limit]))
    return f"{text}, ..." if len(items) > limit else text


def _subject(node: Node) -> str:
    """Returns the path of a node's parameter, or else the names of its first few primitives."""
    return node.path if node.path is not None else abbreviated(list(dict.fromkeys(node.operations)), 3)


def _cost(node: Node) -> str:
    return format_count(node.metadata.get(FLOPS, 0)) + ("" if node.metadata.get(EXACT, True) else " + ?")


def as_json(value: Any) -> str:
    """Returns JSON with sorted keys for a value that may hold dataclasses, frozen dicts and `Compressor` classes."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, type) and issubclass(item, Compressor):
            return f"{item.__module__}.{item.__qualname__}"
        if dataclasses.is_dataclass(item):
            return vars(item)
        raise TypeError(f"metadata and settings must be JSON values, and a {type(item).__name__} is none")

    return json.dumps(value, default=plain, sort_keys=True)
