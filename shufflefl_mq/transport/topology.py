"""A run's exchanges and queues, and each role's permissions on them.

Only quorum queues sync before confirming, and they are no slower than classic ones. One that is killed within a second
of its declaration is unusable, so the topology is declared once. Models use a stream: a fanout gives a late joiner
nothing, and a client that may bind a queue can make every publish fail. Streams do not sync, so models are republished.
"""

import re
from dataclasses import dataclass
from typing import Self

from shufflefl_mq.protocol.messages.models import count_model_bytes
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run

DEAD_LETTER = "set-aside"
MAX_DEAD_LETTERS = 1000

_QUEUED_ROUND_COUNT = 2
_MIN_QUEUE_LENGTH, _MIN_QUEUE_BYTES = 100_000, 64 << 20


@dataclass(frozen=True)
class Topology:
    """Each route is a fanout exchange with one queue behind it."""

    run_name: str
    model_bytes: int
    cohort_size: int = 0
    report_bytes: int = 0

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Size the topology for `run`."""
        return cls(run.name, count_model_bytes(run), run.policy.cohort, count_report_bytes(run.policy))

    def get_exchange_name(self, route: str) -> str:
        """Return the name of the exchange of `route`."""
        return f"shufflefl.{self.run_name}.{route}"

    def get_queue_name(self, route: str) -> str:
        """Return a name that differs from the exchange's, or a publisher's permission would let it bind the queue."""
        return f"{self.get_exchange_name(route)}.queue"

    @property
    def stream_bytes(self) -> int:
        """The stream's retention limit. It is four segments, which are removed whole, so two models always remain."""
        return 4 * max(self.model_bytes, 2 << 20)

    def get_queue_arguments(self) -> dict[str, dict[str, str | int]]:
        """Return the arguments of each route's queue."""
        quorum: dict[str, str | int] = {
            "x-queue-type": "quorum",
            # RabbitMQ 4 drops a message after 20 deliveries by default, and 3.10 takes -1 for "at once".
            "x-delivery-limit": 1_000_000,
            "x-dead-letter-exchange": self.get_exchange_name(DEAD_LETTER),
        }
        return {
            DEAD_LETTER: {"x-queue-type": "classic", "x-max-length": MAX_DEAD_LETTERS, "x-max-length-bytes": 16 << 20},
            # Anyone with the clients' login can fill it. The default overflow would drop the oldest reports.
            # The bound is inexact: messages in flight took a 64 MiB queue to 69 MiB.
            "reports": {
                **quorum,
                "x-overflow": "reject-publish",
                "x-max-length": max(_MIN_QUEUE_LENGTH, _QUEUED_ROUND_COUNT * self.cohort_size),
                "x-max-length-bytes": max(_MIN_QUEUE_BYTES, _QUEUED_ROUND_COUNT * self.cohort_size * self.report_bytes),
            },
            "manifests": quorum,
            "batches": quorum,
            "models": {
                "x-queue-type": "stream",
                "x-max-length-bytes": self.stream_bytes,
                "x-stream-max-segment-size-bytes": self.stream_bytes // 4,
            },
        }

    def get_permissions(self, role: Role) -> dict[str, str]:
        """Return the regular expressions of RabbitMQ's three permissions for `role`."""
        writable = "|".join(re.escape(self.get_exchange_name(route)) for route in role.write_routes)
        readable = "|".join(re.escape(self.get_queue_name(route)) for route in (role.input_queue, "models") if route)
        return {"configure": "^$", "write": f"^({writable})$", "read": f"^({readable})$"}
