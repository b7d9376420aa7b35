"""The co-shuffler's logic: validate manifests, and follow models.

It does not trust the shuffler. Whatever a manifest lists, each client fills at most one slot of a round, each mask is
used at most once, and every other slot holds a dummy row that the shuffler does not know.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import numpy as np

from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.registry import EntryLookup
from shufflefl_mq.parties.forwarding.service import RoundHandler
from shufflefl_mq.parties.forwarding.share_sender import ShareSender
from shufflefl_mq.parties.runtime.runner import RejectionCallback, ingest_messages
from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.secret_sharing.masks import apply_mask, derive_mask_key
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.manifests import Manifest, ManifestEntry, create_manifest_envelope
from shufflefl_mq.protocol.messages.sealing import PeerKeys
from shufflefl_mq.protocol.roles import Role, Route
from shufflefl_mq.protocol.run import Run

_LOOKUP_BATCH_SIZE = 2000

log = get_logger(__name__)


class CoshufflerHandler(RoundHandler[CoshufflerStore]):
    """Accepts one manifest for each round, and responds with the share of the masks."""

    queue = "manifests"

    def __init__(
        self, run: Run, store: CoshufflerStore, clock: Callable[[], float], on_reject: RejectionCallback
    ) -> None:
        super().__init__(run, store, clock, on_reject)
        self._envelope, self._share_sender = create_manifest_envelope(run), ShareSender(run, store)
        self._shuffler = PeerKeys(store.get_identity(), run.get_public_key(Role.SHUFFLER))
        self.max_message_bytes = self._envelope.max_message_bytes

    def ingest_messages(self, messages: Sequence[bytes]) -> list[int]:
        with self._store.transaction():
            return ingest_messages(zip(messages), self._ingest_message, "manifest", self._on_reject)

    def iter_messages(self, round_number: int) -> Iterator[tuple[Route, bytes]]:
        store, public_key, digest = self._store, self._run.get_public_key(Role.COSHUFFLER), self._run.digest
        if not store.is_round_in_flight(round_number):
            return
        # The stored slots decide, not the current registry: two different shares of a round would expose its rows.
        manifest, invalid_slots = store.load_manifest()
        entries = _iter_entries_with_lookup(manifest, store.registry.get_shared_keys)
        mask_keys = {
            slot: derive_mask_key(shared_keys[client_key], client_key, public_key, digest, version, nonce)
            for slot, (client_key, version, nonce), shared_keys in entries
            if slot not in invalid_slots
        }

        def read_block(_block_index: int, columns: slice) -> Rows:
            zeros = bytes(columns.stop - columns.start)
            masks = np.empty((len(mask_keys), len(zeros)), np.uint8)
            for row, key in zip(masks, mask_keys.values(), strict=True):
                row.data[:] = apply_mask(zeros, key, columns.start)
            return masks

        yield from self._share_sender.iter_messages(manifest, list(mask_keys), read_block)

    def _ingest_message(self, message: bytes) -> None:
        store, chunk = self._store, self._envelope.open(message, self._shuffler.get_shared_key)
        if chunk.sequence_number < max(1, store.last_closed_round) or store.is_finished:
            raise MessageRejectedError("duplicate")
        if chunk.sequence_number > min(store.last_closed_round + 1, self._run.max_version):
            raise MessageRejectedError("out_of_range")
        if (payload := store.chunks.assemble_payload(chunk)) is None:
            return
        manifest = Manifest.decode(chunk.sequence_number, payload, self._run)
        if chunk.sequence_number == store.last_closed_round:
            raise MessageRejectedError("duplicate" if manifest.hash == store.manifest_hash else "conflict")
        self._accept_manifest(manifest)

    def _accept_manifest(self, manifest: Manifest) -> None:
        store, seen_clients = self._store, set[int]()
        reasons = {
            slot: reason
            for slot, entry, get_entry in _iter_entries_with_lookup(manifest, store.registry.prefetch_entries)
            if (reason := self._claim_mask(entry, get_entry, seen_clients))
        }
        store.begin_round(len(manifest) - len(reasons), self._clock())
        store.store_manifest(manifest, list(reasons))
        store.manifest_hash = manifest.hash
        store.chunks.discard_all_payloads()
        store.increment_counters(Counter(f"voided.{reason}" for reason in reasons.values()))
        if reasons:
            log.warning("reports invalidated", round=manifest.round_number, **Counter(reasons.values()))

    def _claim_mask(self, entry: ManifestEntry, get_entry: EntryLookup, seen_clients: set[int]) -> str | None:
        """Record the mask of `entry` as used, or return why its slot gets a dummy row."""
        try:
            registry_entry = get_entry(entry.public_key)
            if registry_entry.client in seen_clients:
                return "repeated_key"
            registry_entry.validate_report(entry.version, self._run)
        except MessageRejectedError as error:
            return error.reason
        seen_clients.add(registry_entry.client)
        self._store.registry.record_report(registry_entry, entry.version)
        return None


def _iter_entries_with_lookup[T](
    manifest: Manifest, get_entries: Callable[[list[bytes]], T]
) -> Iterator[tuple[int, ManifestEntry, T]]:
    """Yield each slot, its entry, and the result of `get_entries` for a batch of keys that includes it."""
    for batch in batched(enumerate(manifest.iter_entries()), _LOOKUP_BATCH_SIZE, strict=False):
        result = get_entries([entry.public_key for _, entry in batch])
        yield from ((slot, entry, result) for slot, entry in batch)
