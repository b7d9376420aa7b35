"""The RabbitMQ transport. After a failure, a party reconnects and rebuilds its state from disk.

aio-pika's robust connection is unused: it neither retries its first attempt nor replays publishes.
"""

import asyncio
import itertools
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

import aio_pika
from aio_pika.abc import AbstractConnection, ConnectionParameter
from aiormq import Channel, ChannelAccessRefused, DeliveryError, ProbableAuthenticationError, spec
from yarl import URL

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.protocol.roles import Queue, Route
from shufflefl_mq.transport.consumers import RabbitConsumer, RabbitStreamReader
from shufflefl_mq.transport.interface import (
    BrokerError,
    Connection,
    Consumer,
    StreamReader,
    Transport,
    compute_prefetch,
)
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.transport.watched_socket import WatchedSocket, get_heartbeat_seconds

_CLOSE_TIMEOUT_SECONDS = 2.0
_MAX_CONCURRENT_CONNECTS = 32
_MAX_PENDING_CONFIRMS = 256
_NACK_BACKOFF_SECONDS = (0, 0.1, 0.4, 1.5, 3)
_LOGIN_HINT = " The login may have been renewed: ask for a new invitation"


class _AioPikaConnection(aio_pika.Connection):
    PARAMETERS = (ConnectionParameter("transport_factory", parser=lambda factory: factory, is_kwarg=True),)


def create_tls_context(ca: str | None) -> ssl.SSLContext:
    """Return a client context that trusts only the PEM certificates in `ca`, or the system's if `ca` is None."""
    # Unlike the default context, this one accepts an authority without a keyUsage extension, as `openssl req -x509`
    # makes. It still verifies the chain, the validity period and the host name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if ca is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
    return context


def _watch_alarms(connection: AbstractConnection, socket: WatchedSocket) -> None:
    """Pass the reason of a resource alarm to `socket`. aiormq only logs it, and has no callback for it."""
    assert connection.transport is not None
    for event in ("blocked", "unblocked"):
        name = f"_Connection__handle_connection_{event}"
        if handler := getattr(connection.transport.connection, name, None):
            setattr(connection.transport.connection, name, partial(_record_alarm, socket, handler))


async def _record_alarm(socket: WatchedSocket, handler: Callable[[Any], Awaitable[None]], frame: Any) -> None:
    socket.set_alarm_reason(getattr(frame, "reason", None))
    await handler(frame)


class RabbitMQ(Transport):
    """The transport to a real broker: one login, at any of its addresses."""

    def __init__(self, credentials: BrokerCredentials, topology: Topology) -> None:
        self._topology, login = topology, credentials.login
        self._urls = deque(URL(url).with_user(login.user).with_password(login.password) for url in credentials.urls)
        self._failed_at = dict.fromkeys(self._urls, 0.0)
        self._connect_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CONNECTS)
        self._tls = None
        if any(url.scheme == "amqps" for url in self._urls):
            try:
                self._tls = create_tls_context(credentials.ca)
            except ssl.SSLError, ValueError:
                raise UserError("broker.ca is not a PEM certificate; ask for the invitation again") from None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[RabbitConnection]:
        failures = []
        # Connections rotate over the nodes. A failed one comes last: without a stream replica it still accepts them.
        urls = sorted(self._urls, key=self._failed_at.__getitem__)
        self._urls.rotate(-1)
        for url in urls:
            async with self._connect_semaphore:
                socket = WatchedSocket(url, self._tls)
                connection = _AioPikaConnection(url % {"heartbeat": get_heartbeat_seconds()}, transport_factory=socket)
                try:
                    await socket.call_with_idle_timeout(connection.connect())
                    _watch_alarms(connection, socket)
                    break
                except BaseException as error:
                    await self._close(url, connection, socket)
                    if not isinstance(error, BrokerError):
                        raise
                    is_login_rejected = isinstance(error.__cause__, ProbableAuthenticationError)
                    failures.append(f"{error}{_LOGIN_HINT if is_login_rejected else ''}")
        else:
            raise BrokerError(f"cannot connect to {'; '.join(sorted(failures))}")
        try:
            yield RabbitConnection(connection, socket, self._topology)
        finally:
            await self._close(url, connection, socket)

    async def _close(self, url: URL, connection: AbstractConnection, socket: WatchedSocket) -> None:
        if socket.has_failed:
            self._failed_at[url] = time.monotonic()
        try:
            with suppress(BrokerError, TimeoutError):
                await asyncio.wait_for(socket.call_with_idle_timeout(connection.close()), _CLOSE_TIMEOUT_SECONDS)
        finally:
            socket.close()


class RabbitConnection(Connection):
    """One connection to the broker."""

    def __init__(self, connection: AbstractConnection, socket: WatchedSocket, topology: Topology) -> None:
        self._connection, self.socket, self._topology = connection, socket, topology
        self._call = socket.call_with_idle_timeout
        self._publisher: Channel | None = None
        self._idle_channels: list[Channel] = []  # Reused, since aio-pika leaks memory for each channel opened.
        self._retry_lock, self._message_ids = asyncio.Lock(), itertools.count()

    async def acquire_channel(self, *, confirms: bool = False) -> Channel:
        """Return an aiormq channel, which costs far less per message than aio-pika's wrapper."""

        async def open_channel() -> Channel:
            channel = await self._connection.channel(publisher_confirms=confirms, on_return_raises=confirms)
            return cast(Channel, await channel.get_underlay_channel())

        while not confirms and self._idle_channels:
            if not (channel := self._idle_channels.pop()).is_closed:
                return channel
        return await self._call(open_channel())

    async def publish(self, route: Route, messages: Sequence[bytes]) -> None:
        if self._publisher is None:
            self._publisher = await self.acquire_channel(confirms=True)
        for batch in itertools.batched(messages, _MAX_PENDING_CONFIRMS, strict=False):
            confirms = [self._publish_with_retry(self._publisher, route, message) for message in batch]
            await self._call(confirms[0] if len(confirms) == 1 else asyncio.gather(*confirms))

    async def _publish_with_retry(self, publisher: Channel, route: Route, message: bytes) -> None:
        if await self._try_publish(publisher, route, message):
            return
        # Only rejected messages are retried, one at a time, so that honest clients do not flood a full queue.
        async with self._retry_lock:
            for backoff_seconds in _NACK_BACKOFF_SECONDS:
                await asyncio.sleep(backoff_seconds)
                if await self._try_publish(publisher, route, message):
                    return
        raise BrokerError(f"the {route} queue is full or out of service; the message is kept and will be resent")

    async def _try_publish(self, publisher: Channel, route: Route, message: bytes) -> bool:
        exchange = self._topology.get_exchange_name(route)
        # A returned message is matched by its id, so each attempt needs a new one.
        properties = spec.Basic.Properties(delivery_mode=2, message_id=str(next(self._message_ids)))
        try:
            await publisher.basic_publish(message, exchange=exchange, mandatory=True, properties=properties, wait=False)
        except DeliveryError as error:
            if isinstance(error.frame, spec.Basic.Nack):
                return False
            raise
        self.socket.record_progress()
        return True

    async def consume(self, queue: Queue, max_message_bytes: int) -> Consumer:
        consumer = RabbitConsumer(await self.acquire_channel(), self.socket, max_message_bytes)
        await consumer.start_consuming(self._topology.get_queue_name(queue), compute_prefetch(max_message_bytes))
        return consumer

    async def read_models(self, offset: int | None) -> StreamReader:
        queue = self._topology.get_queue_name("models")
        reader = RabbitStreamReader(await self.acquire_channel(), self.socket, queue, self._idle_channels.append)
        await reader.start_at_offset(offset)
        return reader

    async def get_queue_depth(self, queue: Queue) -> int | None:
        channel = await self.acquire_channel()
        try:
            reply = await self._call(channel.queue_declare(self._topology.get_queue_name(queue), passive=True))
        except BrokerError as error:
            # RabbitMQ 4.2.6 and 4.3.0 report it only to a login that may also delete the queue.
            if isinstance(error.__cause__, ChannelAccessRefused):
                return None
            raise
        self._idle_channels.append(channel)
        return reply.message_count or 0

    async def declare_topology(self) -> None:
        """Declare the exchanges and queues. The parties' logins may not; a deployment imports them with its users."""
        channel = await self.acquire_channel()
        for route, arguments in self._topology.get_queue_arguments().items():
            exchange, queue = self._topology.get_exchange_name(route), self._topology.get_queue_name(route)
            await self._call(channel.exchange_declare(exchange, exchange_type="fanout", durable=True))
            await self._call(channel.queue_declare(queue, durable=True, arguments=dict(arguments)))
            await self._call(channel.queue_bind(queue, exchange))

    async def delete_topology(self) -> None:
        """Delete the exchanges and queues."""
        channel = await self.acquire_channel()
        for route in self._topology.get_queue_arguments():
            await self._call(channel.queue_delete(self._topology.get_queue_name(route)))
            await self._call(channel.exchange_delete(self._topology.get_exchange_name(route)))
