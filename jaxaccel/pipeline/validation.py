"""What must hold of a graph, whichever stages it has been through."""

import dataclasses
import graphlib
from collections.abc import Iterator

from jaxaccel.display.terminal import printable
from jaxaccel.pipeline import settings
from jaxaccel.pipeline.graph import FORMAT, REASON, Graph


def check(graph: Graph) -> None:
    """Raises `ValueError` if the graph is malformed, its settings conflict, or an edit would have no effect."""
    _check_structure(graph)
    _check_plan(graph)
    check_settings(graph)
    if edit := next(_ineffective_edits(graph), None):
        raise ValueError(f"the builders cannot follow this graph: {printable(edit)}")


def _check_structure(graph: Graph) -> None:
    """Raises unless the nodes form a directed acyclic graph that is not empty."""
    if not graph.nodes:
        raise ValueError("the graph is empty: the function computes nothing")
    inputs = {node.id: node.inputs for node in graph.nodes}
    if len(inputs) != len(graph.nodes):
        raise ValueError("two nodes of the graph have the same id")
    for source, target in graph.edges:
        if source not in inputs:
            raise ValueError(f"a dangling edge leads to node {target} from node {source}, which does not exist")
    try:
        graphlib.TopologicalSorter(inputs).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the graph has a cycle through the nodes {error.args[1]}") from None


def _ineffective_edits(graph: Graph) -> Iterator[str]:
    """Yields each edit that would change nothing that runs. Builders trace the function again for every shape."""
    advice = "a stage may change formats, metadata, settings and events, and anything else is a change to the function"
    traced = {node.id: node for node in graph.program.nodes}
    for number in sorted(traced.keys() ^ {node.id for node in graph.nodes}):
        yield f"node {number} was {'removed' if number in traced else 'added'}; {advice}"
    for node in graph.nodes:
        for name in (field.name for field in dataclasses.fields(node) if field.name != "metadata"):
            if getattr(node, name) != getattr(traced[node.id], name):
                yield f"the {name} of node {node.id} changed; {advice}"
        for key in node.metadata:
            if str(key).startswith("accel.") and key not in (FORMAT, REASON):
                yield f"node {node.id} has {key!r}, and of the keys under 'accel.' only {FORMAT!r} is followed"
    if tuple(graph.parameters) != graph.program.parameters:
        yield f"its parameters changed; {advice}"

    if ("calibrate" in graph.settings) != (graph.calibration is not None):
        yield "calibration needs both its data and its settings; run stages.calibrate"

    plan = graph.plan
    if "training" in graph.settings and plan:
        yield f"{min(plan)} has a format, and training keeps every weight in float"
    if "inference" in graph.settings:
        planning = settings.Inference(**graph.settings["inference"]).planning
        if planning != (graph.planned_for or settings.Inference().planning):
            yield "weights, rules or exclude changed after the formats were planned; run stages.inference with them"
        for parameter in graph.parameters:
            if parameter.packed and parameter.split and plan.get(parameter.path) != parameter.packed:
                yield f"{parameter.path} is {parameter.packed} already; dequantize it to change its format"


def _check_plan(graph: Graph) -> None:
    """Raises unless all uses of each parameter agree on a format that it can have."""
    plan = graph.plan
    parameters = {parameter.path: parameter for parameter in graph.parameters}
    for node in graph.nodes:
        format = node.metadata.get(FORMAT)
        if node.path is None and format is None:
            continue
        if node.path not in parameters:
            raise ValueError(f"node {node.id} needs a parameter, and {node.path!r} is none")
        name = printable(node.path)
        parameter = parameters[node.path]
        if format != plan.get(node.path):
            raise ValueError(f"the uses of {name} contradict each other: {format} and {plan[node.path]}")
        if format not in (None, parameter.packed):
            settings.check_weights(name, format)
            if not (parameter.is_weight if format in settings.CASTS else parameter.split):
                raise ValueError(f"{name} cannot be {format}: {parameter.obstacle}")


def check_settings(graph: Graph) -> None:
    """Raises `ValueError` if some settings contradict each other or would do nothing."""
    if problems := list(settings.contradictions(graph.settings, graph.program.extra_settings)):
        raise ValueError(f"the settings contradict each other: {'; '.join(problems)}")
