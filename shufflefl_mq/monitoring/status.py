"""A run's status, read from the available state directories. It identifies no client."""

import asyncio
import sqlite3
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shufflefl_mq.aggregation.column_statistics import ColumnStatistics
from shufflefl_mq.aggregation.evaluation import decode_evaluation
from shufflefl_mq.deployment.keygen import STORE_TYPES
from shufflefl_mq.deployment.supervisor.lifecycle import describe_programs
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.health import HEALTHY_STATES, get_alerts, get_health_state, get_heartbeat_age
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics, average_recent_rounds
from shufflefl_mq.parties.analyzer.store import AnalyzerSnapshot
from shufflefl_mq.parties.client.budget_usage import BudgetUsage, get_budget_usage
from shufflefl_mq.parties.client.ledger.store import Ledger, LedgerSnapshot
from shufflefl_mq.parties.client.scheduling import get_next_participation_time
from shufflefl_mq.parties.forwarding.store import ForwardingSnapshot
from shufflefl_mq.parties.runtime import party_files
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.parties.shuffler.diagnostics import describe_early_end, diagnose_stall
from shufflefl_mq.parties.shuffler.store import ShufflerSnapshot
from shufflefl_mq.privacy.composition import ComposedBudget
from shufflefl_mq.privacy.policy import describe_threat_model
from shufflefl_mq.protocol.roles import Queue, Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.disk import is_transient
from shufflefl_mq.storage.store import Snapshot, read_role
from shufflefl_mq.transport.interface import BrokerError
lazy from shufflefl_mq.parties.analyzer.adaptive.advice import diagnose_evaluation
lazy from shufflefl_mq.parties.runtime.renewable_transport import RenewableTransport

_BROKER_TIMEOUT_SECONDS = 3


@dataclass
class Status:
    """The keys of `shufflefl status --json`."""

    run: str | None = None
    invited_to: str | None = None
    """A run that these clients are invited to and have not joined. Earlier runs then appear only in `totals`."""
    round: int = 0
    rounds: int | None = None
    finished: bool = False
    ended_early: str | None = None
    """Why the run finished before its last round."""
    attention: list[str] = field(default_factory=list)
    """Alerts that need an operator's action. `--check` exits 1 unless it is empty."""
    next_turn: float | None = None
    """The Unix time of these clients' next participation. It is in the past when `client --once` has one due."""
    cohort: int | None = None
    delta: float | None = None
    colluding: int | str | None = None
    holds_against: str | None = None
    turnout: int | None = None
    """Real reports in the last round."""
    waiting: int | None = None
    """Clients with a report in the open round."""
    applied: int = 0
    global_accuracy: float | None = None
    holdout: dict[str, float | None] = field(default_factory=dict)
    """The newest model's metrics by name. `global_accuracy` is the first."""
    statistics: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each column of a table: `missing`, and `frequencies` or `quantiles` and a winsorised `mean`."""
    evaluation: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """By metric: the last model's `value` on the clients' rows, `low` and `high` at 95%, and a `constant`'s score."""
    calibration: list[dict[str, float]] = field(default_factory=list)
    """A classifier's bins: the `predicted` and `observed` rates, `low` and `high` for the latter, and `fraction`."""
    evaluation_skipped: str | None = None
    """Why a finished run has no `evaluation`."""
    gauges: RoundStatistics | None = None
    """Averaged over the last quarter of the rounds so far."""
    advice: str | None = None
    stalled: str | None = None
    dropped: dict[str, int] = field(default_factory=dict)
    voided: dict[str, int] = field(default_factory=dict)
    """Reports that the co-shuffler replaced with dummies, by reason. The analyzer knows only their number."""
    refused: dict[str, int] = field(default_factory=dict)
    duplicates: dict[str, int] = field(default_factory=dict)
    """Copies of valid messages, by kind. A party resends whenever it is unsure, so a healthy run has them."""
    failed_turns: dict[str, int] = field(default_factory=dict)
    """Failed participations of the clients in these directories, by cause. No other party learns of them."""
    queues: dict[str, int | None] = field(default_factory=dict)
    """A depth is None where the broker cannot be reached, or does not report it."""
    broker_fault: str | None = None
    workers: dict[str, str] = field(default_factory=dict)
    heartbeat_ages: dict[str, float] = field(default_factory=dict)
    """Seconds since each running party last wrote a heartbeat."""
    copied_keys: int = 0
    """Keys that have sent two different reports for one model version, and are not revoked."""
    processes: dict[str, str] = field(default_factory=dict)
    """The supervisord state of each program that `up` started here."""
    budgets: list[BudgetUsage] = field(default_factory=list)
    totals: list[ComposedBudget] = field(default_factory=list)
    """The budget reserved over all the runs that these clients have joined."""

    @property
    def is_idle(self) -> bool:
        """Whether every party has finished or stopped."""
        return set(self.workers.values()) <= {"finished", "stopped"}


def get_status(directory: Path, *, query_broker: bool = True, check_integrity: bool = False) -> Status:
    """Read the parties in `directory`. `check_integrity` also validates every page of each party's database."""
    status = Status(processes=describe_programs(directory))
    parties: dict[str, tuple[Role, Snapshot]] = {}
    for path in party_files.find_state_directories(directory):
        name, age = path.resolve().name, get_heartbeat_age(path)
        try:
            store = STORE_TYPES[read_role(path, check_integrity=check_integrity)](path, lock=False)
        except (OSError, sqlite3.Error) as error:
            if not is_transient(error):
                raise
            # SQLite writes an index file even to read a database that no other process has open.
            status.workers[name] = "stopped"
            status.attention.append(f"{name}: waiting for the disk: cannot open its state: {error}")
            continue
        with store:
            snapshot, queue = store.get_snapshot(), store.ROLE.input_queue
            if isinstance(store, Ledger):
                status.totals += store.compose_budgets()
                # A running client stays in its run until it is started again.
                if age is None and (invited_run := _find_invited_run(store)):
                    status.invited_to = invited_run.name
                    snapshot = Snapshot(run=None, is_finished=False, health_state="stopped", rejection_counts={})
                else:
                    times = (status.next_turn, _find_next_participation_time(store, is_running=age is not None))
                    status.next_turn = min(filter(None, times), default=None)
        parties[name], status.workers[name] = (store.ROLE, snapshot), get_health_state(path, snapshot)
        if age is not None:
            status.heartbeat_ages[name] = round(age, 1)
        if snapshot.run is not None:
            _add_party(path, snapshot.run, snapshot, status)
        if query_broker and queue and (path / party_files.INVITATION_FILE).exists():
            try:
                status.queues[queue] = run_blocking(partial(_fetch_queue_depth, path, queue))
            except BrokerError as error:
                status.queues[queue], status.broker_fault = None, str(error)
    _add_alerts(status, parties)
    return status


def _add_party(directory: Path, run: Run, snapshot: Snapshot, status: Status) -> None:
    if status.run not in (None, run.name):
        raise UserError(f"{directory.parent} holds parties of several runs; name one party with --dir")
    status.run, status.rounds, status.cohort = run.name, run.rounds, run.policy.cohort
    status.delta, status.colluding = run.policy.delta, run.policy.colluding
    status.holds_against = describe_threat_model(run.policy.trusted_shuffler, run.policy.colluding)
    status.finished |= snapshot.is_finished
    if reason := _get_early_end_reason(run, snapshot):
        status.ended_early = reason
    for name, count in snapshot.rejection_counts.items():
        kind, _, cause = name.partition(".")
        counts, key = (status.duplicates, kind) if cause == "duplicate" else (status.refused, name)
        counts[key] = counts.get(key, 0) + count
    if isinstance(snapshot, AnalyzerSnapshot):
        history = snapshot.history[1:]
        if snapshot.invalid_count and not status.voided:
            status.voided = {"by_coshuffler": snapshot.invalid_count}
        status.round = max(status.round, len(history))
        extra_count = sum(entry.report_count for entry in snapshot.extra_rounds)
        status.applied = max(status.applied, sum(sum(entry.level_counts) for entry in history) + extra_count)
        status.turnout = sum(history[-1].level_counts) if history else None
        statistics = [entry.statistics for entry in history if entry.statistics]
        evaluation = decode_evaluation(run, snapshot.extra_rounds, is_finished=snapshot.is_finished)
        status.evaluation, status.calibration, status.evaluation_skipped = vars(evaluation).values()
        status.gauges = average_recent_rounds(statistics)
        status.advice = diagnose_evaluation(run, evaluation, statistics)
        status.holdout = snapshot.holdout
        if run.table and run.statistics_rounds:
            status.statistics = ColumnStatistics(run, snapshot.extra_rounds).describe_columns()
        status.global_accuracy = next((entry.score for entry in reversed(history) if entry.score is not None), None)
    elif isinstance(snapshot, ShufflerSnapshot):
        status.round = max(status.round, snapshot.round_number)
        # The shuffler does not learn which reports were invalidated, so the other workers' counts take precedence.
        status.applied = status.applied if status.voided else max(status.applied, snapshot.applied_count)
        status.turnout = status.turnout or snapshot.report_count
        status.waiting, status.dropped = snapshot.pending_client_count, snapshot.dropped_counts
        status.copied_keys = snapshot.equivocating_key_count
        status.stalled = diagnose_stall(run, snapshot, time.time())
        if status.stalled and (health_state := get_health_state(directory, snapshot)) != "running":
            status.stalled = f"stalled: the shuffler is {health_state}"
    elif isinstance(snapshot, ForwardingSnapshot):
        status.round = max(status.round, snapshot.round_number)
        status.applied = max(status.applied, snapshot.applied_count)
        status.turnout, status.voided = status.turnout or snapshot.report_count, snapshot.invalid_counts
    elif isinstance(snapshot, LedgerSnapshot):
        status.round = status.round or min(max(0, snapshot.latest_version - run.statistics_rounds), run.rounds)
        status.budgets += get_budget_usage(snapshot)
        status.failed_turns = dict(Counter(status.failed_turns) + Counter(snapshot.failure_counts))


def _find_invited_run(ledger: Ledger) -> Run | None:
    """Return the new run that the client's next start would join. That start reports an invalid invitation."""
    with suppress(UserError):
        invited_run, joined_run = party_files.load_validated_invitation(ledger).run, ledger.find_run()
        if (joined_run is None or joined_run.digest != invited_run.digest) and invited_run not in ledger.past_runs:
            return invited_run
    return None


def _find_next_participation_time(ledger: Ledger, *, is_running: bool) -> float | None:
    if (run := ledger.find_run()) is None or ledger.is_finished or not run.report_interval_seconds:
        return None
    if (since := time.time() if is_running else ledger.last_run_at) is None:
        return time.time()
    return min(get_next_participation_time(run, key, since) for key in ledger.get_public_keys())


def _add_alerts(status: Status, parties: Mapping[str, tuple[Role, Snapshot]]) -> None:
    failures = {name: state for name, state in status.processes.items() if state not in HEALTHY_STATES}
    hung = {name: state for name, state in (status.workers | failures).items() if state.startswith("hung")}
    # The shuffler observes only missing reports, so its diagnosis would wrongly name the clients.
    if status.stalled and hung:
        status.stalled = "stalled: the {} is {}".format(*min(hung.items()))
    elif status.stalled and status.broker_fault:
        status.stalled = f"stalled: the broker is out of reach: {status.broker_fault}"
    for name, (role, snapshot) in parties.items():
        alerts = get_alerts(role, snapshot, failures.pop(name, status.workers[name]), is_run_finished=status.finished)
        status.attention += [f"{name}: {alert}" for alert in alerts]
    if not status.finished:
        if status.broker_fault:
            failures.setdefault("broker", status.broker_fault)
        status.attention[:0] = [f"{name}: {state}" for name, state in failures.items()]
        status.attention += [status.stalled] if status.stalled and not hung else []


def _get_early_end_reason(run: Run, snapshot: Snapshot) -> str | None:
    """Return why the run ended early. A client's snapshot has only the final model, which gives no reason."""
    if isinstance(snapshot, AnalyzerSnapshot):
        round_count, is_exhausted = len(snapshot.history) - 1, snapshot.budgets_exhausted
    elif isinstance(snapshot, ForwardingSnapshot):
        round_count, is_exhausted = snapshot.round_number, snapshot.budgets_exhausted
        is_exhausted |= not run.evaluation and snapshot.report_count == 0
    else:
        return None
    if not snapshot.is_finished or round_count == run.rounds:
        return None
    return describe_early_end(run) if is_exhausted else "the analyzer's operator ran `shufflefl finish`"


async def _fetch_queue_depth(directory: Path, queue: Queue) -> int | None:
    invitation = party_files.read_invitation(directory / party_files.INVITATION_FILE)
    transport = RenewableTransport(directory, invitation)
    with suppress(TimeoutError):
        async with asyncio.timeout(_BROKER_TIMEOUT_SECONDS), transport.connect() as connection:
            return await connection.get_queue_depth(queue)
    raise BrokerError(f"{', '.join(invitation.broker.urls)}: no answer in {_BROKER_TIMEOUT_SECONDS} s")
