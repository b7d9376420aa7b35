import asyncio
import dataclasses
import secrets
from contextlib import suppress

import pytest
from aiormq import AMQPError, Channel

from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.broker.certificates import write_certificates
from shufflefl_mq.deployment.broker.installation import find_rabbitmq
from shufflefl_mq.deployment.broker.node import LocalBroker
from shufflefl_mq.deployment.broker.provision import declare_temporary_topology, provision_broker
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import Login
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import DEAD_LETTER, Topology

pytestmark = pytest.mark.slow

TOPOLOGY = Topology("0123456789ab", 1000)


@pytest.fixture(scope="module")
def credentials_by_role(tmp_path_factory):
    """A deployment's own node: TLS, and one login for each role."""
    directory = tmp_path_factory.mktemp("node")
    credentials_by_role = provision_broker(directory, BrokerSettings(tls=True), TOPOLOGY)
    with LocalBroker(directory):
        yield credentials_by_role


async def is_allowed(credentials, action):
    try:
        async with RabbitMQ(credentials, TOPOLOGY).connect() as connection:
            await action(connection)
    except (BrokerError, AMQPError) as error:
        assert "ACCESS_REFUSED" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("role", "allowed"),
    [
        ("client", {"write reports", "read models"}),
        ("shuffler", {"read reports", "write manifests", "write batches", "read models"}),
        ("coshuffler", {"read manifests", "write batches", "read models"}),
        ("analyzer", {"read batches", "write models", "read models"}),
    ],
)
async def test_each_login_has_exactly_its_role_permissions(credentials_by_role, role, allowed):
    async def bind(connection):
        await (await connection.acquire_channel()).queue_bind(
            TOPOLOGY.get_queue_name("reports"), TOPOLOGY.get_exchange_name("models")
        )

    async def use_default_exchange(connection):
        await (await connection.acquire_channel(confirms=True)).basic_publish(
            b"x", routing_key=TOPOLOGY.get_queue_name("models")
        )

    actions = {
        "write reports": lambda connection: connection.publish("reports", [b"x"]),
        "write manifests": lambda connection: connection.publish("manifests", [b"x"]),
        "read manifests": lambda connection: connection.consume("manifests", 9),
        "write batches": lambda connection: connection.publish("batches", [b"x"]),
        "write models": lambda connection: connection.publish("models", [b"x"]),
        "read reports": lambda connection: connection.consume("reports", 9),
        "read batches": lambda connection: connection.consume("batches", 9),
        "read models": lambda connection: connection.read_models(None),
        "delete": lambda connection: connection.delete_topology(),
        "bind": bind,
        "default exchange": use_default_exchange,
    }
    assert {name for name, action in actions.items() if await is_allowed(credentials_by_role[role], action)} == allowed


async def connect(credentials):
    async with RabbitMQ(credentials, TOPOLOGY).connect():
        pass


async def test_certificate_of_another_authority_is_rejected(credentials_by_role, tmp_path):
    other = write_certificates(tmp_path, ["127.0.0.1"])
    with pytest.raises(BrokerError, match="CERTIFICATE_VERIFY_FAILED"):
        await connect(credentials_by_role["client"].model_copy(update={"ca": other}))


@pytest.mark.parametrize("user", ["guest", "shufflefl-0123456789ab-client"])
async def test_wrong_login_is_rejected_without_showing_password(credentials_by_role, user):
    password = "guest" if user == "guest" else "hunter2"
    with pytest.raises(BrokerError, match="ACCESS_REFUSED") as failure:
        await connect(credentials_by_role["client"].model_copy(update={"login": Login(user=user, password=password)}))
    assert password not in str(failure.value)


async def test_unreachable_address_is_skipped(rabbit, unused_tcp_port):
    credentials = rabbit.model_copy(update={"urls": (f"amqp://127.0.0.1:{unused_tcp_port}/", *rabbit.urls)})
    with declare_temporary_topology(credentials, TOPOLOGY):
        async with RabbitMQ(credentials, TOPOLOGY).connect() as connection:
            assert await connection.get_queue_depth("reports") == 0


async def test_rejected_message_is_dead_lettered(rabbit):
    topology = dataclasses.replace(TOPOLOGY, run_name=secrets.token_hex(6))
    with declare_temporary_topology(rabbit, topology):
        async with RabbitMQ(rabbit, topology).connect() as connection:
            await connection.publish("reports", [b"bad"])
            consumer = await connection.consume("reports", 9)
            await consumer.receive_batch()
            await consumer.acknowledge([0])
            assert await asyncio.wait_for((await connection.consume(DEAD_LETTER, 9)).receive_batch(), 20) == [b"bad"]


async def test_deleted_queue_fails_its_consumer_and_its_publisher(rabbit):
    topology = dataclasses.replace(TOPOLOGY, run_name=secrets.token_hex(6))
    with declare_temporary_topology(rabbit, topology):
        async with RabbitMQ(rabbit, topology).connect() as connection:
            consumer = await connection.consume("reports", 9)
            await (await connection.acquire_channel()).queue_delete(topology.get_queue_name("reports"))
            with pytest.raises(BrokerError, match="cancelled"):
                await consumer.receive_batch()
            with pytest.raises(BrokerError, match="NO_ROUTE"):
                await connection.publish("reports", [b"x"])


async def test_connection_lost_without_a_reason_fails_an_acknowledgement_in_flight(rabbit):
    topology = dataclasses.replace(TOPOLOGY, run_name=secrets.token_hex(6))
    with declare_temporary_topology(rabbit, topology):
        async with RabbitMQ(rabbit, topology).connect() as connection:
            await connection.publish("reports", [b"x"])
            consumer = await connection.consume("reports", 9)
            await consumer.receive_batch()
            # What aiormq does to the calls in flight when a killed broker's socket closes.
            connection = (await connection.acquire_channel()).connection
            acknowledging = asyncio.create_task(consumer.acknowledge())
            await connection._cancel_tasks(None)
            with pytest.raises(BrokerError):
                await acknowledging


async def test_full_reports_queue_rejects_without_loss_and_publisher_retries(rabbit, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.transport.topology._MIN_QUEUE_BYTES", 10_000)
    topology = dataclasses.replace(TOPOLOGY, run_name=secrets.token_hex(6))
    messages = [b"%1000d" % number for number in range(200)]
    unsent = list(messages)

    async def fill_queue(connection):
        while unsent:
            await connection.publish("reports", unsent[:1])
            del unsent[0]

    with declare_temporary_topology(rabbit, topology):
        async with RabbitMQ(rabbit, topology).connect() as connection:
            with monkeypatch.context() as patch:
                patch.setattr("shufflefl_mq.transport.rabbitmq._NACK_BACKOFF_SECONDS", (0,))
                with pytest.raises(BrokerError, match="reports queue is full"):
                    await fill_queue(connection)
            assert 150 < len(unsent) <= 190

            sending = asyncio.create_task(connection.publish("reports", unsent))
            await asyncio.sleep(0.2)
            consumer, received = await connection.consume("reports", 1000), []
            while len(received) < len(messages):
                received += await asyncio.wait_for(consumer.receive_batch(), 20)
                await consumer.acknowledge()
            await sending
            assert sorted(received) == messages


async def test_denied_passive_declare_gives_no_queue_depth(credentials_by_role, monkeypatch):
    # RabbitMQ 4.2.6 and 4.3.0 check a passive declare as every version checks an active one.
    declare = Channel.queue_declare
    monkeypatch.setattr(Channel, "queue_declare", lambda channel, name, **_: declare(channel, name))
    async with RabbitMQ(credentials_by_role["shuffler"], TOPOLOGY).connect() as connection:
        assert await connection.get_queue_depth("reports") is None
        await connection.publish("manifests", [b"x"])


async def test_fewer_than_1000_messages_are_unacknowledged(rabbit):
    topology = dataclasses.replace(TOPOLOGY, run_name=secrets.token_hex(6))
    with declare_temporary_topology(rabbit, topology):
        async with RabbitMQ(rabbit, topology).connect() as connection:
            await connection.publish("reports", [b"x"] * 1100)
            consumer, received = await connection.consume("reports", 9), []
            with suppress(TimeoutError):
                while True:
                    received += await asyncio.wait_for(consumer.receive_batch(), 1 if len(received) > 500 else 20)
            assert 500 < len(received) < 1000


def test_without_rabbitmq_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(UserError, match="apt-get install rabbitmq-server"):
        find_rabbitmq()
