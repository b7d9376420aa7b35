"""From a round's chunks to its aggregate: one trusted shuffler's batch, or the shares of two shufflers."""

from itertools import accumulate, pairwise

import numpy as np

from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.privacy.mechanisms.aggregator import Aggregate
from shufflefl_mq.privacy.mechanisms.registry import create_aggregator
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.secret_sharing.column_chunks import combine_shares
from shufflefl_mq.protocol.messages import shares
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.payloads import create_batch_envelope, decode_batch
from shufflefl_mq.protocol.messages.sealing import Chunk, PeerKeys
from shufflefl_mq.protocol.messages.shares import INITIAL_CHAIN_HASH, ShareHeader
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run

EMPTY_ROUND = Aggregate(np.zeros(1, np.float32), 0.0, (), has_central_noise=False)
"""A round that lists no report, which is how the shuffler ends the training or skips the evaluation."""


class BatchReceiver:
    """Joins the chunks of a batch."""

    round_bytes = 0  # The bytes to wait for, so that a round takes one commit.

    def __init__(self, run: Run, store: AnalyzerStore) -> None:
        self.envelope = create_batch_envelope(run)
        self.senders = PeerKeys(store.get_identity(), run.get_public_key(Role.SHUFFLER))
        self._store, self._aggregator, self._random = store, create_aggregator(run.policy), SecureRandom()

    def add_chunk(self, chunk: Chunk) -> Aggregate | None:
        """Store `chunk`, and return the aggregate if it completes the round."""
        if (payload := self._store.chunks.assemble_payload(chunk)) is None:
            return None
        try:
            aggregate = self._aggregator.aggregate(decode_batch(payload), self._random)
        except ValueError:
            raise MessageRejectedError("malformed") from None
        return aggregate if any(aggregate.level_counts) else EMPTY_ROUND


class ShareReceiver:
    """Combines two shares chunk by chunk. Everything after that depends on the counts and levels alone."""

    def __init__(self, run: Run, store: AnalyzerStore) -> None:
        self._shuffler_keys = run.get_public_key(Role.SHUFFLER), run.get_public_key(Role.COSHUFFLER)
        self.envelope = shares.create_share_envelope(run)
        self.senders = PeerKeys(store.get_identity(), *self._shuffler_keys)
        self.round_bytes = 2 * run.policy.row_count * run.policy.row_bytes
        self._run, self._store, self._buffer = run, store, store.share_buffer
        self._aggregator, self._random = create_aggregator(run.policy), SecureRandom()

    def add_chunk(self, chunk: Chunk) -> Aggregate | None:
        """Store `chunk`, and return the aggregate if it completes the round."""
        header, share = shares.decode_share_chunk(chunk, self._run)
        headers = self._validate_header(chunk, header)
        if (buffered := self._buffer.get_chunk(chunk.chunk_index)) is None:
            self._buffer.put_chunk(chunk.chunk_index, chunk.sender, share)
            return None
        sender, other_share = buffered
        if sender in (None, chunk.sender):
            raise MessageRejectedError("duplicate")
        self._buffer.put_chunk(chunk.chunk_index, None, combine_shares(self._run.policy, share, other_share).tobytes())
        if not self._buffer.is_complete(chunk.chunk_count):
            return None
        shuffler, coshuffler = (headers[key] for key in self._shuffler_keys)
        self._store.increment_counters({"voided.reports": coshuffler.invalid_count})
        if coshuffler.invalid_count:
            self._store.last_invalidation_round = chunk.sequence_number
        counts = self._buffer.pop_counts()
        if not any(shuffler.level_counts):
            return EMPTY_ROUND
        level_counts = subtract_invalid_reports(shuffler.level_counts, coshuffler.invalid_count)
        return self._aggregator.aggregate_counts(counts, level_counts, self._random)

    def _validate_header(self, chunk: Chunk, header: ShareHeader) -> dict[bytes, ShareHeader]:
        """Check `header` against the earlier ones, and return the round's headers by sender."""
        headers, previous_hash = {}, INITIAL_CHAIN_HASH
        for sender, (round_number, stored) in self._buffer.get_headers().items():
            if round_number == chunk.sequence_number:
                headers[sender] = shares.decode_share_header(stored, self._run)
            elif sender == chunk.sender:
                previous_hash = shares.decode_share_header(stored, self._run).chain_hash
        if any(other.manifest_hash != header.manifest_hash for other in headers.values()):
            raise MessageRejectedError("conflict")
        if chunk.sender not in headers:
            if header.previous_chain_hash != previous_hash:
                raise MessageRejectedError("broken_chain")
            self._buffer.pin_header(chunk.sender, chunk.sequence_number, header.encode())
        if headers.setdefault(chunk.sender, header) != header:
            raise MessageRejectedError("conflict")
        return headers


def subtract_invalid_reports(level_counts: tuple[int, ...], invalid_count: int) -> tuple[int, ...]:
    """Remove `invalid_count` reports from `level_counts` proportionally, since their levels are unknown."""
    listed_count = sum(level_counts)
    valid_count = max(0, listed_count - invalid_count)
    ends = [valid_count * end // max(1, listed_count) for end in accumulate(level_counts, initial=0)]
    return tuple(end - start for start, end in pairwise(ends))
