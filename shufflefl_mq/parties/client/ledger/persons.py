"""Which key belongs to which person. An assigned key is never reassigned."""

import hashlib
import secrets
import sqlite3
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shufflefl_mq.storage.database import IN_JSON_ARRAY, to_json_array
from shufflefl_mq.tabular.ids import list_rounded_ids

PERSONS_TABLE = """
CREATE TABLE persons (client INTEGER PRIMARY KEY, tag BLOB NOT NULL UNIQUE, rounded_tags BLOB NOT NULL);
"""

# From this many removed persons, a change of id format is far likelier than a replacement of every person.
_ID_CHANGE_THRESHOLD = 10
_TAG_BYTES = 16


class KeyBinding(NamedTuple):
    """The key index of each person who is in the data now."""

    keys: dict[str, int]
    added_ids: list[str]  # Those of `keys` that take an unassigned key.
    keyless_person_count: int  # New persons for whom no key is left.
    removed_keys: list[int]  # Keys whose persons are not in the data.
    unassigned_key_count: int
    # Neither of the next two withholds a key, or one person's key would depend on the other persons.
    ids_have_changed: bool  # Every id is new.
    rounded_id_count: int = 0  # New ids that equal a removed id, except for rounding.
    renamed_ids: Collection[str] = ()  # Those of `keys` that are stored under an id as an earlier release read it.


def bind_keys(existing_keys: Mapping[str, int | None], assigned_keys: Collection[int], key_count: int) -> KeyBinding:
    """Give unassigned keys, while they last, to the persons whose entry in `existing_keys` is None."""
    keys = {person: key for person, key in existing_keys.items() if key is not None}
    new_ids = [person for person, key in existing_keys.items() if key is None]
    removed_keys = sorted(set(assigned_keys).difference(keys.values()))
    ids_have_changed = bool(new_ids) and not keys and len(removed_keys) >= _ID_CHANGE_THRESHOLD
    unassigned_keys = sorted(set(range(key_count)).difference(assigned_keys))
    added_ids = new_ids[: len(unassigned_keys)]
    # At random, so that a key's index in the key file reveals nothing of its person's index in the table.
    keys.update(zip(added_ids, secrets.SystemRandom().sample(unassigned_keys, len(added_ids)), strict=True))
    keyless_count, unassigned_count = len(new_ids) - len(added_ids), len(unassigned_keys) - len(added_ids)
    return KeyBinding(keys, added_ids, keyless_count, removed_keys, unassigned_count, ids_have_changed)


class PersonIndex:
    """The persons table of a ledger. It holds keyed hashes, not ids. Changes run inside the ledger's transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        (seed,) = db.execute("SELECT seed FROM keys WHERE id = 0").fetchone()
        self._hash = hashlib.blake2b(key=seed, person=b"shufflefl person", digest_size=_TAG_BYTES)

    def compute_binding(
        self, ids: Collection[str], key_count: int, *, reset: bool, legacy_ids: Mapping[str, str] | None = None
    ) -> KeyBinding:
        """Return the binding for `ids`, without storing it. `reset` ignores the earlier assignments."""
        rows = [] if reset else self._db.execute("SELECT tag, client, rounded_tags FROM persons").fetchall()
        key_by_tag, compute_tag = {tag: client for tag, client, _ in rows}, self._compute_tag
        # Sorted by tag, so that no cell decides, through the row order, who gets the last unassigned key.
        keys = {person: key_by_tag.get(tag) for tag, person in sorted((compute_tag(person), person) for person in ids)}
        renamed = {
            person: key
            for person, legacy_id in (legacy_ids or {}).items()
            if keys.get(person, 0) is None
            and legacy_id not in keys
            and (key := key_by_tag.get(compute_tag(legacy_id))) is not None
        }
        keys |= renamed
        present_keys = set(keys.values())
        removed = {tag: rounded_tags for tag, client, rounded_tags in rows if client not in present_keys}
        removed_rounded = {tag for tags in removed.values() for tag in (tags[:_TAG_BYTES], tags[_TAG_BYTES:])}
        rounded_id_count = sum(
            compute_tag(person) in removed_rounded or any(compute_tag(rounded) in removed for rounded in rounded_ids)
            for person, key in keys.items()
            if key is None and (rounded_ids := list_rounded_ids(person))
        )
        binding = bind_keys(keys, key_by_tag.values(), key_count)
        return binding._replace(rounded_id_count=rounded_id_count, renamed_ids=list(renamed))

    def save_binding(self, binding: KeyBinding, *, reset: bool) -> None:
        """Store the added and renamed ids of `binding`. `reset` first deletes the earlier assignments."""
        if reset:
            self._db.execute("DELETE FROM persons")
        renamed_keys = to_json_array(binding.keys[person] for person in binding.renamed_ids)
        self._db.execute(f"DELETE FROM persons WHERE client {IN_JSON_ARRAY}", (renamed_keys,))
        for person in (*binding.added_ids, *binding.renamed_ids):
            rounded_tags = b"".join(map(self._compute_tag, list_rounded_ids(person)))
            row = binding.keys[person], self._compute_tag(person), rounded_tags
            self._db.execute("INSERT INTO persons VALUES (?, ?, ?)", row)

    def find_key_index(self, person: str) -> int | None:
        """Return the index of the key that is bound to the id `person`, if there is one."""
        row = self._db.execute("SELECT client FROM persons WHERE tag = ?", (self._compute_tag(person),)).fetchone()
        return None if row is None else int(row[0])

    def _compute_tag(self, person: str) -> bytes:
        tag = self._hash.copy()
        tag.update(person.encode())
        return tag.digest()
