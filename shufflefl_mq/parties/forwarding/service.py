"""The service loop of either shuffler: ingest messages, and forward one round at a time."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.parties.runtime.runner import CONNECTED, RejectionCallback, Runner, gather_or_cancel
from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.parties.runtime.time_grid import MAX_DRAIN_SECONDS, TimeGrid
from shufflefl_mq.protocol.messages.models import ModelHeader
from shufflefl_mq.protocol.roles import Queue, Route
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import Connection, Consumer, Transport, suppress_timeout

RESEND_SECONDS = 30.0  # It doubles with each resend, so that few copies queue up for an absent analyzer.
_ERASE_INTERVAL_SECONDS = 1.0  # An erasure costs several syncs and slows later commits, so fast rounds share one.
_BACKLOG_TIMEOUT_SECONDS = 10.0
_DRAIN_POLL_SECONDS = 0.25


class RoundHandler[S: ForwardingStore](ABC):
    """The synchronous logic of one shuffler. Each call is at most one transaction on its store."""

    queue: Queue
    max_message_bytes: int

    def __init__(self, run: Run, store: S, clock: Callable[[], float], on_reject: RejectionCallback) -> None:
        store.join_run(run)
        self._run, self._store, self._clock, self._on_reject = run, store, clock, on_reject

    def get_target_bytes(self) -> int:
        """Return how many bytes of messages would complete a round."""
        return 0

    @abstractmethod
    def ingest_messages(self, messages: Sequence[bytes]) -> list[int]:
        """Validate and store `messages`, and return the indices of those to dead-letter."""

    def apply_model_header(self, header: ModelHeader) -> None:
        """Record a published model, which acknowledges the round that it names."""
        with self._store.defer_sync(), self._store.transaction():  # The stream would deliver a lost header again.
            self._store.apply_model_header(header, self._clock())

    def poll_round(self, _has_backlog: bool, /) -> int | None:
        """Return the number of the in-flight round, if any. With a backlog, only a full round may close."""
        return self._store.get_in_flight_round()

    def get_wait_seconds(self) -> float | None:
        """Return the time until a round may be due without a new message, or None if it never is."""
        return None

    @abstractmethod
    def iter_messages(self, round_number: int) -> Iterator[tuple[Route, bytes]]:
        """Yield the round's outgoing messages, stopping early once it is no longer in flight."""


class ForwardingService:
    """Runs a `RoundHandler`, and resends the in-flight round until a model names it."""

    def __init__(
        self,
        handler_type: type[RoundHandler[Any]],
        run: Run,
        store: ForwardingStore,
        transport: Transport,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._run, self._store, self._transport, self._runner = run, store, transport, Runner(store)
        self._call, self._changed = self._runner.run_in_executor, asyncio.Event()
        self._backlog, self._erase_at = 0, 0.0
        if store.has_secrets:  # Otherwise only the erasure remains to be completed.
            self._handler = handler_type(run, store, clock, self._runner.record_rejection)

    async def run(self) -> None:
        """Serve until the final model, and then erase the run's secrets."""
        has_secrets, is_finished = self._store.has_secrets, self._store.is_finished
        async with self._runner:
            if has_secrets:
                # After the final model, neither late reports nor an absent broker delay the erasure for long.
                try:
                    async with asyncio.timeout(MAX_DRAIN_SECONDS if is_finished else None) as drain_timeout:
                        await self._runner.retry_with_backoff(lambda: self._serve_connection(drain_timeout))
                except TimeoutError:
                    if not drain_timeout.expired():
                        raise
            await self._runner.retry_with_backoff(lambda: self._call(self._store.erase_secrets))

    async def _serve_connection(self, drain_timeout: asyncio.Timeout) -> None:
        # A broker alarm blocks a publishing connection, with its acknowledgements. The other must drain the queue.
        async with self._transport.connect() as inbound, self._transport.connect() as outbound:
            queue_depth = await inbound.get_queue_depth(self._handler.queue)
            self._backlog = self._run.population if queue_depth is None else queue_depth
            consumer = await inbound.consume(self._handler.queue, self._handler.max_message_bytes)
            self._runner.set_health_state(CONNECTED)
            subscriber = ModelSubscriber(inbound, self._run, self._runner.record_model_rejection)
            async with asyncio.TaskGroup() as tasks:
                ingest_task = tasks.create_task(self._ingest_messages(consumer))
                # Nothing is forwarded until a model has shown that the store is not an old copy.
                await self._call(self._handler.apply_model_header, header := await subscriber.receive_header())
                forward_task = tasks.create_task(self._forward_rounds(outbound))
                while not header.final:
                    await self._call(self._handler.apply_model_header, header := await subscriber.receive_header())
                    self._changed.set()
                forward_task.cancel()
                if drain_timeout.when() is None:
                    drain_timeout.reschedule(asyncio.get_running_loop().time() + MAX_DRAIN_SECONDS)
                await self._count_late_reports()
                ingest_task.cancel()

    async def _ingest_messages(self, consumer: Consumer) -> None:
        while True:
            messages = None
            async with suppress_timeout(_BACKLOG_TIMEOUT_SECONDS if self._backlog else None):
                messages = await consumer.receive_batch(self._handler.get_target_bytes())
            if messages is None:  # The broker's queue depth was too high, or it gave none.
                self._backlog = 0
                self._changed.set()
                continue
            rejected_indices = await self._call(self._handler.ingest_messages, messages)  # Commit, then acknowledge.
            self._backlog = max(0, self._backlog - len(messages))
            self._changed.set()
            await consumer.acknowledge(rejected_indices)

    async def _forward_rounds(self, connection: Connection) -> None:
        clock, sent_round, resend_at, resend_delay = asyncio.get_running_loop().time, 0, 0.0, RESEND_SECONDS
        while True:
            self._changed.clear()
            wait_seconds, round_number = await self._call(self._poll_round, self._backlog > 0)
            if round_number is not None and (round_number != sent_round or clock() >= resend_at):
                started_at = clock()
                await self._send_round(connection, round_number)
                # A round that took hours to send may take the other parties as long again.
                first_delay = RESEND_SECONDS + clock() - started_at
                resend_delay = 2 * resend_delay if round_number == sent_round else first_delay
                sent_round, resend_at = round_number, clock() + resend_delay
            await self._erase_and_wait(wait_seconds if round_number is None else resend_at - clock())

    def _poll_round(self, has_backlog: bool) -> tuple[float | None, int | None]:
        return self._handler.get_wait_seconds(), self._handler.poll_round(has_backlog)

    async def _send_round(self, connection: Connection, round_number: int) -> None:
        messages = self._handler.iter_messages(round_number)
        item = await self._call(next, messages, None)
        while item:
            route, message = item  # The next message is computed while this one is published.
            item, _ = await gather_or_cancel(self._call(next, messages, None), connection.publish(route, [message]))

    async def _count_late_reports(self) -> None:
        """Wait for the reports that were in transit when the run ended, so that they count as dropped."""
        grid = TimeGrid(self._run.pacing.round_seconds)
        await asyncio.sleep(grid.delay_seconds + grid.step_seconds)
        self._changed.set()
        while self._changed.is_set() or self._backlog:
            self._changed.clear()
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self._call(self._store.erase_deleted_data)

    async def _erase_and_wait(self, timeout_seconds: float | None) -> None:
        """Wait up to `timeout_seconds` for a change, or until a deferred or blocked erasure can be retried."""
        if self._store.needs_erasing and time.monotonic() >= self._erase_at:
            await self._call(self._store.erase_deleted_data)
            self._erase_at = time.monotonic() + _ERASE_INTERVAL_SECONDS
        if self._store.needs_erasing:
            timeout_seconds = min(timeout_seconds or _ERASE_INTERVAL_SECONDS, self._erase_at - time.monotonic())
        async with suppress_timeout(timeout_seconds):
            await self._changed.wait()
