"""Enrolment and revocation of client keys. Both work while the shuffler runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.parties.runtime import party_files
from shufflefl_mq.parties.runtime.party_files import CONFIRMATION_FILE, INVITATION_FILE, PUBLIC_KEY_FILE
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.invitation import BrokerCredentials, Invitation
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.store import read_role

type RoleCredentials = Mapping[Role, BrokerCredentials]


def enroll_clients(
    state_directory: Path,
    key_files: Sequence[Path],
    analyzer_key: Path | None = None,
    *,
    check_group_sizes: bool = True,
) -> tuple[int, list[Path]]:
    """Enrol `key_files`. Return the number of new keys, and the invitation or confirmation written for each file."""
    keys = {path: party_files.read_public_keys(path, Role.CLIENT) for path in key_files}
    with _open_forwarding_store(state_directory) as store:
        invitation, is_coshuffler = party_files.load_validated_invitation(store), store.ROLE is Role.COSHUFFLER
        is_creator = isinstance(store, ShufflerStore) and store.created_run_digest == invitation.run.digest
        if analyzer_key is not None or (invitation.run.coshuffler and not is_creator):
            default_path = state_directory.absolute().parent / Role.ANALYZER / PUBLIC_KEY_FILE
            _check_analyzer_key(invitation.run, analyzer_key or default_path)
        if is_coshuffler:
            store.join_run(invitation.run)  # A confirmation binds the co-shuffler to this run permanently.
        elif invitation.client_login is None:
            raise UserError(f"{state_directory / INVITATION_FILE} has lost its [client_login]; ask for it again")
        revoked_keys = store.registry.get_revoked_keys()
        for path, public_keys in keys.items():
            # A new invitation would disclose the login that was renewed to exclude this client.
            if revoked_keys.issuperset(public_keys):
                raise UserError(f"{path} is revoked permanently; nothing was enrolled. Omit that file")
        # Runs of wire version 1 have no limit on the size of a key group.
        colluding = invitation.run.policy.colluding if check_group_sizes and invitation.run.wire_version > 1 else "all"
        max_group_size = None if colluding == "all" else max(1, colluding)
        new_count = enroll_keys(store, list(keys.values()), max_group_size=max_group_size)
    if not is_coshuffler:
        return new_count, invite_clients(invitation, keys)
    for path, public_keys in keys.items():
        party_files.write_confirmation(_get_sibling_path(path, CONFIRMATION_FILE), public_keys, invitation.run)
    return new_count, [_get_sibling_path(path, CONFIRMATION_FILE) for path in keys]


def invite_clients(shuffler_invitation: Invitation, keys: Mapping[Path, list[bytes]]) -> list[Path]:
    """Write an invitation beside each key file in `keys`, and return the invitations' paths."""
    credentials = shuffler_invitation.broker.model_copy(update={"login": shuffler_invitation.client_login})
    paths = [_get_sibling_path(path, INVITATION_FILE) for path in keys]
    for path, public_keys in zip(paths, keys.values(), strict=True):
        party_files.write_invitation(path, Role.CLIENT, public_keys, shuffler_invitation.run, credentials)
    return paths


def write_worker_invitations(run_directory: Path, run: Run, credentials: RoleCredentials) -> list[Path]:
    """Write each worker's invitation into its directory, and return the paths."""
    paths = {role: run_directory / role / INVITATION_FILE for role in run.workers}
    for role, path in paths.items():
        # The shuffler's operator invites the clients, so it needs their login.
        client_login = credentials[Role.CLIENT].login if role is Role.SHUFFLER else None
        party_files.write_invitation(path, role, [run.get_public_key(role)], run, credentials[role], client_login)
    return list(paths.values())


def _get_sibling_path(key_file: Path, name: str) -> Path:
    return key_file.with_name(name if key_file.name == PUBLIC_KEY_FILE else f"{key_file.name}.{name}")


def enroll_keys(
    store: ForwardingStore, key_groups: Sequence[Sequence[bytes]], *, max_group_size: int | None = None
) -> int:
    """Enrol atomically, and return the number of new keys. A group above `max_group_size` must be the only one."""
    identity = store.get_identity()
    # Key derivation is slow, so it precedes the transaction, which blocks a running shuffler.
    pairs = [[(key, identity.derive_shared_key(key)) for key in group] for group in key_groups]
    with store.transaction():
        store.get_identity()  # Raises if the secrets were erased meanwhile: `pairs` would outlast that erasure.
        new_count = sum(map(store.registry.enroll_keys, pairs))
        max_size, *other_sizes = store.registry.get_key_group_sizes()
        if other_sizes and max_group_size is not None and max_size > max_group_size:
            raise UserError(
                f"colluding: one key file holds {max_size:,} keys, which is more than this run's `colluding` allows "
                "for. Its holder knows those rows, so the other clients' budgets would not hold against it. "
                f'Nothing was enrolled; make a run with colluding = {max_size}, or "all", under [privacy]'
            )
    return new_count


def revoke_keys(state_directory: Path, key: str) -> int:
    """Revoke `key`, a file of public keys or one key in hex, and return the number of keys revoked."""
    if Path(key).exists():
        public_keys = party_files.read_public_keys(Path(key), Role.CLIENT)
    else:
        public_keys = [party_files.parse_key(key, f"{key} is no file, and")]
    with _open_forwarding_store(state_directory) as store, store.transaction():
        for public_key in public_keys:
            if not store.registry.revoke_key(public_key):
                raise UserError(f"{public_key.hex()} is not enrolled in {state_directory}; nothing was revoked")
    return len(public_keys)


def _open_forwarding_store(directory: Path) -> ForwardingStore:
    return (CoshufflerStore if read_role(directory) is Role.COSHUFFLER else ShufflerStore)(directory, lock=False)


def _check_analyzer_key(run: Run, path: Path) -> None:
    """Compare with `path`, because the run's creator could have substituted its own key for the analyzer's."""
    if not path.exists():
        raise UserError(
            f"there is no {path}. Obtain the analyzer's {PUBLIC_KEY_FILE} directly from its operator, "
            "and name it with --analyzer"
        )
    if party_files.read_public_keys(path, Role.ANALYZER) != [run.get_public_key(Role.ANALYZER)]:
        raise UserError(
            f"the run names another key as the analyzer's than the one in {path}, so its creator may hold that key. "
            "Nothing was enrolled; ask for a run with the right key"
        )
