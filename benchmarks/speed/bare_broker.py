"""Measure bare publish and consume throughput on a load test's broker and queue.

Arguments: message count, bytes per message. It calls the aiormq channel under aio-pika, as the product does.
"""

import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from threading import Barrier

import aio_pika
import psutil
import uvloop
from aio_pika.abc import AbstractChannel
from aiormq import spec
from yarl import URL

from benchmarks.speed.timing import Timing, read_clocks
from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.broker.provision import open_temporary_broker
from shufflefl_mq.transport.topology import Topology

# The queue is large enough never to reject a message.
_TOPOLOGY = Topology("bare", model_bytes=0, cohort_size=100_000, report_bytes=10_000)
_MAX_UNCONFIRMED, _PREFETCH_COUNT, _ACK_INTERVAL = 512, 1024, 128
_TIMEOUT_SECONDS = 300


async def publish_messages(channel: AbstractChannel, count: int, size: int) -> None:
    body, indices = os.urandom(size), iter(range(count))
    exchange, raw_channel = _TOPOLOGY.get_exchange_name("reports"), await channel.get_underlay_channel()

    async def publish_sequentially() -> None:
        for index in indices:
            properties = spec.Basic.Properties(delivery_mode=2, message_id=str(index))
            await raw_channel.basic_publish(body, exchange=exchange, properties=properties, wait=False)

    await asyncio.gather(*(publish_sequentially() for _ in range(_MAX_UNCONFIRMED)))


async def consume_messages(channel: AbstractChannel, count: int, _size: int) -> None:
    is_complete, raw_channel = asyncio.Event(), await channel.get_underlay_channel()

    async def acknowledge_message(message) -> None:
        tag = message.delivery_tag
        if tag % _ACK_INTERVAL == 0 or tag == count:
            await raw_channel.basic_ack(tag, multiple=True)
        if tag == count:
            is_complete.set()

    await channel.set_qos(prefetch_count=_PREFETCH_COUNT)
    await raw_channel.basic_consume(_TOPOLOGY.get_queue_name("reports"), acknowledge_message)
    await is_complete.wait()


def run_role(role: Callable[..., Awaitable[None]], url: str, barrier: Barrier, *arguments: object) -> None:
    async def connect_and_run() -> None:
        async with await aio_pika.connect(url) as connection:
            channel = await connection.channel(publisher_confirms=True)
            await asyncio.to_thread(barrier.wait)
            await role(channel, *arguments)
            await asyncio.to_thread(barrier.wait)

    uvloop.run(connect_and_run())


def measure_throughput(count: int, size: int) -> Timing:
    """Time from when both endpoints are connected until the last confirm and the last acknowledgement."""
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(3, timeout=_TIMEOUT_SECONDS)
    with (
        tempfile.TemporaryDirectory(prefix="shufflefl-") as directory,
        open_temporary_broker("private", Path(directory) / "broker", BrokerSettings(), _TOPOLOGY) as broker,
    ):
        login = broker.admin.login
        url = str(URL(broker.admin.urls[0]).with_user(login.user).with_password(login.password))
        endpoints = [
            spawn.Process(target=run_role, args=(role, url, barrier, count, size), daemon=True)
            for role in (publish_messages, consume_messages)
        ]
        for endpoint in endpoints:
            endpoint.start()
        processes = [psutil.Process(process.pid) for process in (*endpoints, broker.node.server)]

        def wait_and_read_clocks(message_count: int) -> Timing:
            barrier.wait()
            return read_clocks(message_count, sum(sum(process.cpu_times()[:2]) for process in processes))

        start = wait_and_read_clocks(0)
        timing = wait_and_read_clocks(count).subtract(start)
        for endpoint in endpoints:
            endpoint.join()
    return timing


if __name__ == "__main__":
    print(json.dumps(measure_throughput(int(sys.argv[1]), int(sys.argv[2]))))
