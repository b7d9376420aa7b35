"""The accountant's interface: each level's budget, the epsilon that a client has spent, and central DP noise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache

from shufflefl_mq.privacy.accounting.renyi import Float64Array, convert_rdp_to_epsilon
from shufflefl_mq.privacy.policy import Policy


@dataclass(frozen=True)
class Budget:
    """One client's signal strength, and the epsilon of all of its reports together."""

    level: int
    epsilon: float
    """Against whoever sees shuffled batches."""
    local_epsilon: float
    """Against whoever sees the client's own rows."""
    signal_norm: float
    """The mean of a row, over the clipped update in units of `clip`."""


class Accountant(ABC):
    """Accounts for one policy. Each result is computed on first use, and threads may share an instance."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._get_cached_budget = lru_cache(maxsize=4096)(self._choose_budget)
        self._get_cached_stddev = lru_cache(maxsize=None)(self._calibrate_central_noise)

    def get_level_budgets(self) -> tuple[Budget, ...]:
        """Return the budget of each level, strictest first."""
        return self._level_budgets

    def select_budget(self, target_epsilon: float) -> Budget | None:
        """Return the strongest signal's budget within a whole-run `target_epsilon`, or None if there is none."""
        return self._get_cached_budget(target_epsilon) if target_epsilon > 0 else None

    def get_shuffler_epsilon(self, budget: Budget) -> float:
        """Return the epsilon of `budget` against one shuffler."""
        return budget.local_epsilon if self.policy.trusted_shuffler else budget.epsilon

    def get_epsilon_spent(self, budget: Budget, report_count: int) -> float:
        """Return the epsilon against the analyzer that `report_count` reports are charged."""
        if report_count <= 0:
            return 0.0
        return convert_rdp_to_epsilon(report_count * self.compute_report_rdp(budget), self.policy.delta)

    def get_central_noise_stddev(self, level: int) -> float:
        """Return the standard deviation of the noise on each sum when `level` is the loosest in a batch, or 0."""
        threshold = self.policy.release_epsilon
        # Rounding in its table can give a level a slightly larger epsilon than a close level above it.
        if threshold is None or all(budget.epsilon <= threshold for budget in self._level_budgets[: level + 1]):
            return 0.0
        return self._get_cached_stddev(self._level_budgets[level], threshold)

    @abstractmethod
    def compute_report_rdp(self, budget: Budget) -> Float64Array:
        """Return one report's RDP curve against the analyzer."""

    @abstractmethod
    def compute_local_rdp(self, budget: Budget) -> Float64Array:
        """Return one report's RDP curve against an observer of the client's unshuffled row."""

    @abstractmethod
    def compute_row_noise(self, level: int) -> float:
        """Return the norm of one row's noise, relative to the largest clipped update at a signal of 1."""

    @abstractmethod
    def compute_sum_noise(self, sigma: float) -> float:
        """Return the same ratio for noise of standard deviation `sigma` on every sum."""

    @abstractmethod
    def _calibrate_levels(self) -> tuple[Budget, ...]: ...

    @abstractmethod
    def _find_stricter_budget(self, target_epsilon: float) -> Budget | None:
        """Reduce the signal of level A to meet a `target_epsilon` below it."""

    @abstractmethod
    def _calibrate_central_noise(self, budget: Budget, target_epsilon: float) -> float: ...

    def _choose_budget(self, target_epsilon: float) -> Budget | None:
        affordable = [budget for budget in self._level_budgets if budget.epsilon <= target_epsilon]
        return affordable[-1] if affordable else self._find_stricter_budget(target_epsilon)

    @cached_property
    def _level_budgets(self) -> tuple[Budget, ...]:
        return self._calibrate_levels()
