"""Fault injection: killed and frozen processes, failing connections, wiped broker data and a full disk."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from shufflefl_mq.deployment.broker.node import LocalBroker
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE
from shufflefl_mq.storage.text_files import write_secret
from shufflefl_mq.verification.loadtest.processes import BROKER, ProcessGroup
from shufflefl_mq.verification.loadtest.proxy import FaultProxy
from shufflefl_mq.verification.loadtest.scratch_disk import ScratchDisk

# A quorum queue that is killed within a second of its declaration comes back unusable.
QUEUE_STARTUP_SECONDS = 2.0

_FAULT_KINDS = 3 * ("kill", "freeze") + 2 * ("cut", "throttle") + ("silence", "wipe")
_FULL_DISK = "full_disk"
_DURATION_RANGE_SECONDS = (0.2, 3.0)


class FaultInjector:
    """Runs faults concurrently. `on_wipe` is called while the broker is down.

    With `disk`, which holds the whole run, one more kind of fault fills it. No other fault overlaps that one.
    """

    def __init__(
        self,
        processes: ProcessGroup,
        node: LocalBroker,
        model_bytes: int,
        on_wipe: Callable[[], None],
        disk: ScratchDisk | None,
    ) -> None:
        self._processes, self._node, self._model_bytes, self._on_wipe = processes, node, model_bytes, on_wipe
        self._proxies: dict[str, FaultProxy] = {}
        self._active_faults: dict[str, asyncio.Task[None]] = {}
        self._disk, self._all_kinds = disk, (*_FAULT_KINDS, _FULL_DISK) if disk else _FAULT_KINDS
        self._remaining_kinds: list[str] = []
        self.counts: Counter[str] = Counter()

    @asynccontextmanager
    async def open_proxies(self, directories: Iterable[Path]) -> AsyncIterator[None]:
        """Route each party's connections to the broker through a separate proxy."""
        async with AsyncExitStack() as stack:
            for directory in directories:
                proxy = self._proxies[directory.name] = await stack.enter_async_context(FaultProxy(self._node.port))
                text = (directory / INVITATION_FILE).read_text().replace(f":{self._node.port}/", f":{proxy.port}/")
                write_secret(directory / INVITATION_FILE, text.encode())
            try:
                yield
            finally:
                for task in self._active_faults.values():
                    task.cancel()

    def is_idle(self) -> bool:
        """Return whether no fault is active. Raise the error of any fault that failed."""
        for name, task in list(self._active_faults.items()):
            if task.done():
                self._active_faults.pop(name).result()
        return not self._active_faults

    def try_start_fault(self) -> bool:
        """Start the next fault, and return False if it must wait for a target."""
        is_idle = self.is_idle()
        # Sampled without replacement, so that a short test includes every kind.
        self._remaining_kinds = self._remaining_kinds or random.sample(self._all_kinds, len(self._all_kinds))
        kind = self._remaining_kinds[-1]
        if _FULL_DISK in self._active_faults or (kind == _FULL_DISK and not (is_idle and self._processes.is_started())):
            return False
        names = self._processes.names
        targets = {_FULL_DISK: [_FULL_DISK], "wipe": [BROKER], "kill": names, "freeze": names}
        if not (candidates := [name for name in targets.get(kind, self._proxies) if name not in self._active_faults]):
            return False
        target = random.choice(candidates)
        self._active_faults[target] = asyncio.create_task(self._inject_fault(self._remaining_kinds.pop(), target))
        self.counts[kind] += 1
        return True

    async def _inject_fault(self, kind: str, target: str) -> None:
        await asyncio.sleep(random.uniform(0, 0.05))
        duration_seconds = random.uniform(*_DURATION_RANGE_SECONDS)
        if kind == "kill":
            self._processes.kill_and_restart(target)
        elif kind == "wipe":
            self._processes.wipe_broker(self._on_wipe)
            await asyncio.to_thread(self._node.wait_until_ready)
            await asyncio.sleep(QUEUE_STARTUP_SECONDS)
        elif kind == _FULL_DISK and self._disk:
            with self._processes.allow_broker_halt(), self._disk.fill():
                await asyncio.sleep(duration_seconds)
        elif kind == "freeze":
            with self._processes.suspend_process(target):
                await asyncio.sleep(duration_seconds)
        elif kind == "cut":
            self._proxies[target].abort_connections()
        else:
            proxy = self._proxies[target]
            if kind == "throttle":
                proxy.limit_bandwidth(self._model_bytes * random.uniform(0.5, 2) + 1000)
            else:
                proxy.pause_forwarding()
            await asyncio.sleep(duration_seconds)
            proxy.clear_faults()
