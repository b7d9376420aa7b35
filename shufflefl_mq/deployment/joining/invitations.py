"""`invite`: the shuffler's operator founds a federation, and admits or revokes its members."""

import re
import secrets
from pathlib import Path

from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.deployment.broker import definitions
from shufflefl_mq.deployment.broker.provision import write_broker_files
from shufflefl_mq.deployment.joining.members import Member, open_member_table, split_keys
from shufflefl_mq.deployment.joining.membership import Membership, find_membership, format_toml, load_membership
from shufflefl_mq.deployment.keygen import MAX_KEYS
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, read_invitation
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.federation import Ticket
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.store import STATE_FILE
from shufflefl_mq.storage.text_files import write_secret
from shufflefl_mq.transport.rpc import RpcTopology


def invite_member(directory: Path, config: Path, name: str, key_limit: int | None) -> Path:
    """Write the invitation for `name`, which is an operator's role or a site. A repeat only changes `key_limit`."""
    if name == Role.SHUFFLER or not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UserError(f"a name must be coshuffler, analyzer, or a site's, of letters and digits; got {name!r}")
    if key_limit is not None and not 1 <= key_limit <= MAX_KEYS:
        raise UserError(f"--keys must be from 1 to {MAX_KEYS:,}; got {key_limit}")
    role = Role(name) if name in Role else Role.CLIENT
    if find_membership(directory) is None:
        _create_federation(directory, config)
    host = _load_host_membership(directory)
    with open_member_table(directory) as members:
        if members.find_member(name=Role.SHUFFLER) is None:
            members.add_member(
                Member(Role.SHUFFLER, Role.SHUFFLER, secrets.token_hex(), identity=host.identity.public_key)
            )
        member = members.find_member(name=name, is_revoked=False)
        if role is Role.CLIENT and member is None and key_limit is None:
            raise UserError(f"give --keys, the most keys that {name} may enrol: a round number above its head count")
        key_limit = 1 if role.is_worker else key_limit or (member.key_limit if member else 1)
        member = member or members.add_member(Member(name, role, secrets.token_hex(16), key_limit))
        members.update_member(member, key_limit=key_limit)
    broker = get_broker_address(directory, host).model_copy(update={"login": host.member_login})
    ticket = host.ticket.model_copy(
        update={"role": role, "token": member.token, "key_limit": key_limit, "broker": broker}
    )
    comment = f"An invitation for `shufflefl join`. Its first user becomes {name}: send it privately and directly."
    write_secret(path := directory / f"{name}.invitation", format_toml(ticket, comment))
    return path


def revoke_member(directory: Path, name: str) -> None:
    """Reject every later use of the invitation for `name`, and revoke its keys in the current run."""
    _load_host_membership(directory)
    with open_member_table(directory) as members:
        if name == Role.SHUFFLER or (member := members.find_member(name=name)) is None:
            raise UserError(f"there is no invitation for {name!r} in {directory.resolve()}")
        members.update_member(member, is_revoked=True)
        # Read again: the registrar may have stored keys until the update.
        public_keys = split_keys((members.find_member(name=name) or member).public_keys)
    if member.role == Role.CLIENT and (directory / Role.SHUFFLER / STATE_FILE).exists():
        with ShufflerStore(directory / Role.SHUFFLER, lock=False) as store, store.transaction():
            for public_key in public_keys:
                store.registry.revoke_key(public_key)


def _load_host_membership(directory: Path) -> Membership:
    """Return the membership in `directory`, which must be that of the shuffler's operator."""
    if (membership := load_membership(directory)).ticket.role is not Role.SHUFFLER:
        raise UserError(f"only the shuffler's operator invites, and this is the {membership.ticket.role}'s directory")
    return membership


def get_broker_address(directory: Path, host: Membership) -> BrokerCredentials:
    """Return the registrar's login at the broker's current address, which `renew` may have changed."""
    if not (path := directory / Role.SHUFFLER / INVITATION_FILE).exists():
        return host.ticket.broker
    return read_invitation(path).broker.model_copy(update={"login": host.ticket.broker.login})


def _create_federation(directory: Path, config: Path) -> None:
    """Create the identity, and a broker with only the registrar's queue. The membership file is written last."""
    if (directory / Role.SHUFFLER).exists():
        raise UserError(f"{directory / Role.SHUFFLER} is from `keygen`; use another directory for `invite`")
    settings, identity = UserSettings(config).resolve_settings().broker, Identity()
    topology = RpcTopology.from_server_key(identity.public_key)
    logins = [definitions.generate_login(f"shufflefl-{topology.run_name}-{end}") for end in ("host", "member")]
    users = {login: topology.get_rpc_permissions(is_server=login is logins[0]) for login in logins}
    (directory / "broker" / definitions.PERMANENT_DEFINITIONS_FILE).unlink(missing_ok=True)
    broker = write_broker_files(directory / "broker", settings, users, topology)[logins[0]]
    definitions.make_definitions_permanent(directory / "broker")
    public_key = identity.public_key.hex()
    ticket = Ticket(format=1, role=Role.SHUFFLER, token="", key_limit=1, shuffler_identity=public_key, broker=broker)
    Membership(seed=identity.seed.hex(), ticket=ticket, member_login=logins[1]).save_to(directory)
