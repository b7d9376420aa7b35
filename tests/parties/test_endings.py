"""Every run ends, whatever a real broker loses, and ends early only when the budgets are exhausted."""

import asyncio
import shutil

import pytest

from shufflefl_mq.deployment.enrolment import revoke_keys
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.verification.loadtest.reconciliation import WireLog, list_reports_in_flight, reconcile_reports
from tests.support.harness import SINGLE_SHUFFLER, RunHarness

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("make_transport", ["rabbitmq"], indirect=True)]


@pytest.fixture(autouse=True)
def _shorten_timeouts(monkeypatch):
    monkeypatch.setattr("shufflefl_mq.parties.client.scheduling._MIN_RESEND_SECONDS", 0.2)
    monkeypatch.setattr("shufflefl_mq.parties.shuffler.handler._BUDGET_POLL_SECONDS", 0.05)


async def wipe_broker(harness):
    async with harness.broker.connect() as connection:
        await connection.delete_topology()
        await connection.declare_topology()


async def wait_until_published(harness, route, count):
    await harness.wait_until(lambda _: len(harness.published[route]) >= count)
    async with harness.broker.connect() as connection, asyncio.timeout(60):
        while route != "models" and not await connection.get_queue_depth(route):
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("round_seconds", [0, 0.1])
async def test_reports_lost_by_broker_are_resent_identically(tmp_path, make_transport, round_seconds):
    harness = RunHarness(tmp_path, make_transport, cohort=4, pacing={"round_seconds": round_seconds, "min_reports": 4})
    async with harness.run_in_background(harness.run_analyzer, harness.run_clients):
        await harness.wait_until(lambda _: len(set(harness.published["reports"])) == 4)
        await wait_until_published(harness, "reports", 4)
    await wipe_broker(harness)
    await harness.run_all_roles()
    reconciliation = harness.reconcile_reports()
    assert (harness.get_report_counts(), reconciliation.sent, reconciliation.is_consistent) == ([4, 4, 4], 12, True)


async def test_manifest_share_and_model_lost_by_broker_are_resent(tmp_path, make_transport):
    harness = RunHarness(tmp_path, make_transport)
    async with harness.run_in_background(harness.run_analyzer):
        await wait_until_published(harness, "models", 1)
    async with harness.run_in_background(harness.run_clients, harness.run_shuffler) as running:
        await wait_until_published(harness, "manifests", 1)
        await wait_until_published(harness, "batches", 1)
        await wipe_broker(harness)
        await asyncio.gather(harness.run_coshuffler(), harness.run_analyzer(), running)
    assert (harness.get_report_counts(), harness.reconcile_reports().is_consistent) == ([4, 4, 4], True)


async def test_restarted_shuffler_drains_backlog_before_closing_partial_round(tmp_path, make_transport, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.transport.rabbitmq.compute_prefetch", lambda _: 2)
    pacing = {"deadline_seconds": 0.01, "min_reports": 1}
    harness = RunHarness(tmp_path, make_transport, clients=30, rounds=1, pacing=pacing, privacy=SINGLE_SHUFFLER)
    async with harness.run_in_background(harness.run_analyzer) as analyzing:
        async with harness.run_in_background(harness.run_shuffler):
            await harness.wait_until(lambda status: "clients have budget left" in (status.stalled or ""))
        await harness.inject_messages("reports", *(harness.make_report(client)[0] for client in range(29)))
        await asyncio.gather(harness.run_shuffler(), analyzing)
    assert harness.get_report_counts() == [29]


async def test_copied_directory_raises_alert_until_key_is_revoked(tmp_path, make_transport, caplog):
    harness = RunHarness(tmp_path / "run", make_transport, clients=1, rounds=1)
    shutil.copytree(harness.root / "client", tmp_path / "copy")
    key = harness.get_client_key(0).public_key.hex()
    async with harness.run_in_background(harness.run_analyzer):
        await wait_until_published(harness, "models", 1)
    for directory in (harness.root / "client", harness.root / "client", tmp_path / "copy"):
        with Ledger(directory) as ledger:
            await ClientPool(harness.run, ledger, harness.broker, harness.learner, harness.target_epsilons).run_once()
    async with harness.run_in_background(harness.run_shuffler):
        status = await harness.wait_until(lambda status: status.refused and status.duplicates)
        assert (status.refused, status.duplicates) == ({"report.conflict": 1}, {"report": 1})
        assert key in caplog.text
        assert [line for line in status.attention if "two different reports" in line]
        revoke_keys(harness.root / "shuffler", key)
        assert not [line for line in harness.get_status().attention if "two different reports" in line]


@pytest.mark.parametrize("privacy", [{}, SINGLE_SHUFFLER, {"mechanism": "laplace"}])
async def test_exhausted_budgets_end_run_early_with_final_model(tmp_path, make_transport, privacy):
    pacing = {"deadline_seconds": 0.2, "max_staleness": 1}
    harness = RunHarness(tmp_path, make_transport, clients=60, cohort=20, rounds=8, pacing=pacing, privacy=privacy)
    await harness.run_all_roles()
    last, reconciliation = harness.models[-1].header, harness.reconcile_reports()
    assert last.final
    assert last.version - 1 == last.batch == len(harness.get_report_counts()) < 8
    assert min(harness.get_report_counts()) >= 10
    assert (reconciliation.sent, reconciliation.is_consistent) == (60 * harness.run.policy.reports, True)
    for role in harness.run.workers:
        status = get_status(tmp_path / role, query_broker=False)
        assert status.ended_early.startswith("the budgets are spent: fewer than 10 clients")
        assert status.attention == []


async def test_exhausted_budgets_end_run_despite_lost_report(tmp_path, make_transport):
    pacing = {"deadline_seconds": 0.1, "min_reports": 1}
    harness = RunHarness(tmp_path, make_transport, clients=2, cohort=1, rounds=9, pacing=pacing, privacy={"reports": 2})
    async with harness.run_in_background(harness.run_analyzer):
        await wait_until_published(harness, "models", 1)
    with Ledger(tmp_path / "client") as ledger:
        await ClientPool(harness.run, ledger, harness.broker, harness.learner, harness.target_epsilons).run_once()
        (delivered, _lost) = ledger.outbox.get_last_reports([0, 1], 0)
    wiped_reports = list_reports_in_flight(tmp_path, [tmp_path / "client"])
    await wipe_broker(harness)
    await harness.inject_messages("reports", delivered.message)
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer) as workers:
        await harness.wait_until(lambda status: status.round == 1)
        await asyncio.gather(harness.run_clients(), workers)
    reconciliation = reconcile_reports(tmp_path, [tmp_path / "client"], None, wiped_reports)
    assert (reconciliation.sent, reconciliation.applied, reconciliation.wiped, reconciliation.is_consistent) == (
        4,
        3,
        1,
        True,
    )
    assert harness.reconcile_reports().lost == 1


async def test_unenrolled_clients_keep_run_open(tmp_path, make_transport):
    pacing = {"deadline_seconds": 0.05, "min_reports": 2}
    harness = RunHarness(tmp_path, make_transport, clients=2, pacing=pacing, privacy={"reports": 1})
    harness.run = harness.run.model_copy(update={"population": 4})
    harness.wire_log = WireLog(harness.run, tmp_path)
    async with harness.run_in_background(harness.run_all_roles):
        await harness.wait_until(lambda status: status.round == 1 and status.stalled)
        await asyncio.sleep(0.3)
        assert harness.get_status().stalled == "stalled: 0 of 2 reports; 0 clients have budget left"


async def test_fully_invalidated_round_raises_alert_and_run_continues(tmp_path, make_transport):
    harness = RunHarness(tmp_path, make_transport, clients=1, rounds=9)
    with harness.open_coshuffler_store() as store:
        store._db.execute("DELETE FROM roster")

    def get_alert_flags():
        statuses = (get_status(tmp_path / role, query_broker=False) for role in ("coshuffler", "analyzer"))
        return ["enrolled keys may differ" in str(status.attention) for status in statuses]

    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages("reports", *harness.make_report(0, 0))
        await harness.wait_until(lambda status: status.round == 1 and get_alert_flags() == [True, True])
        harness.enroll_keys([harness.get_client_key(0).public_key])
        await harness.inject_messages("reports", *harness.make_report(0, 1), *harness.make_report(0, 2))
        await harness.wait_until(lambda status: status.round == 3 and get_alert_flags() == [False, False])
