"""Starting, monitoring, killing and measuring the processes of a load test."""

import re
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from shufflefl_mq.deployment.broker.node import LocalBroker
from shufflefl_mq.deployment.processes import read_log_tail, spawn_process
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.health import get_heartbeat_age

BROKER = "broker"


class ProcessGroup:
    """Processes named after their state directories. "broker" is the local broker, if there is one."""

    def __init__(self, root: Path, node: LocalBroker | None) -> None:
        self._root, self._node = root, node
        self._commands: dict[str, Sequence[str]] = {}
        self._workers: dict[str, subprocess.Popen[bytes]] = {}
        self._cpu_seconds: dict[tuple[str, int], float] = {}
        self._broker_on_full_disk: subprocess.Popen[bytes] | None = None
        self._is_disk_full = False
        self.peak_rss_mib: dict[str, float] = {}
        self.kill_counts: Counter[str] = Counter()

    @property
    def names(self) -> list[str]:
        """The names of all members."""
        return list(self._get_processes())

    def start_process(self, name: str, *python_arguments: str) -> None:
        """Start Python with `python_arguments`, or with the arguments of the previous start of `name`."""
        command = self._commands.setdefault(name, [sys.executable, "-P", *python_arguments])
        self._workers[name] = spawn_process(command, self._root, self._root / f"{name}.log")

    def kill_and_restart(self, name: str) -> None:
        """Send SIGKILL to `name`, and start it again."""
        self.measure_usage()
        self.kill_counts[name.partition("-")[0]] += 1
        if name == BROKER and self._node:
            self._node.kill()
            self._node.start()
        else:
            self._workers[name].kill()
            self._workers[name].wait()
            self.start_process(name)

    def wipe_broker(self, while_down: Callable[[], None]) -> None:
        """Restart the broker without its data, calling `while_down` in between. It recreates its queues."""
        if self._node:
            self.measure_usage()
            self._node.kill()
            while_down()
            shutil.rmtree(self._node.directory / "data")
            self._node.start()

    @contextmanager
    def suspend_process(self, name: str) -> Iterator[None]:
        """Keep `name` stopped by SIGSTOP until the block ends."""
        process = self._get_processes()[name]
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    @contextmanager
    def allow_broker_halt(self) -> Iterator[None]:
        """Tolerate the broker's halt on a full disk. As under `up`, it is restarted after the block."""
        self._broker_on_full_disk, self._is_disk_full = self._get_processes()[BROKER], True
        try:
            yield
        finally:
            self._is_disk_full = False

    def is_started(self) -> bool:
        """Return whether every member has completed its start-up, during which a full disk makes it exit."""
        return (self._node is None or self._node.is_listening()) and all(
            worker.poll() is not None or get_heartbeat_age(self._root / name) is not None
            for name, worker in self._workers.items()
        )

    def has_running_worker(self) -> bool:
        """Return whether any worker is running. Raise `UserError` if a member has failed unexpectedly."""
        for name, process in self._get_processes().items():
            if process is self._broker_on_full_disk:
                if process.poll() is not None and not self._is_disk_full and self._node:
                    self._node.start()
            elif process.poll():
                log = self._root / ("broker/output.log" if name == BROKER else f"{name}.log")
                raise UserError(f"the {name} exited with {process.returncode}:\n{read_log_tail(log)}")
        return any(worker.returncode is None for worker in self._workers.values())

    def measure_usage(self) -> dict[str, float]:
        """Record each role's peak memory, and return its cumulative CPU seconds."""
        for name, process in self._get_processes().items():
            role = name.partition("-")[0]
            with suppress(OSError, psutil.Error):
                self._cpu_seconds[role, process.pid] = sum(psutil.Process(process.pid).cpu_times()[:2])
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self.peak_rss_mib[role] = max(self.peak_rss_mib.get(role, 0), round(int(peak[1]) / 1024, 1))
        totals: defaultdict[str, float] = defaultdict(float)
        for (role, _), seconds in self._cpu_seconds.items():
            totals[role] += seconds
        return dict(totals)

    def close(self) -> None:
        """Kill every worker."""
        for worker in self._workers.values():
            worker.kill()
            worker.wait()

    def _get_processes(self) -> dict[str, subprocess.Popen[bytes]]:
        return self._workers | ({BROKER: self._node.server} if self._node and self._node.server else {})
