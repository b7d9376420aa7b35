"""No worker needs torch, so an operator need not install it."""

import subprocess
import sys

import numpy as np
import pytest

from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, write_weights
from tests.support.harness import RunHarness

# A None in `sys.modules` makes every import of torch fail, including a lazy one when it is first used.
BLOCK_TORCH = "import sys; sys.modules['torch'] = None\n"
READ_ARGUMENTS = """
from pathlib import Path
import shufflefl_mq.deployment.workers
from shufflefl_mq.protocol.run import Run
directory, run = Path(sys.argv[1]), Run.from_text(sys.argv[2])
"""
CREATE_SHUFFLER = """
from shufflefl_mq.parties.forwarding.service import ForwardingService
from shufflefl_mq.parties.{role}.handler import {name}Handler
from shufflefl_mq.parties.{role}.store import {name}Store
ForwardingService({name}Handler, run, {name}Store(directory), None)
assert "numba" not in sys.modules, "a paced run must not load it before its first round"
"""
CREATE_ANALYZER = """
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, read_weights
assert read_weights(directory / INITIAL_MODEL_FILE, run.layout).sum() == 64
AnalyzerService(run, AnalyzerStore(directory), None, None)
"""


def run_without_torch(script, *arguments):
    command = [sys.executable, "-c", BLOCK_TORCH + script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["shuffler", "coshuffler", "analyzer"])
def test_worker_starts_without_torch(tmp_path, role):
    run = RunHarness(tmp_path, pacing={"round_seconds": 60}).run
    write_weights(tmp_path / "analyzer" / INITIAL_MODEL_FILE, run, np.ones(64, np.float32))
    script = CREATE_ANALYZER if role == "analyzer" else CREATE_SHUFFLER.format(role=role, name=role.title())
    process = run_without_torch(READ_ARGUMENTS + script, tmp_path / role, run.text)
    assert process.returncode == 0, process.stderr


def test_module_that_needs_torch_fails_without_it():
    assert "import of torch halted" in run_without_torch("import shufflefl_mq.training.model").stderr
