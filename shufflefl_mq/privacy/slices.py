"""Slicing of large arrays into chunks that fit the CPU cache."""

from collections.abc import Iterator

CACHE_VALUES = 1 << 16


def iter_slices(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of `range(length)`, each of `step` items (at least 1) except the last."""
    step = max(1, step)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
