"""Every public name is in the reference, and documents each argument, its result and its errors.

ruff checks the form of a docstring. It accepts one that has no `Args:` at all, which these tests do not.
"""

import ast
import builtins
import dataclasses
import inspect
import re
import textwrap
import typing
import warnings
from pathlib import Path

import pytest

import jaxaccel as ja
from tests.oracles import normal

REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
EXPORTED = {name: getattr(ja, name) for name in ja.__all__ if name != "stages"}
EXPORTED |= {f"stages.{name}": getattr(ja.stages, name) for name in ja.stages.__all__}
CLASSES = {name: kind for name, kind in EXPORTED.items() if inspect.isclass(kind)}


def functions():
    for name, exported in EXPORTED.items():
        if name not in CLASSES:
            yield name, exported
            continue
        for member, value in inspect.getmembers(exported, lambda x: inspect.isfunction(x) or inspect.ismethod(x)):
            if value.__module__.startswith("jaxaccel.") and (member == "__call__" or not member.startswith("_")):
                yield f"{name}.{member}", value


FUNCTIONS = dict(functions())


def entries(documented, *headings):
    text = inspect.getdoc(documented) or ""
    sections = re.findall(rf"^(?:{'|'.join(headings)}):\n((?: +.*\n?)+)", text, re.MULTILINE)
    return {name for section in sections for name in re.findall(r"^ {2,4}\**(\w+):", section, re.MULTILINE)}


def raised_by(function, owner, seen=()):
    """The built-in errors that a function raises, itself or through the private helpers that it calls."""
    function = inspect.unwrap(function)
    if function in seen:
        return
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case ast.Raise(exc=ast.Call(func=ast.Name(id=name))) if hasattr(builtins, name):
                yield getattr(builtins, name)
                continue
            case ast.Call(func=ast.Name(id=name)):
                helper = function.__globals__.get(name)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                helper = getattr(owner, name, None)
            case _:
                continue
        if name.startswith("_") and inspect.isfunction(helper):
            yield from raised_by(helper, owner, (*seen, function))


def test_the_reference_lists_what_is_exported():
    public = [name for name, value in vars(ja).items() if not name.startswith("_") and not inspect.ismodule(value)]
    listed = re.findall(r"^::: jaxaccel\.(\w+)$", REFERENCE.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(ja.__all__) == sorted([*public, "stages"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_arguments_and_its_result(name):
    function = FUNCTIONS[name]
    signature = inspect.signature(function)
    assert entries(function, "Args") == signature.parameters.keys() - {"self"}
    assert "settings" not in signature.parameters, "each setting is a keyword argument, so that editors complete it"
    if signature.return_annotation not in (None, "None", typing.NoReturn):
        assert re.search(r"^(Returns|Yields)\b", inspect.getdoc(function), re.MULTILINE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_errors(name):
    function = FUNCTIONS[name]
    named = set(re.findall(r"\w+Error", inspect.getdoc(function)))
    raised = set(raised_by(function, CLASSES.get(name.split(".")[0])))
    assert [error for error in raised if named.isdisjoint(base.__name__ for base in error.__mro__)] == []


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_documents_its_fields(name):
    kind = CLASSES[name]
    is_dataclass = dataclasses.is_dataclass(kind)
    fields = [field.name for field in dataclasses.fields(kind)] if is_dataclass else getattr(kind, "_fields", ())
    assert {field for field in fields if not field.startswith("_")} <= entries(kind, "Args", "Attributes")


def test_a_warning_has_our_category_and_obeys_the_users_filters():
    def lossy():
        ja.accelerate(lambda w, x: x @ w, normal(64, 64), normal(2, 64), weights="ternary")

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        lossy()
        assert [(warning.category, warning.filename) for warning in seen] == [(ja.JaxaccelWarning, __file__)]
        warnings.filterwarnings("ignore", category=ja.JaxaccelWarning)
        lossy()
        assert len(seen) == 1
        warnings.filterwarnings("error", category=ja.JaxaccelWarning)
        with pytest.raises(ja.JaxaccelWarning, match="rounding to ternary"):
            lossy()
