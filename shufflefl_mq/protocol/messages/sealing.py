"""Authenticated encryption of every message but models, chunk by chunk, with libsodium's box or AES-GCM."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl import bindings
from nacl.exceptions import CryptoError

from shufflefl_mq.privacy.random.keystream import derive_key
from shufflefl_mq.protocol.keys import KEY_BYTES, Identity
from shufflefl_mq.protocol.messages import framing
from shufflefl_mq.protocol.messages.framing import CHUNK_BYTES, MessageRejectedError, count_chunks

_NONCE_BYTES = bindings.crypto_box_NONCEBYTES
_AES_NONCE = bytes(12)
# Fixed width, so that all reports of a run have one size.
_SEQUENCE_NUMBER_BYTES = 4
_REPORT_SENDER_SLICE = slice(11, 11 + KEY_BYTES)


class Chunk(NamedTuple):
    """One decrypted chunk of a payload."""

    sender: bytes
    sequence_number: int  # a report's model version, or else the round
    chunk_index: int
    chunk_count: int
    data: bytes


@dataclass(frozen=True)
class Envelope:
    """Seals and opens one kind of payload for one run."""

    kind: Literal["report", "batch", "manifest", "share", "request", "reply"]
    digest: bytes
    max_payload_bytes: int
    wire_version: int
    chunk_bytes: int = field(default_factory=lambda: CHUNK_BYTES)
    """The payload size of every chunk but the last."""

    @cached_property
    def max_message_bytes(self) -> int:
        """Return the size of the largest valid message."""
        return framing.get_max_message_bytes(min(self.max_payload_bytes, self.chunk_bytes))

    def seal(self, sender: bytes, shared_key: bytes, sequence_number: int, payload: bytes) -> Iterator[bytes]:
        """Split `payload` into chunks, and yield each as an encrypted message."""
        size, count = self.chunk_bytes, count_chunks(len(payload), self.chunk_bytes)
        for index in range(count):
            data = payload[index * size : (index + 1) * size]
            yield self.seal_chunk(Chunk(sender, sequence_number, index, count, data), shared_key)

    def seal_chunk(self, chunk: Chunk, shared_key: bytes) -> bytes:
        """Encrypt one chunk under `shared_key`."""
        sender, number, *rest = chunk
        plaintext = framing.pack_fields(self.kind, self.digest, number.to_bytes(_SEQUENCE_NUMBER_BYTES), *rest)
        if self.kind in ("manifest", "share"):
            # These are sealed anew for each retry. A nonce derived from the plaintext keeps their bytes identical.
            nonce = derive_key("nonce", shared_key, plaintext)[:_NONCE_BYTES]
        else:
            nonce = os.urandom(_NONCE_BYTES)
        box = self.encrypt_box(plaintext, nonce, shared_key)
        return framing.encode_frame(self.wire_version, self.kind, sender, nonce, box)

    def encrypt_box(self, plaintext: bytes, nonce: bytes, shared_key: bytes) -> bytes:
        """Return the ciphertext and tag of `plaintext`."""
        if self._uses_aes:
            return _create_aes_cipher(shared_key, nonce).encrypt(_AES_NONCE, plaintext, None)
        return bindings.crypto_box_easy_afternm(plaintext, nonce, shared_key)

    def decrypt_box(self, box: bytes, nonce: bytes, shared_key: bytes) -> bytes:
        """Return the plaintext of `box`, or raise `MessageRejectedError`."""
        try:
            if self._uses_aes:
                return _create_aes_cipher(shared_key, nonce).decrypt(_AES_NONCE, box, None)
            return bindings.crypto_box_open_easy_afternm(box, nonce, shared_key)
        except CryptoError, InvalidTag:
            raise MessageRejectedError("forged") from None

    @property
    def _uses_aes(self) -> bool:
        # Shares are most of a run's bytes. On a message as short as a report, the box is as fast.
        return self.kind == "share" and self.wire_version >= 3

    def open(self, message: bytes, get_shared_key: Callable[[bytes], bytes]) -> Chunk:
        """Decrypt and validate `message`. Raise `MessageRejectedError`, as `get_shared_key` does for a bad sender."""
        max_bytes = self.max_message_bytes
        sender, nonce, box = framing.decode_frame(message, self.wire_version, self.kind, max_bytes, bytes, bytes, bytes)
        plaintext = self.decrypt_box(box, nonce, get_shared_key(sender))
        kind, digest, number, index, count, data = framing.unpack_fields(plaintext, str, bytes, bytes, int, int, bytes)
        if kind != self.kind or len(number) != _SEQUENCE_NUMBER_BYTES or not 0 <= index < count:
            raise MessageRejectedError("malformed")
        if digest != self.digest:
            raise MessageRejectedError("wrong_policy")
        has_valid_size = len(data) <= self.chunk_bytes if index == count - 1 else len(data) == self.chunk_bytes
        if not has_valid_size or count > count_chunks(self.max_payload_bytes, self.chunk_bytes):
            raise MessageRejectedError("wrong_length")
        return Chunk(sender, int.from_bytes(number), index, count, data)


def _create_aes_cipher(shared_key: bytes, nonce: bytes) -> AESGCM:
    """Derive a key for one plaintext, since AES-GCM's own nonce is too short to be a hash."""
    return AESGCM(derive_key("share key", shared_key, nonce))


def peek_sender(report: bytes) -> bytes:
    """Return a report's unauthenticated sender, assuming msgpack's shortest form. Use it only to prefetch."""
    return report[_REPORT_SENDER_SLICE]


class PeerKeys:
    """A worker's box key with each party that it accepts messages from."""

    def __init__(self, identity: Identity, *public_keys: bytes) -> None:
        self._keys = {peer: identity.derive_shared_key(peer) for peer in public_keys}

    def get_shared_key(self, sender: bytes) -> bytes:
        """Return the box key with `sender`, or raise `MessageRejectedError` if it is not a peer."""
        if sender not in self._keys:
            raise MessageRejectedError("unknown_key")
        return self._keys[sender]
