"""When a client participates. Each scheduler yields a model and the clients that should train on it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import NamedTuple

from shufflefl_mq.parties.client.connection import ClientSubscriber
from shufflefl_mq.parties.runtime.time_grid import TimeGrid
from shufflefl_mq.protocol.messages.models import GlobalModel
from shufflefl_mq.protocol.rounds import compute_phase, get_next_due_time, list_due_indices
from shufflefl_mq.protocol.run import Run

# A client disconnects for an idle period longer than round_seconds, clamped to this range.
_IDLE_TIMEOUT_RANGE_SECONDS = (2.0, 30.0)
_MIN_RESEND_SECONDS = 10.0


class Participation(NamedTuple):
    """The clients that should now train, and on which model."""

    model: GlobalModel
    clients: Sequence[int]


type Participations = AsyncGenerator[Participation]
type Scheduler = Callable[[ClientSubscriber, Sequence[int]], Participations]


def create_default_scheduler(run: Run, keys: Sequence[bytes], clock: Callable[[], float] = time.time) -> Scheduler:
    """Return the scheduler that the pacing of `run` prescribes for the clients with these public `keys`."""
    return partial(_schedule_paced, run, keys, clock) if run.pacing.round_seconds else partial(_schedule_unpaced, run)


async def schedule_once(
    is_due: Callable[[int], bool], subscriber: ClientSubscriber, clients: Sequence[int]
) -> Participations:
    """Schedule the clients for which `is_due` holds, once."""
    due = list(filter(is_due, clients))
    if due or (await subscriber.fetch_latest_header()).final:
        yield Participation(await subscriber.receive_model(), due)


def get_next_participation_time(run: Run, public_key: bytes, after: float) -> float:
    """Return the time of a client's first participation after `after`. Without pacing, it is always due."""
    if not (cycle_seconds := run.report_interval_seconds):
        return after
    return get_next_due_time([compute_phase(public_key)], after / cycle_seconds) * cycle_seconds


async def _schedule_unpaced(run: Run, subscriber: ClientSubscriber, clients: Sequence[int]) -> Participations:
    """Schedule every client for each model, and again with exponential backoff until a newer model arrives."""
    model = await subscriber.receive_model()
    while True:
        yield Participation(model, clients)
        timeout_seconds = max(2 * run.pacing.deadline_seconds, _MIN_RESEND_SECONDS)
        next_model = asyncio.create_task(subscriber.receive_model())
        try:
            while not (await asyncio.wait([next_model], timeout=timeout_seconds))[0]:
                yield Participation(model, clients)
                timeout_seconds = min(2 * timeout_seconds, run.outage_seconds / 2)
            model = next_model.result()
        except BaseException:
            next_model.cancel()
            await asyncio.gather(next_model, return_exceptions=True)
            raise


async def _schedule_paced(
    run: Run, keys: Sequence[bytes], clock: Callable[[], float], subscriber: ClientSubscriber, clients: Sequence[int]
) -> Participations:
    """Schedule each client once per report interval, at a fixed phase, so that an outage does not synchronise them.

    A participation starts at the first grid time after its phase. The caller must not wait for training in between.
    """
    cycle_seconds, round_seconds = run.report_interval_seconds, run.pacing.round_seconds
    grid = TimeGrid.from_key(round_seconds, keys[0])
    idle_timeout_seconds = sorted((round_seconds, *_IDLE_TIMEOUT_RANGE_SECONDS))[1]
    sorted_clients = sorted(clients, key=lambda client: compute_phase(keys[client]))
    phases = [compute_phase(keys[client]) for client in sorted_clients]
    model = await subscriber.receive_model()
    window_end = clock()
    while not model.header.final:
        due_at = get_next_due_time(phases, window_end / cycle_seconds) * cycle_seconds
        # The half step guarantees progress when rounding puts `due_at` on the previous grid time.
        start_at = grid.get_next_time(max(due_at, clock(), window_end + grid.step_seconds / 2))
        if start_at - clock() > idle_timeout_seconds:
            await subscriber.release_connection()
        elif start_at - clock() > round_seconds:
            await subscriber.unsubscribe()
        await asyncio.sleep(start_at - clock())
        # After a slow download or a suspension, participations that are over `round_seconds` late are skipped.
        window_start = max(window_end, clock() - round_seconds)
        window_end = max(window_start, start_at)
        due = list_due_indices(phases, window_start / cycle_seconds, window_end / cycle_seconds)
        model = await subscriber.poll_model() or model
        yield Participation(model, sorted(sorted_clients[index] for index in due))
    yield Participation(model, clients)
