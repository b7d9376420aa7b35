"""What the broker observes of a client, on an event loop whose clock is virtual."""

import asyncio
import selectors
import shutil
from contextlib import asynccontextmanager
from unittest.mock import patch

import numpy as np
import pytest

from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.report_schedule import warn_if_unpaced
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.runtime.time_grid import TimeGrid
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, sign_model
from shufflefl_mq.protocol.messages.payloads import BundleCodec, create_report_envelope
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.interface import BrokerError
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.synthetic import SyntheticLearner
from tests.support.harness import RunHarness, make_small_run

ROUND_SECONDS, FINAL_VERSION = 10, 5


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """It skips idle time. An executor's job runs inline, and returns after the time that it adds to `busy_end_time`."""

    def __init__(self):
        self.now = self.busy_end_time = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout):
                assert timeout is not None, "deadlock"
                loop.now += timeout
                assert loop.now < 1000, "the run does not end"
                return super().select(0)

        super().__init__(Selector())

    def time(self):
        return self.now

    def run_in_executor(self, _executor, function, *args):
        self.busy_end_time, future = max(self.busy_end_time, self.now), self.create_future()
        result = function(*args)
        self.call_at(self.busy_end_time, lambda: future.done() or future.set_result(result))
        return future


class SlowLearner(SyntheticLearner):
    """Client 0 takes `seconds` of virtual time to train or personalise, and the others take none."""

    def __init__(self, run, seconds):
        super().__init__(run)
        self.seconds, self.batch_size = seconds, 1

    def train(self, weights, clients, states, encoder):
        asyncio.get_running_loop().busy_end_time += self.seconds * (0 in clients)
        return super().train(weights, clients, states)

    def personalise(self, weights, clients, states):
        asyncio.get_running_loop().busy_end_time += self.seconds * (0 in clients)
        return super().personalise(weights, clients, states)


class RecordingBroker:
    """Records the time of every call. `inject_fault` is awaited before each read of a model and each publication."""

    def __init__(self, harness, inject_fault):
        self.run, self.inject_fault, self.events = harness.run, inject_fault, []
        self.broker = InProcessBroker(Topology.from_run(harness.run))
        with harness.open_shuffler_store() as store:
            self.get_shared_key = store.get_identity().derive_shared_key

    def record_event(self, *event):
        self.events.append((round(asyncio.get_running_loop().time(), 6), *event))

    @asynccontextmanager
    async def connect(self):
        self.record_event("connect")
        try:
            async with self.broker.connect() as self.connection:
                yield self
        finally:
            self.record_event("disconnect")

    async def read_models(self, offset):
        self.record_event("subscribe")
        reader = await self.connection.read_models(offset)
        read_next = reader.read_next

        async def record_next():
            await self.inject_fault(self)
            message = await read_next()
            self.record_event("acknowledge", message[0])
            return message

        reader.read_next = record_next
        return reader

    async def publish(self, _route, messages):
        await self.inject_fault(self)
        for bundle in messages:
            for report in BundleCodec(self.run).split_message(bundle):
                chunk = create_report_envelope(self.run).open(report, self.get_shared_key)
                self.record_event("report", chunk.sender, chunk.sequence_number)


async def do_nothing(_broker):
    pass


async def delay_downloads(_broker):
    await asyncio.sleep(0.7)


async def drop_connections(broker):
    if len(broker.events) % 7 == 3:
        raise BrokerError("connection reset")


async def forge_models(broker):
    if len(broker.events) % 3 == 0:
        broker.broker.append_messages("models", [b"forged"])


def record_events(harness, training_seconds, *, method=ClientPool.run, inject_fault=do_nothing):
    """Run a copy of the client's directory against a new model in each `ROUND_SECONDS`."""
    directory = shutil.copytree(harness.root / "client", harness.root / f"client-{training_seconds}")
    transport = RecordingBroker(harness, inject_fault)
    with harness.open_analyzer_store() as store:
        analyzer = store.get_identity()

    async def publish_models():
        for version in range(FINAL_VERSION + 1):
            model = GlobalModel(ModelHeader(version, version, version == FINAL_VERSION), np.zeros(64, np.float32))
            transport.broker.append_messages("models", list(sign_model(model, harness.run, analyzer)))
            await asyncio.sleep(ROUND_SECONDS)

    async def run_client():
        loop = asyncio.get_running_loop()
        publisher = asyncio.create_task(publish_models())
        with Ledger(directory) as ledger:
            learner = SlowLearner(harness.run, training_seconds)
            await method(ClientPool(harness.run, ledger, transport, learner, harness.target_epsilons, clock=loop.time))
        publisher.cancel()

    asyncio.run(run_client(), loop_factory=VirtualTimeLoop)
    return transport.events


def get_reports(events):
    return [event for event in events if event[1] == "report"]


@pytest.fixture(autouse=True)
def _make_runner_deterministic(monkeypatch):
    """No jitter in the backoff, and no second thread on the store while a job runs inline."""
    monkeypatch.setattr("secrets.SystemRandom.uniform", lambda _self, _low, high: high)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.runner.Runner._record_health_state", lambda *_: None)
    monkeypatch.setattr("shufflefl_mq.parties.runtime.runner.Runner.record_rejection", lambda *_: None)


def create_harness(directory, client_count, round_seconds=ROUND_SECONDS):
    """The keys are seeded, since they fix each client's phase."""
    with patch("os.urandom", np.random.default_rng(0).bytes):
        return RunHarness(
            directory,
            clients=client_count,
            cohort=max(1, client_count * 7 // 10),
            rounds=FINAL_VERSION,
            pacing={"round_seconds": round_seconds},
            privacy={"reports": 3},
        )


@pytest.mark.parametrize("inject_fault", [do_nothing, delay_downloads, drop_connections, forge_models])
@pytest.mark.parametrize("client_count", [1, 12])
def test_training_time_under_half_a_round_is_not_observable(tmp_path, client_count, inject_fault):
    harness = create_harness(tmp_path, client_count)
    fast, slow = (record_events(harness, seconds, inject_fault=inject_fault) for seconds in (0, 4.9))
    assert get_reports(fast)
    assert fast == slow


def test_every_event_is_on_the_grid(tmp_path):
    harness = create_harness(tmp_path, 12)
    grid = TimeGrid.from_key(ROUND_SECONDS, harness.get_client_key(0).public_key)
    events = record_events(harness, 7.77)
    steps = np.array([(time - grid.offset_seconds) / grid.step_seconds for time, *_ in events])
    assert len(get_reports(events)) > 12
    assert steps == pytest.approx(steps.round(), abs=1e-4)


def test_overrun_delays_reports_but_changes_no_model_version(tmp_path, caplog):
    harness = create_harness(tmp_path, 12)
    fast = get_reports(record_events(harness, 0))
    assert "training took longer" not in caplog.text
    slow, slower = (get_reports(record_events(harness, seconds)) for seconds in (5.2, 8.5))
    assert "training took longer" in caplog.text
    assert fast != slow
    assert [event[2:] for event in fast] == [event[2:] for event in slow] == [event[2:] for event in slower]


def test_overloaded_client_skips_participations_without_spending(tmp_path):
    harness = create_harness(tmp_path, 1)
    fast, slow = (get_reports(record_events(harness, seconds)) for seconds in (0, 32))
    assert [event[-1] for event in fast[:3]] == [0, 1, 2]
    assert [event[-1] for event in slow] == [0, 1]


def test_run_once_publishes_all_batches_and_disconnects_at_one_time(tmp_path):
    harness = create_harness(tmp_path, 12, round_seconds=86_400)
    fast, slow = (record_events(harness, seconds, method=ClientPool.run_once) for seconds in (0, 9.9))
    assert fast == slow
    assert len(get_reports(fast)) == 12
    (time,) = {event[0] for event in [*get_reports(fast), fast[-1]]}
    assert 10 - 1e-5 <= time - fast[0][0] <= 12 + 1e-5


def test_final_personalisation_is_not_observable_without_a_grid(tmp_path):
    harness = create_harness(tmp_path, 1, round_seconds=0)
    fast, slow = (record_events(harness, seconds) for seconds in (0, 3))
    assert get_reports(fast) != get_reports(slow)
    assert fast[-1] == slow[-1] == (FINAL_VERSION * ROUND_SECONDS, "disconnect")


@pytest.mark.parametrize("round_seconds", [0, 1])
def test_only_an_unpaced_run_logs_a_warning(round_seconds, caplog):
    warn_if_unpaced(make_small_run(pacing={"round_seconds": round_seconds}))
    assert ("round_seconds is 0" in caplog.text) == (round_seconds == 0)
