"""Broker provisioning: permanent for a deployment, temporary for a simulation or a load test."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.broker import definitions
from shufflefl_mq.deployment.broker.certificates import write_certificates
from shufflefl_mq.deployment.broker.installation import find_rabbitmq
from shufflefl_mq.deployment.broker.node import VHOST, LocalBroker, render_tls_config
from shufflefl_mq.deployment.enrolment import RoleCredentials
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.protocol.invitation import BrokerCredentials, Login, is_loopback
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.text_files import MAX_TOML_BYTES, write_secret
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.rabbitmq import RabbitMQ, create_tls_context
from shufflefl_mq.transport.topology import Topology

_MAX_CA_BYTES = MAX_TOML_BYTES // 2
_PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


@dataclass(frozen=True)
class TemporaryBroker:
    """The broker of one simulation or load test. `node` is None for an external broker."""

    credentials: RoleCredentials
    admin: BrokerCredentials
    node: LocalBroker | None


def provision_broker(
    directory: Path, settings: BrokerSettings, topology: Topology, admin: Login | None = None
) -> RoleCredentials:
    """Write a local broker, or the files for an external cluster, into `directory`. Return each role's login."""
    logins, users = _generate_role_users(topology)
    if admin:
        users[admin] = definitions.ALL_PERMISSIONS
    credentials = write_broker_files(directory, settings, users, topology)
    return {role: credentials[login] for role, login in logins.items()}


def provision_next_run(directory: Path, address: BrokerCredentials, topology: Topology) -> RoleCredentials:
    """Replace the run in the definitions of the broker at `address`, and keep its certificates."""
    logins, users = _generate_role_users(topology)
    definitions.write_definitions(directory, definitions.build_definitions(_get_vhost(address.urls), users, topology))
    return {role: address.model_copy(update={"login": login}) for role, login in logins.items()}


def _generate_role_users(topology: Topology) -> tuple[dict[Role, Login], dict[Login, dict[str, str]]]:
    logins = {role: definitions.generate_login(f"shufflefl-{topology.run_name}-{role}") for role in Role}
    return logins, {login: topology.get_permissions(role) for role, login in logins.items()}


def _get_vhost(urls: tuple[str, ...]) -> str:
    return unquote(urlsplit(urls[0]).path[1:]) or "/"


def write_broker_files(
    directory: Path, settings: BrokerSettings, users: dict[Login, dict[str, str]], topology: Topology
) -> dict[Login, BrokerCredentials]:
    """Write the broker's files for `users` (permissions by login) and `topology`. Return each user's credentials."""
    ca = _read_ca(settings)
    if urls := settings.urls:
        parts = [urlsplit(url) for url in urls]
        definitions.write_definitions(directory, definitions.build_definitions(_get_vhost(urls), users, topology))
        tls_parts = [part for part in parts if part.scheme == "amqps"]
        if tls_parts and ca is None and not settings.system_ca:
            ca = write_certificates(directory, {part.hostname or "" for part in tls_parts})
            write_secret(directory / "tls.conf", render_tls_config(str(tls_parts[0].port or 5671)).encode())
    else:
        tls = settings.tls or not is_loopback(settings.host)
        ca = write_certificates(directory, [settings.host]) if tls else None
        node_definitions = definitions.build_definitions(VHOST, users, topology)
        node = LocalBroker.create(directory, node_definitions, host=settings.host, port=settings.port, tls=tls)
        urls = (f"{'amqps' if tls else 'amqp'}://{settings.host}:{node.port}/{VHOST}",)
    return {
        login: BrokerCredentials(urls=urls, login=login, ca=ca, allow_plaintext=settings.allow_plaintext)
        for login in users
    }


@contextmanager
def open_temporary_broker(
    broker: str, directory: Path, settings: BrokerSettings, topology: Topology
) -> Iterator[TemporaryBroker]:
    """Yield a local broker if `broker` is "private", or else declare `topology` at those URLs. Clean up on exit."""
    if broker == "private":
        find_rabbitmq()
        login = definitions.generate_login("admin")
        credentials = provision_broker(directory, BrokerSettings(tls=settings.tls), topology, login)
        with LocalBroker(directory) as node:
            yield TemporaryBroker(credentials, credentials[Role.CLIENT].model_copy(update={"login": login}), node)
    else:
        admin = _parse_credentials(broker, settings)
        with declare_temporary_topology(admin, topology):
            yield TemporaryBroker(dict.fromkeys(Role, admin), admin, None)


@contextmanager
def declare_temporary_topology(admin: BrokerCredentials, topology: Topology) -> Iterator[None]:
    """Declare `topology` on entry, and delete it on exit."""

    async def set_topology(*, exists: bool) -> None:
        async with RabbitMQ(admin, topology).connect() as connection:
            await (connection.declare_topology() if exists else connection.delete_topology())

    try:
        run_blocking(lambda: set_topology(exists=True))
    except BrokerError as error:
        raise UserError(f"cannot set up the broker: {error}") from None
    try:
        yield
    finally:
        with suppress(BrokerError):
            run_blocking(lambda: set_topology(exists=False))


def _parse_credentials(text: str, settings: BrokerSettings) -> BrokerCredentials:
    try:
        parts = [urlsplit(url.strip()) for url in text.split(",")]
    except ValueError:
        parts = []
    if not parts or not all(part.scheme and part.netloc for part in parts):
        raise UserError('broker: must be "private", or URLs like amqps://USER:PASSWORD@HOST:PORT/VHOST')
    values = {
        "urls": [part._replace(netloc=part.netloc.rpartition("@")[2]).geturl() for part in parts],
        "login": {"user": unquote(parts[0].username or "guest"), "password": unquote(parts[0].password or "guest")},
        "ca": _read_ca(settings),
        "allow_plaintext": settings.allow_plaintext,
    }
    return BrokerCredentials.parse(values, "broker")


def _read_ca(settings: BrokerSettings) -> str | None:
    """Return only the certificates in `ca_file`: the text goes into every invitation, and the file may hold a key."""
    if not settings.ca_file:
        return None
    try:
        with Path(settings.ca_file).open(encoding="ascii", errors="ignore") as file:
            text = file.read(_MAX_CA_BYTES + 1)
        if len(text) > _MAX_CA_BYTES:
            raise ValueError(f"it is longer than {_MAX_CA_BYTES:,} bytes")
        if not (ca := "".join(f"{block}\n" for block in _PEM_CERTIFICATE.findall(text))):
            raise ValueError("it has no BEGIN CERTIFICATE block; convert DER with `openssl x509 -inform der`")
        create_tls_context(ca)
    except (OSError, ValueError) as error:
        raise UserError(f"ca_file: cannot read PEM certificates from {settings.ca_file}: {error}") from None
    return ca
