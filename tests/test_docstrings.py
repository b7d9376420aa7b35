"""Docstrings, and the references that are generated from them."""

import ast
import inspect
import re
import runpy
from annotationlib import Format

import pytest

import shufflefl_mq
from tests.support.commands import ROOT


def list_public_definitions(node):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and not child.name.startswith("_"):
            yield child


def test_every_module_and_public_definition_has_a_docstring():
    modules = {path: ast.parse(path.read_text()) for path in (ROOT / "shufflefl_mq").rglob("*.py")}
    classes = [node for module in modules.values() for node in module.body if isinstance(node, ast.ClassDef)]
    # An override or a protocol's implementation inherits the docstring of the method that it implements.
    interfaces = {re.sub(r"\[.*", "", ast.unparse(base)) for node in classes for base in node.bases}
    inherited = {
        method.name
        for node in classes
        if node.name in interfaces or any(ast.unparse(base).startswith("Protocol") for base in node.bases)
        for method in list_public_definitions(node)
        if ast.get_docstring(method)
    }
    missing = [str(path) for path, module in modules.items() if not ast.get_docstring(module)]
    for path, module in modules.items():
        for node in list_public_definitions(module):
            methods = list_public_definitions(node) if isinstance(node, ast.ClassDef) else ()
            checked = [node, *(method for method in methods if method.name not in {*inherited, "forward"})]
            missing += [f"{path.relative_to(ROOT)}: {item.name}" for item in checked if not ast.get_docstring(item)]
    assert missing == []


@pytest.mark.parametrize("name", sorted(set(shufflefl_mq.__all__) - {"UserError"}))
def test_public_api_describes_each_argument(name):
    value = getattr(shufflefl_mq, name)
    members = vars(value).items() if inspect.isclass(value) else ()
    methods = [member for key, member in members if inspect.isfunction(member) and not key.startswith("_")]
    for function in value, *methods:
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        described = re.findall(r"^    (\w+): \S+ +\S", inspect.getdoc(function), re.M)
        assert {key for key in parameters if key != "self" and not key.startswith("_")} - set(described) == set()


def test_references_are_current():
    directory = ROOT / "docs/reference"
    for file_name, text in runpy.run_path(directory / "generate.py")["render_pages"]().items():
        assert (directory / file_name).read_text() == text, "run `make reference`"
