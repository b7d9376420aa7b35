"""The analyzer's part of `bits`."""

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.accountant import Accountant
from shufflefl_mq.privacy.mechanisms.aggregator import Aggregator
from shufflefl_mq.privacy.mechanisms.batch import get_counts_dtype
from shufflefl_mq.privacy.mechanisms.bits.columns import Counts, add_column_counts, subsample_counts
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.random.generator import SecureRandom


class BitsAggregator(Aggregator):
    """Counts ones, and undoes the rotation."""

    step_size = 1.0
    _null_mean = 0.5

    def __init__(self, accountant: Accountant) -> None:
        super().__init__(accountant)
        self.rotation = Rotation.from_policy(self.policy)

    def _sum_rows(self, data: bytes, rng: SecureRandom) -> Counts:
        rows = np.frombuffer(data, np.uint8).reshape(self.policy.row_count, self.policy.row_bytes)
        counts = np.zeros(self.policy.row_length, get_counts_dtype(self.policy))
        add_column_counts(counts, rows[: self.policy.sampled_row_count])
        return counts

    def _sum_counts(self, data: bytes, rng: SecureRandom) -> Counts:
        rows, sample = self.policy.row_count, self.policy.sampled_row_count
        counts = np.frombuffer(data, get_counts_dtype(self.policy))
        if counts.max() > rows:
            raise ValueError("a batch has a count above its number of rows")
        return counts if sample == rows else subsample_counts(counts, rows, sample, rng)

    def _decode(self, estimate: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.rotation.apply_inverse(estimate)[: self.policy.vector_length]
