"""The analyzer: applies each batch once, checkpoints, and publishes the model."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from shufflefl_mq.aggregation.extra_rounds import ExtraRound, gather_mean
from shufflefl_mq.aggregation.model_update import ModelUpdateDecoder
from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.analyzer.adaptive.server_optimiser import AdaptiveServerOptimiser
from shufflefl_mq.parties.analyzer.optimiser import OptimiserState, get_published_weights
from shufflefl_mq.parties.analyzer.receivers import EMPTY_ROUND, BatchReceiver, ShareReceiver
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.analyzer.table_metadata import build_metadata
from shufflefl_mq.parties.runtime.runner import CONNECTED, Runner, ingest_messages
from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.privacy.mechanisms.aggregator import Aggregate
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, RoundKind, get_scheduled_kind, sign_model
from shufflefl_mq.protocol.rounds import get_evaluation_timeout
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import (
    LINGER_SECONDS,
    BrokerError,
    Connection,
    Consumer,
    Transport,
    suppress_timeout,
)

_FINISH_POLL_SECONDS = 1.0
_MAX_LINGER_FACTOR = 10
# An empty stream is detectable only by a timeout. A new run always has one, so its timeout is shorter.
_STREAM_TIMEOUT_SECONDS, _NEW_RUN_STREAM_TIMEOUT_SECONDS = 1.0, 0.05

log = get_logger(__name__)


class StaleStateError(UserError):
    """The run is ahead of the analyzer's store."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. An old copy would publish a model version twice. Use the newest state, "
            "or end the run: run `shufflefl finish`, and start the analyzer again"
        )


class AnalyzerService:
    """Calls `on_publish` on the work thread with each published model, and records the holdout score it returns."""

    def __init__(
        self,
        run: Run,
        store: AnalyzerStore,
        transport: Transport,
        load_initial_weights: Callable[[], Weights],
        on_publish: Callable[[GlobalModel], float | None] = lambda _: None,
    ) -> None:
        store.join_run(run)
        self._run, self._store, self._transport = run, store, transport
        self._load_initial_weights, self._on_publish = load_initial_weights, on_publish
        self._receiver = (BatchReceiver if run.policy.trusted_shuffler else ShareReceiver)(run, store)
        self._identity, self._runner = store.get_identity(), Runner(store)
        self._optimiser = AdaptiveServerOptimiser(run)
        self._state: OptimiserState = {}
        self._header, self._needs_publish = ModelHeader(0, 0, False), True
        self._remaining_bytes, self._version_started_at = self._receiver.round_bytes, 0.0

    async def run(self) -> None:
        """Serve rounds until the final model is published."""
        async with self._runner:
            await self._runner.retry_with_backoff(self._serve_connection)

    async def _serve_connection(self) -> None:
        async with self._transport.connect() as connection:
            consumer = await connection.consume("batches", self._receiver.envelope.max_message_bytes)
            await self._runner.run_in_executor(self._restore_checkpoint)
            await self._reconcile_with_stream(connection)
            self._runner.set_health_state(CONNECTED)
            while True:
                if self._needs_publish:
                    await self._publish_model(connection)
                if self._header.final:
                    return
                await self._receive_batches(consumer)
                await self._runner.run_in_executor(self._finish_if_requested)

    async def _reconcile_with_stream(self, connection: Connection) -> None:
        """Before any publication, raise `StaleStateError` if the run is ahead, or end the run if that was requested."""
        run_in_executor, store, header = self._runner.run_in_executor, self._store, self._header
        subscriber, newest = ModelSubscriber(connection, self._run, self._runner.record_model_rejection), None
        timeout_seconds = _STREAM_TIMEOUT_SECONDS if header.version else _NEW_RUN_STREAM_TIMEOUT_SECONDS
        # The login of a run from an earlier release may not read models. A lost connection fails at its next use.
        with suppress(BrokerError):
            newest = await subscriber.find_latest_header(timeout_seconds)
        must_finish, has_missed = await run_in_executor(lambda: (store.finish_requested, store.has_missed_batches))
        if newest is not None and newest.version > header.version:
            if not must_finish:
                cause = f"{store.directory} is an old copy at version {header.version}"
                raise StaleStateError(f"the run is at model version {newest.version}, but {cause}")
            await run_in_executor(self._finish_with_model, await subscriber.receive_model())
            await subscriber.unsubscribe()
        elif header.final:
            return
        elif must_finish and (newest is None or has_missed):
            # The newest published version is unknown, and only the last possible one is sure to be newer.
            self._header = header.create_successor()._replace(version=self._run.max_version)
            await run_in_executor(store.finish_run, self._header)
        elif has_missed:
            raise StaleStateError(f"{store.directory} has missed batches, so it is an old copy")

    def _finish_with_model(self, model: GlobalModel) -> None:
        """Make the newest published `model` the final one, so that the rounds since the copy are not lost."""
        header = model.header if model.header.final else model.header.create_successor()
        if header.batch == self._header.batch:
            self._store.finish_run(header)
        else:
            self._state = self._optimiser.create_state(model.weights, model.scales)
            with self._store.transaction():
                self._store.metadata = model.metadata
                self._store.save_checkpoint(header, self._state)
        self._header = header

    async def _receive_batches(self, consumer: Consumer) -> None:
        messages: list[bytes] = []
        # Two shares of a chunk that are received in one batch never reach the disk, so a large round waits longer.
        linger_seconds = LINGER_SECONDS * min(max(self._remaining_bytes / (1 << 20), 1), _MAX_LINGER_FACTOR)
        async with suppress_timeout(_FINISH_POLL_SECONDS):
            messages = await consumer.receive_batch(self._remaining_bytes, linger_seconds)
        if messages:
            await consumer.acknowledge(await self._runner.run_in_executor(self._ingest_messages, messages))

    async def _publish_model(self, connection: Connection) -> None:
        model, messages = await self._runner.run_in_executor(self._sign_model)
        # One confirm at a time: readers find the newest model by the stream's last storage chunk.
        # With pipelined confirms, offset `last` gave an older model in 39 of 40 attempts.
        for message in messages:
            await connection.publish("models", [message])
        self._needs_publish = False
        await self._runner.run_in_executor(self._record_publication, model)

    def _sign_model(self) -> tuple[GlobalModel, list[bytes]]:
        weights = get_published_weights(self._run.optimiser, self._state, final=self._header.has_last_weights)
        model = GlobalModel(self._header, weights, self._optimiser.get_scales(self._state), self._store.metadata)
        step_size = self._optimiser.get_quantisation_step(self._state)
        return model, list(sign_model(model, self._run, self._identity, step_size))

    def _restore_checkpoint(self) -> None:
        """Reload and republish: after an error, memory may be ahead of the disk, and a stream may lose writes."""
        self._state, self._version_started_at = {}, time.monotonic()
        if (header := self._store.get_header()) is None:
            header = ModelHeader(0, 0, False, get_scheduled_kind(self._run, 0))
            with self._store.transaction():
                self._store.metadata = build_metadata(self._run, [])
                self._store.save_checkpoint(header, self._optimiser.create_state(self._load_initial_weights()))
        self._header, self._state, self._needs_publish = header, self._store.load_checkpoint(header), True

    def _ingest_messages(self, messages: Sequence[bytes]) -> list[int]:
        self._remaining_bytes -= sum(map(len, messages))
        kind = self._receiver.envelope.kind
        try:
            with self._store.transaction(), self._store.share_buffer.defer_writes():
                return ingest_messages(zip(messages), self._ingest_message, kind, self._runner.record_rejection)
        except StaleStateError:
            self._store.has_missed_batches = True
            raise

    def _ingest_message(self, message: bytes) -> None:
        chunk = self._receiver.envelope.open(message, self._receiver.senders.get_shared_key)
        applied = self._header.batch
        if chunk.sequence_number <= applied or self._header.final:
            # A shuffler resends a round until a model names it, so that model may have been lost.
            self._needs_publish |= chunk.sequence_number == applied and chunk.chunk_index == 0
            raise MessageRejectedError("duplicate")
        if chunk.sequence_number > applied + 1:
            raise StaleStateError(
                f"the run is at batch {chunk.sequence_number}, but {self._store.directory} has applied only {applied}: "
                "either it is an old copy, or a shuffler has skipped a round"
            )
        if (aggregate := self._receiver.add_chunk(chunk)) is not None:
            self._apply_aggregate(chunk.sequence_number, aggregate)

    def _apply_aggregate(self, batch: int, aggregate: Aggregate) -> None:
        run, store, kind, report_count = self._run, self._store, self._header.kind, sum(aggregate.level_counts)
        is_empty, statistics = aggregate is EMPTY_ROUND, None
        if is_empty and kind in (RoundKind.STATISTICS, RoundKind.TRAINING):
            store.budgets_exhausted = True
            if not self._can_evaluate():
                store.finish_requested = True
                return
        header = self._header._replace(batch=batch)
        if is_empty or kind in (RoundKind.STATISTICS, RoundKind.EVALUATION):
            header = header._replace(extra_round_count=header.extra_round_count + 1)
            loss_scale = self._optimiser.get_scales(self._state).loss_scale or 1.0
            result = ExtraRound(kind, report_count, aggregate.noise_stddev, gather_mean(aggregate.update), loss_scale)
            store.add_extra_round(batch, result)
        else:
            decoder = ModelUpdateDecoder(run.policy, header.round_number - 1, run.pacing.max_staleness)
            mean, rate = decoder.decode(aggregate.update, aggregate.noise_stddev), report_count / run.policy.cohort
            statistics = self._optimiser.apply_round(
                self._state, mean, participation_rate=rate, round_number=header.round_number
            )
        if kind is RoundKind.EVALUATION:
            self._start_version(header.create_successor())
        elif is_empty or kind is RoundKind.CLOSING or header.round_number == run.rounds:
            self._start_version(header.create_successor(RoundKind.EVALUATION if run.evaluation else None))
        else:
            self._start_version(header.create_successor(get_scheduled_kind(run, batch)))
        if kind is RoundKind.STATISTICS or self._header.has_last_weights:
            store.metadata = self._build_metadata()
        store.save_checkpoint(self._header, self._state, aggregate, statistics)
        self._remaining_bytes = self._receiver.round_bytes

    def _start_version(self, header: ModelHeader) -> None:
        self._header, self._needs_publish, self._version_started_at = header, True, time.monotonic()

    def _build_metadata(self) -> bytes:
        final_state = self._state if self._header.has_last_weights else None
        return build_metadata(self._run, self._store.get_extra_rounds(), final_state)

    def _can_evaluate(self) -> bool:
        return self._run.evaluation and self._header.round_number > 0 and not self._store.evaluation_cancelled

    def _finish_if_requested(self) -> None:
        """Publish a new version: the last one may already be published, and must never appear with other contents."""
        header = self._header
        if header.final or not self._store.finish_requested:
            return
        kind = None
        if self._can_evaluate() and header.kind is RoundKind.TRAINING:
            # A training round may be in flight, so the evaluation starts only after the next batch.
            kind = RoundKind.CLOSING
        elif self._can_evaluate():
            # The shuffler closes either round in time, unless a shuffler is stopped.
            timeout_seconds = get_evaluation_timeout(self._run.pacing) * (1 + (header.kind is RoundKind.EVALUATION))
            if time.monotonic() - self._version_started_at < timeout_seconds:
                return
        self._start_version(header.create_successor(kind))
        self._store.finish_run(self._header, self._build_metadata())

    def _record_publication(self, model: GlobalModel) -> None:
        self._store.remove_old_checkpoints(model.header)
        if (score := self._on_publish(model)) is not None:
            self._store.record_score(model.header, score)
        log.info("model published", version=model.header.version, final=model.header.final, score=score)
