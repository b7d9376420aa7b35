"""Creation of a party's keys and state directory, and access to the store of any role."""

from collections.abc import Sequence
from pathlib import Path

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.runtime.party_files import PUBLIC_KEY_FILE, write_public_keys
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import sync_path
from shufflefl_mq.storage.store import Store, read_role

STORE_TYPES: dict[Role, type[Store]] = {
    store_type.ROLE: store_type for store_type in (ShufflerStore, CoshufflerStore, AnalyzerStore, Ledger)
}
MAX_KEYS = 1_000_000


def generate_keys(role: Role, count: int = 1) -> list[Identity]:
    """Generate `count` new identities for `role`."""
    if not 1 <= count <= (MAX_KEYS if role == Role.CLIENT else 1):
        raise UserError(f"count must be from 1 to {MAX_KEYS:,} for clients, and 1 for a worker; got {count}")
    return [Identity() for _ in range(count)]


def create_party(role: Role, state_directory: Path, keys: Sequence[Identity]) -> None:
    """Create a party's state directory. Only its file of public keys ever has to leave it."""
    STORE_TYPES[role].create(state_directory, keys)
    write_public_keys(state_directory / PUBLIC_KEY_FILE, role, [key.public_key for key in keys])
    sync_path(state_directory.parent)


def open_store(directory: Path) -> Store:
    """Open the store of any role without its lock, so a running worker is not disturbed."""
    return STORE_TYPES[read_role(directory)](directory, lock=False)
