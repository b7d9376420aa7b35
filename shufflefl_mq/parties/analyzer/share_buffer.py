"""The round in progress: each column chunk waits for its other share, and is then replaced by its counts."""

import sqlite3
from collections.abc import Buffer, Iterator
from contextlib import contextmanager

SHARE_BUFFER_TABLES = """
CREATE TABLE share_headers (sender BLOB PRIMARY KEY, number INTEGER NOT NULL, header BLOB NOT NULL);
CREATE TABLE slabs (position INTEGER PRIMARY KEY, sender BLOB, data BLOB NOT NULL); -- No sender: the counts.
"""

type _BufferedChunk = tuple[bytes | None, Buffer]


class ShareBuffer:
    """Two tables of the analyzer's store. Changes run inside that store's transaction and `defer_writes`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._pending_chunks: dict[int, _BufferedChunk] = {}

    @contextmanager
    def defer_writes(self) -> Iterator[None]:
        """Write chunks at the end of the block, so two shares that arrive together never reach the disk."""
        try:
            yield
            rows = ((index, *chunk) for index, chunk in self._pending_chunks.items())
            self._db.executemany("REPLACE INTO slabs VALUES (?, ?, ?)", rows)
        finally:
            self._pending_chunks.clear()

    def get_headers(self) -> dict[bytes, tuple[int, bytes]]:
        """Return the round number and header of each shuffler's newest share."""
        return {sender: (number, header) for sender, number, header in self._db.execute("SELECT * FROM share_headers")}

    def pin_header(self, sender: bytes, round_number: int, header: bytes) -> None:
        """Store the header that all later chunks of this round from `sender` must match."""
        self._db.execute("REPLACE INTO share_headers VALUES (?, ?, ?)", (sender, round_number, header))

    def get_chunk(self, index: int) -> _BufferedChunk | None:
        """Return the sender and data of the chunk at `index`, if there is one."""
        query = "SELECT sender, data FROM slabs WHERE position = ?"
        return self._pending_chunks.get(index) or self._db.execute(query, (index,)).fetchone()

    def put_chunk(self, index: int, sender: bytes | None, data: Buffer) -> None:
        """Store a share from `sender`, or combined counts if `sender` is None."""
        self._pending_chunks[index] = sender, data

    def is_complete(self, chunk_count: int) -> bool:
        """Return whether both shares of all `chunk_count` chunks have arrived."""
        # Chunks mostly arrive in order, so searching from the end usually stops at the first.
        return all(self._is_combined(index) for index in reversed(range(chunk_count)))

    def _is_combined(self, index: int) -> bool:
        if index in self._pending_chunks:
            return self._pending_chunks[index][0] is None
        return bool(self._db.execute("SELECT 1 FROM slabs WHERE position = ? AND sender IS NULL", (index,)).fetchone())

    def pop_counts(self) -> bytes:
        """Return the complete round's counts, and clear the chunks."""
        counts = dict(self._db.execute("SELECT position, data FROM slabs WHERE sender IS NULL"))
        counts |= {index: data for index, (_, data) in self._pending_chunks.items()}
        self._db.execute("DELETE FROM slabs")
        self._pending_chunks.clear()
        return b"".join(counts[index] for index in sorted(counts))
