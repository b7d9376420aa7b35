"""When stored reports are published: on a public grid of times, so that training time is not observable."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.client.ledger.outbox import OutboxMessage
from shufflefl_mq.parties.runtime.time_grid import TimeGrid
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.interface import wait_for_condition

log = get_logger(__name__)


type _BatchResult = list[OutboxMessage] | BaseException


class _PendingParticipation(NamedTuple):
    received_at: float
    results: asyncio.Task[list[_BatchResult]]


class ReportSchedule:
    """One connection's unpublished participations. It outlives the connection, so reconnecting changes no time."""

    def __init__(self, grid: TimeGrid, clock: Callable[[], float]) -> None:
        self._grid, self._clock = grid, clock
        self._pending: deque[_PendingParticipation] = deque()
        self._changed = asyncio.Event()
        self._overrun_count = 0

    @property
    def is_overloaded(self) -> bool:
        """Whether a participation is unpublished after two delays, so that further ones would become stale."""
        # Rounding to the grid adds up to one step, and the publication itself takes time.
        max_age_seconds = 2 * self._grid.delay_seconds + 1.5 * self._grid.step_seconds
        return bool(self._pending) and self._clock() - self._pending[0].received_at > max_age_seconds

    def add_participation(self, batches: Sequence[Awaitable[list[OutboxMessage]]]) -> None:
        """Schedule the reports of all `batches` for one time. Call it as soon as their model has arrived."""
        received_at = self._clock()
        results = asyncio.gather(*batches, return_exceptions=True)
        task = asyncio.create_task(self._delay_results(received_at, results))
        self._pending.append(_PendingParticipation(received_at, task))
        self._changed.set()

    async def publish_reports(self, publish: Callable[[list[OutboxMessage]], Awaitable[None]]) -> None:
        """Publish each participation at its time, until cancelled. A batch's error is also raised at that time."""
        while True:
            await wait_for_condition(self._changed, lambda: self._pending)
            results = await asyncio.shield(self._pending[0].results)
            await publish([report for result in results if isinstance(result, list) for report in result])
            self._pending.popleft()
            self._changed.set()
            for result in results:
                if isinstance(result, BaseException):
                    raise result

    async def wait_until_empty(self) -> None:
        """Return when `publish_reports` has published every participation."""
        await wait_for_condition(self._changed, lambda: not self._pending)

    def close(self) -> None:
        """Cancel the unpublished participations. Reports that are already stored stay in the outbox."""
        for participation in self._pending:
            participation.results.cancel()

    async def _delay_results(self, received_at: float, pending: Awaitable[list[_BatchResult]]) -> list[_BatchResult]:
        results, stored_at = await pending, self._clock()
        if stored_at - received_at > self._grid.delay_seconds:
            self._overrun_count += 1
            if self._overrun_count.bit_count() == 1:
                log.warning(
                    "training took longer than delay_seconds, so report times show its duration in multiples "
                    "of that. Use a faster machine, or ask the operator for a larger round_seconds",
                    training_seconds=round(stored_at - received_at, 3),
                    delay_seconds=self._grid.delay_seconds,
                    times=self._overrun_count,
                )
        await asyncio.sleep(self._grid.get_publication_time(received_at, stored_at) - self._clock())
        return results


def warn_if_unpaced(run: Run) -> None:
    """Warn a deployed client's owner if `run` has no time grid."""
    if not run.pacing.round_seconds:
        log.warning(
            "round_seconds is 0, so each report is published when its training ends. The operators can see "
            "how long training takes, which depends on the data and is not covered by epsilon"
        )
