"""A store that a release wrote still opens intact. Never regenerate the archive: add a migration instead.

It holds a run of four clients, stopped in its third round of five. All four reports are in the ledger's outbox,
and two of them are in the shuffler's store as well. Its keys are for this test only.
"""

import asyncio
import os
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Client, Task, UserError
from shufflefl_mq.deployment.enrolment import enroll_clients, revoke_keys
from shufflefl_mq.deployment.keygen import create_party, generate_keys, open_store
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation, read_public_keys
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.invitation import Invitation
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.payloads import create_report_envelope
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Pacing, Run
from shufflefl_mq.storage.disk import acquire_lock
from shufflefl_mq.training.trainer import Trainer
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.reconciliation import reconcile_reports
from tests.support.harness import create_forwarding_service, make_key_alias

TASK = Task(model=lambda: nn.Linear(3, 2), loss=nn.CrossEntropyLoss())
DATA = TensorDataset(torch.eye(3), torch.tensor([0, 1, 0]))


@pytest.fixture(autouse=True)
def _unpack(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), tmp_path, filter="data")


@pytest.fixture
def _new_run_keys(monkeypatch):
    """As a later release would add them: one at the top of the run, and one in a table."""

    class LaterPacing(Pacing):
        retry_count: int = 3

    class LaterRun(Run):
        pacing: LaterPacing
        colour: str = "blue"

    class LaterInvitation(Invitation):
        run: LaterRun

    monkeypatch.setattr("shufflefl_mq.storage.store.Run", LaterRun)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.party_files.Invitation", LaterInvitation)


@pytest.mark.parametrize("has_new_keys", [False, True])
@pytest.mark.slow
async def test_format_1_run_continues_to_its_end(tmp_path, request, has_new_keys):
    if has_new_keys:
        request.getfixturevalue("_new_run_keys")
    assert Client(TASK, DATA, epsilon=8, state=tmp_path / "client").personal_model(3).weight.any()
    with (
        Ledger(tmp_path / "client") as ledger,
        ShufflerStore(tmp_path / "shuffler") as shuffler_store,
        AnalyzerStore(tmp_path / "analyzer") as analyzer_store,
    ):
        (run,) = {
            load_validated_invitation(store).run.text: store.get_run()
            for store in (ledger, shuffler_store, analyzer_store)
        }.values()
        assert hasattr(run, "colour") == has_new_keys
        assert read_public_keys(tmp_path / "client" / "public.key", Role.CLIENT) == ledger.get_public_keys()
        target_epsilons = [account.target_epsilon for account in ledger.get_accounts(range(4))]
        assert [account.report_count for account in ledger.get_accounts(range(4))] == [3] * 4
        assert (
            len(ledger.outbox.get_unsent_messages(range(4))),
            shuffler_store.pending_client_count,
            analyzer_store.get_header().version,
        ) == (4, 2, 2)

        broker, trainer = InProcessBroker(Topology.from_run(run)), Trainer(TASK, [DATA] * 4, run.training)
        # By the real clock the stored round is past its deadline, and could close before the outbox is resent.
        opened_at = shuffler_store.opened_at
        await gather_or_cancel(
            ClientPool(run, ledger, broker, trainer, target_epsilons).run(),
            create_forwarding_service(run, shuffler_store, broker, clock=lambda: opened_at).run(),
            AnalyzerService(run, analyzer_store, broker, load_initial_weights=None).run(),
        )
    reconciliation = reconcile_reports(tmp_path, [tmp_path / "client"], None)
    assert (reconciliation.sent, reconciliation.applied, reconciliation.duplicates, reconciliation.is_consistent) == (
        20,
        20,
        2,
        True,
    )


async def test_format_1_run_ends_early_when_no_client_can_report(tmp_path):
    revoke_keys(tmp_path / "shuffler", str(tmp_path / "client" / "public.key"))
    with ShufflerStore(tmp_path / "shuffler") as shuffler_store, AnalyzerStore(tmp_path / "analyzer") as analyzer_store:
        run = shuffler_store.get_run()
        broker = InProcessBroker(Topology.from_run(run))
        services = (
            create_forwarding_service(run, shuffler_store, broker),
            AnalyzerService(run, analyzer_store, broker, None),
        )
        await asyncio.wait_for(gather_or_cancel(*(service.run() for service in services)), 60)
        assert analyzer_store.get_header()[:3] == (3, 2, True)


@pytest.mark.usefixtures("_new_run_keys")
def test_format_1_run_enrols_with_unchanged_invitation_fields(tmp_path):
    create_party(Role.CLIENT, tmp_path / "late", generate_keys(Role.CLIENT, 2))
    assert enroll_clients(tmp_path / "shuffler", [tmp_path / "late" / "public.key"])[0] == 2
    old, new = (tomllib.loads((tmp_path / name / "invitation.toml").read_text()) for name in ("client", "late"))
    assert new == old | {"holder": new["holder"]}


def test_migrated_key_aliases_share_one_registry_entry(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shuffler" / "state.db")) as db, db:
        client, version, public_key, key, bitmap = db.execute(
            "SELECT client, version, public, shared_key, seen FROM held JOIN roster USING (client)"
        ).fetchone()
        db.execute("INSERT INTO roster VALUES (99, ?, ?, 0, ?, 3)", (make_key_alias(public_key), key, bitmap))
        db.execute("INSERT INTO held VALUES (99, ?, 99, 0)", (version,))
    with ShufflerStore(tmp_path / "shuffler") as shuffler_store:
        assert not [report for report in shuffler_store.pending_reports if report.client in (client, 99)]
        run, rejections = shuffler_store.get_run(), []
        handler = ShufflerHandler(run, shuffler_store, lambda: 0, lambda _, reason: rejections.append(reason))
        payload = bytes(1 + run.policy.row_bytes)
        names = make_key_alias(public_key), public_key
        handler.ingest_messages([next(create_report_envelope(run).seal(name, key, 3, payload)) for name in names])
        assert (rejections, [report.client for report in shuffler_store.pending_reports].count(client)) == (
            ["conflict"],
            1,
        )
        new_key = Identity().public_key
        with pytest.raises(UserError, match="alias"), shuffler_store.transaction():
            shuffler_store.registry.enroll_keys(
                [
                    (name, shuffler_store.get_identity().derive_shared_key(name))
                    for name in (new_key, make_key_alias(new_key))
                ]
            )


def test_store_is_not_migrated_under_a_worker_of_the_older_release(tmp_path):
    lock = acquire_lock(tmp_path / "shuffler")
    with pytest.raises(UserError, match="an older release is running"):
        ShufflerStore(tmp_path / "shuffler", lock=False)
    os.close(lock)


@pytest.mark.parametrize("role", [Role.SHUFFLER, Role.ANALYZER, Role.CLIENT])
def test_migrated_store_has_the_tables_of_a_new_one(tmp_path, role):
    def list_columns(directory):
        query = (
            "SELECT m.name, c.name, c.type FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c "
            "WHERE m.name NOT LIKE 'sqlite_%'"
        )
        with open_store(directory) as store:
            return sorted(store._db.execute(query), key=str)

    create_party(role, tmp_path / "new", generate_keys(role))
    assert list_columns(tmp_path / role) == list_columns(tmp_path / "new")
