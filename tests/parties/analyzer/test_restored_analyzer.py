"""An analyzer whose directory is replaced by an older copy."""

import asyncio
import shutil

import numpy as np
import pytest

from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.errors import UserError
from shufflefl_mq.inference.export import load_global_weights
from shufflefl_mq.monitoring.html_report.page import write_report
from shufflefl_mq.transport.interface import BrokerError
from tests.support.harness import RunHarness

pytestmark = pytest.mark.slow


async def run_and_restore(harness, copy_directory, *, copied_round):
    """Run two rounds past the copy, stop every role, and put the copy back."""
    if copied_round:
        async with harness.run_in_background(harness.run_all_roles):
            await harness.wait_until(lambda status: status.round >= copied_round)
    shutil.copytree(harness.root / "analyzer", copy_directory)
    last_round = harness.get_status().round + 3
    async with harness.run_in_background(harness.run_clients, harness.run_shufflers, harness.run_analyzer):
        await harness.wait_until(lambda status: status.round >= last_round)
    shutil.rmtree(harness.root / "analyzer")
    shutil.copytree(copy_directory, harness.root / "analyzer")


async def assert_finish_ends_every_role(harness):
    request_finish(harness.root / "analyzer")
    await asyncio.wait_for(harness.run_all_roles(), 60)
    with harness.open_ledger() as ledger, harness.open_shuffler_store() as store:
        assert ledger.is_finished
        assert store.is_finished
    assert harness.wire_log.conflict_count == 0


@pytest.mark.parametrize("copied_round", [0, 1])
async def test_old_copy_publishes_nothing_and_finishes_with_the_newest_model(tmp_path, make_transport, copied_round):
    harness = RunHarness(tmp_path / "run", make_transport, rounds=500, optimiser={"learning_rate": 0.5})
    await run_and_restore(harness, tmp_path / "copy", copied_round=copied_round)
    newest_version, message_count = harness.models[-1].header.version, len(harness.published["models"])
    with harness.open_analyzer_store() as store:
        old_weights = load_global_weights(store) if copied_round else np.zeros(64)
    with pytest.raises(UserError, match=r"old copy.*shufflefl finish"):
        await harness.run_analyzer()
    assert len(harness.published["models"]) == message_count

    await assert_finish_ends_every_role(harness)
    await harness.run_analyzer()
    assert len(set(harness.published["models"][message_count:])) == 1
    assert harness.models[-1].header.version > newest_version
    with harness.open_analyzer_store() as store:
        assert not np.allclose(load_global_weights(store), old_weights)
    write_report(harness.root, tmp_path / "page.html")


@pytest.mark.parametrize("starts_before_finish", [False, True])
async def test_finish_works_without_read_access_to_models(tmp_path, monkeypatch, starts_before_finish):
    async def deny_access(*_):
        raise BrokerError("ACCESS_REFUSED")

    monkeypatch.setattr("shufflefl_mq.parties.runtime.subscriber.ModelSubscriber.find_latest_header", deny_access)
    harness = RunHarness(tmp_path / "run", rounds=500)
    await run_and_restore(harness, tmp_path / "copy", copied_round=1)
    if starts_before_finish:
        with pytest.raises(UserError, match="old copy"):
            await asyncio.wait_for(harness.run_all_roles(), 60)
        message_count = len(harness.published["models"])
        with pytest.raises(UserError, match="old copy"):
            await harness.run_analyzer()
        assert len(harness.published["models"]) == message_count
    await assert_finish_ends_every_role(harness)
