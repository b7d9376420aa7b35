"""The client's part of `laplace`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.accountant import Budget
from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.mechanisms.laplace.accountant import get_max_input
from shufflefl_mq.privacy.mechanisms.laplace.table import TableSampler
from shufflefl_mq.privacy.mechanisms.laplace.top_k import sparsify_rows
from shufflefl_mq.privacy.mechanisms.randomiser import LocalRandomiser
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices

_FRACTION_BITS = 16


class LaplaceRandomiser(LocalRandomiser):
    """Draws each value from its level's table, and keeps the largest."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._sampler = TableSampler(policy.nominal_levels)

    def _randomise(self, updates: NDArray[np.float32], budgets: Sequence[Budget], rng: SecureRandom) -> Rows:
        levels = np.array([budget.level for budget in budgets])
        max_inputs = np.array([get_max_input(budget) for budget in budgets], np.int32)
        max_inputs[~np.isfinite(updates).all(axis=1)] = 0
        rows = np.empty(updates.shape, np.uint8)
        for columns in iter_slices(updates.shape[1], CACHE_VALUES):
            inputs = self._clip_and_quantise(updates[:, columns], max_inputs, rng)
            rows[:, columns] = self._sampler.draw_outputs(levels, inputs, rng)
        return sparsify_rows(rows, self.policy, rng)

    def _clip_and_quantise(
        self, updates: NDArray[np.float32], max_inputs: NDArray[np.int32], rng: SecureRandom
    ) -> NDArray[np.int32]:
        """Clip each value, and round it stochastically so that small values keep their mean. Zero stays zero."""
        bound = np.float32(self.policy.clip_norm)
        # Unlike `np.clip`, these two turn NaN into a number. Its row has a `max_inputs` of 0.
        fractions = np.fmin(np.fmax(updates, -bound), bound) / bound
        fractions *= (max_inputs << _FRACTION_BITS).astype(np.float32)[:, None]
        inputs: NDArray[np.int32] = fractions.astype(np.int32)
        inputs += rng.draw_words(np.uint16, *inputs.shape)
        inputs >>= _FRACTION_BITS
        return inputs
