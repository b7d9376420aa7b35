"""A shuffler's share of a round. It is a function of stored state, so a retry sends identical bytes."""

from collections.abc import Iterator, Sequence

from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.privacy.random.keystream import derive_key
from shufflefl_mq.privacy.secret_sharing.column_chunks import count_column_chunks
from shufflefl_mq.privacy.secret_sharing.share import ColumnBlockReader, compile_permutation, generate_share_chunks
from shufflefl_mq.protocol.messages.manifests import Manifest
from shufflefl_mq.protocol.messages.sealing import Chunk
from shufflefl_mq.protocol.messages.shares import ShareHeader, create_share_envelope
from shufflefl_mq.protocol.roles import Role, Route
from shufflefl_mq.protocol.run import Run


class ShareSender:
    """Seals either shuffler's share of the in-flight round, one column chunk per message."""

    def __init__(self, run: Run, store: ForwardingStore) -> None:
        self._policy, self._store, self._envelope = run.policy, store, create_share_envelope(run)
        self._public_key, self._analyzer_key = store.derive_sealing_keys(run, Role.ANALYZER)
        if not run.pacing.round_seconds:  # A paced run has time to load it in its first round.
            compile_permutation(run.policy)

    def iter_messages(
        self, manifest: Manifest, slots: Sequence[int], read_block: ColumnBlockReader, levels: tuple[int, ...] = ()
    ) -> Iterator[tuple[Route, bytes]]:
        """Yield the share while the round is in flight, and so its rows exist. `levels` has each level's count."""
        store, round_number, chunk_count = self._store, manifest.round_number, count_column_chunks(self._policy)
        invalid_count = len(manifest) - len(slots)
        header = ShareHeader(manifest.hash, store.previous_chain_hash, store.chain_hash, levels, invalid_count).encode()
        dummy_key = derive_key("round cover", store.derive_secret(), manifest.hash)
        column_chunks = generate_share_chunks(self._policy, manifest.seed, dummy_key, slots, read_block)
        for chunk_index in range(chunk_count):
            if not store.is_round_in_flight(round_number):
                return
            chunk = Chunk(self._public_key, round_number, chunk_index, chunk_count, header + next(column_chunks))
            yield "batches", self._envelope.seal_chunk(chunk, self._analyzer_key)
