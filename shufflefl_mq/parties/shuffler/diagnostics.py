"""Diagnoses from the shuffler's state, for its log and for `status`."""

from shufflefl_mq.parties.shuffler.store import ShufflerSnapshot
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.rounds import describe_stall, is_round_stalled
from shufflefl_mq.protocol.run import Run

EQUIVOCATION_MESSAGE = (
    "a key has sent two different reports for one model version, so its directory was copied or restored, "
    "and its budget may be spent twice"
)


def describe_early_end(run: Run) -> str:
    """Explain why `run` ended before its last round."""
    seconds = run.pacing.offline_seconds
    exception = f", apart from any that were offline for {seconds:,.10g} s (offline_seconds)" if seconds else ""
    return (
        f"the budgets are spent: fewer than {run.pacing.min_reports} clients (min_reports) "
        f"have one of their {run.reports_before_evaluation} reports left{exception}"
    )


def diagnose_stall(run: Run, snapshot: ShufflerSnapshot, now: float) -> str | None:
    """Explain why no round completes, or return None if no deadline has passed."""
    if snapshot.is_finished or not run.pacing.deadline_seconds:
        return None
    if snapshot.opened_at is None:
        return "stalled: the analyzer has published no model yet"
    if snapshot.in_flight and now - snapshot.closed_at > run.pacing.deadline_seconds:
        other_cause = ", or has no share of it from the co-shuffler" if run.coshuffler else ""
        return f"stalled: the analyzer has not applied batch {snapshot.last_closed_round}{other_cause}"
    if snapshot.in_flight or snapshot.kind is RoundKind.EVALUATION:  # That round has a timeout.
        return None
    if not is_round_stalled(snapshot.pending_client_count, now - snapshot.opened_at, run.pacing):
        return None
    stall = describe_stall(snapshot.pending_client_count, snapshot.eligible_client_count, run.pacing)
    if snapshot.exhausted_key_count and snapshot.eligible_client_count and (seconds := run.pacing.offline_seconds):
        return f"{stall}. The run can end once they have been offline for {seconds:,.10g} s, or by `shufflefl finish`"
    return stall
