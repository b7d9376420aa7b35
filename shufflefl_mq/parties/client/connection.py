"""A client's connection, which is open only around its participations, and the staleness of its downloads."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack

from shufflefl_mq.parties.runtime.runner import CONNECTED, RetryTimeoutError, Runner
from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.protocol.messages.models import GlobalModel, count_model_bytes, has_empty_last_chunk
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from shufflefl_mq.protocol.roles import Route
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import BrokerError, Connection, StreamReader, Transport

_FAST_DOWNLOAD_SECONDS = 1.0
_SKIPPED_CHECK_COUNT = 7


class LazyConnection:
    """A connection that opens on use, so that the broker's memory scales with the cohort."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._exit_stack, self._lock = transport, AsyncExitStack(), asyncio.Lock()
        self._connection: Connection | None = None
        self._is_publishing = self._closes_when_idle = False

    async def open(self) -> Connection:
        """Return the underlying connection, after opening it if necessary."""
        async with self._lock:
            if self._connection is None:
                self._connection = await self._exit_stack.enter_async_context(self._transport.connect())
            return self._connection

    async def aclose(self) -> None:
        """Close the underlying connection, unless a publication is in progress."""
        async with self._lock:
            if not self._is_publishing:
                self._connection = None
                await self._exit_stack.aclose()

    async def close_when_idle(self) -> None:
        """Close the connection, and close it again after each `publish` until the next `read_models`."""
        self._closes_when_idle = True
        await self.aclose()

    async def publish(self, route: Route, messages: Sequence[bytes]) -> None:
        self._is_publishing = True
        try:
            await (await self.open()).publish(route, messages)
        finally:
            self._is_publishing = False
        if self._closes_when_idle:
            await self.aclose()

    async def read_models(self, offset: int | None) -> StreamReader:
        self._closes_when_idle = False
        return await (await self.open()).read_models(offset)


class ClientSubscriber(ModelSubscriber):
    """Also detects a model that arrived so late that a report on it is certain to be stale.

    That depends on the versions published during its download, and never on the training time, which depends on the
    data. A stalled run publishes no versions, so it gets the reports that it waits for.
    """

    def __init__(self, connection: LazyConnection, run: Run, runner: Runner, *, retry_forever: bool = True) -> None:
        super().__init__(connection, run, runner.record_model_rejection)
        self._lazy_connection, self._runner, self._retry_forever = connection, runner, retry_forever
        self._checks_to_skip = 0
        self.is_model_stale = False

    async def receive_model(self) -> GlobalModel:
        return await self.poll_model() or await self._check_staleness(super().receive_model())

    async def poll_model(self) -> GlobalModel | None:
        return await self._check_staleness(super().poll_model())

    async def release_connection(self) -> None:
        """Release the broker's resources before a long idle period."""
        await self.unsubscribe()
        await self._lazy_connection.close_when_idle()

    def _on_empty_stream(self) -> None:
        cause = "it holds no model, so the analyzer has not started or is cut off"
        if not self._retry_forever:
            raise BrokerError(cause)
        self._runner.set_health_state(self._runner.describe_transient_error(BrokerError(cause)))

    def _on_download_restart(self, version_count: int) -> None:
        if version_count > self._run.pacing.max_staleness:
            self._runner.set_health_state(cause := self._describe_slow_connection(version_count))
            if not self._retry_forever:
                raise RetryTimeoutError(cause)

    async def _check_staleness[M: (GlobalModel, GlobalModel | None)](self, download: Awaitable[M]) -> M:
        started_at, staleness, run = time.monotonic(), 0, self._run
        model = await download
        if model is not None and not model.header.final and self._may_be_stale(time.monotonic() - started_at):
            model, staleness = await self._measure_staleness(model)
        # The report's upload uses the same connection.
        upload_staleness = staleness and staleness * count_report_bytes(run.policy) // count_model_bytes(run)
        self.is_model_stale = staleness + upload_staleness > run.pacing.max_staleness
        self._runner.set_health_state(self._describe_slow_connection(staleness) if self.is_model_stale else CONNECTED)
        return model

    def _describe_slow_connection(self, staleness: int) -> str:
        return (
            f"skipping turns: the link is too slow. {staleness} versions pass during a model's download, and the "
            f"shuffler drops reports older than {self._run.pacing.max_staleness}, so no budget is being spent. "
            "Use a faster link, or ask the operator for a run with a larger round_seconds"
        )

    def _may_be_stale(self, download_seconds: float) -> bool:
        pacing = self._run.pacing
        if download_seconds < max(_FAST_DOWNLOAD_SECONDS, pacing.round_seconds * pacing.max_staleness / 2):
            return False
        self._checks_to_skip -= 1
        return self._checks_to_skip < 0

    async def _measure_staleness(self, model: GlobalModel) -> tuple[GlobalModel, int]:
        """Return the model to use, and its staleness in versions."""
        if has_empty_last_chunk(self._run):
            return model, max(0, (await self.fetch_latest_header()).version - model.header.version)
        # Fetching the header of a single-chunk model downloads it, which takes as long as the last download.
        await self.unsubscribe()
        if (newer := await super().poll_model()) is not None:
            return newer, 0 if newer.header.final else newer.header.version - model.header.version
        if not self._run.pacing.round_seconds:
            # The delay was the wait for the round's end, which will recur.
            self._checks_to_skip = _SKIPPED_CHECK_COUNT
        return model, 0
