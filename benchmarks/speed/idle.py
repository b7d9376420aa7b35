"""A real shuffler with a round open, and enrolled clients that never report."""

import time
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.speed.commands import CommandError
from shufflefl_mq.deployment.broker.provision import open_temporary_broker
from shufflefl_mq.deployment.local_run import (
    enroll_with_shufflers,
    get_client_directory,
    make_local_run,
    open_run_directory,
)
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.parties.runtime.runner import CONNECTED
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.processes import ProcessGroup
from shufflefl_mq.verification.loadtest.scenario import Scenario

_CONNECT_TIMEOUT_SECONDS, _WARM_UP_SECONDS = 60, 3


def measure_idle_shuffler(seconds: float, round_seconds: float) -> tuple[float, float]:
    """Return the shuffler's peak memory in MiB, and the CPU seconds that it uses during `seconds`."""
    scenario = Scenario(round_seconds=round_seconds)
    settings = scenario.create_run_file()
    with ExitStack() as stack:
        root = stack.enter_context(open_run_directory(None))
        layout = (TensorSpec(name="weights", shape=(scenario.dimensions,)),)
        run = make_local_run(root, settings, layout, [scenario.clients])
        broker = stack.enter_context(
            open_temporary_broker("private", root / "broker", settings.broker, Topology.from_run(run))
        )
        invite_workers(root, run, broker.credentials, np.zeros(scenario.dimensions, np.float32))
        enroll_with_shufflers(root, run, [get_client_directory(root, 0)])
        processes = stack.enter_context(closing(ProcessGroup(root, broker.node)))
        for role in run.workers:
            processes.start_process(role, "-m", "shufflefl_mq", role)
        with ShufflerStore(root / "shuffler", lock=False) as store:
            deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
            while store.health_state != CONNECTED:
                if not processes.has_running_worker() or time.monotonic() > deadline:
                    raise CommandError("the shuffler did not connect")
                time.sleep(0.1)
        time.sleep(_WARM_UP_SECONDS)
        before = processes.measure_usage()["shuffler"]
        time.sleep(seconds)
        processes.has_running_worker()  # Raises if the shuffler was idle only because it had died.
        cpu_seconds = processes.measure_usage()["shuffler"] - before
        return processes.peak_rss_mib["shuffler"], cpu_seconds
