"""A run's users and topology in RabbitMQ's definitions format, which a node loads at boot or imports."""

import base64
import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import Login
from shufflefl_mq.storage.text_files import write_secret
from shufflefl_mq.transport.topology import Topology

DEFINITIONS_FILE = "definitions.json"
PERMANENT_DEFINITIONS_FILE = "permanent-definitions.json"
ALL_PERMISSIONS = {"configure": ".*", "write": ".*", "read": ".*"}
type Definitions = dict[str, list[Any]]


def generate_login(user: str) -> Login:
    """Return a login for `user` with a random password."""
    return Login(user=user, password=secrets.token_hex(16))


def build_definitions(vhost: str, users: Mapping[Login, Mapping[str, str]], topology: Topology | None) -> Definitions:
    """Define `users` (permissions by login) and `topology`, but not `vhost`, which an import would overwrite."""
    definitions: Definitions = {kind: [] for kind in ("users", "permissions", "exchanges", "queues", "bindings")}
    for login, permissions in users.items():
        user = {"name": login.user, "password_hash": _hash_password(login.password)}
        definitions["users"].append(user | {"hashing_algorithm": "rabbit_password_hashing_sha256", "tags": []})
        definitions["permissions"].append({"user": login.user, "vhost": vhost, **permissions})
    if topology is None:
        return definitions
    durable = {"vhost": vhost, "durable": True, "auto_delete": False}
    fanout = {"type": "fanout", "internal": False, "arguments": {}, **durable}
    binding = {"vhost": vhost, "destination_type": "queue", "routing_key": "", "arguments": {}}
    for route, arguments in topology.get_queue_arguments().items():
        exchange, queue = topology.get_exchange_name(route), topology.get_queue_name(route)
        definitions["exchanges"].append({"name": exchange, **fanout})
        definitions["queues"].append({"name": queue, "arguments": arguments, **durable})
        definitions["bindings"].append({"source": exchange, "destination": queue, **binding})
    return definitions


def write_definitions(directory: Path, definitions: Mapping[str, Any]) -> None:
    """Write the definitions file, readable only by its owner, with the permanent definitions added."""
    if (path := directory / PERMANENT_DEFINITIONS_FILE).exists():
        vhost, merged = definitions["permissions"][0]["vhost"], dict(definitions)
        for kind, entries in json.loads(path.read_bytes()).items():
            moved = [entry | {"vhost": vhost} if "vhost" in entry else entry for entry in entries]
            merged[kind] = [*moved, *(entry for entry in definitions.get(kind, ()) if entry not in moved)]
        definitions = merged
    write_secret(directory / DEFINITIONS_FILE, json.dumps(definitions, indent=1).encode())


def make_definitions_permanent(directory: Path) -> None:
    """Keep the current definitions in every later version of the file."""
    write_secret(directory / PERMANENT_DEFINITIONS_FILE, (directory / DEFINITIONS_FILE).read_bytes())


def replace_password(directory: Path, user: str) -> Login:
    """Store a new password for `user` in the definitions, which a local broker reloads at every boot."""
    path, login = directory / DEFINITIONS_FILE, generate_login(user)
    try:
        definitions = json.loads(path.read_bytes())
        (entry,) = (entry for entry in definitions["users"] if entry["name"] == user)
    except ValueError, KeyError, TypeError:
        raise UserError(f"{path} does not define {user}, so it is damaged or from another run") from None
    entry["password_hash"] = _hash_password(login.password)
    write_definitions(directory, definitions)
    return login


def _hash_password(password: str) -> str:
    salt = secrets.token_bytes(4)
    return base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest()).decode()
