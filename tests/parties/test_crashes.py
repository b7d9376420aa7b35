"""A crash at each point between storing, publishing and acknowledging loses nothing and repeats nothing."""

from contextlib import contextmanager

import numpy as np
import pytest

from shufflefl_mq.parties.client.ledger.outbox import Outbox
from shufflefl_mq.parties.forwarding.registry import RegistryEntry
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.protocol.roles import WORKERS
from shufflefl_mq.storage.disk import DiskError
from shufflefl_mq.storage.store import Store
from shufflefl_mq.transport.interface import BrokerError
from tests.support.harness import RunHarness

pytestmark = pytest.mark.slow

STORING = ["before commit", "after commit"]
PUBLISHING = ["before publish", "after publish"]
ACKNOWLEDGING = ["before ack", "after ack"]
POINTS = [
    *(("client", point) for point in STORING + PUBLISHING),
    *((role, point) for role in WORKERS for point in STORING + PUBLISHING + ACKNOWLEDGING),
]


class Crash(Exception):
    pass


async def run_with_faults(harness, monkeypatch, role, point, fault=Crash):
    """Fail at `point` on the 1st time it is reached, then after 2 more, then 3, so the fault moves through a round."""
    fault_count = countdown = 0

    def on_event(event_role, event):
        nonlocal fault_count, countdown
        if (event_role, event) == (role, point):
            if countdown == 0:
                fault_count += 1
                countdown = fault_count
                raise fault("injected")
            countdown -= 1

    commit = Store.transaction

    @contextmanager
    def transaction(store):
        with commit(store):
            changes = store._db.total_changes
            yield
            store._db.flush_writes()
            # Opening a directory again is start-up, not a step of the protocol.
            is_step = store._db.total_changes > changes and store.health_state == "connected"
            if is_step:
                on_event(store.ROLE, "before commit")
        if is_step:
            on_event(store.ROLE, "after commit")

    async def restart_after_crash(start, open_store):
        while True:
            try:
                return await start()
            except Crash:
                with open_store() as store:
                    store.health_state = "stopped"

    harness.on_event = on_event
    monkeypatch.setattr("shufflefl_mq.parties.runtime.runner._MAX_BACKOFF_SECONDS", 0.02)
    monkeypatch.setattr(Store, "transaction", transaction)
    await gather_or_cancel(
        restart_after_crash(harness.run_clients, harness.open_ledger),
        restart_after_crash(harness.run_shuffler, harness.open_shuffler_store),
        restart_after_crash(harness.run_coshuffler, harness.open_coshuffler_store),
        restart_after_crash(harness.run_analyzer, harness.open_analyzer_store),
    )
    return fault_count


@pytest.mark.parametrize(("role", "point"), POINTS)
async def test_crash_loses_and_duplicates_no_report(tmp_path, make_transport, monkeypatch, role, point):
    harness = RunHarness(tmp_path, make_transport, rounds=6)
    assert await run_with_faults(harness, monkeypatch, role, point) >= 2
    reconciliation = harness.reconcile_reports()
    assert (reconciliation.sent, reconciliation.applied, reconciliation.dropped) == (24, 24, 0)
    assert (reconciliation.lost, reconciliation.double_counted, reconciliation.overspent, reconciliation.conflicts) == (
        0,
        0,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("mechanism", "role", "point"),
    [("laplace", *at) for at in POINTS if at[0] != "coshuffler"]
    + [("bits", *at) for at in POINTS if at[0] != "client"],
)
async def test_transient_error_within_chunked_message_loses_no_report(tmp_path, monkeypatch, mechanism, role, point):
    for name in ("COLUMN_CHUNK_BYTES", "_BLOCK_BYTES", "_MIN_BLOCK_WIDTH"):
        monkeypatch.setattr(f"shufflefl_mq.privacy.secret_sharing.column_chunks.{name}", 100)
    dimensions = 1_100_000 if mechanism == "laplace" else 1500
    harness = RunHarness(tmp_path, clients=2, dimensions=dimensions, privacy={"mechanism": mechanism})
    fault = DiskError if point in STORING else BrokerError
    assert await run_with_faults(harness, monkeypatch, role, point, fault) >= 2
    reconciliation = harness.reconcile_reports()
    assert (reconciliation.sent, reconciliation.applied, reconciliation.is_consistent) == (6, 6, True)


async def test_restart_resends_identical_report(tmp_path, monkeypatch):
    harness = RunHarness(tmp_path, clients=1)
    await run_with_faults(harness, monkeypatch, "client", "after publish")
    first, resent, *_ = harness.published["reports"]
    assert first == resent


async def test_restarted_analyzer_keeps_optimiser_state(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "shufflefl_mq.privacy.mechanisms.bits.aggregator.BitsAggregator._decode",
        lambda self, _: np.ones(self.policy.vector_length, np.float32),
    )
    reference, crashing = RunHarness(tmp_path / "calm", rounds=6), RunHarness(tmp_path / "crashing", rounds=6)
    await reference.run_all_roles()
    await run_with_faults(crashing, monkeypatch, "analyzer", "after ack")
    assert reference.models[-1].weights.any()
    np.testing.assert_array_equal(crashing.models[-1].weights, reference.models[-1].weights)


async def test_reconciliation_detects_missing_deduplication(tmp_path, monkeypatch):
    monkeypatch.setattr(RegistryEntry, "has_reported", lambda *_: False)
    harness = RunHarness(tmp_path, rounds=6)
    await run_with_faults(harness, monkeypatch, "shuffler", "before ack")
    await harness.run_shuffler()
    assert harness.reconcile_reports().double_counted > 0


async def test_reconciliation_detects_reports_not_resent(tmp_path, monkeypatch):
    harness = RunHarness(tmp_path, rounds=4, pacing={"deadline_seconds": 0.2, "min_reports": 1})
    monkeypatch.setattr(Outbox, "get_unsent_messages", lambda *_: [])
    monkeypatch.setattr(Outbox, "get_last_reports", lambda *_: [])
    faults = iter([BrokerError()])

    def fail_once(event_role, event):
        if (event_role, event) == ("client", "before publish") and (fault := next(faults, None)):
            raise fault

    harness.on_event = fail_once
    await harness.run_all_roles(connections=4)
    assert harness.reconcile_reports().lost == 1


def test_wire_log_detects_report_randomised_twice(tmp_path):
    harness = RunHarness(tmp_path)
    (first,), (second,) = harness.make_report(0), harness.make_report(0)
    for message in (first, first, second):
        harness.wire_log.record_message("reports", message)
    assert harness.wire_log.conflict_count == 1
