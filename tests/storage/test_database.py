"""Deferred writes, the write-ahead log's size, and the write lock."""

import sqlite3

import pytest

from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.storage.disk import WriteLock, is_transient

INSERT_COUNTER = "INSERT INTO counters VALUES (?, 1)"


@pytest.fixture
def store(tmp_path):
    CoshufflerStore.create(tmp_path, [Identity()])
    with CoshufflerStore(tmp_path) as opened:
        yield opened


def test_deferred_write_is_visible_and_committed(store):
    with store.transaction():
        store._db.defer_write(INSERT_COUNTER, "seen.first")
        assert store.get_counters("seen") == {"first": 1}
        store._db.defer_write(INSERT_COUNTER, "seen.last")
    with CoshufflerStore(store.directory, lock=False) as other:
        assert other.get_counters("seen") == {"first": 1, "last": 1}


def test_failed_transaction_discards_deferred_writes(store):
    def fail():
        with store.transaction():
            store._db.defer_write(INSERT_COUNTER, "seen.first")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with store.transaction():
        assert store.get_counters("seen") == {}


def test_defer_sync_restores_syncing_after_error(store):
    with pytest.raises(KeyError), store.defer_sync():
        raise KeyError
    assert store._db.execute("PRAGMA synchronous").fetchone() == (2,)


def test_wal_of_small_state_stays_small(store):
    with store.defer_sync():
        for index in range(600):  # 9.8 MB without a checkpoint
            store.version = index
    assert (store.directory / "state.db-wal").stat().st_size < 1.2e6


def test_wal_shrinks_after_large_transaction(store):
    store.chain_hash = bytes(12 << 20)
    store.version = 1
    assert (store.directory / "state.db-wal").stat().st_size <= 4 << 20


def is_write_locked(store):
    lock = WriteLock(store.directory / "state.db")
    try:
        lock.acquire(0)
    except sqlite3.OperationalError:
        return True
    lock.release()
    return False


def test_every_write_commit_and_checkpoint_holds_write_lock(store):
    """The automatic checkpoint runs inside the statement that commits."""
    is_locked_during = {}
    store._db.set_trace_callback(lambda sql: is_locked_during.update({sql[:10]: is_write_locked(store)}))
    store.version = 1
    store.increment_counters({"seen.first": 1})
    with store.transaction():
        pass
    store._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert store.version == 1
    assert is_locked_during == {
        **dict.fromkeys(["REPLACE IN", "INSERT INT", "BEGIN IMME", "COMMIT", "PRAGMA wal"], True),
        "SELECT val": False,
    }
    assert not is_write_locked(store)


def test_concurrent_checkpoint_times_out_as_transient_error_while_reads_succeed(store, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.storage.database.BUSY_SECONDS", 0.01)
    with store.transaction(), CoshufflerStore(store.directory, lock=False) as other:
        assert other.version == -1
        with pytest.raises(sqlite3.OperationalError, match="has held") as failure:
            other._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
    assert is_transient(failure.value)


def test_failed_write_releases_write_lock(store):
    with pytest.raises(KeyError), store.transaction():
        raise KeyError
    assert not is_write_locked(store)
    with pytest.raises(sqlite3.OperationalError):
        store._db.execute("DELETE FROM missing")
    assert not is_write_locked(store)
