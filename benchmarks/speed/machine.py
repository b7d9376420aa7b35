"""Describe the hardware and software versions of a measurement."""

import os
import platform
import re
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from benchmarks.speed.peers import PEERS
from shufflefl_mq.deployment.broker.installation import find_rabbitmq
from shufflefl_mq.errors import UserError


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    hardware = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    versions = [f"Python {platform.python_version()}", f"RabbitMQ {get_rabbitmq_version()}"]
    versions += [f"{name} {version(name)}" for name in ("shufflefl-mq", "aio-pika", "numpy", "torch")]
    installed = [str(path) for path in PEERS.glob("*/lib/*/site-packages")]
    for name in ("flwr", "pfl"):
        versions += [f"{name} {distribution.version}" for distribution in distributions(name=name, path=installed)]
    return f"{hardware}, {psutil.virtual_memory().total / 2**30:.0f} GiB; {', '.join(versions)}."


def get_rabbitmq_version() -> str:
    try:
        scripts, _ = find_rabbitmq()
    except UserError:
        return "absent"
    home = (scripts / "rabbitmq-server").resolve().parents[1]
    plugin_versions = (path.name.removeprefix("rabbit-") for path in home.glob("plugins/rabbit-[0-9]*"))
    return next(plugin_versions, "of unknown version")
