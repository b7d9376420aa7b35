import subprocess

from shufflefl_mq.deployment.broker.definitions import ALL_PERMISSIONS, build_definitions, generate_login
from shufflefl_mq.deployment.broker.node import VHOST, LocalBroker
from shufflefl_mq.protocol.invitation import BrokerCredentials


def create_admin_broker(directory, login=None):
    """Create a node without queues, and credentials that may declare them."""
    login = login or generate_login("admin")
    node = LocalBroker.create(directory, build_definitions(VHOST, {login: ALL_PERMISSIONS}, None))
    return node, BrokerCredentials(urls=(f"amqp://127.0.0.1:{node.port}/{VHOST}",), login=login)


def format_login_url(credentials):
    login = f"//{credentials.login.user}:{credentials.login.password}@"
    return ",".join(url.replace("//", login) for url in credentials.urls)


def run_rabbitmqctl(node, *arguments):
    command, environment = node.build_command("rabbitmqctl", "--node", node.name, *arguments)
    result = subprocess.run(command, env=environment, cwd=node.directory, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
