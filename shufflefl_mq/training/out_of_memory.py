"""Distinguishes failed allocations from the errors that a client's data causes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's CPU allocator, cuBLAS, cuDNN, MPS and the CUDA driver raise a plain RuntimeError with one of these.
_ALLOCATION_MESSAGES = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc")


class MemoryExhaustedError(MemoryError):
    """Training ran out of memory. It stops the client before any budget is spent."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on an accelerator."""
    has_message = isinstance(error, RuntimeError) and any(message in str(error) for message in _ALLOCATION_MESSAGES)
    return has_message or isinstance(error, MemoryError | torch.OutOfMemoryError)


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise `MemoryExhaustedError` if `error` is a failed allocation. Call it wherever user errors are caught."""
    if isinstance(error, MemoryExhaustedError):
        raise error
    if is_out_of_memory(error):
        detail = str(error).partition("\n")[0] or type(error).__name__
        raise MemoryExhaustedError(
            f"training ran out of memory ({detail}). No budget was spent on this report. "
            "Free memory or use another device, and restart"
        ) from error


@contextmanager
def suppress_user_errors() -> Iterator[None]:
    """Suppress any exception from the user's code, except a failed allocation."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything
        raise_if_out_of_memory(error)
