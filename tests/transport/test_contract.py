"""The interface's contract, for both transports."""

import asyncio
import math
import secrets

import pytest

from shufflefl_mq.protocol.messages.framing import MAX_MESSAGE_BYTES
from shufflefl_mq.transport.consumers import RabbitStreamReader
from shufflefl_mq.transport.topology import Topology

pytestmark = pytest.mark.slow


@pytest.fixture
def transport(make_transport):
    return make_transport(Topology(secrets.token_hex(6), model_bytes=1000))


async def receive_messages(consumer, count, *, acknowledge=True):
    received = []
    while len(received) < count:
        received += await asyncio.wait_for(consumer.receive_batch(), 20)
        if acknowledge:
            await consumer.acknowledge()
    return received


async def is_timed_out(awaitable):
    try:
        await asyncio.wait_for(awaitable, 0.3)
    except TimeoutError:
        return True
    return False


async def test_messages_are_retained_in_their_queue_until_consumed(transport):
    messages = [str(index).encode() for index in range(1500)]
    async with transport.connect() as connection:
        await connection.publish("reports", messages)
        await connection.publish("batches", [b"batch"])
    async with transport.connect() as connection:
        assert sorted(await receive_messages(await connection.consume("reports", 100), 1500)) == sorted(messages)
        assert await receive_messages(await connection.consume("batches", 100), 1) == [b"batch"]


async def test_only_unacknowledged_message_is_redelivered(transport):
    async with transport.connect() as connection:
        await connection.publish("reports", [b"a"])
        assert await receive_messages(await connection.consume("reports", 100), 1, acknowledge=False) == [b"a"]
    async with transport.connect() as connection:
        assert await receive_messages(await connection.consume("reports", 100), 1) == [b"a"]
    async with transport.connect() as connection:
        assert await is_timed_out((await connection.consume("reports", 100)).receive_batch())


async def test_message_survives_more_redeliveries_than_rabbitmq_allows_by_default(transport):
    async with transport.connect() as connection:
        await connection.publish("reports", [b"a"])
    for _ in range(25):
        async with transport.connect() as connection:
            assert await receive_messages(await connection.consume("reports", 100), 1, acknowledge=False) == [b"a"]


async def test_receive_batch_returns_fewer_than_target_bytes_after_linger(transport):
    async with transport.connect() as connection:
        await connection.publish("reports", [b"only"])
        assert await (await connection.consume("reports", 100)).receive_batch(target_bytes=5) == [b"only"]


async def test_rejected_message_is_not_redelivered(transport):
    async with transport.connect() as connection:
        consumer = await connection.consume("reports", 100)
        await connection.publish("reports", [b"good", b"bad"])
        seen = []
        while len(seen) < 2:
            seen += (batch := await consumer.receive_batch())
            await consumer.acknowledge([index for index, message in enumerate(batch) if message == b"bad"])
        await connection.get_queue_depth("reports")
    async with transport.connect() as connection:
        assert await is_timed_out((await connection.consume("reports", 100)).receive_batch())


async def test_oversized_message_is_truncated_and_maximum_size_is_intact(transport):
    largest = secrets.token_bytes(MAX_MESSAGE_BYTES)
    async with transport.connect() as connection:
        await connection.publish("reports", [largest])
        await connection.publish("batches", [largest])
        assert await receive_messages(await connection.consume("reports", 10), 1) == [largest[:11]]
        assert await receive_messages(await connection.consume("batches", MAX_MESSAGE_BYTES), 1) == [largest]


async def test_depth_counts_waiting_messages(transport):
    async with transport.connect() as connection:
        await connection.publish("reports", [b"a", b"b"])
        assert (await connection.get_queue_depth("reports"), await connection.get_queue_depth("batches")) == (2, 0)


async def test_every_reader_gets_every_later_model(transport):
    async with transport.connect() as connection, transport.connect() as other:
        readers = [await connection.read_models(None), await other.read_models(None)]
        assert not readers[0].has_unread
        for message in (b"0", b"1"):
            await connection.publish("models", [message])
        for reader in readers:
            assert [await reader.read_next(), await reader.read_next()] == [(0, b"0"), (1, b"1")]


async def test_late_reader_starts_at_the_newest_message_or_at_an_offset(transport):
    async with transport.connect() as connection:
        for index in range(20):
            await connection.publish("models", [b"%d" % index])
            reader = await connection.read_models(None)
            assert await reader.read_next() == (index, b"%d" % index)
            await reader.close()
        assert await (await connection.read_models(7)).read_next() == (7, b"7")


async def test_has_unread_becomes_true_without_reading(transport):
    async with transport.connect() as connection:
        reader = await connection.read_models(None)
        await connection.publish("models", [b"0"])
        async with asyncio.timeout(20):
            while not reader.has_unread:
                await asyncio.sleep(0.01)
        assert await reader.read_next() == (0, b"0")
        assert await is_timed_out(reader.read_next())


async def test_reader_starts_at_oldest_retained_model(transport):
    async with transport.connect() as connection:
        for index in range(40):
            await connection.publish("models", [bytes([index]) * (1 << 20)])
        async with asyncio.timeout(20):
            while (oldest := (await (await connection.read_models(0)).read_next())[1][0]) < 26:
                await asyncio.sleep(0.2)
        assert oldest <= 36


async def test_reader_gets_each_model_once_when_prefetch_grows(transport, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.transport.consumers._FAST_DELIVERY_SECONDS", math.inf)
    async with transport.connect() as connection:
        reader, seen = await connection.read_models(0), []
        for index in range(30):
            read_task = asyncio.ensure_future(reader.read_next())
            await asyncio.sleep(0)
            await connection.publish("models", [b"%d" % index])
            seen.append((await read_task)[1])
        assert not isinstance(reader, RabbitStreamReader) or reader._prefetch > 1
        for index in range(30, 50):
            await connection.publish("models", [b"%d" % index])
        seen += [(await reader.read_next())[1] for _ in range(20)]
        assert seen == [b"%d" % index for index in range(50)]
        await reader.close()
        assert (await (await connection.read_models(None)).read_next())[1] == b"49"
