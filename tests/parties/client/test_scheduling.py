"""The paced scheduler, on a simulated clock."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from shufflefl_mq.parties.client.scheduling import create_default_scheduler
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader
from tests.support.harness import make_small_run

RUN = make_small_run(clients=100, cohort=10, pacing={"round_seconds": 1})
KEYS = [np.random.default_rng(client).bytes(32) for client in range(100)]


async def record_participation_times(monkeypatch, clients, get_busy_seconds):
    now = [1000.0]

    async def advance_clock(seconds):
        now[0] += seconds

    async def get_model():
        return GlobalModel(ModelHeader(0, 0, now[0] > 1100), None)

    monkeypatch.setattr("asyncio.sleep", advance_clock)
    subscriber = SimpleNamespace(
        receive_model=get_model, poll_model=get_model, unsubscribe=get_model, release_connection=get_model
    )
    times = defaultdict(list)
    async for model, due in create_default_scheduler(RUN, KEYS, lambda: now[0])(subscriber, clients):
        if not model.header.final:
            for client in due:
                times[client].append(now[0])
            now[0] += get_busy_seconds(now[0]) if due else 0
    return times


async def test_each_client_participates_once_per_report_interval(monkeypatch):
    times = await record_participation_times(monkeypatch, range(100), lambda _: 0.01)
    assert len(times) == 100
    for client_times in times.values():
        assert np.diff(client_times) == pytest.approx(10)


async def test_outage_does_not_synchronise_clients(monkeypatch):
    times = await record_participation_times(monkeypatch, range(100), lambda now: 35 if 1020 < now < 1021 else 0)
    _, counts = np.unique(np.concatenate(list(times.values())), return_counts=True)
    assert counts.max() <= 20
