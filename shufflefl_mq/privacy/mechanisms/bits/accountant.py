"""The budgets of `bits`: the largest signal that meets each epsilon."""

import math
from dataclasses import replace

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.accounting.accountant import Accountant, Budget
from shufflefl_mq.privacy.accounting.renyi import Float64Array, convert_rdp_to_epsilon
from shufflefl_mq.privacy.mechanisms.bits import bounds
from shufflefl_mq.privacy.mechanisms.bits.biases import BIAS_SCALE
from shufflefl_mq.privacy.mechanisms.bits.bounds import HonestRows, compute_rdp_per_squared_signal

# Each level is capped a little below the next, so that capped levels still increase.
_LEVEL_CAP_RATIO = 0.999


class BitsAccountant(Accountant):
    """Every client adds the same noise, so a budget sets only its signal."""

    def compute_report_rdp(self, budget: Budget) -> Float64Array:
        return compute_rdp_per_squared_signal(self._get_honest_rows(self.policy.row_count)) * budget.signal_norm**2

    def compute_local_rdp(self, budget: Budget) -> Float64Array:
        return compute_rdp_per_squared_signal(self._get_honest_rows(1)) * budget.signal_norm**2

    def compute_row_noise(self, level: int) -> float:
        return self.compute_sum_noise(0.5)

    def compute_sum_noise(self, sigma: float) -> float:
        return sigma * math.sqrt(self.policy.dimensions)

    def _calibrate_levels(self) -> tuple[Budget, ...]:
        budgets = []
        for level, epsilon in enumerate(self.policy.nominal_levels):
            if (budget := self._calibrate_budget(epsilon, level)) is None:
                raise UserError(f"epsilon: no signal is weak enough for {epsilon:g}; raise it or the cohort")
            budgets.append(budget)
        return tuple(budgets)

    def _choose_budget(self, target_epsilon: float) -> Budget | None:
        # A capped level's epsilon can be below a stricter level's nominal value, which still selects the stricter one.
        for budget, nominal in zip(self._level_budgets, self.policy.nominal_levels, strict=True):
            if target_epsilon == nominal:
                return budget
        return super()._choose_budget(target_epsilon)

    def _find_stricter_budget(self, target_epsilon: float) -> Budget | None:
        return self._calibrate_budget(target_epsilon, level=0)

    def _calibrate_budget(self, epsilon: float, level: int) -> Budget | None:
        policy = self.policy
        honest = self._get_honest_rows(policy.row_count)
        uncapped = bounds.calibrate_signal_norm(epsilon, policy.delta, honest_rows=honest, report_count=policy.reports)
        looser_levels = len(policy.nominal_levels) - 1 - level
        signal = min(uncapped, policy.bias_limit * math.sqrt(policy.row_length) / 2 * _LEVEL_CAP_RATIO**looser_levels)
        if signal * BIAS_SCALE < 1:
            return None
        local_rdp = policy.reports * signal**2 * compute_rdp_per_squared_signal(self._get_honest_rows(1))
        local_epsilon = convert_rdp_to_epsilon(local_rdp, policy.delta)
        budget = Budget(level, float(epsilon), local_epsilon, signal)
        if signal < uncapped:
            budget = replace(budget, epsilon=self.get_epsilon_spent(budget, policy.reports))
        return replace(budget, local_epsilon=max(local_epsilon, budget.epsilon))

    def _calibrate_central_noise(self, budget: Budget, target_epsilon: float) -> float:
        policy = self.policy
        honest = self._get_honest_rows(policy.sampled_row_count)
        return bounds.calibrate_noise_stddev(
            budget.signal_norm, target_epsilon, policy.delta, honest_rows=honest, report_count=policy.reports
        )

    def _get_honest_rows(self, row_count: int) -> HonestRows:
        """Count the honest rows among the worst `row_count`: the client's, then colluding, biased and unbiased."""
        policy = self.policy
        honest_count = max(0, row_count - 1 - policy.count_colluding_rows(policy.cohort))
        biased_count = min(honest_count, policy.honest_row_count - 1 - policy.unbiased_row_count)
        return HonestRows(biased_count, honest_count - biased_count, policy.bias_limit)
