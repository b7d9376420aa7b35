"""File system operations for a store: locks, syncs, and the classification of I/O errors."""

import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shufflefl_mq.errors import UserError

_LOCK_FILE = "lock"
_LOCK_POLL_SECONDS = 0.002
_TRANSIENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_TRANSIENT_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class DiskError(OSError):
    """A store's write failed, and a retry may succeed."""


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may succeed after `error`, as when the disk is full."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_SQLITE_CODES
    return isinstance(error, DiskError)


def is_corruption(error: BaseException | None) -> bool:
    """Return whether SQLite raised `error` because the content of a database file is invalid."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def translate_disk_errors(path: Path) -> Iterator[None]:
    """Raise `DiskError` for a full or failing disk. Any other `OSError` is permanent, and propagates."""
    try:
        yield
    except OSError as error:
        if error.errno in _TRANSIENT_ERRNOS:
            raise DiskError(f"cannot write {path}: {error.strerror}") from None
        raise


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_writable(directory: Path, file: Path) -> None:
    """Raise `UserError` unless this user may write to `directory` and `file`."""
    for path in (directory, file):
        if not os.access(path, os.W_OK, effective_ids=True):
            raise UserError(
                f"{path} is read-only for this user, and SQLite writes beside its file even to read it. "
                "Run as the directory's owner, and on a file system that is mounted for writing"
            )


def is_locked(directory: Path) -> bool:
    """Return whether a process holds the lock of `directory`."""
    # NFS gives a shared lock only to a descriptor that is open for reading.
    with suppress(FileNotFoundError), (directory / _LOCK_FILE).open("rb") as file:
        return not _wait_for_lock(file.fileno(), 0, fcntl.LOCK_SH)
    return False


def write_heartbeat(directory: Path) -> None:
    """Set the lock file's modification time, which needs no disk space and no sync."""
    with suppress(OSError):
        os.utime(directory / _LOCK_FILE)


def get_heartbeat_time(directory: Path) -> float | None:
    """Return the time of the last heartbeat, or None until the lock's current holder has written one."""
    return (directory / _LOCK_FILE).stat().st_mtime or None


def acquire_lock(directory: Path) -> int:
    """Lock `directory`, and return the descriptor whose closing releases the lock."""
    descriptor = os.open(directory / _LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o600)
    if not _wait_for_lock(descriptor, timeout_seconds=0.5):  # `is_locked` holds the lock briefly.
        os.close(descriptor)
        raise UserError(f"{directory} is in use by another process")
    with suppress(OSError):
        os.utime(descriptor, (0, 0))
    return descriptor


class WriteLock:
    """An inter-process mutex for the writers of the database at `database_path`. Readers never take it."""

    def __init__(self, database_path: Path) -> None:
        self.path = database_path.absolute().with_name(f"{database_path.name}-lock")
        self._descriptor: int | None = None

    def acquire(self, timeout_seconds: float) -> None:
        """Acquire the lock unless this object holds it. A timeout raises SQLite's own error for a busy database."""
        if self._descriptor is not None:
            return
        with translate_disk_errors(self.path):
            self._descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            if not _wait_for_lock(self._descriptor, timeout_seconds):
                error = sqlite3.OperationalError(f"another process has held {self.path} for {timeout_seconds} s")
                error.sqlite_errorcode = sqlite3.SQLITE_BUSY
                raise error
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Release the lock if this object holds it."""
        if self._descriptor is not None:
            # Closing alone would leave it locked while a forked child has a copy of the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None


def _wait_for_lock(descriptor: int, timeout_seconds: float, operation: int = fcntl.LOCK_EX) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_LOCK_POLL_SECONDS)
