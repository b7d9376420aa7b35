import asyncio

import pytest

from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.payloads import BundleCodec
from tests.support.harness import RunHarness, make_small_run


async def test_client_pool_sends_one_bundle_in_key_order(tmp_path):
    harness = RunHarness(tmp_path, clients=4, cohort=4, rounds=1)
    await harness.run_all_roles()
    with harness.open_ledger() as ledger:
        public_keys = ledger.get_public_keys()
    (bundle,) = harness.published["bundles"]
    assert [bundle.index(key) // (len(bundle) // 4) for key in public_keys] == [0, 1, 2, 3]
    assert harness.get_report_counts() == [4]


@pytest.mark.slow
async def test_invalid_report_in_bundle_does_not_affect_the_others(tmp_path):
    harness = RunHarness(tmp_path, clients=4, cohort=3, rounds=1)
    (first,), (second,), (third,) = map(harness.make_report, range(3))
    bundle = b"".join([*harness.make_report(Identity()), first, first, bytes(len(first)), second, third])
    await harness.inject_messages("reports", bundle)
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer) as roles:
        await roles
    assert harness.get_report_counts() == [3]
    assert harness.get_status().refused == {"report.unknown_key": 1, "report.malformed": 1}
    assert harness.get_status().duplicates == {"report": 1}
    assert list(harness.broker.dead_letters) == [bundle]


def test_bundles_fit_the_message_limit_and_keep_every_report():
    for dimensions in (64, 100_000, 1_000_000):
        bundles = BundleCodec(make_small_run(dimensions))
        reports = [bytes([index]) * bundles.report_bytes for index in range(200)]
        joined = bundles.join_reports(reports)
        assert max(map(len, joined)) <= bundles.max_message_bytes
        assert [report for bundle in joined for report in bundles.split_message(bundle)] == reports
        assert len(bundles.split_message(joined[0] + reports[0])) == 1


async def test_last_connection_does_not_wait_for_a_full_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.parties.client.service._BATCHING_SECONDS", 1e6)
    harness = RunHarness(tmp_path, clients=3, cohort=3, rounds=2, pacing={"min_reports": 3})
    harness.learner.batch_size = 2
    await asyncio.wait_for(harness.run_all_roles(connections=3), 60)
    assert harness.get_report_counts() == [3, 3]
