"""Tuning of the allocator and the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def tune_memory() -> Iterator[None]:
    """Raise glibc's mmap threshold, and within the block the garbage collector's threshold."""
    # glibc unmaps, and later page-faults on, any block larger than the largest that it has freed so far.
    bytes(30 << 20)
    # Each report in flight holds dozens of short-lived objects, which the default of 700 scans again and again.
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
