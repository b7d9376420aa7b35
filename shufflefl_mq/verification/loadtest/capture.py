"""Capture queues, which receive a copy of every message of the run."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from shufflefl_mq.deployment.broker.definitions import DEFINITIONS_FILE, build_definitions, write_definitions
from shufflefl_mq.deployment.broker.node import VHOST
from shufflefl_mq.protocol.roles import Route
from shufflefl_mq.transport.interface import BrokerError, Transport
from shufflefl_mq.transport.topology import DEAD_LETTER, Topology
from shufflefl_mq.verification.loadtest.reconciliation import WireLog

_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class CaptureTopology(Topology):
    """A second set of queues bound to the run's exchanges."""

    def get_queue_name(self, route: str) -> str:
        return f"{self.get_exchange_name(route)}.tap"

    def get_queue_arguments(self) -> dict[str, dict[str, str | int]]:
        arguments = super().get_queue_arguments()
        return dict.fromkeys(arguments.keys() - {DEAD_LETTER}, arguments["batches"])


def add_capture_queues(node_directory: Path, topology: CaptureTopology) -> None:
    """Add the queues to the node's definitions, so that a wiped node recreates them before its first message."""
    definitions = json.loads((node_directory / DEFINITIONS_FILE).read_text())
    for kind in ("queues", "bindings"):
        definitions[kind] += build_definitions(VHOST, {}, topology)[kind]
    write_definitions(node_directory, definitions)


async def capture_messages(transport: Transport, wire_log: WireLog, finished: asyncio.Event) -> None:
    """Record every message in `wire_log`, across broker restarts, until `finished` is set and the queues are idle."""

    async def drain_route(route: Route) -> None:
        while True:
            with suppress(BrokerError):
                return await wire_log.drain_queue(transport, route, finished.is_set)
            await asyncio.sleep(_RETRY_SECONDS)

    await asyncio.gather(*map(drain_route, get_args(Route)))
