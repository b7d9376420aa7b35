"""The co-shuffler's store. It holds no row: each mask derives from a manifest entry and the registry."""

from shufflefl_mq.parties.forwarding.store import ForwardingStore
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.store import StoredField


class CoshufflerStore(ForwardingStore):
    """The co-shuffler's registry, which records the masks that it has used, and the in-flight manifest."""

    ROLE = Role.COSHUFFLER

    manifest_hash = StoredField("manifest_hash", bytes, b"")
    """The hash of the last accepted manifest, which distinguishes a duplicate from a conflict."""
