"""Report reconciliation: the clients' ledgers, the workers' state and the captured messages must all agree."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Account, Ledger
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.messages.framing import MAX_MESSAGE_BYTES
from shufflefl_mq.protocol.messages.manifests import create_manifest_envelope
from shufflefl_mq.protocol.messages.models import verify_model_chunk
from shufflefl_mq.protocol.messages.payloads import BundleCodec, create_batch_envelope, create_report_envelope
from shufflefl_mq.protocol.messages.shares import create_share_envelope
from shufflefl_mq.protocol.roles import Queue, Role, Route
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import Transport

_EMPTY_QUEUE_SECONDS = 1.0

type ReportId = tuple[bytes, int]
"""A sender's public key, and a model version."""


@dataclass(frozen=True)
class Reconciliation:
    """The outcome of every report of a run."""

    sent: int
    applied: int
    dropped: int
    dropped_by_reason: dict[str, int]
    duplicates: int
    """Repeated reports, which the shuffler recognised."""
    wiped: int
    """Reports that were in flight to the shuffler when the broker's data was wiped, and never arrived."""
    lost: int
    """Other reports that were neither applied nor counted as dropped, including invalidated ones."""
    double_counted: int
    overspent: int
    """Clients that sent more than their budget allows, or more than their ledger was charged."""
    conflicts: int | None
    """Messages of any kind seen with two different contents. None if messages were not captured."""

    @property
    def is_consistent(self) -> bool:
        """Whether no report was lost, counted twice, over budget or in conflict."""
        return not (self.lost or self.double_counted or self.overspent or self.conflicts)


class WireLog:
    """Records a digest of every message that the broker accepted. Create it before the shufflers erase their keys."""

    def __init__(self, run: Run, root: Path) -> None:
        self._run, self._key_getters = run, {role.input_queue: _create_key_getter(root / role) for role in run.workers}
        self._envelopes = {
            "reports": create_report_envelope(run),
            "manifests": create_manifest_envelope(run),
            "batches": create_share_envelope(run) if run.coshuffler else create_batch_envelope(run),
        }
        self._digests: dict[tuple[Route, bytes, int, int], bytes] = {}
        self._bundle_codec, self.conflict_count = BundleCodec(run), 0

    def record_message(self, route: Route, message: bytes) -> list[bytes]:
        """Record `message`, and return the reports in it if it is a bundle, or else the message itself."""
        messages = self._bundle_codec.split_message(message) if route == "reports" else [message]
        for item in messages:
            self._record_digest(route, item)
        return messages

    def _record_digest(self, route: Route, message: bytes) -> None:
        key: tuple[Route, bytes, int, int]
        if route == "models":
            model_chunk = verify_model_chunk(message, self._run)
            key = (route, b"", model_chunk.header.version, model_chunk.chunk_index)
        else:
            chunk = self._envelopes[route].open(message, self._key_getters[route])
            key = (route, chunk.sender, chunk.sequence_number, chunk.chunk_index)
        digest = hashlib.sha256(message).digest()
        self.conflict_count += self._digests.setdefault(key, digest) != digest

    def get_reports(self) -> set[ReportId]:
        """Return the recorded reports."""
        return {(sender, version) for route, sender, version, _ in self._digests if route == "reports"}

    async def drain_queue(
        self, transport: Transport, route: Route, is_finished: Callable[[], bool] = lambda: True
    ) -> None:
        """Record and acknowledge the messages of `route`, until its queue is idle after `is_finished` holds."""
        async with transport.connect() as connection:
            consumer, is_last_poll = await connection.consume(cast(Queue, route), MAX_MESSAGE_BYTES), False
            while not is_last_poll:
                is_last_poll = is_finished()
                with suppress(TimeoutError):
                    while True:
                        for message in await asyncio.wait_for(consumer.receive_batch(), _EMPTY_QUEUE_SECONDS):
                            self.record_message(route, message)
                        await consumer.acknowledge()


def list_reports_in_flight(root: Path, client_directories: Sequence[Path]) -> list[ReportId]:
    """List each client's versions after the last that the shuffler received. Call it while the broker is down."""
    with ShufflerStore(root / Role.SHUFFLER, lock=False) as store:
        get_entry = store.registry.prefetch_entries(())
        return [
            (account.public_key, version)
            for account in _iter_accounts(client_directories)
            for version in range(get_entry(account.public_key).version_bitmap.bit_length(), account.version + 1)
        ]


def _create_key_getter(directory: Path) -> Callable[[bytes], bytes]:
    with open_store(directory) as store:
        return cache(store.get_identity().derive_shared_key)


def _count_missing_reports(store: ShufflerStore, reports: Collection[ReportId]) -> Counter[bytes]:
    get_entry = store.registry.prefetch_entries(sender for sender, _ in reports)
    return Counter(sender for sender, version in set(reports) if not get_entry(sender).has_reported(version))


def reconcile_reports(
    root: Path,
    client_directories: Sequence[Path],
    wire_log: WireLog | None,
    wiped_reports: Collection[ReportId] = (),
    late_reports: Collection[ReportId] = (),
) -> Reconciliation:
    """Reconcile a finished run. `wiped_reports` were in flight at a wipe, and `late_reports` were left in the queue."""
    charged = Counter({account.public_key: account.report_count for account in _iter_accounts(client_directories)})
    with ShufflerStore(root / Role.SHUFFLER, lock=False) as store:
        received, max_reports = Counter(store.registry.get_report_counts()), store.get_run().policy.reports
        dropped, duplicates = store.get_counters("dropped"), store.get_counters("refused").get("report.duplicate", 0)
        wiped, late_counts = (_count_missing_reports(store, reports) for reports in (wiped_reports, late_reports))
    with AnalyzerStore(root / Role.ANALYZER, lock=False) as analyzer_store:
        applied = sum(sum(entry.level_counts) for entry in analyzer_store.get_snapshot().history)
        applied += sum(entry.report_count for entry in analyzer_store.get_extra_rounds())
    if late_counts:
        received += late_counts
        dropped["run_over"] = dropped.get("run_over", 0) + late_counts.total()
    captured = Counter(sender for sender, _ in (wire_log.get_reports() if wire_log else ()))
    # Counts are per client up to the shuffler, so one client's duplicate cannot cancel another's loss.
    unexplained = received.total() - applied - sum(dropped.values())
    wiped &= charged - received
    return Reconciliation(
        sent=charged.total(),
        applied=applied,
        dropped=sum(dropped.values()),
        dropped_by_reason=dropped,
        duplicates=duplicates,
        wiped=wiped.total(),
        lost=(charged - received - wiped).total() + max(0, unexplained),
        double_counted=(received - charged).total() + max(0, -unexplained),
        overspent=sum(count > max_reports or captured[public_key] > count for public_key, count in charged.items()),
        conflicts=wire_log.conflict_count if wire_log else None,
    )


def _iter_accounts(client_directories: Sequence[Path]) -> Iterator[Account]:
    for directory in client_directories:
        with Ledger(directory, lock=False) as ledger:
            yield from ledger.get_accounts(range(len(ledger.get_public_keys())))
