"""Requests and replies through RabbitMQ, with direct reply-to. It carries opaque messages, and stores no reply."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self

from aiormq import Channel, spec

from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.transport.consumers import DeliveryBuffer
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.transport.watched_socket import WatchedSocket

_ROUTE, _REPLY_QUEUE = "requests", "amq.rabbitmq.reply-to"
_PREFETCH = 8


class RpcTopology(Topology):
    """The one queue of requests to a server, which outlasts every run."""

    @classmethod
    def from_server_key(cls, public_key: bytes) -> Self:
        """Return the topology of the server with `public_key`."""
        return cls(f"registrar-{public_key.hex()[:12]}", model_bytes=0)

    def get_queue_arguments(self) -> dict[str, dict[str, str | int]]:
        """Return the queue's arguments by route. Callers resend, so requests may expire."""
        limits: dict[str, str | int] = {"x-message-ttl": 600_000, "x-max-length-bytes": 1 << 30, "x-max-length": 10_000}
        return {_ROUTE: {"x-queue-type": "classic", **limits}}

    def get_rpc_permissions(self, *, is_server: bool) -> dict[str, str]:
        """Return the permissions of the server, which replies through the default exchange, or of its callers."""
        write, read = (
            ("amq.default", self.get_queue_name(_ROUTE)) if is_server else (self.get_exchange_name(_ROUTE), "")
        )
        patterns = {"configure": "", "write": write, "read": read}
        return {kind: f"^{name.replace('.', '[.]')}$" for kind, name in patterns.items()}


class RpcChannel(DeliveryBuffer):
    """One end of the calls: the server receives requests, and a caller the replies to its own."""

    def __init__(self, channel: Channel, socket: WatchedSocket, exchange: str, *, is_server: bool) -> None:
        super().__init__(channel, socket)
        self._exchange, self._is_server = exchange, is_server

    async def receive_message(self) -> tuple[bytes, str]:
        """Return the next message, and the address for its reply."""
        await self._wait_until(lambda: self._deliveries)
        tag, properties, body = self._deliveries.popleft()
        if self._is_server:
            await self._call(self._channel.basic_ack(tag))
        return body, properties.reply_to or ""

    async def send_request(self, messages: Iterable[bytes]) -> None:
        """Publish `messages` to the server's queue."""
        for message in messages:
            properties = spec.Basic.Properties(reply_to=_REPLY_QUEUE)
            await self._call(self._channel.basic_publish(message, exchange=self._exchange, properties=properties))

    async def send_reply(self, address: str, messages: Iterable[bytes]) -> None:
        """Publish `messages` to a caller. An `address` that could name a queue is ignored."""
        for message in messages if address.startswith(f"{_REPLY_QUEUE}.") else ():
            await self._call(self._channel.basic_publish(message, routing_key=address))


@asynccontextmanager
async def open_rpc_channel(
    credentials: BrokerCredentials, topology: RpcTopology, *, is_server: bool = False
) -> AsyncIterator[RpcChannel]:
    """Connect, and yield a channel. Any of its calls may raise `BrokerError`."""
    async with RabbitMQ(credentials, topology).connect() as connection:
        exchange, queue = topology.get_exchange_name(_ROUTE), topology.get_queue_name(_ROUTE)
        channel = RpcChannel(await connection.acquire_channel(), connection.socket, exchange, is_server=is_server)
        await channel.start_consuming(queue if is_server else _REPLY_QUEUE, _PREFETCH, no_ack=not is_server)
        yield channel
