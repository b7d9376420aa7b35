"""A federation: three operators with long-term identities, who sign each run. docs/privacy.md has the argument."""

import hashlib
from typing import Annotated, Literal, NamedTuple, Self

import msgpack
from pydantic import Field, StrictBytes, StrictInt

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.protocol.keys import KEY_BYTES, is_signed_by
from shufflefl_mq.protocol.messages.sealing import Chunk, Envelope
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.run import PublicKey, Run
from shufflefl_mq.schema import Schema

MAX_PAYLOAD_BYTES = 1 << 30
_WIRE_VERSION = 3

type Action = Literal["introduce", "fetch", "approve", "register", "confirm", "upload"]
_Identity = Annotated[StrictBytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class Operators(NamedTuple):
    """The public identity keys of the three operators, in the order of `WORKERS`."""

    shuffler: _Identity
    coshuffler: _Identity
    analyzer: _Identity

    def compute_fingerprint(self) -> str:
        """Return a 160-bit hash of the identities and their roles, in hex."""
        return hashlib.sha256(b"shufflefl operators" + b"".join(self)).hexdigest()[:40]

    def build_statement(self, run: Run) -> bytes:
        """Return what an operator signs: "with these operators, the key of my role in `run` is mine"."""
        return b"shufflefl run approval" + b"".join(self) + run.digest


class Ticket(Schema):
    """An invitation to the federation, which `invite` writes and `join` reads."""

    format: Literal[1]
    role: Role
    token: str = Field(repr=False, max_length=64)
    key_limit: Annotated[StrictInt, Field(ge=1)]
    shuffler_identity: PublicKey
    broker: BrokerCredentials


class Payload(Schema):
    """The body of a request or a reply."""

    def encode(self) -> bytes:
        """Return the msgpack encoding."""
        encoded: bytes = msgpack.packb(self.model_dump())
        return encoded

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse `data`, or raise `UserError`."""
        try:
            return cls.parse(msgpack.unpackb(data), cls.__name__.lower())
        except ValueError, RuntimeError:
            raise UserError(f"the {cls.__name__.lower()} is malformed") from None


class Request(Payload):
    """A member's call to the registrar. Every action is idempotent."""

    action: Action
    token: str = Field(repr=False)
    digest: StrictBytes = b""
    data: StrictBytes = b""
    run_key: PublicKey | None = None  # An operator's key for the next run.


class Offer(Schema):
    """A run, its operators' signatures so far, and the recipient's broker login for it."""

    run_text: str
    operators: Operators
    signatures: tuple[StrictBytes, ...] = Field(min_length=3, max_length=3)
    broker: BrokerCredentials
    key_limit: StrictInt
    is_confirmed: bool  # Whether both shufflers have enrolled the keys that the recipient registered.

    def verify_run(self, shuffler_identity: str, fingerprint: str | None, signers: tuple[Role, ...]) -> Run:
        """Return the run if it matches what the operators handed over directly, and `signers` have signed it."""
        operators = self.operators
        if operators.shuffler.hex() != shuffler_identity or fingerprint not in (None, operators.compute_fingerprint()):
            raise UserError(
                "the run's operators do not match the invitation and --fingerprint, so a value is mistyped or an "
                "operator is dishonest. Nothing was joined; check the fingerprint with its sender"
            )
        if len(set(operators)) < len(operators):
            raise UserError("one identity holds two of the run's three roles. Nothing was joined")
        try:
            run = Run.from_text(self.run_text)
        except ValueError, RecursionError:
            raise UserError("the run is invalid, or needs a newer release. Nothing was joined") from None
        if run.coshuffler is None or run.policy.colluding != "all":
            raise UserError('only a run with two shufflers and colluding = "all" can be joined; others need `enroll`')
        for role, identity, signature in zip(WORKERS, operators, self.signatures, strict=True):
            if role in signers and not is_signed_by(identity, operators.build_statement(run), signature):
                raise UserError(
                    f"the {role}'s operator has not signed run {run.name}, so its key there may be another's. "
                    "Nothing was joined; try again after that operator has run `shufflefl up --next-run`"
                )
        return run


class Reply(Payload):
    """The registrar's answer."""

    error: Annotated[str, Field(max_length=2000)] | None = None
    offer: Offer | None = None
    data: StrictBytes = b""


def create_envelope(kind: Literal["request", "reply"], shuffler_identity: bytes) -> Envelope:
    """Return the envelope of one direction. Its sequence number is a random id that a reply repeats."""
    return Envelope(kind, shuffler_identity, MAX_PAYLOAD_BYTES, _WIRE_VERSION)


def assemble_chunks(chunks: list[Chunk], chunk: Chunk) -> bytes | None:
    """Append `chunk` to `chunks`, and return the payload when it is complete. A chunk out of order is ignored."""
    if chunk.chunk_index == 0:
        chunks[:] = [chunk]
    elif chunks and (chunk.sequence_number, chunk.chunk_index) == (chunks[0].sequence_number, len(chunks)):
        chunks.append(chunk)
    if not chunks or len(chunks) < chunks[0].chunk_count:
        return None
    payload = b"".join(part.data for part in chunks)
    chunks.clear()
    return payload
