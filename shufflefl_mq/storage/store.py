"""A party's state directory: one SQLite file with its keys and all its persistent state.

They share a file so that a party that loses its state loses its key too, and cannot rejoin with a fresh budget.
"""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage import disk
from shufflefl_mq.storage.database import BUSY_SECONDS, Database
from shufflefl_mq.storage.migrations import FORMAT_VERSION, get_format_version, migrate_database

STATE_FILE = "state.db"

_TABLES = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE keys (id INTEGER PRIMARY KEY, seed BLOB NOT NULL, public BLOB NOT NULL);
"""


class StoredField[T]:
    """One typed value of a store, kept in its `facts` table under `key`, which is part of the stored format."""

    def __init__(self, key: str, decode: Callable[[Any], T], default: T) -> None:
        self.key, self._decode, self._default = key, decode, default

    def __get__(self, store: Store, _owner: type) -> T:
        row = store._db.execute("SELECT value FROM facts WHERE name = ?", (self.key,)).fetchone()
        return self._default if row is None or row[0] is None else self._decode(row[0])

    def __set__(self, store: Store, value: T) -> None:
        store._db.execute("REPLACE INTO facts VALUES (?, ?)", (self.key, value))


@dataclass(frozen=True)
class Snapshot:
    """A store's state at one moment. Each store type has a subclass with more fields."""

    run: Run | None
    is_finished: bool
    health_state: str
    rejection_counts: dict[str, int]


class Store:
    """An open state directory. A worker holds its lock; a command that runs concurrently passes `lock=False`."""

    ROLE: ClassVar[Role]
    TABLES: ClassVar[str]
    SECURE_DELETE: ClassVar[bool] = False

    is_finished = StoredField("final", bool, False)  # Whether the run is over for this party.
    health_state = StoredField("condition", str, "starting")  # As its worker last reported it.
    _run_text = StoredField[str | None]("run", str, None)

    @classmethod
    def create(cls, directory: Path, keys: Sequence[Identity]) -> None:
        """Create a store with `keys` in `directory`, atomically."""
        if (directory / STATE_FILE).exists():
            raise UserError(f"{directory} already holds a key; a new run needs a new directory")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        (temporary_path := directory / f"{STATE_FILE}.new").unlink(missing_ok=True)
        temporary_path.touch(0o600)
        with closing(sqlite3.connect(temporary_path)) as db:
            db.executescript(f"PRAGMA page_size = 16384; PRAGMA user_version = {FORMAT_VERSION};{_TABLES}{cls.TABLES}")
            db.execute("INSERT INTO facts VALUES ('role', ?)", (cls.ROLE,))
            rows = ((index, key.seed, key.public_key) for index, key in enumerate(keys))
            db.executemany("INSERT INTO keys VALUES (?, ?, ?)", rows)
            db.commit()
            db.execute("PRAGMA journal_mode = WAL")
        disk.WriteLock(directory / STATE_FILE).path.touch(0o600)  # Owned by this user, even if root writes first.
        temporary_path.rename(directory / STATE_FILE)
        disk.sync_path(directory)

    def __init__(self, directory: Path, *, lock: bool = True) -> None:
        self.directory = directory
        if (role := read_role(directory, check_integrity=lock)) != self.ROLE:
            raise UserError(f"{directory} holds the state of the {role}, not of the {self.ROLE}")
        if lock:
            disk.check_writable(directory, directory / STATE_FILE)
        self._lock = disk.acquire_lock(directory) if lock else None
        self._db = Database(directory / STATE_FILE)
        self._query_scalar = self._db.query_scalar
        for pragma in ("synchronous = FULL", f"secure_delete = {self.SECURE_DELETE:d}", "temp_store = MEMORY"):
            self._db.executescript(f"PRAGMA {pragma}")
        if get_format_version(self._db) < FORMAT_VERSION:
            self._migrate_database()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object = None, error: BaseException | None = None, _traceback: object = None) -> None:
        self._db.close()
        if self._lock is not None:
            os.close(self._lock)
        if disk.is_corruption(error):
            raise _create_corruption_error(self.directory / STATE_FILE, error) from None

    def transaction(self) -> AbstractContextManager[None]:
        """Commit the block's writes atomically and durably."""
        return self._db.transaction()

    @contextmanager
    def defer_sync(self) -> Iterator[None]:
        """Skip syncing: a power failure may roll back the block's transactions, until a later one is synced."""
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def get_snapshot(self) -> Snapshot:
        """Read the store's current state."""
        return Snapshot(self.find_run(), self.is_finished, self.health_state, self.get_counters("refused"))

    def increment_counters(self, amounts: Mapping[str, int]) -> None:
        """Add each of `amounts` to the counter with its name."""
        statement = "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
        self._db.executemany(statement, [(name, amount) for name, amount in amounts.items() if amount])

    def get_counters(self, group: str) -> dict[str, int]:
        """Return the counters named `group.reason`, by reason."""
        rows = self._db.execute("SELECT name, value FROM counters WHERE name GLOB ?", (f"{group}.*",))
        return {name.partition(".")[2]: value for name, value in rows}

    def get_identity(self) -> Identity:
        """Return the first key, which is a worker's only one."""
        return Identity(self._query_scalar("SELECT seed FROM keys WHERE id = 0"))

    def get_public_keys(self) -> list[bytes]:
        """Return every public key, in index order."""
        return [public_key for (public_key,) in self._db.execute("SELECT public FROM keys ORDER BY id")]

    def join_run(self, run: Run) -> None:
        """Bind a worker's directory to `run` permanently."""
        with self.transaction():
            if self._run_text not in (None, run.text):
                raise UserError(
                    f"{self.directory} belongs to run {self.get_run().name}, not {run.name}; "
                    "a new run needs new keys from `shufflefl keygen` and a new invitation"
                )
            self._run_text = run.text

    def find_run(self) -> Run | None:
        """Return the stored run, if any."""
        return None if (text := self._run_text) is None else Run.from_text(text)

    def get_run(self) -> Run:
        """Return the stored run, or raise `UserError` if there is none."""
        if (run := self.find_run()) is None:
            raise UserError(f"the {self.ROLE} in {self.directory} has not started a run yet")
        return run

    def _migrate_database(self) -> None:
        """Migrate under the directory lock, since a running worker of an older release cannot read the new format."""
        try:
            lock = disk.acquire_lock(self.directory) if self._lock is None else None
        except UserError:
            if get_format_version(self._db) == FORMAT_VERSION:  # The lock's holder has just migrated it.
                return
            raise UserError(f"an older release is running in {self.directory}; stop it, then try again") from None
        try:
            migrate_database(self._db, self.ROLE)
        finally:
            if lock is not None:
                os.close(lock)


def read_role(directory: Path, *, check_integrity: bool = False) -> Role:
    """Return the role whose state is in `directory`. `check_integrity` also validates every page in use."""
    path = directory / STATE_FILE
    if not path.is_file():
        raise UserError(
            f"{directory} holds no key and no state. A new party runs `shufflefl keygen`; "
            "one that has lost its state cannot rejoin its run"
        )
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as db:
            if (version := get_format_version(db)) > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade it")
            if check_integrity and (result := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise _create_corruption_error(path, result.splitlines()[-1])
            return Role(db.execute("SELECT value FROM facts WHERE name = 'role'").fetchone()[0])
    except sqlite3.DatabaseError as error:
        if disk.is_transient(error):
            raise
        disk.check_writable(directory, path)
        if not disk.is_corruption(error):
            # On a disk with no free inodes, SQLite says only "unable to open database file".
            with disk.translate_disk_errors(directory):
                tempfile.TemporaryFile(dir=directory).close()
        raise _create_corruption_error(path, error) from None


def _create_corruption_error(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is damaged or unreadable: {cause}. Do not restore an older copy, which could spend a budget twice"
    )
