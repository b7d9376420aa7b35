"""A broker inside one event loop, for simulations. It persists nothing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import get_args

from shufflefl_mq.protocol.roles import Queue, Route
from shufflefl_mq.transport.interface import (
    LINGER_SECONDS,
    Connection,
    Consumer,
    StreamReader,
    Transport,
    compute_prefetch,
    suppress_timeout,
    wait_for_condition,
)
from shufflefl_mq.transport.topology import MAX_DEAD_LETTERS, Topology


class InProcessBroker(Transport):
    """A `Transport` whose queues and stream are lists in memory."""

    def __init__(self, topology: Topology) -> None:
        self.routes: dict[Route, deque[bytes]] = {route: deque() for route in get_args(Route)}
        self.dead_letters: deque[bytes] = deque(maxlen=MAX_DEAD_LETTERS)
        self.first_offset = 0
        self._stream_free_bytes = topology.stream_bytes
        self.arrival_events = {route: asyncio.Event() for route in self.routes}

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        connection = _Connection(self)
        try:
            yield connection
        finally:
            for consumer in connection.consumers:
                consumer.requeue()

    @property
    def end_offset(self) -> int:
        """The offset that the next model message will have."""
        return self.first_offset + len(self.routes["models"])

    def append_messages(self, route: Route, messages: Sequence[bytes]) -> None:
        """Enqueue `messages`, and apply the stream's retention limit."""
        self.routes[route].extend(messages)
        if route == "models":
            self._stream_free_bytes -= sum(map(len, messages))
            while self._stream_free_bytes < 0:
                self._stream_free_bytes += len(self.routes[route].popleft())
                self.first_offset += 1
        self.arrival_events[route].set()


class _Consumer(Consumer):
    def __init__(self, broker: InProcessBroker, queue: Queue, max_message_bytes: int) -> None:
        self._broker, self._queue, self._max_message_bytes = broker, queue, max_message_bytes
        self._unacked: list[bytes] = []

    async def receive_batch(self, target_bytes: int = 0, linger_seconds: float = LINGER_SECONDS) -> list[bytes]:
        queued, prefetch = self._broker.routes[self._queue], compute_prefetch(self._max_message_bytes)
        await wait_for_condition(arrived := self._broker.arrival_events[self._queue], lambda: queued)
        async with suppress_timeout(linger_seconds):
            await wait_for_condition(arrived, lambda: len(queued) >= prefetch or sum(map(len, queued)) >= target_bytes)
        self._unacked = [queued.popleft() for _ in range(min(len(queued), prefetch))]
        return [message[: self._max_message_bytes + 1] for message in self._unacked]

    async def acknowledge(self, rejected_indices: Sequence[int] = ()) -> None:
        self._broker.dead_letters.extend(self._unacked[index] for index in rejected_indices)
        self._unacked = []

    def requeue(self) -> None:
        """Return the unacknowledged messages to the queue."""
        self._broker.append_messages(self._queue, self._unacked)


class _StreamReader(StreamReader):
    def __init__(self, broker: InProcessBroker, offset: int) -> None:
        self._broker, self._offset = broker, offset

    @property
    def has_unread(self) -> bool:
        return self._offset < self._broker.end_offset

    async def read_next(self) -> tuple[int, bytes]:
        await wait_for_condition(self._broker.arrival_events["models"], lambda: self.has_unread)
        offset = max(self._offset, self._broker.first_offset)
        self._offset = offset + 1
        return offset, self._broker.routes["models"][offset - self._broker.first_offset]

    async def wait_for_deliveries(self) -> None:
        """Return at once, since delivery is immediate."""

    async def close(self) -> None:
        """Do nothing, since a reader holds no resource."""


class _Connection(Connection):
    def __init__(self, broker: InProcessBroker) -> None:
        self._broker = broker
        self.consumers: list[_Consumer] = []

    async def publish(self, route: Route, messages: Sequence[bytes]) -> None:
        self._broker.append_messages(route, messages)

    async def consume(self, queue: Queue, max_message_bytes: int) -> Consumer:
        self.consumers.append(_Consumer(self._broker, queue, max_message_bytes))
        return self.consumers[-1]

    async def read_models(self, offset: int | None) -> StreamReader:
        return _StreamReader(self._broker, max(0, self._broker.end_offset - 1) if offset is None else offset)

    async def get_queue_depth(self, queue: Queue) -> int:
        return len(self._broker.routes[queue])
