"""A shuffler's registry of enrolled keys, with the model versions on which each has reported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.database import IN_JSON_ARRAY, Database, to_json_array

REGISTRY_TABLE = """
CREATE TABLE roster (
    client INTEGER PRIMARY KEY, public BLOB NOT NULL UNIQUE, shared_key BLOB NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0, seen BLOB NOT NULL DEFAULT x'', taken INTEGER NOT NULL DEFAULT 0,
    fleet INTEGER, -- The key group: keys that were enrolled from one file.
    same_as INTEGER -- For a key alias, which only format 1 could enrol, the key's first entry.
);
CREATE UNIQUE INDEX one_entry_a_key ON roster (shared_key) WHERE same_as IS NULL;
CREATE INDEX revoked ON roster (client) WHERE revoked;
"""

_MAX_KEYS_PER_QUERY = 500

type EntryLookup = Callable[[bytes], RegistryEntry]
"""Returns a public key's entry, or raises `MessageRejectedError`. The aliases of a key share one entry."""


@dataclass(slots=True)
class RegistryEntry:
    """One enrolled key."""

    client: int
    public_key: bytes
    shared_key: bytes
    version_bitmap: int  # Bit v is set once a report on version v is received: compact, and exact in any order.

    def has_reported(self, version: int) -> bool:
        """Return whether a report on `version` has been received."""
        return bool(self.version_bitmap >> version & 1)

    def validate_report(self, version: int, run: Run) -> None:
        """Raise `MessageRejectedError` unless this key may report on `version`."""
        if version >= run.max_version:
            raise MessageRejectedError("out_of_range")
        if self.has_reported(version):
            raise MessageRejectedError("duplicate")
        if self.version_bitmap.bit_count() >= run.policy.reports:
            raise MessageRejectedError("over_budget")


class ClientRegistry:
    """The `roster` table of a store. Writes run inside the store's transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def enroll_keys(self, key_pairs: Sequence[tuple[bytes, bytes]]) -> int:
        """Enrol one file's (public key, shared key) pairs, and return how many are new. Revocations persist."""
        new_group = self._db.query_scalar("SELECT coalesce(max(client), 0) + 1 FROM roster")
        statement = f"INSERT OR IGNORE INTO roster (public, shared_key, fleet) VALUES (?, ?, {new_group:d})"
        new_count, groups = self._db.executemany(statement, key_pairs).rowcount, set()
        for public_key, _ in key_pairs if new_count < len(key_pairs) else ():
            # Two Ed25519 keys can map to one X25519 key. Either would then open the same client's reports.
            if not (row := self._db.execute("SELECT fleet FROM roster WHERE public = ?", (public_key,)).fetchone()):
                raise UserError(
                    f"{public_key.hex()} is an alias of another key, so one client's report could be counted twice; "
                    "nothing was enrolled. `shufflefl keygen` never creates an alias: find out who sent each key"
                )
            groups.add(row[0])
        if len(groups := groups - {None}) > 1:  # Files that share a key have one owner.
            statement = f"UPDATE roster SET fleet = ? WHERE fleet {IN_JSON_ARRAY}"
            self._db.execute(statement, (min(groups), to_json_array(groups)))
        return new_count

    def get_key_group_sizes(self) -> list[int]:
        """Return the sizes of the two largest key groups. A revoked key counts, since it may have been in a batch."""
        query = "SELECT count(*) FROM roster GROUP BY fleet ORDER BY 1 DESC LIMIT 2"
        return [size for (size,) in self._db.execute(query)]

    def get_shared_keys(self, public_keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the shared key of each enrolled key in `public_keys`, revoked or not."""
        return dict(self._select_by_keys("SELECT public, shared_key FROM roster WHERE public", public_keys))

    def revoke_key(self, public_key: bytes) -> bool:
        """Revoke `public_key`, and return whether it is enrolled."""
        return self._db.execute("UPDATE roster SET revoked = 1 WHERE public = ?", (public_key,)).rowcount == 1

    def get_revoked_clients(self) -> set[int]:
        """Return the ids of the revoked clients."""
        return {client for (client,) in self._db.execute("SELECT client FROM roster WHERE revoked")}

    def get_revoked_keys(self) -> set[bytes]:
        """Return the public keys of the revoked clients."""
        return {public_key for (public_key,) in self._db.execute("SELECT public FROM roster WHERE revoked")}

    def prefetch_entries(self, expected_keys: Iterable[bytes]) -> EntryLookup:
        """Return a lookup that is valid for this transaction, after reading `expected_keys` in bulk."""
        query = (
            "SELECT named.public, named.revoked, first.client, first.shared_key, first.seen FROM roster named "
            "JOIN roster first ON first.client = coalesce(named.same_as, named.client) WHERE named.public"
        )
        entries_by_client: dict[int, RegistryEntry] = {}
        cache: dict[bytes, RegistryEntry | str] = {}

        def load_entries(public_keys: list[bytes]) -> None:
            cache.update(dict.fromkeys(public_keys, "unknown_key"))
            for public_key, is_revoked, client, shared_key, bitmap in self._select_by_keys(query, public_keys):
                entry = RegistryEntry(client, public_key, shared_key, int.from_bytes(bitmap))
                cache[public_key] = "revoked_key" if is_revoked else entries_by_client.setdefault(client, entry)

        def get_entry(public_key: bytes) -> RegistryEntry:
            if public_key not in cache:
                load_entries([public_key])
            if isinstance(entry := cache[public_key], str):
                raise MessageRejectedError(entry)
            return entry

        load_entries(list(expected_keys))
        return get_entry

    def record_report(self, entry: RegistryEntry, version: int) -> None:
        """Mark `version` as reported, in `entry` and in the table."""
        entry.version_bitmap = bitmap = entry.version_bitmap | 1 << version
        values = bitmap.to_bytes((bitmap.bit_length() + 7) // 8), bitmap.bit_count(), entry.client
        self._db.defer_write("UPDATE roster SET seen = ?, taken = ? WHERE client = ?", *values)

    def erase_shared_keys(self) -> None:
        """Overwrite each shared key with its public key, which keeps the column's unique index valid."""
        self._db.execute("UPDATE roster SET shared_key = public WHERE shared_key != public")

    def get_report_counts(self) -> dict[bytes, int]:
        """Return the number of reports received from each public key."""
        return dict(self._db.execute("SELECT public, taken FROM roster"))

    def _select_by_keys(self, query: str, public_keys: Sequence[bytes]) -> Iterator[Any]:
        for keys in batched(public_keys, _MAX_KEYS_PER_QUERY, strict=False):
            yield from self._db.execute(f"{query} IN ({','.join('?' * len(keys))})", keys).fetchall()
