"""A run whose online clients have spent their budgets ends after `offline_seconds`, and never through an outage."""

import asyncio

import pytest

from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.client.scheduling import create_default_scheduler
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.protocol.messages.models import ModelHeader
from shufflefl_mq.protocol.messages.payloads import ReportCodec
from tests.support.harness import SINGLE_SHUFFLER, RunHarness, make_small_run

HOUR = 3600


class StalledShuffler:
    """A shuffler on a manual clock. Of its 8 clients, 0 to 3 have spent their budgets, and a round needs 3."""

    def __init__(self, harness, store, **run_changes):
        self.harness, self.store, self.now = harness, store, 1e6
        harness.run = harness.run.model_copy(update=run_changes)
        self.handler = ShufflerHandler(harness.run, store, lambda: self.now, lambda *_: None)
        payload = ReportCodec(harness.run).encode(0, b"", bytes(harness.run.policy.row_bytes), is_last=True)
        self.last_reports = [harness.make_report(client, payload=payload)[0] for client in range(4)]
        self.handler.apply_model_header(ModelHeader(0, 0, False))
        self.handler.ingest_messages(self.last_reports)
        self.apply_model()

    def apply_model(self):
        self.handler.apply_model_header(ModelHeader(1, 1, False))

    def wait_for_end(self, hours, online_count=4):
        """Return the hour in which an empty round closes, if any. `online_count` clients resend every hour."""
        for hour in range(hours):
            self.now += HOUR
            self.handler.ingest_messages(self.last_reports[:online_count])
            if self.handler.poll_round(False):
                assert self.store.report_count == 0
                return hour
        return None


@pytest.fixture
def harness(tmp_path):
    return RunHarness(tmp_path, clients=8, cohort=4, privacy=SINGLE_SHUFFLER, pacing={"min_reports": 3})


@pytest.fixture
def store(harness):
    with harness.open_shuffler_store() as store:
        yield store


def test_run_ends_after_a_day_by_default(harness, store):
    assert StalledShuffler(harness, store).wait_for_end(100) == 24


@pytest.mark.parametrize("online_count", [0, 2])
def test_client_outage_restarts_timer(harness, store, online_count):
    shuffler = StalledShuffler(harness, store)
    assert shuffler.wait_for_end(24) is None
    assert shuffler.wait_for_end(100, online_count) is None
    assert shuffler.wait_for_end(100) == 24


@pytest.mark.parametrize("event", ["reconnection", "suspension", "new report"])
def test_event_restarts_timer(harness, store, event):
    shuffler = StalledShuffler(harness, store)
    assert shuffler.wait_for_end(24) is None
    if event == "reconnection":
        shuffler.apply_model()
    elif event == "suspension":
        shuffler.now += 100 * HOUR
    else:
        shuffler.handler.ingest_messages(harness.make_report(7, 1))
    assert shuffler.wait_for_end(100) in (24, 25)


def test_late_clients_continue_run(harness, store):
    shuffler = StalledShuffler(harness, store)
    assert shuffler.wait_for_end(24) is None
    shuffler.now += HOUR
    shuffler.handler.ingest_messages(shuffler.last_reports + [harness.make_report(key, 1)[0] for key in (5, 6, 7)])
    assert (shuffler.handler.poll_round(False), store.report_count) == (2, 3)


def test_unenrolled_clients_keep_run_open(harness, store):
    assert StalledShuffler(harness, store, population=11).wait_for_end(100) is None


@pytest.mark.parametrize("offline_seconds", [None, 0])
def test_run_without_offline_seconds_waits(harness, store, offline_seconds):
    pacing = harness.run.pacing.model_dump() | {"offline_seconds": offline_seconds}
    assert StalledShuffler(harness, store, pacing=pacing).wait_for_end(100) is None


def test_offline_seconds_below_the_resend_interval_still_ends_run(harness, store):
    pacing = harness.run.pacing.model_dump() | {"offline_seconds": 1, "round_seconds": HOUR / 2}
    assert StalledShuffler(harness, store, pacing=pacing).wait_for_end(100) == 1


def test_default_covers_ten_report_intervals():
    run = make_small_run(clients=20, cohort=4, pacing={"round_seconds": 24 * HOUR})
    assert run.pacing.offline_seconds == 10 * run.report_interval_seconds


@pytest.mark.slow
@pytest.mark.parametrize("round_seconds", [0, 0.02])
async def test_run_with_40_of_200_online_ends_with_final_model(tmp_path, monkeypatch, round_seconds):
    monkeypatch.setattr("shufflefl_mq.parties.client.scheduling._MIN_RESEND_SECONDS", 0.05)
    monkeypatch.setattr("shufflefl_mq.parties.shuffler.handler._BUDGET_POLL_SECONDS", 0.05)
    pacing = {"round_seconds": round_seconds, "deadline_seconds": 0.06, "offline_seconds": 2}
    harness = RunHarness(tmp_path, clients=200, cohort=40, rounds=20, pacing=pacing, privacy={"reports": 6})
    with harness.open_ledger() as ledger:
        scheduler = create_default_scheduler(harness.run, ledger.get_public_keys())
    async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        tasks.create_task(harness.run_all_roles(scheduler=lambda subscriber, keys: scheduler(subscriber, keys[:40])))
        await harness.wait_until(lambda status: "can end once they have been offline for 2 s" in (status.stalled or ""))
    assert harness.models[-1].header.final
    assert 0 < len(harness.get_report_counts()) < 20
    assert harness.reconcile_reports().is_consistent
    for role in harness.run.workers:
        status = get_status(tmp_path / role, query_broker=False)
        assert status.ended_early.endswith("reports left, apart from any that were offline for 2 s (offline_seconds)")
        assert status.attention == []
