"""RabbitMQ consumers, for a queue and for the model stream."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiormq import Channel, spec
from aiormq.abc import DeliveredMessage

from shufflefl_mq.protocol.messages.framing import MAX_MESSAGE_BYTES
from shufflefl_mq.transport.interface import (
    LINGER_SECONDS,
    BrokerError,
    Consumer,
    StreamReader,
    compute_prefetch,
    suppress_timeout,
    wait_for_condition,
)
from shufflefl_mq.transport.watched_socket import CLOSED_REASON, WatchedSocket

_MAX_PREFETCH = 8  # Acknowledging each small model costs a client and the broker about 5% of their time.
_SMALL_MESSAGE_BYTES = 64 << 10
_FAST_DELIVERY_SECONDS = 1.0


class _Delivery(NamedTuple):
    tag: int
    properties: spec.Basic.Properties
    body: bytes


class DeliveryBuffer:
    """The deliveries of a dedicated channel. Waiting raises `BrokerError` once the channel or its queue is gone."""

    def __init__(self, channel: Channel, socket: WatchedSocket, max_message_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._channel, self._socket, self._max_message_bytes = channel, socket, max_message_bytes
        self._call, self._closing, self._changed = socket.call_with_idle_timeout, channel.closing, asyncio.Event()
        self._consumer_tag, self._received_bytes = "", 0
        self._deliveries: deque[_Delivery] = deque()
        self._is_ready: Callable[[], object] = lambda: self._deliveries
        self._failure_reason: str | None = None
        self._closing.add_done_callback(self._on_closed)
        channel.on_consumer_cancel_callbacks.add(self._on_cancelled)

    async def start_consuming(self, queue: str, prefetch: int, **options: Any) -> None:
        """Start consuming `queue`."""
        await self._call(self._channel.basic_qos(prefetch_count=prefetch))
        reply = await self._call(self._channel.basic_consume(queue, self._on_delivery, **options))
        self._consumer_tag = reply.consumer_tag or ""

    async def _on_delivery(self, message: DeliveredMessage) -> None:
        body = message.body[: self._max_message_bytes + 1]
        self._deliveries.append(_Delivery(message.delivery_tag or 0, message.header.properties, body))
        self._received_bytes += len(body)
        if self._is_ready():
            self._changed.set()

    def _on_closed(self, closing: asyncio.Future[Any]) -> None:
        self._failure_reason = str((not closing.cancelled() and closing.exception()) or "") or CLOSED_REASON
        self._changed.set()

    def _on_cancelled(self, _: object) -> None:
        self._failure_reason = "the broker cancelled the consumer"
        self._changed.set()

    async def _wait_until(self, is_ready: Callable[[], object]) -> None:
        self._is_ready = is_ready
        await wait_for_condition(self._changed, lambda: is_ready() or self._failure_reason is not None)
        if self._failure_reason is not None:
            raise self._socket.record_failure(self._failure_reason)


class RabbitConsumer(DeliveryBuffer, Consumer):
    """A queue's deliveries, received and acknowledged in batches."""

    _tags: Sequence[int] = ()

    async def receive_batch(self, target_bytes: int = 0, linger_seconds: float = LINGER_SECONDS) -> list[bytes]:
        await self._wait_until(lambda: self._deliveries)
        prefetch = compute_prefetch(self._max_message_bytes)
        async with suppress_timeout(linger_seconds):
            await self._wait_until(lambda: len(self._deliveries) >= prefetch or self._received_bytes >= target_bytes)
        batch, self._deliveries, self._received_bytes = self._deliveries, deque(), 0
        self._tags = [delivery.tag for delivery in batch]
        return [delivery.body for delivery in batch]

    async def acknowledge(self, rejected_indices: Sequence[int] = ()) -> None:
        rejected_tags = {self._tags[index] for index in rejected_indices}
        for tag in rejected_tags:
            await self._call(self._channel.basic_reject(tag, requeue=False, wait=False))
        if last_tag := max(set(self._tags) - rejected_tags, default=0):
            await self._call(self._channel.basic_ack(last_tag, multiple=True))


class RabbitStreamReader(DeliveryBuffer, StreamReader):
    """Prefetches one message, so that a paused reader is not sent every later model, or several in fast rounds."""

    def __init__(
        self, channel: Channel, socket: WatchedSocket, queue: str, release_channel: Callable[[Channel], None]
    ) -> None:
        super().__init__(channel, socket)
        self._queue, self._release_channel, self._prefetch = queue, release_channel, 1
        self._unacked_count = self._last_tag = self._fast_delivery_count = 0

    @property
    def has_unread(self) -> bool:
        return bool(self._deliveries) or self._failure_reason is not None

    async def start_at_offset(self, offset: int | None) -> None:
        """Start at `offset`. None selects the stream's last storage chunk, which may hold several messages."""
        arguments = {"x-stream-offset": "last" if offset is None else offset}
        await self.start_consuming(self._queue, self._prefetch, arguments=arguments)

    async def read_next(self) -> tuple[int, bytes]:
        was_behind, deadline = self.has_unread, time.monotonic() + _FAST_DELIVERY_SECONDS
        await self._wait_until(lambda: self._deliveries)
        self._last_tag, properties, body = self._deliveries.popleft()
        if not isinstance(offset := (properties.headers or {}).get("x-stream-offset"), int):
            raise BrokerError("the models queue is not a stream")
        is_fast = not was_behind and len(body) <= _SMALL_MESSAGE_BYTES and time.monotonic() < deadline
        self._fast_delivery_count = self._fast_delivery_count + 1 if is_fast else 0
        self._unacked_count += 1
        if self._fast_delivery_count == _MAX_PREFETCH > self._prefetch:
            await self._cancel_consumer()
            self._prefetch = _MAX_PREFETCH
            await self.start_at_offset(offset + 1)
        elif self._unacked_count >= self._prefetch:
            await self._acknowledge()
        return offset, body

    async def wait_for_deliveries(self) -> None:
        # Any reply on this channel follows the deliveries that were sent before it.
        await self._call(self._channel.basic_qos(prefetch_count=self._prefetch))

    async def close(self) -> None:
        if not self._channel.is_closed:
            await self._cancel_consumer()
            self._closing.cancel()
            self._channel.on_consumer_cancel_callbacks.discard(self._on_cancelled)
            self._release_channel(self._channel)

    async def _cancel_consumer(self) -> None:
        await self._call(self._channel.basic_cancel(self._consumer_tag))
        if self._deliveries:
            self._last_tag, self._unacked_count = self._deliveries[-1].tag, len(self._deliveries)
            self._deliveries.clear()
        if self._unacked_count:
            await self._acknowledge()

    async def _acknowledge(self) -> None:
        self._unacked_count = 0
        await self._call(self._channel.basic_ack(self._last_tag, multiple=True, wait=False))
