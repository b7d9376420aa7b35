import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.commands import ROOT, find_processes_in

pytestmark = pytest.mark.slow


def test_the_wheel_built_from_the_sdist_runs_the_demo_outside_the_checkout(tmp_path):
    directory = tmp_path / "my 100% directory"
    venv.create(directory / "venv", symlinks=True)
    python = directory / "venv" / "bin" / "python"

    def run_command(*command):
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run_command(sys.executable, "-m", "build", "--outdir", directory, ROOT)
    (wheel,) = directory.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"shufflefl_mq"}
    assert {"py.typed", "LICENSE", "page.html", "supervisord.conf"} <= set(map(os.path.basename, names))

    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # The dependencies come from this environment, since installing torch again would take most of this test's time.
    (site,) = directory.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run_command(python, "-c", "import shufflefl_mq; print(shufflefl_mq.__file__)").startswith(str(site))

    shufflefl = python.with_name("shufflefl")
    try:
        run_command(shufflefl, "up", "--demo")
        assert '"finished": true' in run_command(shufflefl, "status", "--watch", "--json")
    finally:
        run_command(shufflefl, "down")
    assert find_processes_in(directory) == []
