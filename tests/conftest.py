import os

# Tests run in parallel on few cores, so this process and its children each use one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from contextlib import ExitStack

import pytest

from shufflefl_mq.deployment.broker.provision import declare_temporary_topology
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from tests.support.brokers import create_admin_broker


@pytest.fixture(scope="session")
def rabbit(tmp_path_factory):
    """Administrator credentials for a real RabbitMQ. If it is not installed, every test that uses this fails."""
    node, credentials = create_admin_broker(tmp_path_factory.mktemp("rabbit"))
    with node:
        yield credentials


@pytest.fixture(params=["in-process", "rabbitmq"])
def make_transport(request):
    """A factory that takes a topology, parametrised over both transports."""
    if request.param == "in-process":
        yield InProcessBroker
        return
    credentials = request.getfixturevalue("rabbit")
    with ExitStack() as stack:

        def create_transport(topology):
            stack.enter_context(declare_temporary_topology(credentials, topology))
            return RabbitMQ(credentials, topology)

        yield create_transport
