"""The files beside a party's store: its public keys, its invitation and a client's confirmation."""

from contextlib import suppress
from pathlib import Path

import tomli_w

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import BrokerCredentials, Confirmation, Invitation, Login
from shufflefl_mq.protocol.keys import KEY_BYTES, compute_fingerprint, is_public_key
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.store import STATE_FILE, Store
from shufflefl_mq.storage.text_files import read_text, read_toml, write_durably, write_secret

PUBLIC_KEY_FILE = "public.key"
INVITATION_FILE = "invitation.toml"
CONFIRMATION_FILE = "confirmation.toml"

_KEY_FORMAT = "shufflefl-1"
_MAX_KEY_FILE_BYTES = 128 << 20


def find_state_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a state directory, or else the state directories directly under it."""
    if (directory / STATE_FILE).exists():
        return [directory]
    if directories := sorted(path.parent for path in directory.glob(f"*/{STATE_FILE}")):
        return directories
    raise UserError(f"there is no run in {directory.resolve()}; name its directory with --dir")


def write_public_keys(path: Path, role: Role, public_keys: list[bytes]) -> None:
    """Write one line for each of `public_keys`."""
    write_durably(path, "".join(f"{_KEY_FORMAT} {role} {key.hex()}\n" for key in public_keys).encode())


def read_public_keys(path: Path, role: Role) -> list[bytes]:
    """Read the public keys of `role`: exactly one for a worker, and at least one for clients."""
    keys = []
    for line_number, line in enumerate(read_text(path, _MAX_KEY_FILE_BYTES).split("\n"), 1):
        words = line.partition("#")[0].lower().split()
        if len(words) == 3 and words[0] == _KEY_FORMAT and words[1] in set(Role) - {role}:
            raise UserError(f"{path} holds the key of the {words[1]}, where that of the {role} is needed")
        if words:
            keys.append(parse_key(words[2] if words[:-1] == [_KEY_FORMAT, role] else "", f"{path}, line {line_number}"))
    if not keys or (role.is_worker and len(keys) > 1):
        raise UserError(f"{path} holds {len(keys)} keys; it must be the {PUBLIC_KEY_FILE} of the {role}")
    return keys


def parse_key(text: str, source: str) -> bytes:
    """Parse a public key from hexadecimal `text`. An error names `source`."""
    with suppress(ValueError):
        if is_public_key(public_key := bytes.fromhex(text)):
            return public_key
    raise UserError(f"{source}: not a public key, which reads `{_KEY_FORMAT} ROLE` and {2 * KEY_BYTES} hex digits")


def write_invitation(
    path: Path,
    role: Role,
    public_keys: list[bytes],
    run: Run,
    broker: BrokerCredentials,
    client_login: Login | None = None,
) -> None:
    """Write the invitation to `run` for the holder of `public_keys`, readable only by its owner."""
    holder, digest = compute_fingerprint(public_keys), run.digest.hex()
    invitation = Invitation(
        format=1, role=role, holder=holder, digest=digest, broker=broker, client_login=client_login, run=run
    )
    comment = f"# An invitation to run {run.name}. It holds a broker password: keep it private.\n"
    write_secret(path, (comment + tomli_w.dumps(invitation.to_table(), multiline_strings=True)).encode())


def write_confirmation(path: Path, public_keys: list[bytes], run: Run) -> None:
    """Write the co-shuffler's confirmation of `run` for the holder of `public_keys`."""
    confirmation = Confirmation(format=1, holder=compute_fingerprint(public_keys), digest=run.digest.hex())
    comment = f"# The co-shuffler's confirmation of run {run.name}. Take it only from the co-shuffler's operator.\n"
    write_secret(path, (comment + tomli_w.dumps(confirmation.model_dump())).encode())


def read_invitation(path: Path) -> Invitation:
    """Read and validate the invitation at `path`."""
    return Invitation.parse(read_toml(path), str(path))


def load_validated_invitation(store: Store) -> Invitation:
    """Read the invitation beside `store`, and check that it is for that party's role and keys."""
    path = store.directory / INVITATION_FILE
    if not path.exists():
        command = "enroll" if store.ROLE == Role.CLIENT else "init"
        raise UserError(f"there is no {path}; put there the invitation that `shufflefl {command}` wrote")
    invitation = read_invitation(path)
    if invitation.role != store.ROLE:
        raise UserError(f"{path} invites the {invitation.role}, but {store.directory} is the {store.ROLE}'s")
    if invitation.holder != compute_fingerprint(store.get_public_keys()):
        raise UserError(
            f"{path} is for other keys than those in {store.directory}. "
            "A party that has lost its state cannot rejoin its run with a new key"
        )
    if store.ROLE.is_worker and store.ROLE not in invitation.run.workers:
        raise UserError(f"{path} is for a run that has no {store.ROLE}")
    # Otherwise the run's creator could make clients encrypt their reports to a key that it controls.
    if store.ROLE.is_worker and invitation.run.get_public_key(store.ROLE) != store.get_public_keys()[0]:
        raise UserError(f"{path} names another key as the {store.ROLE}'s; ask for the invitation again")
    return invitation
