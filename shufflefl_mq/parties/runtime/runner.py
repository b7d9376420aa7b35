"""The event-loop utilities of every role: one work thread, retries with backoff, and message ingestion."""

import asyncio
import math
import secrets
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import uvloop

from shufflefl_mq.logs import get_logger
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.storage.disk import is_transient, write_heartbeat
from shufflefl_mq.storage.store import Store
from shufflefl_mq.transport.interface import ALARM_LISTENER, BrokerError

CONNECTED = "connected"
HEARTBEAT_SECONDS = 2.0
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 3.0

type RejectionCallback = Callable[[str, str], None]
"""Counts a rejection, given the kind of message and the reason."""

log = get_logger(__name__)


class RetryTimeoutError(ConnectionError):
    """A transient error lasted longer than the timeout."""


class Runner:
    """Runs disk work and arithmetic in order on one thread, so the event loop never misses a heartbeat."""

    def __init__(self, store: Store, broker_error_hint: str = "") -> None:
        self._store, self._broker_error_hint = store, broker_error_hint
        self._executor = ThreadPoolExecutor(1, store.ROLE)
        self._health_state = ""
        self._rejection_counts: Counter[str] = Counter()

    async def __aenter__(self) -> Self:
        self._record_health_state("starting")
        ALARM_LISTENER.set(self._record_alarm)
        self._write_heartbeat()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Wait for the work thread, which may be training: the store must stay open until it ends."""
        try:
            await await_shielded(asyncio.to_thread(self._executor.shutdown))
        finally:
            self._heartbeat_timer.cancel()

    def _write_heartbeat(self) -> None:
        write_heartbeat(self._store.directory)
        self._heartbeat_timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._write_heartbeat)

    def run_in_executor[T, *Args](self, function: Callable[[*Args], T], *args: *Args) -> Awaitable[T]:
        """Call `function` on the work thread."""
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    async def retry_with_backoff(
        self, operation: Callable[[], Awaitable[None]], timeout_seconds: float = math.inf
    ) -> None:
        """Retry `operation` after broker and disk errors. Raise `RetryTimeoutError` after `timeout_seconds`."""
        backoff_seconds, clock = _INITIAL_BACKOFF_SECONDS, asyncio.get_running_loop().time
        deadline = clock() + timeout_seconds
        while True:
            started_at = clock()
            try:
                return await operation()
            except Exception as error:  # noqa: BLE001 - a permanent error is raised again
                self.set_health_state(self.describe_transient_error(error))
            if clock() > deadline:
                raise RetryTimeoutError(self._health_state)
            was_stable = clock() - started_at > _MAX_BACKOFF_SECONDS
            backoff_seconds = _INITIAL_BACKOFF_SECONDS if was_stable else min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            # Jitter, so that thousands of clients do not reconnect at the same time.
            await asyncio.sleep(backoff_seconds * secrets.SystemRandom().uniform(0.5, 1))

    def describe_transient_error(self, error: BaseException) -> str:
        """Return the health state for a transient `error`. Raise any other error, without its exception group."""
        if isinstance(error, BaseExceptionGroup):
            return min(map(self.describe_transient_error, error.exceptions))
        if isinstance(error, BrokerError):
            return f"waiting for the broker: {error}{self._broker_error_hint}"
        if is_transient(error):
            return f"waiting for the disk: {error}"
        raise error

    def set_health_state(self, health_state: str) -> None:
        """Log and store `health_state`. Waiting for the work thread here would reveal when a client's training ends."""
        if health_state != self._health_state:
            self._health_state = health_state
            (log.info if health_state == CONNECTED else log.warning)(health_state, role=self._store.ROLE.value)
            self._executor.submit(self._record_health_state, health_state)

    def _record_alarm(self, alarm: str | None) -> None:
        self.set_health_state(f"waiting for the broker: {alarm}" if alarm else CONNECTED)

    def _record_health_state(self, health_state: str) -> None:
        with suppress(sqlite3.OperationalError):
            self._store.health_state = health_state

    def record_model_rejection(self, reason: str) -> None:
        """Count a rejected model, without waiting for the work thread."""
        self._executor.submit(self.record_rejection, "model", reason)

    def record_rejection(self, kind: str, reason: str) -> None:
        """Count a rejected message, on the work thread. Log only at powers of 2, so a flood cannot fill the log."""
        self._store.increment_counters({f"refused.{kind}.{reason}": 1})
        self._rejection_counts[kind + reason] += 1
        if reason != "duplicate" and (count := self._rejection_counts[kind + reason]).bit_count() == 1:
            log.warning("message refused", role=self._store.ROLE.value, kind=kind, reason=reason, times=count)


def ingest_messages(
    messages: Iterable[Iterable[bytes]], ingest: Callable[[bytes], None], kind: str, on_reject: RejectionCallback
) -> list[int]:
    """Call `ingest` on each chunk of each message, and return the indices of the messages to dead-letter."""
    rejected_indices = set()
    for index, chunks in enumerate(messages):
        for chunk in chunks:
            try:
                ingest(chunk)
            except MessageRejectedError as rejection:
                on_reject(kind, rejection.reason)
                if rejection.reason != "duplicate":  # Duplicates are normal under at-least-once delivery.
                    rejected_indices.add(index)
    return sorted(rejected_indices)


async def gather_or_cancel(*awaitables: Awaitable[Any]) -> list[Any]:
    """Await all `awaitables`. The first error cancels the others, and is raised without an exception group."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def await_shielded[T](awaitable: Awaitable[T]) -> T:
    """Await an uninterruptible `awaitable`, such as a thread. A cancellation takes effect after it ends."""
    future, cancellation = asyncio.ensure_future(awaitable), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation from future.exception()
    return future.result()


def run_blocking[T](main: Callable[[], Awaitable[T]]) -> T:
    """Run `main` in an event loop on another thread, so that Ctrl-C reaches it as an orderly cancellation."""
    cancel: Future[Callable[[], object]] = Future()

    async def run_cancellable() -> T:
        task = asyncio.ensure_future(main())
        cancel.set_result(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        return await task

    with ThreadPoolExecutor(1, "shufflefl") as thread:
        outcome = thread.submit(uvloop.run, run_cancellable())
        try:
            return outcome.result()
        finally:
            if not outcome.done():
                cancel.result()()
