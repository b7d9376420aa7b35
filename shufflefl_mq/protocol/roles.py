"""Each role, described once. Its name is also that of its directory, its command and its supervised program."""

from enum import StrEnum
from typing import Literal

Queue = Literal["reports", "manifests", "batches"]
Route = Literal["reports", "manifests", "batches", "models"]


class Role(StrEnum):
    """A party to a run. Its store is the `Store` that names it as its `ROLE`."""

    SHUFFLER = "shuffler"
    COSHUFFLER = "coshuffler"
    ANALYZER = "analyzer"
    CLIENT = "client"

    @property
    def is_worker(self) -> bool:
        """Test whether the role is a server with one key, which the run names, and one operator."""
        return self.input_queue is not None

    @property
    def input_queue(self) -> Queue | None:
        """Return the queue that the role consumes, or None for a client."""
        return _INPUT_QUEUES.get(self)

    @property
    def write_routes(self) -> tuple[Route, ...]:
        """Return the routes that the role may publish to."""
        return _WRITE_ROUTES[self]


_INPUT_QUEUES: dict[Role, Queue] = {Role.SHUFFLER: "reports", Role.COSHUFFLER: "manifests", Role.ANALYZER: "batches"}
_WRITE_ROUTES: dict[Role, tuple[Route, ...]] = {
    Role.SHUFFLER: ("manifests", "batches"),
    Role.COSHUFFLER: ("batches",),
    Role.ANALYZER: ("models",),
    Role.CLIENT: ("reports",),
}
WORKERS = tuple(role for role in Role if role.is_worker)
