"""`Graph`: what stages know about a function. It is immutable, and holds no weights."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax.core import FrozenDict

from jaxaccel.display.dot import dot
from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.terminal import printable
from jaxaccel.display.units import format_count
from jaxaccel.formats.array import Split
from jaxaccel.tracing.calls import Statics
from jaxaccel.training.compressor import Compressor

FORMAT, REASON = "accel.format", "accel.reason"
FLOPS, BYTES, EXACT = "cost.flops", "cost.bytes", "cost.exact"
LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

logger = logging.getLogger("jaxaccel")
logger.addHandler(logging.NullHandler())


@dataclasses.dataclass(frozen=True)
class Parameter:
    """An array among the function's parameters.

    Attributes:
      is_weight: whether it holds floats, and is neither a module's state nor an adapter.
      packed: its format, if it was packed already.
      split: the way to pack it that serves all its uses, or None.
      obstacle: why there is no such way.
      rounded: the format that the function rounds it to before it is used, as `quantization_aware` does, or None.
      settled: whether an earlier `accelerate` chose how it is stored and multiplied, so that `"auto"` keeps that.
      cast: the dtype that it is stored in, if that is not `dtype`.
      spatial_rank: that of the convolution whose filter it is, or 0.
      taps: the spatial axes of `split`, if the convolution is no plain product.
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
        """What `"auto"` packs it in, unless it is ternary. Across a filter's taps, only one scale sums in integers."""
        return "int8_channel" if self.spatial_rank else "int8"


@dataclasses.dataclass(frozen=True)
class Node:
    """A use of the parameter at `path`, or with no path, the work between such uses.

    Attributes:
      kind: "matmul", "convolution", "lookup" or "other" for a use, and "compute" for the rest.
      inputs: the ids of the nodes whose results it reads.
      operations: the names of its JAX primitives.
      repeats: how often the scans around it run it.
      metadata: what stages decided. "accel.format" is the format that its parameter will have, and "accel.reason"
        is why it will have none.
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
        return dataclasses.replace(self, **changes)

    def with_metadata(self, changes: Mapping[str, Any]) -> "Node":
        """A copy with these entries set. A value of None removes one."""
        return self.replace(metadata={k: v for k, v in {**self.metadata, **changes}.items() if v is not None})


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that a stage has to say. `id` names the kind of event, such as "audit.summary"."""

    id: str
    level: str
    message: str


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The function, its example arguments after the parameters, and what tracing found.

    Attributes:
      work: the equations of each node, by its id.
      donated: the paths of the parameters that the function donates.
      nodes: as they were traced, since builders run the function and cannot follow an edit of them.
      parameters: as they were traced.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    statics: Statics
    work: Sequence[Sequence[Any]] = ()
    donated: tuple[str, ...] = ()
    nodes: tuple[Node, ...] = ()
    parameters: tuple[Parameter, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """The data of `stages.calibrate`: tuples of arguments, or for a text model strings."""

    items: tuple[Any, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Graph(Tabular):
    """Made by `trace_graph`. As a pytree it is all static data, with no leaves.

    Attributes:
      digest: a hash of the traced equations.
      settings: what the stages have set, such as `settings["inference"]["weights"]`.
      fingerprint: None until the stage of that name has run, and again once the nodes or settings change.
      program: the function itself, which is in neither the JSON nor the fingerprint.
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
        return tuple((source, node.id) for node in self.nodes for source in node.inputs)

    @property
    def plan(self) -> dict[str, str]:
        """The format of each parameter that will be packed or cast, by path."""
        return {
            node.path: node.metadata[FORMAT] for node in self.nodes if node.path is not None and FORMAT in node.metadata
        }

    def replace(self, **changes: Any) -> "Graph":
        stale: dict[str, Any] = {"fingerprint": None} if changes.keys() & {"nodes", "parameters", "settings"} else {}
        return dataclasses.replace(self, **stale | changes)

    def with_event(self, id: str, level: str, message: str) -> "Graph":
        """A copy with this event appended. It also goes to the logger "jaxaccel"."""
        return with_events(self, [(id, level, message)])

    def to_json(self) -> str:
        return as_json(
            {
                name: getattr(self, name)
                for name in ("nodes", "parameters", "digest", "settings", "events", "fingerprint")
            }
        )

    def to_dot(self) -> str:
        """Graphviz source, in which accelerated nodes are filled."""
        labels = ([f"{node.kind} {node.metadata.get(FORMAT, '')}".strip(), _subject(node)] for node in self.nodes)
        return dot(
            ((n.id, label, FORMAT in n.metadata) for n, label in zip(self.nodes, labels, strict=True)), self.edges
        )

    def table(self) -> Table:
        costed = any(FLOPS in node.metadata for node in self.nodes)
        rows = [
            (
                node.id,
                node.kind + (f" x{node.repeats}" if node.repeats != 1 else ""),
                _subject(node),
                " ".join(str(list(shape)) for shape in node.output_shapes[:2]),
                ", ".join(map(str, node.inputs[:6])) + ", ..." * (len(node.inputs) > 6),
                node.metadata.get(FORMAT, ""),
                *([_cost(node)] if costed else []),
            )
            for node in self.nodes
        ]
        notes = [f"{event.level}: {event.message}" for event in self.events if event.level != "debug"]
        title = f"Graph of {len(self.nodes)} nodes and {len(self.parameters)} parameters"
        return Table(
            title, ("id", "kind", "parameter or work", "result", "reads", "format", *["FLOPs"] * costed), rows, notes
        )


def with_events(graph: Graph, events: Iterable[tuple[str, str, str]]) -> Graph:
    """`Graph.with_event` for many at once, in linear time."""
    new = tuple(Event(*event) for event in events)
    for event in new:
        if event.level not in LEVELS:
            raise ValueError(f"an event's level must be one of {', '.join(LEVELS)}, not {event.level!r}")
        logger.log(LEVELS[event.level], "%s: %s", printable(event.id), printable(event.message))
    return graph.replace(events=graph.events + new)


def _subject(node: Node) -> str:
    names = list(dict.fromkeys(node.operations))
    return node.path if node.path is not None else ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _cost(node: Node) -> str:
    return format_count(node.metadata.get(FLOPS, 0)) + ("" if node.metadata.get(EXACT, True) else " + ?")


def as_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, type) and issubclass(item, Compressor):
            return f"{item.__module__}.{item.__qualname__}"
        if dataclasses.is_dataclass(item):
            return vars(item)
        raise TypeError(f"metadata and settings must be JSON values, and a {type(item).__name__} is none")

    return json.dumps(value, default=plain, sort_keys=True)
