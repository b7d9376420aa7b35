"""The shuffler's store: pending reports, and those of the in-flight round.

Reports wait here and not in the broker, which closes a channel whose delivery is unacknowledged for 30 minutes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.parties.forwarding.registry import RegistryEntry
from shufflefl_mq.parties.forwarding.store import ForwardingSnapshot, ForwardingStore
from shufflefl_mq.parties.shuffler.fingerprints import FINGERPRINT_TABLES, ReportFingerprints
from shufflefl_mq.protocol.messages.manifests import ManifestEntry
from shufflefl_mq.protocol.messages.payloads import Report
from shufflefl_mq.protocol.messages.sealing import Chunk
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.rounds import PendingReport
from shufflefl_mq.storage.database import IN_JSON_ARRAY, to_json_array
from shufflefl_mq.storage.store import StoredField

MAX_INCOMPLETE_PER_KEY = 4
_FETCH_BYTES = 1 << 21


@dataclass(frozen=True)
class ShufflerSnapshot(ForwardingSnapshot):
    """The shuffler's progress, and the state of its open round."""

    pending_client_count: int
    eligible_client_count: int  # Enrolled clients that may still report.
    exhausted_key_count: int
    equivocating_key_count: int


class ShufflerStore(ForwardingStore):
    """The shuffler's store. `pending_reports` is an in-memory index of the reports that wait for a round."""

    ROLE = Role.SHUFFLER
    TABLES = f"""{ForwardingStore.TABLES}{FINGERPRINT_TABLES}
    CREATE TABLE held (
        arrival INTEGER PRIMARY KEY, version INTEGER NOT NULL, client INTEGER NOT NULL, level INTEGER NOT NULL,
        nonce BLOB
    );
    CREATE TABLE chosen (arrival INTEGER PRIMARY KEY); -- The reports of the in-flight round.
    CREATE TABLE rows (arrival INTEGER PRIMARY KEY, row BLOB NOT NULL); -- A row, or its first column block.
    CREATE TABLE later_bands (
        arrival INTEGER NOT NULL, band INTEGER NOT NULL, row BLOB NOT NULL, UNIQUE (arrival, band)
    );
    CREATE TABLE outbox (position INTEGER PRIMARY KEY, message BLOB NOT NULL);
    """

    _last_arrival: int
    created_run_digest = StoredField("made_digest", bytes, b"")
    """The digest of a run that this directory's operator created, whose keys therefore need no check."""

    def __init__(self, directory: Path, *, lock: bool = True) -> None:
        super().__init__(directory, lock=lock)
        self.fingerprints = ReportFingerprints(self._db)
        self._reload_index()
        self._is_index_valid = True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if not self._is_index_valid:  # The last transaction was rolled back.
            self._reload_index()
        self._is_index_valid = False
        with super().transaction():
            yield
        self._is_index_valid = True

    def get_open_seconds(self, now: float) -> float:
        """Return how long the current round has been open."""
        return 0.0 if (opened_at := self.opened_at) is None else now - opened_at

    def get_snapshot(self) -> ShufflerSnapshot:
        base, fingerprints = super().get_snapshot(), self.fingerprints
        max_reports = base.run.reports_before_evaluation if base.run else 0
        return ShufflerSnapshot(
            **vars(base),
            pending_client_count=self.pending_client_count,
            eligible_client_count=fingerprints.count_clients_with_budget(max_reports),
            exhausted_key_count=fingerprints.count_exhausted_keys(),
            equivocating_key_count=fingerprints.count_equivocating_keys(),
        )

    @property
    def pending_client_count(self) -> int:
        """The number of clients with a pending report."""
        return len(self._pending_clients)

    def assemble_payload(self, entry: RegistryEntry, chunk: Chunk) -> bytes | None:
        """Return the report that `chunk` completes, if any. Drop the key's incomplete reports beyond the limit."""
        if (payload := self.chunks.assemble_payload(chunk)) is None:
            for version in self.chunks.list_incomplete_payloads(chunk.sender)[:-MAX_INCOMPLETE_PER_KEY]:
                self.drop_on_arrival(entry, version, "unfinished")
        return payload

    def add_report(self, entry: RegistryEntry, version: int, report: Report, column_blocks: Sequence[slice]) -> None:
        """Store a pending report, split into `column_blocks` so that one block can be read without the others."""
        self.registry.record_report(entry, version)
        self._last_arrival = arrival = self._last_arrival + 1
        self._db.defer_write("INSERT INTO rows VALUES (?, ?)", arrival, report.row[column_blocks[0]])
        for block_index, columns in enumerate(column_blocks[1:], 1):
            self._db.defer_write("INSERT INTO later_bands VALUES (?, ?, ?)", arrival, block_index, report.row[columns])
        self.pending_reports.append(pending := PendingReport(version, arrival, entry.client, report.level))
        statement = "INSERT INTO held (version, arrival, client, level, nonce) VALUES (?, ?, ?, ?, ?)"
        self._db.defer_write(statement, *pending, report.nonce)
        self._pending_clients.add(entry.client)

    def drop_on_arrival(self, entry: RegistryEntry, version: int, reason: str) -> None:
        """Count a report as received and dropped, without storing it."""
        self.registry.record_report(entry, version)
        self.chunks.discard_payload(entry.public_key, version)
        self.increment_counters({f"dropped.{reason}": 1})

    def drop_reports(self, get_drop_reason: Callable[[PendingReport], str | None]) -> None:
        """Drop and count each pending report for which `get_drop_reason` returns a reason."""
        if reasons := {report: reason for report in self.pending_reports if (reason := get_drop_reason(report))}:
            self._remove_pending_reports(f"DELETE FROM held WHERE arrival {IN_JSON_ARRAY}", set(reasons))
            self.needs_erasing = True
            self.increment_counters(Counter(f"dropped.{reason}" for reason in reasons.values()))

    def close_round(self, reports: Sequence[PendingReport], now: float) -> None:
        """Make `reports` the in-flight round. Their slots are in order of arrival."""
        self.begin_round(len(reports), now)
        self._remove_pending_reports("INSERT INTO chosen SELECT value FROM json_each(?)", set(reports))

    def get_round_levels(self) -> list[int]:
        """Return the privacy level of each slot of the in-flight round."""
        return [level for (level,) in self._db.execute("SELECT level FROM held WHERE arrival IN chosen")]

    def iter_round_entries(self) -> Iterator[ManifestEntry]:
        """Yield the manifest entry of each slot of the in-flight round."""
        query = "SELECT public, version, nonce FROM held CROSS JOIN roster USING (client) WHERE arrival IN chosen"
        return map(ManifestEntry._make, self._db.execute(f"{query} ORDER BY arrival"))

    def iter_round_rows(self, block_index: int, width: int) -> Iterator[NDArray[np.uint8]]:
        """Yield one column block of the in-flight round's rows, in slot order, as arrays of bounded size."""
        source = f"later_bands WHERE band = {block_index:d} AND" if block_index else "rows WHERE"
        cursor = self._db.execute(f"SELECT row FROM {source} arrival IN chosen ORDER BY arrival")
        while rows := cursor.fetchmany(max(1, _FETCH_BYTES // width)):
            yield np.frombuffer(b"".join(row for (row,) in rows), np.uint8).reshape(len(rows), width)

    def store_batch(self, messages: Iterable[bytes]) -> None:
        """Replace the in-flight round's reports with the `messages` of their batch."""
        self._db.executemany("INSERT INTO outbox VALUES (?, ?)", enumerate(messages))
        self._delete_round_reports()

    def get_batch_message(self, round_number: int, index: int) -> bytes | None:
        """Return a message of the batch, or None past its end or once the round is no longer in flight."""
        row = self._db.execute("SELECT message FROM outbox WHERE position = ?", (index,)).fetchone()
        return row[0] if row and self.is_round_in_flight(round_number) else None

    def erase_deleted_data(self) -> None:
        with self.transaction():  # Zeroing rows is slow, so it was deferred until there is nothing to send.
            for table in ("later_bands", "rows"):
                self._db.execute(f"DELETE FROM {table} WHERE arrival NOT IN (SELECT arrival FROM held)")
        super().erase_deleted_data()

    def _discard_round(self) -> None:
        super()._discard_round()
        self._delete_round_reports()
        self._db.execute("DELETE FROM outbox")

    def _delete_round_reports(self) -> None:
        self.needs_erasing |= self._db.execute("DELETE FROM held WHERE arrival IN chosen").rowcount > 0
        self._db.execute("DELETE FROM chosen")

    def _reload_index(self) -> None:
        query = "SELECT version, arrival, client, level FROM held WHERE arrival NOT IN chosen"
        self._index_reports(map(PendingReport._make, self._db.execute(query)))
        self._last_arrival = self._query_scalar("SELECT coalesce(max(arrival), 0) FROM rows")

    def _index_reports(self, reports: Iterable[PendingReport]) -> None:
        self.pending_reports = list(reports)
        self._pending_clients = {report.client for report in self.pending_reports}

    def _remove_pending_reports(self, statement: str, reports: set[PendingReport]) -> None:
        """Run `statement` on a JSON array of the arrival indices of `reports`, and remove them from the index."""
        self._db.execute(statement, (to_json_array(sorted(report.arrival_index for report in reports)),))
        self._index_reports(report for report in self.pending_reports if report not in reports)
