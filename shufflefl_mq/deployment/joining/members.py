"""The table of invitations, and of the members that used them, which the shuffler's operator keeps."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from shufflefl_mq.deployment.joining.membership import OPERATOR_DIRECTORY
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.federation import Operators
from shufflefl_mq.protocol.keys import KEY_BYTES
from shufflefl_mq.protocol.roles import WORKERS
from shufflefl_mq.storage.database import BUSY_SECONDS

_FORMAT_VERSION = 1
_TABLE = f"""
CREATE TABLE IF NOT EXISTS members (
    name TEXT PRIMARY KEY, role TEXT NOT NULL, token TEXT NOT NULL UNIQUE, key_limit INTEGER NOT NULL,
    is_revoked INTEGER NOT NULL, identity BLOB NOT NULL, digest BLOB NOT NULL, approval BLOB NOT NULL,
    is_confirmed INTEGER NOT NULL, public_keys BLOB NOT NULL
);
PRAGMA user_version = {_FORMAT_VERSION};
"""


class Member(NamedTuple):
    """One invitation. An operator's `name` is its role."""

    name: str
    role: str
    token: str
    key_limit: int = 1
    is_revoked: bool = False
    identity: bytes = b""  # Set by the first use, after which no other identity can use the invitation.
    digest: bytes = b""  # Of the run that an operator has signed, or in which the shuffler has enrolled a site.
    approval: bytes = b""  # An operator's signature, or the hash of a site's enrolled keys.
    is_confirmed: bool = False  # Whether the co-shuffler has enrolled those keys too.
    public_keys: bytes = b""  # A site's keys, or an operator's key for the next run.


class MemberTable:
    """The members. Each change is one durable statement, so commands may run beside the registrar."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def select_members(self, **values: object) -> Iterator[Member]:
        """Yield the members whose columns equal `values`. A change inside the loop needs `find_member` instead."""
        condition = " AND ".join(f"{column} = :{column}" for column in values)
        return map(Member._make, self._db.execute(f"SELECT * FROM members WHERE {condition}", values))

    def find_member(self, **values: object) -> Member | None:
        """Return the first member whose columns equal `values`."""
        return next(self.select_members(**values), None)

    def add_member(self, member: Member) -> Member:
        """Store `member`, in place of any with its name, and return it."""
        self._db.execute(f"REPLACE INTO members VALUES ({','.join('?' * len(member))})", member)
        return member

    def update_member(self, member: Member, **values: object) -> None:
        """Set the columns in `values`, unless the invitation of `member` has been replaced."""
        assignments = ", ".join(f"{column} = :{column}" for column in values)
        self._db.execute(f"UPDATE members SET {assignments} WHERE token = :token", values | {"token": member.token})

    def get_operator_members(self) -> list[Member]:
        """Return the three operators in the order of `WORKERS`, or raise `UserError` if one has not joined."""
        operators = []
        for role in WORKERS:
            if not (member := self.find_member(name=role, is_revoked=False)) or not member.identity:
                raise UserError(f"the {role}'s operator has not joined. It needs `shufflefl invite {role}`'s file")
            operators.append(member)
        return operators

    def get_operators(self) -> Operators:
        """Return the operators' identities."""
        return Operators(*(member.identity for member in self.get_operator_members()))

    def get_signatures(self, digest: bytes) -> tuple[bytes, ...]:
        """Return each operator's signature of the run with `digest`, which is empty until it has signed."""
        return tuple(member.approval if member.digest == digest else b"" for member in self.get_operator_members())


@contextmanager
def open_member_table(directory: Path) -> Iterator[MemberTable]:
    """Open the table under the run directory `directory`, and create it if necessary."""
    if not (path := directory / OPERATOR_DIRECTORY / "members.db").exists():
        path.touch(0o600)
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS, autocommit=True)) as db:
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > _FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, but this release reads up to {_FORMAT_VERSION}; upgrade it")
        if not version:
            db.executescript(_TABLE)
        yield MemberTable(db)


def split_keys(data: bytes) -> list[bytes]:
    """Split concatenated public keys."""
    return [data[start : start + KEY_BYTES] for start in range(0, len(data), KEY_BYTES)]
