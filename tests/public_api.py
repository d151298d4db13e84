"""Reads the public surface from the code. `python -m tests.public_api` writes its pin and the API reference."""

import argparse
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import jaxaccel as ja
from jaxaccel import cli
from jaxaccel.text.classification import Label

ROOT = Path(__file__).parents[1]
PIN, REFERENCE = ROOT / "tests" / "data" / "api.txt", ROOT / "docs" / "api.md"
TOPICS = {
    "[Accelerating](accelerate.md)": "accelerate accelerate_module with_packed_weights",
    "[Training](training.md)": "compress_gradients worker_value_and_grad local_steps end_period wire_bytes "
    "Compressor mixed_precision TernaryLinear quantization_aware ternary_aware",
    "[The tape](tape.md)": "trace_tape Tape",
    "[Profiling](profile.md)": "profile Profile",
    "[Memory](memory.md)": "fit_memory FittedFunction",
    "[Text](text.md)": "text_generation text_classification text_embedding",
    "[Saving](saving.md)": "save_params load_params",
    "[Shipping](shipping.md)": "export load export_program",
    "[The pipeline](pipeline.md)": "trace_graph Graph chain stages inference_pipeline training_pipeline "
    "build_inference build_train_step",
    "[Formats](formats.md)": "quantize dequantize QuantizedArray FloatWeight",
    "[Kernels](kernels.md)": "matmul lookup attention rms_norm KVCache KernelHints autotune",
    "[Devices](devices.md)": "Runtime devices prefetch",
}
CONSTRUCTED = (ja.KernelHints, ja.Runtime)
"""The classes that users call. The others come from functions, or have the constructor of their base."""
INTERNAL = {
    *("Graph.program", "Parameter.split", "Totals.of", "KernelHints.given", "KernelHints.over"),
    *("QuantizedArray.check", "QuantizedArray.spec", "QuantizedArray.split", "Report.warn"),
    *("Graph.calibration", "Graph.planned_for", "Parameter.cast", "Parameter.settled"),
    *("Parameter.default_format", "Parameter.spatial_rank", "Parameter.taps", "Report.warn_of_floats"),
    *("WeightReport.float_bytes", "WeightReport.is_matrix", "WeightReport.is_packed", "WeightReport.is_weight"),
    *(f"QuantizedArray.{name}" for name in ("T", "mT", "astype", "reshape", "swapaxes", "transpose", "__getitem__")),
    *("FloatWeight.settings", "QuantizedArray.rounds_activations", "QuantizedArray.settings"),
    *("Table.has_total", "Table.summary", "Table.most_rows", "Table.numbers"),
}
"""Members that the package's folders need of each other, and that may change."""
UNANNOTATED = {"TextClassifier": [Label]}
"""Classes that come back although no annotation names them."""
SPECIAL = ("__call__", "__getitem__", "__iter__", "__len__", "__next__", "__reversed__")
INTRODUCTION = """# API reference

All that is public, after `import jaxaccel as ja`. `help()` explains each argument, and each heading leads to examples.
A class without `ja.` is one that you get back. Anything that is not here may change. This page is
[written from the code](development.md).
"""


@dataclasses.dataclass
class Item:
    name: str
    signature: str
    summary: str
    members: list[str]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("jaxaccel.")


def signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    own = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))
    return re.sub(r"<class '.*?(\w+)'>", r"\1", text).replace("'", '"')


def summary(value):
    first = " ".join(inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].split())
    return "" if first.startswith(("Attributes:", f"{value.__name__}(")) else first


def classes_in(annotation):
    if isinstance(annotation, type) and is_ours(annotation):
        yield annotation
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(part)


def returned_by(function):
    # A schedule is only to be printed, so its fields may change with the kernels.
    hints = (
        typing.get_type_hints(f, localns={"Schedule": object}) for f in (function, *typing.get_overloads(function))
    )
    return [cls for hint in hints for cls in classes_in(hint.get("return"))]


def members(cls):
    """Each public member's spelling, and the classes of ours that it gives."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        if inspect.isfunction(init := vars(base).get("__init__")) and not dataclasses.is_dataclass(base):
            given = typing.get_type_hints(init)
            for targets in re.findall(r"^ +(self\..*?)(?::.*)? = ", inspect.getsource(init), re.MULTILINE):
                found |= {n: (n, list(classes_in(given.get(n)))) for n in re.findall(r"self\.(\w+)", targets)}
        for name, value in vars(base).items():
            function = next((getattr(value, a) for a in ("fget", "func", "__func__") if hasattr(value, a)), value)
            if inspect.isfunction(function) and is_ours(function):
                is_called = function is value or isinstance(value, classmethod | staticmethod)
                found[name] = name + (signature(function) if is_called else ""), returned_by(function)
        hints = typing.get_type_hints(base)
        found |= {name: (name, list(classes_in(hints[name]))) for name in inspect.get_annotations(base)}
    return {
        name: found[name]
        for name in sorted(found, key=lambda name: (found[name][0] != name, name))
        if (name in SPECIAL or not name.startswith("_")) and f"{cls.__name__}.{name}" not in INTERNAL
    }


def items(name, value, seen):
    """Those of a value, and then of the classes that can be reached from it."""
    if inspect.ismodule(value):
        for own in value.__all__:
            yield from items(f"{name}.{own}", getattr(value, own), seen)
        return
    if isinstance(value, type):
        own = members(value)
        reached = [cls for _, classes in own.values() for cls in classes]
        reached += [
            cls for base in vars(value).get("__orig_bases__", ()) for cls in classes_in(list(typing.get_args(base)))
        ]
        reached += UNANNOTATED.get(value.__name__, [])
        called = signature(value) if value in CONSTRUCTED else ""
        yield Item(name, called, summary(value), [spelled for spelled, _ in own.values()])
    else:
        reached = returned_by(value)
        yield Item(name, signature(value), summary(value), [])
    for cls in reached:
        if cls not in seen:
            seen.add(cls)
            yield from items(cls.__name__, cls, seen)


def surface():
    seen = {getattr(ja, name) for name in ja.__all__}
    return {
        topic: [item for name in names.split() for item in items(f"ja.{name}", getattr(ja, name), seen)]
        for topic, names in TOPICS.items()
    }


def commands():
    def spelled(action):
        if not action.option_strings:
            return action.dest.upper() + "..." * (action.nargs == "*")
        choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
        default = f" = {action.default}" if action.default not in (None, False) else ""
        return "/".join(action.option_strings) + (choices or " VALUE" * (action.nargs != 0)) + default

    (group,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in group.choices.items():
        arguments = [spelled(action) for action in command._actions if action.dest != "help"]
        arguments.sort(key=lambda argument: argument.startswith("-"))
        yield Item(f"jaxaccel {name}", "", command.description, arguments)


def pin():
    everything = [*(item for some in surface().values() for item in some), *commands()]
    return "".join(
        f"{item.name}{item.signature}\n" + "".join(f"    {member}\n" for member in item.members)
        for item in sorted(everything, key=lambda item: item.name)
    )


def reference():
    def row(item):
        listed = ", ".join(f"`{member}`" for member in item.members)
        cells = f"`{item.name}{item.signature}`", "<br>".join(filter(None, (item.summary, listed)))
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    topics = surface() | {"[Command line](command-line.md)": list(commands())}
    tables = (
        f"\n## {topic}\n\n| Name | What it is, and its members |\n|---|---|\n{''.join(map(row, some))}"
        for topic, some in topics.items()
    )
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PIN.write_text(pin())
    REFERENCE.write_text(reference())
