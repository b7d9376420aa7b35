"""Migrations from each released format of `state.db` to the next. Their SQL is frozen: never import live schemas."""

import hashlib
import sqlite3
from collections.abc import Callable
from itertools import groupby

from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.database import Database

FORMAT_VERSION = 3


def migrate_database(db: Database, role: Role) -> None:
    """Upgrade `db` to `FORMAT_VERSION` in one transaction, so that a crash leaves the old format intact."""
    with db.transaction():
        for version in range(get_format_version(db), FORMAT_VERSION):
            if migrate := _MIGRATIONS[version].get(role):
                migrate(db)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def get_format_version(db: sqlite3.Connection) -> int:
    """Return the format version stored in `db`."""
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate_shuffler_v1(db: sqlite3.Connection) -> None:
    for statement in (
        "ALTER TABLE roster ADD COLUMN fleet INTEGER",
        "ALTER TABLE roster ADD COLUMN same_as INTEGER",
        "ALTER TABLE held ADD COLUMN nonce BLOB",
        "CREATE TABLE chosen (arrival INTEGER PRIMARY KEY)",
        "CREATE TABLE later_bands (arrival INTEGER NOT NULL, band INTEGER NOT NULL, row BLOB NOT NULL, "
        "UNIQUE (arrival, band))",
        "CREATE TABLE manifest (payload BLOB NOT NULL, voided TEXT NOT NULL)",
        "CREATE TABLE fingerprints (version INTEGER NOT NULL, client INTEGER NOT NULL, fingerprint BLOB NOT NULL, "
        "PRIMARY KEY (version, client)) WITHOUT ROWID",
        "CREATE TABLE copied_keys (client INTEGER PRIMARY KEY)",
        "CREATE TABLE spent_keys (client INTEGER PRIMARY KEY)",
    ):
        db.execute(statement)
    _merge_key_aliases(db)
    db.execute("CREATE UNIQUE INDEX one_entry_a_key ON roster (shared_key) WHERE same_as IS NULL")


def _merge_key_aliases(db: sqlite3.Connection) -> None:
    """Format 1 could enrol two aliases of one key. Either may be the owner's, so both stay and share one entry."""
    aliases = db.execute(
        "SELECT shared_key, client, seen FROM roster "
        "WHERE shared_key IN (SELECT shared_key FROM roster GROUP BY 1 HAVING count(*) > 1) ORDER BY 1, 2"
    ).fetchall()
    for _, entries in groupby(aliases, key=lambda entry: entry[0]):
        (_, first, first_bitmap), *later_entries = entries
        versions = int.from_bytes(first_bitmap)
        for _, alias, alias_bitmap in later_entries:
            versions |= int.from_bytes(alias_bitmap)
            db.execute("UPDATE roster SET same_as = ?, seen = x'', taken = 0 WHERE client = ?", (first, alias))
            db.execute("UPDATE held SET client = ? WHERE client = ?", (first, alias))
            # A pending report on a version that both aliases have used may be a copy of one already forwarded.
            repeated = int.from_bytes(first_bitmap) & int.from_bytes(alias_bitmap)
            pending = db.execute("SELECT arrival, version FROM held WHERE client = ?", (first,)).fetchall()
            copies = [(arrival,) for arrival, version in pending if repeated >> version & 1]
            db.executemany("DELETE FROM held WHERE arrival = ?", copies)
            increment = "INSERT INTO counters VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET value = value + 1"
            db.executemany(increment, [("dropped.twin_key",)] * len(copies))
        merged = versions.to_bytes((versions.bit_length() + 7) // 8)
        db.execute("UPDATE roster SET seen = ?, taken = ? WHERE client = ?", (merged, versions.bit_count(), first))


def _migrate_analyzer_v1(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE share_headers (sender BLOB PRIMARY KEY, number INTEGER NOT NULL, header BLOB NOT NULL)")
    db.execute("CREATE TABLE slabs (position INTEGER PRIMARY KEY, sender BLOB, data BLOB NOT NULL)")
    db.execute("ALTER TABLE rounds ADD COLUMN readings TEXT")


def _migrate_ledger_v1(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE accounts ADD COLUMN coshuffler_key BLOB")
    db.execute("CREATE TABLE confirmed (id INTEGER PRIMARY KEY)")
    db.execute("CREATE INDEX outbox_by_client ON outbox (client)")
    db.execute(
        "CREATE TABLE persons (client INTEGER PRIMARY KEY, tag BLOB NOT NULL UNIQUE, rounded_tags BLOB NOT NULL)"
    )
    db.execute(
        "CREATE TABLE past_runs (position INTEGER PRIMARY KEY, run TEXT NOT NULL, preferences TEXT NOT NULL, "
        "curves TEXT NOT NULL, trusts_shuffler INTEGER NOT NULL)"
    )
    for (run,) in db.execute("SELECT value FROM facts WHERE name = 'run'").fetchall():
        db.execute("INSERT INTO facts VALUES ('format_1_digest', ?)", (hashlib.sha256(run.encode()).digest(),))


_MIGRATIONS: dict[int, dict[Role, Callable[[sqlite3.Connection], None]]] = {
    1: {Role.SHUFFLER: _migrate_shuffler_v1, Role.ANALYZER: _migrate_analyzer_v1, Role.CLIENT: _migrate_ledger_v1},
    # A ledger of format 3 can hold a delta and Renyi orders, which a reader of format 2 would ignore.
    2: {},
}
