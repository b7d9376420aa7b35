"""Chunks of incomplete payloads. They are stored so that each can be acknowledged on arrival."""

import sqlite3

from shufflefl_mq.protocol.messages.sealing import Chunk

CHUNKS_TABLE = """
CREATE TABLE chunks (
    sender BLOB NOT NULL, number INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
    UNIQUE (sender, number, position)
);
"""


class ChunkBuffer:
    """The `chunks` table of a store. Writes run inside the store's transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def assemble_payload(self, chunk: Chunk) -> bytes | None:
        """Store `chunk`, or, if it completes its payload, delete the other chunks and return the payload."""
        sender, number, chunk_index, chunk_count, data = chunk
        if chunk_count == 1:
            return data
        other_chunks = "FROM chunks WHERE sender = ? AND number = ? AND position != ? AND position < ?"
        values = sender, number, chunk_index, chunk_count
        if self._db.execute(f"SELECT count(*) {other_chunks}", values).fetchone()[0] < chunk_count - 1:
            self._db.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?)", (sender, number, chunk_index, data))
            return None
        chunks = [row[0] for row in self._db.execute(f"SELECT data {other_chunks} ORDER BY position", values)]
        self.discard_payload(sender, number)
        return b"".join([*chunks[:chunk_index], data, *chunks[chunk_index:]])

    def list_incomplete_payloads(self, sender: bytes) -> list[int]:
        """Return the sequence numbers of the incomplete payloads of `sender`, in increasing order."""
        rows = self._db.execute("SELECT DISTINCT number FROM chunks WHERE sender = ? ORDER BY number", (sender,))
        return [sequence_number for (sequence_number,) in rows]

    def discard_payload(self, sender: bytes, sequence_number: int) -> None:
        """Delete the stored chunks of one payload."""
        self._db.execute("DELETE FROM chunks WHERE sender = ? AND number = ?", (sender, sequence_number))

    def discard_all_payloads(self) -> None:
        """Delete every incomplete payload."""
        self._db.execute("DELETE FROM chunks")
