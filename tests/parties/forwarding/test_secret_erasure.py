"""After the final model, no file of either shuffler holds a key that opens recorded messages."""

import asyncio
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from shufflefl_mq.deployment.enrolment import enroll_keys
from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.html_report.page import write_report
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.storage.disk import DiskError
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.verification.loadtest.reconciliation import WireLog, reconcile_reports
from tests.support.harness import SINGLE_SHUFFLER, RunHarness, create_forwarding_service


class UnreachableBroker:
    def connect(self):
        raise BrokerError("connection refused")


def read_secrets(directory):
    with open_store(directory) as store:
        return {
            store.get_identity().seed,
            *(key for (key,) in store._db.execute("SELECT shared_key FROM roster")),
        }


def count_on_disk(secrets, directory):
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    return sum(secret[:16] in content or secret[16:] in content for secret in secrets)


async def restart_without_broker(directory):
    with open_store(directory) as store:
        await asyncio.wait_for(create_forwarding_service(store.get_run(), store, UnreachableBroker()).run(), 60)


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{}, SINGLE_SHUFFLER])
async def test_finished_run_keeps_counters_and_no_secret(tmp_path, privacy):
    harness = RunHarness(tmp_path, clients=300, rounds=2, privacy=privacy)
    secrets = {tmp_path / role: read_secrets(tmp_path / role) for role in harness.run.workers[:-1]}
    assert all(count_on_disk(keys, directory) == 301 for directory, keys in secrets.items())
    # While another connection is open, closing the worker's does not remove the log.
    with harness.open_shuffler_store():
        await harness.run_all_roles()
        assert not any(count_on_disk(keys, directory) for directory, keys in secrets.items())
    for directory in secrets:
        await restart_without_broker(directory)
        with open_store(directory) as store, pytest.raises(UserError, match="secret key is erased"):
            enroll_keys(store, [[Identity().public_key]])
    status = get_status(tmp_path, query_broker=False)
    assert (status.finished, status.attention, harness.reconcile_reports().is_consistent) == (True, [], True)
    write_report(tmp_path, tmp_path / "page.html")


@pytest.mark.parametrize("crashing_method", ["erase_secrets", "_erase_or_raise"])
async def test_restart_completes_an_interrupted_erasure(tmp_path, monkeypatch, crashing_method):
    monkeypatch.setattr("shufflefl_mq.parties.forwarding.service.MAX_DRAIN_SECONDS", 0.05)
    harness = RunHarness(tmp_path, rounds=1, privacy=SINGLE_SHUFFLER)
    secrets = read_secrets(tmp_path / "shuffler")

    def crash(_store):
        raise SystemError

    with harness.open_shuffler_store():
        with monkeypatch.context() as patch, pytest.raises(SystemError):  # noqa: PT012
            patch.setattr(ForwardingStore, crashing_method, crash)
            await harness.run_all_roles()
        assert count_on_disk(secrets, tmp_path / "shuffler")
        await restart_without_broker(tmp_path / "shuffler")
        assert count_on_disk(secrets, tmp_path / "shuffler") == 0


@pytest.mark.slow
async def test_reconciliation_counts_reports_arriving_after_erasure(tmp_path, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.verification.loadtest.reconciliation._EMPTY_QUEUE_SECONDS", 0.01)
    harness = RunHarness(tmp_path, privacy=SINGLE_SHUFFLER)
    late_log = WireLog(harness.run, tmp_path)
    async with harness.run_in_background(harness.run_analyzer):
        await harness.wait_until(lambda _: harness.models)
        async with harness.run_in_background(harness.run_clients):
            await harness.wait_until(lambda _: harness.broker.routes["reports"])
    messages = [harness.broker.routes["reports"].popleft()]
    request_finish(tmp_path / "analyzer")
    await asyncio.gather(harness.run_analyzer(), harness.run_shuffler())
    await harness.inject_messages("reports", *messages, *messages)
    await late_log.drain_queue(harness.broker, "reports")
    reconciliation = reconcile_reports(tmp_path, [tmp_path / "client"], None, late_reports=late_log.get_reports())
    assert (reconciliation.dropped_by_reason, reconciliation.is_consistent, harness.reconcile_reports().lost) == (
        {"run_over": 4},
        True,
        4,
    )


def test_erasure_fails_while_a_reader_keeps_the_old_pages(tmp_path):
    harness = RunHarness(tmp_path)
    secrets = read_secrets(tmp_path / "coshuffler")
    with (
        harness.open_coshuffler_store() as store,
        closing(sqlite3.connect(tmp_path / "coshuffler" / "state.db")) as reader,
    ):
        reader.executescript("BEGIN; SELECT * FROM keys")
        with pytest.raises(DiskError, match="another process is reading"):
            store.erase_secrets()
        reader.rollback()
        store.erase_secrets()
        assert count_on_disk(secrets, tmp_path / "coshuffler") == 0


def test_derive_secret_raises_after_erasure(tmp_path):
    with RunHarness(tmp_path).open_coshuffler_store() as store:
        assert len(store.derive_secret()) == 32
        store.erase_secrets()
        with pytest.raises(UserError, match="secret key is erased"):
            store.derive_secret()


def test_store_of_format_1_is_erased_too(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "compatibility" / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    secrets = read_secrets(tmp_path / "shuffler")
    with open_store(tmp_path / "shuffler") as store:
        store.erase_secrets()
        assert (len(secrets), count_on_disk(secrets, tmp_path / "shuffler")) == (5, 0)
