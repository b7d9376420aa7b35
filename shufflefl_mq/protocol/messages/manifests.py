"""The manifest, which tells the co-shuffler which reports form a round and how to permute them."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from shufflefl_mq.privacy.random.keystream import derive_key
from shufflefl_mq.privacy.secret_sharing.masks import NONCE_BYTES
from shufflefl_mq.protocol.keys import KEY_BYTES
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.sealing import Envelope
from shufflefl_mq.protocol.run import Run

SEED_BYTES = 32
_ENTRY_STRUCT = struct.Struct(f">{KEY_BYTES}sI{NONCE_BYTES}s")


class ManifestEntry(NamedTuple):
    """One report. Its index in the manifest is its slot in the batch."""

    public_key: bytes
    version: int
    nonce: bytes


@dataclass(frozen=True)
class Manifest:
    """One round's seed and entries, as the bytes that are stored and sent."""

    round_number: int
    payload: bytes

    @classmethod
    def from_entries(cls, round_number: int, seed: bytes, entries: Iterable[ManifestEntry]) -> Self:
        """Build the manifest of a round from its permutation `seed` and its `entries`."""
        return cls(round_number, seed + b"".join(_ENTRY_STRUCT.pack(*entry) for entry in entries))

    @classmethod
    def decode(cls, round_number: int, payload: bytes, run: Run) -> Self:
        """Validate the length of a received `payload`, or raise `MessageRejectedError`."""
        count, remainder = divmod(len(payload) - SEED_BYTES, _ENTRY_STRUCT.size)
        if remainder or not 0 <= count <= run.policy.cohort:
            raise MessageRejectedError("wrong_length")
        return cls(round_number, payload)

    @property
    def seed(self) -> bytes:
        """Return the seed of the round's permutation and share masks."""
        return self.payload[:SEED_BYTES]

    @cached_property
    def hash(self) -> bytes:
        """Return the manifest's hash. It includes the seed, so it reveals no entry to the analyzer."""
        return derive_key("manifest", self.round_number.to_bytes(4), self.payload)

    def __len__(self) -> int:
        return (len(self.payload) - SEED_BYTES) // _ENTRY_STRUCT.size

    def iter_entries(self) -> Iterator[ManifestEntry]:
        """Iterate over the entries in slot order."""
        return map(ManifestEntry._make, _ENTRY_STRUCT.iter_unpack(memoryview(self.payload)[SEED_BYTES:]))


def create_manifest_envelope(run: Run) -> Envelope:
    """Create the envelope that seals the manifests of `run`."""
    return Envelope("manifest", run.digest, SEED_BYTES + run.policy.cohort * _ENTRY_STRUCT.size, run.wire_version)
