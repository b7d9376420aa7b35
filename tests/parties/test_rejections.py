"""Invalid messages are rejected and counted while the run continues."""

import asyncio
import logging

import numpy as np
import pytest

from shufflefl_mq.deployment.enrolment import enroll_keys, revoke_keys
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.parties.shuffler.store import MAX_INCOMPLETE_PER_KEY
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, sign_model
from shufflefl_mq.protocol.messages.payloads import create_batch_envelope
from shufflefl_mq.protocol.messages.sealing import Envelope
from tests.support.commands import ROOT
from tests.support.harness import RunHarness


@pytest.mark.slow
async def test_each_kind_of_invalid_message_is_counted_and_run_finishes(tmp_path, make_transport, caplog):
    harness = RunHarness(tmp_path, make_transport, privacy={"mechanism": "laplace"})
    run, row = harness.run, bytes(harness.run.policy.row_bytes)
    revoked, unknown_key = Identity(), Identity()
    with harness.open_shuffler_store() as shuffler_store:
        enroll_keys(shuffler_store, [[revoked.public_key]])
        shuffler = shuffler_store.get_identity()
    revoke_keys(tmp_path / "shuffler", revoked.public_key.hex())
    (valid,) = harness.make_report(0)
    await harness.inject_messages(
        "reports",
        *harness.make_report(unknown_key),
        *harness.make_report(revoked),
        *harness.make_report(0, envelope=Envelope("report", bytes(32), 100, run.wire_version)),
        *harness.make_report(0, payload=b"\0" + row[1:]),
        *harness.make_report(0, payload=b"\3" + row),
        *harness.make_report(0, payload=b"\0\xff" + row[1:]),
        *harness.make_report(0, version=run.rounds),
        valid[:-1],
        valid + bytes(100_000),
        valid[:-1] + bytes([valid[-1] ^ 1]),
    )
    batches, analyzer = create_batch_envelope(run), bytes.fromhex(run.analyzer)
    await harness.inject_messages(
        "batches",
        *batches.seal(unknown_key.public_key, unknown_key.derive_shared_key(analyzer), 1, b"x"),
        *batches.seal(shuffler.public_key, unknown_key.derive_shared_key(analyzer), 1, b"x"),
        *batches.seal(shuffler.public_key, shuffler.derive_shared_key(analyzer), 1, b"not a batch"),
    )
    forged_model = next(sign_model(GlobalModel(ModelHeader(3, 3, True), np.ones(64, np.float32)), run, unknown_key))
    async with harness.run_in_background(harness.run_analyzer, harness.run_shuffler) as workers:
        await harness.wait_until(lambda _: harness.models)
        await harness.inject_messages("models", forged_model)
        async with harness.run_in_background(harness.run_clients) as clients:
            await harness.wait_until(lambda _: harness.published["reports"])
            await harness.inject_messages("reports", harness.published["reports"][0])
            await asyncio.gather(clients, workers)

    rejection_counts = harness.get_status().refused
    assert harness.get_status().duplicates == {"report": 1}
    assert rejection_counts.pop("model.forged") >= 1
    assert rejection_counts == {
        "report.unknown_key": 1,
        "report.revoked_key": 1,
        "report.wrong_policy": 1,
        "report.wrong_length": 1,
        "report.out_of_range": 3,
        "report.malformed": 1,
        "report.oversized": 1,
        "report.forged": 1,
        "batch.unknown_key": 1,
        "batch.forged": 1,
        "batch.malformed": 1,
    }
    page = (ROOT / "docs" / "wire-format.md").read_text()
    assert all(f"`{name.partition('.')[2]}`" in page for name in rejection_counts)
    with harness.open_ledger() as ledger:
        assert ledger.get_counters("refused") == {"model.forged": 1}
    assert harness.get_report_counts() == [4, 4, 4]
    assert harness.reconcile_reports().is_consistent
    assert any("unknown_key" in record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


async def test_shuffler_enforces_report_limit_regardless_of_ledger(tmp_path):
    harness = RunHarness(tmp_path, rounds=9, privacy={"reports": 2})
    await harness.inject_messages(
        "reports", *(message for version in range(5) for message in harness.make_report(0, version))
    )
    async with harness.run_in_background(harness.run_shuffler):
        status = await harness.wait_until(lambda status: status.refused)
    assert status.refused == {"report.over_budget": 3}


async def test_incomplete_reports_per_key_are_bounded(tmp_path):
    harness = RunHarness(tmp_path, rounds=9, dimensions=1_100_000, privacy={"mechanism": "laplace"})
    await harness.inject_messages("reports", *(harness.make_report(0, version)[0] for version in range(7)))
    async with harness.run_in_background(harness.run_shuffler):
        status = await harness.wait_until(lambda status: status.dropped)
    assert status.dropped == {"unfinished": 7 - MAX_INCOMPLETE_PER_KEY}
    with harness.open_shuffler_store() as shuffler_store:
        assert shuffler_store._query_scalar("SELECT count(*) FROM chunks") == MAX_INCOMPLETE_PER_KEY


async def test_rejections_are_all_counted_but_logged_sparsely(tmp_path, caplog):
    harness = RunHarness(tmp_path)
    await harness.inject_messages("reports", *[b"junk"] * 1000)
    async with harness.run_in_background(harness.run_shuffler):
        await harness.wait_until(lambda status: status.refused == {"report.malformed": 1000})
    assert len([record for record in caplog.records if "malformed" in record.getMessage()]) == 10


@pytest.mark.parametrize("is_first_report_complete", [False, True])
def test_second_first_chunk_of_a_chunked_report_is_an_equivocation(tmp_path, is_first_report_complete):
    harness, reasons = RunHarness(tmp_path, dimensions=1_100_000, privacy={"mechanism": "laplace"}), []
    first, second = harness.make_report(0), harness.make_report(0)
    with harness.open_shuffler_store() as store:
        handler = ShufflerHandler(harness.run, store, lambda: 0, lambda _, reason: reasons.append(reason))
        handler.ingest_messages([first[0], *(first if is_first_report_complete else ())])
        assert store.fingerprints.count_equivocating_keys() == 0
        handler.ingest_messages(second[:1])
        assert store.fingerprints.count_equivocating_keys() == 1
    assert reasons == (["conflict"] if is_first_report_complete else [])
