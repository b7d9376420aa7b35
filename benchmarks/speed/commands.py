"""Run each measurement in a new process, which prints its results as JSON."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed.timing import Timing

ROOT = Path(__file__).resolve().parents[2]
SHUFFLEFL = str(Path(sys.executable).with_name("shufflefl"))


class CommandError(Exception):
    pass


def run_command(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    arguments = list(map(str, command))
    with subprocess.Popen(
        arguments,
        cwd=ROOT,
        env={**os.environ, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate()
        except KeyboardInterrupt:
            # The command received the same SIGINT. Killing it now would leave its broker running.
            process.communicate()
            raise
    if process.returncode:
        raise CommandError(f"{shlex.join(arguments)} exited with {process.returncode}:\n{output}{errors[-3000:]}")
    return output


def time_module(python: str, module: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Timing:
    output = run_command([python, "-m", f"benchmarks.speed.{module}", *arguments], environment)
    return Timing(*json.loads(output.splitlines()[-1]))


def run_loadtest(*switches: str, **options: object) -> dict[str, Any]:
    flags = [argument for name, value in options.items() for argument in (f"--{name}", value)]
    return json.loads(run_command([SHUFFLEFL, "loadtest", "--json", *switches, *flags]))
