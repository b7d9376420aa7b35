"""Python environments with a subset of the test environment's packages."""

import subprocess
import sys
import venv
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.support.commands import ROOT


def create_torchless_python(directory):
    """Link only the packages of `make without-torch` into a new environment, and return its interpreter."""
    venv.create(directory, symlinks=True)
    (site,) = directory.glob("lib/*/site-packages")
    (site / "checkout.pth").write_text(str(ROOT))
    lines = subprocess.check_output([sys.executable, ROOT / "deploy/requirements.py"], text=True).splitlines()
    requirements = list(map(Requirement, lines))
    for requirement in requirements:
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed = distribution(requirement.name)
            requirements += [item for item in map(Requirement, installed.requires or ()) if item not in requirements]
            for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(installed.locate_file(name))
    return directory / "bin/python"
