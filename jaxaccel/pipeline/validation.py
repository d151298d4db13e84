"""What must hold of a graph, whichever stages it has been through."""

import graphlib

from jaxaccel.pipeline import settings
from jaxaccel.pipeline.graph import FORMAT, Graph


def check(graph: Graph) -> None:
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
    _check_plan(graph)
    check_settings(graph)


def _check_plan(graph: Graph) -> None:
    plan, parameters = graph.plan, {parameter.path: parameter for parameter in graph.parameters}
    for node in graph.nodes:
        format = node.metadata.get(FORMAT)
        if node.path is None and format is None:
            continue
        if node.path not in parameters:
            raise ValueError(f"node {node.id} needs a parameter, and {node.path!r} is none")
        if format != plan.get(node.path):
            raise ValueError(f"the uses of {node.path} contradict each other: {format} and {plan[node.path]}")
        if format is not None:
            settings.check_weights(node.path, format)
            parameter = parameters[node.path]
            if not (parameter.is_weight if format in settings.CASTS else parameter.split):
                raise ValueError(f"{node.path} cannot be {format}: {parameter.obstacle}")


def check_settings(graph: Graph) -> None:
    if problems := list(settings.contradictions(graph.settings)):
        raise ValueError(f"the settings contradict each other: {'; '.join(problems)}")
