"""Runs a load test and computes its results."""

import asyncio
import itertools
import json
import random
import resource
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from shufflefl_mq.deployment import local_run
from shufflefl_mq.deployment.broker.installation import get_open_file_limit
from shufflefl_mq.deployment.broker.provision import declare_temporary_topology, open_temporary_broker
from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.runtime.runner import CONNECTED, gather_or_cancel, run_blocking
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest import reconciliation, synthetic
from shufflefl_mq.verification.loadtest.capture import CaptureTopology, add_capture_queues, capture_messages
from shufflefl_mq.verification.loadtest.faults import QUEUE_STARTUP_SECONDS, FaultInjector
from shufflefl_mq.verification.loadtest.processes import ProcessGroup
from shufflefl_mq.verification.loadtest.scenario import ROUNDS_PER_FAULT, Scenario
from shufflefl_mq.verification.loadtest.scratch_disk import mount_scratch_disk

_POLL_SECONDS = 0.05
# Each measurement costs milliseconds of CPU time that the measured processes could use.
_POLLS_PER_MEASUREMENT = 10
_ROUND_TIMEOUT_SECONDS = 300.0
# The probability that a kill or fault starts while the run is recovering from the previous one.
_OVERLAP_PROBABILITY = 0.25

log = get_logger(__name__)


@dataclass(frozen=True)
class LoadResult(reconciliation.Reconciliation):
    """The reconciliation, with the run's speed, traffic and memory."""

    rounds: int
    seconds: float
    reports_per_second: float
    round_seconds: dict[str, float]
    report_bytes: int
    sketch_length: int | None
    bytes_up: int
    bytes_down: int
    peak_rss_mib: dict[str, float]
    cpu_seconds: dict[str, float]
    kills: dict[str, int]
    faults: dict[str, int]


def run_load_test(
    scenario: Scenario,
    broker: str = "private",
    directory: Path | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> LoadResult:
    """Run `scenario` on `broker`, keeping its files in `directory` if that is set."""
    if scenario.faults and broker != "private":
        raise UserError("--faults freezes and wipes the broker, so it works only with --broker private")
    settings, pool_sizes = scenario.create_run_file(), [clients for clients, _ in scenario.compute_pool_sizes()]
    resource.setrlimit(resource.RLIMIT_NOFILE, (get_open_file_limit(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with ExitStack() as stack:
        root = stack.enter_context(local_run.open_run_directory(directory)).resolve()
        disk = stack.enter_context(mount_scratch_disk()) if scenario.faults else None
        if disk:
            if directory:
                stack.callback(shutil.copytree, disk.path, root, symlinks=True, dirs_exist_ok=True)
            root = disk.path
        elif scenario.faults:
            log.warning("the faults include no full disk, because this user cannot mount a tmpfs")
        layout = (TensorSpec(name="weights", shape=(scenario.dimensions,)),)
        run = local_run.make_local_run(root, settings, layout, pool_sizes)
        topology = Topology.from_run(run)
        temporary = stack.enter_context(open_temporary_broker(broker, root / "broker", settings.broker, topology))
        invite_workers(root, run, temporary.credentials, np.zeros(scenario.dimensions, np.float32))
        client_directories = [local_run.get_client_directory(root, index) for index in range(len(pool_sizes))]
        local_run.enroll_with_shufflers(root, run, client_directories)

        # Capture doubles the broker's work, so a test of speed omits it.
        wire_log = reconciliation.WireLog(run, root) if scenario.kills or scenario.faults else None
        late_log, wiped_reports = reconciliation.WireLog(run, root), list[reconciliation.ReportId]()
        capture_topology = CaptureTopology(topology.run_name, topology.model_bytes)
        if wire_log:
            stack.enter_context(declare_temporary_topology(temporary.admin, capture_topology))
            time.sleep(QUEUE_STARTUP_SECONDS)
        processes = stack.enter_context(closing(ProcessGroup(root, temporary.node)))
        store = stack.enter_context(AnalyzerStore(root / Role.ANALYZER, lock=False))
        test = _LoadTest(scenario, run, processes, store, client_directories, progress)

        def record_wipe() -> None:
            wiped_reports.extend(reconciliation.list_reports_in_flight(root, client_directories))

        if scenario.faults and temporary.node:
            add_capture_queues(temporary.node.directory, capture_topology)
            injector = FaultInjector(processes, temporary.node, topology.model_bytes, record_wipe, disk)
            coroutines = [test.run_with_faults(injector)]
        else:
            coroutines = [test.run_with_kills()]
        if wire_log:
            coroutines.append(capture_messages(RabbitMQ(temporary.admin, capture_topology), wire_log, test.finished))
        run_blocking(lambda: gather_or_cancel(*coroutines))
        reconcile = partial(reconciliation.reconcile_reports, root, client_directories, wire_log, wiped_reports)
        if (counts := reconcile()).lost or counts.wiped:  # They may have been published after the shuffler exited.
            run_blocking(lambda: late_log.drain_queue(RabbitMQ(temporary.admin, topology), "reports"))
            counts = reconcile(late_log.get_reports())
        return test.build_result(counts)


@dataclass
class _LoadTest:
    _scenario: Scenario
    _run: Run
    _processes: ProcessGroup
    _store: AnalyzerStore
    _client_directories: list[Path]
    _progress: Callable[[int, int], None]

    def __post_init__(self) -> None:
        self._root, self.finished = self._store.directory.parent, asyncio.Event()
        self._round_count = self._scenario.rounds if self._scenario.kills else self._run.rounds
        self._shufflers = [role for role in self._run.workers if role is not Role.ANALYZER]
        self._fault_counts: dict[str, int] = {}
        self._cpu_seconds: dict[str, float] = {}

    async def run_with_kills(self) -> None:
        await self._start_processes()
        for _ in range(self._scenario.kills):
            if random.random() > _OVERLAP_PROBABILITY:
                await self._wait_until(partial(self._has_reached_version, self._store.version + 2))
            await asyncio.sleep(random.uniform(0, 0.2))
            self._processes.kill_and_restart(random.choice(self._processes.names))
        await self._finish_run()

    async def run_with_faults(self, injector: FaultInjector) -> None:
        worker_directories = [self._root / role for role in self._run.workers]
        async with injector.open_proxies(worker_directories + self._client_directories):
            await self._start_processes()
            for number in range(self._scenario.faults):
                version = ROUNDS_PER_FAULT * number if random.random() > _OVERLAP_PROBABILITY else 0
                await self._wait_until(partial(self._has_reached_version, version))
                await self._wait_until(injector.try_start_fault)
            await self._wait_until(injector.is_idle)
            self._fault_counts = dict(injector.counts)
            await self._finish_run()

    async def _finish_run(self) -> None:
        await self._wait_until(partial(self._has_reached_version, self._round_count))
        usage = self._processes.measure_usage()
        self._cpu_seconds = {role: round(usage[role] - self._cpu_seconds.get(role, 0), 2) for role in usage}
        if self._scenario.kills:
            self._store.finish_requested = True
        await self._wait_until(lambda: not self._processes.has_running_worker())
        self.finished.set()

    def build_result(self, counts: reconciliation.Reconciliation) -> LoadResult:
        end_times = np.array([entry.ended_at for entry in self._store.get_history()])
        seconds = float(end_times[-1] - end_times[0])
        percentiles = np.percentile(np.diff(end_times), [50, 90, 99, 100]).round(4).tolist()
        traffic = [json.loads((path / synthetic.TRAFFIC_FILE).read_text()) for path in self._client_directories]
        return LoadResult(
            **vars(counts),
            rounds=len(end_times) - 1,
            seconds=seconds,
            reports_per_second=counts.applied / seconds,
            round_seconds=dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
            report_bytes=count_report_bytes(self._run.policy),
            sketch_length=self._run.policy.sketch_length,
            bytes_up=sum(pool["up"] for pool in traffic),
            bytes_down=sum(pool["down"] for pool in traffic),
            peak_rss_mib=self._processes.peak_rss_mib,
            cpu_seconds=self._cpu_seconds,
            kills=dict(self._processes.kill_counts),
            faults=self._fault_counts,
        )

    async def _start_processes(self) -> None:
        """Start the analyzer last, so that every party is connected before the first model."""
        for role in self._shufflers:
            self._processes.start_process(role, "-m", "shufflefl_mq", role)
        scenario_json = self._scenario.model_dump_json()
        for path, (_, connections) in zip(self._client_directories, self._scenario.compute_pool_sizes(), strict=True):
            arguments = (path.name, scenario_json, str(connections))
            self._processes.start_process(path.name, "-m", synthetic.__name__, *arguments)
        await self._wait_until(lambda: all((path / synthetic.READY_FILE).exists() for path in self._client_directories))
        for role in self._shufflers:
            with open_store(self._root / role) as store:
                await self._wait_until(lambda: store.health_state == CONNECTED)
        self._processes.start_process(Role.ANALYZER, "-m", "shufflefl_mq", Role.ANALYZER)
        await self._wait_until(lambda: self._store.version >= 0)
        self._cpu_seconds = self._processes.measure_usage()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        scenario = self._scenario
        timeout_seconds = _ROUND_TIMEOUT_SECONDS + 10 * scenario.round_seconds
        version, deadline = self._store.version, time.monotonic() + timeout_seconds
        polls = itertools.count()
        while not condition():
            self._processes.has_running_worker()
            if next(polls) % _POLLS_PER_MEASUREMENT == 0:
                self._processes.measure_usage()
            if self._store.version != version:
                version, deadline = self._store.version, time.monotonic() + timeout_seconds
                kills = min(self._processes.kill_counts.total(), scenario.kills)
                self._progress(min(version, self._round_count) + kills, self._round_count + scenario.kills)
            if time.monotonic() > deadline:
                status = get_status(self._root, query_broker=False)
                raise UserError(f"no round ended in {timeout_seconds:g} s: {status.stalled or status.workers}")
            await asyncio.sleep(_POLL_SECONDS)

    def _has_reached_version(self, version: int) -> bool:
        """Also return True if the run has finished: a paced run ends early when its budgets are spent."""
        return self._store.version >= version or self._store.is_finished
