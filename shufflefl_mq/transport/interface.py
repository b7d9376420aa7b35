"""The broker interface that the parties use."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Protocol

from shufflefl_mq.protocol.roles import Queue, Route

LINGER_SECONDS = 0.05  # A commit for each delivery would cost the shuffler more than its reports do.

ALARM_LISTENER: ContextVar[Callable[[str | None], None]] = ContextVar("alarm_listener", default=lambda _: None)
"""Called with a description when the broker blocks a connection of this context, and with None when it unblocks."""


class BrokerError(Exception):
    """The connection is unusable. Its unconfirmed messages may still arrive, in any order."""


class Consumer(Protocol):
    """One queue's deliveries. Even an acknowledged one can be redelivered after a broker crash."""

    async def receive_batch(self, target_bytes: int = 0, linger_seconds: float = LINGER_SECONDS) -> list[bytes]:
        """Wait for a message, then up to `linger_seconds` for `target_bytes` in total, and return all received."""

    async def acknowledge(self, rejected_indices: Sequence[int] = ()) -> None:
        """Acknowledge the last batch, dead-lettering its messages at `rejected_indices`."""


class StreamReader(Protocol):
    """A cursor in the model stream."""

    @property
    def has_unread(self) -> bool:
        """Whether a message has arrived that `read_next` has not yet returned."""

    async def read_next(self) -> tuple[int, bytes]:
        """Return a message's offset and body. Offsets increase, with gaps for RabbitMQ's internal entries."""

    async def wait_for_deliveries(self) -> None:
        """Return once everything that the broker has sent so far has arrived, however slow the connection."""

    async def close(self) -> None:
        """Stop reading."""


class ModelSource(Protocol):
    """Access to the model stream."""

    async def read_models(self, offset: int | None) -> StreamReader:
        """Read from `offset`, or the oldest retained message if that is later. None means the newest message."""


class Connection(ModelSource, Protocol):
    """One broker connection. Any call may raise `BrokerError`."""

    async def publish(self, route: Route, messages: Sequence[bytes]) -> None:
        """Return once the broker has confirmed `messages`. Those that a full queue rejects are retried briefly."""

    async def consume(self, queue: Queue, max_message_bytes: int) -> Consumer:
        """Consume `queue`. An oversized message is truncated to `max_message_bytes + 1`, so it stays invalid."""

    async def get_queue_depth(self, queue: Queue) -> int | None:
        """Return the number of undelivered messages, or None if the broker denies it to this login."""


class Transport(Protocol):
    """A broker that a party can connect to."""

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Open a connection for the duration of the context."""


def compute_prefetch(max_message_bytes: int) -> int:
    """Return the limit on unacknowledged messages: enough to fill a group commit, within about 32 MiB."""
    # CloudAMQP's shared plans close a connection that has more than 1,000, and a stream reader adds to them.
    return max(8, min(990, (32 << 20) // max_message_bytes))


@asynccontextmanager
async def suppress_timeout(timeout_seconds: float | None) -> AsyncIterator[None]:
    """Cancel the block after `timeout_seconds`, and continue after it without an error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            yield


async def wait_for_condition(changed: asyncio.Event, condition: Callable[[], object]) -> None:
    """Return when `condition()` is true. Whatever can make it true must set `changed`."""
    while not condition():
        changed.clear()
        await changed.wait()
