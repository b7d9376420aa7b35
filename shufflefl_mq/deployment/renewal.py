"""`renew`: new broker credentials for a run in progress. The run, its digest and every store are unchanged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.broker.definitions import DEFINITIONS_FILE, replace_password
from shufflefl_mq.deployment.broker.node import NODE_FILE, LocalBroker, is_port_in_use
from shufflefl_mq.deployment.broker.provision import provision_broker
from shufflefl_mq.deployment.enrolment import invite_clients, write_worker_invitations
from shufflefl_mq.deployment.supervisor.lifecycle import stop_broker
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime import party_files
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, PUBLIC_KEY_FILE
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.invitation import Invitation
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.transport.topology import Topology


@dataclass(frozen=True)
class RenewalResult:
    """The invitations that `renew` wrote, and the operator's remaining steps."""

    invitations: list[Path]
    revoked: list[Path]
    """Key files that got no invitation, since all of their keys are revoked."""
    uninvited: int
    """The number of enrolled, unrevoked keys that were in none of the key files."""
    next_step: str | None
    """The broker operation that is still required to invalidate the old credentials."""


def renew_credentials(
    run_directory: Path, key_files: Sequence[Path] = (), broker_changes: Mapping[str, Any] | None = None
) -> RenewalResult:
    """Replace the clients' login or, with `broker_changes` (keys of [broker]), all logins and certificates."""
    shuffler, broker = run_directory / Role.SHUFFLER, run_directory / "broker"
    for path in (shuffler / INVITATION_FILE, broker / DEFINITIONS_FILE):
        if not path.exists():
            raise UserError(f"there is no {path}; renew needs a directory with the run's shuffler/ and broker/")
    with ShufflerStore(shuffler, lock=False) as store:
        invitation = party_files.load_validated_invitation(store)
        enrolled, revoked = set(store.registry.get_report_counts()), store.registry.get_revoked_keys()
    key_groups = _read_key_groups(run_directory, key_files, enrolled)
    invited = {path: keys for path, keys in key_groups.items() if not revoked.issuperset(keys)}
    node = LocalBroker(broker) if (broker / NODE_FILE).exists() else None
    was_running = node is not None and node.is_listening()

    paths = []
    if not broker_changes:
        _replace_client_login(run_directory, invitation)
    else:
        settings = _merge_settings(invitation, node, broker_changes)
        credentials = provision_broker(broker, settings, Topology.from_run(invitation.run))
        paths = write_worker_invitations(run_directory, invitation.run, credentials)
        if settings.urls:
            (broker / NODE_FILE).unlink(missing_ok=True)
    invitation = party_files.read_invitation(shuffler / INVITATION_FILE)
    paths += invite_clients(invitation, invited)

    return RenewalResult(
        invitations=paths,
        revoked=[path for path in key_groups if path not in invited],
        uninvited=len(enrolled.difference(revoked, *invited.values())),
        next_step=_apply_to_broker(run_directory, invitation, was_running=was_running),
    )


def _read_key_groups(run_directory: Path, key_files: Sequence[Path], enrolled: set[bytes]) -> dict[Path, list[bytes]]:
    """Read `key_files` or, if there are none, the enrolled clients' key files under `run_directory`."""
    key_groups = {}
    for path in key_files or sorted([*run_directory.glob("*.key"), *run_directory.glob(f"*/{PUBLIC_KEY_FILE}")]):
        with suppress(*([] if key_files else [UserError])):
            keys = party_files.read_public_keys(path, Role.CLIENT)
            if not enrolled.issuperset(keys):
                raise UserError(f"{path} holds a key that is not enrolled; add it with `shufflefl enroll`")
            key_groups[path] = keys
    return key_groups


def _replace_client_login(run_directory: Path, invitation: Invitation) -> None:
    if invitation.client_login is None:
        raise UserError("the shuffler's invitation has lost its [client_login]; renew with --certificates")
    login = replace_password(run_directory / "broker", invitation.client_login.user)
    path, run = run_directory / Role.SHUFFLER / INVITATION_FILE, invitation.run
    public_keys = [run.get_public_key(Role.SHUFFLER)]
    party_files.write_invitation(path, Role.SHUFFLER, public_keys, run, invitation.broker, login)


def _merge_settings(invitation: Invitation, node: LocalBroker | None, changes: Mapping[str, Any]) -> BrokerSettings:
    current_settings: dict[str, Any] = {"allow_plaintext": invitation.broker.allow_plaintext}
    if node is not None and "urls" not in changes:
        if changes.keys() & {"ca_file", "system_ca"}:
            raise UserError("--ca-file and --system-ca are for your own cluster, and go with --url")
        url = urlsplit(invitation.broker.urls[0])
        current_settings |= {"host": url.hostname, "port": node.port, "tls": url.scheme == "amqps"}
    elif "host" not in changes:
        current_settings["urls"] = invitation.broker.urls
        if not changes.keys() & {"urls", "ca_file"}:
            current_settings["system_ca"] = invitation.broker.ca is None
    values = current_settings | dict(changes)
    if "urls" in values:
        values.pop("tls", None)  # On a cluster, the URL's scheme selects TLS.
    settings = BrokerSettings.parse(values, "renew")
    if settings.port and settings.port != (node and node.port) and is_port_in_use(settings.port):
        raise UserError(f"port {settings.port} is in use; choose another")
    return settings


def _apply_to_broker(run_directory: Path, invitation: Invitation, *, was_running: bool) -> str | None:
    """Restart a supervised local broker, which reloads its files and drops old logins. Return any manual step."""
    is_private = (run_directory / "broker" / NODE_FILE).exists()
    was_supervised = stop_broker(run_directory, restart=is_private)
    if is_private:
        return "Restart the private node." if was_running and not was_supervised else None
    user = invitation.client_login and invitation.client_login.user
    return (
        f"Set the cluster up from {run_directory / 'broker'} as for a new run, with `rabbitmqctl import_definitions`. "
        f"Then run `rabbitmqctl close_all_user_connections {user} renewed`."
    )
