import asyncio

import numpy as np
import pytest

from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, count_model_bytes, sign_model
from shufflefl_mq.transport.topology import Topology
from tests.support.harness import make_small_run

TRANSPORTS = ["in-process", pytest.param("rabbitmq", marks=pytest.mark.slow)]
pytestmark = pytest.mark.parametrize("make_transport", TRANSPORTS, indirect=True)
ANALYZER = Identity()


@pytest.fixture(params=[64, 600_000], ids=["one chunk", "four chunks"])
async def stream(request, make_transport):
    run = make_small_run(request.param, analyzer=ANALYZER)
    async with make_transport(Topology.from_run(run)).connect() as connection:
        yield Stream(run, connection)


class Stream:
    def __init__(self, run, connection):
        self.run, self.connection, self.rejections = run, connection, []
        self.subscriber = ModelSubscriber(connection, run, self.rejections.append)

    def sign_chunks(self, version, key=ANALYZER):
        weights = np.full(self.run.policy.dimensions, version, np.float32)
        return list(sign_model(GlobalModel(ModelHeader(version, version, False), weights), self.run, key))

    async def publish_chunks(self, *messages):
        for message in messages:
            await self.connection.publish("models", [message])

    async def receive_version(self):
        model = await asyncio.wait_for(self.subscriber.receive_model(), 20)
        assert (model.weights == model.header.version).all()
        return model.header.version


async def test_missed_models_are_not_downloaded(stream):
    for newest in (3, 7, 11):
        for version in range(newest - 3, newest + 1):
            await stream.publish_chunks(*stream.sign_chunks(version))
        assert await stream.receive_version() == newest
    assert 0 < stream.subscriber.received_bytes < 3 * (count_model_bytes(stream.run) + 3000)


async def test_subscriber_that_falls_behind_skips_to_the_newest_model(stream):
    waiting = asyncio.create_task(stream.receive_version())
    await asyncio.sleep(0.2)
    await stream.publish_chunks(*stream.sign_chunks(0))
    assert await waiting == 0
    for version in (1, 2, 3):
        await stream.publish_chunks(*stream.sign_chunks(version))
    assert await stream.receive_version() == 3


async def test_partial_and_repeated_publications_give_each_version_once(stream):
    await stream.publish_chunks(*stream.sign_chunks(1)[:-1], *stream.sign_chunks(1), *stream.sign_chunks(1))
    assert await stream.receive_version() == 1
    assert await stream.subscriber.poll_model() is None
    await stream.publish_chunks(*stream.sign_chunks(1), *stream.sign_chunks(2)[:-2])
    waiting = asyncio.create_task(stream.receive_version())
    await stream.publish_chunks(*stream.sign_chunks(2))
    assert await waiting == 2


async def test_forged_chunks_do_not_hide_a_model(stream):
    forged = stream.sign_chunks(9, Identity())[-1]
    for chunk in stream.sign_chunks(1):
        await stream.publish_chunks(chunk, forged, forged)
    assert await stream.receive_version() == 1
    assert set(stream.rejections) == {"forged"}


async def test_first_model_skipped_by_the_broker_is_read_on_retry(stream, monkeypatch):
    await stream.publish_chunks(*stream.sign_chunks(0))
    read_models = stream.connection.read_models

    async def skip_once(_offset):
        monkeypatch.setattr(stream.connection, "read_models", read_models)
        return await read_models(100)

    monkeypatch.setattr(stream.connection, "read_models", skip_once)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.subscriber._INITIAL_TIMEOUT_SECONDS", 0.1)
    assert await stream.receive_version() == 0
