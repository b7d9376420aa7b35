"""The clients' stored reports: those that the broker has not confirmed, and each client's last."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shufflefl_mq.storage.database import IN_JSON_ARRAY, to_json_array

OUTBOX_TABLE = """
CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, client INTEGER NOT NULL, message BLOB NOT NULL);
CREATE TABLE confirmed (id INTEGER PRIMARY KEY); -- Apart, because an update would write its report again.
CREATE INDEX outbox_by_client ON outbox (client);
"""


class OutboxMessage(NamedTuple):
    """A stored message that is to be sent."""

    id: int
    client: int
    message: bytes


class Outbox:
    """Two tables of the ledger. Changes run inside the ledger's transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._confirmed_ids: deque[int] = deque()

    def add_messages(self, messages: Sequence[tuple[int, bytes]]) -> list[OutboxMessage]:
        """Store each (client, message) pair, and delete those clients' confirmed messages."""
        self.flush_confirmations()
        clients = to_json_array(client for client, _ in messages)
        # The plus prevents a full scan of `confirmed`.
        replaced = f"SELECT id FROM outbox WHERE client {IN_JSON_ARRAY} AND +id IN confirmed"
        ids = to_json_array(row[0] for row in self._db.execute(replaced, (clients,)))
        for table in ("outbox", "confirmed"):
            self._db.execute(f"DELETE FROM {table} WHERE id {IN_JSON_ARRAY}", (ids,))
        (first_id,) = self._db.execute("SELECT coalesce(max(seq), 0) + 1 FROM sqlite_sequence").fetchone()
        unsent = [OutboxMessage(message_id, *row) for message_id, row in enumerate(messages, first_id)]
        self._db.executemany("INSERT INTO outbox VALUES (?, ?, ?)", unsent)
        return unsent

    def get_unsent_messages(self, clients: Iterable[int]) -> list[OutboxMessage]:
        """Return the unconfirmed messages of `clients`, oldest first."""
        self.flush_confirmations()
        return self._select_messages(f"id NOT IN confirmed AND client {IN_JSON_ARRAY}", to_json_array(clients))

    def get_last_reports(self, clients: Iterable[int], version: int) -> list[OutboxMessage]:
        """Return the last reports of those `clients` that have already used model `version`."""
        used = f"SELECT client FROM accounts WHERE version >= ? AND client {IN_JSON_ARRAY}"
        return self._select_messages(f"client IN ({used})", version, to_json_array(clients))

    def confirm_messages(self, ids: Iterable[int]) -> None:
        """Mark `ids` as confirmed, from any thread. The next commit stores that: a crash only repeats a message."""
        self._confirmed_ids.extend(ids)

    def flush_confirmations(self) -> None:
        """Write the pending confirmations."""
        if ids := [self._confirmed_ids.popleft() for _ in range(len(self._confirmed_ids))]:
            query = f"INSERT OR IGNORE INTO confirmed SELECT id FROM outbox WHERE id {IN_JSON_ARRAY}"
            self._db.execute(query, (to_json_array(ids),))

    def clear(self) -> None:
        """Delete every message."""
        for table in ("outbox", "confirmed"):
            self._db.execute(f"DELETE FROM {table}")

    def _select_messages(self, condition: str, *values: object) -> list[OutboxMessage]:
        rows = self._db.execute(f"SELECT id, client, message FROM outbox WHERE {condition} ORDER BY id", values)
        return list(map(OutboxMessage._make, rows))
