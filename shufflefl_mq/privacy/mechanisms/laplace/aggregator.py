"""The analyzer's part of `laplace`."""

import numpy as np

from shufflefl_mq.privacy.accounting.accountant import Accountant
from shufflefl_mq.privacy.mechanisms.aggregator import Aggregator
from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT, Sums, get_counts_dtype, has_histograms
from shufflefl_mq.privacy.mechanisms.laplace.columns import subsample_sums
from shufflefl_mq.privacy.mechanisms.laplace.table import INVALID_BYTE, MAX_VALUE
from shufflefl_mq.privacy.mechanisms.laplace.top_k import get_fill_value
from shufflefl_mq.privacy.random.generator import SecureRandom


class LaplaceAggregator(Aggregator):
    """Sums bytes, and subtracts the mean contribution of the fill value."""

    step_size = 1 / MAX_VALUE

    def __init__(self, accountant: Accountant) -> None:
        super().__init__(accountant)
        self._null_mean = MAX_VALUE + (1 - self.policy.kept_fraction) * get_fill_value(self.policy)

    def _sum_rows(self, data: bytes, rng: SecureRandom) -> Sums:
        if INVALID_BYTE in data:
            raise ValueError("a batch has a value that is off the grid")
        columns = np.frombuffer(data, np.uint8).reshape(self.policy.dimensions, self.policy.row_count)
        sums: Sums = columns[:, : self.policy.sampled_row_count].sum(axis=1, dtype=np.uint32)
        return sums

    def _sum_counts(self, data: bytes, rng: SecureRandom) -> Sums:
        rows = self.policy.row_count
        counts = np.frombuffer(data, get_counts_dtype(self.policy))
        if not has_histograms(self.policy):
            if counts.max() > rows * (VALUE_COUNT - 1):
                raise ValueError("a batch has a sum that its rows cannot reach")
            return counts
        histograms = counts.reshape(-1, VALUE_COUNT)
        if np.any(histograms.sum(axis=1, dtype=np.int64) != rows):
            raise ValueError("a batch has a histogram that does not add up to its rows")
        return subsample_sums(histograms, rows, self.policy.sampled_row_count, rng)
