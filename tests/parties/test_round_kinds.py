"""Statistics and evaluation rounds around training, through every role."""

import asyncio

import numpy as np
import pytest

from shufflefl_mq.aggregation.extra_rounds import gather_mean, spread_vectors
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.framing import MAX_METADATA_BYTES, MessageRejectedError
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, RoundKind, sign_model, verify_model_chunk
from tests.parties.test_crashes import run_with_faults
from tests.support.harness import RunHarness, make_small_run


@pytest.fixture
def make_harness(tmp_path, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.parties.shuffler.handler._BUDGET_POLL_SECONDS", 0.05)
    monkeypatch.setattr("shufflefl_mq.parties.analyzer.service._FINISH_POLL_SECONDS", 0.05)

    def create_harness(statistics_rounds=0, **settings):
        monkeypatch.setattr("shufflefl_mq.config.run_file.count_statistics_rounds", lambda *_, **__: statistics_rounds)
        harness = RunHarness(tmp_path, evaluation=True, **settings)
        harness.encoders |= dict.fromkeys(RoundKind, lambda _, clients: np.zeros((len(clients), 8), np.float32))
        return harness

    return create_harness


def list_extra_rounds(harness):
    with harness.open_analyzer_store() as store:
        return [(entry.kind, entry.report_count) for entry in store.get_extra_rounds()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "point"),
    [
        ("client", "after commit"),
        ("shuffler", "after commit"),
        ("coshuffler", "before publish"),
        ("analyzer", "before commit"),
        ("analyzer", "before publish"),
    ],
)
async def test_crashes_in_every_phase_lose_no_report(make_harness, monkeypatch, role, point):
    harness = make_harness(statistics_rounds=2, rounds=2)
    assert await run_with_faults(harness, monkeypatch, role, point) >= 2
    reconciliation, status = harness.reconcile_reports(), get_status(harness.root, query_broker=False)
    assert (reconciliation.sent, reconciliation.applied, reconciliation.is_consistent) == (20, 20, True)
    assert list_extra_rounds(harness) == [("statistics", 4), ("statistics", 4), ("evaluation", 4)]
    assert (status.round, status.rounds, status.ended_early, harness.run.policy.reports) == (2, 2, None, 5)
    weights = {model.header.kind: model.weights for model in harness.models}
    assert np.array_equal(weights["evaluation"], harness.models[-1].weights)


@pytest.mark.slow
async def test_training_report_never_joins_the_evaluation(make_harness):
    harness = make_harness(rounds=1, clients=2, cohort=1)
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages("reports", *harness.make_report(0, version=0))
        await harness.wait_until(lambda status: status.round == 1)
        await harness.inject_messages("reports", *harness.make_report(1, version=0))
        status = await harness.wait_until(lambda status: status.dropped)
    assert (status.dropped, list_extra_rounds(harness)) == ({"stale": 1}, [])


@pytest.mark.slow
async def test_exhausted_budgets_keep_one_report_for_the_evaluation(make_harness):
    harness = make_harness(rounds=9, privacy={"reports": 3}, pacing={"deadline_seconds": 0.2, "min_reports": 4})
    await harness.run_all_roles()
    assert (harness.get_report_counts(), list_extra_rounds(harness)) == ([4, 4], [("training", 0), ("evaluation", 4)])
    for role in harness.run.workers:
        assert "budgets" in get_status(harness.root / role, query_broker=False).ended_early


@pytest.mark.slow
@pytest.mark.parametrize("round_seconds", [0, 0.1])
async def test_finish_evaluates_the_model(make_harness, round_seconds):
    harness = make_harness(rounds=500, cohort=4, pacing={"round_seconds": round_seconds, "min_reports": 4})
    async with harness.run_in_background(harness.run_all_roles) as running:
        await harness.wait_until(lambda status: status.round >= 1)
        request_finish(harness.root / "analyzer")
        await running
    assert list_extra_rounds(harness)[-1] == ("evaluation", 4)
    assert next(model.header.kind for model in harness.models if model.header.kind != "training") == "closing"
    assert harness.reconcile_reports().is_consistent
    assert "finish" in harness.get_status().ended_early


@pytest.mark.slow
@pytest.mark.parametrize(("has_shufflers", "reason"), [(True, "no client reported"), (False, "ended before")])
async def test_finish_ends_a_run_without_clients(make_harness, monkeypatch, has_shufflers, reason):
    monkeypatch.setattr("shufflefl_mq.protocol.rounds._MIN_EVALUATION_TIMEOUT_SECONDS", 2.0 if has_shufflers else 0.1)
    harness = make_harness(rounds=9, clients=1, pacing={"deadline_seconds": 0.1})
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages("reports", *harness.make_report(0))
        await harness.wait_until(lambda status: status.round == 1)
    request_finish(harness.root / "analyzer")
    await asyncio.gather(harness.run_analyzer(), *([harness.run_shufflers()] if has_shufflers else []))
    status = get_status(harness.root / "analyzer", query_broker=False)
    assert (status.finished, status.round, status.evaluation) == (True, 1, {})
    assert reason in status.evaluation_skipped


@pytest.mark.parametrize(("reports", "expected"), [(None, (6, True)), (5, (5, False)), (1, (1, False)), (3, (3, True))])
def test_explicit_reports_stay_the_maximum(reports, expected):
    run = make_small_run(rounds=5, evaluation=True, privacy={"reports": reports})
    assert (run.policy.reports, run.evaluation) == expected


@pytest.mark.parametrize(
    ("version", "kind", "metadata_bytes"),
    [(0, "training", 0), (1, "statistics", 0), (1, "evaluation", 0), (0, "statistics", MAX_METADATA_BYTES + 1)],
)
def test_model_that_contradicts_the_run_is_rejected(version, kind, metadata_bytes):
    analyzer = Identity()
    run = make_small_run(analyzer=analyzer, evaluation=True).model_copy(update={"statistics_rounds": 1})

    def verify_model(version, kind, metadata):
        header = ModelHeader(version, version, False, RoundKind(kind))
        [message] = sign_model(GlobalModel(header, np.zeros(64, np.float32), metadata=metadata), run, analyzer)
        return verify_model_chunk(message, run)

    assert verify_model(0, "statistics", b"edges").metadata == b"edges"
    with pytest.raises(MessageRejectedError, match="malformed"):
        verify_model(version, kind, bytes(metadata_bytes))


@pytest.mark.parametrize("length", [90, 30_000])
def test_spreading_keeps_the_norm_and_the_values(length):
    [spread] = spread_vectors(np.array([[0.6, -0.8]], np.float32), length)
    assert (np.linalg.norm(spread), *gather_mean(spread)[:3]) == pytest.approx((1, 0.6, -0.8, 0))
