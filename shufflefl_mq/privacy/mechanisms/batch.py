"""A round as one trusted shuffler forwards it: its two forms, and their sizes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.policy import Policy

type Rows = NDArray[np.uint8]
type Sums = NDArray[np.integer[Any]]

DUMMY_LEVEL = 255
VALUE_COUNT = 255  # The distinct bytes that a `laplace` row may hold.
MAX_VALUES_AS_ROWS = 2**24


@dataclass(frozen=True)
class ShuffledBatch:
    """One round as the analyzer receives it: a level for each row, and the rows or their counts."""

    form: str
    levels: bytes = field(repr=False)
    data: bytes = field(repr=False)


def get_batch_form(policy: Policy) -> str:
    """Return "rows" or "counts", resolving "auto" by the batch's size."""
    if policy.batch_form != "auto":
        return policy.batch_form
    is_small = policy.row_count * policy.row_length <= MAX_VALUES_AS_ROWS
    return "rows" if is_small or policy.row_count * policy.row_bytes < _get_counts_size(policy) else "counts"


def count_data_bytes(policy: Policy) -> int:
    """Return the size of a batch's rows or counts."""
    return policy.row_count * policy.row_bytes if get_batch_form(policy) == "rows" else _get_counts_size(policy)


def count_batch_bytes(policy: Policy) -> int:
    """Return the size of a batch's data and levels together."""
    return count_data_bytes(policy) + policy.row_count


def has_histograms(policy: Policy) -> bool:
    """Test whether `laplace` counts are histograms, which the analyzer samples from, instead of sums."""
    return policy.mechanism == "laplace" and policy.sampled_row_count < policy.row_count


def get_counts_dtype(policy: Policy) -> np.dtype[Any]:
    """Return the narrowest little-endian unsigned dtype that holds any count of the counts form."""
    is_sum = policy.mechanism == "laplace" and not has_histograms(policy)
    return np.dtype(f"<u{np.min_scalar_type(policy.row_count * (VALUE_COUNT - 1 if is_sum else 1)).itemsize}")


def _get_counts_size(policy: Policy) -> int:
    return policy.row_length * (VALUE_COUNT if has_histograms(policy) else 1) * get_counts_dtype(policy).itemsize
