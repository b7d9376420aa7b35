"""State directories on read-only and NFS file systems."""

import errno
import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.storage.disk import is_locked


@contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("read_only", "lock"), [(".", True), (".", False), ("state.db", True)])
def test_read_only_directory_is_named_in_error(read_only, lock):
    with without_privileges(), tempfile.TemporaryDirectory(dir="/tmp") as name:
        Ledger.create(Path(name), [Identity()])
        Path(name, read_only).chmod(0o500)
        with pytest.raises(UserError, match="read-only for this user"):
            Ledger(Path(name), lock=lock)


def test_locks_work_with_nfs_semantics(tmp_path, monkeypatch):
    """flock(2): NFS requires a descriptor open for reading for a shared lock, and for writing for an exclusive one."""
    flock = fcntl.flock

    def nfs_flock(descriptor, operation):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if mode == (os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    Ledger.create(tmp_path, [Identity()])
    assert not is_locked(tmp_path)
    with Ledger(tmp_path):
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)
