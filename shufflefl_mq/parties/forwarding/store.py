"""The state of either shuffler: its registry, the run's progress, and the one in-flight round."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.forwarding.registry import REGISTRY_TABLE, ClientRegistry
from shufflefl_mq.privacy.random.keystream import derive_key
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.manifests import Manifest
from shufflefl_mq.protocol.messages.models import ModelHeader, RoundKind
from shufflefl_mq.protocol.messages.shares import INITIAL_CHAIN_HASH
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.chunks import CHUNKS_TABLE, ChunkBuffer
from shufflefl_mq.storage.database import BUSY_SECONDS, to_json_array
from shufflefl_mq.storage.disk import DiskError
from shufflefl_mq.storage.store import Snapshot, Store, StoredField

_ERASE_TIMEOUT_MILLISECONDS = 100


@dataclass(frozen=True)
class ForwardingSnapshot(Snapshot):
    """A shuffler's progress: the fields and counters of `ForwardingStore`."""

    version: int
    batch: int
    kind: RoundKind
    round_number: int
    budgets_exhausted: bool
    opened_at: float | None
    last_closed_round: int
    closed_at: float
    in_flight: bool
    report_count: int | None
    applied_count: int
    dropped_counts: dict[str, int]
    invalid_counts: dict[str, int]
    last_invalidation_round: int | None


class ForwardingStore(Store):
    """The store of either shuffler. Its writes, except for erasure, run inside the caller's `transaction`."""

    SECURE_DELETE = True
    TABLES = f"{REGISTRY_TABLE}{CHUNKS_TABLE} CREATE TABLE manifest (payload BLOB NOT NULL, voided TEXT NOT NULL);"

    version = StoredField("version", int, -1)  # Of the newest model received.
    batch = StoredField("batch", int, 0)  # The last round that a model has named.
    kind = StoredField("kind", RoundKind, RoundKind.TRAINING)  # Of the newest model received.
    extra_round_count = StoredField("extra_round_count", int, 0)
    budgets_exhausted = StoredField("budgets_spent", bool, False)  # An empty round has ended the training.
    opened_at = StoredField[float | None]("opened_at", float, None)
    last_closed_round = StoredField("sealed", int, 0)
    closed_at = StoredField("sealed_at", float, 0.0)
    in_flight = StoredField("outstanding", bool, False)  # Whether the last closed round still awaits its model.
    report_count = StoredField[int | None]("turnout", int, None)  # In the last closed round.
    last_invalidation_round = StoredField[int | None]("last_voiding", int, None)
    previous_chain_hash = StoredField("previous_link", bytes, INITIAL_CHAIN_HASH)
    chain_hash = StoredField("link", bytes, INITIAL_CHAIN_HASH)  # Covers every manifest and invalid slot so far.

    def __init__(self, directory: Path, *, lock: bool = True) -> None:
        super().__init__(directory, lock=lock)
        self.registry, self.chunks = ClientRegistry(self._db), ChunkBuffer(self._db)
        self.needs_erasing = True  # A crash may have come between a round and its erasure.

    def get_snapshot(self) -> ForwardingSnapshot:
        values: dict[str, Any] = vars(super().get_snapshot()) | {
            "round_number": self.batch - self.extra_round_count,
            "applied_count": self.get_counters("reports").get("applied", 0),
            "dropped_counts": self.get_counters("dropped"),
            "invalid_counts": self.get_counters("voided"),
        }
        stored_names = (field.name for field in fields(ForwardingSnapshot) if field.name not in values)
        return ForwardingSnapshot(**values, **{name: getattr(self, name) for name in stored_names})

    def apply_model_header(self, header: ModelHeader, now: float) -> None:
        """Record a model. One that names the in-flight round ends it, and opens the next."""
        if header.batch > self.last_closed_round:
            raise UserError(
                f"the run is at batch {header.batch}, but {self.directory} is an old copy at {self.last_closed_round}, "
                "and would forward reports twice. Use the newest state, or end the run with `finish`"
            )
        if header.version <= self.version:
            return
        self.version, self.batch, self.is_finished, self.kind, self.extra_round_count = header
        if header.kind is RoundKind.CLOSING:  # Its empty manifest can reach the co-shuffler first.
            self.budgets_exhausted = False
        self.opened_at = now
        if header.batch == self.last_closed_round:
            self._end_round("reports.applied")
        if header.final:
            self._end_round("dropped.run_over")
            self.chunks.discard_all_payloads()

    def get_in_flight_round(self) -> int | None:
        """Return the number of the round that awaits its model, if any."""
        return self.last_closed_round if self.in_flight else None

    def is_round_in_flight(self, round_number: int) -> bool:
        """Return whether `round_number` is closed and awaits its model."""
        return self.get_in_flight_round() == round_number

    def begin_round(self, report_count: int, now: float) -> None:
        """Put the next round in flight."""
        self._end_round("reports.applied")  # The next manifest can reach the co-shuffler before the model does.
        if not report_count and self.kind is RoundKind.TRAINING and self.batch == self.last_closed_round:
            self.budgets_exhausted = True
        self.last_closed_round += 1
        self.closed_at, self.in_flight, self.report_count = now, True, report_count

    def store_manifest(self, manifest: Manifest, invalid_slots: Sequence[int] = ()) -> None:
        """Store the in-flight round's manifest, and extend the hash chain."""
        slots = to_json_array(invalid_slots)
        self._db.execute("INSERT INTO manifest VALUES (?, ?)", (manifest.payload, slots))
        if invalid_slots:
            self.last_invalidation_round = manifest.round_number
        self.previous_chain_hash = self.chain_hash
        # Keyed with this party's secret, so that the analyzer cannot infer `invalid_slots`.
        self.chain_hash = derive_key("chain", self.derive_secret(), self.chain_hash, manifest.hash, slots.encode())

    def load_manifest(self) -> tuple[Manifest, set[int]]:
        """Return the in-flight round's manifest, and the slots that this party invalidated."""
        payload, invalid_slots = self._db.execute("SELECT * FROM manifest").fetchone()
        return Manifest(self.last_closed_round, payload), set(json.loads(invalid_slots))

    @property
    def has_secrets(self) -> bool:
        """False once `erase_secrets` has committed."""
        return bool(self._query_scalar("SELECT length(seed) FROM keys WHERE id = 0"))

    def get_identity(self) -> Identity:
        if not self.has_secrets:
            raise UserError(
                f"the run in {self.directory} has ended, and its secret key is erased; "
                "a new run needs new keys from `shufflefl keygen`"
            )
        return super().get_identity()

    def derive_secret(self) -> bytes:
        """Return the secret that keys this party's dummy rows and hash chain. Raise `UserError` after erasure."""
        return derive_key("secret", self.get_identity().seed)

    def derive_sealing_keys(self, run: Run, recipient: Role) -> tuple[bytes, bytes]:
        """Return this party's public key, and the key that it shares with `recipient`."""
        identity = self.get_identity()
        return identity.public_key, identity.derive_shared_key(run.get_public_key(recipient))

    def erase_secrets(self) -> None:
        """Remove every key that opens recorded messages from the database file and its write-ahead log.

        It is idempotent, so a restart completes it. It raises `DiskError` while a reader keeps the log from truncation.
        """
        with self.transaction():
            self._db.execute("UPDATE keys SET seed = x''")
            self.registry.erase_shared_keys()
        self._erase_or_raise()
        self._db.execute("VACUUM")  # A connection without `secure_delete` may have left copies in unused page space.
        self._erase_or_raise()

    def erase_deleted_data(self) -> None:
        """Truncate the write-ahead log, which retains deleted data. `needs_erasing` stays set if a reader blocks it."""
        self._db.execute(f"PRAGMA busy_timeout = {_ERASE_TIMEOUT_MILLISECONDS}")
        try:
            self.needs_erasing = bool(self._query_scalar("PRAGMA wal_checkpoint(TRUNCATE)"))
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")

    def _erase_or_raise(self) -> None:
        self.erase_deleted_data()
        if self.needs_erasing:
            raise DiskError("another process is reading the state, so the run's secrets cannot be erased yet")

    def _end_round(self, counter: str) -> None:
        if self.in_flight:
            self.increment_counters({counter: self.report_count or 0})
            self.in_flight = False
            self._discard_round()

    def _discard_round(self) -> None:
        self.needs_erasing |= self._db.execute("DELETE FROM manifest").rowcount > 0
