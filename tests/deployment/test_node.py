"""The local broker beside a system installation, and a run on a shared cluster."""

import asyncio
import json
import os
import shutil
import ssl
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.broker import installation
from shufflefl_mq.deployment.broker.node import is_port_in_use
from shufflefl_mq.deployment.broker.provision import provision_broker
from shufflefl_mq.errors import UserError
from shufflefl_mq.transport.interface import ALARM_LISTENER, BrokerError
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from tests.support.brokers import create_admin_broker, run_rabbitmqctl

TOPOLOGY = Topology("0123456789ab", 1000)

pytestmark = pytest.mark.slow


def install_upstream_package_layout(root, monkeypatch):
    """The installed RabbitMQ again, under `root`: a copied wrapper in sbin, and a system conf.d of its own."""
    scripts, search_path = installation.find_rabbitmq()
    installed, home = (scripts / "rabbitmq-server").resolve().parents[1], root / "usr/lib/rabbitmq/lib/server"
    shutil.copytree(installed / "sbin", home / "sbin")
    for name in ("plugins", "escript"):
        (home / name).symlink_to(installed / name)
    with (home / "sbin/rabbitmq-defaults").open("a") as defaults:
        defaults.write(f"\nexport SYS_PREFIX={root}\n")
    for directory in ("usr/lib/rabbitmq/bin", "usr/sbin", "etc/rabbitmq/conf.d"):
        (root / directory).mkdir(parents=True)
    for script in (home / "sbin").iterdir():
        (root / "usr/lib/rabbitmq/bin" / script.name).symlink_to(script)
    wrapper = root / "usr/sbin/rabbitmq-server"
    wrapper.write_text("#!/bin/sh\necho Only root or rabbitmq can run rabbitmq-server; exit 1\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{search_path}")


def write_openssl_certificates(directory):
    """Write server.pem under an authority from plain `openssl req -x509`, which has no keyUsage. Return ca.pem."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (directory / "extensions.cnf").write_text("subjectAltName = IP:127.0.0.1\n")
    for arguments in (
        f"req -x509 {new_key} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=broker -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions.cnf -out server.pem",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)
    return (directory / "ca.pem").read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, unused_tcp_port_factory):
    """A node that serves others, in plaintext and over TLS, after the documented steps for a run.

    To save two boots, it also has the layout of RabbitMQ's upstream package, beside a system conf.d.
    """
    root, tls_port, system_port = (
        tmp_path_factory.mktemp("shared"),
        *(unused_tcp_port_factory() for _ in "ab"),
    )
    node, admin = create_admin_broker(root / "node")
    definitions, config = node.directory / "definitions.json", node.directory / "rabbitmq.conf"
    existing_definitions = json.loads(definitions.read_text())
    existing_definitions["vhosts"] = [
        {"name": "shufflefl", "metadata": {"description": "theirs", "tags": []}},
        {"name": "empty"},
    ]
    existing_definitions["permissions"].append(existing_definitions["permissions"][0] | {"vhost": "empty"})
    definitions.write_text(json.dumps(existing_definitions))
    cluster_ca = write_openssl_certificates(node.directory)
    cluster_tls_config = f"listeners.ssl.1 = 127.0.0.1:{tls_port}\n"
    cluster_tls_config += "ssl_options.certfile = server.pem\nssl_options.keyfile = server.key\n"

    urls = (f"amqps://127.0.0.1:{tls_port}/shufflefl",)
    client = provision_broker(run := root / "run", BrokerSettings(urls=urls), TOPOLOGY)["client"]
    run_tls_config = (run / "tls.conf").read_text().replace("= server.", f"= {run}/server.")
    config.write_text(
        run_tls_config.replace(f"= {tls_port}", f"= 127.0.0.1:{tls_port}") + config.read_text() + cluster_tls_config
    )
    with pytest.MonkeyPatch.context() as patch:
        install_upstream_package_layout(root, patch)
        (root / "etc/rabbitmq/conf.d/10.conf").write_text(f"listeners.tcp.2 = 127.0.0.1:{system_port}\n")
        node.__enter__()
    with ExitStack() as stack:
        stack.push(node)
        run_rabbitmqctl(node, "import_definitions", str(run / "definitions.json"))
        yield SimpleNamespace(node=node, admin=admin, client=client, cluster_ca=cluster_ca, system_port=system_port)


def test_node_starts_from_upstream_package_and_ignores_system_conf_d(cluster):
    assert cluster.node.is_listening()
    assert not is_port_in_use(cluster.system_port)


async def test_setup_on_shared_cluster_keeps_its_vhost_listener_and_certificate(cluster):
    assert "theirs" in run_rabbitmqctl(cluster.node, "list_vhosts", "name", "description")
    for credentials in (cluster.admin, cluster.client.model_copy(update={"ca": cluster.cluster_ca})):
        async with RabbitMQ(credentials, TOPOLOGY).connect() as connection:
            await connection.publish("reports", [b"x"])


@pytest.mark.parametrize("order", [1, -1])
async def test_role_with_two_connections_finds_the_url_that_serves_the_stream(cluster, order):
    (url,) = cluster.admin.urls
    urls = (url.replace("/shufflefl", "/empty"), url)[::order]
    broker, success_count = RabbitMQ(cluster.admin.model_copy(update={"urls": urls}), TOPOLOGY), 0
    for _ in range(4):
        with suppress(BrokerError):
            async with broker.connect() as inbound, broker.connect():
                await inbound.read_models(None)
                success_count += 1
    assert success_count >= 3


def provision_client(cluster, directory, **settings):
    """Return the credentials that `init` creates from `settings`, with a login that the shared node knows."""
    credentials = provision_broker(
        directory / "broker", BrokerSettings(urls=cluster.client.urls, **settings), TOPOLOGY
    )["client"]
    return credentials.model_copy(update={"login": cluster.client.login})


async def publish_report(credentials):
    async with RabbitMQ(credentials, TOPOLOGY).connect() as connection:
        await connection.publish("reports", [b"x"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
async def test_ca_file_with_comment_crlf_and_private_key_yields_only_its_certificate(cluster, tmp_path, encoding):
    text = f"# Autorité Müller\n{cluster.cluster_ca}{(cluster.node.directory / 'ca.key').read_text()}"
    (path := tmp_path / "ca.pem").write_text(text, encoding, newline="\r\n")
    credentials = provision_client(cluster, tmp_path, ca_file=str(path))
    assert credentials.ca == cluster.cluster_ca
    await publish_report(credentials)


async def test_existing_invitation_with_non_ascii_comment_connects(cluster):
    await publish_report(cluster.client.model_copy(update={"ca": f"# Müller\n{cluster.cluster_ca}"}))


def test_ca_file_without_valid_pem_is_rejected_before_anything_is_written(cluster, tmp_path):
    corrupt_pem = cluster.cluster_ca.replace("MII", "AAA", 1).encode()
    for content in (ssl.PEM_cert_to_DER_cert(cluster.cluster_ca), corrupt_pem, b""):
        (path := tmp_path / "ca.crt").write_bytes(content)
        with pytest.raises(UserError, match=f"cannot read PEM certificates from {path}"):
            provision_client(cluster, tmp_path, ca_file=str(path))
        assert not (tmp_path / "broker").exists()


async def test_system_ca_trusts_system_authorities_and_creates_none(cluster, tmp_path, monkeypatch):
    credentials = provision_client(cluster, tmp_path, system_ca=True)
    assert [path.name for path in (tmp_path / "broker").iterdir()] == ["definitions.json"]
    with pytest.raises(BrokerError, match="CERTIFICATE_VERIFY_FAILED"):
        await publish_report(credentials)
    monkeypatch.setenv("SSL_CERT_FILE", str(cluster.node.directory / "ca.pem"))
    await publish_report(credentials)


async def test_host_name_is_verified_under_custom_authority(cluster):
    urls = (cluster.client.urls[0].replace("127.0.0.1", "localhost"),)
    with pytest.raises(BrokerError, match="Hostname mismatch"):
        await publish_report(cluster.client.model_copy(update={"ca": cluster.cluster_ca, "urls": urls}))


async def test_disk_alarm_is_reported_with_brokers_reason(cluster, monkeypatch):
    async def publish_forever():
        async with RabbitMQ(cluster.admin, TOPOLOGY).connect() as connection:
            while True:
                await connection.publish("reports", [b"x"])

    monkeypatch.setattr("shufflefl_mq.transport.watched_socket.IDLE_TIMEOUT_SECONDS", 3)
    ALARM_LISTENER.set((alarms := []).append)
    run_rabbitmqctl(cluster.node, "set_disk_free_limit", "1000000GB")
    try:
        with pytest.raises(BrokerError, match="blocked publishing: 'low on disk'") as failure:
            await asyncio.wait_for(publish_forever(), 60)
        assert alarms == [str(failure.value)]
    finally:
        run_rabbitmqctl(cluster.node, "set_disk_free_limit", "50MB")


def test_low_hard_limit_on_open_files_gives_warning(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 1024))
    assert "open files is 1,024, so the broker can serve about 462" in installation.get_open_files_warning()
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 524_288))
    assert installation.get_open_files_warning() is None
