"""The rules of a round, as pure functions."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.run import Pacing, Run

_MIN_EVALUATION_TIMEOUT_SECONDS = 15.0


class PendingReport(NamedTuple):
    """A report that waits for a round. Tuples sort oldest first."""

    version: int
    arrival_index: int
    client: int
    level: int


def get_oldest_version(run: Run, version: int, kind: RoundKind) -> int:
    """Return the oldest version whose reports may join the round that model `version`, of this `kind`, opens."""
    if kind is not RoundKind.TRAINING:
        return version
    return max(run.statistics_rounds, version - run.pacing.max_staleness)


def get_evaluation_timeout(pacing: Pacing) -> float:
    """Return the seconds after which the evaluation round closes with any number of reports."""
    return max(pacing.deadline_seconds, _MIN_EVALUATION_TIMEOUT_SECONDS)


def is_round_due(client_count: int, cohort_size: int, open_seconds: float, pacing: Pacing) -> bool:
    """Test whether a round has a full cohort, or has `min_reports` and is past its deadline."""
    return client_count >= cohort_size or (
        open_seconds >= pacing.deadline_seconds and client_count >= pacing.min_reports
    )


def is_round_stalled(client_count: int, open_seconds: float, pacing: Pacing) -> bool:
    """Test whether a round is past its deadline with fewer than `min_reports`."""
    return open_seconds >= pacing.deadline_seconds and client_count < pacing.min_reports


def describe_stall(client_count: int, eligible_count: int, pacing: Pacing) -> str:
    """Return the health state of a stalled round."""
    return f"stalled: {client_count} of {pacing.min_reports} reports; {eligible_count} clients have budget left"


def select_round_reports(pending_reports: Iterable[PendingReport], cohort_size: int) -> list[PendingReport]:
    """Select the oldest reports, at most one per client: the accountant assumes one row per client in a batch."""
    selected: dict[int, PendingReport] = {}
    for report in sorted(pending_reports):
        if len(selected) == cohort_size:
            break
        selected.setdefault(report.client, report)
    return list(selected.values())


def compute_default_max_reports(round_count: int, cohort_size: int, population: int) -> int:
    """Return 1.5 times a client's expected number of rounds, which allows for dropouts, up to `round_count`."""
    return min(round_count, math.ceil(1.5 * round_count * cohort_size / population))


def select_round_robin_cohort(clients: Sequence[int], cohort_size: int, version: int) -> list[int]:
    """Select the clients that report on `version` in a simulation without a clock."""
    size = min(cohort_size, len(clients))
    return [clients[slot % len(clients)] for slot in range(version * size, (version + 1) * size)]


def check_report_capacity(client_count: int, policy: Policy, round_count: int, reserved_count: int = 0) -> None:
    """Raise `UserError` if round-robin cohorts would need more reports from a client than are not reserved."""
    report_count = client_count * (policy.reports - reserved_count)
    if (max_rounds := report_count // min(policy.cohort, client_count)) < round_count:
        raise UserError(
            f"{client_count} clients with {policy.reports - reserved_count} training reports each can fill "
            f"{max_rounds} rounds, not {round_count}; raise privacy.reports, or lower rounds or cohort"
        )


def compute_phase(public_key: bytes) -> float:
    """Return a client's offset in the participation cycle, in [0, 1): pseudorandom, and stable across restarts."""
    return int.from_bytes(public_key[:6]) / 2**48


def list_due_indices(phases: Sequence[float], start: float, end: float) -> list[int]:
    """List the indices of the sorted `phases` that are due in (start, end], in cycles, each at most once."""
    first, last = _count_participations(phases, start), _count_participations(phases, end)
    return [index % len(phases) for index in range(max(first, last - len(phases)), last)]


def get_next_due_time(phases: Sequence[float], now: float) -> float:
    """Return the first time after `now`, in cycles, at which one of the sorted `phases` is due."""
    cycle, index = divmod(_count_participations(phases, now), len(phases))
    return cycle + phases[index]


def _count_participations(phases: Sequence[float], end: float) -> int:
    cycle, phase = divmod(end, 1)
    return int(cycle) * len(phases) + bisect_right(phases, phase)
