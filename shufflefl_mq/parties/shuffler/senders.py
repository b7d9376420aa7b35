"""The shuffler's messages for a round: a batch if it is trusted, or else a manifest and a share."""

import os
from collections.abc import Iterator
from itertools import count

import numpy as np

from shufflefl_mq.parties.forwarding.share_sender import ShareSender
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.mechanisms.registry import create_shuffle
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.protocol.messages.manifests import SEED_BYTES, Manifest, create_manifest_envelope
from shufflefl_mq.protocol.messages.payloads import create_batch_envelope, encode_batch
from shufflefl_mq.protocol.roles import Role, Route
from shufflefl_mq.protocol.run import Run


class BatchSender:
    """Sends a trusted shuffler's round, which is shuffled once and stored before any of it is sent."""

    def __init__(self, run: Run, store: ShufflerStore) -> None:
        self._store, self._shuffle, self._random = store, create_shuffle(run.policy), SecureRandom()
        self._envelope, self._keys = create_batch_envelope(run), store.derive_sealing_keys(run, Role.ANALYZER)

    def prepare_round(self, round_number: int) -> None:
        """Replace the round's reports with their batch, in the transaction that closes it."""
        rows = self._store.iter_round_rows(0, self._shuffle.policy.row_bytes)
        payload = encode_batch(self._shuffle.shuffle(rows, self._store.get_round_levels(), self._random))
        self._store.store_batch(self._envelope.seal(*self._keys, round_number, payload))

    def iter_messages(self, round_number: int) -> Iterator[tuple[Route, bytes]]:
        """Yield the stored batch, stopping early once the round is no longer in flight."""
        for index in count():
            if (message := self._store.get_batch_message(round_number, index)) is None:
                return
            yield "batches", message


class MaskedRowsSender:
    """Sends the round's manifest to the co-shuffler, and the share of the masked rows to the analyzer."""

    def __init__(self, run: Run, store: ShufflerStore) -> None:
        self._policy, self._store, self._share_sender = run.policy, store, ShareSender(run, store)
        self._envelope, self._keys = create_manifest_envelope(run), store.derive_sealing_keys(run, Role.COSHUFFLER)

    def prepare_round(self, round_number: int) -> None:
        """Store the manifest, in the transaction that closes the round, so that it never has a second."""
        manifest = Manifest.from_entries(round_number, os.urandom(SEED_BYTES), self._store.iter_round_entries())
        self._store.store_manifest(manifest)

    def iter_messages(self, round_number: int) -> Iterator[tuple[Route, bytes]]:
        """Yield the manifest and the share, stopping early once the round is no longer in flight."""
        if not self._store.is_round_in_flight(round_number):
            return
        (manifest, _), levels = self._store.load_manifest(), self._store.get_round_levels()
        for message in self._envelope.seal(*self._keys, round_number, manifest.payload):
            yield "manifests", message

        def read_block(block_index: int, columns: slice) -> Rows:
            rows, row_count = np.empty((len(manifest), columns.stop - columns.start), np.uint8), 0
            for fetched in self._store.iter_round_rows(block_index, rows.shape[1]):
                rows[row_count : (row_count := row_count + len(fetched))] = fetched
            return rows[:row_count]

        level_counts = tuple(map(levels.count, range(len(self._policy.level_names))))
        yield from self._share_sender.iter_messages(manifest, range(len(manifest)), read_block, level_counts)
