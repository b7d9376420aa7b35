"""When to stop waiting for offline clients, once those that are online have spent their budgets."""

import math

from shufflefl_mq.protocol.run import Run


class OfflineTimer:
    """Measures how long a round has lacked reports only because the online clients have no budget left.

    Those clients keep resending their last report, which shows that they, the broker and the shuffler work. The timer
    runs only while that continues, so an outage restarts it. It is in memory, so a restart does too.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._online_clients: set[int] = set()
        self._pending_clients: set[int] = set()
        self._started_at = self._confirmed_at = -math.inf

    def restart_timer(self) -> None:
        """Discard the time measured so far."""
        self._online_clients.clear()
        self._confirmed_at = -math.inf

    def record_exhausted_client(self, client: int) -> None:
        """Record that `client` has just sent or resent its last report."""
        self._online_clients.add(client)

    def poll_expiry(self, pending_clients: set[int], now: float) -> bool:
        """Return whether `offline_seconds` have passed, without an outage and without a new pending client."""
        if pending_clients != self._pending_clients:
            self._pending_clients = pending_clients
            self.restart_timer()
        pacing = self._run.pacing
        if not pacing.offline_seconds or len(self._online_clients | pending_clients) < pacing.min_reports:
            return False
        self._online_clients.clear()
        if now - self._confirmed_at > self._run.outage_seconds:
            self._started_at = now
        self._confirmed_at = now
        return now - self._started_at >= pacing.offline_seconds
