"""Generate the CLI, API and run-file references from the code. Run it with `make reference`."""

import ast
import inspect
import json
import re
from annotationlib import Format
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from textwrap import dedent
from typing import Any, get_args

import typer
from pydantic import BaseModel

import shufflefl_mq
from shufflefl_mq.cli.main import app
from shufflefl_mq.config.run_file import RunFile

_NOTICE = "Generated from the code by `make reference`. Do not edit."
_BOUND_SYMBOLS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def render_pages() -> dict[str, str]:
    """Return the Markdown of each reference page, by file name."""
    pages = {"cli.md": _render_cli(), "api.md": _render_api(), "run-file.md": _render_run_file()}
    return {name: "\n\n".join(blocks) + "\n" for name, blocks in pages.items()}


def _render_table(headers: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [headers, ("---",) * len(headers), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _render_cli() -> Iterator[str]:
    yield from ("# Command reference", _NOTICE, "A command exits 2 on an error in its input, and names the cause.")
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"## {name}", inspect.cleandoc(command.help), f"    {command.epilog.removeprefix('Example: ')}")
        rows = []
        for parameter in command.params:
            if not getattr(parameter, "hidden", False):
                is_option = parameter.param_type_name == "option"
                usage = (
                    [parameter.opts[0], parameter.metavar]
                    if is_option
                    else [parameter.metavar or parameter.name.upper()]
                )
                default = "required" if parameter.required else f"`{parameter.default}`" if parameter.default else ""
                variable = f"`{parameter.envvar}`" if parameter.envvar else ""
                rows.append((f"`{' '.join(filter(None, usage))}`", default, variable, parameter.help or ""))
        yield _render_table(("Option", "Default", "Environment", "Meaning"), rows)


def _render_api() -> Iterator[str]:
    yield from ("# Python reference", _NOTICE, "Import each name from `shufflefl_mq`.")
    for name in shufflefl_mq.__all__:
        value = getattr(shufflefl_mq, name)
        yield from _render_callable("##", name, value)
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            if not member_name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                yield from _render_callable("###", f"{name}.{member_name}", member)


def _render_callable(heading: str, name: str, value: Any) -> Iterator[str]:
    yield f"{heading} {name}"
    summary, *sections = re.split(r"^(Args|Attributes):\n", inspect.getdoc(value), flags=re.M)
    if inspect.isfunction(value) or "Args" in sections:
        signature = inspect.signature(value, annotation_format=Format.STRING)
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "self"
        ]
        yield f"    {name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"
    yield summary.strip()
    for section in sections[1::2]:
        entries = re.findall(r"^    (\w+): (.*(?:\n     +.*)*)", section, flags=re.M)
        yield "\n".join(f"- `{key}`: {' '.join(text.split())}" for key, text in entries if not key.startswith("_"))
        if remainder := re.search(r"^\S.*", section, flags=re.M | re.S):
            yield remainder[0]


def _render_run_file(model: type[BaseModel] = RunFile, title: str = "") -> Iterator[str]:
    yield from (f"## {title}",) if title else ("# Run file reference", _NOTICE)
    yield inspect.getdoc(model)
    descriptions, schema = _read_attribute_docstrings(model), model.model_json_schema()
    sections, rows = {}, []
    for key, field in model.model_fields.items():
        if key == "encoding":  # `init` sets it.
            continue
        types = (field.annotation, *get_args(field.annotation))
        if section := next((item for item in types if inspect.isclass(item) and issubclass(item, BaseModel)), None):
            sections[key] = section
            continue
        default = schema["properties"][key].get("default")
        default_text = (
            "required" if field.is_required() else "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
        )
        rows.append((f"`{key}`", default_text, _describe_range(schema["properties"][key], schema), descriptions[key]))
    yield _render_table(("Key", "Default", "Range", "Meaning"), rows)
    for key, section in sections.items():
        yield from _render_run_file(section, key)


def _describe_range(schema: dict[str, Any], root: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _describe_range(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return "; ".join(filter(None, (_describe_range(option, root) for option in schema["anyOf"])))
    choices = schema.get("enum", [schema["const"]] if "const" in schema else [])
    bounds = [f"{symbol} {schema[key]:,.10g}" for key, symbol in _BOUND_SYMBOLS.items() if key in schema]
    items = _describe_range(schema["items"], root) if "items" in schema else ""
    return ", ".join([f"`{json.dumps(choice)}`" for choice in choices] + bounds) or items


def _read_attribute_docstrings(model: type[BaseModel]) -> dict[str, str]:
    docstrings = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        for statement, following in pairwise(ast.parse(dedent(inspect.getsource(base))).body[0].body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstrings[statement.target.id] = following.value.value
    return docstrings


if __name__ == "__main__":
    for file_name, text in render_pages().items():
        Path(__file__).with_name(file_name).write_text(text)
