"""The analyzer's part of a mechanism: from a batch to an estimate of the mean update."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.accountant import Accountant
from shufflefl_mq.privacy.mechanisms.batch import DUMMY_LEVEL, ShuffledBatch, Sums, count_data_bytes, get_batch_form
from shufflefl_mq.privacy.random.discrete_gaussian import sample_discrete_gaussian
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices


@dataclass(frozen=True)
class Aggregate:
    """What one round releases."""

    update: NDArray[np.float32]
    """An estimate of the cohort's mean clipped vector, in which a missing report counts as zero."""
    noise_stddev: float
    """The standard deviation of each of its values under `bits`, where every bit is nearly unbiased."""
    level_counts: tuple[int, ...]
    has_central_noise: bool


class Aggregator(ABC):
    """Samples, sums, adds any central DP noise, and decodes, under one policy."""

    step_size: float
    """The value of one unit of a sum, in the units of `Budget.signal_norm`."""
    _null_mean: float
    """The mean of a value in the row of a zero update."""

    def __init__(self, accountant: Accountant) -> None:
        self.policy, self._accountant = accountant.policy, accountant
        self._signal_norms = [budget.signal_norm for budget in self._accountant.get_level_budgets()]

    def aggregate(self, batch: ShuffledBatch, rng: SecureRandom) -> Aggregate:
        """Estimate the mean update from a trusted shuffler's `batch`. Raise `ValueError` if it is malformed."""
        level_counts = self._count_levels(batch)
        sums = self._sum_rows(batch.data, rng) if batch.form == "rows" else self._sum_counts(batch.data, rng)
        return self._estimate_mean(sums, level_counts, rng)

    def aggregate_counts(self, counts: bytes, level_counts: tuple[int, ...], rng: SecureRandom) -> Aggregate:
        """Estimate it from two shufflers' combined `counts`. They know the row order, so the sample is drawn here."""
        return self._estimate_mean(self._sum_counts(counts, rng), level_counts, rng)

    def _estimate_mean(self, sums: Sums, level_counts: tuple[int, ...], rng: SecureRandom) -> Aggregate:
        policy = self.policy
        if not any(level_counts):
            return Aggregate(np.zeros(policy.vector_length, np.float32), 0.0, level_counts, has_central_noise=False)
        # The whole batch decides: a row that the sample missed in one dimension is in it in another.
        loosest = max(level for level, count in enumerate(level_counts) if count)
        # A shuffler that is not trusted could lower a level to switch the noise off.
        sigma = self._accountant.get_central_noise_stddev(loosest if policy.trusted_shuffler else len(level_counts) - 1)
        mean_signal = np.average(self._signal_norms, weights=level_counts)
        scale = float(policy.clip_norm * self.step_size / (policy.sampled_report_count * mean_signal))
        estimate = np.empty(len(sums), np.float32)
        for span in iter_slices(len(sums), CACHE_VALUES):
            # Noise joins the integers before any rounding, so what follows is only post-processing.
            noisy = sums[span] + sample_discrete_gaussian(sigma, span.stop - span.start, rng) if sigma else sums[span]
            estimate[span] = (noisy - policy.sampled_row_count * self._null_mean) * scale
        noise = scale * math.sqrt(policy.sampled_row_count / 4 + sigma**2)
        return Aggregate(self._decode(estimate), noise, level_counts, has_central_noise=sigma > 0)

    def _count_levels(self, batch: ShuffledBatch) -> tuple[int, ...]:
        policy = self.policy
        if batch.form != get_batch_form(policy):
            raise ValueError(f"the policy's batches are in the form {get_batch_form(policy)!r}")
        if not isinstance(batch.data, bytes | bytearray) or len(batch.data) != count_data_bytes(policy):
            raise ValueError(f"a batch must have {count_data_bytes(policy)} bytes of data")
        if not isinstance(batch.levels, bytes | bytearray) or len(batch.levels) != policy.row_count:
            raise ValueError(f"a batch must have {policy.row_count} levels")
        counts = tuple(batch.levels.count(level) for level in range(len(policy.level_names)))
        if sum(counts) + batch.levels.count(DUMMY_LEVEL) != policy.row_count:
            raise ValueError("a batch has a level that is not in the policy")
        return counts

    @abstractmethod
    def _sum_rows(self, data: bytes, rng: SecureRandom) -> Sums:
        """Sum each dimension over the sample. Columns are uniformly permuted, so the first rows are a sample."""

    @abstractmethod
    def _sum_counts(self, data: bytes, rng: SecureRandom) -> Sums:
        """Sum each dimension over the sample, from a batch of counts."""

    def _decode(self, estimate: NDArray[np.float32]) -> NDArray[np.float32]:
        return estimate
