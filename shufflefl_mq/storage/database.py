"""A store's connection to SQLite."""

import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shufflefl_mq.storage.disk import WriteLock

BUSY_SECONDS = 30
IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"  # Membership of a list of any length, bound by `to_json_array`.
_WAL_CHECKPOINT_PAGES = 64  # SQLite's default of 1,000 is 16 MiB at this page size, however small the database is.
_WAL_RETAINED_BYTES = 4 << 20
_READ_ONLY_STATEMENT = re.compile(r"\s*(SELECT|PRAGMA (?!wal_checkpoint))")


def to_json_array(values: Iterable[int | str]) -> str:
    """Encode `values` as the parameter of `IN_JSON_ARRAY` or `json_each`."""
    return json.dumps(list(values))


class Database(sqlite3.Connection):
    """A connection that can batch writes, because a statement costs more than its row.

    Every write and checkpoint holds a `WriteLock`. Before SQLite 3.51.3, a checkpoint that overlaps another
    connection's write can lose a commit (https://sqlite.org/wal.html#walresetbug). SQLite's own lock does not prevent
    that: an automatic checkpoint runs without it, and so does an explicit one that timed out waiting for it.
    """

    def __init__(self, path: Path) -> None:
        # A party uses the connection from its one executor thread, while the thread that opened it only waits.
        super().__init__(path, isolation_level=None, check_same_thread=False, timeout=BUSY_SECONDS)
        self._deferred_writes: dict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._write_lock = WriteLock(path)
        self.execute(f"PRAGMA wal_autocheckpoint = {_WAL_CHECKPOINT_PAGES}")
        self.execute(f"PRAGMA journal_size_limit = {_WAL_RETAINED_BYTES}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes, deferred ones included, or roll them back if it raises."""
        try:
            with self:
                self.execute("BEGIN IMMEDIATE")
                yield
                self.flush_writes()
        finally:
            self._deferred_writes.clear()
            self._write_lock.release()

    def close(self) -> None:
        super().close()
        self._write_lock.release()

    def defer_write(self, statement: str, *values: object) -> None:
        """Queue a write until the next statement or the commit. Only writes with equal `statement` keep their order."""
        assert self.in_transaction
        self._deferred_writes[statement].append(values)

    def flush_writes(self) -> None:
        """Execute the deferred writes."""
        while self._deferred_writes:
            super().executemany(*self._deferred_writes.popitem())

    def execute(self, statement: str, values: Any = (), /) -> sqlite3.Cursor:
        """Run one statement, holding the write lock if it writes."""
        return self._run_statement(super().execute, statement, values)

    def executemany(self, statement: str, rows: Iterable[Any], /) -> sqlite3.Cursor:
        """Run one statement for each of `rows`, holding the write lock."""
        return self._run_statement(super().executemany, statement, rows)

    def query_scalar(self, query: str, *values: object) -> Any:
        """Return the first column of the first row of `query`."""
        return self.execute(query, values).fetchone()[0]

    def _run_statement[T](self, method: Callable[[str, Any], T], statement: str, values: Any) -> T:
        self.flush_writes()
        if not _READ_ONLY_STATEMENT.match(statement):
            self._write_lock.acquire(BUSY_SECONDS)
        try:
            return method(statement, values)
        finally:
            if not self.in_transaction:
                self._write_lock.release()
