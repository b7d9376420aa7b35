"""The Makefile's environment, and what pyproject.toml declares."""

import ast
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import ROOT


@pytest.mark.slow
def test_make_replaces_incomplete_environment_and_keeps_complete_one(tmp_path):
    def run_make():
        command = ["make", "-f", ROOT / "Makefile", f"PYTHON={sys.executable}", ".venv/pyvenv.cfg"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    # What Debian's Python leaves when python3-venv is missing.
    venv.create(tmp_path / ".venv", symlinks=True, with_pip=False)
    (installed := tmp_path / ".venv/installed-report").touch()
    run_make()
    subprocess.run([tmp_path / ".venv/bin/python", "-c", "import pip"], check=True)
    assert not installed.exists()
    installed.touch()
    run_make()
    assert installed.exists()


def test_make_demo_installs_nothing_in_the_environment_of_the_tests(tmp_path):
    def run_make(*arguments):
        command = ["make", "-f", ROOT / "Makefile", "VENV_WORKS=true", "PIP=echo pip install", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    (tmp_path / ".venv").mkdir()
    for name in (".venv/pyvenv.cfg", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    assert "pip install --editable .[dev]" in run_make(".venv/installed-dev", "TORCH=")
    assert "pip install" not in run_make("--dry-run", "demo")


@pytest.mark.slow
def test_every_imported_library_has_a_lower_bound_equal_to_its_pin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    lower_bounds = {
        canonicalize_name(requirement.name): bound.version
        for requirement in map(Requirement, chain(project["dependencies"], *extras))
        for bound in requirement.specifier
        if bound.operator == ">="
    }
    pairs = (line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    pins = {canonicalize_name(name): version for name, version in pairs}
    assert lower_bounds == {name: pins[name] for name in lower_bounds}
    imported = set()
    for path in (ROOT / "shufflefl_mq").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"shufflefl_mq"}:
        assert lower_bounds.keys() & set(map(canonicalize_name, providers[module])), module
