"""A shuffler's host with no torch, a limit of 1,024 open files, and a supervisord that is killed."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack

import psutil
import pytest

from shufflefl_mq.deployment.supervisor import lifecycle
from shufflefl_mq.parties.runtime.party_files import read_invitation
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from tests.deployment.installs import create_torchless_python
from tests.support.commands import find_processes_in, wait_until

# With 1,024 open files, a broker serves about 495.
CLIENT_COUNT = 600


@pytest.fixture
def run_directory(tmp_path):
    (run_directory := tmp_path / ("longer than a socket's path may be, " * 3)).mkdir()
    yield run_directory
    lifecycle.stop_programs(run_directory)


async def connect_clients(invitation, count):
    broker = RabbitMQ(invitation.broker, Topology.from_run(invitation.run))
    async with AsyncExitStack() as stack:
        # The broker gives a handshake 10 seconds, and hundreds at once would have to share them.
        handshakes = asyncio.Semaphore(50)

        async def connect():
            async with handshakes:
                return await stack.enter_async_context(broker.connect())

        connections = await asyncio.gather(*(connect() for _ in range(count)))
        for connection in connections:
            await connection.read_models(None)
        await asyncio.gather(*(connection.publish("reports", [b"x"]) for connection in connections))


@pytest.mark.slow
async def test_host_without_torch_serves_many_clients_and_stops_without_supervisord(tmp_path, run_directory):
    python = create_torchless_python(tmp_path / "venv")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode == 1

    def run_command(*arguments, code=0, python=python):
        command = ["sh", "-c", 'ulimit -Sn 1024; exec "$@" --json', "sh", python, "-m", "shufflefl_mq"]
        result = subprocess.run([*command, *arguments], cwd=run_directory, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result.stderr if code else json.loads(result.stdout)

    for role in Role:
        run_command("keygen", role)
    (run_directory / "run.toml").write_text('task = "digits"\n[pacing]\nround_seconds = 1\n')
    assert "an install without torch" in run_command("init", code=2)
    run_command("init", python=sys.executable)
    assert run_command("enroll", "client/public.key")["enrolled"] == 1
    assert run_command("up")["started"] == ["broker", *WORKERS]

    await connect_clients(read_invitation(run_directory / "client/invitation.toml"), CLIENT_COUNT)
    wait_until(lambda: sum(run_command("status")["refused"].values()) == CLIENT_COUNT)

    (broker,) = (process for process in find_processes_in(run_directory) if process.name() == "beam.smp")
    broker.suspend()
    wait_until(lambda: broker.status() == psutil.STATUS_STOPPED)
    status = run_command("status")
    assert status["processes"]["broker"] == f"hung: process {broker.pid} was stopped by a signal"
    assert "no answer" in status["broker_fault"]

    broker.parent().kill()
    wait_until(lambda: lifecycle.describe_programs(run_directory) == {"supervisord": lifecycle.UNSUPERVISED_MESSAGE})
    assert "already up" in run_command("up", code=2)
    assert run_command("down") == {"stopped": True}
    assert find_processes_in(run_directory) == []
    assert run_command("down") == {"stopped": False}
