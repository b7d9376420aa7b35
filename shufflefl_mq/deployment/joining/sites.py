"""`join`: a party's first use of an invitation, and a site's enrolment in each run."""

import time
from pathlib import Path

from shufflefl_mq.deployment.joining.membership import POLL_SECONDS, TIMEOUT_SECONDS, Membership, find_membership
from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime import party_files
from shufflefl_mq.parties.runtime.party_files import CONFIRMATION_FILE, INVITATION_FILE, PUBLIC_KEY_FILE
from shufflefl_mq.protocol.federation import Ticket
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.store import STATE_FILE
from shufflefl_mq.storage.text_files import read_toml

_SLOW_POLL_SECONDS = 3

log = get_logger(__name__)


def create_membership(directory: Path, invitation_path: Path) -> Membership:
    """Return an unsaved membership for the invitation, with the identity that `directory` already has, if any."""
    ticket, existing = Ticket.parse(read_toml(invitation_path), str(invitation_path)), find_membership(directory)
    if existing and existing.ticket.role is not ticket.role:
        raise UserError(f"this is the {existing.ticket.role}'s directory, and the invitation is for the {ticket.role}")
    if not existing and ticket.role.is_worker and (directory / ticket.role).exists():
        raise UserError(f"{directory / ticket.role} is from `keygen`; use another directory for `join`")
    return Membership(seed=existing.seed if existing else Identity().seed.hex(), ticket=ticket)


def join_next_run(directory: Path, membership: Membership, key_count: int | None = None) -> Run:
    """Enrol the site in the current run with both shufflers, and write its invitation and confirmation."""
    if membership.fingerprint is None:
        raise UserError("give --fingerprint: the 40 hex digits that you got directly from the co-shuffler's operator")
    membership.save_to(directory)  # The first call binds the invitation to this identity.
    run, offer, _ = membership.fetch_run(WORKERS)
    state_directory = directory / Role.CLIENT
    public_keys = _prepare_keys(state_directory, run, key_count, membership.ticket.key_limit, offer.key_limit)
    membership.call_registrar("register", digest=run.digest, data=b"".join(public_keys))
    start_time, delay_seconds = time.monotonic(), POLL_SECONDS
    while not membership.fetch_run(WORKERS)[1].is_confirmed:
        if (elapsed_seconds := time.monotonic() - start_time) > TIMEOUT_SECONDS:
            raise ConnectionError("the co-shuffler has not enrolled the keys. Repeat the command when it is up")
        if elapsed_seconds > _SLOW_POLL_SECONDS > delay_seconds:
            log.warning("waiting for the co-shuffler to enrol the keys")
            delay_seconds = _SLOW_POLL_SECONDS
        time.sleep(delay_seconds)
    party_files.write_confirmation(state_directory / CONFIRMATION_FILE, public_keys, run)
    party_files.write_invitation(state_directory / INVITATION_FILE, Role.CLIENT, public_keys, run, offer.broker)
    return run


def _prepare_keys(
    state_directory: Path, run: Run, key_count: int | None, default_count: int, limit: int
) -> list[bytes]:
    """Make or add keys up to `key_count`. Only the owner or the invitation file sets it, never a reply or the data."""
    current_count = 0
    if (state_directory / STATE_FILE).exists():
        with Ledger(state_directory, lock=False) as ledger:
            current_count = len(ledger.get_public_keys())
    key_count = (current_count or default_count) if key_count is None else key_count
    if key_count < current_count:
        raise UserError(f"{state_directory} has {current_count:,} keys, and cannot lose any; got --keys {key_count}")
    if key_count > limit:
        raise UserError(
            f"the invitation admits {limit:,} keys, not {key_count:,}. "
            f"Ask the shuffler's operator to run `shufflefl invite NAME --keys {key_count}`"
        )
    if not current_count:
        create_party(Role.CLIENT, state_directory, generate_keys(Role.CLIENT, key_count))
    elif key_count > current_count:
        with Ledger(state_directory) as ledger:
            ledger.add_keys(generate_keys(Role.CLIENT, key_count - current_count), run)
    with Ledger(state_directory, lock=False) as ledger:
        public_keys = ledger.get_public_keys()
    party_files.write_public_keys(state_directory / PUBLIC_KEY_FILE, Role.CLIENT, public_keys)
    return public_keys
