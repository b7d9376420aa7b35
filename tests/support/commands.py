"""Running `shufflefl` as a user does."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-m", "shufflefl_mq"]


def run_cli(*arguments, cwd, code=0, env=None):
    result = subprocess.run([*CLI_COMMAND, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def find_processes_in(directory):
    """Return the live processes whose working directory is, or was, under `directory`."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd().startswith(str(directory)):
                processes.append(process)
    return processes


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} seconds"
        time.sleep(0.05)
    return result
