"""The registrar, which runs beside each operator's worker. The shuffler's serves the calls of all other members."""

import asyncio
import hashlib
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from nacl.exceptions import CryptoError

from shufflefl_mq.deployment.enrolment import enroll_keys
from shufflefl_mq.deployment.joining.invitations import get_broker_address, revoke_member
from shufflefl_mq.deployment.joining.members import Member, MemberTable, open_member_table, split_keys
from shufflefl_mq.deployment.joining.membership import OPERATOR_DIRECTORY, POLL_SECONDS, Membership, load_membership
from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.errors import UserError
from shufflefl_mq.inference.export import export_model
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, load_validated_invitation, read_invitation
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol import federation
from shufflefl_mq.protocol.federation import Offer, Reply, Request, assemble_chunks, create_envelope
from shufflefl_mq.protocol.keys import KEY_BYTES, is_signed_by
from shufflefl_mq.protocol.messages.framing import CHUNK_BYTES, MessageRejectedError
from shufflefl_mq.protocol.messages.sealing import Chunk
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE
from shufflefl_mq.storage.store import STATE_FILE
from shufflefl_mq.storage.text_files import write_secret
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.rpc import open_rpc_channel

LAST_MODEL_FILE = "last-model.safetensors"

log = get_logger(__name__)


def run_registrar(directory: Path) -> None:
    """Run the registrar of the operator in `directory`. Only the shuffler's outlasts the run."""
    membership = load_membership(directory)
    tasks = {Role.SHUFFLER: serve_requests, Role.COSHUFFLER: confirm_sites, Role.ANALYZER: _upload_final_model}
    run_blocking(partial(_retry_forever, partial(tasks[membership.ticket.role], directory, membership)))


async def _retry_forever(task: Callable[[], Awaitable[None]]) -> None:
    last_error = ""
    while True:
        try:
            return await task()
        except (BrokerError, UserError, OSError, sqlite3.OperationalError) as error:
            if last_error != (last_error := str(error)):
                log.warning("retrying", cause=last_error)
        await asyncio.sleep(POLL_SECONDS)


async def serve_requests(directory: Path, membership: Membership) -> None:
    """Answer requests, one at a time, until the connection fails."""
    identity, partial_requests = membership.identity, defaultdict[bytes, list[Chunk]](list)
    requests, replies = create_envelope("request", identity.public_key), create_envelope("reply", identity.public_key)
    broker = get_broker_address(directory, membership)
    async with open_rpc_channel(broker, membership.topology, is_server=True) as channel:
        while True:
            message, address = await channel.receive_message()
            with suppress(MessageRejectedError):
                chunk = requests.open(message, identity.derive_shared_key)
                if chunk.chunk_count > 1 and chunk.chunk_count > _get_chunk_limit(directory, chunk.sender):
                    continue
                if payload := assemble_chunks(partial_requests[chunk.sender] if chunk.chunk_count > 1 else [], chunk):
                    reply = await asyncio.to_thread(handle_request, directory, chunk.sender, payload)
                    shared_key = identity.derive_shared_key(chunk.sender)
                    messages = replies.seal(identity.public_key, shared_key, chunk.sequence_number, reply.encode())
                    await channel.send_reply(address, messages)


def _get_chunk_limit(directory: Path, sender: bytes) -> int:
    """Return how many chunks are buffered for `sender`: a model's or its keys', and none for a stranger."""
    with open_member_table(directory) as members:
        sizes = [
            federation.MAX_PAYLOAD_BYTES if member.role == Role.ANALYZER else member.key_limit * KEY_BYTES
            for member in members.select_members(identity=sender, is_revoked=False)
        ]
    return max(sizes) // CHUNK_BYTES + 2 if sizes else 0


def handle_request(directory: Path, sender: bytes, payload: bytes) -> Reply:
    """Apply one request from the authenticated identity `sender`, and return the reply."""
    try:
        with open_member_table(directory) as members:
            request = Request.decode(payload)
            member = _authenticate_member(members, sender, request)
            if request.action == "introduce":
                return Reply()
            if not (directory / Role.SHUFFLER / STATE_FILE).exists():
                raise UserError("there is no run yet. The shuffler's operator makes one with `shufflefl up --next-run`")
            with ShufflerStore(directory / Role.SHUFFLER, lock=False) as store:
                return _apply_request(directory, store, members, member, request)
    except UserError as error:
        log.warning("request rejected", cause=str(error)[:2000])
        return Reply(error=str(error)[:2000])


def _authenticate_member(members: MemberTable, sender: bytes, request: Request) -> Member:
    if (member := members.find_member(token=request.token, is_revoked=False)) is None:
        raise UserError("this invitation is revoked or unknown; ask the shuffler's operator for another")
    if member.identity not in (b"", sender):
        raise UserError(
            "another directory has used this invitation. If it is not yours, tell the shuffler's operator to revoke it"
        )
    if member.role != Role.CLIENT and request.run_key:
        members.update_member(member, identity=sender, public_keys=bytes.fromhex(request.run_key))
    elif not member.identity:
        members.update_member(member, identity=sender)
    return member._replace(identity=sender)


def _apply_request(
    directory: Path, store: ShufflerStore, members: MemberTable, member: Member, request: Request
) -> Reply:
    digest = store.created_run_digest
    if request.action != "fetch" and request.digest != digest:
        raise UserError("the shuffler's operator has replaced this run; run `shufflefl up --next-run`")
    if store.is_finished and request.action in ("fetch", "register"):
        raise UserError(f"run {store.get_run().name} has ended, and the shuffler's operator has not made the next")
    match member.role, request.action:
        case _, "fetch":
            return _create_offer(directory, store, members, member)
        case Role.CLIENT, "register":
            _register_keys(directory, store, members, member, request)
        case Role.COSHUFFLER | Role.ANALYZER, "approve":
            statement = members.get_operators().build_statement(load_validated_invitation(store).run)
            if not is_signed_by(member.identity, statement, request.data):
                raise UserError("the signature is not for this run and its operators")
            members.update_member(member, digest=digest, approval=request.data)
            if all(members.get_signatures(request.digest)):  # A later run must not start from this older model.
                (directory / LAST_MODEL_FILE).unlink(missing_ok=True)
        case Role.COSHUFFLER, "confirm":
            while site := members.find_member(role=Role.CLIENT, digest=digest, is_confirmed=False, is_revoked=False):
                if site.approval != request.data:
                    return Reply(data=site.public_keys)
                members.update_member(site, is_confirmed=True)
        case Role.ANALYZER, "upload":
            write_secret(directory / LAST_MODEL_FILE, request.data)
        case _:
            raise UserError(f"the {member.role} may not {request.action}")
    return Reply()


def _create_offer(directory: Path, store: ShufflerStore, members: MemberTable, member: Member) -> Reply:
    invitation = load_validated_invitation(store)
    if member.role != Role.CLIENT:
        broker = read_invitation(directory / member.role / INVITATION_FILE).broker
    elif member.public_keys and store.registry.get_revoked_keys().issuperset(split_keys(member.public_keys)):
        raise UserError("this directory's keys are revoked in this run")  # It must not learn a renewed login.
    else:
        broker = invitation.broker.model_copy(update={"login": invitation.client_login})
    offer = Offer(
        run_text=invitation.run.text,
        operators=members.get_operators(),
        signatures=members.get_signatures(invitation.run.digest),
        broker=broker,
        key_limit=member.key_limit,
        is_confirmed=member.is_confirmed and member.digest == invitation.run.digest,
    )
    is_analyzer = member.role == Role.ANALYZER
    return Reply(offer=offer, data=(directory / member.role / INITIAL_MODEL_FILE).read_bytes() if is_analyzer else b"")


def _register_keys(directory: Path, store: ShufflerStore, members: MemberTable, site: Member, request: Request) -> None:
    """Enrol a site's keys. Its list can only grow, so the invitation's limit holds over all of its requests."""
    keys_hash = hashlib.sha256(request.data).digest()
    if (site.digest, site.approval) == (request.digest, keys_hash):
        return
    if not 0 < len(request.data) <= site.key_limit * KEY_BYTES or not request.data.startswith(site.public_keys):
        raise UserError(
            f"this invitation admits {site.key_limit:,} keys, which must include those that it has enrolled"
        )
    members.update_member(site, public_keys=request.data, digest=b"")
    _enroll_key_list(store, request.data)
    members.update_member(site, digest=request.digest, approval=keys_hash, is_confirmed=False)
    if members.find_member(token=site.token, is_revoked=True):  # It was revoked during the enrolment.
        revoke_member(directory, site.name)


def _enroll_key_list(store: ForwardingStore, data: bytes) -> None:
    try:
        enroll_keys(store, [split_keys(data)])
    except CryptoError:
        raise UserError("the list holds a value that is not a public key; nothing was enrolled") from None


async def confirm_sites(directory: Path, membership: Membership) -> None:
    """Enrol each key list that the shuffler has, until the run ends. Under colluding = "all", any key is harmless."""
    with CoshufflerStore(directory / Role.COSHUFFLER, lock=False) as store:
        digest, keys_hash = store.get_run().digest, b""
        if store.get_run().policy.colluding != "all" or store.is_finished:
            return
        async with open_rpc_channel(membership.ticket.broker, membership.topology) as channel:
            while not store.is_finished:
                if data := (await membership.call_on_channel(channel, "confirm", digest=digest, data=keys_hash)).data:
                    await asyncio.to_thread(_enroll_key_list, store, data)
                    keys_hash = hashlib.sha256(data).digest()
                else:
                    await asyncio.sleep(POLL_SECONDS)


async def _upload_final_model(directory: Path, membership: Membership) -> None:
    """Send the final model to the shuffler's operator, as the next run's `start_from`."""
    with open_store(directory / Role.ANALYZER) as store:
        while not store.is_finished:
            await asyncio.sleep(POLL_SECONDS)
        digest = store.get_run().digest
    async with open_rpc_channel(membership.ticket.broker, membership.topology) as channel:
        with tempfile.TemporaryDirectory(dir=directory / OPERATOR_DIRECTORY) as name:
            await asyncio.to_thread(export_model, directory / Role.ANALYZER, path := Path(name, LAST_MODEL_FILE))
            with suppress(UserError):  # The shuffler's operator has moved on to another run.
                await membership.call_on_channel(channel, "upload", digest=digest, data=path.read_bytes())
