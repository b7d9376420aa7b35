"""A member's long-term identity and invitation, and its calls to the registrar."""

import asyncio
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field

from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.protocol.federation import Action, Offer, Reply, Request, Ticket, assemble_chunks, create_envelope
from shufflefl_mq.protocol.invitation import Login
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.sealing import Chunk, PeerKeys
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.schema import Schema
from shufflefl_mq.storage.text_files import read_toml, write_secret
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.rpc import RpcChannel, RpcTopology, open_rpc_channel

MEMBERSHIP_FILE = "membership.toml"
OPERATOR_DIRECTORY = "operator"
POLL_SECONDS = 0.5
TIMEOUT_SECONDS = 600

_RESEND_SECONDS = 10

log = get_logger(__name__)


class Membership(Schema):
    """What a party keeps across runs. The shuffler's operator has a ticket of its own, with the registrar's login."""

    format: Literal[1] = 1
    seed: str = Field(repr=False, pattern="^[0-9a-f]{64}$")
    fingerprint: str | None = None  # Of the operators. A site and the co-shuffler accept no others.
    member_login: Login | None = None  # The shuffler's operator puts it in every invitation.
    ticket: Ticket

    @property
    def identity(self) -> Identity:
        """Return the long-term key pair. It signs runs and seals calls, and opens no message of a run."""
        return Identity(bytes.fromhex(self.seed))

    @property
    def topology(self) -> RpcTopology:
        """Return the names of the registrar's exchange and queue."""
        return RpcTopology.from_server_key(bytes.fromhex(self.ticket.shuffler_identity))

    def save_to(self, directory: Path) -> None:
        """Write the membership under the run directory `directory`."""
        parent = directory / (OPERATOR_DIRECTORY if self.ticket.role.is_worker else Role.CLIENT)
        write_secret(parent / MEMBERSHIP_FILE, format_toml(self, "This party's secret identity. Never hand it over."))

    def fetch_run(self, signers: tuple[Role, ...], **fields: Any) -> tuple[Run, Offer, bytes]:
        """Return the current run, which `signers` have signed, with its offer and the analyzer's initial model."""
        reply = self.call_registrar("fetch", **fields)
        if reply.offer is None:
            raise UserError("the registrar's reply has no run")
        run = reply.offer.verify_run(self.ticket.shuffler_identity, self.fingerprint, signers)
        return run, reply.offer, reply.data

    def call_registrar(self, action: Action, **fields: Any) -> Reply:
        """Make one call on a new connection. Raise `ConnectionError` if the broker or the registrar is unavailable."""

        async def connect_and_call() -> Reply:
            async with open_rpc_channel(self.ticket.broker, self.topology) as channel:
                return await self.call_on_channel(channel, action, **fields)

        try:
            return run_blocking(connect_and_call)
        except BrokerError as error:
            raise ConnectionError(f"{error}. Repeat the command when the shuffler's operator is up") from None

    async def call_on_channel(self, channel: RpcChannel, action: Action, **fields: Any) -> Reply:
        """Send a request until its reply arrives, with backoff. Raise `UserError` if the registrar rejects it."""
        identity, server_key = self.identity, bytes.fromhex(self.ticket.shuffler_identity)
        get_shared_key, request_id = PeerKeys(identity, server_key).get_shared_key, secrets.randbits(32)
        payload = Request(action=action, token=self.ticket.token, **fields).encode()
        request_envelope, reply_envelope = create_envelope("request", server_key), create_envelope("reply", server_key)
        chunks: list[Chunk] = []
        deadline, timeout_seconds = time.monotonic() + TIMEOUT_SECONDS, _RESEND_SECONDS
        while time.monotonic() < deadline:
            messages = request_envelope.seal(identity.public_key, get_shared_key(server_key), request_id, payload)
            await channel.send_request(messages)
            with suppress(TimeoutError):
                while True:
                    message, _ = await asyncio.wait_for(channel.receive_message(), timeout_seconds)
                    with suppress(MessageRejectedError):
                        chunk = reply_envelope.open(message, get_shared_key)
                        if chunk.sequence_number == request_id and (data := assemble_chunks(chunks, chunk)):
                            if (reply := Reply.decode(data)).error is not None:
                                raise UserError("".join(filter(str.isprintable, reply.error)))
                            return reply
            log.warning("waiting for the registrar of the shuffler's operator", action=action)
            timeout_seconds *= 2
        raise BrokerError("the registrar does not answer")


def format_toml(value: Schema, comment: str) -> bytes:
    """Return `value` as TOML under `comment`."""
    table = value.model_dump(mode="json", exclude_none=True)
    return f"# {comment}\n{tomli_w.dumps(table, multiline_strings=True)}".encode()


def find_membership(directory: Path) -> Membership | None:
    """Return the membership of the operator or the site in `directory`, if it has one."""
    for path in (directory / name / MEMBERSHIP_FILE for name in (OPERATOR_DIRECTORY, Role.CLIENT)):
        if path.exists():
            return Membership.parse(read_toml(path), str(path))
    return None


def load_membership(directory: Path) -> Membership:
    """Return the membership in `directory`, or raise `UserError`."""
    if (membership := find_membership(directory)) is None:
        raise UserError(
            f"{directory.resolve()} belongs to no federation. The shuffler's operator runs `shufflefl invite`, and "
            "every other party `shufflefl join INVITATION`"
        )
    return membership
