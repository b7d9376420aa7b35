"""The budgets of `laplace`: the composition of each per-value epsilon over a run."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shufflefl_mq.privacy.accounting.accountant import Accountant, Budget
from shufflefl_mq.privacy.accounting.renyi import Float64Array, convert_rdp_to_epsilon
from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT
from shufflefl_mq.privacy.mechanisms.laplace import bounds
from shufflefl_mq.privacy.mechanisms.laplace.table import MAX_VALUE, build_probability_table
from shufflefl_mq.privacy.mechanisms.laplace.top_k import compute_keep_probabilities, get_fill_value
from shufflefl_mq.privacy.policy import Policy

# The mean output is nonlinear near the clipping bound. The gain is its slope between 0 and this input.
_GAIN_INPUT = MAX_VALUE // 4


@dataclass(frozen=True)
class LaplaceBudget(Budget):
    """A budget with the largest input that it allows into its level's table."""

    max_input: int = MAX_VALUE
    """The input that a value of `clip` becomes. Below level A the input shrinks, and the table stays."""


class LaplaceAccountant(Accountant):
    """Accounts for the same tables that rows are sampled from."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._fill_value = get_fill_value(policy)
        self._get_budget = lru_cache(maxsize=None)(self._create_budget)

    def compute_report_rdp(self, budget: Budget) -> Float64Array:
        return self._compute_shuffled_rdp(budget.level, get_max_input(budget))

    def compute_local_rdp(self, budget: Budget) -> Float64Array:
        return self._compute_unshuffled_rdp(budget.level, get_max_input(budget))

    def compute_row_noise(self, level: int) -> float:
        table, offsets = self._compute_mean_offsets(level)
        distances = np.arange(VALUE_COUNT) - MAX_VALUE - self._fill_value
        variance = table[MAX_VALUE] @ (offsets * distances) - (table[MAX_VALUE] @ offsets) ** 2
        return self.compute_sum_noise(math.sqrt(variance))

    def compute_sum_noise(self, sigma: float) -> float:
        return sigma / MAX_VALUE

    def _compute_mean_offsets(self, level: int) -> tuple[Float64Array, Float64Array]:
        """Return the level's table, and each noisy value's expected offset from the fill value after top-k."""
        table = build_probability_table(self.policy.nominal_levels[level])
        kept = compute_keep_probabilities(table[MAX_VALUE], self.policy.kept_fraction)
        return table, kept * (np.arange(VALUE_COUNT) - MAX_VALUE - self._fill_value)

    def _calibrate_levels(self) -> tuple[Budget, ...]:
        return tuple(self._get_budget(level, MAX_VALUE) for level in range(len(self.policy.nominal_levels)))

    def _find_stricter_budget(self, target_epsilon: float) -> Budget | None:
        max_input = bisect_right(range(1, MAX_VALUE), target_epsilon, key=lambda x: self._get_budget(0, x).epsilon)
        return self._get_budget(0, max_input) if max_input else None

    def _create_budget(self, level: int, max_input: int) -> Budget:
        policy = self.policy
        table, offsets = self._compute_mean_offsets(level)
        gain = (table[MAX_VALUE + _GAIN_INPUT] - table[MAX_VALUE - _GAIN_INPUT]) @ offsets / (2 * _GAIN_INPUT)
        epsilon, local_epsilon = (
            convert_rdp_to_epsilon(policy.reports * compute_rdp(level, max_input), policy.delta)
            for compute_rdp in (self._compute_shuffled_rdp, self._compute_unshuffled_rdp)
        )
        return LaplaceBudget(level, epsilon, local_epsilon, float(gain * max_input / MAX_VALUE), max_input)

    def _compute_shuffled_rdp(self, level: int, max_input: int) -> Float64Array:
        policy, epsilons = self.policy, self.policy.nominal_levels
        if policy.kept_count < policy.dimensions:
            # The selection reads every noisy value and correlates them, so the shuffle gives no amplification.
            return self._compute_unshuffled_rdp(level, max_input)
        return policy.dimensions * bounds.compute_shuffled_rdp(
            epsilons[level], max_input, level_epsilons=epsilons, honest_row_count=policy.honest_row_count
        )

    def _compute_unshuffled_rdp(self, level: int, max_input: int) -> Float64Array:
        return self.policy.dimensions * bounds.compute_local_rdp(self.policy.nominal_levels[level], max_input)

    def _calibrate_central_noise(self, budget: Budget, target_epsilon: float) -> float:
        policy = self.policy
        distance = bounds.compute_squared_sensitivity(policy.dimensions, policy.kept_count, self._fill_value)
        return bounds.calibrate_noise_stddev(distance, target_epsilon, policy.delta, report_count=policy.reports)


def get_max_input(budget: Budget) -> int:
    """Return the `max_input` of `budget`, which must be a `LaplaceBudget`."""
    if not isinstance(budget, LaplaceBudget):
        raise TypeError("this budget is not from the laplace mechanism")
    return budget.max_input
