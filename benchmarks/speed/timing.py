"""A timed interval. The peers import this module too, so it uses only the standard library of Python 3.12."""

import time
from typing import NamedTuple, Self


class Timing(NamedTuple):
    reports: int
    seconds: float
    cpu_seconds: float
    """The sum over all participating processes, including the broker."""

    @property
    def rate(self) -> float:
        return self.reports / self.seconds

    @property
    def cpu_ms(self) -> float:
        return 1000 * self.cpu_seconds / self.reports

    def subtract(self, earlier: Self) -> Self:
        return type(self)(*(now - then for now, then in zip(self, earlier, strict=True)))


def read_clocks(reports: int, others_cpu_seconds: float = 0.0) -> Timing:
    """Return the current wall and CPU times, with the cumulative report count."""
    return Timing(reports, time.perf_counter(), time.process_time() + others_cpu_seconds)
