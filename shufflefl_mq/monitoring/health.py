"""A party's health state and alerts, derived from its state directory."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from shufflefl_mq.parties.analyzer.store import AnalyzerSnapshot
from shufflefl_mq.parties.client.ledger.store import LedgerSnapshot
from shufflefl_mq.parties.forwarding.store import ForwardingSnapshot
from shufflefl_mq.parties.runtime.runner import CONNECTED, HEARTBEAT_SECONDS
from shufflefl_mq.parties.shuffler.diagnostics import EQUIVOCATION_MESSAGE
from shufflefl_mq.parties.shuffler.store import ShufflerSnapshot
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import get_heartbeat_time, is_locked
from shufflefl_mq.storage.store import Snapshot

HEARTBEAT_TIMEOUT_SECONDS = 10 * HEARTBEAT_SECONDS
HEALTHY_STATES = ("running", "finished", "starting")

_MIN_FREE_BYTES = 1 << 20


def get_heartbeat_age(directory: Path) -> float | None:
    """Return the seconds since the last heartbeat, or None if no party is running in `directory`."""
    if not is_locked(directory) or (heartbeat_time := get_heartbeat_time(directory)) is None:
        return None
    return max(0.0, time.time() - heartbeat_time)


def get_health_state(directory: Path, snapshot: Snapshot) -> str:
    """Return "running", "finished", "starting", "stopped", or a description of the failure."""
    if not is_locked(directory):
        return "finished" if snapshot.is_finished else "stopped"
    if (age := get_heartbeat_age(directory)) is None:
        return "starting"
    if age > HEARTBEAT_TIMEOUT_SECONDS:
        return f"hung: no heartbeat for {age:.0f} s; kill its process, and start it again"
    # A worker cannot record this on the disk that is full.
    if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        return "waiting for the disk: it is full"
    return "running" if snapshot.health_state == CONNECTED else snapshot.health_state


def get_alerts(role: Role, snapshot: Snapshot, health_state: str, *, is_run_finished: bool) -> Iterator[str]:
    """Yield each problem of one party that needs an operator's action."""
    if health_state not in (*HEALTHY_STATES, "stopped"):
        yield health_state
    if is_run_finished:
        return
    if health_state == "stopped" and role.is_worker:
        yield "stopped; start it"
    # A stopped client may be between two runs of `client --once`.
    elif health_state == "stopped" and snapshot.health_state not in (CONNECTED, "starting", "stopped"):
        yield f"stopped, and was {snapshot.health_state}"
    if isinstance(snapshot, LedgerSnapshot) and (count := snapshot.data_error_count):
        yield (
            f"{count:,} error{'s' * (count > 1)} in the data at the last start; "
            "`shufflefl client --check` lists them. Fix the data, then restart"
        )
    if isinstance(snapshot, ShufflerSnapshot) and snapshot.equivocating_key_count:
        yield f"{EQUIVOCATION_MESSAGE}. Revoke the key that the shuffler's log names"
    if isinstance(snapshot, ForwardingSnapshot | AnalyzerSnapshot) and _has_recent_invalidation(snapshot):
        yield (
            f"reports were voided in round {snapshot.last_invalidation_round}, so the enrolled keys may differ: "
            "enroll and revoke each key with both shufflers"
        )


def _has_recent_invalidation(snapshot: ForwardingSnapshot | AnalyzerSnapshot) -> bool:
    """Return whether a report was invalidated within the last two participations of each client."""
    if snapshot.run is None or snapshot.last_invalidation_round is None:
        return False
    round_count = snapshot.batch if isinstance(snapshot, ForwardingSnapshot) else len(snapshot.history) - 1
    return round_count - snapshot.last_invalidation_round < 2 * snapshot.run.population / snapshot.run.policy.cohort
