"""One process of synthetic clients: the real `ClientPool`, with a fixed update instead of training."""

import asyncio
import itertools
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

import numpy as np

from shufflefl_mq.aggregation.model_update import TrainingResult
from shufflefl_mq.logs import log_to_stderr
from shufflefl_mq.memory import tune_memory
from shufflefl_mq.parties.client.connection import ClientSubscriber
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.reporter import RoundEncoders
from shufflefl_mq.parties.client.scheduling import Participation, Participations, Scheduler, create_default_scheduler
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation
from shufflefl_mq.parties.runtime.renewable_transport import RenewableTransport
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.parties.runtime.time_grid import TimeGrid
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.verification.loadtest.scenario import Scenario

READY_FILE, TRAFFIC_FILE = "ready", "traffic.json"

_BATCH_VALUES = 1 << 21
_SPEED_SIGMA = 1.0


class SyntheticLearner:
    """A `Learner` whose update is fixed and costs nothing."""

    def __init__(self, run: Run) -> None:
        self.layout = run.layout
        self.batch_size = max(1, min(256, _BATCH_VALUES // run.policy.dimensions))
        self._update = np.random.default_rng().standard_normal(run.policy.dimensions, np.float32)

    def train(
        self, weights: Weights, clients: Sequence[int], states: Sequence[bytes | None], encoder: object = None
    ) -> TrainingResult:
        """Return the fixed update for each of `clients`."""
        updates = np.broadcast_to(self._update, (len(clients), len(weights)))
        return TrainingResult(updates, [b""] * len(clients), np.ones(len(clients), np.float32), {})

    def personalise(self, weights: Weights, clients: Sequence[int], states: Sequence[bytes | None]) -> list[bytes]:
        """Return an empty state for each of `clients`."""
        return [b""] * len(clients)


def add_delays_and_dropouts(scheduler: Scheduler, scenario: Scenario, client_count: int, seed: int) -> Scheduler:
    """Wrap `scheduler`: each client has a lognormal training time, and some drop out at a random round."""
    rng = np.random.default_rng(seed)
    seconds = scenario.training_seconds * rng.lognormal(0, _SPEED_SIGMA, client_count)
    # Real training overlaps the delay before publication, which the pool adds after this time.
    seconds = (seconds - TimeGrid(scenario.round_seconds).delay_seconds).clip(min=0)
    dropout_versions = np.full(client_count, np.inf)
    dropouts = rng.permutation(client_count)[: round(scenario.dropouts * client_count)]
    dropout_versions[dropouts] = rng.integers(0, scenario.rounds, len(dropouts))

    async def schedule_delayed(subscriber: ClientSubscriber, clients: Sequence[int]) -> Participations:
        completed: asyncio.Queue[Participation | None] = asyncio.Queue()
        busy_clients: set[int] = set()

        async def start_participations() -> None:
            async with aclosing(scheduler(subscriber, clients)) as participations:
                async for model, due_clients in participations:
                    if model.header.final:
                        completed.put_nowait(Participation(model, clients))
                        return
                    for client in set(due_clients) - busy_clients:
                        if model.header.version < dropout_versions[client]:
                            busy_clients.add(client)
                            loop.call_later(seconds[client], completed.put_nowait, Participation(model, [client]))

        loop, starter = asyncio.get_running_loop(), asyncio.create_task(start_participations())
        starter.add_done_callback(lambda _: completed.put_nowait(None))
        try:
            while (participation := await completed.get()) is not None:
                yield participation
                busy_clients.difference_update(participation.clients)
            await starter
        finally:
            starter.cancel()

    return schedule_delayed


def main(state_directory: Path, scenario: Scenario, connections: int) -> None:
    """Run the clients in `state_directory` until the run ends, and write their traffic counts."""
    with tune_memory(), Ledger(state_directory) as ledger:
        invitation, public_keys = load_validated_invitation(ledger), ledger.get_public_keys()
        run, levels = invitation.run, get_accountant(invitation.run.policy).get_level_budgets()
        scheduler = create_default_scheduler(run, public_keys)
        if scenario.training_seconds or scenario.dropouts:
            scheduler = add_delays_and_dropouts(scheduler, scenario, len(public_keys), int.from_bytes(public_keys[0]))
        transport, connection_numbers = RenewableTransport(state_directory, invitation), itertools.count(1)

        def run_scheduler(subscriber: ClientSubscriber, clients: Sequence[int]) -> Participations:
            if next(connection_numbers) == connections:
                (state_directory / READY_FILE).touch()
            return scheduler(subscriber, clients)

        epsilons = [levels[client % len(levels)].epsilon for client in range(len(public_keys))]
        encoders: RoundEncoders = {RoundKind.EVALUATION: lambda _, clients: np.zeros((len(clients), 1), np.float32)}
        learner = SyntheticLearner(run)
        pool = ClientPool(
            run,
            ledger,
            transport,
            learner,
            epsilons,
            connections=connections,
            scheduler=run_scheduler,
            encoders=encoders,
        )
        run_blocking(pool.run)
        (state_directory / TRAFFIC_FILE).write_text(json.dumps(pool.byte_counts))


if __name__ == "__main__":
    log_to_stderr(logging.WARNING)
    main(Path(sys.argv[1]), Scenario.model_validate_json(sys.argv[2]), int(sys.argv[3]))
