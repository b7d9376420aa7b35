"""Prometheus metrics. Each scrape reads the state directory, so they add no work to a round."""

from collections.abc import Iterator
from pathlib import Path

from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.status import get_status

try:
    from prometheus_client import CollectorRegistry, Metric, start_http_server
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError:
    raise UserError("metrics need the `metrics` extra: pip install prometheus-client") from None

_STATISTIC_DESCRIPTIONS = {
    "clip": "The current clip norm",
    "learning_rate": "The learning rate in use",
    "clipped_share": "The fraction of recent reports that were clipped",
    "clipped_share_noise": "One standard deviation of clipped_share",
    "loss_removed": "The relative reduction of the initial model's loss, on the clients' data",
    "loss_removed_noise": "One standard deviation of loss_removed",
    "report_age": "The mean staleness of recent reports, in versions",
}
# Prometheus sees no increase in a series that first appears above zero, so each one is exported from the start.
_DROP_REASONS = ("stale", "run_over", "unfinished", "revoked_key")
_REGISTRY_REASONS = ("unknown_key", "revoked_key", "out_of_range", "over_budget")
_INVALIDATION_REASONS = (*_REGISTRY_REASONS, "repeated_key", "duplicate", "by_coshuffler")
_MESSAGE_KINDS = ("report", "manifest", "batch", "share", "model")
_REJECTION_REASONS = (
    *_REGISTRY_REASONS,
    *("oversized", "malformed", "forged", "conflict", "broken_chain"),
    *("wrong_length", "wrong_policy", "wrong_wire_version"),
)


class _StatusCollector(Collector):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def collect(self) -> Iterator[Metric]:
        status = get_status(self._directory, query_broker=False)
        heartbeat_age = max(status.heartbeat_ages.values(), default=None)
        for name, description, value in (
            ("round", "Rounds applied", status.round),
            ("turnout", "Real reports in the last round", status.turnout),
            ("waiting", "Clients with a report in the open round", status.waiting),
            ("holdout_score", "The newest model's score on the public holdout", status.global_accuracy),
            ("stalled", "1 when the run is past a deadline and cannot move", status.stalled is not None),
            ("healthy", "1 when the worker has its broker and its disk", "running" in status.workers.values()),
            ("needs_attention", "1 when `status --check` would fail", bool(status.attention)),
            ("heartbeat_age_seconds", "Seconds since the worker's loop last ran", heartbeat_age),
            ("copied_keys", "Keys with two contents for one version, not yet revoked", status.copied_keys),
            *((name, text, getattr(status.gauges, name, None)) for name, text in _STATISTIC_DESCRIPTIONS.items()),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"shufflefl_{name}", description, value)
        yield CounterMetricFamily("shufflefl_reports_applied", "Reports in applied batches", status.applied)
        yield CounterMetricFamily("shufflefl_messages_resent", "Valid duplicates", sum(status.duplicates.values()))
        rejections = [f"{kind}.{reason}" for kind in _MESSAGE_KINDS for reason in _REJECTION_REASONS]
        for name, description, reasons, counts in (
            ("reports_dropped", "Valid reports that joined no round", _DROP_REASONS, status.dropped),
            ("reports_voided", "Reports that the co-shuffler invalidated", _INVALIDATION_REASONS, status.voided),
            ("messages_refused", "Invalid messages", rejections, status.refused),
        ):
            family = CounterMetricFamily(f"shufflefl_{name}", description, labels=["reason"])
            for reason, count in (dict.fromkeys(reasons, 0) | counts).items():
                family.add_metric([reason], count)
            yield family


def serve_metrics(state_directory: Path, address: str) -> None:
    """Serve metrics in a background thread on `address`: PORT for loopback, or HOST:PORT."""
    host, _, port = address.rpartition(":")
    registry = CollectorRegistry()
    registry.register(_StatusCollector(state_directory))
    try:
        start_http_server(int(port), host or "127.0.0.1", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"cannot serve metrics on {address}: {error}") from None
