"""An operator's steps: joining once, and then making or signing each run with a new key."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.deployment.broker.provision import provision_next_run
from shufflefl_mq.deployment.joining.invitations import get_broker_address
from shufflefl_mq.deployment.joining.members import MemberTable, open_member_table
from shufflefl_mq.deployment.joining.membership import OPERATOR_DIRECTORY, Membership
from shufflefl_mq.deployment.keygen import STORE_TYPES, create_party, generate_keys, open_store
from shufflefl_mq.deployment.run_creation import create_run
from shufflefl_mq.deployment.supervisor.lifecycle import stop_programs
from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.parties.runtime import party_files
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, PUBLIC_KEY_FILE
from shufflefl_mq.protocol.federation import Operators
from shufflefl_mq.protocol.keys import is_public_key
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.disk import sync_path
from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE
from shufflefl_mq.storage.store import STATE_FILE
from shufflefl_mq.storage.text_files import write_durably, write_secret

FINGERPRINT_FILE = "fingerprint.txt"
ARCHIVE_DIRECTORY = "runs"
_STAGING_DIRECTORY = Path(OPERATOR_DIRECTORY, "next")

log = get_logger(__name__)


def join_as_operator(directory: Path, membership: Membership, analyzer_fingerprint: str | None) -> str:
    """Introduce the co-shuffler's or the analyzer's operator, and return the fingerprint that it hands over."""
    role, public_key = membership.ticket.role, membership.identity.public_key
    if role is Role.COSHUFFLER:
        analyzer_identity = b""
        with suppress(ValueError):
            analyzer_identity = bytes.fromhex(analyzer_fingerprint or "")
        if not is_public_key(analyzer_identity):
            raise UserError("give --fingerprint: the 64 hex digits that you got directly from the analyzer's operator")
        operators = Operators(bytes.fromhex(membership.ticket.shuffler_identity), public_key, analyzer_identity)
        membership = membership.model_copy(update={"fingerprint": operators.compute_fingerprint()})
    elif role is not Role.ANALYZER or analyzer_fingerprint is not None:
        raise UserError(f"this invitation is for the {role}'s operator, who takes no --fingerprint")
    membership.save_to(directory)
    membership.call_registrar("introduce", run_key=_prepare_next_key(directory, role).hex())
    fingerprint = membership.fingerprint or public_key.hex()
    write_durably(directory / FINGERPRINT_FILE, f"{fingerprint}\n".encode())
    return fingerprint


def sign_next_run(directory: Path, membership: Membership) -> Run:
    """Move the co-shuffler or the analyzer to the current run, if that names its unused key, and sign the run."""
    role, identity = membership.ticket.role, membership.identity
    next_key = _prepare_next_key(directory, role)
    run, offer, initial_model = membership.fetch_run((Role.SHUFFLER,), run_key=next_key.hex())
    if getattr(offer.operators, role) != identity.public_key:
        raise UserError(f"run {run.name} names another operator as the {role}'s. Nothing was signed")
    state_directory, run_key = directory / role, run.get_public_key(role)
    if run_key == next_key:
        staged = directory / _STAGING_DIRECTORY / role
        party_files.write_invitation(staged / INVITATION_FILE, role, [run_key], run, offer.broker)
        if role is Role.ANALYZER:
            write_secret(staged / INITIAL_MODEL_FILE, initial_model)
        stop_programs(directory)
        _activate_staged_directory(directory, role)
    if not state_directory.exists() or _read_public_key(state_directory) != run_key:
        raise UserError(
            f"run {run.name} names another key as the {role}'s, so its creator may hold that key. Nothing was signed; "
            "ask for a new run"
        )
    with open_store(state_directory) as store:
        store.join_run(run)  # A key serves one run, so a second run with this key is rejected.
    stop_programs(directory)
    party_files.write_invitation(state_directory / INVITATION_FILE, role, [run_key], run, offer.broker)
    signature = identity.sign(offer.operators.build_statement(run))
    membership.call_registrar(
        "approve", digest=run.digest, data=signature, run_key=_prepare_next_key(directory, role).hex()
    )
    return run


def create_next_run(directory: Path, membership: Membership, config: Path) -> Run:
    """Make and sign a run from `config`, in place of the last. An unfinished run that all have signed is kept."""
    staging = directory / _STAGING_DIRECTORY
    signature_path = staging / "signature"  # Written last, and deleted last, so an interrupted activation resumes.
    with open_member_table(directory) as members:
        if not signature_path.exists():
            if run := _find_unfinished_run(directory, members):
                log.warning("this run has not ended, so it continues; `shufflefl finish` ends it", run=run.name)
                stop_programs(directory)
                return run
            run = _stage_run(directory, membership, members, config)
            write_secret(signature_path, membership.identity.sign(members.get_operators().build_statement(run)))
        stop_programs(directory)
        # The broker's log keeps the last run's messages, and its database that run's logins.
        shutil.rmtree(directory / "broker" / "data", ignore_errors=True)
        for role in WORKERS:
            if (staging / role).exists():
                _activate_staged_directory(directory, role)
        run = party_files.read_invitation(directory / Role.SHUFFLER / INVITATION_FILE).run
        members.update_member(
            members.get_operator_members()[0], digest=run.digest, approval=signature_path.read_bytes()
        )
    signature_path.unlink()
    return run


def _find_unfinished_run(directory: Path, members: MemberTable) -> Run | None:
    if not (directory / Role.SHUFFLER / STATE_FILE).exists():
        return None
    with open_store(directory / Role.SHUFFLER) as store:
        run = party_files.load_validated_invitation(store).run
        return run if all(members.get_signatures(run.digest)) and not store.is_finished else None


def _stage_run(directory: Path, membership: Membership, members: MemberTable, config: Path) -> Run:
    staging, settings = directory / _STAGING_DIRECTORY, UserSettings(config).resolve_settings()
    if settings.privacy.has_one_shuffler or settings.privacy.colluding != "all":
        raise UserError(f'{config}: a run without two shufflers and colluding = "all" needs `init` and `enroll`')
    operators = members.get_operator_members()
    shutil.rmtree(staging, ignore_errors=True)
    _prepare_next_key(directory, Role.SHUFFLER)
    for operator in operators[1:]:
        party_files.write_public_keys(
            staging / operator.role / PUBLIC_KEY_FILE, Role(operator.role), [operator.public_keys]
        )
    key_count = sum(site.key_limit for site in members.select_members(role=Role.CLIENT, is_revoked=False))
    provision = partial(provision_next_run, directory / "broker", get_broker_address(directory, membership))
    user_settings = UserSettings(config, {"clients": settings.clients or key_count or None})
    return create_run(user_settings, staging, {}, provision=provision)


def _prepare_next_key(directory: Path, role: Role) -> bytes:
    """Return the key for the next run. It is made ahead, so that no operator waits for another."""
    if not ((state_directory := directory / _STAGING_DIRECTORY / role) / PUBLIC_KEY_FILE).exists():
        shutil.rmtree(state_directory, ignore_errors=True)
        create_party(role, state_directory, generate_keys(role))
    return _read_public_key(state_directory)


def _read_public_key(state_directory: Path) -> bytes:
    with open_store(state_directory) as store:
        return store.get_public_keys()[0]


def _activate_staged_directory(directory: Path, role: Role) -> None:
    """Archive the directory of `role`, with a shuffler's secrets erased, and move the staged one to its path."""
    if (current := directory / role).exists():
        if (current / STATE_FILE).exists():
            with STORE_TYPES[role](current) as store:
                if isinstance(store, ForwardingStore):
                    store.erase_secrets()
        archive = directory / ARCHIVE_DIRECTORY / party_files.read_invitation(current / INVITATION_FILE).run.name
        archive.mkdir(parents=True, exist_ok=True)
        current.rename(archive / role)
    (directory / _STAGING_DIRECTORY / role).rename(current)
    sync_path(directory)
