"""Asynchronous rounds, run by the real roles."""

import asyncio
import shutil
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from shufflefl_mq.aggregation.model_update import TrainingResult
from shufflefl_mq.deployment.enrolment import revoke_keys
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.budget_usage import get_budget_usage
from shufflefl_mq.parties.client.scheduling import Participation
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.privacy.mechanisms.batch import DUMMY_LEVEL
from shufflefl_mq.protocol.messages.payloads import create_batch_envelope, decode_batch
from shufflefl_mq.transport.interface import BrokerError
from tests.support.harness import SINGLE_SHUFFLER, RunHarness, make_flat_layout

pytestmark = pytest.mark.slow


async def test_partial_round_closes_at_deadline_and_is_padded_with_dummies(tmp_path):
    harness = RunHarness(tmp_path, pacing={"deadline_seconds": 0.1, "min_reports": 3}, privacy=SINGLE_SHUFFLER)

    async def skip_first_client(subscriber, clients):
        while True:
            yield Participation(await subscriber.receive_model(), clients[1:])

    await harness.run_all_roles(scheduler=skip_first_client)
    assert harness.get_report_counts() == [3, 3, 3]
    with harness.open_analyzer_store() as analyzer_store:
        envelope = create_batch_envelope(harness.run)
        batch = decode_batch(
            envelope.open(harness.published["batches"][0], analyzer_store.get_identity().derive_shared_key).data
        )
    assert sorted(batch.levels) == [2, 2, 2] + [DUMMY_LEVEL] * (1 + harness.run.policy.cover)
    assert len(batch.data) == harness.run.policy.row_count * harness.run.policy.row_bytes


async def test_second_report_stays_pending_and_stale_report_is_dropped_once(tmp_path):
    harness = RunHarness(tmp_path, rounds=9, cohort=2, pacing={"max_staleness": 1}, privacy={"reports": 9})
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages("reports", *harness.make_report(0, 0), *harness.make_report(0, 1))
        assert (await harness.wait_until(lambda status: status.waiting)).round == 0
        await harness.inject_messages("reports", *(early := harness.make_report(1, 0)))
        assert (await harness.wait_until(lambda status: status.round == 1)).waiting == 1
        await harness.inject_messages("reports", *harness.make_report(2, 0))
        await harness.wait_until(lambda status: status.round == 2)
        await harness.inject_messages("reports", *harness.make_report(3, 0) * 2, *early)
        status = await harness.wait_until(lambda status: status.dropped)
    assert (status.dropped, status.duplicates, status.waiting) == ({"stale": 1}, {"report": 2}, 0)


async def test_pending_report_of_revoked_key_is_dropped(tmp_path):
    harness = RunHarness(tmp_path, cohort=2)
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages("reports", *harness.make_report(0))
        await harness.wait_until(lambda status: status.waiting)
        revoke_keys(tmp_path / "shuffler", harness.get_client_key(0).public_key.hex())
        await harness.inject_messages("reports", *harness.make_report(1))
        status = await harness.wait_until(lambda status: status.dropped)
    assert (status.dropped, status.round, status.waiting) == ({"revoked_key": 1}, 0, 1)


async def test_stall_diagnosis_names_unhealthy_shuffler(tmp_path, monkeypatch):
    harness = RunHarness(tmp_path, pacing={"deadline_seconds": 0.1})
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.wait_until(lambda status: "clients have budget left" in (status.stalled or ""))
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        status = harness.get_status()
    assert status.workers["shuffler"] == "waiting for the disk: it is full"
    assert status.stalled == "stalled: the shuffler is waiting for the disk: it is full"
    assert harness.get_status().stalled == "stalled: the shuffler is stopped"


async def test_run_waits_for_absent_client_with_budget_until_finish(tmp_path, caplog):
    harness = RunHarness(tmp_path, rounds=5, privacy={"reports": 2}, pacing={"deadline_seconds": 0.3, "min_reports": 1})
    personalised = []

    async def skip_first_client(subscriber, clients):
        while True:
            yield Participation(await subscriber.receive_model(), clients[1:])

    harness.learner.personalise = lambda _, clients, __: personalised.append(len(clients)) or [b"mine"] * len(clients)
    stall = (
        "stalled: 0 of 1 reports; 1 clients have budget left. "
        "The run can end once they have been offline for 86,400 s, or by `shufflefl finish`"
    )
    async with harness.run_in_background(lambda: harness.run_all_roles(scheduler=skip_first_client)) as task:
        await harness.wait_until(lambda status: status.stalled == stall and stall in caplog.text)
        request_finish(tmp_path / "analyzer")
        await task
    assert [model.header[:3] for model in harness.models[-2:]] == [(2, 2, False), (3, 2, True)]
    assert personalised == [3, 4]
    assert (
        harness.reconcile_reports().sent,
        harness.reconcile_reports().is_consistent,
        harness.get_status().stalled,
    ) == (
        6,
        True,
        None,
    )


@pytest.mark.parametrize("privacy", [{}, SINGLE_SHUFFLER])
async def test_stall_names_absent_analyzer_and_batch_is_resent_identically(tmp_path, monkeypatch, privacy):
    monkeypatch.setattr("shufflefl_mq.parties.forwarding.service.RESEND_SECONDS", 0.05)
    harness = RunHarness(tmp_path, pacing={"deadline_seconds": 0.1, "min_reports": 4}, privacy=privacy)
    async with harness.run_in_background(harness.run_shuffler):
        await harness.wait_until(lambda status: status.stalled == "stalled: the analyzer has published no model yet")
        async with harness.run_in_background(harness.run_analyzer):
            await harness.wait_until(lambda _: harness.models)
        async with harness.run_in_background(harness.run_clients):
            await harness.wait_until(
                lambda status: "stalled: the analyzer has not applied batch 1" in (status.stalled or "")
            )
            await harness.wait_until(lambda _: len(harness.published["batches"]) > 2)
    assert len(set(harness.published["batches"])) == 1

    request_finish(tmp_path / "analyzer")
    await harness.run_all_roles()
    await harness.run_shuffler()
    assert harness.reconcile_reports().is_consistent


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
async def test_roles_start_in_any_order(tmp_path, make_transport, order):
    harness = RunHarness(tmp_path, make_transport)

    async def start_delayed(index, role):
        await asyncio.sleep(0.15 * index)
        await role()

    await gather_or_cancel(
        *map(start_delayed, order, (harness.run_clients, harness.run_shufflers, harness.run_analyzer), strict=False)
    )
    assert harness.get_report_counts() == [4, 4, 4]


async def test_model_larger_than_broker_message_limit_is_delivered(tmp_path, make_transport):
    harness = RunHarness(tmp_path, make_transport, clients=2, dimensions=9_000_000, rounds=2)
    await harness.run_all_roles()
    assert len(harness.published["reports"]) == 2 * 4
    assert (harness.get_report_counts(), harness.reconcile_reports().is_consistent) == ([2, 2], True)


async def test_each_client_stays_within_its_target_epsilon(
    tmp_path,
):
    harness = RunHarness(tmp_path, pacing={"deadline_seconds": 0, "min_reports": 3})
    harness.target_epsilons = [1e-9, 1.0, 5.0, 100.0]
    await harness.run_all_roles()
    with harness.open_ledger() as ledger:
        usages = get_budget_usage(ledger.get_snapshot())
    assert [(entry.level, entry.reports_spent) for entry in usages] == [
        (None, 0),
        ("A", 3),
        ("B", 3),
        ("C", 3),
    ]
    assert all(entry.epsilon_spent <= entry.epsilon <= entry.preference for entry in usages)


async def test_failed_training_sends_report_of_constant_size(tmp_path):
    harness = RunHarness(tmp_path)
    updates = np.zeros((4, 64), np.float32)
    updates[0, :2] = np.nan, 1e6
    harness.learner.train = lambda *_: TrainingResult(updates, [b""] * 4, np.ones(4, np.float32), {})
    await harness.run_all_roles()
    assert len({len(report) for report in harness.published["reports"]}) == 1
    assert harness.get_report_counts() == [4, 4, 4]
    assert np.isfinite(harness.models[-1].weights).all()


async def test_client_with_mismatched_layout_fails_before_spending(tmp_path):
    harness = RunHarness(tmp_path)
    harness.learner.layout = make_flat_layout(65)
    with pytest.raises(UserError, match=r"weights \[65\] where the run has weights \[64\]"):
        await harness.run_clients()
    assert harness.published["reports"] == []


@pytest.mark.parametrize("role", ["shuffler", "coshuffler", "analyzer"])
async def test_worker_restored_from_old_copy_raises_error(tmp_path, role):
    harness = RunHarness(tmp_path / "run", rounds=500)
    shutil.copytree(harness.root / role, tmp_path / "copy")
    async with harness.run_in_background(harness.run_all_roles):
        await harness.wait_until(lambda status: status.round >= 3)
    shutil.rmtree(harness.root / role)
    shutil.copytree(tmp_path / "copy", harness.root / role)
    with pytest.raises(UserError, match="old copy"):
        await harness.run_all_roles()
    assert harness.wire_log.conflict_count == 0


@pytest.mark.parametrize("fault", [None, BrokerError, SystemError])
async def test_forwarded_report_is_erased_while_shuffler_runs(tmp_path, fault):
    harness = RunHarness(tmp_path, cohort=2, dimensions=80_000, privacy=SINGLE_SHUFFLER)
    faults = [fault] if fault else []
    rows = [np.random.default_rng(client).bytes(harness.run.policy.row_bytes) for client in range(3)]

    def is_on_disk(row):
        files = b"".join(path.read_bytes() for path in (tmp_path / "shuffler").iterdir())
        return any(row[start : start + 16] in files for start in range(0, len(row) - 16, 500))

    def fail_after_publish(*event):
        if event == ("shuffler", "after publish") and faults:
            raise faults.pop()

    async def run_shuffler_with_restart():
        with suppress(SystemError):
            await harness.run_shuffler()
        await harness.run_shuffler()

    harness.on_event = fail_after_publish
    async with harness.run_in_background(run_shuffler_with_restart, harness.run_analyzer):
        await harness.inject_messages("reports", *(harness.make_report(c, row=row)[0] for c, row in enumerate(rows)))
        await harness.wait_until(
            lambda status: status.round == 1 and list(map(is_on_disk, rows)) == [False, False, True]
        )
    assert not faults


async def test_memory_and_disk_usage_are_bounded_over_1000_rounds(tmp_path):
    harness = RunHarness(tmp_path, dimensions=7850, rounds=1000)
    harness.broker._stream_free_bytes = 1 << 20  # So that the stream's retention applies from the start.
    usage, spent = {}, []

    class DiscardingList(list):
        def append(self, model):
            harness.wire_log._digests.clear()
            for messages in harness.published.values():
                messages.clear()
            if model.header.version % 100 == 0:
                with harness.open_ledger() as ledger:
                    spent.extend(entry.epsilon_spent for entry in get_budget_usage(ledger.get_snapshot()))
            if model.header.version == 400:
                tracemalloc.start()
            if model.header.version in (700, 999):
                disk = sum(path.stat().st_size for path in tmp_path.glob("*/*") if "-wal" not in path.name)
                usage[model.header.version] = np.array([tracemalloc.get_traced_memory()[0], disk])

    harness.models = DiscardingList()
    try:
        await harness.run_all_roles()
    finally:
        tracemalloc.stop()
    # One report kept for each round would add 1.2 MB, and one model 9 MB.
    assert (usage[999] - usage[700] < 400_000).all()
    assert spent == sorted(set(spent))
    assert harness.get_report_counts() == [4] * 1000


async def test_rows_are_erased_once_blocking_reader_closes(tmp_path):
    harness = RunHarness(tmp_path, cohort=1, dimensions=80_000, privacy={"batch_form": "counts"})
    row = np.random.default_rng(0).bytes(harness.run.policy.row_bytes)

    def is_on_disk():
        return any(row[500:516] in path.read_bytes() for path in (tmp_path / "shuffler").iterdir())

    async with harness.run_in_background(harness.run_shuffler):
        await harness.inject_messages("reports", *harness.make_report(0, row=row))
        await harness.wait_until(lambda status: status.waiting)
        with harness.open_shuffler_store() as reader:
            reader._db.executescript("BEGIN; SELECT * FROM rows")
            async with harness.run_in_background(harness.run_analyzer):
                await harness.wait_until(lambda status: status.round == 1)
            await asyncio.sleep(0.3)
            assert is_on_disk()
        await harness.wait_until(lambda _: not is_on_disk())


async def test_masked_row_and_seed_are_erased_once_model_names_round(tmp_path):
    harness = RunHarness(tmp_path, cohort=1, dimensions=80_000)
    payload = b"\0" + np.random.default_rng(0).bytes(16 + harness.run.policy.row_bytes)

    def is_on_disk(data):
        return [any(data in path.read_bytes() for path in (tmp_path / role).iterdir()) for role in harness.run.workers]

    async with harness.run_in_background(harness.run_shufflers):
        async with harness.run_in_background(harness.run_analyzer):
            await harness.wait_until(lambda _: harness.models)
        await harness.inject_messages("reports", *harness.make_report(0, payload=payload))
        await harness.wait_until(lambda _: len(harness.published["batches"]) == 2)
        with harness.open_shuffler_store() as shuffler_store:
            seed = shuffler_store.load_manifest()[0].seed
        assert (is_on_disk(seed), is_on_disk(payload[500:516])) == ([True, True, False], [True, False, False])
        async with harness.run_in_background(harness.run_analyzer):
            await harness.wait_until(lambda _: not any(is_on_disk(seed) + is_on_disk(payload[500:516])))
