"""A secret share on the wire: one message per column chunk, each with the share's header."""

import struct
from typing import NamedTuple

from shufflefl_mq.privacy.secret_sharing.column_chunks import count_column_chunks, get_chunk_width, get_column_chunk
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.sealing import Chunk, Envelope
from shufflefl_mq.protocol.run import Run

INITIAL_CHAIN_HASH = bytes(32)
_HEADER_STRUCT = struct.Struct(">32s32s32s4I")


class ShareHeader(NamedTuple):
    """A shuffler's metadata for one share."""

    manifest_hash: bytes
    previous_chain_hash: bytes
    """The `chain_hash` of the previous round. A shuffler that has lost a round breaks the chain."""
    chain_hash: bytes
    level_counts: tuple[int, ...]
    """From the shuffler: its reports at levels A, B and C."""
    invalid_count: int
    """From the co-shuffler: the manifest entries that it replaced with dummy rows."""

    def encode(self) -> bytes:
        """Pack the header into its fixed-size form."""
        counts = (*self.level_counts, 0, 0, 0)[:3]
        hashes = self.manifest_hash, self.previous_chain_hash, self.chain_hash
        return _HEADER_STRUCT.pack(*hashes, *counts, self.invalid_count)


def decode_share_header(data: bytes, run: Run) -> ShareHeader:
    """Unpack the header at the start of `data`, or raise `MessageRejectedError` for impossible counts."""
    manifest_hash, previous_hash, chain_hash, *counts, invalid_count = _HEADER_STRUCT.unpack_from(data)
    level_count = len(run.policy.level_names)
    if any(counts[level_count:]) or max(sum(counts), invalid_count) > run.policy.cohort:
        raise MessageRejectedError("malformed")
    return ShareHeader(manifest_hash, previous_hash, chain_hash, tuple(counts[:level_count]), invalid_count)


def decode_share_chunk(chunk: Chunk, run: Run) -> tuple[ShareHeader, memoryview]:
    """Split `chunk` into its header and rows, or raise `MessageRejectedError` for a wrong size."""
    columns = get_column_chunk(run.policy, chunk.chunk_index)
    size = _HEADER_STRUCT.size + run.policy.row_count * (columns.stop - columns.start)
    if (chunk.chunk_count, len(chunk.data)) != (count_column_chunks(run.policy), size):
        raise MessageRejectedError("wrong_length")
    return decode_share_header(chunk.data, run), memoryview(chunk.data)[_HEADER_STRUCT.size :]


def create_share_envelope(run: Run) -> Envelope:
    """Create the envelope that seals the shares of `run`."""
    chunk_bytes = _HEADER_STRUCT.size + run.policy.row_count * get_chunk_width(run.policy)
    return Envelope("share", run.digest, count_column_chunks(run.policy) * chunk_bytes, run.wire_version, chunk_bytes)
