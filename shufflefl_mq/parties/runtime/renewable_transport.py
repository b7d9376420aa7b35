"""The broker that a party's invitation names, which may be renewed while the party runs."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, read_invitation
from shufflefl_mq.protocol.invitation import Invitation
from shufflefl_mq.transport.interface import Connection
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology

log = get_logger(__name__)


class RenewableTransport:
    """A `Transport` that reloads the invitation at each connection, and adopts only its broker credentials."""

    def __init__(self, state_directory: Path, invitation: Invitation) -> None:
        self._path, self._invitation = state_directory.absolute() / INVITATION_FILE, invitation
        self._topology = Topology.from_run(invitation.run)
        self._broker = RabbitMQ(invitation.broker, self._topology)
        self._file_version: tuple[int, int, int] | None = None

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        try:
            self._reload_invitation()
        except (UserError, OSError) as error:
            log.warning("keeping the last invitation", cause=str(error))
        return self._broker.connect()

    def _reload_invitation(self) -> None:
        stat = self._path.stat()
        if self._file_version == (version := (stat.st_ino, stat.st_ctime_ns, stat.st_size)):
            return
        self._file_version = version
        new, old = read_invitation(self._path), self._invitation
        if (new.digest, new.role, new.holder) != (old.digest, old.role, old.holder):
            raise UserError(f"{self._path} is now for another run or party")
        if new.broker != old.broker:
            self._broker, self._invitation = RabbitMQ(new.broker, self._topology), new
