"""Any number of clients in one process, over any number of connections."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import batched
from typing import NamedTuple

from shufflefl_mq.parties.client import scheduling
from shufflefl_mq.parties.client.connection import ClientSubscriber, LazyConnection
from shufflefl_mq.parties.client.ledger.outbox import OutboxMessage
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.report_schedule import ReportSchedule
from shufflefl_mq.parties.client.reporter import Learner, Reporter, RoundEncoders
from shufflefl_mq.parties.client.scheduling import Participation, Participations, Scheduler
from shufflefl_mq.parties.runtime.runner import CONNECTED, Runner, gather_or_cancel
from shufflefl_mq.parties.runtime.time_grid import MAX_DRAIN_SECONDS, TimeGrid
from shufflefl_mq.protocol.messages.models import GlobalModel
from shufflefl_mq.protocol.messages.payloads import BundleCodec
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import Transport, suppress_timeout, wait_for_condition

_RUN_ONCE_TIMEOUT_SECONDS = 15.0
_RUN_ONCE_MAX_ROUND_SECONDS = 20.0  # Bounds the time grid, so that a daily job does not wait for hours.
_BATCHING_SECONDS = 0.025
_RUN_ENDED_HINT = (
    ". This client does not have the final model: if the run has ended while it was away, "
    "get the exported model from the analyzer's operator, and run `shufflefl personalise`"
)


class _TrainingRequest(NamedTuple):
    model: GlobalModel
    clients: Sequence[int]
    future: asyncio.Future[list[OutboxMessage]]


class ClientPool:
    """The client role: subscribes to models, schedules its clients, and sends their stored reports."""

    def __init__(
        self,
        run: Run,
        ledger: Ledger,
        transport: Transport,
        learner: Learner,
        target_epsilons: Sequence[float],
        *,
        connections: int = 1,
        scheduler: Scheduler | None = None,
        encoders: RoundEncoders | None = None,
        on_final: Callable[[GlobalModel], None] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._on_final, self._clock = on_final, clock
        self._run, self._ledger, self._transport = run, ledger, transport
        self._reporter = Reporter(run, ledger, learner, target_epsilons, encoders)
        self._batch_size, self._bundles = learner.batch_size, BundleCodec(run)
        self._scheduler = scheduler or scheduling.create_default_scheduler(run, ledger.get_public_keys(), clock)
        self._clients = clients = range(len(target_epsilons))
        self._groups = [clients[first::connections] for first in clients[:connections]]
        self._runner = Runner(ledger, _RUN_ENDED_HINT)
        self._requests: deque[_TrainingRequest] = deque()
        self._has_work = asyncio.Event()
        self._final_model: GlobalModel | None = None
        self._resent_clients: set[int] = set()
        self._request_counts = Counter[int]()  # By model version.
        self.byte_counts = {"up": 0, "down": 0}

    async def run(self) -> None:
        """Participate until the final model has been personalised."""
        await self._run_clients(self._scheduler, math.inf, self._run.pacing.round_seconds)

    async def run_once(self) -> None:
        """Run the participations that are due or were missed. An outage raises `RetryTimeoutError`."""
        ledger, now = self._ledger, self._clock()
        public_keys, last_run_at = ledger.get_public_keys(), ledger.last_run_at

        def is_due(client: int) -> bool:
            return (
                last_run_at is None
                or scheduling.get_next_participation_time(self._run, public_keys[client], last_run_at) <= now
            )

        round_seconds = min(self._run.pacing.round_seconds, _RUN_ONCE_MAX_ROUND_SECONDS)
        await self._run_clients(partial(scheduling.schedule_once, is_due), _RUN_ONCE_TIMEOUT_SECONDS, round_seconds)
        ledger.record_last_run(now)

    async def _run_clients(self, scheduler: Scheduler, timeout_seconds: float, round_seconds: float) -> None:
        if self._ledger.is_finished:
            return
        public_key, grid = self._ledger.get_public_keys()[0], None
        if round_seconds:
            grid = TimeGrid.from_key(round_seconds, public_key)
            # Otherwise the first connection of a scheduled job would show how long its data took to read.
            start_grid = TimeGrid.from_key(min(round_seconds, _RUN_ONCE_MAX_ROUND_SECONDS), public_key)
            await asyncio.sleep(start_grid.get_next_time(self._clock()) - self._clock())
        async with self._runner:
            worker = asyncio.create_task(self._process_requests())
            try:
                serve_group = partial(self._serve_group, scheduler, timeout_seconds, grid)
                await gather_or_cancel(*map(serve_group, self._groups))
                # Every connection is closed first, or the broker would see how long personalisation takes.
                if self._final_model is not None:
                    await self._runner.retry_with_backoff(partial(self._finish_run, self._final_model), timeout_seconds)
            finally:
                worker.cancel()

    async def _serve_group(
        self, scheduler: Scheduler, timeout_seconds: float, grid: TimeGrid | None, clients: Sequence[int]
    ) -> None:
        """Serve `clients` over one connection at a time, and reconnect after a transient error."""
        schedule = ReportSchedule(grid, self._clock) if grid else None
        needs_resend = True

        async def serve_connection() -> None:
            nonlocal needs_resend
            connection = LazyConnection(self._transport)
            subscriber = ClientSubscriber(
                connection, self._run, self._runner, retry_forever=timeout_seconds == math.inf
            )
            try:
                await connection.open()
                self._runner.set_health_state(CONNECTED)
                if needs_resend:
                    unsent = await self._runner.run_in_executor(self._load_unsent_reports, clients)
                    await self._send_reports(connection, unsent)
                    # A schedule retains its reports, and the outbox would release them early.
                    needs_resend = schedule is None
                async with aclosing(self._iter_participations(scheduler, subscriber, clients)) as participations:
                    if schedule is None:
                        async for participation in participations:
                            await self._run_participation(connection, participation)
                    else:
                        await self._run_scheduled_participations(connection, participations, schedule)
            finally:
                self.byte_counts["down"] += subscriber.received_bytes
                await connection.aclose()

        try:
            await self._runner.retry_with_backoff(serve_connection, timeout_seconds)
        finally:
            if schedule is not None:
                schedule.close()

    async def _iter_participations(
        self, scheduler: Scheduler, subscriber: ClientSubscriber, clients: Sequence[int]
    ) -> Participations:
        """Yield the participations of `scheduler` that can produce a report, and stop at the final model."""
        async with aclosing(scheduler(subscriber, clients)) as participations:
            async for participation in participations:
                if participation.model.header.final:
                    self._final_model = participation.model
                    return
                if participation.clients and not subscriber.is_model_stale:
                    yield participation

    async def _run_scheduled_participations(
        self, connection: LazyConnection, participations: Participations, schedule: ReportSchedule
    ) -> None:
        """Download models and publish reports on the grid. Neither waits for the work thread."""
        async with asyncio.TaskGroup() as tasks:
            publisher = tasks.create_task(schedule.publish_reports(partial(self._send_reports, connection)))
            async for model, clients in participations:
                if not schedule.is_overloaded:
                    batches = self._split_clients(clients)
                    schedule.add_participation([self._submit_batch(model, batch) for batch in batches])
            async with suppress_timeout(None if self._final_model is None else MAX_DRAIN_SECONDS):
                await schedule.wait_until_empty()
            publisher.cancel()

    async def _run_participation(self, connection: LazyConnection, participation: Participation) -> None:
        """Without a grid, train each batch of clients while the previous batch is being sent."""
        stored: list[OutboxMessage] = []
        for batch in self._split_clients(participation.clients):
            pending = self._submit_batch(participation.model, batch)
            try:
                await self._send_reports(connection, stored)
                stored = await pending
            finally:
                # After an error it must not run later: the next connection sends only what is stored by then.
                pending.cancel()
        await self._send_reports(connection, stored)

    async def _finish_run(self, model: GlobalModel) -> None:
        """Personalise every client on the final `model`, with no connection open."""
        for batch in self._split_clients(self._clients):
            await self._runner.run_in_executor(self._reporter.process_model, model, batch)
        if self._on_final:
            await self._runner.run_in_executor(self._on_final, model)
        await self._runner.run_in_executor(self._ledger.finish_run)

    def _split_clients(self, clients: Sequence[int]) -> list[Sequence[int]]:
        return list(batched(clients, self._batch_size, strict=False))

    def _submit_batch(self, model: GlobalModel, clients: Sequence[int]) -> asyncio.Future[list[OutboxMessage]]:
        self._requests.append(request := _TrainingRequest(model, clients, asyncio.Future()))
        self._request_counts[model.header.version] += 1
        self._has_work.set()
        return request.future

    async def _send_reports(self, connection: LazyConnection, reports: Sequence[OutboxMessage]) -> None:
        if reports:
            bundles = self._bundles.join_reports([report.message for report in reports])
            self.byte_counts["up"] += sum(map(len, bundles))
            await connection.publish("reports", bundles)
            self._ledger.outbox.confirm_messages([report.id for report in reports])

    async def _process_requests(self) -> None:
        """Serve the requests of many connections in one call and one commit."""
        while True:
            await wait_for_condition(self._has_work, lambda: self._requests)
            async with suppress_timeout(_BATCHING_SECONDS):
                await wait_for_condition(self._has_work, self._is_batch_full)
            if not (requests := self._pop_requests()):
                continue
            try:
                stored = await self._runner.run_in_executor(self._create_reports, requests)
            except Exception as error:  # noqa: BLE001 - each requester raises it
                for request in requests:
                    if not request.future.done():
                        request.future.set_exception(error)
            else:
                for request, reports in zip(requests, stored, strict=True):
                    if not request.future.done():
                        request.future.set_result(reports)

    def _is_batch_full(self) -> bool:
        """Test whether no request can join: the batch has no room, or every connection has asked for its model."""
        model, clients, _ = self._requests[0]
        is_last = self._request_counts[model.header.version] >= len(self._groups)
        return is_last or len(self._requests) * len(clients) >= self._batch_size

    def _pop_requests(self) -> list[_TrainingRequest]:
        requests: list[_TrainingRequest] = []
        capacity = self._batch_size
        while self._requests and len(self._requests[0].clients) <= capacity:
            if requests and self._requests[0].model.header != requests[0].model.header:
                break
            if not (request := self._requests.popleft()).future.done():
                requests.append(request)
                capacity -= len(request.clients)
        return requests

    def _load_unsent_reports(self, clients: Sequence[int]) -> list[OutboxMessage]:
        stored = self._ledger.outbox.get_unsent_messages(clients)
        self._resent_clients.difference_update(clients)
        self._resent_clients.update(report.client for report in stored)
        return stored

    def _create_reports(self, requests: Sequence[_TrainingRequest]) -> list[list[OutboxMessage]]:
        stored: list[list[OutboxMessage]] = [[] for _ in requests]
        indices = {client: index for index, request in enumerate(requests) for client in request.clients}
        model = requests[0].model
        # Without a newer model, a client repeats the last report, in case the broker has lost it.
        repeats = self._ledger.outbox.get_last_reports(indices.keys() - self._resent_clients, model.header.version)
        self._resent_clients.difference_update(indices)
        for report in repeats + self._reporter.process_model(model, list(indices)):
            stored[indices[report.client]].append(report)
        return stored
