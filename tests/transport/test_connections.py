"""Slow, stalled and aborted connections to a real broker, with an idle timeout of 3 seconds."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from shufflefl_mq.deployment.broker.provision import declare_temporary_topology
from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.transport import watched_socket
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.proxy import FaultProxy

pytestmark = pytest.mark.slow


@pytest.fixture
def connect_through_proxy(rabbit, monkeypatch):
    monkeypatch.setattr(watched_socket, "IDLE_TIMEOUT_SECONDS", 3)
    topology = Topology(secrets.token_hex(6), 1000)

    @asynccontextmanager
    async def connect():
        async with FaultProxy(urlsplit(rabbit.urls[0]).port) as proxy:
            credentials = rabbit.model_copy(update={"urls": (f"amqp://127.0.0.1:{proxy.port}/shufflefl",)})
            async with RabbitMQ(credentials, topology).connect() as connection:
                yield proxy, connection

    with declare_temporary_topology(rabbit, topology):
        yield connect


async def test_slow_and_idle_connections_outlast_idle_timeout(connect_through_proxy):
    message = secrets.token_bytes(1 << 20)
    async with connect_through_proxy() as (proxy, connection), connect_through_proxy() as (_, idle):
        consumer = await idle.consume("reports", len(message))
        proxy.limit_bandwidth(200_000)
        await connection.publish("reports", [message])
        assert await consumer.receive_batch() == [message]


async def test_slow_model_download_is_not_restarted(connect_through_proxy, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.parties.runtime.subscriber._INITIAL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.subscriber._MAX_TIMEOUT_SECONDS", 0.2)
    async with connect_through_proxy() as (proxy, connection):
        await connection.publish("models", [message := secrets.token_bytes(200_000)])
        proxy.limit_bandwidth(200_000)
        assert await asyncio.wait_for(ModelSubscriber(connection, None, None)._read_last_message(), 20) == (0, message)


async def test_stalled_connection_fails_publisher_and_reader_with_address(connect_through_proxy):
    async with connect_through_proxy() as (proxy, connection):
        reader = await connection.read_models(None)
        proxy.pause_forwarding()
        calls = asyncio.gather(connection.publish("reports", [b"x"]), reader.read_next(), return_exceptions=True)
        for error in await asyncio.wait_for(calls, 20):
            assert isinstance(error, BrokerError)
            assert f"127.0.0.1:{proxy.port}: the connection was idle for 3 s" in str(error)


async def test_aborted_connection_raises_error_with_address(connect_through_proxy):
    async with connect_through_proxy() as (proxy, connection):
        consumer = await connection.consume("reports", 9)
        proxy.abort_connections()
        with pytest.raises(BrokerError, match=f"127.0.0.1:{proxy.port}: "):
            await consumer.receive_batch()
        with pytest.raises(BrokerError, match=f"127.0.0.1:{proxy.port}: "):
            await connection.publish("reports", [b"x"])


async def test_unanswered_call_is_attributed_to_broker(connect_through_proxy):
    async with connect_through_proxy() as (_, connection):
        with pytest.raises(BrokerError, match="the connection works, but the broker sent no reply"):
            await connection._call(asyncio.Future())
