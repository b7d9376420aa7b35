"""The `Client` API, against real workers."""

import asyncio
import re
import threading
import time
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Client, Task, UserError
from shufflefl_mq.config.run_file import RunFile
from shufflefl_mq.deployment.broker.provision import declare_temporary_topology
from shufflefl_mq.deployment.keygen import STORE_TYPES
from shufflefl_mq.deployment.local_run import enroll_with_shufflers, make_local_run
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.inference.export import export_model
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.training.model import create_initial_weights, get_task_layout
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from tests.support.commands import run_cli
from tests.support.harness import create_forwarding_service

pytestmark = pytest.mark.slow
TASK = Task(model=lambda: nn.Linear(3, 2), loss=nn.CrossEntropyLoss())
DATA = TensorDataset(torch.eye(3), torch.tensor([0, 1, 0]))


@pytest.fixture
def deploy_run(tmp_path, rabbit):
    """Yield a function that creates a one-client run, and returns a coroutine that runs its workers."""
    with ExitStack() as stack:

        def create_workers(rounds):
            run = make_local_run(tmp_path, RunFile(rounds=rounds), get_task_layout(TASK), [1])
            stack.enter_context(declare_temporary_topology(rabbit, Topology.from_run(run)))
            invite_workers(tmp_path, run, dict.fromkeys(STORE_TYPES, rabbit), create_initial_weights(TASK))
            enroll_with_shufflers(tmp_path, run, [tmp_path / "client"])
            broker = RabbitMQ(rabbit, Topology.from_run(run))
            shuffler_store = stack.enter_context(ShufflerStore(tmp_path / "shuffler"))
            analyzer_store = stack.enter_context(AnalyzerStore(tmp_path / "analyzer"))
            analyzer = AnalyzerService(run, analyzer_store, broker, lambda: create_initial_weights(TASK))
            coshuffler_store = stack.enter_context(CoshufflerStore(tmp_path / "coshuffler"))
            return gather_or_cancel(
                *(create_forwarding_service(run, store, broker).run() for store in (shuffler_store, coshuffler_store)),
                analyzer.run(),
            )

        yield create_workers


async def test_a_restarted_client_has_its_spent_budget_and_its_personal_model(tmp_path, deploy_run):
    workers = asyncio.ensure_future(deploy_run(rounds=100))
    first = Client(TASK, DATA, epsilon=5, state=tmp_path / "client")
    running = asyncio.ensure_future(first.run_async())
    while not first.spending() or first.spending()[0].reports_spent < 3:
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])
    (before,), model = first.spending(), first.personal_model()

    second = Client(TASK, DATA, epsilon=5, state=tmp_path / "client")
    assert second.spending() == [before]
    torch.testing.assert_close(second.personal_model().state_dict(), model.state_dict())
    with pytest.raises(UserError, match="already spent part of a budget"):
        await Client(TASK, DATA, epsilon=8, state=tmp_path / "client").run_async()

    await asyncio.gather(asyncio.to_thread(second.run), workers)
    (after,) = second.spending()
    assert (after.level, after.reports_spent, after.reports_left) == ("B", 101, 0)
    assert 0 < before.epsilon_spent < after.epsilon_spent <= 4


async def test_training_failures_are_charged_and_appear_only_in_client_status(tmp_path, deploy_run):
    def compute_loss(outputs, targets):
        has_reported = any(entry.reports_spent for entry in client.spending())
        return TASK.loss(outputs, targets) * (float("nan") if has_reported else 1)

    client = Client(Task(model=TASK.model, loss=compute_loss), DATA, epsilon=8, state=tmp_path / "client")
    await gather_or_cancel(deploy_run(rounds=3), client.run_async())
    assert client.spending()[0].reports_spent == 4
    counts = {name: get_status(tmp_path / name, query_broker=False).failed_turns for name in STORE_TYPES}
    assert {name: failures for name, failures in counts.items() if failures} == {"client": {"NaN or infinity": 2}}
    assert re.search("failed turns +NaN or infinity 2", run_cli("status", cwd=tmp_path / "client").stdout)


async def test_training_that_outlasts_the_heartbeat_keeps_the_connection(tmp_path, deploy_run, monkeypatch, caplog):
    # The broker ends a connection after two or three missed heartbeats, here 4 to 6 seconds.
    delays_seconds = [7]

    def compute_slow_loss(outputs, targets):
        # Not before the first report, when the loss is called only for the dry run.
        time.sleep(
            delays_seconds.pop() if delays_seconds and any(entry.reports_spent for entry in client.spending()) else 0
        )
        return TASK.loss(outputs, targets)

    monkeypatch.setattr("shufflefl_mq.transport.rabbitmq.get_heartbeat_seconds", lambda: 2)
    client = Client(Task(model=TASK.model, loss=compute_slow_loss), DATA, epsilon=8, state=tmp_path / "client")
    await gather_or_cancel(deploy_run(rounds=2), client.run_async())
    assert (delays_seconds, client.spending()[0].reports_spent) == ([], 3)
    assert "waiting for the broker" not in caplog.text


async def test_cancelling_a_client_in_the_middle_of_training_leaves_the_callers_loop_free(tmp_path, deploy_run):
    is_training, release_event, was_released = threading.Event(), threading.Event(), []

    def compute_blocking_loss(outputs, targets):
        if client.spending() and not is_training.is_set():
            is_training.set()
            was_released.append(release_event.wait(20))
        return TASK.loss(outputs, targets)

    client = Client(Task(model=TASK.model, loss=compute_blocking_loss), DATA, epsilon=8, state=tmp_path / "client")
    workers, running = asyncio.ensure_future(deploy_run(rounds=2)), asyncio.ensure_future(client.run_async())
    await asyncio.to_thread(is_training.wait, 60)
    for _ in range(3):
        running.cancel()
        await asyncio.sleep(0.1)
    release_event.set()
    await asyncio.wait([running])
    assert (running.cancelled(), was_released) == (True, [True])
    await asyncio.gather(client.run_async(), workers)
    assert client.spending()[0].reports_spent == 3


async def test_repeated_run_once_completes_a_run_and_export_reports_whether_it_is_final(tmp_path, deploy_run):
    workers = asyncio.ensure_future(deploy_run(rounds=2))
    client, exported = Client(TASK, DATA, epsilon=8, state=tmp_path / "client"), []
    while not exported or not exported[-1].final:
        await client.run_async(once=True)
        exported.append(export_model(tmp_path / "client", tmp_path / "personal.safetensors"))
        await asyncio.sleep(0.1)
    await workers
    assert sorted(set(exported)) == [
        ("personal", 0, False),
        ("personal", 1, False),
        ("personal", 2, False),
        ("personal", 3, True),
    ]
    assert export_model(tmp_path / "analyzer", tmp_path / "global.safetensors") == ("global", 3, True)
    assert client.spending()[0].reports_spent == 3
