"""Slow connections and `run_once`, against a real broker."""

import asyncio
import time
from contextlib import asynccontextmanager
from itertools import count
from urllib.parse import urlsplit

import numpy as np
import pytest

from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.scheduling import get_next_participation_time
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.runtime.runner import RetryTimeoutError
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelAssembler, ModelHeader, sign_model
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.proxy import FaultProxy
from tests.support.harness import RunHarness

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("make_transport", ["rabbitmq"], indirect=True)]
DAY_SECONDS = 86_400


def create_model_chunks(harness, version, final=False):
    weights = np.random.default_rng(version).standard_normal(harness.run.policy.dimensions, np.float32)
    model = GlobalModel(ModelHeader(version, version, final), weights)
    with harness.open_analyzer_store() as store:
        return list(sign_model(model, harness.run, store.get_identity()))


async def publish_model(harness, version, final=False):
    for message in create_model_chunks(harness, version, final):
        await harness.inject_messages("models", message)


async def run_client(harness, transport, method=ClientPool.run, **options):
    with Ledger(harness.root / "client") as ledger:
        await method(ClientPool(harness.run, ledger, transport, harness.learner, harness.target_epsilons, **options))


def count_reports(harness):
    with harness.open_ledger() as ledger:
        return sum(account.report_count for account in ledger.get_accounts(range(harness.client_count)))


def get_health_state(harness):
    with harness.open_ledger() as ledger:
        return ledger.health_state


def create_proxied_transport(proxy, credentials, harness):
    urls = tuple(url.replace(f":{urlsplit(url).port}/", f":{proxy.port}/") for url in credentials.urls)
    return RabbitMQ(credentials.model_copy(update={"urls": urls}), Topology.from_run(harness.run))


@pytest.mark.parametrize("dimensions", [100_000, 700_000])
async def test_slow_client_skips_stale_models_and_reports_when_the_run_stalls(
    tmp_path, make_transport, rabbit, monkeypatch, dimensions
):
    monkeypatch.setattr("shufflefl_mq.parties.client.connection._FAST_DOWNLOAD_SECONDS", 0.5)
    pacing = {"round_seconds": 0.1, "max_staleness": 1}
    harness = RunHarness(tmp_path, make_transport, clients=1, dimensions=dimensions, rounds=1000, pacing=pacing)
    report_counts, publishing = [], asyncio.Lock()

    async def publish_models():
        for version in count(1):
            await asyncio.sleep(0.1)
            async with publishing:
                await publish_model(harness, version)

    await publish_model(harness, 0)
    async with FaultProxy(urlsplit(rabbit.urls[0]).port) as proxy:
        proxy.limit_bandwidth(dimensions * 5)
        async with harness.run_in_background(
            lambda: run_client(harness, create_proxied_transport(proxy, rabbit, harness))
        ):
            async with harness.run_in_background(publish_models):
                await harness.wait_until(lambda _: "the link is too slow" in get_health_state(harness))
                report_counts.append(count_reports(harness))
                await asyncio.sleep(0.5)
                report_counts.append(count_reports(harness))
                await publishing.acquire()  # So that the last model is complete.
            await harness.wait_until(lambda _: count_reports(harness))
    assert report_counts == [0, 0]


async def test_client_disconnects_between_participations(tmp_path, make_transport, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.parties.client.scheduling._IDLE_TIMEOUT_RANGE_SECONDS", (0, 0))
    harness = RunHarness(tmp_path, make_transport, clients=1, rounds=2, pacing={"round_seconds": 1})
    events = []

    class RecordingTransport:
        @asynccontextmanager
        async def connect(self):
            events.append("open")
            async with harness.broker.connect() as connection:
                yield connection
            events.append("closed")

    await asyncio.gather(harness.run_shufflers(), harness.run_analyzer(), run_client(harness, RecordingTransport()))
    assert harness.get_report_counts() == [1, 1]
    assert events == ["open", "closed"] * (len(events) // 2)
    assert len(events) >= 2 * 4  # The first connection, two reports and the final model.


async def test_run_once_serves_a_missed_participation_once_and_then_the_final_model(
    tmp_path, make_transport, monkeypatch
):
    monkeypatch.setattr("shufflefl_mq.parties.client.service._RUN_ONCE_MAX_ROUND_SECONDS", 0.1)
    harness = RunHarness(tmp_path, make_transport, clients=1, rounds=9, pacing={"round_seconds": DAY_SECONDS})
    due_at = get_next_participation_time(harness.run, harness.get_client_key(0).public_key, time.time())
    reports = []
    for version, now in enumerate(
        [due_at - 600, due_at - 60, due_at + 3600, due_at + 7200, due_at + 5.5 * DAY_SECONDS]
    ):
        await publish_model(harness, version)
        await run_client(harness, harness.broker, ClientPool.run_once, clock=lambda now=now: now)
        reports.append(count_reports(harness))
        assert 0 < get_status(tmp_path / "client").next_turn - now <= DAY_SECONDS
        assert (get_status(tmp_path / "client").next_turn - due_at + 1) % DAY_SECONDS < 2
    assert reports == [1, 1, 2, 2, 3]
    async with harness.broker.connect() as connection:
        assert await connection.get_queue_depth("reports") == 3

    await publish_model(harness, 9, final=True)
    await run_client(harness, harness.broker, ClientPool.run_once)
    with harness.open_ledger() as ledger:
        assert (ledger.is_finished, ledger.get_latest_version(), count_reports(harness)) == (True, 9, 3)


@pytest.mark.parametrize("broker_state", ["without its queues", "without a model"])
async def test_client_that_missed_the_final_model_gives_a_hint(tmp_path, make_transport, monkeypatch, broker_state):
    monkeypatch.setattr("shufflefl_mq.parties.client.service._RUN_ONCE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.subscriber._INITIAL_TIMEOUT_SECONDS", 0.05)
    harness = RunHarness(tmp_path, make_transport)
    if broker_state == "without its queues":
        async with harness.broker.connect() as connection:
            await connection.delete_topology()
    with pytest.raises(RetryTimeoutError, match=r"if the run has ended while it was away.*shufflefl personalise"):
        await run_client(harness, harness.broker, ClientPool.run_once)
    assert "does not have the final model" in get_status(tmp_path / "client").attention[0]
    with harness.open_ledger() as ledger:
        ledger.health_state = "stopped"
    async with harness.run_in_background(harness.run_clients):
        await harness.wait_until(lambda _: "does not have the final model" in get_health_state(harness))


async def test_run_once_fails_when_no_model_is_retained_long_enough_to_download(tmp_path, make_transport, monkeypatch):
    chunks, add_chunk = [], ModelAssembler.add_chunk
    monkeypatch.setattr(
        ModelAssembler, "add_chunk", lambda assembler, chunk: chunks.append(chunk) or add_chunk(assembler, chunk)
    )
    harness = RunHarness(tmp_path, make_transport, clients=1, dimensions=700_000, rounds=99)
    first_chunks = [create_model_chunks(harness, version)[0] for version in (0, 9)]
    await harness.inject_messages("models", first_chunks[0])
    client_task = asyncio.ensure_future(run_client(harness, harness.broker, ClientPool.run_once))
    await harness.wait_until(lambda _: chunks)
    await harness.inject_messages("models", first_chunks[1])
    with pytest.raises(RetryTimeoutError, match="the link is too slow"):
        await asyncio.wait_for(client_task, 60)
    assert count_reports(harness) == 0
