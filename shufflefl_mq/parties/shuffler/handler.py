"""The shuffler's logic: admit reports, follow models, and close rounds."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.forwarding.registry import EntryLookup, RegistryEntry
from shufflefl_mq.parties.forwarding.service import RoundHandler
from shufflefl_mq.parties.runtime.runner import RejectionCallback, ingest_messages
from shufflefl_mq.parties.shuffler.diagnostics import EQUIVOCATION_MESSAGE, describe_early_end, diagnose_stall
from shufflefl_mq.parties.shuffler.offline_timer import OfflineTimer
from shufflefl_mq.parties.shuffler.senders import BatchSender, MaskedRowsSender
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.secret_sharing.column_chunks import list_column_blocks
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.models import ModelHeader, RoundKind
from shufflefl_mq.protocol.messages.payloads import BundleCodec, ReportCodec, create_report_envelope
from shufflefl_mq.protocol.messages.sealing import Chunk, peek_sender
from shufflefl_mq.protocol.roles import Route
from shufflefl_mq.protocol.rounds import get_evaluation_timeout, get_oldest_version, is_round_due, select_round_reports
from shufflefl_mq.protocol.run import Run

_BUDGET_POLL_SECONDS = 1.0

log = get_logger(__name__)

type _DropRule = Callable[[int], str | None]
"""Returns why a report on a model version can no longer join a round, or None if it can."""


class ShufflerHandler(RoundHandler[ShufflerStore]):
    """Selects the reports of each round. Its sender encodes the round."""

    queue = "reports"

    def __init__(
        self, run: Run, store: ShufflerStore, clock: Callable[[], float], on_reject: RejectionCallback
    ) -> None:
        super().__init__(run, store, clock, on_reject)
        self._envelope, self._payloads, self._bundles = create_report_envelope(run), ReportCodec(run), BundleCodec(run)
        self.max_message_bytes = self._bundles.max_message_bytes
        self._sender = BatchSender(run, store) if run.policy.trusted_shuffler else MaskedRowsSender(run, store)
        self._column_blocks = [slice(None)] if run.policy.trusted_shuffler else list_column_blocks(run.policy)
        self._logged_stall_round, self._budgets_polled_at = -1, 0.0
        self._model_seen_at, self._offline_timer = 0.0, OfflineTimer(run)
        self._has_seen_model = False  # No round closes until a model has shown that the store is not an old copy.

    def get_target_bytes(self) -> int:
        cohort_size = self._run.policy.cohort
        return (cohort_size - self._store.pending_client_count % cohort_size) * self._bundles.report_bytes

    def ingest_messages(self, messages: Sequence[bytes]) -> list[int]:
        store, bundles = self._store, list(map(self._bundles.split_message, messages))
        with store.transaction():
            senders = (peek_sender(report) for reports in bundles for report in reports)
            ingest = partial(self._ingest_message, store.registry.prefetch_entries(senders), self._create_drop_rule())
            rejected_indices = ingest_messages(bundles, ingest, "report", self._on_reject)
            # A full round closes in the same commit.
            has_closed = self._has_seen_model and self._is_cohort_full() and self._close_round_if_due()
        if has_closed:
            self._log_closed_round()
        return rejected_indices

    def apply_model_header(self, header: ModelHeader) -> None:
        with self._store.defer_sync(), self._store.transaction():  # The stream would deliver a lost header again.
            self._store.apply_model_header(header, self._clock())
            self._store.fingerprints.prune_fingerprints(header.version)
            get_drop_reason = self._create_drop_rule()
            self._store.drop_reports(lambda report: get_drop_reason(report.version))
        self._has_seen_model, self._model_seen_at = True, self._clock()
        self._offline_timer.restart_timer()  # Each new connection also delivers a header.

    def poll_round(self, has_backlog: bool) -> int | None:
        with self._store.transaction():
            has_closed = (not has_backlog or self._is_cohort_full()) and self._close_round_if_due()
        if has_closed:
            self._log_closed_round()
        return self._store.get_in_flight_round()

    def iter_messages(self, round_number: int) -> Iterator[tuple[Route, bytes]]:
        return self._sender.iter_messages(round_number)

    def get_wait_seconds(self) -> float | None:
        # Past the deadline it polls, since a revocation may exhaust the budgets at any time.
        return max(self._get_seconds_to_deadline(), 0) or _BUDGET_POLL_SECONDS

    def _get_seconds_to_deadline(self) -> float:
        return self._run.pacing.deadline_seconds - self._store.get_open_seconds(self._clock())

    def _ingest_message(self, get_entry: EntryLookup, get_drop_reason: _DropRule, message: bytes) -> None:
        chunk = self._envelope.open(message, lambda sender: get_entry(sender).shared_key)
        entry, version = get_entry(chunk.sender), chunk.sequence_number
        if not (is_repeat := entry.has_reported(version)):
            entry.validate_report(version, self._run)
            if reason := get_drop_reason(version):
                self._store.drop_on_arrival(entry, version, reason)
            elif (payload := self._store.assemble_payload(entry, chunk)) is not None:
                self._store.add_report(entry, version, self._payloads.decode(payload), self._column_blocks)
                self._record_if_exhausted(entry, payload)
        is_conflict = chunk.chunk_index == 0 and self._record_first_chunk(entry, chunk, message, is_repeat)
        if is_repeat:
            raise MessageRejectedError("conflict" if is_conflict else "duplicate")

    def _record_first_chunk(self, entry: RegistryEntry, chunk: Chunk, message: bytes, is_repeat: bool) -> bool:
        """Record the first chunk of a new, stale or repeated report. Return whether an earlier one differs."""
        fingerprints, version = self._store.fingerprints, chunk.sequence_number
        fingerprints.record_fingerprint(entry.client, version, message)
        if entry.has_reported(version):
            self._record_if_exhausted(entry, chunk.data)
        # A new report of one chunk has no earlier first chunk, and skipping its query keeps the writes batched.
        may_conflict = is_repeat or chunk.chunk_count > 1
        is_conflict = may_conflict and fingerprints.is_conflicting_report(entry.client, version, message)
        if is_conflict and fingerprints.record_equivocation(entry.client):
            log.error(EQUIVOCATION_MESSAGE, key=entry.public_key.hex(), version=version)
        return is_conflict

    def _record_if_exhausted(self, entry: RegistryEntry, payload: bytes) -> None:
        if self._payloads.is_last_report(payload):
            self._store.fingerprints.record_exhausted_key(entry.client)
            self._offline_timer.record_exhausted_client(entry.client)

    def _close_round_if_due(self) -> bool:
        store, round_number = self._store, self._store.last_closed_round + 1
        if store.in_flight or store.is_finished:
            return False
        if self._is_round_due():
            revoked = store.registry.get_revoked_clients()
            store.drop_reports(lambda report: "revoked_key" if report.client in revoked else None)
        if self._is_round_due():
            reports = select_round_reports(store.pending_reports, self._run.policy.cohort)
        elif store.kind is not RoundKind.EVALUATION and self._are_budgets_exhausted():
            reports = []  # An empty round asks the analyzer to end the run.
            log.warning(describe_early_end(self._run), round=round_number)
        else:
            self._log_stall(round_number)
            return False
        store.close_round(reports, self._clock())
        self._sender.prepare_round(round_number)
        return True

    def _log_closed_round(self) -> None:
        store, cohort_size = self._store, self._run.policy.cohort
        log.info("round closed", round=store.last_closed_round, reports=store.report_count, cohort=cohort_size)

    def _create_drop_rule(self) -> _DropRule:
        if self._store.is_finished:
            return lambda _: "run_over"
        version, kind = self._store.version, self._store.kind
        oldest_version = get_oldest_version(self._run, version, kind) if version >= 0 else 0
        return lambda version: "stale" if version < oldest_version else None

    def _is_cohort_full(self) -> bool:
        return self._store.pending_client_count >= self._run.policy.cohort

    def _is_round_due(self) -> bool:
        # Timed from the last connection, so that an outage of this shuffler or the broker skips no evaluation.
        has_timed_out = self._clock() - self._model_seen_at >= get_evaluation_timeout(self._run.pacing)
        if (kind := self._store.kind) is RoundKind.CLOSING or (kind is RoundKind.EVALUATION and has_timed_out):
            return True
        open_seconds = self._store.get_open_seconds(self._clock())
        return is_round_due(self._store.pending_client_count, self._run.policy.cohort, open_seconds, self._run.pacing)

    def _are_budgets_exhausted(self) -> bool:
        """An outage never counts: a client may still enrol, and an offline one may report until the timer expires."""
        run, now = self._run, self._clock()
        if self._get_seconds_to_deadline() > 0 or abs(now - self._budgets_polled_at) < _BUDGET_POLL_SECONDS:
            return False
        self._budgets_polled_at = now  # Each poll scans the whole registry.
        has_expired = self._offline_timer.poll_expiry({report.client for report in self._store.pending_reports}, now)
        max_reports = 0 if has_expired else run.reports_before_evaluation
        return self._store.fingerprints.count_possible_reports(max_reports, run.population) < run.pacing.min_reports

    def _log_stall(self, round_number: int) -> None:
        is_overdue = self._run.pacing.deadline_seconds and self._get_seconds_to_deadline() <= 0
        needs_diagnosis = is_overdue and self._logged_stall_round != round_number
        if needs_diagnosis and (stall := diagnose_stall(self._run, self._store.get_snapshot(), self._clock())):
            self._logged_stall_round = round_number
            log.warning(stall, round=round_number)
