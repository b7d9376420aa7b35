from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shufflefl_mq.protocol import rounds
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.rounds import PendingReport
from shufflefl_mq.protocol.run import Pacing
from tests.support.harness import make_small_run

PACING = Pacing(round_seconds=1, deadline_seconds=3, min_reports=5, max_staleness=2)


@pytest.mark.parametrize(
    ("client_count", "seconds", "due", "stalled"),
    [
        (10, 0, True, False),
        (9, 2.9, False, False),
        (5, 3, True, False),
        (4, 2.9, False, False),
        (4, 3, False, True),
    ],
)
def test_a_round_closes_when_full_or_from_its_deadline_on_with_enough(client_count, seconds, due, stalled):
    assert rounds.is_round_due(client_count, 10, seconds, PACING) == due
    assert rounds.is_round_stalled(client_count, seconds, PACING) == stalled


def test_a_report_is_stale_only_past_the_window():
    run = make_small_run().model_copy(
        update={"pacing": PACING.model_copy(update={"min_reports": 1}), "statistics_rounds": 2}
    )
    assert [rounds.get_oldest_version(run, version, RoundKind.TRAINING) for version in (2, 3, 5)] == [2, 2, 3]
    assert {rounds.get_oldest_version(run, 5, kind) for kind in RoundKind if kind != "training"} == {5}


def test_a_round_takes_the_oldest_reports_and_one_from_each_client():
    pending = [
        PendingReport(4, 1, 7, 0),
        PendingReport(3, 2, 7, 0),
        PendingReport(4, 3, 8, 0),
        PendingReport(4, 4, 9, 0),
    ]
    assert rounds.select_round_reports(pending, 2) == [pending[1], pending[2]]
    assert rounds.select_round_reports(pending, 9) == pending[1:]


def test_the_default_budget_is_1_5_times_the_expected_rounds_and_at_most_every_round():
    assert (rounds.compute_default_max_reports(40, 100, 1000), rounds.compute_default_max_reports(40, 90, 100)) == (
        6,
        40,
    )


@settings(derandomize=True)
@given(
    st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=8),
    st.lists(st.floats(0, 3), max_size=10),
)
def test_for_any_partition_of_time_each_client_has_one_participation_a_cycle(phases, offsets):
    times = [5 + offset for offset in sorted([0, 1, 2, 3, *offsets])]
    participations = Counter(
        i for start, end in pairwise(times) for i in rounds.list_due_indices(sorted(phases), start, end)
    )
    assert participations == dict.fromkeys(range(len(phases)), 3)


def test_a_long_gap_gives_one_participation_and_the_phase_stays():
    assert sorted(rounds.list_due_indices([0.25, 0.75], 0, 50)) == [0, 1]
    assert [rounds.get_next_due_time([0.25, 0.75], now) for now in (50.1, 50.25, 50.9)] == [50.25, 50.75, 51.25]
